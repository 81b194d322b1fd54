"""One program multiplies one or two groups of weight rows by `block_m` rows of x, over one split's span of K.

The operands are swapped: only the left one of a Hopper matrix instruction can come from registers, which is where the
weights are decoded, and only the right one can be as narrow as 8 tokens. Four warps fill a ring of tiles in shared
memory. Four more for each group decode one part of a tile while the tensor cores multiply the part before it. That
takes Gluon, Triton's dialect with explicit layouts and barriers. SPEC is a `KernelSpec`, from
`backends/hopper/launches.py`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .. import dependent_launch
from ..addresses import BAND_ROWS, banded_tile, row_scale_offsets
from ..codec import UNIT_SCALE
from ..epilogue import finish
from ..schedule import locate, row_tiles, rows_of_y
from . import layouts
from .decode import as_operand, decode, load_scales, load_words
from .fp8 import E5M2_SCALE
from .layouts import indices
from .loads import load_loop, prefetch


@gluon.jit
def _receive(
    step: gl.tensor, ring: gl.tuple, start: gl.tensor, row_scales: gl.tensor, GROUP: gl.constexpr, SPEC: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Waits for a step's tiles, and takes the group's words and scales into registers."""
    _, w_tiles, scale_tiles, filled, _ = ring
    slot = step % SPEC.stages
    mbarrier.wait(filled.index(slot), step // SPEC.stages & 1)
    scales = load_scales(scale_tiles.index(slot * SPEC.groups + GROUP), start + step * SPEC.block_k, row_scales, SPEC)
    return load_words(w_tiles.index(slot * SPEC.groups + GROUP), SPEC), scales


@gluon.jit
def _multiply_loop(
    ring: gl.tuple, start: gl.tensor, steps: gl.tensor, row_scales: gl.tensor, GROUP: gl.constexpr, SPEC: gl.constexpr
) -> gl.tensor:
    PARTS: gl.constexpr = SPEC.block_k // SPEC.part
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SPEC.block_m, 32 if SPEC.fp8 else 16])
    # FP8 instructions keep few bits of their sums, so each run of 128 starts from zero and is added to the total.
    RUN: gl.constexpr = (128 if SPEC.fp8 else SPEC.block_k) // SPEC.part
    x_tiles, _, _, _, emptied = ring
    zeros = gl.zeros([SPEC.rows, SPEC.block_m], gl.float32, SUMS)
    total = zeros
    words, scales = _receive(0, ring, start, row_scales, GROUP, SPEC)
    weights = decode(words, scales, 0, SPEC)
    # Were the loop able to run no steps, ptxas would make every matrix instruction wait for the one before it.
    for step in range(gl.maximum(steps, 1)):
        for part in gl.static_range(PARTS):
            if part % RUN == 0:
                pending = hopper.warpgroup_mma_init(zeros if SPEC.fp8 else total)
            for plane in gl.static_range(SPEC.planes):
                tokens = x_tiles.index(step % SPEC.stages * SPEC.planes + plane).slice(SPEC.part * part, SPEC.part, 1)
                pending = hopper.warpgroup_mma(
                    as_operand(weights, SUMS, SPEC),
                    tokens.permute((1, 0)),
                    pending,
                    use_acc=not SPEC.fp8 or part % RUN > 0,
                    is_async=True,
                )
            if SPEC.deferred_release and part == 0 and SPEC.stages * SPEC.block_k < SPEC.span:
                mbarrier.arrive(emptied.index((step + SPEC.stages - 1) % SPEC.stages), pred=step > 0)
            if part % RUN >= 2:  # frees the registers of an earlier part
                pending = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(2 * SPEC.planes, deps=[pending]))
            if part == PARTS - 1:
                words, scales = _receive(gl.minimum(step + 1, steps - 1), ring, start, row_scales, GROUP, SPEC)
            weights = decode(words, scales, (part + 1) % PARTS, SPEC)
            if part % RUN == RUN - 1:
                # Nothing stays in flight across the loop's edge: there ptxas has read sums before waiting for them.
                sums = hopper.warpgroup_mma_wait(0, deps=[pending])
                total = total + sums if SPEC.fp8 else sums
        if not SPEC.deferred_release and SPEC.stages * SPEC.block_k < SPEC.span:
            mbarrier.arrive(emptied.index(step % SPEC.stages))
    return total


