"""The end of every GEMM: y = activation(alpha * sum / divisor + beta * bias), cast once. Gluon kernels call it too."""

import math

import triton
import triton.language as tl

from .addresses import element

_SQRT_HALF = tl.constexpr(0.5**0.5)
_GELU_SLOPE, _GELU_CUBIC = tl.constexpr(2 * (2 / math.pi) ** 0.5), tl.constexpr(0.044715)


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
        value = value / (1 + tl.exp(-_GELU_SLOPE * value * (1 + _GELU_CUBIC * value * value)))
    elif NAME == "silu":
        value = value / (1 + tl.exp(-value))
    return value


@triton.jit
def finish(
    total: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    matrix: tl.tensor,
    output: tl.tuple,
    EPILOGUE: tl.constexpr,
) -> None:
    """Stores the fp32 sums `total`, to which `rows`, `columns` and the mask `inside` broadcast.

    They belong to one `matrix` of a stack, or to matrix 0. `output` is a `spec.plan.Output`, and EPILOGUE an
    `EpilogueSpec`.
    """
    if EPILOGUE.divides:
        total /= tl.load(output.divisor).to(tl.float32)
    if EPILOGUE.scales_sum:
        total *= output.alpha
    if EPILOGUE.adds_bias:
        addend = tl.load(element(output.bias, rows, columns) + matrix * output.bias_stride, mask=inside).to(tl.float32)
        if EPILOGUE.scales_bias:
            addend *= output.beta
        total += addend
    result = _activate(total, EPILOGUE).to(output.y.pointer.dtype.element_ty)
    tl.store(element(output.y, rows, columns) + matrix * output.y_stride, result, mask=inside)
