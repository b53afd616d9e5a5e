"""Compiled kernels on disk.

Numba's own cache misses edits to helpers in other files, raises where no folder is writable, and
loads damaged code. Here an entry's name covers the engine's sources and all those beside the kernel, its
content starts with a checksum, and any trouble only means compiling again.
"""

import contextlib
import functools
import hashlib
import importlib.resources
import os
import tempfile
from pathlib import Path

import platformdirs

_DIGEST = hashlib.sha256().digest_size


def read(key: str, package: str) -> bytes | None:
    try:
        path = _path(key, package)
        stored = path.read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: there is no home folder
        return None
    code = stored[_DIGEST:]
    return code if stored[:_DIGEST] == _checksum(path, code) else None


def write(key: str, package: str, code: bytes) -> None:
    """Store ``code`` in one step, so that processes may race to do so."""
    with contextlib.suppress(OSError, RuntimeError):
        path = _path(key, package)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(_checksum(path, code) + code)
            draft.replace(path)


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _path(key: str, package: str) -> Path:
    folder = os.environ.get("SUBPIXEL_CACHE_DIR") or platformdirs.user_cache_dir("subpixel")
    sources = b"".join(map(_sources, ("subpixel.cpu", "subpixel.cpu.kernels", package)))
    return Path(folder, hashlib.sha256(sources + key.encode()).hexdigest()[:32] + ".kernel")


@functools.cache
def _sources(package: str) -> bytes:
    files = sorted(importlib.resources.files(package).iterdir(), key=lambda file: file.name)
    return hashlib.sha256(b"".join(file.read_bytes() for file in files if file.name.endswith(".py"))).digest()
