"""``mode="label"`` as Gather and Where nodes, with the weights as constants."""

import numpy as np

from subpixel.core.graph import Graph, Value, refusal
from subpixel.ops.resize.ballots import axis_ballots, total_weight
from subpixel.ops.resize.onnx.taps import filled
from subpixel.ops.resize.options import Resize
from subpixel.ops.resize.tables import beyond_crop

_MOST_VOTERS = 4  # the nodes grow with the square of the taps


def elected(g: Graph, input: Value, options: Resize) -> Value:
    if not all(isinstance(size, int) for size in (*(input.shape[a] for a in options.axes), *options.sizes)):
        remedy = "fix the size of the resized axes, and export with dynamo=True"
        raise refusal("resizing with mode='label' at a dynamic size", remedy)
    shape = tuple(1 if n is None else n for n in input.shape)
    ballots = axis_ballots(shape, options)
    if total_weight(ballots) >= 2**63:
        raise refusal("mode='label' with weights that int64 cannot hold", "give sizes in place of scales")
    if sum(ballot.votes for ballot in ballots) > _MOST_VOTERS:
        raise refusal(f"mode='label' along more than {_MOST_VOTERS} axes", "resize fewer")

    def along(axis: int, values: np.ndarray, dtype: str = "int64") -> Value:
        return g.tensor(values.reshape(-1, *[1] * (len(shape) - 1 - axis)), dtype)

    labels, weights = [input.to("int64")], [g.tensor([1])]
    for ballot in ballots:
        pixels, factors = ballot.nearest_first()
        labels = [g.Gather(label, row, axis=ballot.axis) for row in pixels for label in labels]
        weights = [weight * along(ballot.axis, row) for row in factors for weight in weights]

    nearest = winner = labels[0]
    for tap, label in enumerate(labels):  # the first tap with a label gets its whole total
        later = zip(labels[tap + 1 :], weights[tap + 1 :], strict=True)
        total = sum((label.eq(other).to("int64") * weight for other, weight in later), weights[tap])
        if tap == 0:
            best = total
            continue
        is_less = label < winner
        if input.dtype == "uint64":  # the upper half is negative as int64
            is_less = g.Xor(is_less, g.Xor(label < 0, winner < 0))
        wins = (total > best) | (total.eq(best) & is_less & g.Not(winner.eq(nearest)))
        winner, best = g.Where(wins, label, winner), g.Where(wins, total, best)
    result = g.Identity(winner).to(input.dtype)
    for axis, outside in beyond_crop(shape, options):
        result = filled(g, result, along(axis, outside, "bool"), options.extrapolation_value)
    return result
