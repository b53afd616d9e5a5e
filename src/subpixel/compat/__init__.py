"""Run existing torchvision, mmcv and transformers code on subpixel."""


def patch() -> None:
    raise NotImplementedError


def unpatch() -> None:
    raise NotImplementedError
