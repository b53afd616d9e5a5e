"""External data: the bytes of a tensor that lie in a file beside the model."""

import math
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

_SHARED_BLOBS = ".huggingface-shared-blobs"  # marks the store that the repositories of one cache share


def read_external(proto: TensorProto, model: Path) -> np.ndarray:
    """Read a tensor from its file beside ``model``. No more is read than the tensor's shape holds."""
    entries = {entry.key: entry.value for entry in proto.external_data}
    dtype = helper.tensor_dtype_to_np_dtype(proto.data_type)
    size, offset = math.prod(proto.dims) * dtype.itemsize, int(entries.get("offset", 0))
    if int(entries.get("length", 0)) not in (0, size):
        raise ValueError(f"it is said to have {entries['length']} bytes, but its shape takes {size}")
    if min(offset, *proto.dims, 0) < 0:
        raise ValueError(f"its offset {offset} or its shape {list(proto.dims)} is negative")
    file = _located(entries.get("location", ""), model)
    if offset + size > (length := file.stat().st_size):
        raise ValueError(f"it ends at byte {offset + size}, but {file} has {length}")
    return np.fromfile(file, np.uint8, size, offset=offset).view(dtype).reshape(proto.dims)


def _located(location: str, model: Path) -> Path:
    """Find a data file. As in ONNX Runtime, it must be in the folder of the model or of its real file."""
    if Path(location).anchor:
        raise ValueError(f"{location!r} is not a relative path")
    named = model.parent / location
    file, folders = named.resolve(), (model.parent.resolve(), model.resolve().parent)
    if not any(file.is_relative_to(folder) for folder in folders) and not _is_shared_blob(named, model):
        raise ValueError(f"{location!r} leads out of the folder")
    if not file.is_file():
        raise ValueError(f"{location!r} is not a file")
    return file


def _is_shared_blob(data: Path, model: Path) -> bool:
    """Say whether both link to one Hugging Face repository's blobs, and the data's on to the cache."""
    if not (data.is_symlink() and model.is_symlink()):
        return False
    blobs, own = ((link.parent / link.readlink()).parent.resolve() for link in (data, model))
    store = blobs.parent.parent / "blobs"
    return blobs == own and (store / _SHARED_BLOBS).is_file() and data.resolve().is_relative_to(store)
