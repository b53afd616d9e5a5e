"""Programs for pictures of any size, since a data loader has a new one in every call."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from subpixel.core import cache
from subpixel.core.cache import cached
from subpixel.core.call import Call
from subpixel.core.layout import is_channels_last
from subpixel.core.record import Array
from subpixel.cpu import isa, memory, threads, views
from subpixel.cpu.program import Program
from subpixel.ops.resize.axes import resized_axes
from subpixel.ops.resize.cpu import pick_plan, picture_plan
from subpixel.ops.resize.cpu.picture_plan import Lengths, PictureAxes, PicturePlanner, PictureView
from subpixel.ops.resize.cpu.records import Picking, PictureTraits, Shuffles
from subpixel.ops.resize.nearest import nearest_pixels
from subpixel.ops.resize.options import Resize
from subpixel.ops.resize.tables import keeps_flat, rounds_each_pass, starts_with_rows

Layout = tuple[list[int], list[int]]  # a shape, and strides in bytes

_SIZES = {"uint8": 1, "uint16": 2, "int16": 2, "float16": 2, "bfloat16": 2, "float32": 4}
_PICKED = _SIZES | {"bool": 1, "int32": 4, "int64": 8, "float64": 8}
_SHORTEST, _LONGEST = 16, 1 << 14


def for_any_size(
    call: Call, arrays: Sequence[Array], result: Array
) -> Callable[[Sequence[Array]], Array | None] | None:
    """Return a function that repeats a call for an input of other lengths, or gives None if it cannot."""
    adapter: Any = call.framework
    order = (0, 3, 1, 2) if call.nhwc else range(result.ndim)

    def layout(array: Array) -> Layout:
        shape, strides = array.shape, adapter.byte_strides(array)
        return [shape[axis] for axis in order], [strides[axis] for axis in order]

    dtype, allocate, address = adapter.dtype_name(result), adapter.allocator(result), adapter.address
    elastic = Elastic.of(call.options, threads.count(), layout(result), layout(arrays[0]), dtype)
    if elastic is None or len(arrays) > 1:
        return None

    def resize(arrays: Sequence[Array]) -> Array | None:
        if not (found := elastic.program(*layout(array := arrays[0]), address(array))):
            return None
        found[0].run([address(out := allocate(array)), *found[1]])
        return out

    return resize


@dataclass(eq=False)
class Elastic:
    """Serves the calls that differ from a first one only in the lengths of two resized axes, and the strides.

    It gives the same bits as their own programs would.
    """

    options: Resize
    threads: int
    axes: PictureAxes
    out: PictureView
    shape: list[int]  # of the result
    is_last: bool  # whether the source is channels-last
    dtype: str
    size: int  # of an item
    pillow_mode: str = ""  # as in ``PicturePlanner``

    @classmethod
    def of(
        cls, options: Resize, threads: int, target: Layout, source: Layout, dtype: str, pillow_mode: str = ""
    ) -> "Elastic | None":
        size = (_PICKED if options.mode == "nearest" else _SIZES).get(dtype)
        if not size or options.keep_aspect_ratio_policy != "stretch" or options.roi or len(options.axes) != 2:
            return None
        is_nearest, has_filter = options.mode == "nearest", options.mode in ("linear", "cubic", "lanczos")
        is_centred = options.coordinate_transformation_mode == "half_pixel"
        if not (is_nearest or (has_filter and is_centred and picture_plan.takes(options, size))):
            return None
        axes = PictureAxes.of(*source, options.axes)
        out = axes and axes.view(0, *target, size)
        if not (axes and out) or max(options.sizes) > _LONGEST or (is_nearest and out.channel):
            return None
        return cls(
            options, threads, axes, out, target[0], is_channels_last(source[1]), dtype, size, pillow_mode
        )

    def __post_init__(self) -> None:
        (self.pictures, self.channels), self.radius = self.axes.counts(self.shape), self.options.radius
        self.rounds = rounds_each_pass(self.options, self.dtype)
        self._latest = 0, 0  # the size of a source

    def program(
        self, shape: list[int], strides: list[int], address: int
    ) -> tuple[Program, Sequence[int]] | None:
        """Return the program for this source and its arguments after the result's address, if it has one."""
        axes, size, new = self.axes, self.size, shape[:]
        height, width = shape[axes.down], shape[axes.across]
        new[axes.down] = new_height = self.shape[axes.down]
        new[axes.across] = new_width = self.shape[axes.across]
        source, row_bytes = axes.view(address, shape, strides, size), width * self.channels * size
        if new != self.shape or not source or source.channel or is_channels_last(strides) != self.is_last:
            return None
        if min(height, width) < _SHORTEST or max(height, width) > _LONGEST:
            return None
        if height == new_height or width == new_width or source.row < row_bytes:
            return None
        if self.options.mode == "nearest":
            rows, columns = _picks(self, axes.down, height), _picks(self, axes.across, width)
            picks = memory.address(rows[0]), memory.address(columns[0]), columns[1]
            return _picking(self), _Holding([*source[:3], *picks], rows, columns)

        down, across = self._width(height, new_height), self._width(width, new_width)
        lines = (height, new_height, down), (width, new_width, across)
        pays = picture_plan.pays(*lines, self.pictures, self.channels, size)
        if down > height or across > width or not pays:
            return None
        if self.rounds and (axes.down > axes.across or starts_with_rows(*lines, self.options)):
            return None
        count = picture_plan.windows(across, width / new_width, self.channels)
        # PIL images have no other way to a program whose tables are ready.
        is_repeated = bool(self.pillow_mode) and self._latest == (height, width)
        self._latest = height, width
        if is_repeated:
            kind: tuple[object, ...] = self, height, width
        else:
            kind = self, down, across, count, height.bit_length(), width.bit_length()
        program = cache.get(kind) or cache.put(kind, self._blending(shape, is_elastic=not is_repeated))
        end = height if self.pillow_mode else source.last_row(self.pictures, height) + row_bytes
        return program, (*source[:3], height, width, row_bytes, end)

    def _width(self, n: int, m: int) -> int:
        return 2 * math.ceil(self.radius * (n / m if n > m and self.options.antialias else 1))

    def _blending(self, shape: Sequence[int], is_elastic: bool) -> Program:
        made, axes = Program(), {axis.axis: axis for axis in resized_axes(shape, self.options)}
        out = self.out._replace(address=made.number())
        source = PictureView(made.number(), picture=made.number(), row=made.number(), channel=0)
        lengths = Lengths(*[made.number() for _ in Lengths._fields])
        if not is_elastic:
            lengths = lengths._replace(height=shape[self.axes.down], width=shape[self.axes.across])
        traits = PictureTraits(self.dtype, self.channels, keeps_flat(self.options, self.size))
        planner = PicturePlanner(
            made, shape, self.options, self.threads, self.pictures, traits, self.size, self.pillow_mode
        )
        planner.add(out, source, (axes[self.axes.down], axes[self.axes.across]), lengths, is_elastic)
        return made


