"""The portable backend's configs: which are legal, the heuristic, and what the tuner tries."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ...formats.mxfp4 import BLOCK
from ...formats.sizes import cdiv, next_power_of_two
from ...formats.tiled import TILE_K
from ...spec.plan import Target
from ...spec.problem import Problem
from .. import passes
from .chips import chip_of


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    splits: int
    warps: int
    stages: int


def _shared_bytes(config: Config, problem: Problem) -> int:
    """Triton holds the steps that it has fetched ahead, and may pass one decoded operand between warps."""
    x, weights = 2 * config.block_m * passes.planes(problem), config.block_n // 2
    step = config.block_k * (x + weights) + config.block_k // BLOCK * config.block_n
    return max(config.stages - 1, 1) * step + config.block_k * weights


def fitted(config: Config, problem: Problem, target: Target) -> Config:
    """As it runs: with steps no shorter than a prepared tile, and with as many of its stages as fit."""
    config = config._replace(block_k=max(config.block_k, TILE_K))
    while config.stages > 2 and _shared_bytes(config, problem) > chip_of(target).shared_bytes:
        config = config._replace(stages=config.stages - 1)
    return config


def why_illegal(config: Config, problem: Problem, target: Target) -> str | None:
    block_m, block_n, block_k, splits, warps, stages = config
    if block_m not in (8, 16, 32, 64, 128) or block_n not in (16, 32, 64, 128, 256):
        return "block_m must be a power of two from 8 to 128, and block_n from 16 to 256"
    if block_k not in (64, 128, 256, 512):
        return "block_k must be 64, 128, 256 or 512"
    if warps not in (2, 4, 8) or not 1 <= stages <= 6 or not 1 <= splits <= 64:
        return "warps must be 2, 4 or 8, stages 1 to 6, and splits 1 to 64"
    if _shared_bytes(fitted(config, problem, target), problem) > chip_of(target).shared_bytes:
        return "the tiles do not fit in shared memory"
    return None


def default_config(problem: Problem, target: Target) -> Config:
    block_m = min(max(next_power_of_two(problem.m), 16), 128 // passes.planes(problem))
    block_n, block_k = (64, 256) if block_m <= 16 else (128, 128)
    tiles = cdiv(next_power_of_two(problem.m), block_m) * cdiv(problem.n, block_n)
    splits = max(1, min(2 * target.units // tiles, problem.k // 1024, 16))
    return Config(
        block_m=block_m, block_n=block_n, block_k=block_k, splits=splits, warps=8 if block_m == 128 else 4, stages=3
    )


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    default = default_config(problem, target)
    splits = {max(default.splits // 2, 1), default.splits, min(2 * default.splits, cdiv(problem.k, 512))}
    rows = {default.block_m, max(default.block_m // 2, 16)}
    return itertools.starmap(Config, itertools.product(rows, (32, 64, 128), (128, 256), splits, (4, 8), (2, 3, 4)))
