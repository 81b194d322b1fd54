"""The launches that a config makes on Hopper."""

from typing import Any

import torch

from ...formats.prepared import TILED
from ...formats.sizes import round_up
from ...formats.tiled import TILE_K
from ...gemm.hopper.kernel import hopper_kernel
from ...gemm.hopper.layouts import shared_x, subtile_heights
from ...spec.checks import VECTOR_BYTES
from ...spec.plan import Buffer, Launch, Plan, Pointer, Target, TensorMap, chain
from ...spec.problem import Epilogue, Operand, Problem, dense
from .. import passes, portable
from ..schedule import schedule, sources
from ..stand_ins import as_dense
from .config import Config, fitted, grid_of, has_whole_blocks, registers, takes_x_as_it_is
from .cublas import cublas_plan, narrow_x
from .kernel_spec import KernelSpec, kernel_spec

_FLAG_BYTES = 4 * 8  # of a warpgroup: one for each warp
_REPAIR = Config(route="fp8", block_m=128, block_k=256, groups=2, stages=4)
_MAP_PARAMETERS = ("first_map", "second_map", "third_map", "fourth_map")


def prepare_x(problem: Problem, target: Target, config: Config, by_cublas: bool) -> tuple[Plan, Operand, int]:
    """What comes before the main launch, if anything. Then the x that the kernel copies, and its width."""
    if takes_x_as_it_is(problem):
        return Plan(), problem.x.values, problem.k
    if config.route == "fp8":
        first = (cublas_plan if by_cublas else narrow_x)(problem, target)
    elif config.route == "fp8_fast":
        first = passes.quantize_fp8(problem, target, torch.float8_e4m3fn, TILE_K, order="fp8")
    else:
        first = passes.stage(problem, target, TILE_K, None if problem.w.addressing.layout == TILED.name else "raw")
    padded_k = round_up(problem.k, TILE_K)
    return first, dense("staged", first.buffers[0].dtype, problem.m, padded_k), padded_k


def _tensor_maps(problem: Problem, spec: KernelSpec, x: Operand) -> dict[str, TensorMap | None]:
    """One for each subtile, where TMA copies x."""
    maps: dict[str, TensorMap | None] = dict.fromkeys(_MAP_PARAMETERS)
    if spec.overhang:
        for name, tokens in zip(maps, subtile_heights(spec.block_m), strict=False):
            maps[name] = TensorMap(
                pointer=Pointer(x.name),
                rows=problem.rows,
                columns=spec.x_columns,
                row_stride=x.addressing.row_stride,
                box=(tokens, spec.block_k // spec.lines),
                layout=shared_x(8 * x.dtype.itemsize),
            )
    return maps


def fixup_buffer(spec: KernelSpec, programs: int) -> Buffer:
    return Buffer(name="fixup", shape=(programs * spec.warpgroups, spec.slot_bytes + _FLAG_BYTES), dtype=torch.uint8)


def operand_arguments(problem: Problem, spec: KernelSpec, x: Operand, fixup: Buffer | None) -> dict[str, Any]:
    """Those that both kernels have."""
    return dict(
        x=Pointer(x.name),
        x_stride=x.addressing.row_stride * x.dtype.itemsize // VECTOR_BYTES,
        term_rows=problem.ungathered.m,
        # Any bytes stand in for what the kernel will not touch: a call without them compiles nothing new.
        x_row_scales=Pointer("x_row_scales" if spec.x_unit else "w"),
        scratch=Pointer(fixup.name if fixup else "w"),
        w=Pointer("w"),
        w_scales=Pointer("w_scales"),
        m=problem.rows,
    )


def options(problem: Problem, config: Config) -> dict[str, Any]:
    return {"num_warps": 4, "maxnreg": registers(config, problem)[0], "launch_pdl": True, "enable_fp_fusion": False}


def plan(problem: Problem, target: Target, config: Config) -> Plan:
    """The main kernel masks its rows, so the partition for the largest M of the size class serves every other."""
    if not has_whole_blocks(problem):
        return portable.plan(problem, target, portable.default_config(as_dense(problem), target))
    repairs = config.route == "library"
    config = fitted(_REPAIR if repairs else config, problem)
    span = passes.span_of(problem, 1, config.block_k)
    first, x, x_columns = prepare_x(problem.ungathered, target, config, repairs)
    listing, row_tiles, stack = schedule(problem, target, config.block_m)
    spec = kernel_spec(problem, config, x, x_columns, repairs=repairs)
    plain = KernelSpec(*spec)
    programs, _, splits, held_waves, work = grid_of(config, problem, target, row_tiles.most)
    has_slots = (splits > 1 and plain.panel == 1) or plain.longest_sum < plain.steps
    fixup = fixup_buffer(plain, programs) if has_slots else None

    def main(spans: int, epilogue: Epilogue) -> Launch:
        arguments = dict(
            **operand_arguments(problem, plain, x, fixup),
            **_tensor_maps(problem, plain, x),
            stack=stack,
            sources=sources(problem),
            splits=splits,
            held_waves=held_waves,
            **work._asdict(),
            SPEC=spec,
            **passes.epilogue_arguments(epilogue, problem.n),
        )
        return Launch(
            kernel=hopper_kernel, grid=(programs, 1, 1), arguments=arguments, options=options(problem, config)
        )

    scratch = Plan(buffers=(fixup,) if fixup else ())
    return chain(first, listing, scratch, passes.split_k(problem, target, span, main))
