"""The route for large M: the weights are expanded to 16 bits, a panel of rows at a time, for the vendor's GEMM."""

from typing import Any

import torch

from ...formats.sizes import cdiv, round_up
from ...formats.tiled import TILE_K
from ...gemm.portable.panels import expand_panel_kernel, finish_panel_kernel
from ...spec.plan import Buffer, Launch, Matmul, Plan, Pointer, Target
from ...spec.problem import Format, Operand, Problem
from .. import passes
from .chips import chip_of

TILE: dict[str, Any] = {"block_m": 32, "block_n": 128, "block_k": TILE_K}  # of both passes
_PANEL_BYTES = 128 << 20  # with its sums
_FEWEST_TILES = 4  # in a panel that is not the only one. Fewer would leave the vendor's GEMM's kernel short of work
_OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}


def _most_tiles(problem: Problem) -> int:
    return _PANEL_BYTES // (TILE["block_n"] * (2 * round_up(problem.k, TILE_K) + 4 * problem.m))


def why_not(problem: Problem, target: Target) -> str | None:
    if problem.stack or problem.forced_span:
        return "the vendor's GEMM multiplies by one matrix, and chooses the order of its sums"
    if passes.terms(problem) > 1:
        return "the vendor's GEMM takes x as one matrix, and these weights don't fit fp16"
    if not (chip_of(target).amd or chip_of(target).multiplies_bf16):
        return "this GPU's vendor GEMM has no fp32 result from 16-bit operands"
    if _most_tiles(problem) < min(cdiv(problem.n, TILE["block_n"]), _FEWEST_TILES):
        return "a panel and its sums would take too much memory"
    return None


def plan(problem: Problem, x: Operand, spec: Any) -> Plan:
    """`x` and `spec` are what the main kernel would be given, with `TILE`."""
    m, padded_k, all_tiles = problem.rows, round_up(problem.k, TILE_K), cdiv(problem.n, TILE["block_n"])
    tiles = cdiv(all_tiles, cdiv(all_tiles, _most_tiles(problem)))
    panel = Buffer(name="panel", shape=(tiles * TILE["block_n"], padded_k), dtype=x.dtype)
    sums = Buffer(name="sums", shape=(m, tiles * TILE["block_n"]), dtype=torch.float32)
    x_row_scales = Pointer("x_row_scales") if problem.x.quantize_to is Format.FP8 else None

    def steps(first_tile: int) -> tuple[Launch, Matmul, Launch]:
        shared = dict(w_scales=Pointer("w_scales"), first_tile=first_tile, SPEC=spec)
        expand = dict(shared, w=Pointer("w"), panel=Pointer(panel.name))
        finish = dict(shared, sums=Pointer(sums.name), x_row_scales=x_row_scales, m=m, tiles=tiles)
        finish |= passes.epilogue_arguments(problem.epilogue, problem.n)
        expand_grid, finish_grid = (tiles * padded_k // TILE_K, 1, 1), (m.tiles(TILE["block_m"]) * tiles, 1, 1)
        return (
            Launch(kernel=expand_panel_kernel, grid=expand_grid, arguments=expand, options=_OPTIONS),
            Matmul(x=x, columns=spec.x_columns.value, w=panel.name, sums=sums.name),
            Launch(kernel=finish_panel_kernel, grid=finish_grid, arguments=finish, options=_OPTIONS),
        )

    launches = tuple(step for first_tile in range(0, all_tiles, tiles) for step in steps(first_tile))
    return Plan(launches=launches, buffers=(panel, sums))
