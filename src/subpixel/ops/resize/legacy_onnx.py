"""The TorchScript exporter gets ``interpolate`` as PyTorch's own function. ``resize`` has no such form."""

from typing import Any, NoReturn


def forward(*arguments: Any) -> NoReturn:
    raise NotImplementedError(
        "subpixel cannot export resize with dynamo=False: pass dynamo=True, or use interpolate"
    )
