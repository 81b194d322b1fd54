"""The loading warps: they copy each step's tiles from global to shared memory, ahead of the multiplying warps.

Whatever lies past the last row or past K is not read, and arrives as zeros.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from .. import dependent_launch
from ..addresses import data_offsets, scale_offsets
from . import layouts
from .layouts import indices

# Renamed in Triton 3.8.
_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def _inside(rows: gl.tensor, columns: gl.tensor, row: gl.tensor, k: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """Only the tests that can fail. `rows` counts from `row`, and `columns` counts elements from `k`."""
    inside = (columns < SPEC.k - k) if SPEC.k % SPEC.block_k else columns >= 0
    return inside & ((rows < (SPEC.n - row).to(gl.int32)) if SPEC.n % (SPEC.groups * SPEC.rows) else rows >= 0)


@gluon.jit
def _copy_x(
    tile: gl.shared_memory_descriptor, x: gl.tensor, height: gl.tensor, k: gl.tensor, SPEC: gl.constexpr
) -> None:
    """`x` points at the tile's first row."""
    VECTOR: gl.constexpr = 16 if SPEC.fp8 else 8
    rows, columns = indices(SPEC.block_m, SPEC.block_k, layouts.coalesced(SPEC.block_k, VECTOR, 8))
    inside = rows < height
    if SPEC.x_columns % SPEC.block_k:
        inside &= columns // 32 * 32 < SPEC.x_columns - k
    _copy(tile, x + k + columns + rows.to(gl.int64) * SPEC.x_stride, mask=inside)


@gluon.jit
def _copy_weights(
    tile: gl.shared_memory_descriptor, w: gl.tensor, row: gl.tensor, k: gl.tensor, SPEC: gl.constexpr
) -> None:
    """The tile holds 32-bit words of eight weights."""
    W: gl.constexpr = SPEC.w
    WORDS: gl.constexpr = tile.shape[1]
    LAYOUT: gl.constexpr = (
        layouts.down_rows(4, 16)
        if W.layout == "shuffled"
        else layouts.coalesced(WORDS, 4, 4 if W.layout == "tiled" else 8)
    )
    rows, words = indices(SPEC.rows, WORDS, LAYOUT)
    corner = (w + data_offsets(row, (k // 2).to(gl.int64), W)).to(gl.pointer_type(gl.int32))
    pointers = corner + (data_offsets(rows.to(gl.int64), words // 4 * 16, W) >> 2) + words % 4
    pointers = gl.max_contiguous(gl.multiple_of(pointers, [16, 16]), [1, 4])
    _copy(tile, pointers, mask=_inside(rows, words // 4 * 32, row, k, SPEC))


@gluon.jit
def _copy_scales(
    tile: gl.shared_memory_descriptor, scales: gl.tensor, row: gl.tensor, k: gl.tensor, SPEC: gl.constexpr
) -> None:
    """The smallest asynchronous copy is a word, so the tile holds the word around each scale, or run of four."""
    SCALES: gl.constexpr = SPEC.w_scales
    WORDS: gl.constexpr = tile.shape[1]
    PER_WORD: gl.constexpr = SPEC.block_k // 32 // WORDS
    BY_ROW: gl.constexpr = SCALES.layout != "tiled" and SCALES.layout != "shuffled"
    LAYOUT: gl.constexpr = layouts.coalesced(WORDS, 1, 8) if BY_ROW else layouts.down_rows(1, 32)
    rows, words = indices(SPEC.rows, WORDS, LAYOUT)
    corner = scale_offsets(row, (k // 32).to(gl.int64), SCALES)
    offsets = scale_offsets(rows.to(gl.int64), (words * PER_WORD).to(gl.int64), SCALES)
    inside = _inside(rows, words * (32 * PER_WORD), row, k, SPEC)
    if SPEC.scale_read == "bytes":
        tile.store(gl.load(scales + corner + offsets, mask=inside, other=0).to(gl.int32) * 0x01010101)
    else:
        _copy(tile, scales.to(gl.pointer_type(gl.int32)) + (corner >> 2) + (offsets >> 2), mask=inside)


@gluon.jit
def load_loop(sources: gl.tuple, ring: gl.tuple, place: gl.tuple, SPEC: gl.constexpr) -> None:
    x, w, w_scales = sources
    x_tiles, w_tiles, scale_tiles, filled, emptied = ring
    m, first_m, height, first_n, start, steps = place
    dependent_launch.wait()
    dependent_launch.release()
    for step in range(steps):
        k, slot = start + step * SPEC.block_k, step % SPEC.stages
        mbarrier.wait(emptied.index(slot), (step // SPEC.stages & 1) ^ 1)
        for group in gl.static_range(SPEC.groups):
            row = first_n + group * SPEC.rows
            _copy_weights(w_tiles.index(slot * SPEC.groups + group), w, row, k, SPEC)
            _copy_scales(scale_tiles.index(slot * SPEC.groups + group), w_scales, row, k, SPEC)
        for plane in gl.static_range(SPEC.planes):
            _copy_x(
                x_tiles.index(slot * SPEC.planes + plane), x + (first_m + plane * m) * SPEC.x_stride, height, k, SPEC
            )
        async_copy.mbarrier_arrive(filled.index(slot), increment_count=False)
        if SPEC.scale_read == "bytes":
            mbarrier.arrive(filled.index(slot))  # for the plain stores
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _prefetch_runs(pointers: gl.tensor, wanted: gl.tensor, size: gl.tensor) -> None:
    """Takes the whole 16-byte pieces of `size` bytes at each pointer."""
    first = pointers.to(gl.int64)
    skipped = -first.to(gl.int32) & 15
    gl.inline_asm_elementwise(
        "{ .reg .pred any; setp.gt.s32 any, $2, 0; @any cp.async.bulk.prefetch.L2.global [$1], $2; } // $0",
        "=r,l,r",
        [first + skipped, gl.where(wanted, size - skipped & -16, 0)],
        gl.int32,
        is_pure=False,
        pack=1,
    )


@gluon.jit
def prefetch(w: gl.tensor, scales: gl.tensor, row: gl.tensor, k: gl.tensor, SPEC: gl.constexpr) -> None:
    """Asks L2 for a group's first weights. That is safe while an earlier kernel runs, because L2 sees every write."""
    depth = gl.minimum(SPEC.k - k, min(SPEC.span, 1024))
    # One thread asks for each run of rows whose bytes are contiguous, and the runs are dealt over the warps.
    threads = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    order = threads % 32 * 4 + threads // 32
    HEIGHT: gl.constexpr = 64 if SPEC.w.layout == "tiled" else 16 if SPEC.w.layout == "shuffled" else 1
    rows = row + order * HEIGHT
    pointers = w + data_offsets(rows, (k // 2).to(gl.int64), SPEC.w)
    _prefetch_runs(pointers, (order < SPEC.rows // HEIGHT) & (rows < SPEC.n), depth // 2 * HEIGHT)
    if SPEC.w_scales.column_stride == 1:
        SCALE_HEIGHT: gl.constexpr = 64 if SPEC.w.layout == "tiled" else 32 if SPEC.w_scales.layout == "shuffled" else 1
        rows = row + order * SCALE_HEIGHT
        pointers = scales + scale_offsets(
            rows, (k // 256 * 8 if SPEC.w_scales.layout == "shuffled" else k // 32).to(gl.int64), SPEC.w_scales
        )
        _prefetch_runs(pointers, (order < SPEC.rows // SCALE_HEIGHT) & (rows < SPEC.n), depth // 32 * SCALE_HEIGHT)