@gluon.jit
def _row_scales(w_scales: gl.tensor, rows: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    PADDED_N: gl.constexpr = (SPEC.n + 63) // 64 * 64
    return gl.load(w_scales + row_scale_offsets(rows, SPEC.w_scales), mask=rows < PADDED_N, other=0).to(gl.int32)


@gluon.jit
def _root(row_scale: gl.tensor) -> gl.tensor:
    """The square root of the power of two by which a row of FP8 was divided. Row scales are even."""
    return (row_scale.to(gl.int32) + (2 * UNIT_SCALE - E5M2_SCALE) << 22).to(gl.float32, bitcast=True)


@gluon.jit
def _compute(
    sources: gl.tuple,
    ring: gl.tuple,
    place: gl.tuple,
    epilogue: gl.tuple,
    stack: gl.tuple,
    GROUP: gl.constexpr,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """All that one group's warps do. Two groups fall out of step, and so fill each other's pauses."""
    _, w, w_scales = sources
    m, first_m, height, first_n, start, steps = place
    x_row_scales, output, matrix = epilogue
    first_n += GROUP * SPEC.rows
    prefetch(w, w_scales, first_n, start, SPEC)
    dependent_launch.wait()
    if SPEC.fp8:
        features, _ = indices(SPEC.rows, SPEC.block_k // 32, layouts.by_block(SPEC.rows, SPEC.block_k // 32, 1))
        row_scales = _row_scales(w_scales, first_n + features, SPEC)
    else:
        row_scales = 0
    total = layouts.from_instruction_rows(_multiply_loop(ring, start, steps, row_scales, GROUP, SPEC)).permute(1, 0)

    RESULTS: gl.constexpr = layouts.results(SPEC.block_m, SPEC.rows)
    total = gl.convert_layout(total, RESULTS, assert_trivial=True)
    tokens, features = indices(SPEC.block_m, SPEC.rows, RESULTS)
    present, columns = tokens < height, first_n + features
    if SPEC.fp8:
        root = _root(gl.load(x_row_scales + first_m + tokens, mask=present, other=0))
        root *= _root(_row_scales(w_scales, columns, SPEC))
        total = total * root * root  # in two halves, because the whole factor may lie outside fp32's range
    rows = rows_of_y(gl.program_id(1).to(gl.int64) * m + first_m + tokens, matrix, m, stack)
    finish(total, rows, columns, present & (columns < SPEC.n), matrix, output, EPILOGUE)


@gluon.jit
def _allocate_ring(X_TYPE: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    """Each stage's tiles, a barrier that passes when they are filled, and one that passes when they are emptied."""
    WORDS: gl.constexpr = SPEC.block_k // 8
    SCALE_WORDS: gl.constexpr = SPEC.block_k // (128 if SPEC.scale_read == "runs" else 32)
    x_tiles = gl.allocate_shared_memory(
        X_TYPE,
        [SPEC.stages * SPEC.planes, SPEC.block_m, SPEC.block_k],
        gl.NVMMASharedLayout(128, X_TYPE.primitive_bitwidth),
    )
    w_tiles = gl.allocate_shared_memory(
        gl.int32, [SPEC.stages * SPEC.groups, SPEC.rows, WORDS], layouts.shared_words(SPEC.rows, WORDS, SPEC.w)
    )
    scale_tiles = gl.allocate_shared_memory(
        gl.int32, [SPEC.stages * SPEC.groups, SPEC.rows, SCALE_WORDS], layouts.shared_scales(SCALE_WORDS, SPEC.w_scales)
    )
    filled = gl.allocate_shared_memory(gl.int64, [SPEC.stages, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [SPEC.stages, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SPEC.stages):
        mbarrier.init(filled.index(slot), count=129 if SPEC.scale_read == "bytes" else 128)
        mbarrier.init(emptied.index(slot), count=SPEC.groups)
    return x_tiles, w_tiles, scale_tiles, filled, emptied


@gluon.jit(do_not_specialize=["m", "first_column", "columns"])
def hopper_kernel(
    x: gl.tensor,
    x_row_scales: gl.tensor,
    w: gl.tensor,
    w_scales: gl.tensor,
    output: gl.tuple,
    m: gl.tensor,
    stack: gl.tuple,
    first_column: gl.tensor,
    columns: gl.tensor,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """The grid covers `columns` columns of tiles from `first_column` on, or all if those are None."""
    BLOCK_N: gl.constexpr = SPEC.groups * SPEC.rows
    COLUMN_TILES: gl.constexpr = (SPEC.n + BLOCK_N - 1) // BLOCK_N
    tile_m, tile_n = banded_tile(
        gl.program_id(0), row_tiles(m, stack, SPEC.block_m), COLUMN_TILES if columns is None else columns, BAND_ROWS
    )
    if first_column is not None:
        tile_n += first_column
    if stack is not None:
        dependent_launch.wait()
    matrix, first_m, end = locate(tile_m.to(gl.int64), m, stack, SPEC.block_m)
    if stack is not None:
        if end == 0:
            return
        w += matrix * SPEC.w.matrix_stride
        w_scales += matrix * SPEC.w_scales.matrix_stride
    height = gl.minimum(end - first_m, SPEC.block_m).to(gl.int32)
    start = gl.program_id(1) * SPEC.span
    steps = gl.cdiv(gl.minimum(SPEC.k - start, SPEC.span), SPEC.block_k)
    place = m, first_m, height, tile_n.to(gl.int64) * BLOCK_N, start, steps
    sources, ring = (x, w, w_scales), _allocate_ring(x.dtype.element_ty, SPEC)
    if SPEC.groups == 1:
        gl.warp_specialize(
            [
                (
                    _compute,
                    (sources, ring, place, (x_row_scales, output, matrix), stack, 0, SPEC, EPILOGUE),
                ),
                (load_loop, (sources, ring, place, SPEC)),
            ],
            [4],
            [SPEC.loader_registers],
        )
    else:
        gl.warp_specialize(
            [
                (
                    _compute,
                    (sources, ring, place, (x_row_scales, output, matrix), stack, 0, SPEC, EPILOGUE),
                ),
                (
                    _compute,
                    (
                        sources,
                        ring,
                        place,
                        (x_row_scales, output, matrix),
                        stack,
                        gl.constexpr(1),
                        SPEC,
                        EPILOGUE,
                    ),
                ),
                (load_loop, (sources, ring, place, SPEC)),
            ],
            [4, 4],
            [SPEC.group_registers, SPEC.loader_registers],
        )
