"""The launches that a config makes on Hopper."""

from typing import NamedTuple

import torch

from ...formats.mxfp4 import UNIT_SCALE
from ...formats.prepared import SHUFFLED, TILED
from ...formats.sizes import cdiv, next_power_of_two, round_up, size_class
from ...formats.tiled import TILE_K, TILE_ROWS
from ...gemm.hopper.fp8 import E5M2_SCALE
from ...gemm.hopper.kernel import hopper_kernel
from ...gemm.hopper.layouts import shared_x
from ...spec.checks import VECTOR_BYTES
from ...spec.plan import Buffer, Launch, Plan, Pointer, Target, TensorMap, chain
from ...spec.problem import Addressing, Epilogue, Operand, Problem, dense
from .. import passes, portable
from ..constants import for_kernels
from ..schedule import schedule, sources
from ..stand_ins import as_dense
from .config import FP8_ROUTES, Config, fitted, grid_of, has_row_scales, registers, scale_read, takes_x_as_it_is
from .cublas import cublas_plan, narrow_x

_BAND_TOKENS = 1024  # rows of x that the tiles of a wave share
_FLAG_BYTES = 4 * 8  # of a warpgroup: one for each warp
_WIDE_TILE = 128  # tokens, from which a matrix instruction outlasts the decode of the next
_MOST_FLAGGED_TOKENS = 16  # above this, the packets' extra bytes cost more than their trip saves
_LONGEST_FAST_SUM = 16384  # columns, over which W4A8's error stays below that of rounding its result to bf16
_REPAIR = Config(route="fp8", block_m=128, block_k=256, groups=2, stages=4)
_FEWEST_MAPPED_TOKENS, _MOST_MAPPED_ROWS = 64, 2**30  # TMA gains nothing on lower tiles, and counts rows in 32 bits
_TOKENS_PER_OVERHANG, _CLASS_ROWS = 4, 16  # M may lie as far below its size class's end as the second
_MOST_BRIEF_K = 2048  # one FP8 warpgroup gains so little from TMA that this much doesn't repay fetching the map
_MAP_PARAMETERS = ("first_map", "second_map", "third_map")


class KernelSpec(NamedTuple):
    """What is compiled into the kernel."""

    # The operands:
    n: int
    k: int
    experts: bool
    gathers: bool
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
    rows: int  # of the weights, for each warpgroup
    warpgroups: int  # the consumers
    block_k: int
    part: int  # columns that are decoded between matrix instructions
    # The schedule:
    column_tiles: int
    band: int  # rows of tiles that are walked together
    spans: int  # of K that the caller has forced
    steps: int  # of each span
    longest_sum: int  # steps that the tensor cores add up before their accumulators are put aside
    repairs: bool  # it computes only the tiles that have a wide row, after cuBLAS
    flagged_fixup: bool  # accumulators are handed over by `flagged_fixup.py`, and not by `fixup.py`
    slot_bytes: int  # of scratch, for one warpgroup's accumulators
    shortens: bool  # a tile whose rows all lie in its first subtile skips the others. That would slow FP8
    # The pipeline:
    overhang: int  # if TMA copies x, the rows that a tile keeps past x's end when it moves up. Otherwise 0
    stages: int
    deferred_release: bool  # a stage is handed back once the next step's first matrix instruction is under way
    consumer_registers: int
    producer_registers: int
    ping_pong: bool  # see `gemm/hopper/loop.py`


_Constants = for_kernels(KernelSpec)


def _has_whole_blocks(problem: Problem) -> bool:
    """Whether each block of the weights is an aligned 16 bytes. The portable backend takes any others."""
    scales = problem.w_scales.addressing
    odd_scales = scales.layout == SHUFFLED.name and (scales.column_stride != 1 or scales.fold != 0)
    return problem.w.in_vectors and not odd_scales


def _prepare_x(problem: Problem, target: Target, config: Config, by_cublas: bool) -> tuple[Plan, Operand, int]:
    """What comes before the main launch, if anything. Then the x that the kernel copies, and its width."""
    if takes_x_as_it_is(problem):
        return Plan(), problem.x.values, problem.k
    if config.route == "fp8":
        first = (cublas_plan if by_cublas else narrow_x)(problem, target)
    elif config.route == "fp8_fast":
        first = passes.quantize_fp8(problem, target, torch.float8_e4m3fn, TILE_K, order="fp8")
    else:
        first = passes.stage(problem, target, TILE_K, None if problem.w.addressing.layout == TILED.name else "raw")
    padded_k = round_up(problem.k, TILE_K)
    return first, dense("staged", first.buffers[0].dtype, problem.m, padded_k), padded_k


def _overhang(problem: Problem, config: Config, x: Operand, columns: int) -> int:
    """See `KernelSpec`. TMA takes about four times as long over a row past x's end as over a real one."""
    # One warpgroup leaves it no time to spare.
    overhang = config.block_m // _TOKENS_PER_OVERHANG if config.groups > 1 else 1
    fills = size_class(problem.m) >= config.block_m - max(overhang - _CLASS_ROWS, 0)
    fits = passes.terms(problem) == 1 and x.addressing.row_stride >= columns and problem.m <= _MOST_MAPPED_ROWS
    brief = config.route in FP8_ROUTES and config.groups == 1 and problem.k <= _MOST_BRIEF_K
    pays = config.block_m >= _FEWEST_MAPPED_TOKENS and not brief
    return overhang if fits and fills and pays and not problem.x.gather else 0


