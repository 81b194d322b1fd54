"""The stream-K partition of a GEMM among persistent programs, so that all end at the same time.

A step is `block_k` of K for one tile, and a segment is a run of one tile's steps. While there are tiles enough, each
program takes a whole one in turn: a data-parallel wave. The steps of the tiles that remain are divided into equal runs,
which cut some tiles into segments for several programs. The program with a tile's last step finishes it, and
`fixup.py` brings it the accumulators of the others, its peers.

The host makes the partition, except for experts, whose tiles only the device can count. Two kinds of segment
have several pieces, which the producer and the consumers take in turn:

- Where an expert's K is short, a panel of neighbouring tiles takes a tile's place in the partition, and its tiles that
  of the steps. They share their rows of x, and need no fixup.
- In the sum of `few_tokens.py`, a tile's steps are those of all the hits, one after another.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..addresses import banded_tile, summary_offset
from ..schedule import locate
from . import hits
from .cublas import WIDE_HERE
from .layouts import opaque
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
def all_stream_k(row_tiles: gl.tensor, splits: gl.tensor, SPEC: gl.constexpr) -> Partition:
    """With no waves. It is for the shortest calls, and has one division."""
    steps = (row_tiles * (SPEC.column_tiles * SPEC.steps)).to(gl.uint32)
    programs = gl.maximum(gl.minimum(gl.num_programs(0), row_tiles * SPEC.column_tiles * splits), 1)
    length = (steps // programs.to(gl.uint32)).to(gl.int32)
    longer = steps.to(gl.int32) - length * programs
    return Partition(row_tiles=row_tiles, waves=0, stream_k_programs=programs, length=length, longer=longer)


@gluon.jit
def _run_start(work: Partition, AHEAD: gl.constexpr) -> gl.tensor:
    """Where the run of this program, or of one after it, begins among the stream-K steps.

    It is rounded down from an equal share. So where each tile has as many programs, no run straddles two tiles.
    """
    program = gl.minimum(gl.program_id(0) + AHEAD, work.stream_k_programs).to(gl.uint32)
    return program * work.length + program * work.longer // work.stream_k_programs.to(gl.uint32)


@gluon.jit
def _tile_steps(work: Partition, SPEC: gl.constexpr) -> gl.tensor:
    """What the partition counts as a tile's steps."""
    if SPEC.sums:
        return (work.row_tiles * SPEC.steps).to(gl.uint32)
    else:
        return gl.to_tensor(SPEC.panel if SPEC.panel > 1 else SPEC.steps).to(gl.uint32)


