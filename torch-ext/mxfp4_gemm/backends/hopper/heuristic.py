"""Hopper's heuristic: it estimates the time of each tile and each way to partition it, and takes the least.

Times are in microseconds. The constants are least-squares fits to about 8,500 timings on an H100 80GB HBM3, with a cold
cache and a plain kernel before each call. Most have 17 to 512 rows. On layers that a fit has not seen, its choice takes
under 1% longer than the fastest that was timed, and at worst 14%.
`tools/fit_hopper.py` takes such timings, and fits `TILES` and `COSTS` to them.
"""

import math
from collections.abc import Iterator
from itertools import groupby
from types import SimpleNamespace
from typing import NamedTuple

from ...formats.sizes import cdiv, round_up, size_class
from ...formats.tiled import TILE_ROWS
from ...spec.plan import Target
from ...spec.problem import Problem
from .. import passes
from . import expert_tiles
from .config import FP8_ROUTES, Config, for_transposed, grid_of, most_stages, takes_x_as_it_is, why_illegal


class Tile(NamedTuple):
    route: str
    block_m: int
    block_k: int
    groups: int
    # With one program on an SM, then with two. More would fit, but loads that run far ahead delay those that are due.
    stages: tuple[int, ...]
    # One program's time for 1024 of K: with an SM to itself, and its share of an SM that others keep busy.
    alone: float
    shared: float


