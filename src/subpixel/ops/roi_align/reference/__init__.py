"""RoI Align, with static shapes and with work that the map bounds, whatever the boxes."""

import functools
import math
import operator

from array_api_compat import array_namespace, device

from subpixel.ops.roi_align.record import RoIAlign
from subpixel.ops.roi_align.reference.grid import NEAR_A_PIXEL, Grid, grid, pixel_weights, window
from subpixel.reference.arrays import Array, append_zero, as_float, as_index, count, move_axis, widen
from subpixel.reference.loops import Loops, loops_for
from subpixel.reference.sampling import Maps, corners

CHUNK = 2**24  # elements of the largest temporary array
SEARCH_BLOCK = 2**18  # values that one step of the search for a maximum compares
FEW_SAMPLES = 8  # up to this sampling_ratio, reading every sample is cheaper than a matrix product


def forward(input: Array, boxes: Array, jet: None, selector: Array | None, options: RoIAlign) -> Array:
    xp, dtype, loops = array_namespace(input), input.dtype, loops_for(input)
    input, boxes, selector = widen(input, boxes, selector)
    (batch, channels, *size), bins = input.shape, tuple(options.output_size)
    # A bin reads its own part of the channels, or there is one part: (N, C, *parts, *size).
    rank, parts = len(bins), bins if options.position_sensitive else (1,) * len(bins)
    input = xp.reshape(input, (batch, channels // math.prod(parts), *parts, *size))

    pool: _Samples | _Matrices
    if options.mode != "avg" and boxes.shape[0] > 0 and channels > 0:
        pool = _Maximum(input, xp.reshape(selector, input.shape), options, loops)
    elif 0 < options.sampling_ratio <= FEW_SAMPLES:
        pool = _Samples(input, options, loops)
    else:
        pool = _Matrices(input, options, loops)

    def pool_boxes(boxes: Array) -> Array:
        each = (slice(None), *[None] * (rank + 1))
        index = boxes[:, 0][each]
        grids = [
            grid(boxes[:, rank - axis], boxes[:, 2 * rank - axis], bins[axis], options)
            for axis in range(rank)
        ]
        found = (index >= 0) & (index < batch)
        result = pool(as_index(xp.where(found, index, 0.0)), grids)
        usable = functools.reduce(operator.and_, [axis.usable for axis in grids])
        result = xp.where(usable[:, 0, 0][each], result, 0.0)
        spoiled = ~found | xp.any(xp.isnan(boxes), axis=1)[each]
        return xp.where(index < 0, 0.0, xp.where(spoiled, math.nan, result))

    result = loops.in_chunks(pool_boxes, boxes, max(CHUNK // max(pool.elements_per_box, 1), 1))
    return xp.astype(move_axis(result, -1, 1), dtype, copy=False)


def _along(array: Array, axis: int, rank: int) -> Array:
    """Give an array of (boxes, bins, n) an axis for the bins of each dimension."""
    return array[(slice(None), *[None] * axis, slice(None), *[None] * (rank - 1 - axis))]


def _digits(number: Array, bases: list[Array | int]) -> list[Array]:
    """Split a sample's number into one for each axis. The first has no upper limit."""
    digits: list[Array] = []
    for base in bases[:0:-1]:
        number, digits = number // base, [number % base, *digits]
    return [number, *digits]


class _Samples:
    """The mean of a few samples a bin. Each way of pooling returns (boxes, *bins, C)."""

    def __init__(self, input: Array, options: RoIAlign, loops: Loops) -> None:
        xp = self.xp = array_namespace(input)
        rank = self.rank = len(options.output_size)
        self.input, self.options, self.loops, self.size = input, options, loops, input.shape[-rank:]
        batch, channels, *rest = input.shape
        self.pixels = append_zero(xp.reshape(move_axis(input, 1, -1), (batch * math.prod(rest), channels)), 0)
        samples = options.sampling_ratio**rank if options.mode == "avg" else 8
        self.elements_per_box = 2**rank * samples * channels * math.prod(options.output_size)

    def corners(self, pixels: Array, image: Array, grids: list[Grid], numbers: list[Array]) -> list[Array]:
        """Return weight times pixel for each corner of the samples. ``image`` is (boxes, 1, ..., any)."""
        rank = self.rank
        for axis, parts in enumerate(self.input.shape[2:-rank]):
            image = image * parts + count(parts, image, rank - axis)
        places = [
            Grid(*(_along(field, axis, rank) for field in grids[axis])).place(numbers[axis], self.size[axis])
            for axis in range(rank)
        ]
        return corners(Maps(pixels, image * math.prod(self.size), self.size), places)

    def __call__(self, image: Array, grids: list[Grid]) -> Array:
        ratio, rank = self.options.sampling_ratio, self.rank
        digits = _digits(count(ratio**rank, image), [ratio] * rank)
        first, *others = self.corners(self.pixels, image, grids, [as_float(x, self.input) for x in digits])
        return self.xp.sum(sum(others, first), axis=-2) / ratio**rank


class _Maximum(_Samples):
    """Search for each winner without derivatives, then read it again with them."""

    def __init__(self, input: Array, selector: Array, options: RoIAlign, loops: Loops) -> None:
        super().__init__(selector, options, loops)
        self.input = input

    def __call__(self, image: Array, grids: list[Grid]) -> Array:
        xp, loops, rank, channels = self.xp, self.loops, self.rank, self.input.shape[1]
        kinds = 2**rank if self.options.mode == "onnx_max" else 1
        fixed = [Grid(*(loops.constant(field) for field in axis)) for axis in grids]
        windows = [window(axis, n, self.options) for axis, n in zip(fixed, self.size, strict=True)]
        counts = [as_index(xp.max(last - first)) + 1 for first, last, _ in windows]
        most = math.prod([bound for _, _, bound in windows])

        def candidates(pixels: Array, image: Array, number: Array, grids: list[Grid]) -> Array:
            """Return values of shape (boxes, *bins, samples, kinds, C). A bin repeats its last sample."""
            numbers = [
                xp.minimum(_along(first, axis, rank) + as_float(digit, first), _along(last, axis, rank))
                for axis, ((first, last, _), digit) in enumerate(
                    zip(windows, _digits(number, counts), strict=True)
                )
            ]
            terms = self.corners(pixels, image, grids, numbers)
            return xp.stack(terms if kinds > 1 else [sum(terms[1:], terms[0])], axis=-2)

        shape = (image.shape[0], *self.options.output_size, channels)
        block = max(min(SEARCH_BLOCK // math.prod(shape), most), 1)
        pixels = loops.constant(self.pixels)

        def search(step: Array | int, state: tuple[Array, Array]) -> tuple[Array, Array]:
            best, winner = state
            values = candidates(pixels, image, step * block + count(block, image), fixed)
            values = xp.reshape(values, (*shape[:-1], block * kinds, channels))
            value = xp.max(values, axis=rank + 1)
            better = (value > best) | (xp.isnan(value) & ~xp.isnan(best))
            first = step * block * kinds + xp.argmax(values, axis=rank + 1)
            return xp.where(better, value, best), xp.where(better, first, winner)

        lowest = xp.full(shape, -math.inf, dtype=self.input.dtype, device=device(image))
        steps, bound = (math.prod(counts) + block - 1) // block, (most + block - 1) // block
        _, winner = loops.repeat(steps, bound, search, (lowest, as_index(xp.zeros_like(lowest))))

        # Each channel has its own winner, so now each is a map of its own.
        elements = append_zero(xp.reshape(self.input, (-1, 1)), 0)
        maps = image * channels + count(channels, image)
        values = candidates(elements, maps, winner // kinds, grids)[..., 0]
        return xp.sum(xp.where((winner % kinds)[..., None] == count(kinds, image), values, 0.0), axis=-1)


class _Matrices:
    """The mean of any number of samples, as a matrix of pixel weights on each axis of the map.

    A product would carry a value that is not finite everywhere. So such pixels, and on the way back such
    gradients, are replaced by 0, and a second product counts them in the places that they reach.
    """

    def __init__(self, input: Array, options: RoIAlign, loops: Loops) -> None:
        xp = self.xp = array_namespace(input)
        rank, (batch, channels, *rest) = len(options.output_size), input.shape
        self.options, self.loops, self.batch, self.channels = options, loops, batch, channels
        parts, size = self.parts, self.size = rest[:rank], rest[rank:]
        # The first axis is pooled from the left, with the batch. The others follow from the right.
        order = 2, 0, rank + 2, *range(3, rank + 2), 1, *range(2 * rank + 1, rank + 2, -1)
        input = xp.permute_dims(input, order)
        input = xp.reshape(input, (parts[0], batch * size[0], math.prod([*parts[1:], channels, *size[1:]])))
        self.finite = xp.where(xp.isfinite(input), input, 0.0)
        self.non_finite = as_float(~xp.isfinite(input), input) + self.nan_trigger(self.finite)
        weights = 8 * (options.sampling_ratio or NEAR_A_PIXEL) * max(size)
        rows = input.shape[1] if isinstance(batch, int) else size[0]  # a symbolic batch counts as 1
        self.elements_per_box = max(options.output_size) * max(rows, input.shape[2], weights)

    def nan_trigger(self, array: Array) -> Array:
        """Return zeros that turn the gradient of ``array`` into NaN wherever their own is above 0."""
        xp, zeros = self.xp, array - self.loops.constant(array)
        return self.loops.filtered(zeros, lambda grad: xp.where(grad > 0, math.nan, xp.zeros_like(grad)))

    def __call__(self, image: Array, grids: list[Grid]) -> Array:
        xp, parts, size = self.xp, self.parts, self.size
        bins, boxes = self.options.output_size, image.shape[0]
        down, *across = (pixel_weights(axis, n, self.options) for axis, n in zip(grids, size, strict=True))
        chosen = xp.reshape(image, (boxes, 1, 1, 1)) == count(self.batch, image, 1)
        down = move_axis(xp.where(chosen, down[:, :, None], 0.0), 1, 0)
        down = xp.reshape(down, (parts[0], bins[0] // parts[0] * boxes, self.batch * size[0]))

        def pool(pixels: Array, down: Array, *across: Array) -> Array:
            pooled = down @ pixels
            for axis, weights in enumerate(across, 1):
                part, n = parts[axis], size[axis]
                rest = math.prod([*parts[axis + 1 :], self.channels, *size[axis + 1 :]])
                pooled = xp.reshape(pooled, (math.prod(bins[:axis]), boxes, part, rest, n))
                weights = xp.reshape(weights, (boxes, part, bins[axis] // part, n))
                pooled = xp.permute_dims(pooled @ xp.matrix_transpose(weights), (0, 2, 4, 1, 3))
            return move_axis(xp.reshape(pooled, (*bins, boxes, self.channels)), -2, 0)

        def apart(grad: Array) -> Array:
            is_finite = xp.isfinite(grad[0])
            return xp.stack([xp.where(is_finite, grad[0], 0.0), as_float(~is_finite, grad)])

        counts = pool(self.non_finite, *(as_float(weights > 0, down) for weights in (down, *across)))
        for axis in grids:  # such a gradient also spoils that of its box
            counts = counts + xp.reshape(self.nan_trigger(axis.origin[:, -1]), (boxes, 1, *[1] * len(bins)))
        result = self.loops.filtered(xp.stack([pool(self.finite, down, *across), counts]), apart)[0]
        return result + xp.where(counts > 0, math.nan, xp.zeros_like(result))
