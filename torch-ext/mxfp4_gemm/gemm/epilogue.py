"""The end of every GEMM: y = activation(alpha * sum / divisor + beta * bias), cast once. Gluon kernels call it too.

A gate takes the activation's place, and makes one result of each two columns: see `spec.activations.Gate`.
"""

import triton
import triton.language as tl

from .activations import activate, in_pairs, through_gate
from .addresses import element
from .codec import block_scale, narrowed, round_trip

_FP8_DROPPED_BITS = tl.constexpr(23 - 3)  # of an fp32's mantissa


@triton.jit
def _to_fp8_precision(values: tl.tensor) -> tl.tensor:
    """To e4m3's four bits, ties to even. That needs no row scale, which only decides what is too small to keep."""
    bits, UNIT = values.to(tl.int32, bitcast=True), 1 << _FP8_DROPPED_BITS
    rounded = (bits + (UNIT // 2 - 1) + (bits >> _FP8_DROPPED_BITS & 1) & -UNIT).to(tl.float32, bitcast=True)
    # What would overflow stays as it is, and infinity makes NaN of its row.
    return tl.where(tl.abs(rounded) < float("inf"), rounded, values) + (values - values)


@triton.jit
def quantized(tile: tl.tensor, EPILOGUE: tl.constexpr) -> tl.tensor:
    """`results` as they are stored. Where they are quantised to MXFP4, the tile has whole blocks."""
    if EPILOGUE.to_fp8:
        tile = _to_fp8_precision(tile.to(tl.float32)).to(tl.bfloat16)
    elif EPILOGUE.carry is not None:
        blocks = tile.to(tl.float32).reshape(tile.shape[0], tile.shape[1] // 32, 32)
        scale = block_scale(blocks, EPILOGUE.carry)
        tile = round_trip(blocks, scale, scale).reshape(tile.shape).to(tl.bfloat16)
    return tile


@triton.jit
def bias_places(columns: tl.tensor, EPILOGUE: tl.constexpr) -> tl.tensor:
    return columns % 2 * (EPILOGUE.bias_columns // 2) + columns // 2 if EPILOGUE.bias_in_halves else columns


@triton.jit
def bias_pointers(columns: tl.tensor, matrix: tl.tensor, output: tl.tuple, EPILOGUE: tl.constexpr) -> tl.tensor:
    """Where every row has the same bias."""
    places = bias_places(columns, EPILOGUE)
    return output.bias.pointer + matrix * output.bias_stride + places * output.bias.column_stride


@triton.jit
def column_bias(columns: tl.tensor, matrix: tl.tensor, output: tl.tuple, EPILOGUE: tl.constexpr) -> tl.tensor:
    return tl.load(bias_pointers(columns, matrix, output, EPILOGUE), mask=columns < EPILOGUE.bias_columns)


@triton.jit
def results(
    total: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    matrix: tl.tensor,
    output: tl.tuple,
    EPILOGUE: tl.constexpr,
    bias: tl.tensor | None = None,
) -> tl.tensor:
    """As 16 or 32 bits. With a gate they have half the columns."""
    if EPILOGUE.divides:
        total /= tl.load(output.divisor).to(tl.float32)
    if EPILOGUE.scales_sum:
        total *= output.alpha
    if EPILOGUE.scales_rows:
        factors, wanted = tl.broadcast(element(output.row_factors, rows.to(tl.int64), 0), inside)
        total *= tl.load(factors, mask=wanted).to(tl.float32)
    if EPILOGUE.adds_bias:
        if not EPILOGUE.bias_columns:
            addend = tl.load(element(output.bias, rows, columns) + matrix * output.bias_stride, mask=inside)
        else:
            addend = column_bias(columns, matrix, output, EPILOGUE) if bias is None else bias
        addend = addend.to(tl.float32)
        if EPILOGUE.scales_bias:
            addend *= output.beta
        total += addend
    total = through_gate(total, EPILOGUE)[0] if EPILOGUE.gates else activate(total, EPILOGUE)[0]
    if EPILOGUE.in_blocks:
        return narrowed(total, tl.float16 if EPILOGUE.via_fp16 else tl.bfloat16)
    else:
        return total.to(tl.float16 if EPILOGUE.via_fp16 else output.y.pointer.dtype.element_ty)


@triton.jit
def finish(
    total: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    matrix: tl.tensor,
    output: tl.tuple,
    EPILOGUE: tl.constexpr,
    bias: tl.tensor | None = None,
    later: tl.tensor | None = None,
) -> None:
    """Stores the fp32 sums `total`, to which the column `rows`, the row `columns` and the mask `inside` broadcast.

    They belong to one `matrix` of a stack, or to matrix 0. `output` is a `spec.plan.Output`, and EPILOGUE an
    `EpilogueSpec`. `bias` is the `column_bias`, if the kernel has loaded that already. `later` is a part of the rows
    that is known at compile time, and is left out of `rows`.
    """
    whole_rows = rows if later is None else rows + later
    result = quantized(results(total, whole_rows, columns, inside, matrix, output, EPILOGUE, bias), EPILOGUE)
    if EPILOGUE.gates:
        columns, inside = in_pairs(columns)[0] // 2, in_pairs(inside.broadcast_to(total.shape))[0]
    pointers = element(output.y, rows, columns) + matrix * output.y_stride
    if later is not None:
        pointers += later * output.y.row_stride
    tl.store(pointers, result, mask=inside, eviction_policy=EPILOGUE.eviction)
