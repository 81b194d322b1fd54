"""Which thread holds, and which shared-memory bank stores, each element of the Hopper kernel's tiles.

Every layout of registers is for one warpgroup of four warps, and its 64 rows of the weights.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

WARPS = gl.constexpr(4)  # of a warpgroup


@gluon.constexpr_function
def _powers(start: int, stop: int) -> list[int]:
    return [1 << bit for bit in range(start.bit_length() - 1, stop.bit_length() - 1)]


@gluon.constexpr_function
def by_block(rows: int, blocks: int, width: int, mma_sync: bool) -> gl.DistributedLinearLayout:
    """(rows, blocks * width), with a row's blocks dealt to four threads, and two neighbouring rows to each thread.

    Each warp has a quarter of the rows, or with `mma_sync` of the columns.
    """
    columns = [[0, column] for column in _powers(1, width) + _powers(4 * width, blocks * width)]
    far_rows = [[row, 0] for row in _powers(16, rows)]
    return gl.DistributedLinearLayout(
        reg_bases=[*columns[:-2], [1, 0], *far_rows] if mma_sync else [*columns, [1, 0]],
        lane_bases=[[0, width], [0, 2 * width], [2, 0], [4, 0], [8, 0]],
        warp_bases=columns[-2:] if mma_sync else far_rows,
        block_bases=[],
        shape=[rows, blocks * width],
    )


@gluon.constexpr_function
def by_run(rows: int, runs: int, mma_sync: bool) -> gl.DistributedLinearLayout:
    """`by_block` of width 1, as (rows, runs, 4)."""
    flat = by_block(rows, 4 * runs, 1, mma_sync)
    bases = flat.reg_bases, flat.lane_bases, flat.warp_bases
    registers, lanes, warp_bases = ([[row, block // 4, block % 4] for row, block in basis] for basis in bases)
    return gl.DistributedLinearLayout(registers, lanes, warp_bases, [], [rows, runs, 4])


@gluon.constexpr_function
def transposed_halves(rows: int) -> gl.DistributedLinearLayout:
    """(rows, 16 bits) of two blocks, as `ldmatrix.trans` deals them. Two warps take each block."""
    registers, lanes = [[row, 0] for row in (1, *_powers(8, rows))], [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 0], [0, 8]], [], [rows, 16])


@gluon.constexpr_function
def transposed_scales() -> gl.DistributedLinearLayout:
    """A word for each of 128 rows, in every warp. A lane has the four rows that a thread has in one instruction."""
    lanes = [[row, 0] for row in (2, 4, 16, 32, 64)]
    return gl.DistributedLinearLayout([[1, 0], [8, 0]], lanes, [[0, 0], [0, 0]], [], [128, 1])


@gluon.constexpr_function
def mma_x(tokens: int, columns: int, quarters: bool) -> gl.DistributedLinearLayout:
    """The right operand of `mma.sync`. Each warp has all the columns, or a quarter of them."""
    own, warps = (columns // 4, [[0, columns // 4], [0, columns // 2]]) if quarters else (columns, [[0, 0], [0, 0]])
    registers = [[0, column] for column in [1, *_powers(8, own)]] + [[row, 0] for row in _powers(8, tokens)]
    return gl.DistributedLinearLayout(registers, [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], warps, [], [tokens, columns])


@gluon.constexpr_function
def gathered_quarters(rows: int, tokens: int) -> gl.DistributedLinearLayout:
    """(quarter, rows, tokens), with all four quarters in the thread that `accumulator` gives the row and the token."""
    registers = [[0, 0, 1], [0, 8, 0], *([0, 0, token] for token in _powers(8, tokens)), [1, 0, 0], [2, 0, 0]]
    lanes = [[0, 0, 2], [0, 0, 4], [0, 1, 0], [0, 2, 0], [0, 4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 16, 0], [0, 32, 0]], [], [4, rows, tokens])


@gluon.constexpr_function
def subtile_heights(block_m: int) -> tuple[int, ...]:
    """A tile's subtiles are the powers of two that add up to its tokens, the largest first."""
    return tuple(tokens for tokens in _powers(1, 2 * block_m)[::-1] if block_m & tokens)


@gluon.constexpr_function
def subtile_start(block_m: int, tokens: int) -> int:
    return block_m - block_m % (2 * tokens)


@gluon.constexpr_function
def in_each_warp() -> gl.DistributedLinearLayout:
    """An element for each lane."""
    return gl.DistributedLinearLayout([], [[lane] for lane in _powers(1, 32)], [[0], [0]], [], [32])


