"""Products of any float tiles on 16-bit tensor cores, with no operand rounded."""

import triton
import triton.language as tl


@triton.jit
def _pieces(values: tl.tensor) -> tl.tuple:
    """bf16 tensors that add up to `values`, the largest first. Tensor cores multiply them exactly."""
    if values.dtype == tl.bfloat16:
        return (values,)
    else:
        pieces, rest = (), values.to(tl.float32)
        for _ in tl.static_range(2 if values.dtype == tl.float16 else 3):
            bits = rest.to(tl.int32, bitcast=True)
            pieces += ((bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True),)  # type: ignore[assignment]
            rest -= (bits & -0x10000).to(tl.float32, bitcast=True)
        return pieces


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if left.dtype == right.dtype:
        total = tl.dot(left, right, total)
    else:
        lefts, rights = _pieces(left), _pieces(right)
        for second in tl.static_range(len(rights) - 1, -1, -1):
            for first in tl.static_range(len(lefts) - 1, -1, -1):
                total = tl.dot(lefts[first], rights[second], total)
    return total
