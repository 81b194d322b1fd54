"""For experts with a short K, where a tile would end before its loads were under way: a program sweeps several tiles.

It keeps all of K of its rows of x in registers, in strips. While it multiplies them by half a tile of the weights and
stores the results, it loads the next half. Weight-only decodes that one, and loads the one after. No two waves share a
weight, so there is no LDS and no barrier.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna4

from ...addresses import data_offsets, scale_offsets
from . import halves, layouts, library, order
from .finish import Corner, finish, moved

_MINUS_ZERO = gl.constexpr(-(2**31))  # as bits. Unlike zero, adding it changes no value, so LLVM drops the addition


@gluon.constexpr_function
def _blocks_of(step: int, k: int, block_k: int) -> int:
    """BLOCKS for `halves.load`."""
    return k % block_k // 32 if step == k // block_k else 0


@gluon.jit
def _load_steps(half: halves.Half, offsets: gl.tuple, SIDE: gl.constexpr, LOOP: gl.constexpr) -> gl.tuple:
    steps: gl.tuple = ()
    for step in gl.static_range(LOOP.span // LOOP.block_k):
        data, scales = halves.load(half, step, offsets, SIDE, _blocks_of(step, LOOP.k, LOOP.block_k))
        steps += ((halves.arranged(data, SIDE), scales),)
    return steps


@gluon.jit
def _operands(loaded: gl.tuple, SIDE: gl.constexpr, LOOP: gl.constexpr) -> gl.tuple:
    steps: gl.tuple = ()
    for step in gl.static_range(len(loaded)):
        steps += (
            halves.as_operand(
                halves.with_scale_image(loaded[step], step, SIDE, _blocks_of(step, LOOP.k, LOOP.block_k)), step, SIDE
            ),
        )
    return steps


@gluon.jit
def _load_half(
    weights: halves.Half,
    column: gl.tensor,
    matrix: gl.tensor,
    output: gl.tuple,
    W: gl.constexpr,
    EPILOGUE: gl.constexpr,
    LOOP: gl.constexpr,
) -> gl.tuple:
    """The weights from that column on, and their bias."""
    DATA: gl.constexpr = LOOP.w
    SCALES: gl.constexpr = LOOP.w_scales
    columns = gl.arange(0, W.data.rows, gl.SliceLayout(0, layouts.sums(W.split, W.floats)))
    if EPILOGUE.bias_columns:
        bias = cdna4.buffer_load(output.bias.pointer + matrix.to(gl.int64) * output.bias_stride + column, columns)
    else:
        bias = gl.zeros_like(columns)
    return _load_steps(weights, (data_offsets(column, 0, DATA), scale_offsets(column, 0, SCALES)), W, LOOP), bias


@gluon.jit
def _ready(loaded: gl.tuple, excess: gl.tensor, W: gl.constexpr, LOOP: gl.constexpr) -> tuple[gl.tuple, gl.tensor]:
    """A half as `_multiply` takes it, and the largest excess with its own."""
    weights = _operands(loaded[0], W, LOOP)
    if W.decodes:
        for step in gl.static_range(len(weights)):
            excess = gl.maximum(excess, weights[step][1])
    return (weights, library.opaque(loaded[1].to(gl.float32))), excess


@gluon.jit
def _multiply(
    strips: gl.tuple,
    half: gl.tuple,
    corner: Corner,
    output: gl.tuple,
    X: gl.constexpr,
    W: gl.constexpr,
    EPILOGUE: gl.constexpr,
    N: gl.constexpr,
) -> None:
    """The sums start from the bias, which spares an addition for each."""
    weights, bias = half
    nothing = gl.to_tensor(_MINUS_ZERO).to(gl.float32, bitcast=True)
    for strip in gl.static_range(len(strips)):
        total = bias[None, :].broadcast_to(X.data.rows, W.data.rows)
        for step in gl.static_range(len(weights)):
            total = halves.add(total, strips[strip][step], weights[step], X)
        library.order(order.of_strip(strip, len(strips), len(weights), halves.products(X, W), X, W))
        finish(total, corner, strip * X.data.rows, output, EPILOGUE, N, nothing)


@gluon.jit
def sweep(
    x: gl.tuple,
    x_scales: gl.tuple,
    w: gl.tensor,
    w_scales: gl.tensor,
    row: gl.tensor,
    m: gl.tensor,
    corner: Corner,
    output: gl.tuple,
    ROWS: gl.constexpr,
    STRIP: gl.constexpr,
    EPILOGUE: gl.constexpr,
    LOOP: gl.constexpr,
) -> gl.tensor:
    """Whole tiles from the corner's column on. Returns weight-only's largest excess."""
    WIDTH: gl.constexpr = LOOP.block_n // 2
    SHARED: gl.constexpr = halves.shared(STRIP, LOOP.block_k, LOOP.weight_only, True)
    X_SCALES: gl.constexpr = None if LOOP.x_scales is None else LOOP.x_scales.layout
    X: gl.constexpr = halves.x_side(STRIP, x.pointer.dtype.element_ty == gl.float8e4nv, X_SCALES, SHARED)
    W: gl.constexpr = halves.weights_side(WIDTH, LOOP.w.layout, LOOP.w_scales.layout, 0, False, SHARED)
    LEAD: gl.constexpr = 2 * WIDTH if W.decodes else WIDTH  # of the loads over the products
    first, matrix = corner.column, corner.matrix
    weights = halves.open_weights(w, w_scales, 0, W, LOOP)
    ready = _load_half(weights, first, matrix, output, W, EPILOGUE, LOOP)
    loaded = _load_half(weights, first + (LEAD - WIDTH), matrix, output, W, EPILOGUE, LOOP)
    strips: gl.tuple = ()
    for strip in gl.static_range(ROWS // STRIP):
        rows = halves.open_x(x, x_scales, None, row + strip * STRIP, m, X, LOOP)
        strips += (_operands(_load_steps(rows, (0, 0), X, LOOP), X, LOOP),)
    ready, excess = _ready(ready, gl.zeros_like(_operands(ready[0], W, LOOP)[0][1]), W, LOOP)
    last = gl.minimum(first + LOOP.sweep * LOOP.block_n, LOOP.n) - WIDTH
    gl.assume(first >= 0)
    gl.assume(first < last)
    order.await_loads()  # or every turn would wait as the first must, and so for its own stores
    for column in range(first, last, LOOP.block_n):
        for offset in gl.static_range(0, 2 * WIDTH, WIDTH):
            ahead = gl.minimum(column + offset + LEAD, last)
            later = _load_half(weights, ahead, matrix, output, W, EPILOGUE, LOOP)
            following, excess = _ready(loaded, excess, W, LOOP)
            half = ready if W.decodes else following
            _multiply(strips, half, moved(corner, column - first + offset), output, X, W, EPILOGUE, LOOP.n)
            ready, loaded = following, later
    return excess
