"""The steps of mmcv's ``SyncBatchNorm``, between which mmcv itself reduces over the ranks.

Data is (N, C, pixels), statistics are float32, and each step writes into its last arguments.
"""

from torch import Tensor

from subpixel.ops import arguments as check

_PER_CHANNEL = (0, 2)


def forward_mean(input: Tensor, mean: Tensor) -> None:
    mean.copy_(input.mean(_PER_CHANNEL, dtype=mean.dtype))


def forward_var(input: Tensor, mean: Tensor, var: Tensor) -> None:
    var.copy_((input - mean[:, None]).square_().mean(_PER_CHANNEL))


def forward_output(
    input: Tensor, mean: Tensor, var: Tensor, weight: Tensor | None, bias: Tensor | None,
    running_mean: Tensor | None, running_var: Tensor | None, norm: Tensor, std: Tensor, output: Tensor,
    eps: float, momentum: float | Tensor, group_size: int,
) -> None:  # fmt: skip
    """Fill ``std``, ``norm`` and ``output``, and update the running statistics of ``group_size`` ranks."""
    given = {"weight": weight, "bias": bias, "running_mean": running_mean, "running_var": running_var}
    for name, tensor in given.items():
        if tensor is not None:
            check.shape(name, tensor, (input.shape[1],), "one value a channel of input")
    std.copy_((var + eps).sqrt())
    norm.copy_(input).sub_(mean[:, None]).div_(std[:, None])
    output.copy_(norm if weight is None or bias is None else bias[:, None].addcmul(norm, weight[:, None]))
    if running_mean is not None and running_var is not None:
        count = input.shape[0] * input.shape[2] * group_size
        unbiased = var * (count / (count - 1)) if count > 1 else var
        for running, latest in ((running_mean, mean), (running_var, unbiased)):
            running.copy_(momentum * latest + (1 - momentum) * running)


def backward_param(grad_output: Tensor, norm: Tensor, grad_weight: Tensor, grad_bias: Tensor) -> None:
    grad_weight.copy_((grad_output * norm).sum(_PER_CHANNEL))
    grad_bias.copy_(grad_output.sum(_PER_CHANNEL, dtype=norm.dtype))


def backward_data(
    grad_output: Tensor, weight: Tensor, grad_weight: Tensor, grad_bias: Tensor, norm: Tensor, std: Tensor,
    grad_input: Tensor,
) -> None:  # fmt: skip
    """Fill ``grad_input``, given the gradients of the parameters that mmcv has averaged over the ranks."""
    through_statistics = grad_bias[:, None].addcmul(norm, grad_weight[:, None]) / norm[:, 0].numel()
    grad_input.copy_((grad_output - through_statistics) * (weight / std)[:, None])
