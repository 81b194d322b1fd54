"""Which lane holds, and where LDS keeps, each element of the quadrant loop's tiles."""

import math
from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

LANES, WAVES = 64, 4
DATA_RUN, SCALE_RUN = 16, 4  # the two widths, in bytes for each lane, that a copy to LDS can have
SCALE_BLOCKS = 8  # of an image of scales
_BANK_BYTES = 256  # of all LDS's banks together
_ROW_PADDING = 32  # bytes. With it, the 16 lanes that LDS serves together read 16 different runs of banks


@dataclass(frozen=True, kw_only=True)
class Image:
    """The order of a tile's elements in LDS. A wave's copy fills consecutive places, wherever its runs come from."""

    rows: int
    columns: int
    factors: tuple[int, ...]  # of the rows, and then of the columns
    order: tuple[int, ...]  # of those factors in LDS, the slowest first
    run: int  # the elements that a lane copies at once
    padding: int = 0  # after each wave's copy

    @property
    def runs(self) -> int:
        return self.rows * self.columns // self.run

    @property
    def copied_runs(self) -> int:
        """A small image is copied twice over. Triton would have some waves skip the copy, and miscount their waits."""
        return max(self.runs, LANES * WAVES)

    @property
    def rank(self) -> int:
        return len(self.factors)


@dataclass(frozen=True, kw_only=True)
class Split:
    """How the waves share a quadrant."""

    row_waves: int  # 2, or 1 if every wave has all its rows
    row_tiles: int  # of 16 rows, that a wave has together


@gluon.constexpr_function
def split(least_rows: int, decodes: bool) -> Split:
    """Two by two reads the least of LDS, but needs 64 rows, and would decode each weight twice."""
    return Split(row_waves=2 if least_rows >= 64 and not decodes else 1, row_tiles=min(least_rows // 16, 2))


@gluon.constexpr_function
def data_image(rows: int, columns: int, layout: str, itemsize: int = 1) -> Image:
    run = DATA_RUN // itemsize
    if layout == "shuffled":  # as in global memory, which is already the order of the lanes
        return Image(
            rows=rows, columns=columns, factors=(rows // 16, 16, columns // 16, 16), order=(0, 2, 1, 3), run=run
        )
    # A wave copies whole cache lines of every eighth row, so padding parts the rows of a matrix instruction.
    together, group = _BANK_BYTES // (columns * itemsize), min(rows, 32)
    factors, order = (rows // group, group // 8, 8 // together, together), (0, 2, 1, 3)
    # A lane takes a whole block of bf16, which is four runs. Its neighbours' runs are put between them.
    within, within_order = ((columns,), (4,)) if itemsize == 1 else ((columns // 32, 32 // run, run), (5, 4, 6))
    return Image(
        rows=rows,
        columns=columns,
        factors=factors + within,
        order=order + within_order,
        run=run,
        padding=_ROW_PADDING // itemsize,
    )


@gluon.constexpr_function
def scale_image(rows: int, layout: str, gate_run: int) -> Image:
    """In the order of global memory."""
    if gate_run == 16:  # a word has the scales of a row of the gate and its row of up
        factors: tuple[int, ...] = rows // 32, 16, 2, 2, 4
        return Image(rows=rows, columns=SCALE_BLOCKS, factors=factors, order=(0, 4, 1, 3, 2), run=SCALE_RUN)
    if gate_run:  # the gate's 32 rows and up's are in different groups
        factors = rows // 64, 2, 16, 2, 2, 4
        return Image(rows=rows, columns=SCALE_BLOCKS, factors=factors, order=(0, 3, 5, 2, 4, 1), run=SCALE_RUN)
    if layout == "shuffled":
        factors = rows // 32, 2, 16, 2, 4
        return Image(rows=rows, columns=SCALE_BLOCKS, factors=factors, order=(0, 4, 2, 3, 1), run=SCALE_RUN)
    return Image(rows=rows, columns=SCALE_BLOCKS, factors=(rows, SCALE_BLOCKS), order=(0, 1), run=SCALE_RUN)


@gluon.constexpr_function
def stride_in_image(image: Image, factor: int) -> int:
    return math.prod(image.factors[later] for later in image.order[image.order.index(factor) + 1 :])


@gluon.constexpr_function
def stride_in_tile(image: Image, factor: int) -> int:
    return math.prod(image.factors[factor + 1 :])


@gluon.constexpr_function
def copied(image: Image) -> gl.BlockedLayout:
    """(runs, run), with the runs dealt to the lanes in turn."""
    return gl.BlockedLayout([1, image.run], [LANES, 1], [WAVES, 1], [1, 0])


@gluon.constexpr_function
def shared(image: Image) -> gl.PaddedSharedLayout | gl.SwizzledSharedLayout:
    if not image.padding:
        return gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    return gl.PaddedSharedLayout.with_identity_for(
        [[LANES * image.run, image.padding]], [image.copied_runs, image.run], [1, 0]
    )


@gluon.constexpr_function
def sums(split: Split, floats: bool) -> gl.amd.AMDMFMALayout:
    """A wave has 32 rows by 32 columns at a time, so that one word of shuffled scales holds four of a lane's own."""
    return gl.amd.AMDMFMALayout(
        version=4,
        instr_shape=[16, 16, 32 if floats else 128],
        transposed=True,
        warps_per_cta=[split.row_waves, WAVES // split.row_waves],
        tiles_per_warp=[split.row_tiles, 2],
    )


@gluon.constexpr_function
def operand(index: int, split: Split, floats: bool) -> gl.DotOperandLayout:
    """Of bf16 too a lane has a block at a time, which four matrix instructions share."""
    return gl.DotOperandLayout(operand_index=index, parent=sums(split, floats), k_width=32 if floats else 16)


@gluon.constexpr_function
def by_rows(columns: int) -> gl.BlockedLayout:
    """Each lane has eight neighbours in a row."""
    return gl.BlockedLayout([1, 8], [LANES * 8 // columns, columns // 8], [WAVES, 1], [1, 0])
