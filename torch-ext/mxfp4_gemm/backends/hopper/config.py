"""The ways to run a GEMM on Hopper, and which of them fit the chip."""

import math
from typing import NamedTuple

from ...formats.mxfp4 import BLOCK, BLOCK_BYTES
from ...formats.prepared import PLAIN, SHUFFLED, TILED
from ...formats.sizes import cdiv, next_power_of_two
from ...formats.tiled import TILE_K, TILE_ROWS
from ...gemm.hopper.records import Partition
from ...gemm.hopper.segments import partition
from ...spec.checks import VECTOR_BYTES
from ...spec.plan import Target
from ...spec.problem import Format, Problem
from .. import passes, why_unlisted
from .cublas import why_not_cublas

_SHARED_BYTES = 228 * 1024  # of one SM
_RESERVED_BYTES = 1536  # of those for each program: the driver's, and the barriers
_BARRIERS_BYTES = 256
# And for each warpgroup, whose warps pass each other mma's accumulators, x's row scales or results there.
_MMA_SUM_BYTES, _ROW_SCALE_BYTES, _STAGED_BYTES = 8192, 1024, 4096
_LANE_REGISTERS = 512  # of one SM, for each of a warpgroup's 128 lanes
_MOST_LAUNCH_REGISTERS = 168
_PRODUCER_REGISTERS, _MORE_PRODUCER_REGISTERS = 40, 56
_GATHERING_REGISTERS, _TALL_TILE = 72, 160  # of a producer that holds the addresses of at least so many rows
_SPARE_REGISTERS = 36  # that a multiplying lane needs beside its accumulators and its packed weights
_RUN_REGISTERS = 56  # the same, with which W4A4's tile is one run
_AMPLE_REGISTERS = 72  # beside its accumulators, with which it can leave the producer more
_WGMMA_REGISTERS = 30  # beside one instruction's accumulators. ptxas wants them all within the count at launch
_FEWEST_STAGES = 2  # the loop takes the next step's weights before it hands a stage back
MOST_SPLITS = 16  # runs differ by a step, so a tile then has at most the 32 programs that `fixup.py` takes
MOST_MMA_TOKENS, _QUARTERED_STEP = 16, (4 * TILE_K, 1)
LONGEST_PANEL_K, _WIDEST_PANEL = 1024, 8
_WORD_BYTES = 4
_MOST_X_STRIDE = 2**31  # in vectors


class Config(NamedTuple):
    # "bf16", which is fp16 for fp16 x; "mma", the same by `mma.sync`; "fp8" for W4A4 and "fp8_fast" for W4A8, on FP8
    # tensor cores; or "library" for W4A4 through cuBLAS, which ignores the rest.
    route: str
    block_m: int = 8
    block_k: int = 128
    groups: int = 1  # of four multiplying warps, each with 64 rows of the weights
    splits: int = 1  # the most programs for each tile that is left after the whole waves
    stages: int = 3
    # Programs that share an SM. A launch that overlaps the one before it fills whichever SMs are free first,
    # so without a limit some would get several programs and others none.
    resident: int = 1
    held_waves: int = 0  # whole waves that join the stream-K tiles, so that each has fewer programs


# The routes on FP8 tensor cores, and what each needs x to be quantised to.
FP8_ROUTES = {"fp8": Format.MXFP4, "fp8_fast": Format.FP8, "library": Format.MXFP4}
_CHOICES = {
    "route": ("bf16", "mma", "fp8", "fp8_fast", "library"),
    "block_m": (8, *range(16, 257, 16)),
    "block_k": (128, 256, 512),
    "groups": (1, 2),
    "splits": range(1, 65),
    "stages": range(1, 17),
    "resident": (1, 2, 3, 4),
    "held_waves": (0, 1),
}


class Grid(NamedTuple):
    """A config's programs, and their stream-K partition."""

    programs: int
    steps: int  # of a tile
    splits: int
    held_waves: int
    partition: Partition


def has_experts(problem: Problem) -> bool:
    return bool(problem.stack and problem.stack.offsets)


def panel_of(config: Config, problem: Problem) -> int:
    """How many neighbouring tiles of an expert make a panel: see `gemm/hopper/segments.py`."""
    if not has_experts(problem) or problem.k > LONGEST_PANEL_K:
        return 1
    columns = cdiv(problem.n, config.groups * TILE_ROWS)
    return max(width for width in range(1, _WIDEST_PANEL + 1) if columns % width == 0)