# `fp8` has no tile of 208 rows: ptxas spills in its loop, which makes it slower than that of 224.
TILES = (
    Tile("mma",        8, 512, 1, (3, 2), 1.05, 1.02),
    Tile("mma",        8, 256, 1, (4,),   1.15, 1.15),
    Tile("mma",       16, 512, 1, (3, 2), 1.24, 1.18),
    Tile("bf16",      16, 256, 1, (4,),   1.35, 1.35),
    Tile("bf16",      32, 512, 1, (3,),   1.37, 1.37),
    Tile("bf16",      32, 256, 1, (4, 4), 1.60, 1.24),
    Tile("bf16",      48, 512, 1, (3,),   1.50, 1.50),
    Tile("bf16",      48, 256, 1, (4, 3), 1.76, 1.38),
    Tile("bf16",      64, 256, 1, (4,),   1.85, 1.85),
    Tile("bf16",      64, 256, 2, (4,),   3.03, 3.03),
    Tile("bf16",      80, 256, 1, (4,),   2.06, 2.06),
    Tile("bf16",      80, 256, 2, (3,),   3.33, 3.33),
    Tile("bf16",      96, 256, 1, (3,),   2.16, 2.16),
    Tile("bf16",      96, 256, 2, (3,),   3.64, 3.64),
    Tile("bf16",     112, 256, 1, (3,),   2.36, 2.36),
    Tile("bf16",     112, 256, 2, (3,),   4.05, 4.05),
    Tile("bf16",     128, 256, 1, (3,),   2.63, 2.63),
    Tile("bf16",     128, 128, 2, (5,),   4.50, 4.50),
    Tile("bf16",     144, 128, 1, (6,),   2.94, 2.94),
    Tile("bf16",     144, 128, 2, (4,),   4.83, 4.83),
    Tile("bf16",     160, 128, 1, (5,),   3.17, 3.17),
    Tile("bf16",     160, 128, 2, (4,),   5.34, 5.34),
    Tile("bf16",     176, 128, 1, (4,),   3.33, 3.33),
    Tile("bf16",     176, 128, 2, (4,),   5.74, 5.74),
    Tile("bf16",     192, 128, 1, (4,),   3.59, 3.59),
    Tile("bf16",     192, 128, 2, (4,),   6.29, 6.29),
    Tile("bf16",     208, 128, 2, (3,),   6.79, 6.79),
    Tile("bf16",     224, 128, 2, (3,),   7.32, 7.32),
    Tile("bf16",     240, 128, 2, (3,),   7.80, 7.80),
    Tile("bf16",     256, 128, 2, (3,),   8.29, 8.29),
    Tile("fp8",       32, 512, 1, (3,),   1.19, 1.19),
    Tile("fp8",       32, 256, 1, (4, 4), 1.23, 1.07),
    Tile("fp8",       48, 512, 1, (3,),   1.19, 1.19),
    Tile("fp8",       48, 256, 1, (4, 4), 1.27, 1.07),
    Tile("fp8",       64, 512, 1, (3,),   1.37, 1.37),
    Tile("fp8",       64, 256, 1, (4, 4), 1.36, 1.19),
    Tile("fp8",       80, 256, 1, (5,),   1.51, 1.51),
    Tile("fp8",       80, 256, 2, (4,),   2.65, 2.65),
    Tile("fp8",       96, 256, 1, (5,),   1.66, 1.66),
    Tile("fp8",       96, 256, 2, (4,),   2.88, 2.88),
    Tile("fp8",      112, 256, 1, (5,),   1.80, 1.80),
    Tile("fp8",      112, 256, 2, (4,),   3.21, 3.21),
    Tile("fp8",      128, 256, 1, (5,),   2.07, 2.07),
    Tile("fp8",      128, 256, 2, (4,),   3.47, 3.47),
    Tile("fp8",      144, 256, 1, (4,),   2.32, 2.32),
    Tile("fp8",      144, 128, 2, (5,),   3.71, 3.71),
    Tile("fp8",      160, 256, 1, (4,),   2.48, 2.48),
    Tile("fp8",      160, 128, 2, (5,),   3.99, 3.99),
    Tile("fp8",      176, 128, 2, (5,),   4.55, 4.55),
    Tile("fp8",      192, 128, 2, (5,),   5.02, 5.02),
    Tile("fp8",      224, 128, 2, (5,),   5.05, 5.05),
    Tile("fp8_fast",  32, 512, 1, (3,),   1.21, 1.21),
    Tile("fp8_fast",  32, 256, 1, (4, 4), 1.24, 1.10),
    Tile("fp8_fast",  48, 512, 1, (3,),   1.20, 1.20),
    Tile("fp8_fast",  48, 256, 1, (4, 4), 1.44, 1.12),
    Tile("fp8_fast",  64, 512, 1, (3,),   1.19, 1.19),
    Tile("fp8_fast",  64, 256, 1, (4, 4), 1.20, 1.13),
    Tile("fp8_fast",  80, 512, 1, (3,),   1.29, 1.29),
    Tile("fp8_fast",  80, 256, 1, (4,),   1.27, 1.27),
    Tile("fp8_fast",  80, 256, 2, (4,),   2.42, 2.42),
    Tile("fp8_fast",  96, 512, 1, (3,),   1.35, 1.35),
    Tile("fp8_fast",  96, 256, 1, (4, 3), 1.33, 1.24),
    Tile("fp8_fast",  96, 256, 2, (4,),   2.47, 2.47),
    Tile("fp8_fast", 112, 256, 1, (4,),   1.45, 1.45),
    Tile("fp8_fast", 112, 256, 2, (4,),   2.64, 2.64),
    Tile("fp8_fast", 128, 256, 1, (4,),   1.53, 1.53),
    Tile("fp8_fast", 128, 256, 2, (4,),   2.77, 2.77),
    Tile("fp8_fast", 144, 256, 1, (4,),   1.66, 1.66),
    Tile("fp8_fast", 144, 256, 2, (4,),   2.90, 2.90),
    Tile("fp8_fast", 160, 256, 1, (4,),   1.74, 1.74),
    Tile("fp8_fast", 160, 256, 2, (3,),   3.05, 3.05),
    Tile("fp8_fast", 176, 256, 1, (4,),   1.88, 1.88),
    Tile("fp8_fast", 176, 256, 2, (3,),   3.19, 3.19),
    Tile("fp8_fast", 192, 256, 1, (4,),   2.08, 2.08),
    Tile("fp8_fast", 192, 256, 2, (3,),   3.46, 3.46),
    Tile("fp8_fast", 208, 256, 1, (3,),   2.13, 2.13),
    Tile("fp8_fast", 208, 256, 2, (3,),   3.59, 3.59),
    Tile("fp8_fast", 224, 256, 1, (3,),   2.24, 2.24),
    Tile("fp8_fast", 224, 256, 2, (3,),   3.83, 3.83),
    Tile("fp8_fast", 240, 256, 1, (3,),   2.39, 2.39),
    Tile("fp8_fast", 240, 128, 2, (5,),   4.15, 4.15),
    Tile("fp8_fast", 256, 256, 1, (3,),   2.51, 2.51),
    Tile("fp8_fast", 256, 128, 2, (5,),   4.39, 4.39),
)  # fmt: skip
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 16)
_LOW_TILE = 16  # tokens. Two such tiles lose to one of twice the height

