"""Device functions that place the samples of RoI Align, in torchvision's order of arithmetic.

A *jet* (c0, c1, c2) for each box and axis replaces a pixel's weight w by ``c0·w + c1·∂w/∂low + c2·∂w/∂high``,
where low and high are the box's corners. Derivatives of every order are sums of such calls.

A volume is sampled as two planes, each of which is an image with a weight.
"""

# In a kernel, the fields of a tuple argument are Triton values.
# mypy: disable-error-code="attr-defined"

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from subpixel.gpu.launch import device_function
from subpixel.gpu.tiles import Corners

MAX_SAMPLES = tl.constexpr(2**40)  # in one bin, on one axis; a box with more is empty
NEAR = tl.constexpr(2.0**-10)  # how far torchvision's rounding may move a sample onto the map, or off it
# After the contiguous axis, Triton deals threads out from the last axis; before 3.7, from the first.
FILLS_OUTWARDS = tl.constexpr(not triton.__version__.startswith(("3.5.", "3.6.")))


class Pooling(NamedTuple):
    boxes: Tensor
    jet: Tensor
    has_jet: bool
    images: int
    depth: int  # 1 for an image, like its layers of bins
    height: int
    width: int
    channels: int  # of the result
    units: int  # that hold those channels in the packed image. A thread takes a unit at a time
    layers: int
    rows: int
    columns: int
    ratio: int
    aligned: bool
    position_sensitive: bool
    by_corner: bool  # ONNX's maximum


class BinSamples(NamedTuple):
    """The samples of each bin of a tile on one axis. Step s visits sample ``first + s·stride``."""

    anchor: Any  # the pixel from which positions count, so that a far box keeps their fractions
    start: Any
    rounded: Any  # the start as torchvision has it, from pixel 0
    length: Any  # of a bin
    count: Any  # its samples, as a float
    first: Any
    end: Any
    stride: Any
    steps: Any  # enough for every bin of the tile
    size: Any
    value: Any  # the jet's c0
    gain: Any  # the jet's factor of the slope by position, at the start of the bin
    gain_step: Any  # and what each sample adds to it
    box_start: Any
    box_length: Any
    before: Any  # samples in the earlier bins,
    total: Any  # and in all


class Region(NamedTuple):
    """One program's tile of bins and channels."""

    box: Any
    bin: Any
    channel: Any
    live: Any
    lanes: Any  # the channels that exist in the packed image
    z: BinSamples  # an image has none, and holds y here
    y: BinSamples
    x: BinSamples
    base: Any  # the address of each bin's channel 0 at the first pixel
    pitch: Any
    broken: Any  # the result is NaN


class Neighbours(NamedTuple):
    """The two pixels of a sample on one axis."""

    low: Any
    valid: Any
    weight: Any
    exists: Any  # the bin has this sample, in range or not


