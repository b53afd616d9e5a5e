"""Python imports this in every process that the tests start."""

import gc

# Collecting as often as by default takes a fifth of the time that importing PyTorch does.
gc.set_threshold(50_000)