@gluon.constexpr_function
def picks(tokens: int, top_k: int) -> gl.DistributedLinearLayout:
    """(tokens, top_k) in each warp, where a thread has the tokens that it has in `results`."""
    registers = [[1, 0], *([token, 0] for token in _powers(8, tokens)), *([0, pick] for pick in _powers(8, top_k))]
    lanes = [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 0], [0, 0]], [], [tokens, top_k])


@gluon.constexpr_function
def in_order(width: int) -> gl.BlockedLayout:
    """One dimension, of which each thread in turn takes `width`."""
    return gl.BlockedLayout([width], [32], [4], [0])


@gluon.constexpr_function
def coalesced(columns: int, vector: int, most_lanes: int) -> gl.BlockedLayout:
    """Up to `most_lanes` neighbouring threads take neighbouring vectors of a row."""
    lanes = min(columns // vector, most_lanes)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.constexpr_function
def down_rows(vector: int, lanes: int) -> gl.BlockedLayout:
    """`lanes` neighbouring threads take the same vector of neighbouring rows."""
    return gl.BlockedLayout([1, vector], [lanes, 32 // lanes], [2, 2], [0, 1])


@gluon.constexpr_function
def shared_x(bits: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(128, bits)


@gluon.constexpr_function
def shared_words(rows: int, columns: int, addressing: gl.constexpr) -> gl.SharedLinearLayout:
    """A line of 128 bytes in global memory stays one here, and the matrix instruction's reads share no bank."""
    if addressing.layout == "shuffled":
        bases, covered = [[1, 0], [2, 0], [4, 0], [1, 4], [4, 8], [8, 0]], 16
    elif addressing.layout == "tiled" or columns == 16:
        bases, covered = [[0, 4], [0, 8], [1, 0], [3, 0], [4, 4], [8, 8]], 16
    else:
        bases, covered = [[0, 4], [0, 8], [0, 16], [1, 0], [2, 16], [4, 0], [8, 0]], 32
    rest = [[row, 0] for row in _powers(16, rows)] + [[0, column] for column in _powers(covered, columns)]
    return gl.SharedLinearLayout([[0, 1], [0, 2], *bases, *rest], alignment=128)


@gluon.constexpr_function
def shared_transposed_halves() -> gl.SwizzledSharedLayout:
    """A block of each of eight rows shares no bank."""
    return gl.SwizzledSharedLayout(8, 4, 2, [1, 0])


@gluon.constexpr_function
def shared_transposed_scales() -> gl.SharedLinearLayout:
    """In the order of `transposed_scales`."""
    return gl.SharedLinearLayout([[row, 0] for row in (1, 8, 2, 4, 16, 32, 64)], alignment=128)


@gluon.constexpr_function
def shared_scales(words: int, addressing: gl.constexpr) -> gl.SwizzledSharedLayout:
    if addressing.layout == "tiled" or addressing.layout == "shuffled":
        return gl.SwizzledSharedLayout(16, 1, 4, [0, 1])
    return gl.SwizzledSharedLayout(4, max(32 // words, 2), max(words // 4, 1), [1, 0])


@gluon.jit
def opaque(value: gl.tensor) -> gl.tensor:
    """The same 32 bits. The compiler works them out here, and keeps nothing that follows from them in registers."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], value.dtype, is_pure=False, pack=1)


@gluon.jit
def indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


# The matrix instruction gives a thread rows r and r + 8. It is fed rows 2r and 2r + 1 there, so that a thread's results
# are neighbours in y and a warp stores whole 32-byte sectors, with no trip through shared memory.
@gluon.jit
def to_instruction_rows(tile: gl.tensor) -> gl.tensor:
    return tile.reshape(tile.shape[0] // 16, 8, 2, tile.shape[1]).permute(0, 2, 1, 3).reshape(tile.shape)


@gluon.jit
def from_instruction_rows(tile: gl.tensor) -> gl.tensor:
    return tile.reshape(tile.shape[0] // 16, 2, 8, tile.shape[1]).permute(0, 2, 1, 3).reshape(tile.shape)


@gluon.constexpr_function
def accumulator(tokens: int, fp8: bool) -> gl.NVMMADistributedLayout:
    """Where a matrix instruction leaves its result."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tokens, 32 if fp8 else 16])


@gluon.constexpr_function
def results(tokens: int, rows: int) -> gl.DistributedLinearLayout:
    """The accumulators after `from_instruction_rows`, transposed."""
    registers = [[0, 1], [1, 0], *([token, 0] for token in _powers(8, tokens))]
    lanes = [[2, 0], [4, 0], [0, 2], [0, 4], [0, 8]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 16], [0, 32]], [], [tokens, rows])