def height_step(config: Config) -> int:
    """An expert's last tile runs at the next multiple of this. Each such height is code that has to be compiled."""
    coarse = config.block_m % 64 == 0 and config.block_m >= (192 if config.route in FP8_ROUTES else 256)
    return 64 if coarse else math.gcd(config.block_m, 32 if config.block_m > 32 else 16)


def in_quarters(config: Config) -> bool:
    """Whether the warps divide a step's columns, and not its rows: see `gemm/hopper/mma_sync.py`."""
    return config.route == "mma" and (config.block_k, config.groups) == _QUARTERED_STEP


def grid_of(config: Config, problem: Problem, target: Target, row_tiles: int) -> Grid:
    span = passes.span_of(problem, 1, config.block_k)
    steps, columns = span // config.block_k, cdiv(problem.n, config.groups * TILE_ROWS) * cdiv(problem.k, span)
    # The caller may have fixed the order of the sum. A stack has one span too, but its tiles may be shared.
    unshared = problem.batch_invariant or (problem.forced_span and not problem.stack)
    splits = 1 if unshared else min(config.splits, steps, MOST_SPLITS)
    if (panel := panel_of(config, problem)) > 1:  # whose tiles take the place of steps, and need no fixup
        steps, columns, splits = panel, columns // panel, panel
    programs = min(row_tiles * columns * splits, target.units * config.resident)
    held_waves = config.held_waves if splits > 1 else 0
    work = partition.fn(row_tiles, columns, steps, programs, splits, held_waves)
    return Grid(programs=programs, steps=steps, splits=splits, held_waves=held_waves, partition=work)


def scale_read(problem: Problem) -> str:
    """The kernel copies a word for each run of four scales, or the word around each scale, or single bytes."""
    scales = problem.w_scales
    addressing = scales.addressing
    by_row, whole_rows = addressing.layout == PLAIN.name, addressing.row_stride % _WORD_BYTES == 0
    if (scales.misalignment | scales.extent | addressing.matrix_stride) % _WORD_BYTES or not (by_row or whole_rows):
        return "bytes"
    in_runs = by_row and whole_rows and addressing.column_stride == 1 and problem.k % TILE_K == 0
    return "runs" if addressing.layout == TILED.name or in_runs else "words"


def has_whole_blocks(problem: Problem) -> bool:
    """Whether each block of the weights is an aligned 16 bytes. The portable backend takes any others."""
    scales = problem.w_scales.addressing
    odd_scales = scales.layout == SHUFFLED.name and (scales.column_stride != 1 or scales.fold != 0)
    return problem.w.in_vectors and not odd_scales


def takes_x_as_it_is(problem: Problem) -> bool:
    """Otherwise a pass stages x first."""
    x = problem.x.values
    vectors, rest = divmod(x.addressing.row_stride * x.dtype.itemsize, VECTOR_BYTES)
    in_vectors = not (x.misalignment or rest) and x.addressing.column_stride == 1 and vectors < _MOST_X_STRIDE
    as_given = problem.x.multiplied_as is Format.FLOAT and passes.terms(problem) == 1
    return in_vectors and as_given and problem.w.addressing.layout == TILED.name and problem.k % BLOCK == 0


def has_row_scales(config: Config, problem: Problem) -> bool:
    """Whether x's pass leaves a factor for each row to the main kernel."""
    return config.route in FP8_ROUTES or problem.x.quantize_to is Format.FP8


