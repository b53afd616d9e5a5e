"""An operator's two passes as separate calls, which is how an ``autograd.Function`` wants them.

Each takes ``bind``, which turns tensors into the operator's checked call with differentiable PyTorch code.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from subpixel import settings
from subpixel.compat.errors import as_compiled
from subpixel.core.call import Call
from subpixel.core.record import Step
from subpixel.frameworks.torch.composite import without_autocast
from subpixel.frameworks.torch.operators import HOST
from subpixel.ops import arguments as check


def forward(bind: Callable[..., Call], *tensors: Any) -> Tensor:
    """Contiguous and of the first tensor's dtype: compiled modules know nothing of autocast."""
    call = _checked(bind, tensors)
    with without_autocast(tensors[0]):
        return call.framework.run(call).contiguous()


def backward(
    bind: Callable[..., Call], grad: Tensor, *tensors: Any, wanted: Sequence[int] | None = None
) -> list[Tensor]:
    """The gradients of the tensors, or of those with the ``wanted`` indices. No forward kernel runs."""
    check.float_arrays({"input": tensors[0], "grad_output": grad})
    wanted = range(len(tensors)) if wanted is None else wanted
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [_leaf(tensor, index in wanted) for index, tensor in enumerate(tensors)]
        call = _checked(bind, leaves)
        operands: Sequence[Any] = call.operands()
    shape = call.operator.result_shape(operands, call.options)
    check.shape("grad_output", grad, (shape[0], *shape[2:], shape[1]) if call.nhwc else shape, "the result's")

    needed = [operand is not None and operand.requires_grad for operand in operands]
    rule = call.operator.rule(HOST, Step.forward(call.operator, call.options, settings.choice.backend))
    with torch.no_grad(), without_autocast(grad):
        _, *grads = rule.vjp(
            (None, *operands), (call.from_user(grad), *[None] * len(needed)), (False, *needed)
        )
    reached = [index for index, need in enumerate(needed) if need]
    found = torch.autograd.grad(
        [operands[index] for index in reached],
        [leaves[index] for index in wanted],
        [grads[index] for index in reached],
        materialize_grads=True,
    )
    return [gradient.detach().contiguous() for gradient in found]


def recomputed(function: Callable[..., Tensor], grad: Tensor, *tensors: Tensor) -> list[Tensor]:
    """The gradients of a function of several operators, for which it runs again."""
    check.float_arrays({"input": tensors[0], "grad_output": grad})
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [_leaf(tensor, True) for tensor in tensors]
        result = function(*leaves)
    check.shape("grad_output", grad, tuple(result.shape), "the result's")
    found = torch.autograd.grad(result, leaves, grad, materialize_grads=True)
    return [gradient.contiguous() for gradient in found]


@torch.no_grad()
def write(buffers: dict[str, Tensor], results: Sequence[Tensor], added: Container[str] = ()) -> None:
    """Fill the caller's tensors, or none if one does not fit. Those named in ``added`` are added to."""
    pairs = list(zip(buffers.items(), results, strict=True))
    for (name, buffer), result in pairs:
        check.float_arrays({"input": result, name: buffer})
        check.shape(name, buffer, tuple(result.shape), "what is written to it")
    for (name, buffer), result in pairs:
        (buffer.add_ if name in added else buffer.copy_)(result)


@as_compiled
def _checked(bind: Callable[..., Call], tensors: Sequence[Any]) -> Call:
    return bind(*tensors)


def _leaf(tensor: Any, wanted: bool) -> Any:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        return tensor  # ``bind`` says what is wrong with it
    return (tensor.clone() if tensor.is_inference() else tensor).detach().requires_grad_(wanted)


def wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
