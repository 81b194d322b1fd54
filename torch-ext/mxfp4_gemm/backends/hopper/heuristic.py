"""Hopper's heuristic: it estimates the time of each tile and split, and takes the least.

Times are in microseconds. The constants were fitted to measurements of an H100 80GB HBM3, with a cold cache.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...formats.sizes import cdiv, next_power_of_two, size_class
from ...formats.tiled import TILE_ROWS
from ...spec.plan import Target
from ...spec.problem import Problem
from .. import passes
from . import fp8
from .config import Config, head_columns, most_stages, takes_x_as_it_is, why_illegal


class Tile(NamedTuple):
    route: str
    block_m: int
    block_k: int
    groups: int
    most_resident: int
    # One program's time for 1024 of K: with an SM to itself, and its share of an SM that others keep busy.
    alone: float
    shared: float


TILES = (
    Tile("bf16", 8, 256, 1, 4, 1.72, 1.44),
    Tile("bf16", 16, 256, 1, 4, 1.72, 1.32),
    Tile("bf16", 32, 128, 1, 4, 3.30, 1.39),
    Tile("bf16", 32, 256, 1, 3, 1.84, 1.45),
    Tile("bf16", 32, 256, 2, 2, 2.29, 2.95),
    Tile("bf16", 64, 256, 1, 1, 2.10, 2.10),
    Tile("bf16", 64, 128, 1, 3, 2.54, 2.09),
    Tile("bf16", 64, 256, 2, 1, 3.71, 3.71),
    Tile("bf16", 128, 128, 1, 2, 2.76, 3.30),
    Tile("bf16", 128, 128, 2, 1, 5.89, 5.89),
    Tile("bf16", 256, 128, 1, 1, 5.92, 5.92),
    Tile("bf16", 256, 128, 2, 1, 10.29, 10.29),
    Tile("fp8", 32, 256, 1, 3, 1.29, 1.17),
    Tile("fp8", 64, 256, 1, 2, 1.61, 1.36),
    Tile("fp8", 64, 256, 2, 1, 2.84, 2.84),
    Tile("fp8", 128, 128, 1, 2, 2.77, 2.23),
    Tile("fp8", 128, 256, 1, 1, 2.15, 2.15),
    Tile("fp8", 128, 256, 2, 1, 4.00, 4.00),
)
_WEIGHTS_PER_MICROSECOND = 3.043e6 * 32 / 17  # out of memory
_TAIL, _LAUNCH = 0.59, 1.0  # a wave with one group over a wave with two, and the gap before it
_MOST_PARTIALS = 48e6  # fp32 elements
_SECOND_MULTIPLY, _SECOND_PLANE = 0.329, 1 / 56  # for 1024 of K: for each group, and for each token of each group
_WAVE, _STORE = 2.026, 0.005  # a wave's start and end, and the results of each token of each group
_IDLE_GAIN = 0.162  # idle SMs leave the others more power and more of L2
_REDUCE, _REDUCE_ELEMENT = 0.409, 1.996e-6
_STAGE = 0.961
_NARROW, _NARROW_ELEMENT, _NARROW_1024 = 1.239, 0.817e-6, 0.231  # the last for each 1024 of one row
_LIBRARY, _LIBRARY_PRODUCT, _LIBRARY_WEIGHT, _LIBRARY_X = 8.05, 1.599e-9, 0.566e-6, 0.379e-6
_ONE_FACTOR, _RESCALE = 0.9, 2  # cuBLAS's time with one factor over that with many, and the pass that it then needs


def _tiles(tile: Tile, problem: Problem) -> int:
    return cdiv(size_class(problem.m), tile.block_m) * cdiv(problem.n, tile.groups * TILE_ROWS)


def _time(config: Config, tile: Tile, problem: Problem, target: Target) -> float:
    m, n, k = size_class(problem.m), problem.n, problem.k
    span = passes.span_of(problem, config.splits, config.block_k)
    splits = cdiv(k, span)
    programs = _tiles(tile, problem) * splits
    per_unit: float = cdiv(programs, target.units)
    # Scales that were not inspected, or are not small, take a second multiplication.
    extra = _SECOND_MULTIPLY * tile.groups if tile.route == "bf16" and not problem.weight_info.small_scales else 0
    extra += (passes.planes(problem) - 1) * tile.groups * tile.block_m * _SECOND_PLANE

    def wave(count: int) -> float:
        loop = span / 1024 * max(tile.alone + extra, count * (tile.shared + extra))
        return _WAVE + _STORE * tile.block_m * tile.groups * count + loop if count else 0

    waves, rest = divmod(int(per_unit), config.resident)
    arithmetic = waves * wave(config.resident) + wave(rest)
    if config.tail and head_columns(config, m, n, target) * 2 * TILE_ROWS < n:
        arithmetic -= (1 - _TAIL) * wave(1) - _LAUNCH
        per_unit -= 0.5
    arithmetic *= 1 - _IDLE_GAIN + _IDLE_GAIN * programs / target.units / per_unit
    time = (arithmetic**4 + (n * k / _WEIGHTS_PER_MICROSECOND) ** 4) ** 0.25
    if splits > 1:
        time += _REDUCE + _REDUCE_ELEMENT * splits * m * n
    if tile.route == "fp8":
        return time + _NARROW + _NARROW_ELEMENT * m * k + _NARROW_1024 * k / 1024
    return time if takes_x_as_it_is(problem) else time + _STAGE


def _library_time(problem: Problem) -> float:
    m, n, k = size_class(problem.m), problem.n, problem.k
    product = _LIBRARY_PRODUCT * m * n * k
    passes_around = _LIBRARY + _LIBRARY_WEIGHT * n * k + _LIBRARY_X * m * k
    return passes_around + (_ONE_FACTOR * product + _RESCALE if fp8.shares_factors(problem) else product)


def _fitted(tile: Tile, splits: int, problem: Problem, target: Target) -> Config | None:
    """The tile with as many programs on an SM as the grid needs, and as deep a ring as then fits."""
    programs = _tiles(tile, problem) * cdiv(problem.k, passes.span_of(problem, splits, tile.block_k))
    # A short K is best taken in one step.
    depths = (max(next_power_of_two(problem.k), 128), tile.block_k) if problem.k <= 512 else (tile.block_k,)
    for resident in range(min(cdiv(programs, target.units), tile.most_resident), 0, -1):
        for block_k in depths:
            config = Config(
                route=tile.route,
                block_m=tile.block_m,
                block_k=block_k,
                groups=tile.groups,
                splits=splits,
                resident=resident,
            )
            config = config._replace(stages=min(most_stages(config, problem), 8 if tile.block_m <= 32 else 6))
            if why_illegal(config, problem, target) is None:
                with_tail = config._replace(tail=programs > target.units)
                return with_tail if why_illegal(with_tail, problem, target) is None else config
    return None


def _estimates(problem: Problem, target: Target) -> Iterator[tuple[float, Config]]:
    m = size_class(problem.m)
    most_splits = 1 if problem.forced_span else min(problem.k // 512, 1024 // m, int(_MOST_PARTIALS // (m * problem.n)))
    for tile in TILES:
        filling = (per_unit * target.units // _tiles(tile, problem) for per_unit in (0, 1, 2))
        for splits in sorted({max(min(count, most_splits, 64), 1) for count in filling}):
            if config := _fitted(tile, splits, problem, target):
                yield _time(config, tile, problem, target), config
    if why_illegal(Config(route="library"), problem, target) is None:
        yield _library_time(problem), Config(route="library")


def default_config(problem: Problem, target: Target) -> Config:
    return min(_estimates(problem, target))[1]


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    for _, config in sorted(_estimates(problem, target))[:8]:
        yield config
        if config.route != "library" and config.stages > 3:
            yield config._replace(stages=config.stages // 2 + 1)
        if config.tail:
            yield config._replace(tail=False)
