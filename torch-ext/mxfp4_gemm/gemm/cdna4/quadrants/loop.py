"""The loop for large tiles: x's top and bottom halves times the weights' left and right ones, a quadrant at a time.

One wave has each SIMD, so only its own instructions can fill the time that a matrix instruction takes. While it
multiplies one quadrant, it reads from LDS a half that a later quadrant needs, and starts the copy of another half for
the step after next:

    quadrant        reads               copies
    top left        bottom              left
    bottom left     right               top
    top right       the next left       bottom
    bottom right    the next top        right

Each read replaces a half that is finished with, so four halves are all that the registers hold. Before every second
quadrant the waves wait for two copies, and meet at a barrier, which also frees the slots that they have just read.

The bottom half may be lower than the top. For weight-only, a read of the weights also decodes them to bf16.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4 import async_copy

from . import halves, layouts, library, order
from .ring import SLOTS

LEAST_STEPS = SLOTS.value
_FEWEST_ROLLED_STEPS = gl.constexpr(8)
_PAIRS_IN_FLIGHT = gl.constexpr(2)  # of halves, still on their way to LDS once a wait is over


class Halves(NamedTuple):
    top: halves.Half
    bottom: halves.Half
    left: halves.Half
    right: halves.Half


class Registers(NamedTuple):
    """What one step hands to the next."""

    sums: Any  # top left, bottom left, top right and bottom right
    top: Any
    left: Any
    excess: Any  # for weight-only, the largest so far: see `trust.py`


@gluon.jit
def _meet() -> None:
    """After it, all waves' copies of the next two halves have arrived, and none still reads the two before."""
    order.await_reads()
    async_copy.wait_group(_PAIRS_IN_FLIGHT)  # Triton follows it with a barrier
    order.fence()


@gluon.jit
def _nth_step(turn: gl.tensor, split: gl.tensor, LOOP: gl.constexpr) -> gl.tensor:
    """Where K ends within a step, that step is taken first, so that the loop needs no mask.

    The last two turns copy the last step again, unused: code of their own would make the sums spill.
    """
    WHOLE_STEPS: gl.constexpr = (LOOP.k if LOOP.overruns else LOOP.span) // LOOP.block_k
    if LOOP.overruns:
        return gl.where(turn == 0, WHOLE_STEPS, gl.minimum(turn, WHOLE_STEPS) - 1)
    else:
        return split * WHOLE_STEPS + gl.minimum(turn, WHOLE_STEPS - 1)


@gluon.jit
def _step(
    registers: Registers,
    tile: Halves,
    slot: gl.tensor,
    turn: gl.tensor,
    split: gl.tensor,
    TOP: gl.constexpr,
    BOTTOM: gl.constexpr,
    W: gl.constexpr,
    LOOP: gl.constexpr,
) -> Registers:
    """Multiplies the step that is in `slot`, and starts to copy the step after next into it."""
    UPPER: gl.constexpr = halves.products(TOP, W)
    LOWER: gl.constexpr = halves.products(BOTTOM, W)
    sums, top, left, excess = registers
    gl.assume(turn >= 0)
    step, following, ahead = (
        _nth_step(turn, split, LOOP),
        _nth_step(turn + 1, split, LOOP),
        _nth_step(turn + 2, split, LOOP),
    )

    _meet()
    bottom = halves.read(tile.bottom, slot, step, BOTTOM)
    halves.copy(tile.left, slot, ahead, W)
    top_left = halves.add(sums[0], top, left, TOP)
    library.order(order.of_quadrant(UPPER, BOTTOM, W))

    right = halves.read(tile.right, slot, step, W)
    halves.copy(tile.top, slot, ahead, TOP)
    async_copy.commit_group()
    bottom_left = halves.add(sums[1], bottom, left, BOTTOM)
    library.order(order.of_quadrant(LOWER, W, TOP))

    _meet()
    left = halves.read(tile.left, slot ^ 1, following, W)
    halves.copy(tile.bottom, slot, ahead, BOTTOM)
    top_right = halves.add(sums[2], top, right, TOP)
    library.order(order.of_quadrant(UPPER, W, BOTTOM))

    top = halves.read(tile.top, slot ^ 1, following, TOP)
    halves.copy(tile.right, slot, ahead, W)
    async_copy.commit_group()
    bottom_right = halves.add(sums[3], bottom, right, BOTTOM)
    if W.decodes:
        excess = gl.maximum(excess, gl.maximum(left[1], right[1]))
    library.order(order.of_quadrant(LOWER, TOP, W))
    top, left = halves.carried(top, TOP), halves.carried(left, W)
    return Registers(sums=(top_left, bottom_left, top_right, bottom_right), top=top, left=left, excess=excess)


