"""Plans for the steps around a main loop, which all GPU backends share: quantise, expand and reduce."""

from collections.abc import Callable
from typing import Any

import torch

from ..format import BLOCK, ROUNDING_CARRY
from ..gemm.expand import expand_kernel
from ..gemm.quantize import quantize_kernel
from ..gemm.reduce import reduce_kernel
from ..layouts import SCALE_GROUP, cdiv, round_up, shuffled_scales_shape
from ..plan import Buffer, Launch, Plan, Pointer, Target, chain, strided
from ..problem import Epilogue, Layout, Operand, Problem, dense
from .tuning import bucket


def single(kernel: Any, target: Target, programs: int, warps: int, **arguments: Any) -> Plan:
    """On Hopper a pass is a programmatic dependent launch: it may be scheduled while the kernel before it runs."""
    overlap = target.backend == "hopper"
    options = {"num_warps": warps, "enable_fp_fusion": False} | ({"launch_pdl": True} if overlap else {})
    return Plan((Launch(kernel, (programs, 1, 1), arguments | {"OVERLAP": overlap}, options),))


def _tile(target: Target, m: int, columns: int, least_columns: int, few_per_unit: int) -> tuple[int, int, int]:
    """Rows, columns and warps of an elementwise tile: small for few rows, so that it spreads over the chip."""
    few = bucket(m) * columns <= few_per_unit * target.units
    elements = 1024 if few else 4096
    width = min(max(bucket(columns), least_columns), 1024)
    return elements // width, width, 4


def _static_fold(scales: Operand | None) -> Layout | None:
    """The part of a layout that is compiled in when the strides are not."""
    return None if scales is None else scales.layout._replace(row_stride=0, column_stride=0)


def quantize(target: Target, x: Operand, m: int, k: int, rounding: str, shuffle: bool) -> Plan:
    """x into the dense tensors "x_data" and "x_scales"."""
    rows, columns = shuffled_scales_shape(m, k // BLOCK) if shuffle else (m, k // BLOCK)
    block_m, block_k, warps = _tile(target, rows, columns * BLOCK, BLOCK, 2048)
    if cdna4 := target.backend == "cdna4":
        # Waves are twice as wide, and a lane converts eight values. 32 rows by 256 are one run of shuffled scales.
        elements, block_k = 2 * block_m * block_k, min(block_k, 256) if shuffle else block_k
        block_m = elements // block_k
    return single(
        quantize_kernel, target, cdiv(rows, block_m) * cdiv(columns * BLOCK, block_k), warps,
        x=strided(x), data=Pointer("x_data"), scales=Pointer("x_scales"), m=m, K=k, CARRY=ROUNDING_CARRY[rounding],
        SCALES=Layout(columns * SCALE_GROUP, 1, True) if shuffle else Layout(columns, 1),
        BLOCK_M=block_m, BLOCK_K=block_k, HARDWARE_CONVERT=cdna4,
    )  # fmt: skip


def _expand(
    target: Target, x: Operand, scales: Operand | None, out: str, m: int, k: int, padded_k: int, **constants: Any
) -> Plan:
    block_m, block_k, warps = _tile(target, m, padded_k, 128, 16384)
    return single(
        expand_kernel, target, cdiv(m, block_m) * cdiv(padded_k, block_k), warps,
        x=strided(x), scales=strided(scales), out=Pointer(out), m=m, K=k, PADDED_K=padded_k,
        SCALES=_static_fold(scales), BLOCK_M=block_m, BLOCK_K=block_k, **constants,
    )  # fmt: skip


def dequantize(target: Target, data: Operand, scales: Operand, m: int, k: int) -> Plan:
    return _expand(target, data, scales, "y", m, k, k, QUANTIZE=False, PLANES=1, REGROUP=False)


def staged_dtype(problem: Problem) -> torch.dtype:
    """The type that the main loop multiplies in. Weights fit fp16 only if their scales were seen to allow it."""
    return problem.x.dtype if problem.mode == "weight_only" and problem.facts.fp16 else torch.bfloat16


def planes(problem: Problem) -> int:
    """How many numbers of that type hold one value of x: fp16 has three more bits than bf16, unless it is quantised."""
    return 2 if problem.mode == "weight_only" and problem.x.dtype != staged_dtype(problem) else 1


def stage(problem: Problem, target: Target, multiple: int, regroup: bool) -> Plan:
    """x as the main loop multiplies it, in "staged": (planes, M, K), with K padded with zeros to a multiple."""
    count, padded_k = planes(problem), round_up(problem.k, multiple)
    plan = _expand(
        target, problem.x, problem.x_scales, "staged", problem.m, problem.k, padded_k,
        QUANTIZE=problem.mode == "w4a4", PLANES=count, REGROUP=regroup,
    )  # fmt: skip
    return plan._replace(buffers=(Buffer("staged", (count, problem.m, padded_k), staged_dtype(problem)),))


def epilogue_arguments(epilogue: Epilogue) -> dict[str, Any]:
    """The kernel arguments that `gemm.epilogue.finish` takes. A factor of one is compiled out."""
    return {
        "y": strided(epilogue.y),
        "bias": strided(epilogue.bias),
        "alpha": None if epilogue.alpha == 1 else epilogue.alpha,
        "beta": None if epilogue.beta == 1 or epilogue.bias is None else epilogue.beta,
        "ACTIVATION": epilogue.activation,
    }


def reduce(
    target: Target, partials: Operand, split_stride: int, splits: int, m: int, n: int, epilogue: Epilogue
) -> Plan:
    width = min(bucket(n), 512)
    rows = (512 if bucket(m) * n <= 4096 * target.units else 2048) // width
    return single(
        reduce_kernel, target, cdiv(m, rows) * cdiv(n, width), 4,
        partials=strided(partials), split_stride=split_stride, m=m, N=n, SPLITS=splits, BLOCK_M=rows, BLOCK_N=width,
        **epilogue_arguments(epilogue),
    )  # fmt: skip


def span_of(problem: Problem, splits: int, block_k: int) -> int:
    """How much of K each split covers: what the caller forced, else whole steps in at most `splits` parts."""
    return round_up(problem.forced_span or cdiv(problem.k, splits), block_k)


def split_k(problem: Problem, target: Target, span: int, main: Callable[[int, Epilogue], Launch]) -> Plan:
    """The main launch, made by `main(splits, epilogue)`, and the reduction if K is split into runs of `span`.

    The main kernel writes row r of split s to row s * M + r of its epilogue's y.
    """
    m, n, splits = problem.m, problem.n, cdiv(problem.k, span)
    if splits == 1:
        return Plan((main(1, problem.epilogue),))
    partials = dense("partials", torch.float32, splits * m, n)
    plan = Plan((main(splits, Epilogue(partials)),), (Buffer("partials", (splits, m, n), torch.float32),), "partials")
    return plan if problem.skip_reduce else chain(plan, reduce(target, partials, m * n, splits, m, n, problem.epilogue))
