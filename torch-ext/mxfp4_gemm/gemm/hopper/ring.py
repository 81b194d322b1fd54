"""The ring of stages in shared memory, through which the producer passes each step's tiles to the consumers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from . import layouts
from .records import PipelineState, Ring

_PRODUCER_THREADS = gl.constexpr(128)


@gluon.jit
def _allocate_x(X_TYPE: gl.constexpr, TOKENS: gl.constexpr, SPEC: gl.constexpr) -> gl.shared_memory_descriptor:
    LAYOUT: gl.constexpr = layouts.shared_x(X_TYPE.primitive_bitwidth)
    return gl.allocate_shared_memory(X_TYPE, [SPEC.stages * SPEC.terms, TOKENS, SPEC.block_k], LAYOUT)


@gluon.jit
def allocate(X_TYPE: gl.constexpr, SPEC: gl.constexpr) -> Ring:
    x_tiles = ()
    for power in gl.static_range(8, 2, -1):
        if SPEC.block_m >> power & 1:
            x_tiles += (_allocate_x(X_TYPE, 1 << power, SPEC),)
    SLOTS: gl.constexpr = SPEC.stages * SPEC.warpgroups
    if SPEC.transposed:
        w_tiles = gl.allocate_shared_memory(
            gl.int16, [SLOTS, SPEC.block_k, SPEC.rows // 4], layouts.shared_transposed_halves()
        )
        scale_tiles = gl.allocate_shared_memory(gl.int32, [SLOTS, SPEC.block_k, 1], layouts.shared_transposed_scales())
    else:
        WORDS: gl.constexpr = SPEC.block_k // 8
        SCALE_WORDS: gl.constexpr = SPEC.block_k // (128 if SPEC.scale_read == "runs" else 32)
        w_tiles = gl.allocate_shared_memory(
            gl.int32, [SLOTS, SPEC.rows, WORDS], layouts.shared_words(SPEC.rows, WORDS, SPEC.w)
        )
        scale_tiles = gl.allocate_shared_memory(
            gl.int32, [SLOTS, SPEC.rows, SCALE_WORDS], layouts.shared_scales(SCALE_WORDS, SPEC.w_scales)
        )
    filled = gl.allocate_shared_memory(gl.int64, [SPEC.stages, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [SPEC.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(SPEC.stages):
        mbarrier.init(filled.index(stage), count=_PRODUCER_THREADS + (SPEC.overhang > 0) + (SPEC.scale_read == "bytes"))
        mbarrier.init(emptied.index(stage), count=SPEC.warpgroups)
    if SPEC.overhang:
        fence_async_shared()  # TMA reaches the barriers through another proxy
    return Ring(x=x_tiles, w=w_tiles, scales=scale_tiles, filled=filled, emptied=emptied)


@gluon.jit
def advance(state: PipelineState, SPEC: gl.constexpr) -> PipelineState:
    wraps = state.stage == SPEC.stages - 1
    return PipelineState(stage=gl.where(wraps, 0, state.stage + 1), phase=state.phase ^ wraps.to(gl.int32))


@gluon.jit
def x_rows(tiles: gl.tuple, slot: gl.tensor, START: gl.constexpr, TOKENS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Some tokens of one term of a stage, which lie in one of the subtiles `tiles`."""
    if tiles[0].shape[1] <= START:
        return x_rows(tiles[1:], slot, START - tiles[0].shape[1], TOKENS)
    elif tiles[0].shape[1] == TOKENS:
        return tiles[0].index(slot)
    else:
        return tiles[0].index(slot).slice(START, TOKENS, 0)
