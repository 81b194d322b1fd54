"""Sorts the router's picks by expert, and by their own order within one. A pick is one of a token's `top_k` choices.

`route_kernel` does it by counting, so every run gives the same order. Its first two programs write `live`, the count of
sorted rows, and a table of tiles for each of the layer's products, as `schedule.py` reads them. Each of the others
writes its picks' share of:

- `sources`: for each sorted row, its token;
- `places`: for each pick, its sorted row, or -1 if its id is no expert's.

A program compares its picks with all those of their chunk. Where there are several chunks, two launches before it fill
`counts[c, e]`: the picks in the chunks before c that are of the experts up to e. Its last row covers every chunk.
"""

import triton
import triton.language as tl

from .dependent_launch import begin_pass
from .schedule import write_entries

TABLES = tl.constexpr(2)
OWN_PICKS = tl.constexpr(32)  # of a program that places them
SCANNED_EXPERTS, _SCANNED_CHUNKS = tl.constexpr(16), tl.constexpr(128)  # by one program, and at a time


@triton.jit
def experts_at(
    pointers: tl.tensor, present: tl.tensor, expert_map: tl.tuple, EXPERTS: tl.constexpr, MAPPED: tl.constexpr
) -> tl.tensor:
    """The experts of these ids, or EXPERTS for one that has none here. MAPPED counts the entries of `expert_map`."""
    chosen = tl.load(pointers, mask=present, other=-1)
    if expert_map is not None:
        known = (chosen >= 0) & (chosen < MAPPED)
        mapped = tl.load(expert_map.pointer + chosen.to(tl.int64) * expert_map.column_stride, mask=known, other=0)
        chosen = tl.where(known, mapped.to(tl.int64), -1)
    return tl.where((chosen >= 0) & (chosen < EXPERTS), chosen, EXPERTS).to(tl.int32)


