"""Deals the work of a GEMM to a grid of programs that stay until it is done, so that all end at the same time.

A step is `block_k` of K for one tile, and a segment is a run of one tile's steps. While there are tiles enough, each
program takes a whole one in turn: a wave. The steps of the tiles that remain are dealt out in equal runs, which cut
some tiles into segments for several programs (stream-K). The program with a tile's last step finishes it, and
`exchange.py` brings it the others' sums.

The host makes the deal, except for experts, whose tiles only the device can count.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..addresses import banded_tile, summary_offset
from ..schedule import locate
from .library import WIDE_HERE
from .records import Deal, Operands, Segment


@gluon.jit
def deal(row_tiles: int, columns: int, steps: int, programs: int, splits: int, held_waves: int) -> Deal:
    """The last `held_waves` waves are dealt by steps too, and to at most `splits` programs for each tile.

    It is plain Python too, as `deal.fn`.
    """
    waves = max(row_tiles * columns // programs - held_waves, 0)
    remaining = row_tiles * columns - waves * programs
    sharers = max(min(remaining * splits, programs), 1)
    length = remaining * steps // sharers
    return Deal(
        row_tiles=row_tiles, waves=waves, sharers=sharers, length=length, longer=remaining * steps - length * sharers
    )


@gluon.jit
def _run_start(work: Deal, AHEAD: gl.constexpr) -> gl.tensor:
    """Where the run of this program, or of one after it, begins among the steps that are dealt."""
    sharer = gl.minimum(gl.program_id(0) + AHEAD, work.sharers)
    return (sharer * work.length + gl.minimum(sharer, work.longer)).to(gl.uint32)


@gluon.jit
def count(work: Deal, SPEC: gl.constexpr) -> gl.tensor:
    """This program's segments."""
    begin, end = _run_start(work, 0), _run_start(work, 1)
    return work.waves + gl.where(begin < end, (end - 1) // SPEC.steps - begin // SPEC.steps + 1, 0).to(gl.int32)


@gluon.jit
def _has_wide_rows(operands: Operands, first_n: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    wide = False
    for group in gl.static_range(SPEC.groups):
        row = gl.minimum(first_n + group * SPEC.rows, SPEC.n - 1)
        wide |= gl.load(operands.w_scales + summary_offset(row, SPEC.w_scales) + WIDE_HERE) != 0
    return wide


@gluon.jit
def segment(index: gl.tensor, work: Deal, operands: Operands, stack: gl.tuple, SPEC: gl.constexpr) -> Segment:
    """A run is taken from its end. So sums are handed over before any are awaited, and only to later programs."""
    begin, end = _run_start(work, 0), _run_start(work, 1)
    whole, dealt = index < work.waves, ((end - 1) // SPEC.steps).to(gl.int32) - (index - work.waves)
    tile = gl.where(whole, index * gl.num_programs(0) + gl.program_id(0), work.waves * gl.num_programs(0) + dealt)
    first = gl.where(whole, 0, gl.maximum(begin.to(gl.int32) - dealt * SPEC.steps, 0))
    stop = gl.where(whole, SPEC.steps, gl.minimum(end.to(gl.int32) - dealt * SPEC.steps, SPEC.steps))
    if SPEC.steps == 1:
        # These are 0 and 1, which compiles the loop and the exchange out. Triton 3.6 crashes on the constants.
        first, stop = gl.minimum(first, 0), gl.maximum(stop, 1)
    k, steps = first * SPEC.block_k, stop - first
    if SPEC.spans > 1:  # the caller has forced a split, whose sums stay apart. Each span has tiles of its own
        k += tile % SPEC.spans * (SPEC.steps * SPEC.block_k)
        steps = gl.minimum(steps, gl.cdiv(SPEC.k - k, SPEC.block_k))
        tile //= SPEC.spans
    tile_m, tile_n = gl.to_tensor(0), tile
    if work.row_tiles > 1:  # a division would delay the first loads of the calls that are shortest
        tile_m, tile_n = banded_tile(tile, work.row_tiles, SPEC.column_tiles, SPEC.band)
    matrix, first_m, last = locate(tile_m.to(gl.int64), operands.m, stack, SPEC.block_m)
    skipped = gl.to_tensor(0)
    if SPEC.overhang:  # TMA is slow to fill rows with zeros, so x's last tile moves up
        skipped = gl.minimum(gl.maximum(first_m + (SPEC.block_m - SPEC.overhang) - operands.m, 0), first_m).to(gl.int32)
        first_m -= skipped
    first_n = tile_n.to(gl.uint32).to(gl.int64) * (SPEC.groups * SPEC.rows)
    if SPEC.repairs:
        steps = gl.where(_has_wide_rows(operands, first_n, SPEC), steps, 0)
    return Segment(
        matrix=matrix,
        first_m=first_m,
        height=gl.minimum(last - first_m, SPEC.block_m).to(gl.int32),
        skipped=skipped,
        first_n=first_n,
        k=k,
        steps=steps,
        opens=first == 0,
        closes=stop == SPEC.steps,
    )


@gluon.jit
def first_sharer(work: Deal, SPEC: gl.constexpr) -> gl.tensor:
    """The program with the first step of the tile in which this program's run begins."""
    step = (_run_start(work, 0) // SPEC.steps * SPEC.steps).to(gl.int32)
    among_longer = step < work.longer * (work.length + 1)
    return gl.where(among_longer, step, step - work.longer) // gl.where(among_longer, work.length + 1, work.length)
