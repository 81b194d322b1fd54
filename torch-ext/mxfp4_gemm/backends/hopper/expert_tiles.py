"""Hopper's heuristic for experts: a tile for each range of their mean rows.

An expert's last tile runs at a height that fits it, so the tile only has to suit most of them. The ranges are where
each was the fastest on an H100 80GB HBM3, in whole layers of six models with uneven routing.
"""

import math
from typing import NamedTuple

from ...formats.sizes import cdiv, size_class
from ...formats.tiled import TILE_K, TILE_ROWS
from ...spec.plan import Target
from ...spec.problem import Problem, Stack
from . import few_tokens
from .config import FP8_ROUTES, LONGEST_PANEL_K, MOST_SPLITS, Config, for_transposed, why_illegal


class Choice(NamedTuple):
    config: Config
    least_rows: int
    least_k: int = 0


_LONG_K = LONGEST_PANEL_K + 1
# The first that applies, and is legal, is taken. The tallest tiles have no registers left for a panel.
CHOICES = (
    Choice(Config(route="fp8_fast", block_m=192, block_k=256, groups=2, stages=3), least_rows=100),
    Choice(Config(route="fp8_fast", block_m=128, block_k=256, groups=2, stages=4), least_rows=56),
    Choice(Config(route="fp8_fast", block_m=96, block_k=256, groups=2, stages=4), least_rows=36),
    Choice(Config(route="fp8_fast", block_m=64, block_k=256, groups=2, stages=3, resident=2), least_rows=16),
    Choice(Config(route="fp8_fast", block_m=32, block_k=256, stages=4, resident=2), least_rows=6),
    Choice(Config(route="fp8", block_m=192, block_k=128, groups=2, stages=5), least_rows=150, least_k=_LONG_K),
    Choice(Config(route="fp8", block_m=128, block_k=256, groups=2, stages=4), least_rows=56),
    Choice(Config(route="bf16", block_m=256, block_k=128, groups=2, stages=3), least_rows=180, least_k=_LONG_K),
    Choice(Config(route="bf16", block_m=192, block_k=128, groups=2, stages=4), least_rows=88),
    Choice(Config(route="bf16", block_m=96, block_k=256, groups=2, stages=3), least_rows=48),
    Choice(Config(route="bf16", block_m=64, block_k=256, groups=2, stages=4), least_rows=16),
    Choice(Config(route="bf16", block_m=32, block_k=256, stages=4, resident=2), least_rows=0),
)
FEW = Config(route="mma", block_m=few_tokens.TOKENS, block_k=256, splits=MOST_SPLITS, stages=4, resident=2)
# FP8 tensor cores need a pass over the hidden values, which only so many rows of a long K repay.
_FP8_DOWN_ROWS = 24
_USUAL_SPLITS = 4


def _applies(choice: Choice, problem: Problem, stack: Stack, rows: float) -> bool:
    second = stack.routed_among and not problem.epilogue.gate
    if choice.config.route in FP8_ROUTES and second and (rows <= _FP8_DOWN_ROWS or problem.k < _LONG_K):
        return False
    return rows > choice.least_rows and problem.k >= choice.least_k


def _adapted(config: Config, problem: Problem) -> Config:
    """With steps of half the length, and more of them in the ring, where a short K would leave half a step empty."""
    if problem.transposed:
        return for_transposed(config)
    if config.block_k > TILE_K and problem.k <= LONGEST_PANEL_K and cdiv(problem.k, TILE_K) % 2:
        return config._replace(block_k=TILE_K, stages=6)
    return config


def default_config(problem: Problem, stack: Stack, target: Target) -> Config:
    if problem.m // problem.top_k <= few_tokens.TOKENS and not why_illegal(FEW, problem, target):
        return _adapted(FEW, problem)
    rows = size_class(problem.m) / (stack.routed_among or stack.matrices)
    configs = (_adapted(choice.config, problem) for choice in CHOICES if _applies(choice, problem, stack, rows))
    config = next(config for config in configs if not why_illegal(config, problem, target))
    row_tiles = min(rows, math.ceil(rows / config.block_m)) * stack.matrices
    idle = target.units * config.resident / (row_tiles * cdiv(problem.n, config.groups * TILE_ROWS))
    return config._replace(splits=min(max(math.ceil(idle), _USUAL_SPLITS), MOST_SPLITS))
