"""The gfx950 (MI355X) backend: matrix instructions on FP4 and FP8, with x quantised by the hardware converts."""

from typing import NamedTuple

import torch

from ..formats.mxfp4 import BLOCK
from ..formats.prepared import SHUFFLED
from ..formats.shuffled import SCALE_GROUP
from ..formats.sizes import cdiv, next_power_of_two
from ..gemm.cdna4.kernel import cdna4_kernel
from ..gemm.cdna4.quadrants import order
from ..gemm.cdna4.quadrants.kernel import quadrants_kernel
from ..gemm.cdna4.quadrants.layouts import DATA_RUN, SCALE_RUN, WAVES
from ..gemm.cdna4.quadrants.loop import LEAST_STEPS
from ..gemm.cdna4.quantize import quantize_kernel
from ..spec import hints
from ..spec.plan import Buffer, Launch, Plan, Pointer, Target, chain, strided
from ..spec.problem import Addressing, Epilogue, Format, Input, Operand, Problem, dense
from . import Backend, Quantizer, passes, why_unlisted
from .schedule import schedule, sources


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
    overruns: bool  # the last split runs past K
    block_m: int
    block_n: int
    block_k: int
    weight_only: bool
    stream_weights: bool
    x_carry: int | None  # for x that the loop quantises
    side: int | None  # of the rotation that comes before that
    x_scales: Addressing | None  # without its strides, which may follow M
    w: Addressing
    w_scales: Addressing


_LDS_BYTES = 160 * 1024
_MXFP4_BYTES = 17 / 32  # per element, with its share of a scale
_CHOICES = {
    "block_m": (4, 8, 16, 32, 64, 128, 256),
    "block_n": (16, 32, 64, 128, 256),
    "block_k": (128, 256, 512, 1024),
    "splits": range(1, 65),
    "warps": (2, 4, 8),
    "stages": (1, 2, 3),
    "group": range(1, 65),
    "mfma": (16, 32),
    "waves_per_eu": range(9),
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
    "fp8": (
        (16, 64, 512), (16, 128, 512), (32, 64, 512), (32, 128, 512), (64, 64, 512), (64, 128, 256),
        (128, 128, 256), (128, 256, 256),
    ),
    "floats": ((16, 64, 256), (16, 128, 256), (32, 128, 256), (64, 128, 128), (64, 256, 128), (128, 256, 128)),
}  # fmt: skip
# The tiles that `gemm/cdna4/quadrants` takes over, where the operands allow it.
_QUADRANT_TILES = {"packed": ((128, 256, 256), (256, 256, 256)), "fp8": ((128, 256, 256),)}
_OFFSET_LIMIT = 2**31  # of 32-bit offsets
# For the heuristic's estimate, in cycles. They come from the chip's published rates, not from measurement.
_LAUNCH_CYCLES = 5000
_LATENCY_CYCLES = 1200  # of a load that misses the caches
_BYTES_PER_CYCLE = 32  # into one compute unit
_FP4_PRODUCTS_PER_CYCLE = 8192  # of one compute unit; FP8 has half, and bf16 a quarter
_QUANTIZE_CYCLES, _DECODE_CYCLES = 1 / 16, 1 / 48  # per element: a compute unit runs 64 lane-instructions a cycle


def _source(config: Config, problem: Problem) -> str:
    if problem.x.multiplied_as is Format.FLOAT:
        return "floats"
    if problem.x.multiplied_as is Format.FP8:
        return "fp8"
    return "packed" if config.two_pass or problem.x.given is Format.MXFP4 else "fused"


def _step_bytes(config: Config, problem: Problem) -> tuple[float, float]:
    """What one step of one tile loads: of x, and of the weights."""
    x_bytes = {"packed": _MXFP4_BYTES, "fp8": 1}.get(_source(config, problem), 2 * passes.terms(problem))
    return config.block_m * config.block_k * x_bytes, config.block_n * config.block_k * _MXFP4_BYTES


