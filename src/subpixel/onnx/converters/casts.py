"""Conversions between element types."""

from typing import Literal

import torch
from torch import Tensor

from subpixel.onnx.converters.table import Fixed, NodeFacts, Objection, converts
from subpixel.onnx.reading import DTYPES, E8M0, type_name

RoundMode = Literal["up", "down", "nearest"]


def unknown_type(attribute: str) -> Objection:
    """Make an objection to nodes whose ``attribute`` names an element type that PyTorch lacks."""

    def objection(node: NodeFacts) -> str | None:
        code = node.get(attribute)
        return None if code is None or code in DTYPES else f"{attribute}={type_name(code)}"

    return objection


@converts("Cast", objection=unknown_type("to"))
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: RoundMode = "up") -> Tensor:
    return _convert(x, DTYPES[to], bool(saturate), round_mode)


@converts("CastLike")
def cast_like(x: Tensor, like: Fixed, *, saturate: int = 1, round_mode: RoundMode = "up") -> Tensor:
    return _convert(x, like.dtype, bool(saturate), round_mode)


def _convert(x: Tensor, dtype: torch.dtype, saturate: bool, round_mode: str) -> Tensor:
    if not dtype.is_floating_point or dtype.itemsize > 1 or x.dtype == dtype:
        return x.to(dtype)
    x = x if x.dtype == torch.float64 else x.float()
    if dtype == E8M0:
        return _power_of_two(x, saturate, round_mode)
    largest = torch.finfo(dtype).max
    if saturate:
        return x.clamp(-largest, largest).to(dtype)
    if dtype == torch.float8_e4m3fn:  # PyTorch may saturate this type; 464 is the last to round to 448
        x = torch.where(x.abs() > 464, torch.nan, x)
    return x.to(dtype)


def _power_of_two(x: Tensor, saturate: bool, round_mode: str) -> Tensor:
    """Round to E8M0, whose byte is an exponent with a bias of 127, or 255 for NaN."""
    fraction, exponent = torch.frexp(x.abs())
    up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": fraction > 1}[round_mode]
    code = torch.where(x == 0, -1, torch.where(x.isinf(), 255, exponent + 126 + up))
    code = code.clamp(0, 254) if saturate else torch.where((code < 0) | (code > 254), 255, code)
    return torch.where(x.isnan(), 255, code).to(torch.uint8).view(E8M0)
