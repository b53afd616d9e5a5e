"""The version of the ``DCNv3`` stand-in, for ``importlib.metadata`` and ``pkg_resources``.

This module also stands in for ``pkg_resources`` itself, which recent setuptools lacks.
"""

import importlib.metadata
import re
import sys
from typing import Any

from subpixel.compat import edits
from subpixel.compat.imports import AfterImport

__all__: list[str] = []
EXTRAS = {
    "get_distribution": importlib.metadata.distribution,
    "DistributionNotFound": importlib.metadata.PackageNotFoundError,
}
NAME, VERSION = "DCNv3", "1.1"  # InternImage takes the version for a float


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Name: {NAME}\nVersion: {VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return path


class _Announcer(AfterImport):
    def find_distributions(self, context: Any = None) -> list[_Distribution]:
        """Only when asked by name, so that lists of what is installed stay true."""
        return [_Distribution()] if str(getattr(context, "name", None)).lower() == NAME.lower() else []


def announce() -> None:
    hook = _Announcer(re.compile("pkg_resources"), _teach)
    sys.meta_path.insert(0, hook)
    edits.on_undo(hook.remove)
    if (module := sys.modules.get("pkg_resources")) is not None:
        _teach(module)


def _teach(pkg_resources: Any) -> None:
    if not hasattr(pkg_resources, "working_set"):  # the stand-in
        return
    theirs, ours = (
        pkg_resources.get_distribution,
        pkg_resources.Distribution(project_name=NAME, version=VERSION),
    )
    edits.set_attribute(
        pkg_resources, "get_distribution", lambda dist: ours if dist == NAME else theirs(dist)
    )
