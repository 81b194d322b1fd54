"""What is compiled into the Hopper kernels, for a problem and a config."""

from typing import Any, NamedTuple

import torch

from ...formats.mxfp4 import UNIT_SCALE
from ...formats.sizes import cdiv, next_power_of_two, size_class
from ...formats.tiled import TILE_ROWS
from ...gemm.hopper.fp8 import E5M2_SCALE
from ...gemm.hopper.ring import LINE_BYTES
from ...spec.problem import Addressing, Operand, Problem
from .. import passes
from ..constants import for_kernels
from .config import (
    FP8_ROUTES,
    MOST_MMA_TOKENS,
    Config,
    has_experts,
    has_row_scales,
    height_step,
    in_quarters,
    panel_of,
    registers,
    room,
    run_tokens,
    scale_read,
)

_TYPES = {
    torch.bfloat16: "k16.f32.bf16.bf16",
    torch.float16: "k16.f32.f16.f16",
    torch.float8_e4m3fn: "k32.f32.e5m2.e4m3",
    torch.float8_e5m2: "k32.f32.e5m2.e5m2",
}
_BAND_TOKENS = 1024  # rows of x that the tiles of a wave share
_PART = 32  # columns, as a rule
_LOW_TILE = 64  # tokens, up to which the decode takes longer than the matrix instructions, so that each wait counts
_WIDE_TILE = 128  # and from which a matrix instruction outlasts the decode of the next
_MOST_FLAGGED_TOKENS = 16  # above this, the packets' extra bytes cost more than their trip saves
_LONGEST_FAST_SUM = 16384  # columns, over which W4A8's error stays below that of rounding its result to bf16
_FEWEST_MAPPED_TOKENS, _MOST_MAPPED_ROWS = 64, 2**30  # TMA gains nothing on lower tiles, and counts rows in 32 bits
_TOKENS_PER_OVERHANG, _CLASS_ROWS = 4, 16  # M may lie as far below its size class's end as the second
_MOST_BRIEF_K = 2048  # one FP8 warpgroup gains so little from TMA that this much doesn't repay fetching the map
_PREFETCH_K = 512  # more would delay the first step's own bytes
_LAYER_PREFETCH_K = 1024  # over a program's warpgroups, in a layer of experts: what arrives between two launches


class KernelSpec(NamedTuple):
    """What is compiled into the kernel."""

    # The operands:
    n: int
    k: int
    transposed: bool
    experts: bool
    matrices: int  # of a layer of experts
    gathers: bool
    stores_hidden: bool  # it is a layer's first product
    routed_early: bool  # the routing was complete before this launch could start, so it is read before the wait
    terms: int
    x_columns: int
    x_unit: int  # the row scale of x that stands for a factor of one, or 0 where x has no row scales
    w: Addressing
    w_scales: Addressing
    scale_read: str
    # The decode, which is to bf16 by two multiplications unless one of these holds:
    fp8: bool
    fp16: bool
    moderate_scales: bool
    promotes: bool  # FP8's accumulators move to fp32 after each run
    tame_rows: bool  # a row scale's factor can't take FP8's accumulators out of fp32's range
    # The tile:
    block_m: int
    mma_sync: bool  # it multiplies by `mma_sync.py`, and not by `wgmma`
    quarters: bool  # whose warps then divide a step's columns, and not its rows
    rows: int  # of the weights, for each warpgroup
    warpgroups: int  # the consumers
    block_k: int
    part: int  # columns that are decoded between matrix instructions
    parts_in_flight: int  # waiting for the earlier ones frees their registers
    run_m: int  # the most tokens that one run takes
    types: str  # as `wgmma` spells its K and its operands
    # The schedule:
    column_tiles: int
    band: int  # rows of tiles that are walked together
    spans: int  # of K that the caller has forced
    steps: int  # of each span
    longest_sum: int  # steps that the tensor cores add up before their accumulators are put aside
    repairs: bool  # it computes only the tiles that have a wide row, after cuBLAS
    flagged_fixup: bool  # accumulators are handed over by `flagged_fixup.py`, and not by `fixup.py`
    slot_bytes: int  # of scratch, for one warpgroup's accumulators
    panel: int  # tiles: see `gemm/hopper/segments.py`
    # The pipeline:
    overhang: int  # if TMA copies x, the rows that a tile keeps past x's end when it moves up. Otherwise 0
    ring_m: int  # the tokens that a stage has room for
    lines: int  # of 128 bytes, that a token has in a step
    room: int  # bytes for x and the barriers
    copy_m: int  # rows of x that the producer copies at a time
    keeps_x: bool  # a panel's tiles find their x in the same stages
    prefetch_k: int  # columns of the weights that L2 is asked for before the wait
    stages: int
    deferred_release: bool  # a stage is handed back once the next step's first matrix instruction is under way
    consumer_registers: int
    producer_registers: int
    ping_pong: bool  # see `gemm/hopper/loop.py`
    # Where an expert's last tile may run at a lower height: the spec for the next, and its `block_m`.
    lower: Any = 0
    lower_m: int = 0
    # For `gemm/hopper/few_tokens.py`:
    unsorted: bool = False
    most_top_k: int = 0
    shares_x: bool = False  # every expert takes the same rows of x
    sums: bool = False  # their results are weighted and added up


_Constants = for_kernels(KernelSpec)