_LONG, _L2_BYTES = 300, 25e6  # the call that lowers the clock most, and what L2 holds of x
_CUBLAS, _CUBLAS_ROWS = Config(route="library"), 128  # and the height of its tiles

# "By size" is for each token of each warpgroup.
COSTS = SimpleNamespace(
    launch=2.27,
    looping=0.352,  # where a tile has several steps. One step compiles to straight code
    store=0.00547,  # by size
    first_step=0.799,  # for 1024 of K: nothing overlaps its loads
    weights_per_microsecond=6.99e6,  # out of memory
    latency=0.241,  # the share by which reading takes longer, over how far an SM's rings reach ahead
    second_multiply=0.3,  # for 1024 of K, in each warpgroup
    second_term=1 / 56,  # for 1024 of K, by size
    # A busy chip lowers its clock, and more so in a long call.
    busy=0.142,
    busy_and_long=0.211,
    # Handing accumulators over: once, then for each program that hands over to the same one.
    fixup=0.542,
    fixup_by_size=0.00495,
    partner=0.0494,
    partner_by_size=0.00281,
    # Runs that straddle tiles have two ends, and read different parts of x, which L2 may not hold together.
    straddle_by_size=0.00551,
    l2_misses=0.00856,
    # Nor do their SMs share trips to L2, as those that read the same part at once do. This goes by the square of the
    # rate at which a tile takes x.
    apart=2.16e-5,
    # The pass over x.
    pass_launch=0.523,
    pass_element=1.11e-6,
    pass_row=0.121,  # for 1024 of K, where FP8 has one program for a row
    # The route through cuBLAS. All but the first are for each column of x.
    cublas=6.85,
    cublas_product=1.63e-9,
    cublas_weight=2.86e-7,
    cublas_x=7.6e-7,
    cublas_last_wave=0.00121,  # which is seldom full
)


def _cublas_time(problem: Problem, costs: SimpleNamespace) -> float:
    m, n = round_up(problem.m, _CUBLAS_ROWS), problem.n
    column = costs.cublas_product * m * n + costs.cublas_weight * n + costs.cublas_x * m + costs.cublas_last_wave
    return costs.cublas + column * problem.k


def _count(tile: Tile, problem: Problem) -> int:
    return cdiv(size_class(problem.m), tile.block_m) * cdiv(problem.n, tile.groups * TILE_ROWS)


def _call_time(loop: float, busy: float, ahead: float, tile: Tile, problem: Problem, costs: SimpleNamespace) -> float:
    """The launch, the pass over x, and a loop that keeps that share of the chip busy and reads so far ahead."""
    m, n, k = size_class(problem.m), problem.n, problem.k
    loop *= 1 + busy**2 * (costs.busy + costs.busy_and_long * min(loop / _LONG, 1))
    read = n * k / costs.weights_per_microsecond * (1 + costs.latency / ahead)
    time = math.hypot(loop**2, read**2) ** 0.5  # the longer, or a little more
    if not takes_x_as_it_is(problem):
        time += costs.pass_launch + costs.pass_element * m * k + costs.pass_row * k / 1024 * (tile.route == "fp8")
    return costs.launch + time


