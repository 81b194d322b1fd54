"""One program takes a pick's gradient back through its expert's gate. EPILOGUE is that of the layer's first product."""

import triton
import triton.language as tl

from .activations import activate, through_gate
from .dependent_launch import begin_pass
from .epilogue import quantized


@triton.jit
def gate_gradient_kernel(
    sums: tl.tensor,
    upstream: tl.tensor,
    shares: tl.tensor,
    y: tl.tensor,
    share_gradients: tl.tensor,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
    EPILOGUE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """All are contiguous. `upstream` is the hidden values' gradient, for a pick whose share were one."""
    COLUMNS: tl.constexpr = 2 if EPILOGUE.gates else 1
    row = tl.program_id(0).to(tl.int64)
    begin_pass(DEPENDENT)
    share, products = tl.load(shares + row), tl.zeros((1, BLOCK), tl.float32)
    for start in range(0, INNER, BLOCK):
        features, columns = (
            start + tl.arange(0, BLOCK)[None, :],
            COLUMNS * start + tl.arange(0, COLUMNS * BLOCK)[None, :],
        )
        inside = columns < COLUMNS * INNER
        total = tl.load(sums + row * (COLUMNS * INNER) + columns, mask=inside, other=0.0)
        gradient = tl.load(upstream + row * INNER + features, mask=features < INNER, other=0.0).to(tl.float32)
        if EPILOGUE.gates:
            hidden, by_gate, by_up = through_gate(total, EPILOGUE)
            result = tl.interleave(gradient * share * by_gate, gradient * share * by_up)
        else:
            hidden, slope = activate(total, EPILOGUE)
            result = gradient * share * slope
        products += gradient * quantized(hidden.to(y.dtype.element_ty), EPILOGUE).to(tl.float32)
        tl.store(y + row * (COLUMNS * INNER) + columns, result.to(y.dtype.element_ty), mask=inside)
    tl.store(share_gradients + row, tl.sum(products))
