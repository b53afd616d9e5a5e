"""From a file to a model, and from its tensors and attributes to PyTorch's and Python's values."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import torch
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto, numpy_helper

Source = str | os.PathLike[str] | bytes | onnx.ModelProto

DTYPES: dict[int, torch.dtype] = {
    TensorProto.BOOL: torch.bool,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.UINT32: torch.uint32,
    TensorProto.UINT64: torch.uint64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.COMPLEX64: torch.complex64,
    TensorProto.COMPLEX128: torch.complex128,
    TensorProto.FLOAT8E4M3FN: torch.float8_e4m3fn,
    TensorProto.FLOAT8E4M3FNUZ: torch.float8_e4m3fnuz,
    TensorProto.FLOAT8E5M2: torch.float8_e5m2,
    TensorProto.FLOAT8E5M2FNUZ: torch.float8_e5m2fnuz,
    TensorProto.FLOAT8E8M0: torch.float8_e8m0fnu,
}
_NUMPY_DTYPES = {dtype: onnx.helper.tensor_dtype_to_np_dtype(code) for code, dtype in DTYPES.items()}
_TORCH_DTYPES = {numpy: dtype for dtype, numpy in _NUMPY_DTYPES.items()}


def read_model(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    """The model with its local functions inlined, and the folder that may hold its external data."""
    folder, label = None, "the model"
    if isinstance(source, (str, os.PathLike)):
        path = Path(source)
        source, folder, label = path.read_bytes(), path.absolute().parent, str(path)
    if isinstance(source, bytes):
        try:
            source = onnx.load_model_from_string(source)
        except DecodeError as error:
            raise ValueError(f"{label} is not an ONNX model, or is truncated") from error
    if not isinstance(source, onnx.ModelProto):
        raise TypeError(
            f"path_or_model must be a path, bytes or an onnx.ModelProto, got {type(source).__name__}"
        )
    if not source.graph.output or not source.opset_import:
        raise ValueError(f"{label} is not an ONNX model, or is truncated: it has no outputs or no opset")
    if source.functions:
        try:
            source = onnx.inliner.inline_local_functions(source)
        except (onnx.checker.ValidationError, RuntimeError) as error:
            raise ValueError(f"the local functions of {label} are malformed: {error}") from error
    return source, folder


def type_name(code: int) -> str:
    """ONNX's name of an element type."""
    return TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else str(code)


def read_tensor(proto: TensorProto, folder: Path | None) -> torch.Tensor:
    """A stored tensor. The onnx package refuses external data that lies outside ``folder``."""
    external = proto.data_location == TensorProto.EXTERNAL
    if external and folder is None:
        raise ValueError(f"tensor {proto.name!r} is in external data: load the model by its path")
    try:
        return from_numpy(numpy_helper.to_array(proto, str(folder or "")))
    except (onnx.checker.ValidationError, OSError, RuntimeError, ValueError) as error:
        fault = f"its external data is missing, short or outside {folder}" if external else "it is damaged"
        raise ValueError(f"cannot read tensor {proto.name!r}: {fault} ({error})") from error


def read_attribute(attribute: AttributeProto, folder: Path | None) -> Any:
    """An attribute as a number, a string, a list or a tensor."""
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return read_tensor(value, folder) if isinstance(value, TensorProto) else value


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """A copy of an array. It goes by way of bytes, as PyTorch does not know NumPy's narrow floats."""
    if array.dtype not in _TORCH_DTYPES:
        raise TypeError(f"PyTorch has no element type for {array.dtype}")
    tensor = torch.empty(array.shape, dtype=_TORCH_DTYPES[array.dtype], device="cpu")
    _bytes(tensor).view(array.dtype).reshape(array.shape)[...] = array
    return tensor


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """The inverse of :func:`from_numpy`."""
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return _bytes(dense).view(_NUMPY_DTYPES[tensor.dtype]).reshape(tensor.shape)


def _bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)
