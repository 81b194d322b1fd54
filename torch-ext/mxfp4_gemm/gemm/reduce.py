"""One program sums a (BLOCK_M, BLOCK_N) tile of the split-K partials, in split order, and finishes it."""

import triton
import triton.language as tl

from .addresses import element
from .blocks import store_blocks
from .dependent_launch import begin_pass
from .epilogue import finish, results


@triton.jit(do_not_specialize=["m"])
def reduce_kernel(
    partials: tl.tuple,
    split_stride: tl.tensor,
    output: tl.tuple,
    m: tl.tensor,
    N: tl.constexpr,
    SPLITS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """With no `split_stride`, the partials are contiguous."""
    TILES_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    rows = ((tl.program_id(0) // TILES_N).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    column = (tl.program_id(0) % TILES_N).to(tl.int64) * BLOCK_N
    columns = (column + tl.arange(0, BLOCK_N))[None, :]
    inside = (rows < m) & (columns < N)
    pointers = element(partials, rows, columns)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    begin_pass(DEPENDENT)
    # Unrolled, so that the loads are in flight together.
    for _ in tl.range(SPLITS, loop_unroll_factor=min(max(SPLITS, 1), 16)):
        total += tl.load(pointers, mask=inside).to(tl.float32)
        pointers += m.to(tl.int64) * N if split_stride is None else split_stride
    if EPILOGUE.in_blocks:
        hidden = results(total, rows, columns, inside, 0, output, EPILOGUE)
        store_blocks(hidden, rows, rows < m, column, N, output, EPILOGUE)
    else:
        finish(total, rows, columns, inside, 0, output, EPILOGUE)
