"""Python imports this in every process that the tests start."""

import atexit
import gc
import sys

# Collecting as often as by default takes a fifth of the time that importing PyTorch does.
gc.set_threshold(50_000)
# Collecting PyTorch's objects at exit takes a second more. JAX's exit is under test, so it stays as it is.
atexit.register(lambda: "jax" in sys.modules or gc.freeze())
