"""The demo: a small deformable network learns to align one photograph to another."""
