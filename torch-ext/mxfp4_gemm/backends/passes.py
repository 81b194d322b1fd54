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
from ..gemm.gate_gradient import gate_gradient_kernel
from ..gemm.quantize import quantize_kernel
from ..gemm.quantize_fp8 import quantize_fp8_kernel
from ..gemm.reduce import reduce_kernel
from ..spec.activations import Gate
from ..spec.plan import Buffer, EpilogueSpec, Launch, Output, Plan, Pointer, Target, chain, strided
from ..spec.problem import Addressing, Epilogue, Format, Input, Operand, Problem, dense
from ..spec.rows import Rows
from . import Quantizer, backend_of

ABSENT = tl.constexpr(0)  # Triton 3.6 can't pass None inside a tuple
ARITHMETIC_QUANTIZER = Quantizer(kernel=quantize_kernel)
_WARPS = 4
# An elementwise tile is small while a pass has at most this many elements for each unit, so that it fills the chip.
_FEW_TO_QUANTIZE, _FEW_TO_EXPAND, _FEW_TO_REDUCE = 2048, 16384, 4096
_SMALL_TILE, _LARGE_TILE, _WIDEST_TILE = 1024, 4096, 1024
_SMALL_ROTATED_TILE = 2048  # 64 runs of 32: with fewer, warps would repeat each other's matrix instructions
_SMALL_SUM_TILE, _LARGE_SUM_TILE = 512, 2048
_REGROUPED_COLUMNS = 128  # see `gemm.orders`
# For W4A8's pass, which takes whole rows:
_WIDEST_ROW, _WIDEST_SCAN, _NARROWEST_SHARE, _MOST_ROW_PROGRAMS, _MOST_WARPS = 32768, 8192, 4096, 8, 16
_MANY_ROWS_PER_WARP, _ROTATED_PER_WARP, _FEW_ROWS_PER_WARP = 2048, 1024, 512  # columns
_ROWS_PER_UNIT = 16
_CHUNK_ELEMENTS, _FEWEST_CHUNK_ROWS = 1 << 25, 16


def single(kernel: Any, target: Target, programs: int | Rows, warps: int = _WARPS, **arguments: Any) -> Plan:
    """The plan of one pass."""
    dependent = backend_of(target).dependent_launch
    options = {"num_warps": warps, "enable_fp_fusion": False} | ({"launch_pdl": True} if dependent else {})
    launch = Launch(
        kernel=kernel, grid=(programs, 1, 1), arguments=arguments | {"DEPENDENT": dependent}, options=options
    )
    return Plan(launches=(launch,))


def _tile(target: Target, x: Input, m: int, columns: int, least_columns: int, few_per_unit: int) -> tuple[int, int]:
    """The elements of an elementwise tile, and its width."""
    few = next_power_of_two(m) * columns <= few_per_unit * target.units and not (x.rotation and x.rotation.one_tile)
    return (_SMALL_ROTATED_TILE if x.rotation else _SMALL_TILE) if few else _LARGE_TILE, min(
        max(next_power_of_two(columns), least_columns), _WIDEST_TILE
    )


def rotation_arguments(x: Input) -> dict[str, Any]:
    """The two kernel arguments that `gemm.rotate.load_rotated` takes."""
    return {"rotation": strided(x.rotation and x.rotation.matrix), "SIDE": x.rotation and x.rotation.side}


def without_strides(scales: Operand | None) -> Addressing | None:
    """The part of x's scales' addressing that is compiled in. Their strides are not, because they may follow M."""
    return scales and scales.addressing._replace(row_stride=0, column_stride=0)


def carry(x: Input) -> int | None:
    """What a kernel's loader needs to quantise x, or None if it is not to: see `ROUNDING_CARRY`."""
    return ROUNDING_CARRY[x.rounding] if x.quantize_to is Format.MXFP4 else None


