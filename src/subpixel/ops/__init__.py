"""The public operators: signature, specification and argument checks, free of any framework.

Each module has the public function and a ``bind`` with the same parameters, which checks them
and returns the :class:`~subpixel.ops.call.Call` that a framework runs.
"""