def estimate(
    config: Config, tile: Tile | None, problem: Problem, target: Target, costs: SimpleNamespace = COSTS
) -> float:
    if tile is None:
        return _cublas_time(problem, costs)
    m, k, size = size_class(problem.m), problem.k, tile.block_m * tile.groups
    grid = grid_of(config, problem, target, cdiv(m, tile.block_m))
    work, thousands = grid.partition, config.block_k / 1024
    left = work.length * work.stream_k_programs + work.longer  # steps after the waves
    resident = cdiv(grid.programs, target.units)  # also in the last run, whose programs may be on the same SMs
    extra = (passes.terms(problem) - 1) * size * costs.second_term
    if tile.route not in FP8_ROUTES and not problem.weight_kind.moderate_scales:
        extra += costs.second_multiply * tile.groups
    alone, shared, x_bytes = tile.alone + extra, tile.shared + extra, 1 if tile.route in FP8_ROUTES else 2

    step = thousands * max(alone, resident * shared)
    run = cdiv(left, work.stream_k_programs) * step
    loop = work.waves * grid.steps * step + run
    busy = min((work.waves * grid.programs * grid.steps + left) * thousands * shared / target.units / loop, 1)
    time = costs.first_step * thousands + costs.looping * (grid.steps > 1)
    time += costs.store * size * resident * (work.waves + bool(left))
    if left and (pieces := work.stream_k_programs * grid.steps / left) != 1:
        time += costs.fixup + costs.fixup_by_size * size * resident
        time += (costs.partner + costs.partner_by_size * size) * max(pieces - 1, 0)
        if not pieces.is_integer():
            time += costs.straddle_by_size * size * resident
            loop += costs.l2_misses * run * min(m * k * x_bytes / _L2_BYTES, 1)
            loop += costs.apart * run * (x_bytes * tile.block_m / shared) ** 2
    ahead = config.stages * thousands * tile.groups * resident  # in 1024s of K, over all warpgroups
    return time + _call_time(loop, busy, ahead, tile, problem, costs)


def _lower_bound(tile: Tile, problem: Problem, target: Target) -> float:
    """No partition's estimate is less than with the work spread evenly over the SMs, and no fixup."""
    loop = _count(tile, problem) * problem.k / 1024 * tile.shared / target.units
    return _call_time(loop, 1, math.inf, tile, problem, COSTS)


def _configs(tile: Tile, problem: Problem, target: Target) -> Iterator[Config]:
    """Each way to partition the tiles, with as many programs on an SM as the grid needs."""
    if tile.block_m <= _LOW_TILE and problem.m > tile.block_m:
        return
    tiles = _count(tile, problem)
    choices = sorted({min(splits, cdiv(problem.k, tile.block_k)) for splits in _SPLITS})
    for resident, own in groupby(choices, lambda splits: min(cdiv(tiles * splits, target.units), len(tile.stages))):
        config = Config(
            route=tile.route,
            block_m=tile.block_m,
            block_k=tile.block_k,
            groups=tile.groups,
            stages=tile.stages[resident - 1],
            resident=resident,
        )
        if problem.transposed and tile.groups > 1:
            config = for_transposed(config)
        config = config._replace(stages=max(min(most_stages(config, problem), config.stages), 1))
        for splits in () if why_illegal(config, problem, target) else own:
            yield config._replace(splits=splits)
            if splits > 1 and tiles > target.units * resident:
                yield config._replace(splits=splits, held_waves=1)


def options(problem: Problem, target: Target) -> dict[Config, Tile | None]:
    """The configs that the heuristic weighs, each with its tile. The route through cuBLAS has none."""
    tiled = {config: tile for tile in TILES for config in _configs(tile, problem, target)}
    return {**tiled} if why_illegal(_CUBLAS, problem, target) else {**tiled, _CUBLAS: None}


def default_config(problem: Problem, target: Target) -> Config:
    """The option with the least estimate. Weighing them all would take milliseconds for each size class."""
    if problem.stack and problem.stack.offsets:
        return expert_tiles.default_config(problem, problem.stack, target)
    times = {} if why_illegal(_CUBLAS, problem, target) else {_CUBLAS: _cublas_time(problem, COSTS)}
    for bound, tile in sorted((_lower_bound(tile, problem, target), tile) for tile in TILES):
        if bound >= min(times.values(), default=math.inf):
            break
        times |= {config: estimate(config, tile, problem, target) for config in _configs(tile, problem, target)}
    return min(times, key=times.__getitem__)
