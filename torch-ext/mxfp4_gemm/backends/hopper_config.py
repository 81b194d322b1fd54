"""The ways to run a GEMM on Hopper, and which of them fit the chip."""

from typing import NamedTuple

from ..layouts import TILE_ROWS, cdiv
from ..plan import Target
from ..problem import Problem
from . import fp8, passes

_SHARED_BYTES = 228 * 1024  # of one SM
_LANE_REGISTERS = 512  # of one SM, for each of a warp group's 128 lanes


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
    layout = scales.layout
    if (scales.skew | scales.extent | layout.matrix_stride) % 4 or (layout.shuffled and layout.row_stride % 4):
        return "bytes"
    in_runs = not layout.shuffled and layout.column_stride == 1 and layout.row_stride % 4 == 0
    return "runs" if layout.tiled or (in_runs and problem.k % fp8.RUN == 0) else "words"


def takes_x_as_it_is(problem: Problem) -> bool:
    """Otherwise a pass stages x first."""
    x = problem.x
    in_vectors = x.aligned and x.layout.column_stride == 1 and x.layout.row_stride % 8 == 0
    return in_vectors and problem.w.layout.tiled and problem.mode == "weight_only" and passes.planes(problem) == 1


def most_stages(config: Config, problem: Problem) -> int:
    """How many fit in a program's share of shared memory."""
    scale_bytes = 1 if scale_read(problem) == "runs" else 4
    x_bytes = 1 if config.route == "fp8" else 2 * passes.planes(problem)
    stage = config.block_k * (config.groups * TILE_ROWS * (16 + scale_bytes) // 32 + config.block_m * x_bytes)
    return (_SHARED_BYTES // config.resident - 1536) // stage


def registers(config: Config) -> tuple[int, int, int]:
    """For each lane: at launch, which sets how many programs share an SM, then in a group and in the loader."""
    # A lone program asks for just over half of them, so that the passes around it still fit.
    launch = min(_LANE_REGISTERS // config.resident // (config.groups + 1) // 8 * 8, 168)
    loader = 56 if launch == 168 and config.groups == 1 else 40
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
    if config.route != "bf16" and (problem.mode != "w4a4" or not problem.facts.e5m2 or problem.batch_invariant):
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
    if sums + config.block_k // 16 + 36 > registers(config)[1]:
        return "the tile does not fit in the registers"
    return None
