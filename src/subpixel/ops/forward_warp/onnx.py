"""Export as a ScatterElements node that adds, for each corner."""

import math

from subpixel.core.graph import Graph, Value, common_dtype, refusal
from subpixel.ops.forward_warp.record import ForwardWarp


def forward(g: Graph, input: Value, flow: Value, weight: Value | None, options: ForwardWarp) -> Value:
    if any(options.orders):
        raise refusal("a derivative of forward_warp", "export the forward pass")
    g.require_opset(16, "forward_warp")
    dtype, (batch, channels, *size) = common_dtype(input, flow, weight, wide=True), input.lengths()
    moves = g.Where(g.IsNaN(flow.to(dtype)), math.inf, flow.to(dtype))
    values, is_mean = input.to(dtype), options.reduce == "mean"
    if is_mean:
        values = g.Concat(values, g.Expand(g.tensor(1, dtype), g.vector([batch, 1, *size])), axis=1)
    values = values if weight is None else values * weight.to(dtype)

    # The image has a frame, which takes what is lost.
    corners: list[tuple[Value, Value]] = []
    for axis, n in enumerate(size):
        taps = g.linear_taps(g.indices(size, axis), g.Gather(moves, [axis], axis=1), n)
        corners = [(row * (n + 2) + i, share * own) for row, share in corners for i, own in taps] or [*taps]
    framed, planes = [n + 2 for n in size], (batch, channels + int(is_mean))
    area = math.prod(size[1:], start=size[0])
    total = g.Expand(g.tensor(0, dtype), g.vector([*planes, math.prod(framed[1:], start=framed[0])]))
    for index, share in corners:
        places = g.Expand(index.reshape(batch, 1, area), g.vector([*planes, area]))
        terms = g.Where(share.eq(0), 0, values * share).reshape(*planes, area)
        total = g.ScatterElements(total, places, terms, axis=2, reduction="add")
    total = g.Slice(
        total.reshape(*planes, *framed), [1] * len(size), [-1] * len(size), [*range(2, 2 + len(size))]
    )
    if is_mean:
        divisor = g.Gather(total, [-1], axis=1)
        total = g.Where(divisor.eq(0), 0, g.Slice(total, [0], [-1], [1]) / divisor)
    return total.to(input.dtype)