def _tensor_maps(problem: Problem, spec: KernelSpec, x: Operand) -> dict[str, TensorMap | None]:
    """One for each subtile, where TMA copies x."""
    maps: dict[str, TensorMap | None] = dict.fromkeys(_MAP_PARAMETERS)
    if spec.overhang:
        subtiles = (1 << power for power in range(spec.block_m.bit_length(), 0, -1) if spec.block_m >> power & 1)
        for name, tokens in zip(maps, subtiles, strict=False):
            maps[name] = TensorMap(
                pointer=Pointer(x.name),
                rows=problem.rows,
                columns=spec.x_columns,
                row_stride=x.addressing.row_stride,
                box=(tokens, spec.block_k),
                layout=shared_x(8 * x.dtype.itemsize),
            )
    return maps


def _part(config: Config, terms: int) -> int:
    if config.route == "mma":
        return config.block_k // 4
    # Terms take turns with each part, so with two of them the order of the sum would follow the part's width.
    return 16 if config.route == "bf16" and (config.block_m >= _WIDE_TILE or terms > 1) else 32


def _constants(problem: Problem, config: Config, span: int, x: Operand, x_columns: int, repairs: bool) -> KernelSpec:
    fp8, terms, steps = config.route in FP8_ROUTES, passes.terms(problem), span // config.block_k
    stages = min(config.stages, 2 * steps)  # twice a tile's steps let the next tile's loads start
    experts = bool(problem.stack and problem.stack.offsets)
    flagged_fixup = config.block_m <= _MOST_FLAGGED_TOKENS
    longest_sum = min(steps, _LONGEST_FAST_SUM // config.block_k) if config.route == "fp8_fast" else steps
    _, consumer_registers, producer_registers = registers(config, problem)
    return _Constants(
        n=problem.n,
        k=problem.k,
        experts=experts,
        gathers=problem.x.gather,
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
        block_m=config.block_m,
        mma_sync=config.route == "mma",
        rows=TILE_ROWS,
        warpgroups=config.groups,
        block_k=config.block_k,
        part=_part(config, terms),
        column_tiles=cdiv(problem.n, config.groups * TILE_ROWS),
        # Experts share no weights across a band, and in one the short tiles would all fall to the same programs.
        band=1 if experts else _BAND_TOKENS // next_power_of_two(config.block_m),
        spans=cdiv(problem.k, span),
        steps=steps,
        longest_sum=longest_sum,
        overhang=_overhang(problem, config, x, x_columns),
        stages=stages,
        deferred_release=stages > 3,
        consumer_registers=consumer_registers,
        producer_registers=producer_registers,
        ping_pong=config.route != "fp8" and config.groups > 1 and config.block_m >= _WIDE_TILE,
        repairs=repairs,
        shortens=experts and not fp8 and config.block_m.bit_count() > 1,
        flagged_fixup=flagged_fixup,
        slot_bytes=TILE_ROWS * config.block_m * torch.float32.itemsize * (1 + flagged_fixup + (longest_sum < steps)),
    )


def plan(problem: Problem, target: Target, config: Config) -> Plan:
    """The main kernel masks its rows, so the partition for the largest M of the size class serves every other."""
    if not _has_whole_blocks(problem):
        return portable.plan(problem, target, portable.default_config(as_dense(problem), target))
    repairs = config.route == "library"
    config = fitted(_REPAIR if repairs else config, problem)
    span = passes.span_of(problem, 1, config.block_k)
    first, x, x_columns = _prepare_x(problem.ungathered, target, config, repairs)
    listing, row_tiles, stack = schedule(problem, target, config.block_m)
    spec = _constants(problem, config, span, x, x_columns, repairs)
    plain = KernelSpec(*spec)
    programs, _, splits, held_waves, work = grid_of(config, problem, target, row_tiles.most)
    slot_bytes, has_slots = plain.slot_bytes + _FLAG_BYTES, splits > 1 or plain.longest_sum < plain.steps
    fixup = Buffer(name="fixup", shape=(programs * config.groups, slot_bytes), dtype=torch.uint8)

    def main(spans: int, epilogue: Epilogue) -> Launch:
        arguments = dict(
            x=Pointer(x.name),
            **_tensor_maps(problem, plain, x),
            x_stride=x.addressing.row_stride * x.dtype.itemsize // VECTOR_BYTES,
            # Any bytes stand in for what the kernel will not touch: a call without them compiles nothing new.
            x_row_scales=Pointer("x_row_scales" if plain.x_unit else "w"),
            scratch=Pointer(fixup.name if has_slots else "w"),
            w=Pointer("w"),
            w_scales=Pointer("w_scales"),
            m=problem.rows,
            stack=stack,
            sources=sources(problem),
            term_rows=problem.ungathered.m,
            splits=splits,
            held_waves=held_waves,
            **work._asdict(),
            SPEC=spec,
            **passes.epilogue_arguments(epilogue, problem.n),
        )
        options = {
            "num_warps": 4,
            "maxnreg": registers(config, problem)[0],
            "launch_pdl": True,
            "enable_fp_fusion": False,
        }
        return Launch(kernel=hopper_kernel, grid=(programs, 1, 1), arguments=arguments, options=options)

    scratch = Plan(buffers=(fixup,) if has_slots else ())
    return chain(first, listing, scratch, passes.split_k(problem, target, span, main))
