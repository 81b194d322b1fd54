"""Hopper's heuristic: it estimates the time of each tile and each way to partition it, and takes the least.

Times are in microseconds. The constants are least-squares fits to about 4,700 timings on an H100 80GB HBM3, with a cold
cache and a plain kernel before each call. Most have 17 to 512 rows. On layers that a fit has not seen, its choice takes
1% longer than the fastest that was timed, and at worst 22%, with a small N.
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


TILES = (
    Tile("mma",        8, 512, 1, (3, 2), 1.13, 0.99),
    Tile("mma",       16, 512, 1, (3, 2), 1.28, 1.19),
    Tile("bf16",      16, 256, 1, (4,),   1.48, 1.48),
    Tile("bf16",      32, 512, 1, (3,),   1.40, 1.40),
    Tile("bf16",      32, 256, 1, (4, 4), 1.68, 1.24),
    Tile("bf16",      48, 512, 1, (3,),   1.54, 1.54),
    Tile("bf16",      48, 256, 1, (4, 3), 1.88, 1.41),
    Tile("bf16",      64, 256, 1, (4,),   2.03, 2.03),
    Tile("bf16",      64, 256, 2, (4,),   3.18, 3.18),
    Tile("bf16",      80, 256, 1, (4,),   2.22, 2.22),
    Tile("bf16",      80, 256, 2, (3,),   3.57, 3.57),
    Tile("bf16",      96, 256, 1, (3,),   2.37, 2.37),
    Tile("bf16",      96, 256, 2, (3,),   3.90, 3.90),
    Tile("bf16",     112, 256, 1, (3,),   2.63, 2.63),
    Tile("bf16",     112, 256, 2, (3,),   4.32, 4.32),
    Tile("bf16",     128, 256, 1, (3,),   2.83, 2.83),
    Tile("bf16",     128, 128, 2, (5,),   4.77, 4.77),
    Tile("bf16",     144, 128, 1, (6,),   3.18, 3.18),
    Tile("bf16",     144, 128, 2, (4,),   5.14, 5.14),
    Tile("bf16",     160, 128, 1, (5,),   3.59, 3.59),
    Tile("bf16",     160, 128, 2, (4,),   5.70, 5.70),
    Tile("bf16",     176, 128, 2, (4,),   6.11, 6.11),
    Tile("bf16",     192, 128, 2, (4,),   6.70, 6.70),
    Tile("bf16",     208, 128, 2, (3,),   7.21, 7.21),
    Tile("bf16",     224, 128, 2, (3,),   7.81, 7.81),
    Tile("bf16",     240, 128, 2, (3,),   8.27, 8.27),
    Tile("bf16",     256, 128, 2, (3,),   8.82, 8.82),
    Tile("fp8",       32, 512, 1, (3,),   1.17, 1.17),
    Tile("fp8",       32, 256, 1, (4, 4), 1.45, 1.04),
    Tile("fp8",       48, 512, 1, (3,),   1.30, 1.30),
    Tile("fp8",       48, 256, 1, (4, 4), 1.50, 1.15),
    Tile("fp8",       64, 512, 1, (3,),   1.46, 1.46),
    Tile("fp8",       64, 256, 1, (4, 4), 1.57, 1.28),
    Tile("fp8",       80, 256, 2, (4,),   2.79, 2.79),
    Tile("fp8",       96, 256, 1, (5,),   1.70, 1.70),
    Tile("fp8",       96, 256, 2, (4,),   3.06, 3.06),
    Tile("fp8",      112, 256, 1, (5,),   1.89, 1.89),
    Tile("fp8",      112, 256, 2, (4,),   3.40, 3.40),
    Tile("fp8",      128, 256, 1, (5,),   2.14, 2.14),
    Tile("fp8",      128, 256, 2, (4,),   3.66, 3.66),
    Tile("fp8",      144, 128, 2, (5,),   3.95, 3.95),
    Tile("fp8",      160, 128, 2, (5,),   4.31, 4.31),
    Tile("fp8",      192, 128, 2, (5,),   5.44, 5.44),
    Tile("fp8_fast",  32, 512, 1, (3,),   1.29, 1.29),
    Tile("fp8_fast",  32, 256, 1, (4, 4), 1.50, 1.13),
    Tile("fp8_fast",  48, 512, 1, (3,),   1.31, 1.31),
    Tile("fp8_fast",  48, 256, 1, (4, 4), 1.58, 1.15),
    Tile("fp8_fast",  64, 512, 1, (3,),   1.36, 1.36),
    Tile("fp8_fast",  64, 256, 1, (4, 4), 1.53, 1.23),
    Tile("fp8_fast",  80, 256, 2, (4,),   2.63, 2.63),
    Tile("fp8_fast",  96, 256, 1, (4, 3), 1.58, 1.49),
    Tile("fp8_fast",  96, 256, 2, (4,),   2.72, 2.72),
    Tile("fp8_fast", 112, 256, 2, (4,),   2.92, 2.92),
    Tile("fp8_fast", 128, 256, 1, (4,),   1.75, 1.75),
    Tile("fp8_fast", 128, 256, 2, (4,),   3.09, 3.09),
    Tile("fp8_fast", 144, 256, 1, (4,),   1.91, 1.91),
    Tile("fp8_fast", 144, 256, 2, (4,),   3.22, 3.22),
    Tile("fp8_fast", 160, 256, 1, (4,),   2.05, 2.05),
    Tile("fp8_fast", 160, 256, 2, (3,),   3.50, 3.50),
    Tile("fp8_fast", 176, 256, 2, (3,),   3.71, 3.71),
    Tile("fp8_fast", 192, 256, 1, (4,),   2.34, 2.34),
    Tile("fp8_fast", 192, 256, 2, (3,),   4.00, 4.00),
    Tile("fp8_fast", 208, 256, 2, (3,),   4.18, 4.18),
    Tile("fp8_fast", 224, 256, 2, (3,),   4.43, 4.43),
    Tile("fp8_fast", 240, 128, 2, (5,),   4.67, 4.67),
    Tile("fp8_fast", 256, 128, 2, (5,),   4.90, 4.90),
)  # fmt: skip
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 16)
_LOW_TILE = 16  # tokens. Two such tiles lose to one of twice the height

_LONG, _L2_BYTES = 300, 25e6  # the call that lowers the clock most, and what L2 holds of x
_CUBLAS, _CUBLAS_ROWS = Config(route="library"), 128  # and the height of its tiles

# "By size" is for each token of each warpgroup.
COSTS = SimpleNamespace(
    launch=2.33,
    store=0.00428,  # by size
    first_step=1.25,  # for 1024 of K: nothing overlaps its loads
    weights_per_microsecond=6.07e6,  # out of memory
    second_multiply=0.3,  # for 1024 of K, in each warpgroup
    second_term=1 / 56,  # for 1024 of K, by size
    # A busy chip lowers its clock, and more so in a long call.
    busy=0.0959,
    busy_and_long=0.191,
    # Handing accumulators over: once, then for each program that hands over to the same one.
    fixup=0.594,
    fixup_by_size=0.00463,
    partner=0.131,
    partner_by_size=0.00277,
    # Runs that straddle tiles have two ends, and read different parts of x, which L2 may not hold together.
    straddle_by_size=0.00472,
    l2_misses=0.0199,
    # Nor do their SMs share trips to L2, as those that read the same part at once do. This goes by the square of the
    # rate at which a tile takes x.
    apart=2.01e-5,
    # The pass over x.
    pass_launch=0.406,
    pass_element=9.47e-7,
    pass_row=0.111,  # for 1024 of K, where FP8 has one program for a row
    # The route through cuBLAS. All but the first are for each column of x.
    cublas=8.37,
    cublas_product=1.64e-9,
    cublas_weight=3.22e-7,
    cublas_x=7.52e-7,
    cublas_last_wave=0.000498,  # which is seldom full
)


def _cublas_time(problem: Problem, costs: SimpleNamespace) -> float:
    m, n = round_up(problem.m, _CUBLAS_ROWS), problem.n
    column = costs.cublas_product * m * n + costs.cublas_weight * n + costs.cublas_x * m + costs.cublas_last_wave
    return costs.cublas + column * problem.k


def _count(tile: Tile, problem: Problem) -> int:
    return cdiv(size_class(problem.m), tile.block_m) * cdiv(problem.n, tile.groups * TILE_ROWS)


def _call_time(loop: float, busy: float, tile: Tile, problem: Problem, costs: SimpleNamespace) -> float:
    """The launch, the pass over x, and a loop that keeps that share of the chip busy."""
    m, n, k = size_class(problem.m), problem.n, problem.k
    loop *= 1 + busy**2 * (costs.busy + costs.busy_and_long * min(loop / _LONG, 1))
    time = math.hypot(loop**2, (n * k / costs.weights_per_microsecond) ** 2) ** 0.5  # the longer, or a little more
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
    resident, sharing = cdiv(grid.programs, target.units), cdiv(work.stream_k_programs, target.units)
    extra = (passes.terms(problem) - 1) * size * costs.second_term
    if tile.route not in FP8_ROUTES and not problem.weight_kind.moderate_scales:
        extra += costs.second_multiply * tile.groups
    alone, shared, x_bytes = tile.alone + extra, tile.shared + extra, 1 if tile.route in FP8_ROUTES else 2

    run = cdiv(left, work.stream_k_programs) * thousands * max(alone, sharing * shared)
    loop = work.waves * grid.steps * thousands * max(alone, resident * shared) + run
    busy = min((work.waves * grid.programs * grid.steps + left) * thousands * shared / target.units / loop, 1)
    time = costs.first_step * thousands + costs.store * size * resident * (work.waves + bool(left))
    if left and (pieces := work.stream_k_programs * grid.steps / left) != 1:
        time += costs.fixup + costs.fixup_by_size * size * sharing
        time += (costs.partner + costs.partner_by_size * size) * max(pieces - 1, 0)
        if not pieces.is_integer():
            time += costs.straddle_by_size * size * sharing
            loop += costs.l2_misses * run * min(m * k * x_bytes / _L2_BYTES, 1)
            loop += costs.apart * run * (x_bytes * tile.block_m / shared) ** 2
    return time + _call_time(loop, busy, tile, problem, costs)


def _lower_bound(tile: Tile, problem: Problem, target: Target) -> float:
    """No partition's estimate is less than with the work spread evenly over the SMs, and no fixup."""
    return _call_time(_count(tile, problem) * problem.k / 1024 * tile.shared / target.units, 1, tile, problem, COSTS)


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