def _stage_room(config: Config, problem: Problem) -> int:
    """x's bytes in a stage, or the weights' if they are more: see `gemm/hopper/ring.py`."""
    x_bytes = config.block_m * (1 if config.route in FP8_ROUTES else 2 * passes.terms(problem))
    return config.block_k * max(x_bytes, config.groups * TILE_ROWS * BLOCK_BYTES // BLOCK)


def room(config: Config, problem: Problem) -> int:
    return config.stages * _stage_room(config, problem) + _BARRIERS_BYTES


def most_stages(config: Config, problem: Problem) -> int:
    """How many fit in a program's share of shared memory."""
    block_bytes = BLOCK_BYTES + (1 + problem.transposed if scale_read(problem) == "runs" else _WORD_BYTES)
    stage = config.block_k * config.groups * TILE_ROWS * block_bytes // BLOCK + _stage_room(config, problem)
    reserved = _RESERVED_BYTES + config.groups * max(
        _MMA_SUM_BYTES * in_quarters(config),
        _STAGED_BYTES * bool(problem.epilogue.gate),
        _STAGED_BYTES // 2 * problem.transposed,
        _ROW_SCALE_BYTES * has_row_scales(config, problem),
    )
    return (_SHARED_BYTES // config.resident - reserved) // stage


def fitted(config: Config, problem: Problem) -> Config:
    """With no more stages than fit, and at least two. For those it takes shorter steps, or more of the SM.

    It also takes more of the SM for the registers of a tall `wgmma`.
    """
    too_few = most_stages(config, problem) < _FEWEST_STAGES
    if too_few and config.block_k > TILE_K:
        return fitted(config._replace(block_k=config.block_k // 2), problem)
    if config.resident > 1 and (too_few or run_tokens(config) // 2 + _WGMMA_REGISTERS > _launch_registers(config)):
        return fitted(config._replace(resident=config.resident - 1), problem)
    return config._replace(stages=min(max(config.stages, _FEWEST_STAGES), most_stages(config, problem)))


def for_transposed(config: Config) -> Config:
    """Its program takes whole tiles of the weights, and its decode is for steps of one length."""
    return config._replace(block_k=TILE_K, groups=2, resident=1, stages=config.stages * config.block_k // TILE_K)


def run_tokens(config: Config) -> int:
    """The tokens of a tile's first run. W4A4 takes a second one for the rest, if one would leave too few registers."""
    needed = config.block_m + config.block_k // 16 + _RUN_REGISTERS
    launch = _launch_registers(config)
    fits = needed * config.groups + _PRODUCER_REGISTERS <= launch * (config.groups + 1) and needed <= 256
    return config.block_m if fits or config.route != "fp8" else next_power_of_two(config.block_m + 1) // 2


def _launch_registers(config: Config) -> int:
    """A lone program asks for just over half of an SM's, so that the passes around it still fit."""
    return min(_LANE_REGISTERS // config.resident // (config.groups + 1) // 8 * 8, _MOST_LAUNCH_REGISTERS)


def _accumulator_registers(config: Config) -> int:
    """The registers of a lane that hold accumulators. W4A4 on FP8 has a run's beside the totals."""
    if in_quarters(config):
        return 2 * config.block_m
    return (config.block_m + run_tokens(config) * (config.route == "fp8")) // 2


def registers(config: Config, problem: Problem) -> tuple[int, int, int]:
    """For each lane: at launch, which sets how many programs share an SM, then in a warpgroup and in the producer."""
    launch = _launch_registers(config)
    total = launch * (config.groups + 1)
    spare = total - config.groups * (_accumulator_registers(config) + _AMPLE_REGISTERS)
    if has_experts(problem) and config.block_m >= _TALL_TILE and spare >= _GATHERING_REGISTERS:
        producer = _GATHERING_REGISTERS
    else:
        producer = _MORE_PRODUCER_REGISTERS if spare >= _MORE_PRODUCER_REGISTERS else _PRODUCER_REGISTERS
    warpgroup = min((total - producer) // config.groups // 8 * 8, 256)
    return launch, warpgroup, min(total - warpgroup * config.groups, launch)


def why_illegal(config: Config, problem: Problem, target: Target) -> str | None:
    if reason := why_unlisted(config, _CHOICES):
        return reason
    if problem.transposed and config != for_transposed(config):
        return "a gradient needs one program on an SM, with two warpgroups and the shortest step"
    if config.route == "mma" and config.block_m > MOST_MMA_TOKENS:
        return f"mma needs a block_m of at most {MOST_MMA_TOKENS}"
    if config.route == "mma" and problem.batch_invariant:
        return "mma sums in another order than the larger tiles"
    if (needed := FP8_ROUTES.get(config.route)) and (
        problem.x.quantize_to is not needed or not problem.weight_kind.fits_e5m2 or problem.batch_invariant
    ):
        return f"it needs {'W4A8' if needed is Format.FP8 else 'W4A4'} and prepared weights whose scales allow FP8"
    if config.route == "fp8_fast" and not problem.weight_kind.mixed_signs:
        return "the weights' signs would make its sums too small"
    if config.route == "library":
        return why_not_cublas(problem)
    if most_stages(fitted(config, problem), problem) < _FEWEST_STAGES:
        return "two stages do not fit in shared memory"
    if _accumulator_registers(config) + config.block_k // 16 + _SPARE_REGISTERS > registers(config, problem)[1]:
        return "the tile does not fit in the registers"
    return None
