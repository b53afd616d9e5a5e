"""Compiled kernels on disk.

Numba's own cache misses edits to helpers in other files, raises where no folder is writable, and
loads damaged code. Here an entry's name covers the modules that a kernel is built from and all that they
import, its content starts with a checksum, and any trouble only means compiling again.
"""

import contextlib
import functools
import hashlib
import importlib.resources
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

import platformdirs

_DIGEST = hashlib.sha256().digest_size
# Importing a kernel's module would load Numba, and parsing it takes longer than loading the kernel.
_IMPORT = re.compile(r"\n *(?:from ([\w.]+) import (\([^)]*|.*)|import ([\w.]+))")


def read(key: str, modules: Iterable[str]) -> bytes | None:
    try:
        path = _path(key, modules)
        stored = path.read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: there is no home folder
        return None
    code = stored[_DIGEST:]
    return code if stored[:_DIGEST] == _checksum(path, code) else None


def write(key: str, modules: Iterable[str], code: bytes) -> None:
    """Store ``code`` in one step, so that processes may race to do so."""
    with contextlib.suppress(OSError, RuntimeError):
        path = _path(key, modules)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(_checksum(path, code) + code)
            draft.replace(path)


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _path(key: str, modules: Iterable[str]) -> Path:
    folder = os.environ.get("SUBPIXEL_CACHE_DIR") or platformdirs.user_cache_dir("subpixel")
    digests = b"".join(_scanned(module)[0] for module in sorted(with_imports(modules)))
    return Path(folder, hashlib.sha256(digests + key.encode()).hexdigest()[:32] + ".kernel")


def with_imports(modules: Iterable[str]) -> set[str]:
    """Add to these modules all that they import, at any depth, of subpixel or of their own package."""
    found, left = set(), list(modules)
    for module in left:
        if module not in found:
            found.add(module)
            left += _scanned(module)[1]
    return found


@functools.cache
def _scanned(module: str) -> tuple[bytes, list[str]]:
    """Return the digest of a module's source, and the modules that it names in its imports."""
    source, imported = _source(module) or _source(f"{module}.__init__"), []
    for parent, names, plain in _IMPORT.findall("\n" + source.decode()):
        if (parent or plain).partition(".")[0] not in ("subpixel", module.partition(".")[0]):
            continue
        if plain or _source(parent):
            imported.append(plain or parent)
        else:  # what comes from a package is one of its modules, or else a name in its __init__
            inner = [f"{parent}.{name}" for name in re.findall(r"(\w+)(?: as \w+)?", names)]
            imported += [name if _source(name) or _source(f"{name}.__init__") else parent for name in inner]
    return hashlib.sha256(source).digest(), imported


@functools.cache
def _source(module: str) -> bytes:
    package, _, inner = module.partition(".")
    file = importlib.resources.files(package) / f"{inner.replace('.', '/')}.py"
    return file.read_bytes() if file.is_file() else b""
