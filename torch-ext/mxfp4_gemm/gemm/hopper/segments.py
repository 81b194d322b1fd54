"""The stream-K partition of a GEMM among persistent programs, so that all end at the same time.

A step is `block_k` of K for one tile, and a segment is a run of one tile's steps. While there are tiles enough, each
program takes a whole one in turn: a data-parallel wave. The steps of the tiles that remain are divided into equal runs,
which cut some tiles into segments for several programs. The program with a tile's last step finishes it, and
`fixup.py` brings it the accumulators of the others, its peers.

The host makes the partition, except for experts, whose tiles only the device can count.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..addresses import banded_tile, summary_offset
from ..schedule import locate
from .cublas import WIDE_HERE
from .records import Operands, Partition, Segment


@gluon.jit
def partition(row_tiles: int, columns: int, steps: int, programs: int, splits: int, held_waves: int) -> Partition:
    """The last `held_waves` waves are divided by steps too, and to at most `splits` programs for each tile.

    It is plain Python too, as `partition.fn`.
    """
    waves = max(row_tiles * columns // programs - held_waves, 0)
    remaining = row_tiles * columns - waves * programs
    stream_k_programs = max(min(remaining * splits, programs), 1)
    length = remaining * steps // stream_k_programs
    return Partition(
        row_tiles=row_tiles,
        waves=waves,
        stream_k_programs=stream_k_programs,
        length=length,
        longer=remaining * steps - length * stream_k_programs,
    )


@gluon.jit
def _run_start(work: Partition, AHEAD: gl.constexpr) -> gl.tensor:
    """Where the run of this program, or of one after it, begins among the stream-K steps."""
    program = gl.minimum(gl.program_id(0) + AHEAD, work.stream_k_programs)
    return (program * work.length + gl.minimum(program, work.longer)).to(gl.uint32)


@gluon.jit
def count(work: Partition, SPEC: gl.constexpr) -> gl.tensor:
    """This program's segments."""
    begin, end = _run_start(work, 0), _run_start(work, 1)
    return work.waves + gl.where(begin < end, (end - 1) // SPEC.steps - begin // SPEC.steps + 1, 0).to(gl.int32)


@gluon.jit
def _has_wide_rows(operands: Operands, first_n: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    wide = False
    for warpgroup in gl.static_range(SPEC.warpgroups):
        row = gl.minimum(first_n + warpgroup * SPEC.rows, SPEC.n - 1)
        wide |= gl.load(operands.w_scales + summary_offset(row, SPEC.w_scales) + WIDE_HERE) != 0
    return wide


@gluon.jit
def segment(index: gl.tensor, work: Partition, operands: Operands, stack: gl.tuple, SPEC: gl.constexpr) -> Segment:
    """A run is taken from its end. So a program hands over before it waits, and only to later programs."""
    begin, end = _run_start(work, 0), _run_start(work, 1)
    whole, stream_k_tile = index < work.waves, ((end - 1) // SPEC.steps).to(gl.int32) - (index - work.waves)
    tile = gl.where(
        whole, index * gl.num_programs(0) + gl.program_id(0), work.waves * gl.num_programs(0) + stream_k_tile
    )
    first = gl.where(whole, 0, gl.maximum(begin.to(gl.int32) - stream_k_tile * SPEC.steps, 0))
    stop = gl.where(whole, SPEC.steps, gl.minimum(end.to(gl.int32) - stream_k_tile * SPEC.steps, SPEC.steps))
    if SPEC.steps == 1:
        # These are 0 and 1, which compiles the loop and the fixup out. Triton 3.6 crashes on the constants.
        first, stop = gl.minimum(first, 0), gl.maximum(stop, 1)
    k, steps = first * SPEC.block_k, stop - first
    if SPEC.spans > 1:  # the caller has forced a split, whose accumulators stay apart. Each span has tiles of its own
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
    first_n = tile_n.to(gl.uint32).to(gl.int64) * (SPEC.warpgroups * SPEC.rows)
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
def first_peer(work: Partition, SPEC: gl.constexpr) -> gl.tensor:
    """The program with the first step of the tile in which this program's run begins."""
    step = (_run_start(work, 0) // SPEC.steps * SPEC.steps).to(gl.int32)
    among_longer = step < work.longer * (work.length + 1)
    return gl.where(among_longer, step, step - work.longer) // gl.where(among_longer, work.length + 1, work.length)
