"""Export as Gather and MatMul nodes, which take the dot products for one row of the window at a time."""

import numpy as np

from subpixel.core.graph import Graph, Value, common_dtype, fixed, refusal
from subpixel.ops.correlate import window
from subpixel.ops.correlate.record import MOST_REACH, Correlation, count_taps


def forward(g: Graph, a: Value, b: Value, centres: Value | None, options: Correlation) -> Value:
    if any(options.orders):
        raise refusal("a derivative of correlate", "export the forward pass")
    g.require_opset(12, "correlate")
    dtype, axes = common_dtype(a, b, centres, wide=True), window.axes(options, centres is not None)
    (groups,), rank = fixed("number of groups", [options.groups]), len(axes)
    (batch, channels, *size), lengths = a.lengths(), b.lengths(2)
    run, ones = channels // groups, [1] * rank
    images = g.channels_last(b.to(dtype).reshape(batch * groups, run, *lengths), rank, frame=0)
    pixels = g.Flatten(images, axis=rank + 1)
    numbers = g.arange(batch * groups).reshape(batch, groups, *ones, 1)
    own = g.Transpose(a.to(dtype).reshape(batch, groups, run, *size), perm=[0, 1, *range(3, rank + 3), 2])

    # Arrays are (N, groups, *size, stops), and the frame's pixels stand for all that are outside.
    if centres is None:
        starts, fractions = [g.Unsqueeze(g.indices(size, axis), axes=[-1]) for axis in range(rank)], []
    else:
        parts = [g.Unsqueeze(g.Gather(centres.to(dtype), [axis], axis=1), axes=[-1]) for axis in range(rank)]
        starts, fractions = map(list, zip(*[g.split(part, 4.0 * MOST_REACH) for part in parts], strict=True))
    rows = []
    for stops in np.split(window.offsets(axes)[:, -rank:], len(axes[0].offsets) if rank > 1 else 1):
        index = numbers
        for start, offsets, n in zip(starts, stops.T, lengths, strict=True):
            index = index * (n + 2) + g.Clip(start + (offsets + 1), 0, n + 1)
        rows.append(g.Squeeze(g.MatMul(g.Gather(pixels, index), g.Unsqueeze(own, axes=[-1])), axes=[-1]))
    dots = g.Concat(*rows, axis=rank + 2)
    if fractions:
        firsts, corners = window.blended(axes)
        terms = [g.Gather(dots, firsts + corner, axis=rank + 2) for corner in corners]
        for fraction in fractions[::-1]:
            terms = [x * (1 - fraction) + y * fraction for x, y in zip(terms[::2], terms[1::2], strict=True)]
        (dots,) = terms
    result = g.Transpose(dots, perm=[0, 1, rank + 2, *range(2, rank + 2)])
    return result.reshape(batch, groups * count_taps(options.radius), *size).to(a.dtype)
