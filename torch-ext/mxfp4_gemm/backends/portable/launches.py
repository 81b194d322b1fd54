"""The portable backend's plan: a pass over x if it needs one, and then the main kernel or the vendor's GEMM."""

from typing import NamedTuple

import torch

from ...formats.mxfp4 import BLOCK
from ...formats.prepared import BY_NAME
from ...formats.sizes import cdiv, round_up
from ...formats.tiled import TILE_K
from ...gemm.portable.kernel import portable_kernel
from ...spec.plan import Launch, Plan, Pointer, Target, chain, strided
from ...spec.problem import Addressing, Epilogue, Format, Problem, dense
from .. import passes
from ..constants import for_kernels
from ..schedule import schedule, sources
from . import vendor_gemm
from .chips import chip_of
from .config import Config, fitted, subtile_rows


class KernelSpec(NamedTuple):
    """What is compiled into the kernel."""

    # The operands:
    n: int
    k: int
    x_columns: int
    stored_blocks: int  # in a row of the weights, padding included
    w: Addressing
    w_scales: Addressing
    in_vectors: bool  # otherwise the weights are loaded byte by byte
    # The decode, which is to bf16 from any scales unless one of the first three holds. `Chip` explains the others.
    fp8: bool
    fp16: bool
    moderate_scales: bool
    amd: bool
    multiplies_bf16: bool
    row_lanes: int
    products: int  # in a step
    # The tile:
    block_m: int
    subtile_m: int
    block_n: int
    block_k: int


_Constants = for_kernels(KernelSpec)


def plan(problem: Problem, target: Target, config: Config) -> Plan:
    config = config._replace(**vendor_gemm.TILE, fp8=False) if config.library else fitted(config, problem, target)
    chip, n, k, terms = chip_of(target), problem.n, problem.k, passes.terms(problem)
    prepared = BY_NAME[problem.w.addressing.layout].private
    span, padded_k = passes.span_of(problem, config.splits, config.block_k), round_up(k, TILE_K)
    first, x, x_columns, x_rows = Plan(), problem.x.values, k, problem.ungathered.m
    if problem.x.multiplied_as is not Format.FLOAT or terms > 1 or not prepared:
        if config.fp8:
            first = passes.quantize_fp8(problem.ungathered, target, torch.float8_e4m3fnuz, TILE_K, "bytes")
        else:
            first = passes.stage(problem.ungathered, target, TILE_K, None if prepared else "nibbles")
        x, x_columns = dense("staged", first.buffers[0].dtype, x_rows, padded_k), padded_k
    spec = _Constants(
        n=n,
        k=k,
        x_columns=x_columns,
        stored_blocks=(padded_k if prepared else k) // BLOCK,
        w=problem.w.addressing,
        w_scales=problem.w_scales.addressing,
        in_vectors=problem.w.in_vectors,
        fp8=config.fp8,
        fp16=x.dtype == torch.float16,
        moderate_scales=bool(problem.weight_kind.moderate_scales),
        amd=chip.amd,
        multiplies_bf16=chip.multiplies_bf16,
        row_lanes=chip.row_lanes,
        products=(1 if config.fp8 else 2) if chip.amd else 4,
        block_m=config.block_m,
        subtile_m=subtile_rows(config, target),
        block_n=config.block_n,
        block_k=config.block_k,
    )
    if config.library:
        return chain(first, vendor_gemm.plan(problem, x, spec))
    listing, row_tiles, stack = schedule(problem, target, config.block_m)

    def main(splits: int, epilogue: Epilogue) -> Launch:
        arguments = dict(
            x=strided(x),
            term_stride=x_rows * x_columns if terms > 1 else None,
            x_row_scales=Pointer("x_row_scales") if problem.x.quantize_to is Format.FP8 else None,
            w=Pointer("w"),
            w_scales=Pointer("w_scales"),
            m=problem.rows,
            steps=span // config.block_k,
            stack=stack,
            sources=sources(problem),
            SPEC=spec,
            **passes.epilogue_arguments(epilogue, n),
        )
        options = {"num_warps": config.warps, "num_stages": config.stages, "enable_fp_fusion": False} | chip.options
        grid = row_tiles * cdiv(n, config.block_n), splits, 1
        return Launch(kernel=portable_kernel, grid=grid, arguments=arguments, options=options)

    return chain(first, listing, passes.split_k(problem, target, span, main))
