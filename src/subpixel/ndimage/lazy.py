"""Calls on Dask arrays, as graphs. This module is loaded only for a caller who has such an array."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import dask
import dask.array
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.typing import Key
from dask.utils import parse_bytes

from subpixel.core import taps
from subpixel.core.record import Array
from subpixel.ndimage.chunks import Box, Transform
from subpixel.ndimage.resampling import Mode, Resampling, Rows

Chunks = tuple[tuple[int, ...], ...]
Piece = tuple[int, int, int]  # on one axis: the number of a chunk of the input, and a start and a stop in it

_ALWAYS_ALLOWED = 1 << 21  # elements that a chunk of the result may have, however small the input's are


class LazyResampling(Resampling):
    """Checks the arguments on a stand-in without memory, and builds a graph in place of the result."""

    def __init__(
        self, input: Array, output: Array, order: int, mode: Mode, cval: Array, prefilter: bool
    ) -> None:
        if math.isnan(sum(input.shape)):
            raise ValueError("input is a Dask array of unknown shape: call its compute_chunk_sizes() first")
        if type(chunk := dask.array.utils.meta_from_array(input)) is not np.ndarray:
            raise TypeError(f"input must be a Dask array of plain NumPy chunks, got {type(chunk).__name__}")
        if hasattr(output, "shape") and not isinstance(output, (type, np.dtype)):
            raise TypeError("output must be a dtype for a Dask array: write the result with dask.array.store")
        stand_in = np.broadcast_to(np.zeros((), input.dtype), input.shape)
        super().__init__(stand_in, output, order, mode, cval, prefilter, ())
        self.source, self.arguments = input, (self._numpy_dtype(), int(order), mode, cval, bool(prefilter))

    def copied(self) -> Array:
        return self.source.astype(self.arguments[0]).copy()

    def at_points(self, coordinates: Array) -> Array:
        raise TypeError("output_shape cannot have more axes than input, which is a Dask array")

    def in_axes(
        self, axes: list[int], rows: Rows, size: Sequence[int], origin: Sequence[float] = (), fewer: int = 0
    ) -> Array:
        rank = len(self.shape)
        matrix, lengths, starts = np.eye(rank, rank + 1), np.array(self.shape), np.zeros(rank)
        matrix[np.ix_(axes, [*axes, rank])], lengths[axes], starts[axes] = rows, size, origin or 0
        result = self.in_turns(axes, matrix.tolist(), lengths.tolist(), starts.tolist())
        return result[(0,) * fewer] if fewer else result

    def in_turns(
        self, axes: list[int], rows: Rows, size: Sequence[int], origin: Sequence[float] = ()
    ) -> Array:
        if 0 in size:
            return dask.array.zeros(size, dtype=self.arguments[0], chunks=-1)
        if 0 in self.shape:
            raise ValueError(f"input of shape {self.shape} has no pixels for a result of shape {tuple(size)}")
        transform = Transform(
            self.shape, tuple(size), tuple(axes), tuple(map(tuple, rows)), tuple(origin or [0.0] * len(size)),
            self.arguments, self.mode, self.border, self._reach(),
        )  # fmt: skip
        ends = [end for axis in axes for end in transform.bounds(axis, [*map(range, size)])]
        if not all(abs(end) < taps.FAR for end in ends):
            raise ValueError(
                f"the matrix, offset or shift must keep positions finite and within ±{taps.FAR:.0e} for a "
                f"Dask array, got {rows}"
            )
        return _graph(self.source, transform)

    def _reach(self) -> int:
        """Count the taps on one side, and the pixels over which the prefilter still matters."""
        reach = self.arguments[1] // 2 + 1
        if self.mode not in taps.POLES or self.blurs:
            return reach
        # This is a share of the pixels' range. A fill that pads a window may be far beyond that.
        error = 1e-8 if self.dtype in ("float16", "float32", "complex64") else 1e-11
        fills = [abs(fill) for fill in self.fills if self.border == "constant" and math.isfinite(fill)]
        decay = math.log(-taps.POLES[self.mode][0])  # from one pixel to the next
        return reach + math.ceil((math.log(error) - math.log(max([1, *fills]))) / decay)


def _chunks(transform: Transform, given: Chunks) -> Chunks:
    """Cut the result so that a chunk reads about one of the input's, and both fit Dask's limit in float64."""
    axes, reach, shape = transform.axes, transform.reach, np.array(transform.shape)
    factors, is_resampled = np.abs(transform.rows)[:, :-1], np.isin(range(len(shape)), axes)
    lengths = np.array([max(each) for each in given], float)
    allowed = max(lengths.prod(), _ALWAYS_ALLOWED)
    sides = np.where(is_resampled, np.maximum(lengths, 4 * reach), lengths)
    for axis in axes:  # a turned chunk draws on several axes
        read = factors[:, axis] > 0
        step, side = np.linalg.norm(factors[:, axis]), np.exp(np.log(sides[read]).sum() / max(read.sum(), 1))
        lengths[axis] = np.inf if (sides >= shape)[read].all() else max(math.ceil(side / step - 0.25), 1)
    lengths = np.minimum(lengths, transform.size)

    most = parse_bytes(dask.config.get("array.chunk-size")) // 8
    while True:
        region = np.minimum(factors @ (lengths - 1) + 1 + 2 * reach * is_resampled, shape).prod()
        extents = lengths * factors.max(0) * (lengths > 1)
        extents[is_resampled & (extents <= reach)] = 0  # to cut what is shorter than its margin saves little
        if region > most and extents.any():
            longest = extents.argmax()
        elif lengths.prod() > max(min(allowed, most), 1):
            longest = lengths.argmax()
        else:
            break
        lengths[longest] = math.ceil(lengths[longest] / 2)
    wanted = [
        tuple(filter(None, own)) if axis not in axes and length == max(own) else int(length)
        for axis, (own, length) in enumerate(zip(given, lengths, strict=True))
    ]
    return dask.array.core.normalize_chunks(tuple(wanted), transform.size)


def _graph(source: Array, transform: Transform) -> Array:
    """Crop each chunk of the input in a task of its own, so that none holds or sends its neighbours whole."""
    token = tokenize(source.name, repr(dataclasses.astuple(transform)))
    chunks = _chunks(transform, source.chunks)
    name = f"resample-{tokenize(token, chunks)}"
    edges = [np.cumsum([0, *each]) for each in source.chunks]
    ranges = [[*itertools.starmap(range, _spans(each))] for each in chunks]
    tasks: dict[Key, object] = {}
    known: dict[object, list[Piece]] = {}
    crops: dict[tuple[Piece, ...], Key] = {}

    def pieces_of(axis: int, box: Box) -> list[Piece]:
        if (key := (axis, transform.bounds(axis, box))) not in known:
            known[key] = _pieces(transform.needed(axis, box), edges[axis])
        return known[key]

    def cropped(piece: tuple[Piece, ...]) -> Key:
        if piece not in crops:
            key = crops[piece] = (source.name, *[number for number, _, _ in piece])
            if any(stop - start < own[i] for (i, start, stop), own in zip(piece, source.chunks, strict=True)):
                crops[piece] = (f"crop-{name}", len(crops))
                tasks[crops[piece]] = functools.partial(_crop, [slice(*each[1:]) for each in piece]), key
        return crops[piece]

    for place, box in zip(np.ndindex(*map(len, chunks)), itertools.product(*ranges), strict=True):
        if transform.is_outside(box):
            tasks[(name, *place)] = (functools.partial(transform.filled, box, source.dtype),)
            continue
        pieces = [pieces_of(axis, box) for axis in range(len(box))]
        keys = [*map(cropped, itertools.product(*pieces))]
        tasks[(name, *place)] = functools.partial(_compute, transform, box, pieces, source.dtype), keys
    graph = HighLevelGraph.from_collections(name, tasks, dependencies=[source])
    return dask.array.Array(graph, name, chunks, meta=np.empty([0] * len(chunks), transform.arguments[0]))


def _pieces(pixels: np.ndarray, edges: np.ndarray) -> list[Piece]:
    """Split ascending pixels into runs that each lie within one chunk."""
    numbers = np.searchsorted(edges, pixels, "right") - 1
    starts = [0, *(np.flatnonzero((np.diff(pixels) > 1) | (np.diff(numbers) > 0)) + 1), len(pixels)]
    within = pixels - edges[numbers]
    return [(int(numbers[a]), int(within[a]), int(within[b - 1]) + 1) for a, b in itertools.pairwise(starts)]


def _spans(lengths: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Return the start and the stop of each of these lengths, laid end to end."""
    return itertools.pairwise(itertools.accumulate(lengths, initial=0))


def _crop(slices: list[slice], chunk: np.ndarray) -> np.ndarray:
    return np.array(chunk[tuple(slices)])  # a view would keep the whole chunk in memory


def _compute(
    transform: Transform, box: Box, pieces: list[list[Piece]], dtype: np.dtype, crops: list[np.ndarray]
) -> np.ndarray:
    lengths = [[stop - start for _, start, stop in each] for each in pieces]
    region = np.empty([*map(sum, lengths)], dtype)
    places = itertools.product(*[itertools.starmap(slice, _spans(each)) for each in lengths])
    for place, crop in zip(places, crops, strict=True):
        region[place] = crop
    return transform.compute(box, region)
