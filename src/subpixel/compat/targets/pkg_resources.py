"""The version of the ``DCNv3`` stand-in, which InternImage asks of ``pkg_resources``.

Recent setuptools lacks that module, so it gets a stand-in too, made of ``importlib.metadata``.
"""

import importlib.metadata
from pathlib import Path
from types import ModuleType

from subpixel.compat.hooks import edits
from subpixel.compat.hooks.imports import Watcher
from subpixel.compat.hooks.table import Target

EXTRAS = {
    "get_distribution": importlib.metadata.distribution,
    "DistributionNotFound": importlib.metadata.PackageNotFoundError,
}
NAME, VERSION = "DCNv3", "1.1"  # InternImage takes the version for a float


class _Distribution(importlib.metadata.Distribution):
    """The metadata of a DCNv3 that is not installed."""

    def read_text(self, filename: str) -> str | None:
        return f"Name: {NAME}\nVersion: {VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: object) -> Path:
        return Path(str(path))


class _DistributionFinder(Watcher):
    """An import hook, which ``importlib.metadata`` also asks for distributions."""

    def find_distributions(self, context: object = None) -> list[_Distribution]:
        """Answer only when asked by name, so that lists of what is installed stay true."""
        return [_Distribution()] if str(getattr(context, "name", None)).lower() == NAME.lower() else []


def declare_version() -> None:
    """Have ``importlib.metadata`` and any real ``pkg_resources`` know DCNv3, until ``unpatch()``."""
    _DistributionFinder([Target("pkg_resources", edits="pkg_resources")]).install(edits.undo)


def edit(module: ModuleType) -> None:
    """Make a real ``pkg_resources.get_distribution`` answer for DCNv3."""
    if hasattr(module, "working_set"):
        theirs, ours = module.get_distribution, module.Distribution(project_name=NAME, version=VERSION)
        edits.set_attribute(module, "get_distribution", lambda dist: ours if dist == NAME else theirs(dist))
