"""An operator's forward and backward pass as separate calls, which is how compiled modules offer them.

A *binder* is a function that checks its arguments, the image first, and returns the operator's ``Call``.
What it computes on the way is differentiable PyTorch code.
"""

import functools
import inspect
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from subpixel import settings
from subpixel.compat.hooks.errors import Function, as_compiled
from subpixel.core.call import Call
from subpixel.core.record import Array, Step
from subpixel.frameworks.torch.composite import without_autocast
from subpixel.frameworks.torch.operators import RULE_OPS
from subpixel.ops import arguments as check

Binder = Callable[..., Call]


def forward(bind: Binder, image: Tensor, *arguments: object) -> Tensor:
    """Run the operator. As from compiled code, the result is contiguous and takes no notice of autocast."""
    call = _checked(bind, (image, *arguments))
    with without_autocast(image):
        return call.framework.run(call).contiguous()


def backward(bind: Binder, grad: Tensor, *arguments: object, wanted: Sequence[int] = (0,)) -> list[Tensor]:
    """Return the gradients of the arguments with the ``wanted`` indices. No forward kernel runs."""
    check.float_arrays({"input": arguments[0], "grad_output": grad})
    with torch.inference_mode(False), torch.enable_grad():
        leaves = _leaves(arguments, wanted)
        call = _checked(bind, leaves)
        operands: Sequence[Array] = call.operands()
    shape = call.operator.result_shape(operands, call.options)
    check.shape("grad_output", grad, (shape[0], *shape[2:], shape[1]) if call.nhwc else shape, "the result's")

    needed = [operand is not None and operand.requires_grad for operand in operands]
    rule = call.operator.rule(RULE_OPS, Step.forward(call.operator, call.options, settings.choice.backend))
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


def pair(name: str, bind: Binder, *, gradients: Sequence[str], grad_after: str) -> tuple[Function, Function]:
    """Make a compiled module's ``<name>_forward``, with the binder's parameters, and ``<name>_backward``.

    The backward function takes ``grad_output`` too, right after the parameter ``grad_after``. It returns the
    gradients of the parameters that ``gradients`` names.
    """
    signature = inspect.signature(bind).parameters
    names, parameters = list(signature), list(signature.values())
    place, wanted = names.index(grad_after) + 1, [names.index(each) for each in gradients]
    parameters.insert(place, inspect.Parameter("grad_output", inspect.Parameter.POSITIONAL_OR_KEYWORD))

    def run_backward(*arguments: Any) -> list[Tensor]:
        grad, others = arguments[place], (*arguments[:place], *arguments[place + 1 :])
        check.float_arrays({names[index]: others[index] for index in wanted})
        return backward(bind, grad, *others, wanted=wanted)

    return (
        with_signature(functools.partial(forward, bind), f"{name}_forward", list(signature.values())),
        with_signature(run_backward, f"{name}_backward", parameters),
    )


def with_signature(function: Function, name: str, parameters: Sequence[inspect.Parameter]) -> Function:
    """Wrap a function that takes its arguments by position, so that it has this name and these parameters."""
    signature = inspect.Signature(parameters)
    least, most = sum(each.default is each.empty for each in parameters), len(parameters)

    def named(*args: object, **kwargs: object) -> object:
        is_plain = not kwargs and least <= len(args) <= most  # binding is slow
        return function(*(args if is_plain else signature.bind(*args, **kwargs).args))

    named.__name__, vars(named)["__signature__"] = name, signature
    return named


def recomputed(
    function: Function, grad: Tensor, *arguments: object, wanted: Sequence[int] = (0,)
) -> list[Tensor]:
    """Return gradients as :func:`backward` does, for a function whose forward pass has to run again."""
    check.float_arrays({"input": arguments[0], "grad_output": grad})
    with torch.inference_mode(False), torch.enable_grad():
        leaves = _leaves(arguments, wanted)
        result = function(*leaves)
    check.shape("grad_output", grad, tuple(result.shape), "the result's")
    found = torch.autograd.grad(result, [leaves[index] for index in wanted], grad, materialize_grads=True)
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
def _checked(bind: Binder, arguments: Sequence[object]) -> Call:
    return bind(*arguments)


def _leaves(arguments: Sequence[object], wanted: Container[int]) -> list[Any]:
    """Detach the float tensors, and have the ``wanted`` ones require a gradient. All else stays as it is."""
    return [
        (each.clone() if each.is_inference() else each).detach().requires_grad_(index in wanted)
        if isinstance(each, Tensor) and each.is_floating_point()
        else each
        for index, each in enumerate(arguments)
    ]
