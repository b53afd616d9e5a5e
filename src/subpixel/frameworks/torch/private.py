"""Look up private names of other libraries, any of which a new release may drop."""

import functools
import pkgutil
import warnings
from typing import Any

_warned: list[str] = []


def find(path: str, owner: Any = None) -> Any:
    """Return the object at a dotted path, which starts from ``owner`` if there is one.

    If it is gone the result is None, and the caller takes a public route. The first loss is reported.
    """
    try:
        return (
            pkgutil.resolve_name(path) if owner is None else functools.reduce(getattr, path.split("."), owner)
        )
    except (AttributeError, ImportError):
        if not _warned:
            _warned.append(path)
            warnings.warn(
                f"subpixel cannot find the private name {path} in this release of PyTorch, so it uses public "
                "API or its reference instead. Results are the same, but may come more slowly.",
                stacklevel=2,
            )
        return None
