"""Sorts the router's picks by expert. A pick is one of a token's `top_k` choices.

Every program reads all the ids. So they need nothing of each other, and one launch gives the same order on every run.
The first writes a table of tiles for each of the layer's two products, as `schedule.py` reads them. One more for each
expert writes its share of:

- `sources`: for each sorted row, its token;
- `places`: for each pick, its sorted row, or -1 if its id is no expert's.
"""

import triton
import triton.language as tl

from .dependent_launch import begin_pass
from .schedule import write_entries


@triton.jit
def _experts_of(
    picks: tl.tensor,
    source: tl.tuple,
    expert_map: tl.tuple,
    EXPERTS: tl.constexpr,
    MAPPED: tl.constexpr,
) -> tl.tensor:
    """EXPERTS for a pick that has none here."""
    pointer, row_stride, column_stride, m, top_k = source
    tokens = picks // top_k
    offsets = tokens.to(tl.int64) * row_stride + (picks - tokens * top_k).to(tl.int64) * column_stride
    chosen = tl.load(pointer + offsets, mask=picks < m, other=-1)
    if expert_map is not None:
        known = (chosen >= 0) & (chosen < MAPPED)
        mapped = tl.load(expert_map.pointer + chosen.to(tl.int64) * expert_map.column_stride, mask=known, other=0)
        chosen = tl.where(known, mapped.to(tl.int64), -1)
    return tl.where((chosen >= 0) & (chosen < EXPERTS), chosen, EXPERTS).to(tl.int32)


@triton.jit
def _list_tiles(table: tl.tensor, size: tl.tensor, counts: tl.tensor, HEIGHT: tl.constexpr) -> None:
    experts, tiles = tl.arange(0, counts.numel), (counts + (HEIGHT - 1)) // HEIGHT
    ends, first, total = tl.cumsum(counts, 0), tl.cumsum(tiles, 0) - tiles, tl.sum(tiles)
    for tile in range(tl.max(tiles)):
        write_entries(table, first + tile, experts, ends - counts + tile * HEIGHT, ends, total, tile < tiles)
    for spare in range(total, size, counts.numel):
        write_entries(table, spare + experts, 0, 0, 0, total, spare + experts < size)


@triton.jit
def _place_rows(
    source: tl.tuple,
    expert_map: tl.tuple,
    sources: tl.tensor,
    places: tl.tensor,
    EXPERTS: tl.constexpr,
    MAPPED: tl.constexpr,
    LANES: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Each lane counts the expert's picks among its own, and then numbers them. So neither loop has a barrier."""
    expert, lanes, m, top_k = tl.program_id(0) - 1, tl.arange(0, LANES), source[3], source[4]
    earlier, own = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.int32)
    for first in range(0, m, AT_ONCE * LANES):
        for ahead in tl.static_range(AT_ONCE):
            chosen = _experts_of(first + ahead * LANES + lanes, source, expert_map, EXPERTS, MAPPED)
            earlier, own = earlier + (chosen < expert), own + (chosen == expert)
    rows = tl.sum(earlier) + tl.cumsum(own, 0) - own
    for first in range(0, m, AT_ONCE * LANES):
        loaded = ()  # all are asked for before anything is stored
        for ahead in tl.static_range(AT_ONCE):
            loaded += (_experts_of(first + ahead * LANES + lanes, source, expert_map, EXPERTS, MAPPED),)  # type: ignore[assignment]
        for ahead in tl.static_range(AT_ONCE):
            picks, found = first + ahead * LANES + lanes, loaded[ahead] == expert
            lost = (loaded[ahead] == EXPERTS) & (expert == 0) & (picks < m)
            tl.store(sources + rows, picks // top_k, mask=found)
            tl.store(places + picks, tl.where(found, rows, -1), mask=found | lost)
            rows += found


@triton.jit(do_not_specialize=["row_stride", "column_stride", "m", "top_k", "first_size", "second_size"])
def route_kernel(
    ids: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    expert_map: tl.tuple,
    sources: tl.tensor,
    places: tl.tensor,
    first_table: tl.tensor,
    second_table: tl.tensor,
    m: tl.tensor,
    top_k: tl.tensor,
    first_size: tl.tensor,
    second_size: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    MAPPED: tl.constexpr,
    FIRST_HEIGHT: tl.constexpr,
    SECOND_HEIGHT: tl.constexpr,
    LANES: tl.constexpr,
    AT_ONCE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`m` counts the picks, and MAPPED the entries of `expert_map`."""
    source = ids, row_stride, column_stride, m, top_k
    begin_pass(DEPENDENT)
    if tl.program_id(0) > 0:
        _place_rows(source, expert_map, sources, places, EXPERTS, MAPPED, LANES, AT_ONCE)
    else:
        counts = tl.zeros((PADDED_EXPERTS,), tl.int32)
        for first in range(0, m, AT_ONCE * LANES):
            chosen = _experts_of(first + tl.arange(0, AT_ONCE * LANES), source, expert_map, EXPERTS, MAPPED)
            counts += tl.histogram(chosen, PADDED_EXPERTS, mask=chosen < EXPERTS)
        _list_tiles(first_table, first_size, counts, FIRST_HEIGHT)
        _list_tiles(second_table, second_size, counts, SECOND_HEIGHT)
