"""The adapter for PyTorch tensors. ``torch.compile`` traces everything in this module."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from subpixel import settings
from subpixel.frameworks.kernels import WITH_BIAS
from subpixel.frameworks.torch import composite, internals, operators

KIND = "a PyTorch tensor"
_NAMES = {dtype: str(dtype)[6:] for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def accepts(array: Any) -> bool:
    return isinstance(array, Tensor)


def dtype_name(array: Tensor) -> str:
    if array.layout is not torch.strided or array.is_nested:
        return "a tensor that is not dense"
    return _NAMES[array.dtype]


def device(array: Tensor) -> torch.device:
    return array.device


def values(array: Tensor) -> np.ndarray | None:
    if torch.compiler.is_compiling() or not array.is_cpu or not internals.is_plain(array):
        return None
    return array.numpy(force=True)


def permute(array: Tensor, axes: tuple[int, ...]) -> Tensor:
    return array.permute(axes)


def cast(array: Tensor, dtype: str) -> Tensor:
    return array.to(getattr(torch, dtype))


def stop_gradient(array: Tensor) -> Tensor:
    return array.detach()


def integers(items: Any) -> Tensor:
    return torch.tensor(items, dtype=torch.int64, device="cpu")


def label_parts(parts: Sequence[Tensor], like: Tensor) -> Tensor:
    """One (L, 4) tensor an image, as (K, 5) rows that start with the image's index."""
    if not parts:
        return like.new_empty((0, 5), dtype=torch.float32)
    images = torch.cat([torch.full_like(part[:, :1], image) for image, part in enumerate(parts)])
    return torch.cat([images, torch.cat(list(parts))], 1)


def label_runs(corners: Tensor, counts: Tensor) -> Tensor:
    """(K, 4) boxes and the count of each image, as (K, 5). Boxes beyond the counts get index N."""
    ends = counts.to(corners.device).cumsum(0)
    images = (torch.arange(corners.shape[0], device=corners.device)[:, None] >= ends).sum(1, keepdim=True)
    return torch.cat([images.to(corners.dtype), corners], 1)


def run(operator: str, arrays: Sequence[Any], options: Any) -> Tensor:
    if operator in WITH_BIAS:
        arrays = _autocast(arrays)
    if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
        import subpixel.onnx.export as export

        return export.run(operator, arrays, options)
    return call_operator(operator, arrays, options)


def call_operator(operator: str, arrays: Sequence[Any], options: Any) -> Tensor:
    """Call ``torch.ops.subpixel.<operator>``."""
    if operator == "roi_align":
        arrays = (*arrays, None, None if options.mode == "avg" else arrays[0].detach())
    backend = settings.choice.backend
    if not torch.compiler.is_compiling() and backend in ("auto", "cpu") and internals.is_eager(arrays):
        return operators.DIRECT[operator](arrays, options, backend)
    return operators.FORWARD[operator](*arrays, *options, backend)


def _autocast(arrays: Sequence[Any]) -> Sequence[Any]:
    """Cast a convolution's input, weight and bias (the first array and the last two) as conv2d does."""
    if not composite.is_autocast(arrays[0]):
        return arrays
    dtype = torch.get_autocast_dtype(arrays[0].device.type)
    input, weight, bias = (
        array if array is None or array.dtype == torch.float64 else array.to(dtype)
        for array in (arrays[0], *arrays[-2:])
    )
    return input, *arrays[1:-2], weight, bias
