"""Register ``torch.ops.subpixel``: for each operator, a forward and a backward one.

Exported programs store calls of these, so the schemas are a stored format: add new operators or
trailing arguments with defaults, and change nothing else. The arguments are the arrays, then the
fields of the options in ``subpixel.geometry.options``, then the backend.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from subpixel.frameworks.torch import batching, composite, internals, launch
from subpixel.frameworks.torch.layout import empty
from subpixel.frameworks.torch.linear import ResizeRules, RoIAlignRules
from subpixel.frameworks.torch.multilinear import BackwardRules, Form, ForwardRules
from subpixel.geometry import options as geometry
from subpixel.geometry.operands import check_operands

FORWARD: dict[str, Any] = {}
DIRECT: dict[str, Any] = {}  # the same without the dispatcher, for plain CPU tensors

_LIBRARY = torch.library.Library("subpixel", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)


def _define(name: str, arguments: Sequence[str], results: str = "Tensor") -> Any:
    _LIBRARY.define(f"{name}({', '.join(filter(None, arguments))}) -> {results}", tags=_TAGS)
    return getattr(torch.ops.subpixel, name).default


def _implement(op: Any, kernel: Any, fake: Any, autograd: Any, vmap: Any) -> None:
    _LIBRARY.impl(op, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(op, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    torch.library.register_vmap(op, vmap, lib=_LIBRARY)


def _implement_forward(name: str, op: Any, kind: Any, rules: Any, vmap: Any) -> None:
    count, differentiate = rules.count, internals.autograd_kernel(op, rules)

    def split(arguments: Sequence[Any]) -> tuple[Sequence[Any], Any, str]:
        return arguments[:count], kind(*arguments[count:-1]), arguments[-1]

    def fake(*arguments: Any) -> Tensor:
        return launch.result(name, *split(arguments)[:2])

    def kernel(*arguments: Any) -> Tensor:
        tensors, options, backend = split(arguments)
        check_operands(name, tensors, options)
        out = composite.instead_of_kernels(name, tensors, options, backend)
        if out is None:
            out = launch.result(name, tensors, options)
            launch.forward(name, out, tensors, options, backend)
        return out

    def autograd(keyset: Any, *arguments: Any) -> Tensor:
        # The ONNX exporter must see the operator itself, on every device.
        exporting = "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
        out = None if exporting else composite.instead_of_kernels(name, *split(arguments))
        return differentiate(keyset, *arguments) if out is None else out

    def direct(tensors: Sequence[Any], options: Any, backend: str) -> Tensor:
        if torch.is_grad_enabled() and True in [t.requires_grad for t in tensors if t is not None]:
            return differentiate(lambda: launch.eager(name, tensors, options), *tensors, *options, backend)
        return launch.eager(name, tensors, options)

    _implement(op, kernel, fake, autograd, vmap)
    FORWARD[name], DIRECT[name] = op, direct


def _with_shortcut(op: Any, kernel: Any, tensors: int) -> Any:
    """``op``, skipping the dispatcher in an ordinary backward pass."""

    def call(*arguments: Any) -> Any:
        recorded = torch.is_grad_enabled() or torch.compiler.is_compiling()
        return (op if recorded or not internals.is_eager(arguments[:tensors]) else kernel)(*arguments)

    return call


def _multilinear(name: str, slots: str, extra: str, kind: Any, options: str, **traits: Any) -> None:
    """The backward operator returns a gradient for each slot; one that is not wanted is empty."""
    count, constant = slots.count(",") + 1, extra if traits.get("has_constant") else ""
    forward = _define(name, [slots, extra, options, "str backend"])
    backward = _define(
        f"{name}_backward",
        ["Tensor grad", slots, constant, options, "str backend", "bool[] wanted"],
        f"({', '.join(['Tensor'] * count)})",
    )
    tensors = 1 + count + bool(constant)

    def fake(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        pairs = zip(arguments[:count], arguments[-1], strict=True)
        return tuple(launch.gradient(name, slot) if want else grad.new_empty(0) for slot, want in pairs)

    def kernel(*arguments: Any) -> tuple[Tensor, ...]:
        options, (backend, wanted) = kind(*arguments[tensors:-2]), arguments[-2:]
        check_operands(name, arguments[1:tensors], options, arguments[0])
        grads = fake(*arguments)
        destinations = [grad if want else None for grad, want in zip(grads, wanted, strict=True)]
        launch.backward(name, destinations, arguments[:tensors], options, backend)
        return grads

    form = Form(forward, _with_shortcut(backward, kernel, tensors), count, **traits)
    _implement_forward(name, forward, kind, ForwardRules(form), batching.multilinear(form, False))
    autograd = internals.autograd_kernel(backward, BackwardRules(form))
    _implement(backward, kernel, fake, autograd, batching.multilinear(form, True))


def _linear(name: str, constants: str, kind: Any, options: str, rules: Any, vmap: Callable[..., Any]) -> None:
    forward = _define(name, ["Tensor input", constants, options, "str backend"])
    backward = _define(
        f"{name}_backward",
        ["Tensor grad", constants, options, "str backend", "SymInt[] input_size", "bool input_channels_last"],
    )

    def fake(grad: Tensor, *arguments: Any) -> Tensor:
        return empty(grad, *arguments[-2:])

    def kernel(*arguments: Any) -> Tensor:
        *settings, backend = arguments[rules.count : -2]
        result = fake(*arguments)
        check_operands(name, (result, *arguments[1 : rules.count]), kind(*settings), arguments[0])
        launch.backward(name, [result], arguments[: rules.count], kind(*settings), backend)
        return result

    forward_rules = rules(forward, _with_shortcut(backward, kernel, rules.count), False)
    _implement_forward(name, forward, kind, forward_rules, vmap(forward, False))
    autograd = internals.autograd_kernel(backward, rules(forward, backward, True))
    _implement(backward, kernel, fake, autograd, vmap(backward, True))


def _interleaved(offset: Tensor) -> Sequence[Tensor]:
    return offset[:, 0::2], offset[:, 1::2]


_multilinear(
    "deform_conv2d",
    "Tensor input, Tensor offset, Tensor? mask, Tensor weight",
    "Tensor? bias",
    geometry.DeformConv,
    "SymInt[] stride, SymInt[] padding, SymInt[] dilation, str convention",
    has_bias=True,
    components=_interleaved,
)
_multilinear(
    "conv_transpose2d",
    "Tensor input, Tensor weight",
    "Tensor? bias",
    geometry.ConvTranspose,
    "SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups",
    has_bias=True,
)
_multilinear(
    "deform_attention",
    "Tensor value, Tensor sampling_locations, Tensor attention_weights",
    "Tensor spatial_shapes",
    geometry.DeformAttention,
    "",
    has_constant=True,
    components=lambda locations: (locations[..., 0], locations[..., 1]),
)
_multilinear(
    "deform_aggregate",
    "Tensor input, Tensor offset, Tensor mask",
    "",
    geometry.DeformAggregate,
    "SymInt[] kernel_size, SymInt[] stride, SymInt[] padding, SymInt[] dilation, float offset_scale, "
    "bool remove_center",
    components=_interleaved,
)
_linear(
    "roi_align",
    "Tensor boxes, Tensor? jet, Tensor? selector",
    geometry.RoIAlign,
    "SymInt[] output_size, float spatial_scale, SymInt sampling_ratio, bool aligned, str mode, "
    "bool position_sensitive, bool channels_last",
    RoIAlignRules,
    batching.roi_align,
)
_linear(
    "resize",
    "",
    geometry.Resize,
    "int[] axes, SymInt[] sizes, float[] scales, str mode, str coordinate_transformation_mode, "
    "str nearest_mode, float cubic_coeff_a, bool exclude_outside, bool antialias, float[] roi, "
    "float extrapolation_value, str keep_aspect_ratio_policy, str like",
    ResizeRules,
    batching.resize,
)