@triton.jit
def _experts_of(
    picks: tl.tensor, source: tl.tuple, expert_map: tl.tuple, EXPERTS: tl.constexpr, MAPPED: tl.constexpr
) -> tl.tensor:
    pointer, row_stride, column_stride, m, top_k = source
    tokens = (picks.to(tl.uint32) // top_k.to(tl.uint32)).to(tl.int32)
    offsets = tokens.to(tl.int64) * row_stride + (picks - tokens * top_k).to(tl.int64) * column_stride
    return experts_at(pointer + offsets, picks < m, expert_map, EXPERTS, MAPPED)


@triton.jit(do_not_specialize=["row_stride", "column_stride", "m", "top_k"])
def count_kernel(
    ids: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    expert_map: tl.tuple,
    counts: tl.tensor,
    m: tl.tensor,
    top_k: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    MAPPED: tl.constexpr,
    CHUNK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One program counts each expert's picks in one chunk. `m` counts all the picks."""
    chunk, source = tl.program_id(0), (ids, row_stride, column_stride, m, top_k)
    begin_pass(DEPENDENT)
    chosen = _experts_of(chunk * CHUNK + tl.arange(0, CHUNK), source, expert_map, EXPERTS, MAPPED)
    row = counts + chunk.to(tl.int64) * PADDED_EXPERTS
    own = tl.histogram(chosen, PADDED_EXPERTS, mask=chosen < EXPERTS)
    tl.store(row + tl.arange(0, PADDED_EXPERTS), tl.cumsum(own, 0))


@triton.jit(do_not_specialize=["chunks"])
def scan_kernel(counts: tl.tensor, chunks: tl.tensor, PADDED_EXPERTS: tl.constexpr, DEPENDENT: tl.constexpr) -> None:
    columns = counts + tl.program_id(0) * SCANNED_EXPERTS + tl.arange(0, SCANNED_EXPERTS)[None, :]
    earlier = tl.zeros((1, SCANNED_EXPERTS), tl.int32)
    begin_pass(DEPENDENT)
    for first in range(0, chunks + 1, _SCANNED_CHUNKS):
        rows = (first + tl.arange(0, _SCANNED_CHUNKS)[:, None]).to(tl.int64)
        own = tl.load(columns + rows * PADDED_EXPERTS, mask=rows < chunks, other=0)
        tl.store(columns + rows * PADDED_EXPERTS, earlier + tl.cumsum(own, 0) - own, mask=rows <= chunks)
        earlier += tl.sum(own, 0, keep_dims=True)


@triton.jit
def _list_tiles(
    table: tl.tensor, size: tl.tensor, counts: tl.tensor, ends: tl.tensor, height: tl.tensor, step: tl.tensor
) -> None:
    """An expert's last tile may run at a lower height, in units of `step`.

    Those come last, the tallest first, so that tiles that run together take about as long as each other.
    """
    experts = tl.arange(0, counts.numel)
    tall = (counts + (step - 1)) // height
    rest, first, listed = counts - tall * height, tl.cumsum(tall, 0) - tall, tl.sum(tall)
    total, last = listed + tl.sum((rest > 0).to(tl.int32)), tl.zeros_like(counts)
    for saved in range(step, height, step):
        fits = ((rest <= height - saved) & (rest > height - saved - step)).to(tl.int32)
        last += fits * (listed + tl.cumsum(fits, 0) - 1)
        listed += tl.sum(fits)
    write_entries(table, last, experts, ends - rest, ends, total, rest > 0)
    for tile in range(tl.max(tall)):
        write_entries(table, first + tile, experts, ends - counts + tile * height, ends, total, tile < tall)
    for spare in range(total, size, counts.numel):
        write_entries(table, spare + experts, 0, 0, 0, total, spare + experts < size)


@triton.jit(
    do_not_specialize=[
        *("row_stride", "column_stride", "m", "top_k"),
        *(f"{table}_{field}" for table in ("first", "second") for field in ("size", "height", "step")),
    ]
)
def route_kernel(
    ids: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    expert_map: tl.tuple,
    counts: tl.tensor | None,
    sources: tl.tensor,
    places: tl.tensor,
    live: tl.tensor,
    first_table: tl.tensor,
    second_table: tl.tensor,
    m: tl.tensor,
    top_k: tl.tensor,
    first_size: tl.tensor,
    first_height: tl.tensor,
    first_step: tl.tensor,
    second_size: tl.tensor,
    second_height: tl.tensor,
    second_step: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    MAPPED: tl.constexpr,
    CHUNK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    source, first = (ids, row_stride, column_stride, m, top_k), (tl.program_id(0) - TABLES) * OWN_PICKS
    if counts is not None:
        last_row = counts + tl.cdiv(m, CHUNK).to(tl.int64) * PADDED_EXPERTS
    begin_pass(DEPENDENT)
    if first < 0:
        if counts is None:
            chosen = _experts_of(tl.arange(0, CHUNK), source, expert_map, EXPERTS, MAPPED)
            totals = tl.histogram(chosen, PADDED_EXPERTS, mask=chosen < EXPERTS)
            ends = tl.cumsum(totals, 0)
        else:
            experts = tl.arange(0, PADDED_EXPERTS)
            ends = tl.load(last_row + experts)
            totals = ends - tl.load(last_row + experts - 1, mask=experts > 0, other=0)
        if tl.program_id(0) == 0:
            tl.store(live, tl.max(ends))
            _list_tiles(first_table, first_size, totals, ends, first_height, first_step)
        else:
            _list_tiles(second_table, second_size, totals, ends, second_height, second_step)
    else:
        picks, chunk = first + tl.arange(0, OWN_PICKS), first // CHUNK
        own = _experts_of(picks, source, expert_map, EXPERTS, MAPPED)
        others = _experts_of(chunk * CHUNK + tl.arange(0, CHUNK), source, expert_map, EXPERTS, MAPPED)
        rows, placed = tl.zeros_like(own), own < EXPERTS
        if counts is not None:  # of the earlier chunks, this expert's picks come first too
            row, below = counts + chunk.to(tl.int64) * PADDED_EXPERTS, placed & (own > 0)
            rows += tl.load(row + own, mask=placed, other=0) + tl.load(last_row + own - 1, mask=below, other=0)
            rows -= tl.load(row + PADDED_EXPERTS + own - 1, mask=below, other=0)
        keys, own_keys = others * CHUNK + tl.arange(0, CHUNK), own * CHUNK + picks % CHUNK
        rows += tl.sum((keys[:, None] < own_keys[None, :]).to(tl.int32), 0)
        tl.store(sources + rows, picks // top_k, mask=placed)
        tl.store(places + picks, tl.where(placed, rows, -1), mask=picks < m)
