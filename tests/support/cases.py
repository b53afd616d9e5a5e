"""Seeded calls of every operator, at any size.

Sampling positions stay clear of whole pixels, where slopes jump, so that finite differences and
narrower types agree with float64.
"""

import dataclasses

import pytest

from subpixel import catalog

OPERATORS = tuple(catalog.OPERATORS)
SAMPLERS = ("sample", "splat", "warp", "grid_sample")


def make(operator, *arguments, **choices):
    return catalog.OPERATORS[operator].make(*arguments, **choices)


def draw(operator, seed):
    return catalog.OPERATORS[operator].random(seed)


def without(case, *names):
    """``case`` less some optional arrays."""
    return dataclasses.replace(case, arrays={n: a for n, a in case.arrays.items() if n not in names})


def sampled(case):
    """The name of the array that ``case`` reads pixels from."""
    return next(iter(case.arrays))


def parameters(case):
    """The names of the arrays that all images share. The weight of ``forward_warp`` is an image."""
    return {"weight", "bias"} - set(case.images)


def functional(case):
    """``case`` as a plain function of all its arrays, which PyTorch can trace."""
    function, names, options = case.function, tuple(case.arrays), case.options
    return lambda *arrays: function(**dict(zip(names, arrays, strict=True)), **options)


def each(cases):
    """Run a test for every entry of a dict of cases."""
    return pytest.mark.parametrize("case", cases.values(), ids=cases.keys())


# Each operator once, and then the modes that take other code paths.
BASIC = {operator: make(operator) for operator in OPERATORS}
VARIANTS = BASIC | {
    f"{operator}-{name}": make(operator, **choices)
    for operator, samples in catalog.OPERATORS.items()
    for name, choices in samples.variants.items()
}
