"""``spatial_correlation_sampler_backend``, the compiled part of the package of that name."""

from torch import Tensor

from subpixel.compat.operators import motion, passes


def backward(input1: Tensor, input2: Tensor, grad_output: Tensor, *numbers: int) -> list[Tensor]:
    """Return the gradients of both inputs."""
    return passes.recomputed(motion.sample_by_numbers, grad_output, input1, input2, *numbers, wanted=(0, 1))


FUNCTIONS = {"forward": motion.sample_by_numbers, "backward": backward}
