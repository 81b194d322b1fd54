"""The steps that an engine puts around a peer's products: sorting the picks by expert, and the weighted sum.

They stand in for vLLM's, which need its compiled extension, and take no more launches than those.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from expert_workload import Routing

_PICKS_OF_ONE_PROGRAM, _PICKS_OF_EACH = 1024, 256
_SUMMED_COLUMNS = 1024
_PACKED_TOKENS = 8
_WORD = tl.constexpr(32)
_LINE = tl.constexpr(32)  # each count has a cache line to itself, so that atomics on different ones don't queue
_FILLED = tl.constexpr(2048)


class Tiles(NamedTuple):
    """The picks by expert, each expert's padded to whole tiles with the number of picks. The names are Humming's."""

    sorted_ids: torch.Tensor
    expert_ids: torch.Tensor
    num_tokens_padded: torch.Tensor


@triton.jit
def _local_ids(ids: tl.tensor, expert_map: tl.tensor, mask: tl.tensor) -> tl.tensor:
    chosen = tl.load(ids, mask=mask, other=-1)
    if expert_map is not None:
        chosen = tl.load(expert_map + chosen, mask=mask, other=-1)
    return chosen


@triton.jit
def _sort_kernel(
    ids: tl.tensor,
    expert_map: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    tiles: tl.tuple,
    count: tl.tensor,
    capacity: tl.tensor,
    HEIGHTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNTS: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    picks = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    experts = _local_ids(ids + picks, expert_map, picks < count)
    local = experts >= 0
    if COUNTS:
        ranks = tl.atomic_add(counts + experts * _LINE, 1, mask=local, sem="relaxed")
        for index in tl.static_range(len(tiles)):
            for start in range(tl.program_id(0) * _FILLED, capacity, tl.num_programs(0) * _FILLED):
                tl.store(tiles[index][0] + start + tl.arange(0, _FILLED), count)
    else:
        ranks = tl.load(rows + picks, mask=local, other=0)
    if PLACES:
        tl.debug_barrier()
        every = tl.arange(0, EXPERTS)
        sizes = tl.load(counts + every * _LINE, volatile=True)
        for index in tl.static_range(len(tiles)):
            padded = tl.cdiv(sizes, HEIGHTS[index]) * HEIGHTS[index]
            places = tl.gather(tl.cumsum(padded, 0) - padded, tl.maximum(experts, 0), 0) + ranks
            tl.store(tiles[index][0] + places, picks, mask=local)
            tl.store(tiles[index][1] + places // HEIGHTS[index], experts, mask=local & (ranks % HEIGHTS[index] == 0))
            tl.store(tiles[index][2], tl.sum(padded), mask=tl.program_id(0) == 0)
        if offsets is None:
            ranks = picks
        else:
            ends = tl.cumsum(sizes, 0)
            if tl.program_id(0) == 0:
                tl.store(offsets + 1 + every, ends)
            ranks += tl.gather(ends - sizes, tl.maximum(experts, 0), 0)
    tl.store(rows + picks, tl.where(local, ranks, -1), mask=picks < count)


@triton.jit
def _sum_kernel(
    products: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    counts: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = (tl.program_id(0) // tl.cdiv(WIDTH, BLOCK)).to(tl.int64)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for pick in tl.static_range(TOP_K):
        row = tl.load(rows + token * TOP_K + pick).to(tl.int64)
        values = tl.load(products + row * WIDTH + columns, mask=columns < tl.where(row >= 0, WIDTH, 0), other=0)
        total += values * tl.load(weights + token * TOP_K + pick)
    tl.store(y + token * WIDTH + columns, total, mask=columns < WIDTH)
    if tl.program_id(0) == 0:
        tl.store(counts + tl.arange(0, EXPERTS) * _LINE, 0)


class Sorter:
    """`sort` and `weighted_sum` must alternate: the second clears the counts of the first, which saves a launch."""

    def __init__(self, experts: int, expert_map: torch.Tensor | None, device: torch.device) -> None:
        self._experts, self._span, self._expert_map = experts, triton.next_power_of_2(experts), expert_map
        self._counts = torch.zeros(self._span * _LINE.value, dtype=torch.int32, device=device)
        self._offsets = self._counts.new_zeros(self._span + 1)
        self.offsets = self._offsets[: experts + 1]  # of each expert's rows, after a sort without heights

    def sort(self, ids: torch.Tensor, heights: set[int]) -> tuple[torch.Tensor, dict[int, Tiles]]:
        """Each pick's row of the products, or -1 if it is another rank's, and tiles of each height.

        With tiles, a pick's row is its own number. Without, the rows are sorted by expert.
        """
        count, rows, new = ids.numel(), torch.empty_like(ids), self._counts.new_empty
        capacity = count + min(count, self._experts) * max(heights, default=0)
        filled = triton.cdiv(capacity, _FILLED.value) * _FILLED.value
        tiles = {height: Tiles(new(filled), new(triton.cdiv(capacity, height)), new(1)) for height in sorted(heights)}
        alone = count <= _PICKS_OF_ONE_PROGRAM
        block = max(triton.next_power_of_2(count), _PICKS_OF_EACH) if alone else _PICKS_OF_EACH
        for counts, places in [(True, True)] if alone else [(True, False), (False, True)]:
            _sort_kernel[(triton.cdiv(count, block),)](
                ids,
                self._expert_map,
                self._counts,
                rows,
                None if heights else self._offsets,
                tuple(map(tuple, tiles.values())),
                count,
                capacity,
                HEIGHTS=tuple(tiles),
                EXPERTS=self._span,
                BLOCK=block,
                COUNTS=counts,
                PLACES=places,
                num_warps=8,
            )
        return rows, tiles

    def weighted_sum(self, products: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        (tokens, top_k), width = rows.shape, products.shape[1]
        y, grid = products.new_empty(tokens, width), (tokens * triton.cdiv(width, _SUMMED_COLUMNS),)
        _sum_kernel[grid](products, rows, weights, y, self._counts, top_k, width, self._span, _SUMMED_COLUMNS)
        return y


@triton.jit
def _pack_kernel(
    ids: tl.tensor,
    weights: tl.tensor,
    expert_map: tl.tensor,
    padded_ids: tl.tensor,
    padded_weights: tl.tensor,
    bits: tl.tensor,
    zeros: tl.tensor,
    count: tl.tensor,
    TOP_K: tl.constexpr,
    PICKS: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tokens, picks = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, PICKS)[None, :]
    given, words = (tokens < count) & (picks < TOP_K), tl.arange(0, WORDS)[None, :]
    experts = _local_ids(ids + tokens * TOP_K + picks, expert_map, given)
    shares = tl.load(weights + tokens * TOP_K + picks, mask=given, other=0)
    tl.store(padded_ids + tokens * PICKS + picks, experts, mask=tokens < count)
    tl.store(padded_weights + tokens * PICKS + picks, shares, mask=tokens < count)
    chosen = experts[:, :, None]
    ones = tl.where((chosen >= 0) & (chosen // _WORD == words[:, None, :]), 1 << (chosen & (_WORD - 1)), 0)
    tl.store(bits + words * count + tokens, tl.sum(ones, 1), mask=tokens < count)
    if tl.program_id(0) == 0:
        tl.store(zeros + tl.arange(0, WORDS * _WORD), 0)


def bitmatrix(
    routing: Routing, experts: int, expert_map: torch.Tensor | None
) -> tuple[Routing, torch.Tensor, torch.Tensor]:
    """What triton_kernels' top-k leaves for its sort: the picks, a bit for each token and expert, and zeroed counts.

    That sort takes only a power of two of picks, so they are padded with -1, which also marks another rank's.
    """
    (tokens, top_k), used = routing.ids.shape, triton.cdiv(experts, _WORD.value)
    picks, words = triton.next_power_of_2(top_k), triton.next_power_of_2(used)
    padded = Routing(*(each.new_empty(tokens, picks) for each in routing))
    bits, zeros = routing.ids.new_empty(words, tokens), routing.ids.new_empty(words * _WORD.value)
    grid = (triton.cdiv(tokens, _PACKED_TOKENS),)
    _pack_kernel[grid](*routing, expert_map, *padded, bits, zeros, tokens, top_k, picks, words, _PACKED_TOKENS)
    return padded, bits.view(torch.uint32)[:used].T, zeros
