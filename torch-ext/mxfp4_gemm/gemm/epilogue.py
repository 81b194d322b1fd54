"""The end of every GEMM: y = activation(alpha * sum / divisor + beta * bias), cast once. Gluon kernels call it too.

A gate takes the activation's place, and makes one result of each two columns: see `spec.activations.Gate`.
"""

import math

import triton
import triton.language as tl

from .addresses import element
from .codec import block_scale, round_trip

_SQRT_HALF, _LOG2_E = tl.constexpr(0.5**0.5), tl.constexpr(math.log2(math.e))
_GELU_SLOPE, _GELU_CUBIC = tl.constexpr(2 * (2 / math.pi) ** 0.5), tl.constexpr(0.044715)
_LINEAR_TANH = tl.constexpr(2.0**-7)  # below it, x is nearer to tanh(x) than the exponentials come: within 2^-15
_SATURATED_TANH = tl.constexpr(26.0)  # an exponent of two, beyond which one is lost in an fp32 sum
_FP8_DROPPED_BITS = tl.constexpr(23 - 3)  # of an fp32's mantissa


@triton.jit
def _times_sigmoid(value: tl.tensor, argument: tl.tensor, SLOPE: tl.constexpr) -> tl.tensor:
    """`exp2` and `rsqrt` are one instruction each, where `exp` and a division also guard against subnormals."""
    root = tl.rsqrt(1 + tl.exp2(argument * (-SLOPE * _LOG2_E)))
    return value * root * root


@triton.jit
def _activate(value: tl.tensor, EPILOGUE: tl.constexpr) -> tl.tensor:
    NAME: tl.constexpr = EPILOGUE.activation
    # Comparisons rather than maximum and minimum, which would turn NaN into a number.
    if NAME == "relu":
        value = tl.where(value < 0, 0.0, value)
    elif NAME == "relu2":
        value = tl.where(value < 0, 0.0, value * value)
    elif NAME == "relu6":
        value = tl.where(value < 0, 0.0, tl.where(value > 6, 6.0, value))
    elif NAME == "gelu":
        value = 0.5 * value * (1 + tl.erf(value * _SQRT_HALF))
    elif NAME == "gelu_tanh":  # (1 + tanh(u)) / 2 is the sigmoid of 2u
        value = _times_sigmoid(value, value * (1 + _GELU_CUBIC * value * value), _GELU_SLOPE)
    elif NAME == "silu":
        value = _times_sigmoid(value, value, EPILOGUE.gate_alpha)
    return value


@triton.jit
def _in_pairs(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even columns, and the odd ones."""
    return tl.split(tile.reshape(tile.shape[0], tile.shape[1] // 2, 2))


@triton.jit
def _capped(value: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return value if LIMIT is None else tl.minimum(value, LIMIT, tl.PropagateNan.ALL)


@triton.jit
def _soft_capped(value: tl.tensor, LIMIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """LIMIT * tanh(value / LIMIT) as a numerator and a denominator, so that one division serves a whole gate."""
    if LIMIT is None:
        return value, 1.0
    else:
        decay = tl.exp2(tl.minimum(value * (-2 * _LOG2_E / LIMIT), _SATURATED_TANH))
        return tl.where(tl.abs(value) >= LIMIT * _LINEAR_TANH, LIMIT - LIMIT * decay, value * (1 + decay)), 1 + decay


@triton.jit
def _gate(total: tl.tensor, EPILOGUE: tl.constexpr) -> tl.tensor:
    gate, up = _in_pairs(total)
    if EPILOGUE.activation == "situ":
        capped_gate, gate_divisor = _soft_capped(gate, EPILOGUE.limit)
        capped_up, up_divisor = _soft_capped(up, EPILOGUE.up_limit)
        if EPILOGUE.gate_beta != 0:
            capped_up += EPILOGUE.gate_beta * up_divisor
        root = tl.rsqrt(gate_divisor * up_divisor * (1 + tl.exp2(gate * -_LOG2_E)))
        return capped_gate * root * (capped_up * root)
    else:
        if EPILOGUE.up_limit is not None:
            up = tl.clamp(up, -EPILOGUE.up_limit, EPILOGUE.up_limit, tl.PropagateNan.ALL)
        if EPILOGUE.activation == "swiglu_step":
            gate = _capped(_times_sigmoid(gate, gate, 1.0), EPILOGUE.limit)
        else:
            gate = _activate(_capped(gate, EPILOGUE.limit), EPILOGUE)
        return gate * (up + EPILOGUE.gate_beta)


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
def bias_pointers(columns: tl.tensor, matrix: tl.tensor, output: tl.tuple, EPILOGUE: tl.constexpr) -> tl.tensor:
    """Where every row has the same bias."""
    places = columns % 2 * (EPILOGUE.bias_columns // 2) + columns // 2 if EPILOGUE.bias_in_halves else columns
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
    return (_gate(total, EPILOGUE) if EPILOGUE.gates else _activate(total, EPILOGUE)).to(
        tl.float16 if EPILOGUE.via_fp16 else output.y.pointer.dtype.element_ty
    )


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
) -> None:
    """Stores the fp32 sums `total`, to which the column `rows`, the row `columns` and the mask `inside` broadcast.

    They belong to one `matrix` of a stack, or to matrix 0. `output` is a `spec.plan.Output`, and EPILOGUE an
    `EpilogueSpec`. `bias` is the `column_bias`, if the kernel has loaded that already.
    """
    result = quantized(results(total, rows, columns, inside, matrix, output, EPILOGUE, bias), EPILOGUE)
    if EPILOGUE.gates:
        columns, inside = _in_pairs(columns)[0] // 2, _in_pairs(inside.broadcast_to(total.shape))[0]
    pointers = element(output.y, rows, columns) + matrix * output.y_stride
    tl.store(pointers, result, mask=inside, eviction_policy=EPILOGUE.eviction)
