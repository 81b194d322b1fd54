"""The gfx950 (MI355X) backend: FP4 matrix instructions, with x quantised by the hardware convert."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .. import hints
from ..format import BLOCK
from ..gemm.cdna4 import cdna4_kernel
from ..layouts import SCALE_GROUP, cdiv, shuffled_scales_shape
from ..plan import Buffer, Launch, Plan, Pointer, Target, chain, strided
from ..problem import Epilogue, Layout, Operand, Problem, dense
from . import passes, stacks
from .tuning import bucket


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    splits: int = 1
    warps: int = 4
    stages: int = 2
    two_pass: bool = False  # W4A4: quantise x in a launch of its own, not in every tile's loop
    group: int = 4  # rows of tiles that are walked together
    mfma: int = 16  # the side of the matrix instruction
    waves_per_eu: int = 0  # the occupancy that the compiler allocates registers for; 0 lets it choose
    stream_weights: bool = False  # tell the caches that each weight is read once


class Loop(NamedTuple):
    """What is compiled into the main loop."""

    n: int
    k: int
    span: int  # of K, per split
    tail: bool  # the last split overruns K
    block_m: int
    block_n: int
    block_k: int
    weight_only: bool
    stream_weights: bool
    x_scales: Layout | None  # without its strides, which may follow M
    w: Layout
    w_scales: Layout


_LDS_BYTES = 160 * 1024
_MXFP4_BYTES = 17 / 32  # per element, with its share of a scale
_CHOICES = {
    "block_m": (4, 8, 16, 32, 64, 128, 256),
    "block_n": (16, 32, 64, 128, 256),
    "block_k": (128, 256, 512, 1024),
    "warps": (2, 4, 8),
    "stages": (1, 2, 3),
    "mfma": (16, 32),
}
_HINTS = {
    "BLOCK_SIZE_M": "block_m",
    "BLOCK_SIZE_N": "block_n",
    "BLOCK_SIZE_K": "block_k",
    "GROUP_SIZE_M": "group",
    "num_warps": "warps",
    "NUM_BUFFERS": "stages",
    "num_stages": "stages",
    "waves_per_eu": "waves_per_eu",
    "matrix_instr_nonkdim": "mfma",
}
# The heuristic's tiles, by how x reaches the loop.
_TILES = {
    "fused": ((4, 64, 512), (4, 128, 512), (8, 64, 512), (8, 128, 512), (16, 128, 512), (16, 256, 256), (32, 128, 512)),
    "packed": (
        (16, 64, 512), (16, 128, 512), (32, 64, 512), (32, 128, 512), (64, 64, 512), (64, 128, 512),
        (128, 128, 256), (128, 256, 256), (256, 256, 256),
    ),
    "floats": ((16, 64, 256), (16, 128, 256), (32, 128, 256), (64, 128, 128), (64, 256, 128), (128, 256, 128)),
}  # fmt: skip
# For the heuristic's estimate, in cycles. They come from the chip's published rates, not from measurement.
_LAUNCH_CYCLES = 5000
_LATENCY_CYCLES = 1200  # of a load that misses the caches
_BYTES_PER_CYCLE = 32  # into one compute unit
_FP4_PRODUCTS_PER_CYCLE = 8192  # of one compute unit; bf16 has a quarter
_QUANTIZE_CYCLES, _DECODE_CYCLES = 1 / 16, 1 / 48  # per element: a compute unit runs 64 lane-instructions a cycle


def _source(config: Config, problem: Problem) -> str:
    if problem.mode == "weight_only":
        return "floats"
    return "packed" if config.two_pass or problem.mode == "prequantized" else "fused"


def _step_bytes(config: Config, problem: Problem) -> tuple[float, float]:
    """What one step of one tile loads: of x, and of the weights."""
    x_bytes = _MXFP4_BYTES if _source(config, problem) == "packed" else 2 * passes.planes(problem)
    return config.block_m * config.block_k * x_bytes, config.block_n * config.block_k * _MXFP4_BYTES


def _single_loads(config: Config, problem: Problem) -> int:
    """How many elements each lane loads one by one in a step, because their operand has no aligned 16-byte runs."""

    def scattered(operand: Operand) -> bool:
        layout = operand.layout
        strides = layout.row_stride | layout.fold_stride | layout.matrix_stride
        return not operand.aligned or layout.column_stride != 1 or strides % 16 != 0

    x_is_given = not config.two_pass and passes.planes(problem) == 1
    x_rows = config.block_m // (2 if problem.mode == "prequantized" else 1) * (x_is_given and scattered(problem.x))
    return (x_rows + config.block_n // 2 * scattered(problem.w)) * config.block_k // (64 * config.warps)


def why_illegal(config: Config, problem: Problem, target: Target) -> str | None:
    for name, choices in _CHOICES.items():
        if getattr(config, name) not in choices:
            return f"{name} must be one of {choices}"
    if not (1 <= config.splits <= 64 and 1 <= config.group <= 64 and 0 <= config.waves_per_eu <= 8):
        return "splits and group must be 1 to 64, and waves_per_eu 0 to 8"
    if config.two_pass and problem.mode != "w4a4":
        return "two_pass is only for w4a4"
    if config.mfma == 32 and min(config.block_m, config.block_n) < 32:
        return "mfma 32 needs block_m and block_n of 32 or more"
    if (span := problem.forced_span) and span < problem.k and span % config.block_k:
        return "block_k does not divide the split that NUM_KSPLIT forces"
    source, (x_bytes, w_bytes) = _source(config, problem), _step_bytes(config, problem)
    # Triton may keep every stage of a tile in LDS, with padding. x that is quantised in the loop is never staged.
    if (config.stages * w_bytes + (1 if source == "fused" else config.stages) * x_bytes) * 17 / 16 > _LDS_BYTES:
        return "the tiles do not fit in LDS"
    # A lane has 512 registers, shared by the waves of its SIMD. The sums, and x while it is quantised, may take half.
    floats = config.block_m * (config.block_n + (config.block_k if source == "fused" else 0)) // (64 * config.warps)
    sharing = max(config.warps // 4, config.waves_per_eu, 1)
    if floats > (256 if sharing == 1 else 192 // sharing):
        return "the tile does not fit in the registers"
    if _single_loads(config, problem) > 64:
        return "the tile is too large for operands that are not contiguous and aligned"
    return None


def _grid(config: Config, problem: Problem) -> tuple[int, int]:
    """The steps of each program's loop, and the programs for the largest M of the bucket."""
    span = passes.span_of(problem, config.splits, config.block_k)
    tiles = cdiv(bucket(problem.m), config.block_m) * cdiv(problem.n, config.block_n)
    return span // config.block_k, tiles * cdiv(problem.k, span)


