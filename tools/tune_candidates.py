"""The configs that the tuner tries on each backend."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import tune_table
from mxfp4_gemm import backends
from mxfp4_gemm.backends import cdna4, hopper, portable
from mxfp4_gemm.backends.hopper import expert_tiles, heuristic
from mxfp4_gemm.backends.hopper.config import grid_of
from mxfp4_gemm.backends.stand_ins import stand_in
from mxfp4_gemm.formats.sizes import cdiv, next_power_of_two
from mxfp4_gemm.runtime import planning
from mxfp4_gemm.spec.plan import Target
from mxfp4_gemm.spec.problem import Problem

_CDNA4_TILES, _HOPPER_CONFIGS = 5, 12  # the best by estimate
_SHORTEST_SPLIT = 512  # of K
_TALLEST_SIDE = 128  # of the portable backend's tiles, that is a power of two
_FEWEST_VENDOR_ROWS = 128  # with which the portable backend tries the vendor's GEMM


def _splits_around(splits: int, problem: Problem) -> list[int]:
    return sorted({max(splits // 2, 1), splits, min(2 * splits, cdiv(problem.k, _SHORTEST_SPLIT))})


def _cdna4(problem: Problem, target: Target) -> Iterator[cdna4.Config]:
    for config in cdna4.ranked(problem, target)[:_CDNA4_TILES]:
        for splits, stages, waves in itertools.product(_splits_around(config.splits, problem), (2, 3), (0, 1)):
            yield config._replace(splits=splits, stages=stages, waves_per_eu=waves)
        yield config._replace(warps=8)
        yield config._replace(mfma=32)
        yield config._replace(group=8)
        yield config._replace(block_k=2 * config.block_k)
        yield config._replace(stream_weights=not config.stream_weights)


def distinct_on_hopper(problem: Problem, target: Target) -> list[hopper.Config]:
    """Of the configs that the heuristic weighs, those that launch different work, the fastest by estimate first."""
    options = heuristic.options(problem, target)
    distinct: dict[object, hopper.Config] = {}
    for config in sorted(options, key=lambda config: heuristic.estimate(config, options[config], problem, target)):
        grid = grid_of(config, problem, target, cdiv(problem.m, config.block_m))
        distinct.setdefault((config._replace(splits=1, held_waves=0), grid.partition), config)
    return list(distinct.values())


def _hopper(problem: Problem, target: Target) -> Iterator[hopper.Config]:
    if not problem.stack:
        yield from distinct_on_hopper(problem, target)[:_HOPPER_CONFIGS]
        return
    default = hopper.default_config(problem, target)
    yield from (default._replace(splits=splits) for splits in _splits_around(default.splits, problem))
    yield from (choice.config._replace(splits=default.splits) for choice in expert_tiles.CHOICES)


def _portable(problem: Problem, target: Target) -> Iterator[portable.Config]:
    default = portable.default_config(problem, target)
    if problem.m >= _FEWEST_VENDOR_ROWS:
        yield default._replace(library=True)
    side = next_power_of_two(default.block_m)
    rows = {default.block_m, min(2 * side, _TALLEST_SIDE) if problem.m > side else max(side // 2, 8)}
    sizes = itertools.product(rows, (64, 128, 256), (128, 256), _splits_around(default.splits, problem))
    for (block_m, block_n, block_k, splits), warps, stages in itertools.product(sizes, (4, 8), (2, 3, 4)):
        tile = default._replace(block_m=block_m, block_n=block_n, block_k=block_k, library=False)
        yield tile._replace(splits=splits, warps=warps, stages=stages)


BY_BACKEND = {"cdna4": _cdna4, "hopper": _hopper, "portable": _portable}


def legal_configs(problem: Problem, target: Target) -> list[Any]:
    """Each once. The first is what the package uses without a user's table."""
    backend, like = backends.module_of(target), stand_in(problem, target)
    with tune_table.in_force({}):
        configs = [planning.choose_config(problem, target)]
    if problem.stack:  # the heuristic can only guess how many rows each expert has
        configs += (
            backend.default_config(dataclasses.replace(like, m=m), target) for m in (cdiv(like.m, 2), 2 * like.m)
        )
    configs += BY_BACKEND[target.backend](like, target)
    return [config for config in dict.fromkeys(configs) if backend.why_illegal(config, problem, target) is None]
