"""The ways to run a GEMM on Hopper, and which of them fit the chip."""

from typing import NamedTuple

from ...formats.sizes import cdiv
from ...formats.tiled import TILE_K, TILE_ROWS
from ...spec.plan import Target
from ...spec.problem import Format, Problem
from .. import passes
from . import fp8

_SHARED_BYTES = 228 * 1024  # of one SM
_LANE_REGISTERS = 512  # of one SM, for each of a warp group's 128 lanes
_RESERVED_BYTES = 1536  # of shared memory for each program: the driver's, and the barriers
_MOST_LAUNCH_REGISTERS = 168
_LOADER_REGISTERS, _LONE_LOADER_REGISTERS = 40, 56
_SPARE_REGISTERS = 36  # that a multiplying lane needs beside its sums and its packed weights


class Config(NamedTuple):
    route: str  # "bf16", "fp8", or "library" for FP8 through cuBLAS, which ignores the other fields
    block_m: int = 8
    block_k: int = 128
    groups: int = 1  # of four multiplying warps, each with 64 rows of the weights
    splits: int = 1
    stages: int = 3
    # Programs that may share an SM. A launch that overlaps the one before it fills whichever SMs are free first,
    # so without a limit some would get several programs and others none.
    resident: int = 1
    # If the last wave of tiles would leave half of the SMs idle, a second launch takes its columns with one group.
    tail: bool = False


_CHOICES = {
    "route": ("bf16", "fp8", "library"),
    "block_m": (8, 16, 32, 64, 128, 256),
    "block_k": (128, 256, 512),
    "groups": (1, 2),
    "resident": (1, 2, 3, 4),
}


def scale_read(problem: Problem) -> str:
    """The kernel copies a word for each run of four scales, or the word around each scale, or single bytes."""
    scales = problem.w_scales
    addressing = scales.addressing
    by_row = addressing.layout == "plain"
    if (scales.misalignment | scales.extent | addressing.matrix_stride) % 4 or (
        not by_row and addressing.row_stride % 4
    ):
        return "bytes"
    in_runs = by_row and addressing.column_stride == 1 and addressing.row_stride % 4 == 0
    return "runs" if addressing.layout == "tiled" or (in_runs and problem.k % TILE_K == 0) else "words"


def takes_x_as_it_is(problem: Problem) -> bool:
    """Otherwise a pass stages x first."""
    x = problem.x.values
    in_vectors = not x.misalignment and x.addressing.column_stride == 1 and x.addressing.row_stride % 8 == 0
    return (
        in_vectors
        and problem.w.addressing.layout == "tiled"
        and problem.x.multiplied_as is Format.FLOAT
        and passes.planes(problem) == 1
    )


def most_stages(config: Config, problem: Problem) -> int:
    """How many fit in a program's share of shared memory."""
    scale_bytes = 1 if scale_read(problem) == "runs" else 4
    x_bytes = 1 if config.route == "fp8" else 2 * passes.planes(problem)
    stage = config.block_k * (config.groups * TILE_ROWS * (16 + scale_bytes) // 32 + config.block_m * x_bytes)
    return (_SHARED_BYTES // config.resident - _RESERVED_BYTES) // stage


def registers(config: Config) -> tuple[int, int, int]:
    """For each lane: at launch, which sets how many programs share an SM, then in a group and in the loader."""
    # A lone program asks for just over half of them, so that the passes around it still fit.
    launch = min(_LANE_REGISTERS // config.resident // (config.groups + 1) // 8 * 8, _MOST_LAUNCH_REGISTERS)
    loader = _LONE_LOADER_REGISTERS if launch == _MOST_LAUNCH_REGISTERS and config.groups == 1 else _LOADER_REGISTERS
    return launch, min((launch * (config.groups + 1) - loader) // config.groups // 8 * 8, 256), loader


def head_columns(config: Config, m: int, n: int, target: Target) -> int:
    """How many columns of tiles the first launch takes, where the config has a tail."""
    rows, columns = cdiv(m, config.block_m), cdiv(n, 2 * TILE_ROWS)
    head = rows * columns // target.units * target.units // rows
    return head if head and 2 * rows * (columns - head) <= target.units else columns


def why_illegal(config: Config, problem: Problem, target: Target) -> str | None:
    for name, choices in _CHOICES.items():
        if getattr(config, name) not in choices:
            return f"{name} must be one of {choices}"
    if not (1 <= config.splits <= 64 and 1 <= config.stages <= 16):
        return "splits must be 1 to 64, and stages 1 to 16"
    if config.route != "bf16" and (
        problem.x.quantize_to is not Format.MXFP4 or not problem.weight_info.fits_e5m2 or problem.batch_invariant
    ):
        return "FP8 needs W4A4 and prepared weights whose scales allow it"
    if config.route == "library":
        return fp8.why_not_library(problem)
    if config.tail and ((config.groups, config.splits, config.resident) != (2, 1, 1) or problem.stack):
        return "a tail needs two groups, one split, one resident program and one matrix"
    steps = passes.span_of(problem, config.splits, config.block_k) // config.block_k
    if config.stages < min(steps, 2):
        return "more than one step needs two stages"
    if min(config.stages, steps) > most_stages(config, problem):
        return "the stages do not fit in shared memory"
    sums = config.block_m // 2 * (2 if config.route == "fp8" else 1)
    if sums + config.block_k // 16 + _SPARE_REGISTERS > registers(config)[1]:
        return "the tile does not fit in the registers"
    return None
