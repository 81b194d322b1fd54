"""Plans for the passes, which all GPU backends share: the small kernels that quantise, expand and reduce."""

from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl

from ..formats import shuffled
from ..formats.mxfp4 import BLOCK, ROUNDING_CARRY
from ..formats.prepared import SHUFFLED
from ..formats.sizes import cdiv, next_power_of_two, round_up
from ..gemm.expand import expand_kernel
from ..gemm.quantize import quantize_kernel
from ..gemm.reduce import reduce_kernel
from ..spec.plan import Buffer, EpilogueSpec, Launch, Output, Plan, Pointer, Target, chain, strided
from ..spec.problem import Addressing, Epilogue, Format, Input, Operand, Problem, dense
from . import Quantizer, backend_of

ABSENT = tl.constexpr(0)  # Triton 3.6 can't pass None inside a tuple
ARITHMETIC_QUANTIZER = Quantizer(kernel=quantize_kernel)
_WARPS = 4
# An elementwise tile is small while a pass has at most this many elements for each unit, so that it fills the chip.
_FEW_TO_QUANTIZE, _FEW_TO_EXPAND, _FEW_TO_REDUCE = 2048, 16384, 4096
_SMALL_TILE, _LARGE_TILE, _WIDEST_TILE = 1024, 4096, 1024
_SMALL_SUM_TILE, _LARGE_SUM_TILE = 512, 2048
_REGROUPED_COLUMNS = 128  # see `gemm.expand`
_MOST_PLANE_ELEMENTS, _FEWEST_CHUNK_ROWS = 1 << 25, 16


def single(kernel: Any, target: Target, programs: int, warps: int = _WARPS, **arguments: Any) -> Plan:
    """The plan of one pass."""
    dependent = backend_of(target).dependent_launch
    options = {"num_warps": warps, "enable_fp_fusion": False} | ({"launch_pdl": True} if dependent else {})
    launch = Launch(
        kernel=kernel, grid=(programs, 1, 1), arguments=arguments | {"DEPENDENT": dependent}, options=options
    )
    return Plan(launches=(launch,))


def _tile(target: Target, m: int, columns: int, least_columns: int, few_per_unit: int) -> tuple[int, int]:
    """The elements of an elementwise tile, and its width."""
    few = next_power_of_two(m) * columns <= few_per_unit * target.units
    return _SMALL_TILE if few else _LARGE_TILE, min(max(next_power_of_two(columns), least_columns), _WIDEST_TILE)


def without_strides(scales: Operand | None) -> Addressing | None:
    """The part of x's scales' addressing that is compiled in. Their strides are not, because they may follow M."""
    return scales and scales.addressing._replace(row_stride=0, column_stride=0)


def carry(x: Input) -> int | None:
    """What a kernel's loader needs to quantise x, or None if it is not to: see `ROUNDING_CARRY`."""
    return ROUNDING_CARRY[x.rounding] if x.quantize_to is Format.MXFP4 else None


