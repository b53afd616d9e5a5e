"""Checks for any PyTorch callable: ours, or your own kernel. A failure raises ``AssertionError``."""

from subpixel.testing.consistency import check_consistency
from subpixel.testing.gradients import check_gradients
from subpixel.testing.report import ConsistencyReport

__all__ = ["ConsistencyReport", "check_consistency", "check_gradients"]
