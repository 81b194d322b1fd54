"""gfx950's choice of a config, by an estimate of its time. For a stack it is asked about `stand_ins.as_dense`."""

from ...formats.sizes import cdiv, next_power_of_two
from ...gemm.cdna4.placement import XCDS
from ...spec.plan import Target
from ...spec.problem import Format, Problem
from .. import passes
from . import quadrants
from .config import Config, source_of, step_bytes, why_illegal

# By how x reaches the loop.
TILES = {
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
_LARGE_TILE = 128, 256
_FEWEST_FITTED_ROWS = 48  # that an expert has at most, for the quadrant loop's tiles to be worth their size
# For the estimate, in cycles. They come from the chip's published rates, not from measurement.
_LAUNCH_CYCLES = 5000
_LATENCY_CYCLES = 1200  # of a load that misses the caches
_BYTES_PER_CYCLE = 32  # into one compute unit
_FP4_PRODUCTS_PER_CYCLE = 8192  # of one compute unit; FP8 has half, and bf16 a quarter
_QUANTIZE_CYCLES, _DECODE_CYCLES = 1 / 16, 1 / 48  # per element: a compute unit runs 64 lane-instructions a cycle


def grid_of(config: Config, problem: Problem) -> tuple[int, int]:
    """The steps of each program's loop, and the programs for the largest M of the bucket."""
    span = passes.span_of(problem, config.splits, config.block_k)
    tiles = cdiv(next_power_of_two(problem.m), config.block_m) * cdiv(problem.n, config.block_n)
    return span // config.block_k, tiles * cdiv(problem.k, span)


def _cycles(config: Config, problem: Problem, target: Target) -> float:
    """An estimate of the call's time. A step takes the longest of its loads, its arithmetic and a load's latency."""
    m, source = next_power_of_two(problem.m), source_of(config, problem)
    steps, programs = grid_of(config, problem)
    splits, per_unit = cdiv(problem.k, steps * config.block_k), cdiv(programs, target.units)
    arithmetic = max(config.block_m, 16) * config.block_n / _FP4_PRODUCTS_PER_CYCLE
    if source == "fused":
        arithmetic += config.block_m * _QUANTIZE_CYCLES
    elif source == "fp8":
        arithmetic *= 2
    elif source == "floats":
        arithmetic = 4 * passes.terms(problem) * arithmetic + config.block_n * _DECODE_CYCLES
    loads = sum(step_bytes(config, problem)) / _BYTES_PER_CYCLE
    longer, shorter = sorted((loads, arithmetic * config.block_k), reverse=True)
    # Loads and arithmetic overlap, but never entirely.
    cycles = steps * (max(per_unit * longer, _LATENCY_CYCLES) + per_unit * shorter / 4)
    chip = _BYTES_PER_CYCLE * target.units
    if config.two_pass:
        cycles += _LAUNCH_CYCLES + 3 * m * problem.k / chip
    if splits > 1:
        cycles += _LAUNCH_CYCLES + 16 * splits * m * problem.n / chip
    return cycles


def _bases(problem: Problem) -> list[Config]:
    """One for each way in which x may reach the loop. A layer's hidden values come quantised, as from a first pass."""
    hidden = problem.stack and problem.stack.routed_among and not problem.epilogue.gate
    ways = ((True,) if hidden else (False, True)) if problem.x.quantize_to is Format.MXFP4 else (False,)
    return [Config(block_m=0, block_n=0, block_k=0, two_pass=two_pass) for two_pass in ways]


def _has_registers(config: Config, problem: Problem) -> bool:
    """The general loop would spill with the quadrant loop's tiles. So would the tallest in its heights for experts."""
    if (config.block_m, config.block_n) < _LARGE_TILE:
        return True
    return quadrants.takes(config, problem) and (config.block_m == _LARGE_TILE[0] or not problem.stack)


def ranked(problem: Problem, target: Target) -> list[Config]:
    """Each tile with its best split, the fastest by estimate first."""
    m, best = next_power_of_two(problem.m), []
    for base in _bases(problem):
        for block_m, block_n, block_k in TILES[source_of(base, problem)]:
            block_k = min(block_k, max(next_power_of_two(problem.k), 128))
            tile = base._replace(block_m=block_m, block_n=block_n, block_k=block_k, stream_weights=m <= block_m)
            while why_illegal(tile, problem, target) and tile.block_k > 128:
                tile = tile._replace(block_k=tile.block_k // 2)
            if why_illegal(tile, problem, target) is None and _has_registers(tile, problem):
                idle = cdiv(target.units, cdiv(m, block_m) * cdiv(problem.n, block_n))
                splits = (tile._replace(splits=count) for count in range(1, min(idle, 16) + 1))
                fitting = (config for config in splits if _has_registers(config, problem))
                best.append(min(fitting, key=lambda config: _cycles(config, problem, target)))
    return sorted(best, key=lambda config: _cycles(config, problem, target))


def _for_many_rows(problem: Problem, target: Target) -> Config | None:
    """For experts that have enough rows, and fill the chip. The estimate knows nothing of how uneven their rows are."""
    if not (problem.stack and problem.stack.offsets) or problem.m < _FEWEST_FITTED_ROWS:
        return None
    base = _bases(problem)[-1]
    source = source_of(base, problem)
    tiles = [
        base._replace(block_m=block_m, block_n=block_n, block_k=block_k)
        for block_m, block_n, block_k in (*quadrants.SWEPT_TILES[source], quadrants.TILES[source][0])
    ]
    # A band of eight rows of tiles has each on an XCD of its own, whose cache then holds its x. Sweeps share weights.
    sweeps = [tile._replace(group=1) for tile in tiles if quadrants.sweep(tile, problem) > 1]
    for config in (*sweeps, tiles[-1]._replace(group=XCDS.value)):
        if quadrants.takes(config, problem) and 2 * grid_of(config, problem)[1] > target.units:
            return config
    return None


def default_config(problem: Problem, target: Target) -> Config:
    if fitted := _for_many_rows(problem, target):
        return fitted
    config = ranked(problem, target)[0]
    if quadrants.takes(config, problem):
        return config
    steps, programs = grid_of(config, problem)
    # A program with a compute unit to itself has no neighbour to hide latency behind, but has all the registers.
    deeper = config._replace(stages=3, waves_per_eu=1)
    return deeper if steps > 1 and programs <= target.units and not why_illegal(deeper, problem, target) else config
