"""The portable backend's configs: which are legal, and the heuristic."""

import math
from typing import NamedTuple

from ...formats.mxfp4 import BLOCK
from ...formats.sizes import cdiv
from ...formats.tiled import TILE_K
from ...spec.plan import Target
from ...spec.problem import Format, Problem
from .. import passes, why_unlisted
from . import vendor_gemm
from .chips import chip_of

_CHOICES = {
    "block_m": (8, 16, 32, 48, 64, 96, 128, 160),
    "block_n": (16, 32, 64, 128, 256),
    "block_k": (64, 128, 256, 512),
    "splits": range(1, 65),
    "warps": (2, 4, 8),
    "stages": range(1, 7),
}
_SHORTEST_VENDOR_GEMM_SUM = 1024  # with a shorter K, the pass over the sums takes longer than the vendor's GEMM saves
_MOST_SPLITS, _MOST_PARTIAL_BYTES = 16, 24_000_000
_WAITING = 0.5  # how much longer a step takes where no other program hides its loads
_REDUCTION_STEPS, _PARTIAL_STEPS = 2, 3  # for that launch, and for each program's sums on their way to it
_MATRIX_ROWS = 16  # of AMD's matrix instructions
_TALLEST_SUBTILE, _LOW_EXPERT_TILES = 128, (8, 16, 32, 64)
_FP8_DOWN_ROWS = 32  # an expert's. With no more, quantising the hidden values in the gate saves more than FP8 does


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    splits: int
    warps: int
    stages: int
    library: bool = False  # the route of `vendor_gemm.py`, which has no use for the other fields
    fp8: bool = False  # W4A8 on FP8 matrix instructions


def subtile_rows(config: Config, target: Target) -> int:
    """On AMD's chips Triton gives each wave weights of its own if it has as many rows of them as a product has of x."""
    most = max(config.block_n // config.warps, _MATRIX_ROWS) if chip_of(target).amd else _TALLEST_SUBTILE
    return math.gcd(config.block_m, most)


def _shared_bytes(config: Config, problem: Problem, target: Target) -> int:
    """Triton holds the steps that it has fetched ahead, and may pass one decoded operand between warps.

    After the loop, the sums pass through the same memory.
    """
    x, weights = 2 * config.block_m * passes.terms(problem), config.block_n // 2
    if chip_of(target).amd:  # whose packed weights wait in registers
        step, passed = float(x), config.block_n * (min(config.block_n // config.warps, config.block_m) < _MATRIX_ROWS)
    else:
        step, passed = x + weights + config.block_n / BLOCK, weights
    loop = config.block_k * (max(config.stages - 1, 1) * step + passed)
    return max(int(loop), 4 * subtile_rows(config, target) * config.block_n)


def fitted(config: Config, problem: Problem, target: Target) -> Config:
    """As it runs: with steps no shorter than a prepared tile, and with as many of its stages as fit."""
    config = config._replace(block_k=max(config.block_k, TILE_K))
    while config.stages > 2 and _shared_bytes(config, problem, target) > chip_of(target).shared_bytes:
        config = config._replace(stages=config.stages - 1)
    return config


def _fits_fp8(problem: Problem, target: Target) -> bool:
    """The bounds on the scales that suit cuBLAS keep the accumulators inside fp32's range here too, whatever x is."""
    scales_fit = problem.weight_kind.fits_e5m2 and problem.weight_kind.fits_cublas
    return chip_of(target).multiplies_fp8 and problem.x.quantize_to is Format.FP8 and bool(scales_fit)


def why_illegal(config: Config, problem: Problem, target: Target) -> str | None:
    if reason := why_unlisted(config, _CHOICES):
        return reason
    if config.library:
        return vendor_gemm.why_not(problem, target)
    if config.fp8 and not _fits_fp8(problem, target):
        return "fp8 needs MI300, W4A8 and prepared weights whose scales allow it"
    if _shared_bytes(fitted(config, problem, target), problem, target) > chip_of(target).shared_bytes:
        return "the tiles do not fit in shared memory"
    return None


def _splits(config: Config, problem: Problem, target: Target) -> int:
    """The count that takes the least time, in steps of the loop. The constants were fitted on an H100."""
    tiles, steps = cdiv(problem.m, config.block_m) * cdiv(problem.n, config.block_n), cdiv(problem.k, config.block_k)

    def time(splits: int) -> float:
        programs_per_unit = splits * tiles / target.units
        reduction = _REDUCTION_STEPS + _PARTIAL_STEPS * programs_per_unit if splits > 1 else 0
        return cdiv(steps, splits) * (math.ceil(programs_per_unit) + _WAITING) + reduction

    # The partial sums have rows for the picks of other ranks' experts too.
    ranks = max(cdiv(problem.stack.routed_among, problem.stack.matrices), 1) if problem.stack else 1
    most = min(max(_MOST_PARTIAL_BYTES // (4 * ranks * problem.m * problem.n), 1), _MOST_SPLITS)
    return min(range(1, most + 1), key=time)


def _tile(problem: Problem, target: Target) -> Config:
    """The shortest that takes x's rows with the least work. Two terms of x take twice the registers."""
    (shortest, *others), decode_rows = chip_of(target).tiles, chip_of(target).decode_rows
    tiles = [shortest, *(tile for tile in others if tile.block_m * passes.terms(problem) <= others[-1].block_m)]
    if problem.stack and problem.stack.offsets:  # the tallest runs at each lower height too, so few need be compiled
        tiles = [tile for tile in tiles if tile.block_m in _LOW_EXPERT_TILES or tile is tiles[-1]]
    best = min(tiles, key=lambda tile: cdiv(problem.m, tile.block_m) * (1 + tile.block_m / decode_rows))
    return Config(splits=1, **best._asdict())


def default_config(problem: Problem, target: Target) -> Config:
    config, rows = _tile(problem, target), chip_of(target).vendor_gemm_rows
    if (
        rows
        and problem.m > rows
        and problem.k >= _SHORTEST_VENDOR_GEMM_SUM
        and not vendor_gemm.why_not(problem, target)
    ):
        return config._replace(library=True)
    second = problem.stack and problem.stack.routed_among and not problem.epilogue.gate
    fp8 = _fits_fp8(problem, target) and not (second and problem.m <= _FP8_DOWN_ROWS)
    return config._replace(splits=_splits(config, problem, target), fp8=fp8)
