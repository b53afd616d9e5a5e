"""One adapter for each kind of array. Each binds every record in the table of operators.

An adapter is a module with:

- ``KIND``, ``accepts(array)``, ``dtype_name(array)``, ``device(array)``: what the checks ask.
- ``values(array)``: the contents as a NumPy array, or None where reading them would wait for a
  device or break a trace.
- ``permute``, ``cast``, ``stop_gradient``, ``ones_like``, ``integers``, ``label_parts``, ``label_runs``:
  the few steps that bring arguments into the backends' form.
- ``run(call)``: choose a backend and compute, differentiably.
"""
