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
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna4
from triton.experimental.gluon.language.amd.cdna4 import async_copy

from . import halves, layouts, order
from .ring import SLOTS

# With fewer, a loop of one trip would be no loop, and Triton 3.6 could move its MFMAs into a masked store's branch.
LEAST_STEPS = 4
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


@gluon.jit
def _add(total: gl.tensor, x: gl.tuple, w: gl.tuple, X: gl.constexpr) -> gl.tensor:
    FORMAT: gl.constexpr = X.format
    return cdna4.mfma_scaled(x[0], x[1], FORMAT, w[0], w[1], "e2m1", total)


@gluon.jit
def _meet() -> None:
    """After it, all waves' copies of the next two halves have arrived, and none still reads the two before."""
    order.await_reads()
    async_copy.wait_group(_PAIRS_IN_FLIGHT)  # Triton follows it with a barrier
    order.fence()


@gluon.jit
def _step(
    registers: Registers, tile: Halves, slot: gl.tensor, ahead: gl.tensor, X: gl.constexpr, W: gl.constexpr
) -> Registers:
    """Multiplies the step that is in `slot`, and starts to copy step `ahead` into it."""
    PRODUCTS: gl.constexpr = order.products(X.data.rows, W.data.rows, X.blocks)
    sums, top, left = registers

    _meet()
    bottom = halves.read(tile.bottom, slot, X)
    halves.copy(tile.left, slot, ahead, W)
    top_left = _add(sums[0], top, left, X)
    order.interleave(PRODUCTS, X.reads, W.copies)

    right = halves.read(tile.right, slot, W)
    halves.copy(tile.top, slot, ahead, X)
    async_copy.commit_group()
    bottom_left = _add(sums[1], bottom, left, X)
    order.interleave(PRODUCTS, W.reads, X.copies)

    _meet()
    left = halves.read(tile.left, slot ^ 1, W)
    halves.copy(tile.bottom, slot, ahead, X)
    top_right = _add(sums[2], top, right, X)
    order.interleave(PRODUCTS, W.reads, X.copies)

    top = halves.read(tile.top, slot ^ 1, X)
    halves.copy(tile.right, slot, ahead, W)
    async_copy.commit_group()
    bottom_right = _add(sums[3], bottom, right, X)
    order.interleave(PRODUCTS, X.reads, W.copies)
    return Registers(sums=(top_left, bottom_left, top_right, bottom_right), top=top, left=left)


@gluon.jit
def _fill(
    tile: Halves, slot: gl.tensor, step: gl.tensor, X: gl.constexpr, W: gl.constexpr, BLOCKS: gl.constexpr
) -> None:
    """Copies one of the first two steps, in the same pairs as `_step`."""
    halves.copy(tile.left, slot, step, W, BLOCKS)
    halves.copy(tile.top, slot, step, X, BLOCKS)
    async_copy.commit_group()
    halves.copy(tile.bottom, slot, step, X, BLOCKS)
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
    LOOP: gl.constexpr,
) -> gl.tuple:
    """The four quadrants' sums, in `Registers`' order. The other arguments are as in the general loop, `../loop.py`."""
    FP8: gl.constexpr = x.pointer.dtype.element_ty == gl.float8e4nv
    HEIGHT: gl.constexpr = LOOP.block_m // 2
    WIDTH: gl.constexpr = LOOP.block_n // 2
    X: gl.constexpr = halves.side(0, HEIGHT, LOOP.block_k, "plain", None if FP8 else LOOP.x_scales.layout, False)
    W: gl.constexpr = halves.side(
        1, WIDTH, LOOP.block_k, LOOP.w.layout, LOOP.w_scales.layout, LOOP.stream_weights, LOOP.w.gate_run
    )
    tile = Halves(
        top=halves.open_x(x, x_scales, sources, row, m, X, LOOP),
        bottom=halves.open_x(x, x_scales, sources, row + HEIGHT, m, X, LOOP),
        left=halves.open_weights(w, w_scales, column, W, LOOP),
        right=halves.open_weights(w, w_scales, column + WIDTH, W, LOOP),
    )
    # Where K ends within a step, that step is taken first, so that the loop needs no mask.
    ODD_BLOCKS: gl.constexpr = LOOP.k // 32 % X.blocks
    WHOLE_STEPS: gl.constexpr = (LOOP.k if LOOP.overruns else LOOP.span) // LOOP.block_k
    STEPS: gl.constexpr = WHOLE_STEPS + (1 if ODD_BLOCKS else 0)
    last = (split + 1) * WHOLE_STEPS - 1
    second = last - (STEPS - 2)
    _fill(tile, 0, last + 1 if ODD_BLOCKS else second - 1, X, W, ODD_BLOCKS)
    _fill(tile, 1, second, X, W, 0)
    async_copy.wait_group(_PAIRS_IN_FLIGHT + 1)
    zeros = gl.zeros((HEIGHT, WIDTH), gl.float32, layouts.sums())
    registers = Registers(
        sums=(zeros, zeros, zeros, zeros), top=halves.read(tile.top, 0, X), left=halves.read(tile.left, 0, W)
    )
    # FP8's step has half the matrix instructions to hide its address arithmetic behind. With two steps to a trip the
    # slots are constants, which removes most of it. FP4 has no registers to spare for that.
    TRIP: gl.constexpr = SLOTS if FP8 else 1
    if STEPS % TRIP:
        registers = _step(registers, tile, 0, second + 1, X, W)
    for first in range(STEPS % TRIP, STEPS, TRIP):
        for turn in gl.static_range(TRIP):
            slot = (first if TRIP == 1 else STEPS % TRIP + turn) & 1
            # The last two steps copy the last one again, unused: code of their own would make the sums spill.
            registers = _step(registers, tile, slot, gl.minimum(second + first + turn + 1, last), X, W)
    async_copy.wait_group(0)
    return registers.sums
