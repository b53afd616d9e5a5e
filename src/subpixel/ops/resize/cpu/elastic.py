"""Programs for pictures of any size, since a data loader has a new one in every call."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel.core import cache
from subpixel.core.cache import cached
from subpixel.core.layout import is_channels_last
from subpixel.cpu import memory, views, work
from subpixel.cpu.program import Program
from subpixel.ops.resize.axes import resized_axes
from subpixel.ops.resize.cpu import picture_plan
from subpixel.ops.resize.cpu.picture_plan import Lengths, Place, Roles
from subpixel.ops.resize.cpu.records import Picking, Shuffles, Traits
from subpixel.ops.resize.nearest import nearest_pixels
from subpixel.ops.resize.options import Resize
from subpixel.ops.resize.tables import keeps_flat, rounds_each_pass, starts_with_rows

Layout = tuple[list[int], list[int]]  # a shape, and strides in bytes

_SIZES = {"uint8": 1, "uint16": 2, "int16": 2, "float16": 2, "bfloat16": 2, "float32": 4}
_PICKED = _SIZES | {"bool": 1, "int32": 4, "int64": 8, "float64": 8}
_SHORTEST, _LONGEST = 16, 1 << 14


class Elastic:
    """Serves the calls that differ from a first one only in the lengths of two resized axes, and the strides.

    It gives the same bits as their own programs would.
    """

    @classmethod
    def of(
        cls, options: Resize, threads: int, target: Layout, source: Layout, dtype: str
    ) -> "Elastic | None":
        size = (_PICKED if options.mode == "nearest" else _SIZES).get(dtype)
        if not size or options.keep_aspect_ratio_policy != "stretch" or options.roi or len(options.axes) != 2:
            return None
        is_centred = options.coordinate_transformation_mode == "half_pixel" and picture_plan.takes(
            options, size
        )
        if options.mode != "nearest" and not (is_centred and options.mode in ("linear", "cubic", "lanczos")):
            return None
        roles = Roles.of(*source, options.axes)
        out = roles and roles.place(0, *target, size)
        if (
            not (roles and out)
            or max(options.sizes) > _LONGEST
            or (options.mode == "nearest" and out.channel)
        ):
            return None
        return cls(options, threads, roles, out, target[0], source, dtype, size)

    def __init__(
        self,
        options: Resize,
        threads: int,
        roles: Roles,
        out: Place,
        shape: list[int],
        source: Layout,
        dtype: str,
        size: int,
    ) -> None:
        self.options, self.threads, self.roles, self.out, self.shape = options, threads, roles, out, shape
        self.dtype, self.size, self.is_last = dtype, size, is_channels_last(source[1])
        (self.pictures, self.channels), self.radius = roles.counts(shape), options.radius
        self.rounds = rounds_each_pass(options, dtype)

    def program(self, shape: list[int], strides: list[int], address: int) -> tuple[Program, Any] | None:
        """With its arguments after the result's address."""
        roles, size, new = self.roles, self.size, shape[:]
        height, width = shape[roles.down], shape[roles.across]
        new[roles.down] = new_height = self.shape[roles.down]
        new[roles.across] = new_width = self.shape[roles.across]
        source, row_bytes = roles.place(address, shape, strides, size), width * self.channels * size
        if new != self.shape or not source or source.channel or is_channels_last(strides) != self.is_last:
            return None
        if min(height, width) < _SHORTEST or max(height, width) > _LONGEST:
            return None
        if height == new_height or width == new_width or source.row < row_bytes:
            return None
        if self.options.mode == "nearest":
            rows, columns = _picks(self, roles.down, height), _picks(self, roles.across, width)
            picks = memory.address(rows[0]), memory.address(columns[0]), columns[1]
            return _picking(self), _Holding([*source[:3], *picks], rows, columns)

        down, across = self._width(height, new_height), self._width(width, new_width)
        lines = (height, new_height, down), (width, new_width, across)
        if (
            down > height
            or across > width
            or not picture_plan.pays(*lines, self.pictures, self.channels, size)
        ):
            return None
        if self.rounds and (roles.down > roles.across or starts_with_rows(*lines, self.options)):
            return None
        count = picture_plan.windows(across, width / new_width, self.channels)
        kind = self, down, across, count, height.bit_length(), width.bit_length()
        program = cache.get(kind) or cache.put(kind, self._blending(shape))
        end = address + picture_plan.reach(source, self.pictures, height) + row_bytes
        return program, (*source[:3], height, width, row_bytes, end)

    def _width(self, n: int, m: int) -> int:
        return 2 * math.ceil(self.radius * (n / m if n > m and self.options.antialias else 1))

    def _blending(self, shape: Sequence[int]) -> Program:
        made, axes = Program(), {axis.axis: axis for axis in resized_axes(shape, self.options)}
        out, source = (
            self.out._replace(address=made.number()),
            Place(made.number(), made.number(), made.number(), 0),
        )
        lengths, traits = (
            Lengths(*[made.number() for _ in Lengths._fields]),
            Traits(self.dtype, self.channels, keeps_flat(self.options, self.size)),
        )
        planner = picture_plan.Planner(
            made, shape, self.options, self.threads, self.pictures, traits, self.size
        )
        planner.add_elastic(out, source, axes[self.roles.down], axes[self.roles.across], lengths)
        return made


class _Holding(list[int]):
    """Arguments, which keep alive the tables that they point to."""

    def __init__(self, arguments: Sequence[int], *tables: Any) -> None:
        super().__init__(arguments)
        self.tables = tables


@cached
def _picks(elastic: Elastic, axis: int, length: int) -> tuple[np.ndarray, int]:
    """With the number of them that are ``Picking.roomy``."""
    shape = [*elastic.shape[:axis], length, *elastic.shape[axis + 1 :]]
    (line,) = (each for each in resized_axes(shape, elastic.options) if each.axis == axis)
    picks = nearest_pixels(line, elastic.shape, elastic.options)
    return picks, min(int(picks.searchsorted(length - 1)), line.m - 1)


@cached
def _picking(elastic: Elastic) -> Program:
    made, (height, width) = (
        Program(),
        (elastic.shape[elastic.roles.down], elastic.shape[elastic.roles.across]),
    )
    target, source, picture, row, rows, columns, roomy = (made.number() for _ in range(7))
    item, total = elastic.channels * elastic.size, elastic.pictures * height
    record = Picking(
        source, picture, row, target, Shuffles(), rows, columns, height, width, item, roomy, False, total, 32
    )
    workers, name = (
        views.workers(elastic.threads, total * width * max(item // 8, 2)),
        f"{__package__}.pick:pick",
    )
    made.add(work.prepare(name, views.FLOAT32, -(-total // record.band), (record,), workers=workers))
    return made