def _overhang(problem: Problem, config: Config, x: Operand, columns: int) -> int:
    """See `KernelSpec`. TMA takes about four times as long over a row past x's end as over a real one."""
    # One warpgroup leaves it no time to spare.
    overhang = config.block_m // _TOKENS_PER_OVERHANG if config.groups > 1 else 1
    fills = size_class(problem.m) >= config.block_m - max(overhang - _CLASS_ROWS, 0)
    fits = passes.terms(problem) == 1 and x.addressing.row_stride >= columns and problem.m <= _MOST_MAPPED_ROWS
    brief = config.route in FP8_ROUTES and config.groups == 1 and problem.k <= _MOST_BRIEF_K
    pays = config.block_m >= _FEWEST_MAPPED_TOKENS and not brief
    return overhang if fits and fills and pays and not has_experts(problem) else 0


def _part(config: Config, terms: int) -> int:
    if config.route == "mma":
        return config.block_k // 4 if in_quarters(config) else config.block_k
    if config.route in FP8_ROUTES:
        return _PART
    # Terms take turns with each part, so with two of them the order of the sum would follow the part's width.
    return _PART // 2 if config.block_m >= _WIDE_TILE or terms > 1 else _PART * (1 + (config.block_m <= _LOW_TILE))


def _height(config: Config, terms: int) -> dict[str, Any]:
    """The fields that follow the height at which a tile runs."""
    part = _part(config, terms)
    return dict(
        block_m=config.block_m,
        mma_sync=config.route == "mma",
        part=part,
        parts_in_flight=1 if part > _PART else 2,
        ping_pong=config.route != "fp8" and config.groups > 1 and config.block_m > _LOW_TILE,
    )


def _lower_heights(problem: Problem, config: Config) -> list[Config]:
    """For an expert's last tile. `mma.sync` takes the lowest, unless it wants the weights in other threads."""
    step = height_step(config)
    configs = [config._replace(block_m=tokens) for tokens in range(config.block_m - step, 0, -step)]
    by_mma = config._replace(route="mma", block_m=MOST_MMA_TOKENS)
    allowed = not (config.route in FP8_ROUTES or problem.batch_invariant or in_quarters(by_mma))
    if allowed and step == MOST_MMA_TOKENS:
        configs[-1:] = [by_mma] * (config.block_m > step) + [by_mma._replace(block_m=step // 2)]
    return configs


def kernel_spec(
    problem: Problem, config: Config, x: Operand, x_columns: int, *, repairs: bool = False, unsorted: bool = False
) -> KernelSpec:
    span = passes.span_of(problem, 1, config.block_k)
    fp8, terms, steps = config.route in FP8_ROUTES, passes.terms(problem), span // config.block_k
    # Twice a tile's steps let the next tile's loads start. Unsorted, a program runs on through several experts.
    stages = config.stages if unsorted else min(config.stages, 2 * steps)
    experts, panel = has_experts(problem), 1 if unsorted else panel_of(config, problem)
    if keeps_x := panel > 1 and steps <= config.stages:
        stages = config.stages - config.stages % steps
    in_layer = bool(problem.stack and problem.stack.routed_among)
    flagged_fixup = config.block_m <= _MOST_FLAGGED_TOKENS
    longest_sum = min(steps, _LONGEST_FAST_SUM // config.block_k) if config.route == "fp8_fast" else steps
    _, consumer_registers, producer_registers = registers(config, problem)
    spec = _Constants(
        n=problem.n,
        k=problem.k,
        transposed=problem.transposed,
        experts=experts,
        matrices=problem.stack.matrices if problem.stack and in_layer else 0,
        gathers=problem.x.gather,
        stores_hidden=problem.epilogue.gate is not None,
        routed_early=in_layer and not problem.epilogue.gate,
        terms=terms,
        x_columns=x_columns,
        x_unit=(E5M2_SCALE.value if config.route == "fp8" else UNIT_SCALE) * has_row_scales(config, problem),
        w=problem.w.addressing,
        w_scales=problem.w_scales.addressing,
        scale_read=scale_read(problem),
        fp8=fp8,
        fp16=passes.staged_dtype(problem) == torch.float16,
        moderate_scales=bool(problem.weight_kind.moderate_scales),
        promotes=config.route == "fp8",
        tame_rows=fp8 and bool(problem.weight_kind.fits_cublas),
        **_height(config, terms),
        run_m=run_tokens(config),
        types=_TYPES[x.dtype],
        quarters=in_quarters(config),
        rows=TILE_ROWS,
        warpgroups=config.groups,
        block_k=config.block_k,
        column_tiles=cdiv(problem.n, config.groups * TILE_ROWS),
        band=_BAND_TOKENS // next_power_of_two(config.block_m),
        spans=cdiv(problem.k, span),
        steps=steps,
        longest_sum=longest_sum,
        overhang=_overhang(problem, config, x, x_columns),
        ring_m=config.block_m,
        lines=config.block_k * x.dtype.itemsize // LINE_BYTES.value,
        room=room(config._replace(stages=stages), problem),
        copy_m=height_step(config) if experts else config.block_m & -config.block_m,
        keeps_x=keeps_x,
        prefetch_k=_LAYER_PREFETCH_K // config.groups if in_layer else _PREFETCH_K,
        stages=stages,
        deferred_release=stages > 3,
        consumer_registers=consumer_registers,
        producer_registers=producer_registers,
        repairs=repairs,
        panel=panel,
        unsorted=unsorted,
        flagged_fixup=flagged_fixup,
        slot_bytes=TILE_ROWS * config.block_m * torch.float32.itemsize * (1 + flagged_fixup + (longest_sum < steps)),
    )
    lower: dict[str, Any] = {}
    for each in reversed(_lower_heights(problem, config) if experts else []):
        lower = {"lower": spec._replace(**_height(each, terms), **lower), "lower_m": each.block_m}
    return spec._replace(**lower)
