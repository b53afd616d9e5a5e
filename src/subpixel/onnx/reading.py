"""Reads a model's tensors and attributes as PyTorch's and Python's values."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import AttributeProto, TensorProto, numpy_helper

from subpixel.onnx.external import read_external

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
}
E8M0: Any = getattr(torch, "float8_e8m0fnu", None)  # from PyTorch 2.7
if E8M0 is not None:
    DTYPES[TensorProto.FLOAT8E8M0] = E8M0
_NUMPY_DTYPES = {dtype: onnx.helper.tensor_dtype_to_np_dtype(code) for code, dtype in DTYPES.items()}
_TORCH_DTYPES = {numpy: dtype for dtype, numpy in _NUMPY_DTYPES.items()}


def type_name(code: int) -> str:
    """Return ONNX's name of an element type, for a message that it is not supported."""
    if code == TensorProto.FLOAT8E8M0 and E8M0 is None:
        return "FLOAT8E8M0, which needs PyTorch 2.7"
    return TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else str(code)


def unwrapped(declared: onnx.TypeProto) -> tuple[list[str], onnx.TypeProto]:
    """Split a type into its containers, such as ``["optional", "sequence"]``, and the type inside."""
    holders = []
    while (kind := declared.WhichOneof("value")) in ("optional_type", "sequence_type"):
        holders.append(kind.removesuffix("_type"))
        declared = getattr(declared, kind).elem_type
    return holders, declared


def read_tensor(proto: TensorProto, path: Path | None) -> torch.Tensor:
    """Read a stored tensor. External data needs the ``path`` of the model."""
    external = proto.data_location == TensorProto.EXTERNAL
    if external and path is None:
        raise ValueError(f"tensor {proto.name!r} is in external data: load the model by its path")
    try:
        return from_numpy(read_external(proto, path) if external and path else numpy_helper.to_array(proto))
    except (OSError, RuntimeError, ValueError) as error:
        fault = f"its external data is missing, short or outside the folder of {path}"
        raise ValueError(
            f"cannot read tensor {proto.name!r}: {fault if external else 'it is damaged'} ({error})"
        ) from error


def read_attribute(attribute: AttributeProto, path: Path | None) -> Any:
    """Read an attribute as a number, a string, a list or a tensor."""
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return read_tensor(value, path) if isinstance(value, TensorProto) else value


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """Copy an array to a tensor. It goes by way of bytes, as PyTorch does not know NumPy's narrow floats."""
    if array.dtype not in _TORCH_DTYPES:
        raise TypeError(f"PyTorch has no element type for {array.dtype}")
    dtype = _TORCH_DTYPES[array.dtype]
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    # Memory that NumPy has seen can never grow or shrink again, so the tensor gets its own.
    raw = torch.tensor(array.ravel().view(np.uint8), device="cpu")
    return raw.view(dtype).reshape(array.shape).detach()


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Copy a tensor to an array, by way of bytes as in :func:`from_numpy`."""
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    raw = dense.view(-1).view(torch.uint8).numpy() if dense.numel() else np.empty(0, np.uint8)
    return raw.view(_NUMPY_DTYPES[tensor.dtype]).reshape(tensor.shape)