class _Holding(list[int]):
    """This list of arguments keeps alive the tables that they point to."""

    def __init__(self, arguments: Sequence[int], *tables: object) -> None:
        super().__init__(arguments)
        self.tables = tables


@cached
def _picks(elastic: Elastic, axis: int, length: int) -> tuple[np.ndarray, int]:
    """Return the picks of an axis of this length, and their ``Picking.inner_columns``."""
    shape = [*elastic.shape[:axis], length, *elastic.shape[axis + 1 :]]
    (line,) = (each for each in resized_axes(shape, elastic.options) if each.axis == axis)
    picks = nearest_pixels(line, elastic.shape, elastic.options)
    return picks, min(int(picks.searchsorted(length - 1)), line.m - 1)


@cached
def _picking(elastic: Elastic) -> Program:
    made, height, width = Program(), elastic.shape[elastic.axes.down], elastic.shape[elastic.axes.across]
    target, source, picture, row, rows, columns, inner_columns = (made.number() for _ in range(7))
    item, total = elastic.channels * elastic.size, elastic.pictures * height
    job = Picking(
        source, source_plane=picture, source_row=row, target=target, shuffles=Shuffles(), rows=rows,
        columns=columns, target_rows=height, target_columns=width, pixel_bytes=item,
        inner_columns=inner_columns, doubles=False, total_rows=total, task_rows=32,
        is_zen=isa.current().is_zen,
    )  # fmt: skip
    pick_plan.launch(made, job, views.workers(elastic.threads, total * width * max(item // 8, 2)))
    return made
