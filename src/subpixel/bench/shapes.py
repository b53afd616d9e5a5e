"""Convolutions of the shapes at which our peers do best: small maps, and few channels."""

from collections.abc import Iterator

from subpixel.catalog import OPERATORS, Case

_SMALL_MAPS = (1, 512, 7), (1, 1024, 7), (4, 512, 7)  # batch, channels, side
_TRANSPOSED = (  # batch, channels, outputs, side; kernel, stride, padding
    (2, 16, 16, 128, 4, 2, 1),
    (2, 16, 8, 128, 2, 2, 0),
    (2, 64, 3, 64, 4, 2, 1),
    (2, 2, 2, 96, 4, 2, 1),
    (1, 512, 256, 4, 4, 2, 1),
    (1, 64, 32, 7, 4, 2, 1),
)


def cases() -> Iterator[tuple[str, str, Case]]:
    """Yield each case, after the titles of its table and its row."""
    for batch, channels, side in _SMALL_MAPS:
        case = OPERATORS["deform_conv2d"].make(0, batch, channels, (side, side), outputs=channels, kernel=3)
        yield "deform_conv2d on small maps", f"{batch}×{channels}×{side}×{side}", case
    for batch, channels, outputs, side, kernel, stride, padding in _TRANSPOSED:
        options = {"kernel": kernel, "stride": stride, "padding": padding, "outputs": outputs}
        for without in ((), ("bias",)):
            case = OPERATORS["conv_transpose2d"].make(0, batch, channels, (side, side), without, **options)
            name = f"{batch}×{channels}×{side}×{side} to {outputs}, kernel {kernel}"
            name += ", no bias" * len(without)
            yield "conv_transpose2d, narrow or small", name, case