def quantized_scales(m: int, k: int, shuffle: bool) -> tuple[tuple[int, int], Operand]:
    """The shape of the scales that `quantize` writes, and where they lie."""
    if not shuffle:
        return (m, k // BLOCK), dense("x_scales", torch.uint8, m, k // BLOCK)
    rows, columns = shuffled.scales_shape(m, k // BLOCK)
    groups, group_bytes = rows // shuffled.SCALE_GROUP, columns * shuffled.SCALE_GROUP
    return (rows, columns), dense("x_scales", torch.uint8, groups, group_bytes, SHUFFLED.name)


def quantize(target: Target, x: Operand, m: int, k: int, rounding: str, shuffle: bool) -> Plan:
    """x into the dense tensors "x_data" and "x_scales"."""
    quantizer, ((rows, columns), scales) = backend_of(target).quantizer, quantized_scales(m, k, shuffle)
    elements, width = _tile(target, rows, columns * BLOCK, BLOCK, _FEW_TO_QUANTIZE)
    block_k = min(width, quantizer.shuffled_columns) if shuffle else width
    block_m = elements * quantizer.lanes // ARITHMETIC_QUANTIZER.lanes // block_k
    return single(
        quantizer.kernel,
        target,
        programs=cdiv(rows, block_m) * cdiv(columns * BLOCK, block_k),
        x=strided(x),
        data=Pointer("x_data"),
        scales=Pointer("x_scales"),
        m=m,
        K=k,
        CARRY=ROUNDING_CARRY[rounding],
        SCALES=scales.addressing,
        BLOCK_M=block_m,
        BLOCK_K=block_k,
    )


def _expand(target: Target, x: Input, out: str, m: int, k: int, padded_k: int, planes: int, regroup: bool) -> Plan:
    elements, block_k = _tile(target, m, padded_k, _REGROUPED_COLUMNS, _FEW_TO_EXPAND)
    return single(
        expand_kernel,
        target,
        programs=cdiv(m, elements // block_k) * cdiv(padded_k, block_k),
        x=strided(x.values),
        scales=strided(x.scales),
        out=Pointer(out),
        m=m,
        K=k,
        PADDED_K=padded_k,
        SCALES=without_strides(x.scales),
        CARRY=carry(x),
        PLANES=planes,
        REGROUP=regroup,
        BLOCK_M=elements // block_k,
        BLOCK_K=block_k,
    )


def dequantize(target: Target, data: Operand, scales: Operand, m: int, k: int) -> Plan:
    return _expand(target, Input(values=data, scales=scales), "values", m, k, padded_k=k, planes=1, regroup=False)


def staged_dtype(problem: Problem) -> torch.dtype:
    """The type that a 16-bit main loop multiplies in. Weights fit fp16 only if their scales were seen to allow it."""
    as_it_is = problem.x.multiplied_as is Format.FLOAT and problem.weight_info.fits_fp16
    return problem.x.values.dtype if as_it_is else torch.bfloat16


def planes(problem: Problem) -> int:
    """How many matrices of that type add up to x: fp16 has three more bits than bf16, unless it is quantised."""
    return 2 if problem.x.multiplied_as is Format.FLOAT and problem.x.values.dtype != staged_dtype(problem) else 1


def stage(problem: Problem, target: Target, multiple: int, regroup: bool) -> Plan:
    """x as the main loop multiplies it, in "staged": (planes, M, K), with K padded with zeros to a multiple."""
    count, padded_k = planes(problem), round_up(problem.k, multiple)
    plan = _expand(target, problem.x, "staged", problem.m, problem.k, padded_k, count, regroup)
    staged = Buffer(name="staged", shape=(count, problem.m, padded_k), dtype=staged_dtype(problem))
    return plan._replace(buffers=(staged,))


def staged_row_limit(problem: Problem) -> int | None:
    """Two planes are twice x's size. Taking a large x in chunks keeps that scratch inside its bound."""
    return (
        max(next_power_of_two(_MOST_PLANE_ELEMENTS // problem.k), _FEWEST_CHUNK_ROWS) if planes(problem) > 1 else None
    )


def epilogue_arguments(epilogue: Epilogue) -> dict[str, Any]:
    """The two kernel arguments that `gemm.epilogue.finish` takes. A factor of one is compiled out."""
    y, bias, divisor = epilogue.y, epilogue.bias, epilogue.divisor
    spec = EpilogueSpec(
        divides=divisor is not None,
        scales_sum=epilogue.alpha != 1,
        adds_bias=bias is not None,
        scales_bias=bias is not None and epilogue.beta != 1,
        activation=epilogue.activation,
    )
    output = Output(
        y=strided(y),
        bias=strided(bias) or ABSENT,
        alpha=epilogue.alpha if spec.scales_sum else ABSENT,
        beta=epilogue.beta if spec.scales_bias else ABSENT,
        divisor=Pointer(divisor.name) if divisor else ABSENT,
        y_stride=y.addressing.matrix_stride or ABSENT,
        bias_stride=(bias and bias.addressing.matrix_stride) or ABSENT,
    )
    return {"output": output, "EPILOGUE": spec}


def reduce(target: Target, partials: Operand, splits: int, m: int, n: int, epilogue: Epilogue) -> Plan:
    few = next_power_of_two(m) * n <= _FEW_TO_REDUCE * target.units
    width = min(next_power_of_two(n), _SMALL_SUM_TILE)
    rows = (_SMALL_SUM_TILE if few else _LARGE_SUM_TILE) // width
    return single(
        reduce_kernel,
        target,
        programs=cdiv(m, rows) * cdiv(n, width),
        partials=strided(partials),
        split_stride=partials.addressing.matrix_stride,
        m=m,
        N=n,
        SPLITS=splits,
        BLOCK_M=rows,
        BLOCK_N=width,
        **epilogue_arguments(epilogue),
    )


def span_of(problem: Problem, splits: int, block_k: int) -> int:
    """How much of K each split covers: what the caller forced, else whole steps in at most `splits` parts."""
    return round_up(problem.forced_span or cdiv(problem.k, splits), block_k)


def split_k(problem: Problem, target: Target, span: int, main: Callable[[int, Epilogue], Launch]) -> Plan:
    """The main launch, made by `main(splits, epilogue)`, and the reduction if K is split into runs of `span`.

    The main kernel writes row r of split s to row s * M + r of its epilogue's y.
    """
    m, n, splits = problem.m, problem.n, cdiv(problem.k, span)
    if splits == 1:
        return Plan(launches=(main(1, problem.epilogue),))
    partials = dense("partials", torch.float32, splits * m, n)
    buffer = Buffer(name=partials.name, shape=(splits, m, n), dtype=partials.dtype)
    plan = Plan(launches=(main(splits, Epilogue(y=partials)),), buffers=(buffer,), result=buffer.name)
    by_split = partials._replace(addressing=Addressing(row_stride=n, matrix_stride=m * n))
    return plan if problem.skip_reduce else chain(plan, reduce(target, by_split, splits, m, n, problem.epilogue))
