"""Export. Each operator's translation lives in its own folder."""

import subpixel.frameworks.torch.operators  # noqa: F401
from subpixel.frameworks.torch.export import translation_table

__all__ = ["translation_table"]