def _single_loads(config: Config, problem: Problem) -> int:
    """How many elements each lane loads one by one in a step, because their operand has no aligned 16-byte runs."""

    def scattered(operand: Operand) -> bool:
        addressing = operand.addressing
        strides = addressing.row_stride | addressing.fold_stride | addressing.matrix_stride
        return addressing.column_stride != 1 or (operand.misalignment | strides) % 16 != 0

    x_is_given = not config.two_pass and passes.terms(problem) == 1 and problem.x.quantize_to is not Format.FP8
    x_rows = (
        config.block_m // (2 if problem.x.given is Format.MXFP4 else 1) * (x_is_given and scattered(problem.x.values))
    )
    return (x_rows + config.block_n // 2 * scattered(problem.w)) * config.block_k // (64 * config.warps)


def why_illegal(config: Config, problem: Problem, target: Target) -> str | None:
    if reason := why_unlisted(config, _CHOICES):
        return reason
    if config.two_pass and problem.x.quantize_to is not Format.MXFP4:
        return "two_pass is only for w4a4"
    if config.mfma == 32 and min(config.block_m, config.block_n) < 32:
        return "mfma 32 needs block_m and block_n of 32 or more"
    if (span := problem.forced_span) and span < problem.k and span % config.block_k:
        return "block_k does not divide the split that NUM_KSPLIT forces"
    source, (x_bytes, w_bytes) = _source(config, problem), _step_bytes(config, problem)
    # Triton may keep every stage of a tile in LDS, with padding. x that the loop quantises is not staged, unless it is
    # rotated first; the rotation passes through LDS too.
    rotation = problem.x.rotation if source == "fused" else None
    x_copies, others = (
        1 if source == "fused" and not rotation else config.stages,
        2 * rotation.side**2 if rotation else 0,
    )
    if (config.stages * w_bytes + x_copies * x_bytes + others) * 17 / 16 > _LDS_BYTES:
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
    tiles = cdiv(next_power_of_two(problem.m), config.block_m) * cdiv(problem.n, config.block_n)
    return span // config.block_k, tiles * cdiv(problem.k, span)


def _cycles(config: Config, problem: Problem, target: Target) -> float:
    """An estimate of the call's time. A step takes the longest of its loads, its arithmetic and a load's latency."""
    m, source = next_power_of_two(problem.m), _source(config, problem)
    steps, programs = _grid(config, problem)
    splits, per_unit = cdiv(problem.k, steps * config.block_k), cdiv(programs, target.units)
    arithmetic = max(config.block_m, 16) * config.block_n / _FP4_PRODUCTS_PER_CYCLE
    if source == "fused":
        arithmetic += config.block_m * _QUANTIZE_CYCLES
    elif source == "fp8":
        arithmetic *= 2
    elif source == "floats":
        arithmetic = 4 * passes.terms(problem) * arithmetic + config.block_n * _DECODE_CYCLES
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


def ranked(problem: Problem, target: Target) -> list[Config]:
    """Each tile with its best split, the fastest by estimate first."""
    m, best = next_power_of_two(problem.m), []
    for two_pass in (False, True) if problem.x.quantize_to is Format.MXFP4 else (False,):
        base = Config(block_m=0, block_n=0, block_k=0, two_pass=two_pass)
        for block_m, block_n, block_k in _TILES[_source(base, problem)]:
            block_k = min(block_k, max(next_power_of_two(problem.k), 128))
            tile = base._replace(block_m=block_m, block_n=block_n, block_k=block_k, stream_weights=m <= block_m)
            while why_illegal(tile, problem, target) and tile.block_k > 128:
                tile = tile._replace(block_k=tile.block_k // 2)
            if why_illegal(tile, problem, target) is None:
                idle = cdiv(target.units, cdiv(m, block_m) * cdiv(problem.n, block_n))
                splits = (tile._replace(splits=count) for count in range(1, min(idle, 16) + 1))
                best.append(min(splits, key=lambda config: _cycles(config, problem, target)))
    return sorted(best, key=lambda config: _cycles(config, problem, target))


def default_config(problem: Problem, target: Target) -> Config:
    config = ranked(problem, target)[0]
    steps, programs = _grid(config, problem)
    # A program with a compute unit to itself has no neighbour to hide latency behind, but has all the registers.
    deeper = config._replace(stages=3, waves_per_eu=1)
    return deeper if steps > 1 and programs <= target.units and not why_illegal(deeper, problem, target) else config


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


def _prepare_x(problem: Problem, target: Target, config: Config) -> tuple[Plan, Input]:
    """The launch that comes before the main one, if any, and x as the main loop reads it."""
    m, k, x = problem.m, problem.k, problem.x
    if passes.terms(problem) == 2:
        return passes.stage(problem, target, BLOCK), Input(values=dense("staged", torch.bfloat16, 2 * m, k))
    if x.quantize_to is Format.FP8:
        staged = dense("staged", torch.float8_e4m3fn, m, k)
        first = passes.quantize_fp8(problem, target, staged.dtype, BLOCK, order=None)
        return first, Input(values=staged, scales=dense("x_row_scales", torch.uint8, m, 1))
    if not config.two_pass:
        return Plan(), x
    shuffle = config.block_m >= SCALE_GROUP and not problem.stack  # whose tiles start at any row
    shape, scales = passes.quantized_scales(problem.rows, k, shuffle)
    buffers = (
        Buffer(name="x_data", shape=(problem.rows, k // 2), dtype=torch.uint8),
        Buffer(name="x_scales", shape=shape, dtype=torch.uint8),
    )
    first = passes.quantize(target, x, problem.rows, k, shuffle, "x_data")._replace(buffers=buffers)
    return first, Input(values=dense("x_data", torch.uint8, m, k // 2), scales=scales)


def _copies_straight_to_lds(operand: Operand, run: int, matrices: int = 1) -> bool:
    """Whether each matrix is made of aligned runs of that many bytes, which 32-bit offsets can reach."""
    addressing = operand.addressing
    contiguous = addressing.column_stride == 1 and not addressing.fold
    aligned = not operand.misalignment and (addressing.row_stride | addressing.matrix_stride) % run == 0
    return contiguous and aligned and operand.extent - (matrices - 1) * addressing.matrix_stride + run < _OFFSET_LIMIT


def _runs_in_quadrants(config: Config, problem: Problem, x: Input, span: int) -> bool:
    """Whether the loop that overlaps its loads with its matrix instructions can take the call, with x as it is read."""
    source, k = _source(config, problem), problem.k
    tile = config.block_m, config.block_n, config.block_k
    if tile not in _QUADRANT_TILES.get(source, ()) or (config.warps, config.stages, config.mfma) != (WAVES, 2, 16):
        return False
    if cdiv(min(span, k), config.block_k) < LEAST_STEPS or (span < k and k % span):  # splits must be of one length
        return False
    matrices = problem.stack.matrices if problem.stack else 1
    scales = [(problem.w_scales, matrices)] + ([(x.scales, 1)] if x.scales and source == "packed" else [])
    return (
        _copies_straight_to_lds(x.values, DATA_RUN)
        and _copies_straight_to_lds(problem.w, DATA_RUN, matrices)
        and all(_copies_straight_to_lds(each, SCALE_RUN, count) for each, count in scales)
        # Shuffled scales are padded. A row of plain ones must end with a whole run.
        and all(each.addressing.layout == SHUFFLED.name or k // BLOCK % SCALE_RUN == 0 for each, _ in scales)
    )


def plan(problem: Problem, target: Target, config: Config) -> Plan:
    m, n, k = problem.m, problem.n, problem.k
    first, x = _prepare_x(problem.ungathered, target, config)
    listing, height, stack = schedule(problem, target, config.block_m)
    span = passes.span_of(problem, config.splits, config.block_k)
    loop = Loop(
        n=n,
        k=k,
        span=span,
        overruns=k % span != 0,
        block_m=config.block_m,
        block_n=config.block_n,
        block_k=config.block_k,
        weight_only=x.multiplied_as is Format.FLOAT,
        stream_weights=config.stream_weights,
        x_carry=passes.carry(x),
        side=x.rotation and x.rotation.side,
        x_scales=passes.without_strides(x.scales),
        w=problem.w.addressing,
        w_scales=problem.w_scales.addressing,
    )

    def main(splits: int, epilogue: Epilogue) -> Launch:
        # A grid that has a compute unit for every program anyway is made as high as M's bucket, and compiled in.
        column_tiles, most_rows = cdiv(n, config.block_n), cdiv(next_power_of_two(m), config.block_m)
        fixed = not stack and (most_rows <= 2 or _grid(config, problem)[1] <= target.units)
        row_tiles = most_rows if fixed else 0
        rotation = x.rotation and x.rotation.matrix
        operands = rotation, x.values, x.scales, problem.w, problem.w_scales, epilogue.y, epilogue.bias
        arguments = dict(
            w=Pointer("w"),
            w_scales=Pointer("w_scales"),
            x=strided(x.values),
            m=problem.rows,
            x_scales=strided(x.scales),
            stack=stack,
            sources=sources(problem),
            LOOP=loop,
            ROW_TILES=row_tiles,
            GROUP=config.group,
            WIDE=any(operand.extent >= _OFFSET_LIMIT for operand in operands if operand is not None),
            **passes.epilogue_arguments(epilogue, n),
        )
        options = {
            "num_warps": config.warps,
            "num_stages": config.stages,
            "waves_per_eu": config.waves_per_eu,
            "matrix_instr_nonkdim": config.mfma,
            "enable_fp_fusion": False,
        }
        grid = (row_tiles or height) * column_tiles, splits, 1
        if _runs_in_quadrants(config, problem, x, span):
            return Launch(kernel=quadrants_kernel, grid=grid, arguments=arguments, options=options | order.options())
        term_stride = problem.ungathered.m * k if passes.terms(problem) == 2 else None
        arguments |= {"rotation": strided(rotation), "term_stride": term_stride}
        return Launch(kernel=cdna4_kernel, grid=grid, arguments=arguments, options=options)

    return chain(first, listing, passes.split_k(problem, target, span, main))


BACKEND = Backend(
    layout=lambda target: SHUFFLED,
    # A lane converts eight values, and 32 rows by 256 columns make one run of shuffled scales.
    quantizer=Quantizer(kernel=quantize_kernel, lanes=64, shuffled_columns=256),
    follow_hints=follow_hints,
)
