"""What the separable kernels take. Their traits are the number of taps on an axis."""

from typing import NamedTuple

from subpixel.cpu.records import Ints, OwnInts, OwnReals, Reals, View
from subpixel.ops.sample.cpu.records import AxisTaps, Word

BLOCK = 16  # rows whose columns are resampled together
BLOCKS = 3  # that a worker holds


class Separable(NamedTuple):
    """The argument of the kernels in ``separable``, which resample one axis after the other."""

    source: View  # as (plane, row, column)
    target: View
    outer: Ints  # rows of OuterAxis, which lead to further volumes
    outer_axes: Word
    planes: AxisTaps
    rows: AxisTaps
    columns: AxisTaps
    depth: Word  # channels that lie together in each column
    length: Word  # values in a row of the result
    line_step: Word  # from one row of `lines` to the next,
    step: Word  # and of a block or a band
    slot: Word  # from one slot of the ring to the next
    band: Word  # rows of a task
    bands: Word
    run: Word  # planes of a task
    runs: Word
    in_place: Word  # whether the array whose planes are blended has rows of reals without gaps
    real_mover: Word
    fill: Reals
    checks: Word  # whether a result that is not finite must be reported,
    spoiled: Ints  # by setting this to 1
    given: OwnReals  # [column][channel][row of a block], before the columns are resampled,
    blended: OwnReals  # and after
    lines: OwnReals  # the rows of `given` before they are transposed, or a row of the result
    blocks: OwnReals  # [block][row]; or if the columns come last, a row of each tap's plane
    ring: OwnReals  # [tap]
    fill_row: OwnReals
    held_blocks: OwnInts  # the number of the block in each slot of `blocks`,
    held_slots: OwnInts  # and of the plane or row in each slot of `ring`
    row_starts: OwnInts  # [tap]: the address of its row,
    plane_starts: OwnInts  # and of its plane