@gluon.jit
def _fill(
    tile: Halves,
    slot: gl.tensor,
    step: gl.tensor,
    TOP: gl.constexpr,
    BOTTOM: gl.constexpr,
    W: gl.constexpr,
    BLOCKS: gl.constexpr,
) -> None:
    """Copies one of the first two steps, in the same pairs as `_step`."""
    halves.copy(tile.left, slot, step, W, BLOCKS)
    halves.copy(tile.top, slot, step, TOP, BLOCKS)
    async_copy.commit_group()
    halves.copy(tile.bottom, slot, step, BOTTOM, BLOCKS)
    halves.copy(tile.right, slot, step, W, BLOCKS)
    async_copy.commit_group()


@gluon.jit
def multiply(
    x: gl.tuple,
    x_scales: gl.tuple,
    sources: gl.tensor,
    w: gl.tensor,
    w_scales: gl.tensor,
    row: gl.tensor,
    m: gl.tensor,
    column: gl.tensor,
    split: gl.tensor,
    TOP_ROWS: gl.constexpr,
    BOTTOM_ROWS: gl.constexpr,
    LOOP: gl.constexpr,
) -> Registers:
    """As the last step leaves them. The other arguments are as in the general loop, `../loop.py`."""
    FP8: gl.constexpr = x.pointer.dtype.element_ty == gl.float8e4nv
    WIDTH: gl.constexpr = LOOP.block_n // 2
    SHARED: gl.constexpr = halves.shared(BOTTOM_ROWS, LOOP.block_k, LOOP.weight_only, False)
    X_SCALES: gl.constexpr = None if LOOP.x_scales is None else LOOP.x_scales.layout
    TOP: gl.constexpr = halves.x_side(TOP_ROWS, FP8, X_SCALES, SHARED)
    BOTTOM: gl.constexpr = halves.x_side(BOTTOM_ROWS, FP8, X_SCALES, SHARED)
    W: gl.constexpr = halves.weights_side(
        WIDTH, LOOP.w.layout, LOOP.w_scales.layout, LOOP.w.gate_run, LOOP.stream_weights, SHARED
    )
    tile = Halves(
        top=halves.open_x(x, x_scales, sources, row, m, TOP, LOOP),
        bottom=halves.open_x(x, x_scales, sources, row + TOP_ROWS, m, BOTTOM, LOOP),
        left=halves.open_weights(w, w_scales, column, W, LOOP),
        right=halves.open_weights(w, w_scales, column + WIDTH, W, LOOP),
    )
    STEPS: gl.constexpr = LOOP.span // LOOP.block_k
    first = _nth_step(gl.to_tensor(0), split, LOOP)
    _fill(tile, 0, first, TOP, BOTTOM, W, LOOP.k // 32 % W.blocks)
    _fill(tile, 1, _nth_step(gl.to_tensor(1), split, LOOP), TOP, BOTTOM, W, 0)
    async_copy.wait_group(_PAIRS_IN_FLIGHT + 1)
    upper = gl.zeros((TOP_ROWS, WIDTH), gl.float32, layouts.sums(W.split, W.floats))
    lower = gl.zeros((BOTTOM_ROWS, WIDTH), gl.float32, layouts.sums(W.split, W.floats))
    top, left = halves.read(tile.top, 0, first, TOP), halves.read(tile.left, 0, first, W)
    top, left = halves.carried(top, TOP), halves.carried(left, W)
    excess = left[1] if LOOP.weight_only else gl.to_tensor(0)
    registers = Registers(sums=(upper, lower, upper, lower), top=top, left=left, excess=excess)
    # With two steps to a trip the slots are constants, which removes most of the address arithmetic. The largest tile
    # and weight-only have twice the matrix instructions to hide it behind. An odd step left over would spill.
    TRIP: gl.constexpr = 1 if TOP_ROWS == WIDTH or LOOP.weight_only or STEPS % SLOTS else SLOTS
    steps = STEPS
    if STEPS < _FEWEST_ROLLED_STEPS:  # the count is hidden, as LLVM would unroll the loop and then spill
        steps = gl.inline_asm_elementwise("", "=s,0", [gl.to_tensor(STEPS)], gl.int32, is_pure=True, pack=1)
        gl.assume(steps > 0)
    for start in range(0, steps, TRIP):
        for turn in gl.static_range(TRIP):
            slot = start & 1 if TRIP == 1 else turn
            registers = _step(registers, tile, slot, start + turn, split, TOP, BOTTOM, W, LOOP)
    async_copy.wait_group(0)
    return registers
