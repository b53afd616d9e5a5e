"""Look up PyTorch's private names, which any release may remove."""

import functools
import pkgutil
import warnings
from typing import Any

_warned = False


def find(path: str, owner: Any = None) -> Any:
    """The object at a dotted path, or an attribute of ``owner``; else None, with one warning a process."""
    global _warned
    try:
        return (
            pkgutil.resolve_name(path) if owner is None else functools.reduce(getattr, path.split("."), owner)
        )
    except (AttributeError, ImportError):
        if not _warned:
            _warned = True
            warnings.warn(f"This PyTorch has no {path}: subpixel takes the public route.", stacklevel=2)
        return None
