"""The reference's antialiasing: a loop over the probes that ``probes`` describes."""

import math
import sys
from collections.abc import Callable, Sequence

import numpy as np
from array_api_compat import array_namespace, is_jax_array

from subpixel.core.record import Array, Shape
from subpixel.core.taps import Sampler
from subpixel.ops.sample import geometry, probes
from subpixel.ops.sample.geometry import Place
from subpixel.reference.arrays import as_float
from subpixel.reference.loops import loops_for


def mean(
    sample: Callable[[Sequence[Place]], Array],
    places: Sequence[Place],
    matrix: Array,
    options: Sampler,
    size: Shape,
) -> Array:
    """Return the weighted mean of what ``sample`` gives at the probes around ``places``."""
    xp, constant, is_linear = array_namespace(matrix), loops_for(matrix).constant, options.mode == "linear"
    use, prints = _functions(matrix), _footprints(constant(matrix), options, size)
    first = constant(sample(places))
    # A sum of differences from the central probe keeps a flat region exact.
    centre = xp.where(xp.isfinite(first), first, 0.0)
    ones = xp.ones_like(places[0].p)

    def by_output(array: Array) -> Array:
        return xp.reshape(xp.broadcast_to(array, (first.shape[0], *ones.shape[1:])), first[:, :1].shape)

    def term(indices: Sequence[Array]) -> Array:
        """Return one probe's weighted difference, and its weight as one more channel."""
        pairs, moved, counts = [*zip(indices, prints, strict=True)], [], ones > 0
        weight = math.prod(probes.weight(abs(k) * ones, own.width, is_linear, use) for k, own in pairs)
        for axis, (p, start) in enumerate(places):
            offset = xp.where(weight == 0, 0.0, sum(k * own.step[axis] for k, own in pairs))
            if options.border == "constant":
                edges = [
                    edge - p if start is None else as_float(edge - start, p) - p
                    for edge in (0, size[axis] - 1)
                ]
                inner = xp.where(weight == 0, 0.0, sum(k * own.inset * own.step[axis] for k, own in pairs))
                offset, rests = probes.at_the_edge(offset, inner, edges[0], edges[1], use)
                counts = counts & ~rests if options.orders[axis] else counts
            moved.append(Place(geometry.snapped(p + offset, options.slack(size)), start))
        value, weight = xp.where(by_output(counts), sample(moved), 0.0), as_float(by_output(weight), first)
        return xp.concat([xp.where(weight == 0, 0.0, value - centre) * weight, weight], axis=1)

    bounds = [probes.widest(size, length) * (1 if is_linear else 2) - 1 for length in options.size]
    if options.numbers and all(isinstance(x, float) for x in options.numbers):  # known under a trace
        listed = np.reshape(options.numbers, (1, -1, len(size) + 1))
        with np.errstate(all="ignore"):
            widths = [own.width for own in _footprints(listed, options, size)]
        longest = [int(probes.reach(width, is_linear, _functions(listed)).max()) for width in widths]
        bounds = [min(bound, reach + 1) for bound, reach in zip(bounds, longest, strict=True)]
    reaches = [xp.max(probes.reach(own.width, is_linear, use)) for own in prints]
    total = _summed(term, reaches, bounds, xp.zeros_like(xp.concat([first, first[:, :1]], axis=1)))
    return centre + total[:, :-1] / total[:, -1:]


def _functions(like: Array) -> probes.Functions:
    xp = array_namespace(like)
    return probes.Functions(xp.where, xp.floor, xp.sqrt)


def _footprints(matrix: Array, options: Sampler, size: Shape) -> list[probes.Footprint]:
    """Their arrays broadcast with a ``Place``."""
    xp, rank, found = array_namespace(matrix), len(size), []
    if is_projective := matrix.shape[1] > rank:
        sums = geometry.applied(matrix, geometry.indices(options.size, options.start, matrix))
        sums = xp.reshape(sums, (*sums.shape[:2], math.prod(options.size), 1))
    for axis, length in enumerate(options.size):
        column = [matrix[:, row, axis, None, None] for row in range(matrix.shape[1])]
        if is_projective:
            column = [
                (column[i] - sums[:, i] / sums[:, rank] * column[rank]) / sums[:, rank] for i in range(rank)
            ]
        most = float(probes.widest(size, length))
        found.append(probes.footprint(column, most, options.mode == "linear", _functions(matrix)))
    return found


def _summed(
    term: Callable[[Sequence[Array]], Array],
    reaches: Sequence[Array],
    bounds: Sequence[int],
    zero: Array,
    chosen: Sequence[Array] = (),
) -> Array:
    """Add up ``term`` of each axis's indices, from minus its reach to its reach, or else up to its bound."""
    if len(chosen) == len(reaches):
        return term(chosen)
    reach, bound = reaches[len(chosen)], bounds[len(chosen)]

    def inner(index: Array) -> Array:
        return _summed(term, reaches, bounds, zero, (*chosen, index))

    if is_jax_array(zero):  # Reverse mode needs a loop of fixed length. It computes each term again.
        jax = sys.modules["jax"]
        skipping = jax.checkpoint(
            lambda index: jax.lax.cond(abs(index) <= reach, inner, lambda _: zero, index)
        )
        indices = jax.numpy.arange(-bound, bound + 1, dtype=reach.dtype)
        return jax.lax.scan(lambda total, index: (total + skipping(index), None), zero, indices)[0]

    def both_sides(step: int, total: Array) -> Array:
        return total + inner(-1 - step) + inner(1 + step)

    return loops_for(zero).repeat(reach, bound, both_sides, inner(0))
