"""The backend for NVIDIA Hopper: which configs are legal, and the launches that each makes."""

from typing import Any, NamedTuple

import triton.language as tl

from ..gemm.hopper import hopper_kernel
from ..layouts import cdiv, round_up
from ..plan import Launch, Plan, Pointer, Strided, Target, chain
from ..problem import Epilogue, Layout, Problem
from . import fp8, passes, portable

_RUN = 128  # staged x is padded to a multiple of this
_SHARED_BYTES = 228 * 1024  # of one SM
_LANE_REGISTERS = 512  # of one SM, for each of a warp group's 128 lanes


class Config(NamedTuple):
    route: str  # "bf16", "fp8", or "library" for FP8 through cuBLAS, which ignores the other fields
    block_m: int = 8
    rows: int = 64  # of the weights, for each group of warps
    block_k: int = 128
    groups: int = 1
    splits: int = 1
    stages: int = 3
    # Programs that may share an SM. A launch that overlaps the one before it fills whichever SMs are free first,
    # so without a limit some would get several programs and others none.
    resident: int = 1
    late: bool = True


class Spec(NamedTuple):
    """What is compiled into the kernel."""

    n: int
    k: int
    span: int  # of K, per split
    planes: int
    x_stride: int
    x_columns: int
    w: Layout
    w_scales: Layout
    scale_read: str
    small: bool  # see `storage.Facts`
    fp8: bool
    block_m: int
    rows: int
    block_k: int
    groups: int
    stages: int
    part: int  # columns that are decoded between matrix instructions
    group_registers: int
    loader_registers: int
    late: bool


def _has_whole_blocks(problem: Problem) -> bool:
    """Whether each block of the weights is an aligned 16 bytes. The portable backend takes any others."""
    w, scales = problem.w.layout, problem.w_scales.layout
    odd_scales = scales.shuffled and (scales.column_stride != 1 or scales.fold != 0)
    return problem.w.aligned and w.column_stride == 1 and w.row_stride % 16 == 0 and not w.fold and not odd_scales


def _scale_read(problem: Problem) -> str:
    """The kernel copies a word for each run of four scales, or the word around each scale, or single bytes."""
    scales = problem.w_scales
    layout = scales.layout
    if scales.skew % 4 or scales.extent % 4 or (layout.shuffled and layout.row_stride % 4):
        return "bytes"
    in_runs = not layout.shuffled and layout.column_stride == 1 and layout.row_stride % 4 == 0
    return "runs" if layout.tiled or (in_runs and problem.k % _RUN == 0) else "words"


def most_stages(config: Config, problem: Problem) -> int:
    """How many fit in a program's share of shared memory."""
    scale_bytes = 1 if _scale_read(problem) == "runs" else 4
    x_bytes = 1 if config.route == "fp8" else 2 * passes.planes(problem)
    stage = config.block_k * (config.groups * config.rows * (16 + scale_bytes) // 32 + config.block_m * x_bytes)
    return (_SHARED_BYTES // config.resident - 1536) // stage


def _registers(config: Config) -> tuple[int, int, int]:
    """For each lane: at launch, which sets how many programs share an SM, then in a group and in the loader."""
    # A lone program asks for just over half of them, so that the passes around it still fit.
    launch = min(_LANE_REGISTERS // config.resident // (config.groups + 1) // 8 * 8, 168)
    loader = 56 if launch == 168 and config.groups == 1 else 40
    return launch, min((launch * (config.groups + 1) - loader) // config.groups // 8 * 8, 256), loader


_CHOICES = {
    "route": ("bf16", "fp8", "library"),
    "block_m": (8, 16, 32, 64, 128, 256),
    "rows": (64, 128),
    "block_k": (128, 256, 512),
    "groups": (1, 2),
    "resident": (1, 2, 3, 4),
}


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
    steps = passes.span_of(problem, config.splits, config.block_k) // config.block_k
    if config.stages < min(steps, 2):
        return "more than one step needs two stages"
    if min(config.stages, steps) > most_stages(config, problem):
        return "the stages do not fit in shared memory"
    sums = config.block_m // 2 * (2 if config.route == "fp8" else 1)
    if config.rows // 64 * (sums + config.block_k // 16 + 16) + 20 > _registers(config)[1]:
        return "the tile does not fit in the registers"
    return None


def default_config(problem: Problem, target: Target) -> Config:
    return Config("bf16", 16, 64, 256)


def _prepare_x(problem: Problem, target: Target, config: Config) -> tuple[Plan, str, int, int]:
    """The pass before the main launch, if any. Then the name, row stride and width of the x that the kernel copies."""
    x, tiled = problem.x, problem.w.layout.tiled
    as_it_is = tiled and problem.mode == "weight_only" and passes.planes(problem) == 1
    if as_it_is and x.aligned and x.layout.column_stride == 1 and x.layout.row_stride % 8 == 0:
        return Plan(()), x.name, x.layout.row_stride, problem.k
    if config.route == "fp8":
        first = fp8.narrow_x(problem, target, for_library=False)
    else:
        first = passes.stage(problem, target, _RUN, regroup=not tiled)
    return first, "staged", round_up(problem.k, _RUN), round_up(problem.k, _RUN)


def plan(problem: Problem, target: Target, config: Config) -> Plan:
    if not _has_whole_blocks(problem):
        return portable.plan(problem, target, portable.default_config(problem, target))
    if config.route == "library":
        return fp8.library_plan(problem, target)
    narrow = config.route == "fp8"
    span = passes.span_of(problem, config.splits, config.block_k)
    first, x, x_stride, x_columns = _prepare_x(problem, target, config)
    registers, group_registers, loader_registers = _registers(config)
    spec = Spec(
        problem.n, problem.k, span, passes.planes(problem), x_stride, x_columns, problem.w.layout,
        problem.w_scales.layout, _scale_read(problem), bool(problem.facts.small), narrow, config.block_m, config.rows,
        config.block_k, config.groups, min(config.stages, span // config.block_k),
        16 if config.block_m >= 128 and not narrow else 32, group_registers, loader_registers, config.late,
    )  # fmt: skip
    # Triton 3.6 takes a field of a constant for a constant only if it is wrapped too.
    constants: Any = Spec(*map(tl.constexpr, spec))

    def main(splits: int, epilogue: Epilogue) -> Launch:
        arguments = dict(
            x=Pointer(x), x_tops=Pointer("x_rows") if narrow else None, w=Pointer("w"), w_scales=Pointer("w_scales"),
            m=problem.m, SPEC=constants, **passes.epilogue_arguments(epilogue),
        )  # fmt: skip
        if epilogue.y.layout.column_stride == 1:  # then the row stride can't follow M, and constants make stores cheap
            arguments["y"] = Strided(Pointer(epilogue.y.name), tl.constexpr(epilogue.y.layout.row_stride), 1)
        grid = cdiv(problem.m, config.block_m) * cdiv(problem.n, config.groups * config.rows), splits, 1
        options = {"num_warps": 4, "maxnreg": registers, "launch_pdl": True, "enable_fp_fusion": False}
        return Launch(hopper_kernel, grid, arguments, options)

    return chain(first, passes.split_k(problem, target, span, main))