def quantized_scales(m: Rows, k: int, shuffle: bool, run: int = 1) -> tuple[tuple[Rows, int], Operand]:
    """The shape of the scales that `quantize` writes, and where they lie. Plain rows are padded to whole runs."""
    if not shuffle:
        blocks = round_up(k // BLOCK, run)
        return (m, blocks), dense("x_scales", torch.uint8, m.most, blocks)
    rows, columns = m.then(lambda m: shuffled.scales_shape(m, 0)[0]), shuffled.scales_shape(0, k // BLOCK)[1]
    groups, group_bytes = rows.most // shuffled.SCALE_GROUP, columns * shuffled.SCALE_GROUP
    return (rows, columns), dense("x_scales", torch.uint8, groups, group_bytes, SHUFFLED.name)


def quantize(target: Target, x: Input, m: Rows, k: int, shuffle: bool, data: str = "y", run: int = 1) -> Plan:
    """x into the dense tensors `data` and "x_scales"."""
    quantizer, ((rows, columns), scales) = backend_of(target).quantizer, quantized_scales(m, k, shuffle, run)
    elements, width = _tile(target, x, rows.most, columns * BLOCK, BLOCK, _FEW_TO_QUANTIZE)
    block_k = min(width, quantizer.shuffled_columns) if shuffle else width
    block_m = elements * quantizer.lanes // ARITHMETIC_QUANTIZER.lanes // block_k
    return single(
        quantizer.kernel,
        target,
        programs=rows.tiles(block_m) * cdiv(columns * BLOCK, block_k),
        x=strided(x.values),
        data=Pointer(data),
        scales=Pointer("x_scales"),
        m=m,
        K=k,
        CARRY=carry(x),
        SCALES=scales.addressing,
        BLOCK_M=block_m,
        BLOCK_K=block_k,
        **rotation_arguments(x),
    )


def _expand(target: Target, x: Input, out: str, m: Rows, k: int, padded_k: int, terms: int, order: str | None) -> Plan:
    elements, block_k = _tile(target, x, m.most, padded_k, _REGROUPED_COLUMNS, _FEW_TO_EXPAND)
    return single(
        expand_kernel,
        target,
        programs=m.tiles(elements // block_k) * cdiv(padded_k, block_k),
        x=strided(x.values),
        scales=strided(x.scales),
        out=Pointer(out),
        m=m,
        term_rows=m.most,
        K=k,
        PADDED_K=padded_k,
        SCALES=without_strides(x.scales),
        CARRY=carry(x),
        TERMS=terms,
        ORDER=order,
        BLOCK_M=elements // block_k,
        BLOCK_K=block_k,
        **rotation_arguments(x),
    )


def dequantize(target: Target, data: Operand, scales: Operand, m: Rows, k: int) -> Plan:
    return _expand(target, Input(values=data, scales=scales), "y", m, k, padded_k=k, terms=1, order=None)


def staged_dtype(problem: Problem) -> torch.dtype:
    """The type that a 16-bit main loop multiplies in. Weights fit fp16 only if their scales were seen to allow it."""
    as_it_is = problem.x.multiplied_as is Format.FLOAT and problem.weight_kind.fits_fp16
    return problem.x.values.dtype if as_it_is else torch.bfloat16


def terms(problem: Problem) -> int:
    """How many matrices of that type add up to x: fp16 has three more bits than bf16, unless it is quantised."""
    return 2 if problem.x.multiplied_as is Format.FLOAT and problem.x.values.dtype != staged_dtype(problem) else 1


def _row_shares(target: Target, x: Input, m: int, columns: int) -> tuple[int, int, int, int]:
    """For `quantize_fp8_kernel`: ROW_PROGRAMS, SCAN, BLOCK_K and the warps. While SMs are idle, several share a row."""
    whole = min(max(next_power_of_two(columns), _LARGE_TILE if x.rotation else _REGROUPED_COLUMNS), _WIDEST_ROW)
    scan, idle = min(whole, _WIDEST_SCAN), target.units // next_power_of_two(m)
    if x.rotation:  # the same for every M, as is then the order of its sums
        return 1, scan, scan, scan // _ROTATED_PER_WARP
    if not idle:
        return 1, whole, whole, whole // _MANY_ROWS_PER_WARP
    block_k = min(max(whole // min(next_power_of_two(idle + 1) // 2, _MOST_ROW_PROGRAMS), _NARROWEST_SHARE), whole)
    return min(cdiv(columns, block_k), _MOST_ROW_PROGRAMS), scan, block_k, max(block_k, scan) // _FEW_ROWS_PER_WARP


def rows_at_once(problem: Problem, target: Target) -> Rows:
    """For a pass that takes whole rows. Where most may be unused, a program for each would be too slow to start."""
    most = _ROWS_PER_UNIT * target.units
    return problem.rows.then(lambda rows: min(rows, most)) if problem.x.live else problem.rows


def quantize_fp8(problem: Problem, target: Target, dtype: torch.dtype, multiple: int, order: str | None) -> Plan:
    """W4A8's x in "staged", with K padded with zeros to a multiple, and each row's scale in "x_row_scales"."""
    m, x, padded_k = problem.rows, problem.x, round_up(problem.k, multiple)
    row_programs, scan, block_k, warps = _row_shares(target, x, m.most, padded_k)
    rows = rows_at_once(problem, target)
    plan = single(
        quantize_fp8_kernel,
        target,
        programs=rows * row_programs,
        warps=min(max(warps, _WARPS), _MOST_WARPS),
        x=strided(x.values),
        out=Pointer("staged"),
        row_scales=Pointer("x_row_scales"),
        m=m,
        rows_at_once=rows,
        live=x.live and Pointer(x.live.name),
        K=problem.k,
        PADDED_K=padded_k,
        ORDER=order,
        ROW_PROGRAMS=row_programs,
        SCAN=scan,
        BLOCK_K=block_k,
        **rotation_arguments(x),
    )
    staged = Buffer(name="staged", shape=(m, padded_k), dtype=dtype)
    return plan._replace(buffers=(staged, Buffer(name="x_row_scales", shape=(m,), dtype=torch.uint8)))


def stage(problem: Problem, target: Target, multiple: int, order: str | None = None) -> Plan:
    """x as a 16-bit main loop multiplies it, in "staged": (terms, M, K), with K padded with zeros to a multiple.

    The terms lie as far apart as they do for the largest M of the size class.
    """
    if problem.x.quantize_to is Format.FP8:
        return quantize_fp8(problem, target, torch.bfloat16, multiple, order)
    count, padded_k = terms(problem), round_up(problem.k, multiple)
    plan = _expand(target, problem.x, "staged", problem.rows, problem.k, padded_k, count, order)
    staged = Buffer(name="staged", shape=(count, problem.m, padded_k), dtype=staged_dtype(problem))
    return plan._replace(buffers=(staged,))


def row_limit(problem: Problem, rotates: bool) -> int | None:
    """Two terms of x, or a rotated x beside a staged one, are twice its size. Chunks keep that scratch in its bound."""
    rows = max(next_power_of_two((_CHUNK_ELEMENTS >> rotates) // problem.k), _FEWEST_CHUNK_ROWS)
    return rows if (rotates or terms(problem) > 1) and problem.m > rows and not problem.stack else None


def epilogue_arguments(epilogue: Epilogue, n: int) -> dict[str, Any]:
    """The two kernel arguments that `gemm.epilogue.finish` takes. A factor of one is compiled out."""
    y, bias, divisor, gate, hidden = epilogue.y, epilogue.bias, epilogue.divisor, epilogue.gate, epilogue.quantize_as
    spec = EpilogueSpec(
        divides=divisor is not None,
        scales_sum=epilogue.alpha != 1,
        scales_rows=epilogue.row_factors is not None,
        adds_bias=bias is not None,
        scales_bias=bias is not None and epilogue.beta != 1,
        activation=gate.activation if gate else epilogue.activation,
        bias_columns=n if bias and not bias.addressing.row_stride else 0,
        bias_in_halves=epilogue.bias_in_halves,
        eviction="evict_last" if epilogue.read_next else "",
        gates=bool(gate and gate.gated),
        gate_alpha=gate.alpha if gate else 1.0,
        gate_beta=gate.beta if gate else 0.0,
        limit=gate and gate.limit,
        up_limit=gate and gate.limits[1],
        via_fp16=bool(hidden and hidden.values.dtype == torch.float16),
        to_fp8=bool(hidden and hidden.quantize_to is Format.FP8),
        carry=hidden and carry(hidden),
        in_blocks=epilogue.y_scales is not None,
    )
    output = Output(
        y=strided(y),
        y_scales=strided(epilogue.y_scales) or ABSENT,
        bias=strided(bias) or ABSENT,
        alpha=epilogue.alpha if spec.scales_sum else ABSENT,
        beta=epilogue.beta if spec.scales_bias else ABSENT,
        divisor=Pointer(divisor.name) if divisor else ABSENT,
        row_factors=strided(epilogue.row_factors) or ABSENT,
        y_stride=y.addressing.matrix_stride or ABSENT,
        bias_stride=(bias and bias.addressing.matrix_stride) or ABSENT,
    )
    return {"output": output, "EPILOGUE": spec}


def reduce(target: Target, partials: Operand, splits: int, m: Rows, n: int, epilogue: Epilogue) -> Plan:
    few = next_power_of_two(m.most) * n <= _FEW_TO_REDUCE * target.units
    width = min(next_power_of_two(n), _SMALL_SUM_TILE)
    rows = (_SMALL_SUM_TILE if few else _LARGE_SUM_TILE) // width
    return single(
        reduce_kernel,
        target,
        programs=m.tiles(rows) * cdiv(n, width),
        partials=strided(partials),
        split_stride=partials.addressing.matrix_stride if partials.name != "partials" else None,
        m=m,
        N=n,
        SPLITS=splits,
        BLOCK_M=rows,
        BLOCK_N=width,
        **epilogue_arguments(epilogue, n),
    )


def gate_gradient(target: Target, m: Rows, inner: int, gate: Gate, hidden: Input) -> Plan:
    block = min(next_power_of_two(inner), _WIDEST_TILE)
    return single(
        gate_gradient_kernel,
        target,
        programs=m,
        warps=cdiv(block * _WARPS, _WIDEST_TILE),
        sums=Pointer("x"),
        **{name: Pointer(name) for name in ("upstream", "shares", "y", "share_gradients")},
        INNER=inner,
        BLOCK=block,
        EPILOGUE=epilogue_arguments(Epilogue(y=hidden.values, gate=gate, quantize_as=hidden), inner)["EPILOGUE"],
    )


def span_of(problem: Problem, splits: int, block_k: int) -> int:
    """How much of K each split covers: what the caller forced, else whole steps in at most `splits` parts."""
    return round_up(problem.forced_span or cdiv(problem.k, splits), block_k)


def split_k(problem: Problem, target: Target, span: int, main: Callable[[int, Epilogue], Launch]) -> Plan:
    """The main launch, made by `main(splits, epilogue)`, and the reduction if K is split into runs of `span`.

    The main kernel writes row r of split s to row s * M + r of its epilogue's y.
    """
    m, n, splits = problem.rows, problem.n, cdiv(problem.k, span)
    if splits == 1:
        return Plan(launches=(main(1, problem.epilogue),))
    partials = dense("partials", torch.float32, splits * m.most, n)
    buffer = Buffer(name=partials.name, shape=(splits, m, n), dtype=partials.dtype)
    early, late = Epilogue(y=partials), problem.epilogue
    if problem.stack and late.bias:  # only the main kernel knows a row's expert, so each split adds a share of its bias
        early = early._replace(bias=late.bias, beta=1 / splits, bias_in_halves=late.bias_in_halves)
        late = late._replace(bias=None)
    plan = Plan(launches=(main(splits, early),), buffers=(buffer,), result=buffer.name)
    return plan if problem.skip_reduce else chain(plan, reduce(target, partials, splits, m, n, late))
