"""The types in which each operator's ``samples`` module describes calls of it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from subpixel.core.draw import Dice
from subpixel.core.record import Array

Built = tuple[dict[str, Array], dict[str, Any]]  # the arrays and the options of a call

LAYOUTS = ("NCHW", "channels_last", "NHWC")
"""Contiguous NCHW; NCHW axes over channels-last memory; contiguous with ``data_format="NHWC"``."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Case:
    """One call of a public operator: ``function(**arrays, **options)``.

    The catalog holds NumPy arrays in the operator's default ``data_format``. They are shared, so
    take copies with :meth:`to` before writing to one.
    """

    function: Callable[..., Array]
    name: str
    arrays: dict[str, Array]  # all are floats and differentiable, but for boxes without box_grad
    options: dict[str, Any]
    coordinates: tuple[str, ...] = ()  # the arrays that hold positions
    images: tuple[str, ...] = ()  # those that follow data_format, "output" among them
    default_format: str = "NCHW"
    has_formats: bool = True  # whether the function takes data_format. If not, NHWC is channels_last

    def __repr__(self) -> str:
        return f"{self.operator}-{self.name}"

    @property
    def operator(self) -> str:
        return self.function.__name__

    @property
    def data_format(self) -> str:
        return self.options.get("data_format", self.default_format)

    @property
    def differentiable(self) -> tuple[str, ...]:
        """The arrays that get a gradient in this call."""
        return tuple(name for name in self.arrays if name != "boxes" or self.options.get("box_grad"))

    def run(self, **changes: Any) -> Array:
        """Call the operator, with some arguments replaced."""
        return self.function(**{**self.arrays, **self.options, **changes})

    def positional(self, *arrays: Array) -> Array:
        """Call the operator as a function of its :attr:`differentiable` arrays alone."""
        return self.run(**dict(zip(self.differentiable, arrays, strict=True)))

    def changed(self, **changes: Any) -> "Case":
        """Return this call with some arguments replaced. New names become options."""
        arrays = {name: changes.pop(name, array) for name, array in self.arrays.items()}
        return dataclasses.replace(self, arrays=arrays, options={**self.options, **changes})

    def to(
        self,
        framework: str = "numpy",
        dtype: str = "float64",
        *,
        device: Any = None,
        layout: str | None = None,
        coordinate_dtype: str | None = None,
        requires_grad: bool = False,
    ) -> "Case":
        """Return this call with fresh arrays of ``"numpy"``, ``"torch"`` or ``"jax"``.

        Coordinates stay in at least float32 unless ``coordinate_dtype`` is given. ``layout`` is one
        of :data:`LAYOUTS`; None keeps the axes. ``device`` and ``requires_grad`` are for PyTorch.
        """
        coordinate_dtype = coordinate_dtype or ("float64" if dtype == "float64" else "float32")
        options = dict(self.options)
        if not self.has_formats:
            layout = "channels_last" if layout == "NHWC" else layout
        elif layout is not None and self.images:
            options["data_format"] = "NHWC" if layout == "NHWC" else "NCHW"
        arrays = {}
        for name, array in self.arrays.items():
            if layout is not None and name in self.images:
                array = _arranged(self.to_nchw(name, array), layout)
            wanted = coordinate_dtype if name in self.coordinates else dtype
            arrays[name] = _converted(array, framework, wanted, device)
            if requires_grad and name in self.differentiable:
                arrays[name].requires_grad_()
        return dataclasses.replace(self, arrays=arrays, options=options)

    def to_nchw(self, name: str, array: Array) -> Array:
        """View an argument of this call, its gradient or the ``"output"`` with channels second."""
        if name not in self.images or self.data_format == "NCHW":
            return array
        return array.movedim(-1, 1) if hasattr(array, "movedim") else np.moveaxis(array, -1, 1)


class BadCall(NamedTuple):
    """A call that must raise ``error`` with ``argument`` in its message, in every framework."""

    name: str
    case: Case
    error: type[Exception]
    argument: str

    def __repr__(self) -> str:
        return f"{self.case.operator}-{self.name}"


class Workload(NamedTuple):
    """A call the size of a real model's. ``build`` makes its seeded arrays."""

    name: str
    build: Callable[[], Case]


class Samples(NamedTuple):
    """All the calls of one public function."""

    samples: tuple[Case, ...]  # small, and differentiable at their inputs; the first is the commonest use
    bad_calls: tuple[BadCall, ...]
    workloads: tuple[Workload, ...]
    # From a generator, an (N, C, H, W) image and choices: the arrays and options of a call on that image.
    build: Callable[..., Built]
    draw: Callable[[Dice], dict[str, Any]]  # the choices for a small call with random sizes and options
    variants: dict[str, dict[str, Any]]  # choices that take other code paths, by name
    model: dict[str, Any]  # choices for a call as in a model, on 2×64×64×64
    wide: dict[str, Any]  # choices with which input and result of a call on 1×64×64×64 are both that large
    exact: tuple[Case, ...] = ()  # calls on integers, which have no derivatives and must agree bit for bit

    @property
    def function(self) -> Callable[..., Array]:
        return self.samples[0].function

    @property
    def name(self) -> str:
        return self.samples[0].operator

    def make(
        self,
        seed: int = 0,
        batch: int = 2,
        channels: int = 4,
        size: Sequence[int] = (5, 6),
        without: Sequence[str] = (),
        **choices: Any,
    ) -> Case:
        """Build a seeded call of any size on NCHW images. Choices that ``build`` lacks become options."""
        random = np.random.default_rng(seed)
        arrays, options = self.build(random, random.standard_normal((batch, channels, *size)), **choices)
        arrays = {name: array for name, array in arrays.items() if name not in without}
        return dataclasses.replace(self.samples[0], name=str(seed), arrays=arrays, options=options)

    def random(self, seed: int) -> Case:
        dice = Dice(np.random.default_rng([seed, 1]))
        return self.make(seed, dice.integer(1, 3), **self.draw(dice))


def refused(case: Case, name: str, error: type[Exception] = ValueError, **change: Any) -> BadCall:
    """Spoil ``case`` with ``change``, whose first keyword is the argument at fault."""
    return BadCall(name, case.changed(**change), error, next(iter(change)))


def _arranged(nchw: np.ndarray, layout: str) -> np.ndarray:
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {LAYOUTS}, got {layout!r}")
    if layout == "NCHW":
        return np.ascontiguousarray(nchw)
    nhwc = np.ascontiguousarray(np.moveaxis(nchw, 1, -1))
    return nhwc if layout == "NHWC" else np.moveaxis(nhwc, -1, 1)


def _converted(array: np.ndarray, framework: str, dtype: str, device: Any) -> Array:
    """Copy an array to a framework, in the same memory order. What is not a float keeps its dtype."""
    dtype = dtype if array.dtype.kind == "f" else array.dtype.name
    if framework == "torch":
        import torch

        return torch.from_numpy(array).to(getattr(torch, dtype), copy=True).to(device)
    if framework == "jax":
        import jax.numpy as jnp

        return jnp.asarray(array, dtype)
    if dtype == "bfloat16":
        import ml_dtypes

        return array.astype(ml_dtypes.bfloat16)
    return array.astype(dtype)
