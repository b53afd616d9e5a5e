"""The machinery of ``patch()``. Only ``pytorch`` imports a framework."""
