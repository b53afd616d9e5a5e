"""RoI Align, with static shapes and with work that the map bounds, whatever the boxes."""

import math
from typing import Any

from array_api_compat import array_namespace, device

from subpixel.core.borders import MARGIN
from subpixel.ops.roi_align.record import RoIAlign
from subpixel.ops.roi_align.reference.grid import NEAR_A_PIXEL, Grid, grid, pixel_weights, window
from subpixel.reference.arrays import Array, append_zero, as_float, as_index, count, move_axis, widen
from subpixel.reference.loops import Loops, loops_for
from subpixel.reference.sampling import Maps, corners, sample

CHUNK = 2**24  # elements of the largest temporary array
SEARCH_BLOCK = 2**18  # values that one step of the search for a maximum compares
FEW_SAMPLES = 8  # up to this sampling_ratio, reading every sample is cheaper than a matrix product


def forward(input: Array, boxes: Array, jet: None, selector: Array | None, options: RoIAlign) -> Array:
    xp, dtype, loops = array_namespace(input), input.dtype, loops_for(input)
    input, boxes, selector = widen(input, boxes, selector)
    batch, channels, height, width = input.shape
    bins = tuple(options.output_size)
    # A bin reads its own part of the channels, or there is one part: (N, C, parts, parts, H, W).
    parts = bins if options.position_sensitive else (1, 1)
    input = xp.reshape(input, (batch, channels // (parts[0] * parts[1]), *parts, height, width))

    pool: _Samples | _Matrices
    if options.mode != "avg" and boxes.shape[0] > 0 and channels > 0:
        pool = _Maximum(input, xp.reshape(selector, input.shape), options, loops)
    elif 0 < options.sampling_ratio <= FEW_SAMPLES:
        pool = _Samples(input, options, loops)
    else:
        pool = _Matrices(input, options)

    def pool_boxes(boxes: Array) -> Array:
        index = boxes[:, :1, None, None]
        rows = grid(boxes[:, 2], boxes[:, 4], bins[0], options)
        columns = grid(boxes[:, 1], boxes[:, 3], bins[1], options)
        found = (index >= 0) & (index < batch)
        result = pool(as_index(xp.where(found, index, 0.0)), rows, columns)
        result = xp.where((rows.usable & columns.usable)[..., None], result, 0.0)
        spoiled = ~found | xp.any(xp.isnan(boxes), axis=1)[:, None, None, None]
        return xp.where(index < 0, 0.0, xp.where(spoiled, math.nan, result))

    result = loops.in_chunks(pool_boxes, boxes, max(CHUNK // max(pool.elements_per_box, 1), 1))
    return xp.astype(move_axis(result, -1, 1), dtype, copy=False)


class _Samples:
    """The mean of a few samples a bin. Each way of pooling returns (boxes, PH, PW, C)."""

    def __init__(self, input: Array, options: RoIAlign, loops: Loops) -> None:
        xp = self.xp = array_namespace(input)
        self.input, self.options, self.loops = input, options, loops
        batch, channels, high, wide, height, width = input.shape
        pixels = xp.reshape(move_axis(input, 1, -1), (batch * high * wide * height * width, channels))
        self.pixels = append_zero(pixels, 0)
        samples = options.sampling_ratio**2 if options.mode == "avg" else 8
        self.elements_per_box = 4 * samples * channels * options.output_size[0] * options.output_size[1]

    def maps(self, pixels: Array, image: Array) -> Maps:
        """The map that each bin reads, for an ``image`` of shape (boxes, 1, 1, any)."""
        high, wide, height, width = self.input.shape[2:]
        part = (image * high + count(high, image, 2)) * wide + count(wide, image, 1)
        return Maps(pixels, part * (height * width), (height, width))

    def __call__(self, image: Array, rows: Grid, columns: Grid) -> Array:
        ratio = self.options.sampling_ratio
        number = count(ratio * ratio, image)
        y = rows.position(as_float(number // ratio, self.input))[:, :, None]
        x = columns.position(as_float(number % ratio, self.input))[:, None]
        return self.xp.sum(sample(self.maps(self.pixels, image), (y, x), MARGIN), axis=3) / (ratio * ratio)


class _Maximum(_Samples):
    """Search for each winner without derivatives, then read it again with them."""

    def __init__(self, input: Array, selector: Array, options: RoIAlign, loops: Loops) -> None:
        super().__init__(selector, options, loops)
        self.input = input

    def __call__(self, image: Array, rows: Grid, columns: Grid) -> Array:
        xp, loops = self.xp, self.loops
        channels, (height, width) = self.input.shape[1], self.input.shape[-2:]
        kinds = 4 if self.options.mode == "onnx_max" else 1
        fixed = [Grid(*(loops.constant(field) for field in axis)) for axis in (rows, columns)]
        top, bottom, most_rows = window(fixed[0], height, self.options)
        left, right, most_columns = window(fixed[1], width, self.options)
        high, wide = as_index(xp.max(bottom - top)) + 1, as_index(xp.max(right - left)) + 1

        def candidates(maps: Maps, number: Array, rows: Grid, columns: Grid) -> Array:
            """Values of shape (boxes, PH, PW, samples, kinds, C). A bin repeats its last sample."""
            rows = Grid(*(field[:, :, None] for field in rows))
            columns = Grid(*(field[:, None] for field in columns))
            i = xp.minimum(top[:, :, None] + as_float(number // wide, top), bottom[:, :, None])
            j = xp.minimum(left[:, None] + as_float(number % wide, top), right[:, None])
            terms = corners(maps, (rows.position(i), columns.position(j)), MARGIN)
            return xp.stack(terms if kinds == 4 else [terms[0] + terms[1] + terms[2] + terms[3]], axis=-2)

        shape = (image.shape[0], *self.options.output_size, channels)
        block = max(min(SEARCH_BLOCK // math.prod(shape), most_rows * most_columns), 1)
        maps = self.maps(loops.constant(self.pixels), image)

        def search(step: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
            best, winner = state
            values = candidates(maps, step * block + count(block, image), *fixed)
            values = xp.reshape(values, (*shape[:3], block * kinds, channels))
            value = xp.max(values, axis=3)
            better = (value > best) | (xp.isnan(value) & ~xp.isnan(best))
            first = step * block * kinds + xp.argmax(values, axis=3)
            return xp.where(better, value, best), xp.where(better, first, winner)

        lowest = xp.full(shape, -math.inf, dtype=top.dtype, device=device(top))
        steps, bound = (high * wide + block - 1) // block, (most_rows * most_columns + block - 1) // block
        _, winner = loops.repeat(steps, bound, search, (lowest, as_index(xp.zeros_like(lowest))))

        # Each channel has its own winner, so now each is a map of its own.
        elements = append_zero(xp.reshape(self.input, (-1, 1)), 0)
        maps = self.maps(elements, image * channels + count(channels, image))
        values = candidates(maps, winner // kinds, rows, columns)[..., 0]
        return xp.sum(xp.where((winner % kinds)[..., None] == count(kinds, image), values, 0.0), axis=-1)


class _Matrices:
    """The mean of any number of samples, as a matrix of pixel weights on each side of the map."""

    def __init__(self, input: Array, options: RoIAlign) -> None:
        xp = self.xp = array_namespace(input)
        self.shape, self.options = input.shape, options
        batch, channels, high, wide, height, width = input.shape
        input = xp.permute_dims(input, (2, 0, 4, 3, 1, 5))
        input = xp.reshape(input, (high, batch * height, wide * channels * width))
        # A product would carry a non-finite pixel to every bin, so those are pooled apart.
        self.finite = xp.where(xp.isfinite(input), input, 0.0)
        self.non_finite = as_float(~xp.isfinite(input), input)
        weights = 8 * (options.sampling_ratio or NEAR_A_PIXEL) * max(height, width)
        rows = input.shape[1] if isinstance(batch, int) else height  # a symbolic batch counts as 1
        self.elements_per_box = max(options.output_size) * max(rows, input.shape[2], weights)

    def __call__(self, image: Array, rows: Grid, columns: Grid) -> Array:
        xp = self.xp
        batch, channels, high, wide, height, width = self.shape
        boxes, (ph, pw) = image.shape[0], self.options.output_size
        down = pixel_weights(rows, height, self.options)[:, :, None]
        down = xp.where(image == count(batch, image, 1), down, 0.0)
        down = xp.reshape(move_axis(down, 1, 0), (high, ph // high * boxes, batch * height))
        across = xp.reshape(pixel_weights(columns, width, self.options), (boxes, wide, pw // wide, width))

        def pool(down: Array, pixels: Array, across: Array) -> Array:
            pooled = xp.reshape(down @ pixels, (ph, boxes, wide, channels, width)) @ xp.matrix_transpose(
                across
            )
            return xp.reshape(xp.permute_dims(pooled, (1, 0, 2, 4, 3)), (boxes, ph, pw, channels))

        touched = pool(as_float(down > 0, down), self.non_finite, as_float(across > 0, down)) > 0
        result = pool(down, self.finite, across)
        return result + xp.where(touched, math.nan, xp.zeros_like(result))