def _cycles(config: Config, problem: Problem, target: Target) -> float:
    """An estimate of the call's time. A step takes the longest of its loads, its arithmetic and a load's latency."""
    m, source = bucket(problem.m), _source(config, problem)
    steps, programs = _grid(config, problem)
    splits, per_unit = cdiv(problem.k, steps * config.block_k), cdiv(programs, target.units)
    arithmetic = max(config.block_m, 16) * config.block_n / _FP4_PRODUCTS_PER_CYCLE
    if source == "fused":
        arithmetic += config.block_m * _QUANTIZE_CYCLES
    elif source == "floats":
        arithmetic = 4 * passes.planes(problem) * arithmetic + config.block_n * _DECODE_CYCLES
    loads = sum(_step_bytes(config, problem)) / _BYTES_PER_CYCLE
    longer, shorter = sorted((loads, arithmetic * config.block_k), reverse=True)
    # Loads and arithmetic overlap, but never entirely.
    cycles = steps * (max(per_unit * longer, _LATENCY_CYCLES) + per_unit * shorter / 4)
    chip = _BYTES_PER_CYCLE * target.units
    if config.two_pass:
        cycles += _LAUNCH_CYCLES + 3 * m * problem.k / chip
    if splits > 1:
        cycles += _LAUNCH_CYCLES + 16 * splits * m * problem.n / chip
    return cycles