@gluon.jit
def count(work: Partition, SPEC: gl.constexpr) -> gl.tensor:
    """This program's segments."""
    begin, end, steps = _run_start(work, 0), _run_start(work, 1), _tile_steps(work, SPEC)
    return work.waves + gl.where(begin < end, (end - 1) // steps - begin // steps + 1, 0).to(gl.int32)


@gluon.jit
def _has_wide_rows(operands: Operands, first_n: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    wide = False
    for warpgroup in gl.static_range(SPEC.warpgroups):
        row = gl.minimum(first_n + warpgroup * SPEC.rows, SPEC.n - 1)
        wide |= gl.load(operands.w_scales + summary_offset(row, SPEC.w_scales) + WIDE_HERE) != 0
    return wide


@gluon.jit
def _place(tile: gl.tensor, work: Partition, SPEC: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """A tile's row and column."""
    if SPEC.sums:
        tile_m, tile_n = gl.to_tensor(0), tile
    elif SPEC.experts:  # along the rows, as experts share no weights
        tile_m = (tile.to(gl.uint32) // (SPEC.column_tiles // SPEC.panel)).to(gl.int32)
        tile_n = tile * SPEC.panel - tile_m * SPEC.column_tiles
    else:
        tile_m, tile_n = gl.to_tensor(0), tile
        if work.row_tiles > 1:  # a division would delay the first loads of the calls that are shortest
            tile_m, tile_n = banded_tile(tile.to(gl.uint32), work.row_tiles.to(gl.uint32), SPEC.column_tiles, SPEC.band)
            tile_m, tile_n = tile_m.to(gl.int32), tile_n.to(gl.int32)
    return tile_m, tile_n


@gluon.jit
def segment(index: gl.tensor, work: Partition, operands: Operands, stack: gl.tuple, SPEC: gl.constexpr) -> Segment:
    """A run is taken from its end. So a program hands over before it waits, and only to later programs."""
    begin, end, length = _run_start(work, 0), _run_start(work, 1), _tile_steps(work, SPEC)
    whole, stream_k_tile = index < work.waves, ((end - 1) // length).to(gl.int32) - (index - work.waves)
    length = length.to(gl.int32)
    place = gl.program_id(0)
    if SPEC.lower_m:  # tiles get lower along the table, so every other wave is dealt from its end
        place = gl.where(index & 1 == 1, gl.num_programs(0) - 1 - place, place)
    tile = gl.where(whole, index * gl.num_programs(0) + place, work.waves * gl.num_programs(0) + stream_k_tile)
    first = gl.where(whole, 0, gl.maximum(begin.to(gl.int32) - stream_k_tile * length, 0))
    stop = gl.where(whole, length, gl.minimum(end.to(gl.int32) - stream_k_tile * length, length))
    if SPEC.steps == 1 and SPEC.panel == 1 and not SPEC.sums:
        # These are 0 and 1, which compiles the loop and the fixup out. Triton 3.6 crashes on the constants.
        first, stop = gl.minimum(first, 0), gl.maximum(stop, 1)
    k, steps = first * SPEC.block_k, stop - first
    later = gl.to_tensor(0)
    if SPEC.spans > 1:  # the caller has forced a split, whose accumulators stay apart. Each span has tiles of its own
        k += tile % SPEC.spans * (SPEC.steps * SPEC.block_k)
        steps = gl.minimum(steps, gl.cdiv(SPEC.k - k, SPEC.block_k))
        tile //= SPEC.spans
    tile_m, tile_n = _place(tile, work, SPEC)
    if SPEC.sums:
        tile_m, within = first // SPEC.steps, first % SPEC.steps
        k, own = within * SPEC.block_k, gl.minimum(steps, SPEC.steps - within)
        steps, later = own, steps - own
    elif SPEC.panel > 1:
        tile_n, k, later = tile_n + first, gl.to_tensor(0), (steps - 1) * SPEC.steps
        steps = gl.minimum(steps * SPEC.steps, SPEC.steps)
    if SPEC.unsorted:
        matrix, first_m = hits.expert_of(tile_m, stack).to(gl.int64), (tile_m * operands.m).to(gl.int64)
        last = first_m + operands.m
    else:  # x has few enough rows for 32 bits, if TMA copies it
        matrix, first_m, last = locate(
            tile_m if SPEC.overhang else tile_m.to(gl.int64), operands.m, stack, SPEC.block_m
        )
    skipped = gl.to_tensor(0)
    if SPEC.overhang:  # TMA is slow to fill rows with zeros, so x's last tile moves up
        skipped = gl.minimum(gl.maximum(first_m + (SPEC.block_m - SPEC.overhang) - operands.m, 0), first_m)
        first_m -= skipped
    first_n = tile_n.to(gl.uint32).to(gl.int64) * (SPEC.warpgroups * SPEC.rows)
    if SPEC.repairs:
        steps = gl.where(_has_wide_rows(operands, first_n, SPEC), steps, 0)
    return Segment(
        matrix=gl.to_tensor(matrix).to(gl.int64),
        first_m=first_m.to(gl.int64),
        height=gl.minimum(last - first_m, SPEC.block_m).to(gl.int32),
        skipped=skipped,
        first_n=first_n,
        k=k,
        steps=steps,
        later=later,
        opens=first == 0,
        closes=stop == length,
    )


@gluon.jit
def pieces(segment: Segment, SPEC: gl.constexpr) -> gl.tensor:
    return 1 + gl.cdiv(segment.later.to(gl.uint32), SPEC.steps).to(gl.int32)


@gluon.jit
def piece(segment: Segment, index: gl.tensor, matrix: gl.tensor, SPEC: gl.constexpr) -> Segment:
    """One of the pieces of a segment that has several: a tile of a panel, or in a sum the steps of one hit, `matrix`.

    It takes far fewer instructions than `segment`, which counts where K is a step or two. It does not start from the
    piece before, because Triton 3.6 drops a value that a loop carries only to be an inner loop's bound.
    """
    first_m, first_n, k, steps = segment.first_m, segment.first_n, segment.k, segment.steps
    if SPEC.sums:
        first_m += index * segment.height
        k = gl.where(index == 0, k, 0)
        steps = gl.where(index == 0, steps, gl.minimum(segment.later - (index - 1) * SPEC.steps, SPEC.steps))
    else:
        first_n += index * (SPEC.warpgroups * SPEC.rows)
    return Segment(
        matrix=matrix,
        first_m=first_m,
        height=segment.height,
        skipped=segment.skipped,
        first_n=first_n,
        k=k,
        steps=steps,
        later=0,
        opens=segment.opens,
        closes=segment.closes,
    )


@gluon.jit
def next_matrix(matrix: gl.tensor, stack: gl.tuple, SPEC: gl.constexpr) -> gl.tensor:
    """That of a segment's next piece."""
    return hits.expert_after(matrix.to(gl.int32), stack, SPEC.matrices).to(gl.int64) if SPEC.sums else matrix


@gluon.jit
def first_peer(work: Partition, SPEC: gl.constexpr) -> gl.tensor:
    """The program with the first step of the tile inside which this program's run begins.

    The compiler would leave its divisions until the fixup, where they delay the result.
    """
    program, programs = gl.program_id(0).to(gl.uint32), work.stream_k_programs.to(gl.uint32)
    # In units of 1 / programs of a step: from the end of that first step to this program's share, and a share's length.
    distance = (_run_start(work, 0) % _tile_steps(work, SPEC) - 1) * programs + program * work.longer % programs
    return opaque((program - 1 - distance // gl.maximum(work.length * programs + work.longer, 1)).to(gl.int32))
