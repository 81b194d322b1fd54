"""The end of every GEMM: y = activation(alpha * sum / divisor + beta * bias), cast once. Gluon kernels call it too.

A gate takes the activation's place, and makes one result of each two columns: see `spec.activations.Gate`.
"""

import math

import triton
import triton.language as tl

from .addresses import element

_SQRT_HALF, _LOG2_E = tl.constexpr(0.5**0.5), tl.constexpr(math.log2(math.e))
_GELU_SLOPE, _GELU_CUBIC = tl.constexpr(2 * (2 / math.pi) ** 0.5), tl.constexpr(0.044715)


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
def _gate(total: tl.tensor, EPILOGUE: tl.constexpr) -> tl.tensor:
    gate, up = _in_pairs(total)
    LIMIT: tl.constexpr = EPILOGUE.limit
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)
    return _activate(gate, EPILOGUE) * (up + EPILOGUE.gate_beta)


@triton.jit
def column_bias(columns: tl.tensor, matrix: tl.tensor, output: tl.tuple, EPILOGUE: tl.constexpr) -> tl.tensor:
    """As it is stored, where every row has the same."""
    places = columns % 2 * (EPILOGUE.bias_columns // 2) + columns // 2 if EPILOGUE.bias_in_halves else columns
    pointers = output.bias.pointer + matrix * output.bias_stride + places * output.bias.column_stride
    return tl.load(pointers, mask=columns < EPILOGUE.bias_columns)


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
    """What `finish` stores. With a gate they have half the columns."""
    if EPILOGUE.divides:
        total /= tl.load(output.divisor).to(tl.float32)
    if EPILOGUE.scales_sum:
        total *= output.alpha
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
        output.y.pointer.dtype.element_ty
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
    result = results(total, rows, columns, inside, matrix, output, EPILOGUE, bias)
    if EPILOGUE.gates:
        columns, inside = _in_pairs(columns)[0] // 2, _in_pairs(inside.broadcast_to(total.shape))[0]
    tl.store(element(output.y, rows, columns) + matrix * output.y_stride, result, mask=inside)