def _ranked(problem: Problem, target: Target) -> list[Config]:
    """Each tile with its best split, the fastest by estimate first."""
    m, best = bucket(problem.m), []
    for two_pass in (False, True) if problem.mode == "w4a4" else (False,):
        base = Config(0, 0, 0, two_pass=two_pass)
        for block_m, block_n, block_k in _TILES[_source(base, problem)]:
            block_k = min(block_k, max(bucket(problem.k), 128))
            tile = base._replace(block_m=block_m, block_n=block_n, block_k=block_k, stream_weights=m <= block_m)
            while why_illegal(tile, problem, target) and tile.block_k > 128:
                tile = tile._replace(block_k=tile.block_k // 2)
            if why_illegal(tile, problem, target) is None:
                idle = cdiv(target.units, cdiv(m, block_m) * cdiv(problem.n, block_n))
                splits = (tile._replace(splits=count) for count in range(1, min(idle, 16) + 1))
                best.append(min(splits, key=lambda config: _cycles(config, problem, target)))
    return sorted(best, key=lambda config: _cycles(config, problem, target))


def default_config(problem: Problem, target: Target) -> Config:
    config = _ranked(problem, target)[0]
    steps, programs = _grid(config, problem)
    # A program with a compute unit to itself has no neighbour to hide latency behind, but has all the registers.
    deeper = config._replace(stages=3, waves_per_eu=1)
    return deeper if steps > 1 and programs <= target.units and not why_illegal(deeper, problem, target) else config


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    for config in _ranked(problem, target)[:5]:
        splits = sorted({max(config.splits // 2, 1), config.splits, min(2 * config.splits, cdiv(problem.k, 512))})
        for count, stages, waves in itertools.product(splits, (2, 3), (0, 1)):
            yield config._replace(splits=count, stages=stages, waves_per_eu=waves)
        yield config._replace(warps=8)
        yield config._replace(mfma=32)
        yield config._replace(group=8)
        yield config._replace(block_k=2 * config.block_k)
        yield config._replace(stream_weights=not config.stream_weights)


def follow_hints(config: Config, problem: Problem, target: Target) -> Config:
    """All the hints if they are legal together, else each in turn that is. `kpack` means nothing on gfx950."""
    given = hints.decode(problem.hints)
    wishes = {field: given[key] for key, field in _HINTS.items() if key in given}
    if "cache_modifier" in given:
        wishes["stream_weights"] = given["cache_modifier"] in (".cg", ".cs")
    if given.get("SPLITK_BLOCK_SIZE"):
        wishes["splits"] = cdiv(problem.k, given["SPLITK_BLOCK_SIZE"])
    for changes in (wishes, *({field: value} for field, value in wishes.items())):
        if why_illegal(wished := config._replace(**changes), problem, target) is None:
            config = wished
    return config


def _prepare_x(problem: Problem, target: Target, config: Config) -> tuple[Plan, Operand, Operand | None]:
    """The launch that comes before the main one, if any, and x and its scales as the main loop reads them."""
    m, k = problem.m, problem.k
    if passes.planes(problem) == 2:
        return passes.stage(problem, target, BLOCK, regroup=False), dense("staged", torch.bfloat16, 2 * m, k), None
    if not config.two_pass:
        return Plan(()), problem.x, problem.x_scales
    shuffle = config.block_m >= SCALE_GROUP and not problem.stack  # whose tiles start at any row
    shape = shuffled_scales_shape(m, k // BLOCK) if shuffle else (m, k // BLOCK)
    scales = dense("x_scales", torch.uint8, *shape)
    if shuffle:
        scales = scales._replace(layout=Layout(SCALE_GROUP * shape[1], 1, True))
    buffers = Buffer("x_data", (m, k // 2), torch.uint8), Buffer("x_scales", shape, torch.uint8)
    first = passes.quantize(target, problem.x, m, k, "even", shuffle)._replace(buffers=buffers)
    return first, dense("x_data", torch.uint8, m, k // 2), scales


def plan(problem: Problem, target: Target, config: Config) -> Plan:
    m, n, k = problem.m, problem.n, problem.k
    first, x, x_scales = _prepare_x(problem, target, config)
    schedule, height, stack = stacks.schedule(problem, target, config.block_m)
    span = passes.span_of(problem, config.splits, config.block_k)
    loop = Loop(
        n, k, span, k % span != 0, config.block_m, config.block_n, config.block_k, problem.mode == "weight_only",
        config.stream_weights, x_scales and x_scales.layout._replace(row_stride=0, column_stride=0),
        problem.w.layout, problem.w_scales.layout,
    )  # fmt: skip

    def main(splits: int, epilogue: Epilogue) -> Launch:
        # A grid that has a compute unit for every program anyway is made as high as M's bucket, and compiled in.
        column_tiles, most_rows = cdiv(n, config.block_n), cdiv(bucket(m), config.block_m)
        fixed = not stack and (most_rows <= 2 or _grid(config, problem)[1] <= target.units)
        row_tiles = most_rows if fixed else 0
        operands = x, x_scales, problem.w, problem.w_scales, epilogue.y, epilogue.bias
        arguments = dict(
            w=Pointer("w"), w_scales=Pointer("w_scales"), x=strided(x), m=m, x_scales=strided(x_scales), stack=stack,
            plane_stride=m * k if passes.planes(problem) == 2 else None,
            LOOP=loop, ROW_TILES=row_tiles, GROUP=config.group,
            WIDE=any(operand.extent >= 2**31 for operand in operands if operand is not None),
            **passes.epilogue_arguments(epilogue),
        )  # fmt: skip
        options = {
            "num_warps": config.warps,
            "num_stages": config.stages,
            "waves_per_eu": config.waves_per_eu,
            "matrix_instr_nonkdim": config.mfma,
            "enable_fp_fusion": False,
        }
        grid = (row_tiles or height) * column_tiles, splits, 1
        return Launch(cdna4_kernel, grid, arguments, options)

    return chain(first, schedule, passes.split_k(problem, target, span, main))
