"""The end of every GEMM: y = activation(alpha * sum + beta * bias), cast once. Gluon kernels call it too."""

import triton
import triton.language as tl

from .addresses import element


@triton.jit
def _activate(value: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    # Comparisons rather than maximum and minimum, which would turn NaN into a number.
    if NAME == "relu":
        value = tl.where(value < 0, 0.0, value)
    elif NAME == "relu6":
        value = tl.where(value < 0, 0.0, tl.where(value > 6, 6.0, value))
    elif NAME == "gelu":
        value = 0.5 * value * (1 + tl.erf(value * 0.7071067811865476))
    elif NAME == "gelu_tanh":  # (1 + tanh(u)) / 2 is the sigmoid of 2u
        value = value / (1 + tl.exp(-1.5957691216057308 * value * (1 + 0.044715 * value * value)))
    elif NAME == "silu":
        value = value / (1 + tl.exp(-value))
    return value


@triton.jit
def finish(
    total: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    y: tl.tuple,
    bias: tl.tuple,
    alpha: tl.tensor,
    beta: tl.tensor,
    ACTIVATION: tl.constexpr,
    stack: tl.tuple = None,
    matrix: tl.tensor = 0,
    m: tl.tensor = 0,
) -> None:
    """`rows`, `columns` and `inside` broadcast to the fp32 `total`. `bias`, `alpha` and `beta` may be None.

    With a `stack`, the tile belongs to that `matrix`, and `rows` counts among all `m` rows of x.
    """
    y_offset, bias_offset = 0, 0
    if stack is not None:
        y_offset, bias_offset = matrix * stack.y_stride, matrix * stack.bias_stride
        if stack.batch:
            rows -= matrix * (m // stack.matrices)
        if stack.divides:
            total /= tl.load(stack.divisor).to(tl.float32)
    if alpha is not None:
        total *= alpha
    if bias is not None:
        addend = tl.load(element(bias, rows, columns) + bias_offset, mask=inside).to(tl.float32)
        if beta is not None:
            addend *= beta
        total += addend
    result = _activate(total, ACTIVATION).to(y.pointer.dtype.element_ty)
    tl.store(element(y, rows, columns) + y_offset, result, mask=inside)