@device_function
def region_of(
    program: tl.tensor,
    pooling: Pooling,
    scale: tl.tensor,
    TILE: tl.constexpr,
    UNIT: tl.constexpr,
    RANK: tl.constexpr,
) -> Region:
    bins = pooling.rows * pooling.columns
    if RANK == 3:
        bins *= pooling.layers
    blocks, tiles = (pooling.channels + (TILE[1] - 1)) // TILE[1], (bins + (TILE[0] - 1)) // TILE[0]
    # Threads lie along a line of channels. Further lines, on an axis of their own, go to the same threads.
    LINE: tl.constexpr = TILE[2] // TILE[0] * UNIT if TILE[2] // TILE[0] * UNIT < TILE[1] else TILE[1]
    if FILLS_OUTWARDS:
        bin, line = tl.arange(0, TILE[0])[None, :, None], tl.arange(0, TILE[1] // LINE)[:, None, None]
    else:
        bin, line = tl.arange(0, TILE[0])[:, None, None], tl.arange(0, TILE[1] // LINE)[None, :, None]
    bin += program % tiles * TILE[0]
    channel = program // tiles % blocks * TILE[1] + line * LINE + tl.arange(0, LINE)[None, None, :]
    box = program // tiles // blocks

    corner = pooling.boxes + box * (2 * RANK + 1)
    index, x1, y1, x2, y2 = [tl.load(corner + k) for k in (0, 1, 2, RANK + 1, RANK + 2)]
    unknown = (x1 != x1) | (y1 != y1) | (x2 != x2) | (y2 != y2) | ~(index.to(tl.float64) < pooling.images)
    if RANK == 3:
        z1, z2 = tl.load(corner + 3), tl.load(corner + 6)
        unknown |= (z1 != z1) | (z2 != z2)
    broken, sampled = unknown & ~(index < 0), ~unknown & (index >= 0)
    image = tl.where(sampled, index, 0.0).to(program.dtype)
    factor, used = tl.full((), scale, index.dtype), bin < bins
    y2, x2 = tl.where(sampled, y2, float("nan")), tl.where(sampled, x2, float("nan"))  # no samples
    jet, row = pooling.jet + box * (3 * RANK), bin // pooling.columns
    if RANK == 3:
        z2 = tl.where(sampled, z2, float("nan"))
        z = _axis(pooling, z1, z2, factor, jet, row // pooling.rows, used, pooling.layers, pooling.depth)
        jet, row, image = jet + 3, row % pooling.rows, image * pooling.depth
    y = _axis(pooling, y1, y2, factor, jet, row, used, pooling.rows, pooling.height)
    x = _axis(pooling, x1, x2, factor, jet + 3, bin % pooling.columns, used, pooling.columns, pooling.width)
    if RANK == 2:
        z = y

    length = pooling.units * UNIT
    spread = pooling.position_sensitive.to(program.dtype)  # each bin then has a run of channels to itself
    pitch = (1 + spread * (bins - 1)) * length
    base = image * pooling.height * pooling.width * pitch + spread * bin * length
    live = (bin < bins) & (channel < pooling.channels)
    return Region(box, bin, channel, live, channel < length, z, y, x, base, pitch, broken)


@device_function
def neighbours(axis: BinSamples, step: tl.tensor, JET: tl.constexpr) -> Neighbours:
    sample = axis.first + step * axis.stride
    exists = sample < axis.end + axis.stride - 1
    middle = tl.minimum(sample, axis.end - 1).to(axis.start.dtype) + 0.5
    along, anchor = _divide(middle * axis.length, axis.count), axis.anchor.to(middle.dtype)
    position, rounded = axis.start + along, axis.rounded + along - anchor
    if JET:  # One division puts a sample on a whole pixel exactly, where its slope jumps.
        direct = axis.box_start + _divide((axis.before + middle) * axis.box_length, axis.total)
        position = tl.where(
            (direct == tl.floor(direct)) & (tl.abs(direct - position) < NEAR), direct, position
        )
    tested = tl.where(tl.abs(rounded - position) < NEAR, rounded, position)
    inside = exists & (tested >= -1 - anchor) & (tested <= (axis.size - axis.anchor).to(middle.dtype))
    whole = tl.floor(tl.where(inside, position, 0.0))
    pixel = axis.anchor + whole.to(axis.size.dtype)
    low = tl.minimum(tl.maximum(pixel, 0), axis.size - 1)
    has_high = inside & (low < axis.size - 1)
    high_weight = tl.where(has_high & (pixel >= 0), position - whole, 0.0)
    low_weight = tl.where(inside, 1 - high_weight, 0.0)
    if JET:
        gain = tl.where(has_high & (pixel >= 0), axis.gain + axis.gain_step * middle, 0.0)
        low_weight, high_weight = axis.value * low_weight - gain, axis.value * high_weight + gain
    return Neighbours(low, (inside, has_high), (low_weight, high_weight), exists)


@device_function
def merged(one: Neighbours, other: Neighbours) -> tl.tuple:
    """Give the weights of the pixels that two successive samples share to the second."""
    is_same = one.valid[0] & other.valid[0] & (other.low == one.low)
    is_next = one.valid[1] & other.valid[0] & (other.low == one.low + 1)
    low = other.weight[0] + tl.where(is_same, one.weight[0], tl.where(is_next, one.weight[1], 0.0))
    high = other.weight[1] + tl.where(is_same, one.weight[1], 0.0)
    kept = one.valid[0] & ~is_same, one.valid[1] & ~(is_same | is_next)
    return Neighbours(one.low, kept, one.weight, one.exists), Neighbours(
        other.low, other.valid, (low, high), other.exists
    )


@device_function
def corners_of(
    region: Region, z: Neighbours, y: Neighbours, x: Neighbours, SIDE: tl.constexpr, RANK: tl.constexpr
) -> Corners:
    """Find a sample's four corners; in a volume, those in the plane on one side of it."""
    row, valid, weight = y.low, y.valid, y.weight
    if RANK == 3:
        row += (z.low + SIDE) * region.y.size
        valid, weight = [z.valid[SIDE] & each for each in valid], [z.weight[SIDE] * each for each in weight]
    upper = region.base + (row * region.x.size + x.low) * region.pitch
    lower = upper + region.x.size * region.pitch
    return Corners(
        (upper, upper + region.pitch, lower, lower + region.pitch),
        [valid[k // 2] & x.valid[k % 2] for k in (0, 1, 2, 3)],
        [weight[k // 2] * x.weight[k % 2] for k in (0, 1, 2, 3)],
    )


@device_function
def _axis(
    pooling: Pooling,
    low: tl.tensor,
    high: tl.tensor,
    scale: tl.tensor,
    jet: tl.tensor,
    bin: tl.tensor,
    used: tl.tensor,
    bins: tl.tensor,
    size: tl.tensor,
) -> BinSamples:
    dtype: tl.constexpr = low.dtype
    shift = tl.where(pooling.aligned, 0.5, 0.0).to(dtype)
    anchor = _at_most(low * scale, size.to(dtype)).to(size.dtype)
    start = low * scale - anchor.to(dtype) - shift
    extent = (high * scale - anchor.to(dtype) - shift) - start
    free = pooling.aligned | (extent >= 1)
    box_start, box_length = start, tl.where(free, extent, 1.0)
    length = _divide(box_length, bins.to(dtype))
    count = tl.where(pooling.ratio > 0, pooling.ratio.to(dtype), tl.ceil(length))
    usable = (tl.abs(extent) < float("inf")) & (count > 0) & (count <= MAX_SAMPLES)
    total = tl.where(usable, count, 0.0).to(tl.int64)
    count = tl.where(usable, count, 1.0)
    start, rounded = start + bin.to(dtype) * length, start + anchor.to(dtype) + bin.to(dtype) * length

    first, end, stride = _near_the_map(start, length, count, -anchor, size - anchor)
    whole = (pooling.ratio > 0) | (total < 2)
    first, stride = tl.where(whole, 0, tl.minimum(first, total - 1)), tl.where(whole, 1, stride)
    end = tl.where(used, tl.where(whole, total, tl.maximum(end, first + 1)), first - stride)
    steps = tl.max((end - first + 2 * stride - 2) // stride)

    value = tl.load(jet, pooling.has_jet, 1.0)
    by_low = tl.load(jet + 1, pooling.has_jet, 0.0) * scale
    by_high = tl.load(jet + 2, pooling.has_jet, 0.0) * scale
    per_bin = _divide(tl.where(free, by_high - by_low, 0.0), bins.to(dtype))
    gain = by_low + per_bin * bin.to(dtype)
    step = _divide(per_bin, count)
    return BinSamples(
        anchor, start, rounded, length, count, first, end, stride, steps, size, value, gain, step,
        box_start, box_length, bin.to(dtype) * count, bins.to(dtype) * count,
    )  # fmt: skip


@device_function
def _near_the_map(
    start: tl.tensor, length: tl.tensor, count: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tl.tuple:
    """Find a range of a bin's adaptive samples with all those on the map, which so bounds the work.

    It has some more at each end, which compete for a maximum on behalf of all that are outside.
    Far from the origin, rounding heaps many samples on one position; one in ``stride`` then stands for them.
    """
    rounding = tl.abs(start) * (2.0**-24 if start.dtype == tl.float32 else 2.0**-53)
    density, slack = count / length, 8 * rounding + 3
    first = _at_most((low - 1 - slack - start) * density, count)
    end = _at_most((high + slack + 1 - start) * density, count)
    return first, end, tl.maximum(_at_most(rounding, count), 1)


@device_function
def _at_most(value: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Truncate ``value`` to an integer from 0 to ``limit``."""
    return tl.where(value > 0, tl.minimum(value, limit), 0.0).to(tl.int64)


@device_function
def _divide(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Divide with correct rounding: Triton's ``/`` is approximate in float32."""
    if dividend.dtype == tl.float32:
        return tl.div_rn(dividend, divisor)
    else:
        return dividend / divisor
