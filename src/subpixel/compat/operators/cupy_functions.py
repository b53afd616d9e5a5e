"""PWC-Net's correlation and softmax splatting's sum, as the ``Function`` classes that use CuPy have them."""

import sys
from types import ModuleType

from torch import Tensor

from subpixel.compat.hooks import router, stand_ins
from subpixel.compat.hooks.errors import Function, as_compiled
from subpixel.compat.hooks.pytorch import Original
from subpixel.compat.operators import motion
from subpixel.compat.operators.tensors import wide
from subpixel.frameworks.torch.composite import is_autocast


def replace(module: ModuleType, name: str, ours: Function) -> None:
    """Route a class. A working CuPy keeps CUDA tensors, for which alone it has kernels."""
    cupy = vars(module).get("cupy", sys.modules.get("cupy"))
    works = cupy is not None and not stand_ins.is_served(cupy)
    policy = Original(works=works, lacks=("cpu", "meta", "mps", "xpu"))
    router.replace(module, name, as_compiled(ours), policy)


def correlation(one: Tensor, two: Tensor) -> Tensor:
    """Average products over the channels, for 9×9 shifts."""
    channels = motion.check_pair(one, two)[1]
    return motion.cost_volume(one, two, radius=4).div_(channels).contiguous()


def softsplat(image: Tensor, flow: Tensor) -> Tensor:
    """Sum what lands on each pixel. Under autocast the result is float32."""
    return motion.splat(wide(image) if is_autocast(image) else image, wide(flow))
