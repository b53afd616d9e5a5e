"""Compiled kernels on disk: in the user's cache, and in the folder that a wheel carries.

An entry's name covers the modules that a kernel is built from and all that they import, its content starts
with a checksum, and any trouble in reading only means compiling again.
"""

import contextlib
import functools
import hashlib
import importlib.resources
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

import platformdirs

CARRIED = Path(__file__).with_name("compiled")

_DIGEST = hashlib.sha256().digest_size
# Importing a kernel's module, or parsing it, takes longer than loading the kernel.
_IMPORT = re.compile(r"\n *(?:from ([\w.]+) import (\([^)]*|.*)|import ([\w.]+))")


def folder() -> Path:
    """Return the user's cache. Raises ``RuntimeError`` if that needs a home folder, and there is none."""
    return Path(os.environ.get("SUBPIXEL_CACHE_DIR") or platformdirs.user_cache_dir("subpixel")).expanduser()


def entry_name(key: str, modules: Iterable[str]) -> str:
    digests = b"".join(_scanned(module)[0] for module in sorted(with_imports(modules)))
    return hashlib.sha256(digests + key.encode()).hexdigest()[:32] + ".kernel"


def find(name: str) -> bytes | None:
    """Return the code of a sound entry from either folder."""
    with contextlib.suppress(RuntimeError):
        return read(CARRIED / name) or read(folder() / name)
    return None


def read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    packed = stored[_DIGEST:]
    return zlib.decompress(packed) if stored[:_DIGEST] == _checksum(path, packed) else None


def write(path: Path, code: bytes) -> None:
    """Store ``code`` in one step, so that processes may race to do so."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # On Windows, `tempfile` takes a folder that it may not write for a name in use, and tries on for hours.
    draft, packed = path.with_suffix(f".{os.urandom(8).hex()}"), zlib.compress(code)
    try:
        draft.write_bytes(_checksum(path, packed) + packed)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _checksum(path: Path, packed: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + packed).digest()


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
    return file.read_bytes().replace(b"\r\n", b"\n") if file.is_file() else b""
