"""The Hopper main loop: one consumer warpgroup's accumulators over one segment, from the tiles in the ring.

A `wgmma`'s count of tokens must be a power of two, so a tile may be several subtiles, such as 128 and 32. All multiply
the same decoded weights. The accumulators are a tuple, with one fp32 (rows, tokens) tensor for each subtile.

A warpgroup works in runs of `wgmma`, and waits for the last of each. Left alone, a program's two would wait at the same
time. So from 128 tokens, on every route but W4A4's FP8, they take turns by ping-pong barriers: each starts a run only
when the other is halfway through its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from . import layouts, mma_sync, transposed
from .decode import as_operand, decode, load_scales, load_words
from .records import PipelineState, Ring
from .ring import advance, x_rows

_FP8_RUN = gl.constexpr(128)  # columns after which W4A4 promotes the FP8 accumulators, which keep few bits, to fp32
_PARTS_IN_FLIGHT = gl.constexpr(2)  # waiting for the earlier ones frees their registers
# Parts that are decoded ahead, where K is long enough for TMA and a lone warpgroup's tile this tall. Otherwise one is.
_LONG_LEAD, _LONG_LEAD_TOKENS = gl.constexpr(3), gl.constexpr(128)
_FIRST_BARRIER = gl.constexpr(8)  # a ping-pong barrier's number, above those that Triton uses


@gluon.jit
def ping_pong_arrive(WARPGROUP: gl.constexpr, SPEC: gl.constexpr) -> None:
    if SPEC.ping_pong:
        barrier = gl.to_tensor(_FIRST_BARRIER + (WARPGROUP + 1) % SPEC.warpgroups)
        gl.inline_asm_elementwise("bar.arrive $1, 256; // $0", "=r,n", [barrier], gl.int32, is_pure=False, pack=1)


@gluon.jit
def ping_pong_wait(WARPGROUP: gl.constexpr, SPEC: gl.constexpr) -> None:
    if SPEC.ping_pong:
        barrier = gl.to_tensor(_FIRST_BARRIER + WARPGROUP)
        gl.inline_asm_elementwise("bar.sync $1, 256; // $0", "=r,n", [barrier], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _receive(
    ring: Ring, state: PipelineState, k: gl.tensor, row_scales: gl.tensor, WARPGROUP: gl.constexpr, SPEC: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Waits for a step's tiles, and takes the warpgroup's words and scales into registers."""
    mbarrier.wait(ring.filled.index(state.stage), state.phase)
    if not (SPEC.overhang or SPEC.mma_sync):
        hopper.fence_async_shared()  # `wgmma` reads x through another proxy than `cp.async` wrote it
    slot = state.stage * SPEC.warpgroups + WARPGROUP
    if SPEC.transposed:
        scales = transposed.load_scales(ring.scales.index(slot), WARPGROUP)
        return transposed.load_words(ring.w.index(slot)), scales
    else:
        scales = load_scales(ring.scales.index(slot), k, row_scales, SPEC)
        return load_words(ring.w.index(slot), SPEC), scales


@gluon.jit
def _release_previous(ring: Ring, state: PipelineState, wanted: gl.tensor, SPEC: gl.constexpr) -> None:
    """Hands the stage before this one back to the producer."""
    mbarrier.arrive(ring.emptied.index(gl.where(state.stage == 0, SPEC.stages, state.stage) - 1), pred=wanted)


@gluon.jit
def zero_accumulators(SPEC: gl.constexpr) -> gl.tuple:
    subtiles = ()
    for power in gl.static_range(8, 2, -1):
        if SPEC.block_m >> power & 1:
            subtiles += (gl.zeros([SPEC.rows, 1 << power], gl.float32, layouts.accumulator(1 << power, SPEC.fp8)),)
    return subtiles


@gluon.jit
def _start_product(
    weights: gl.tensor,
    ring: Ring,
    TOKENS: gl.constexpr,
    state: PipelineState,
    pending: gl.tensor,
    PART: gl.constexpr,
    ADD: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tensor:
    """Starts multiplying one part of a step's weights by one subtile of x."""
    operand = as_operand(weights, layouts.accumulator(TOKENS, SPEC.fp8), SPEC)
    for term in gl.static_range(SPEC.terms):
        tile = x_rows(ring.x, state.stage * SPEC.terms + term, layouts.subtile_start(SPEC.block_m, TOKENS), TOKENS)
        tokens = tile.slice(SPEC.part * PART, SPEC.part, 1)
        pending = hopper.warpgroup_mma(operand, tokens.permute((1, 0)), pending, use_acc=ADD, is_async=True)
    return pending


@gluon.jit
def _wait(pending: gl.tuple, LEFT: gl.constexpr) -> gl.tuple:
    """Until at most LEFT products are under way."""
    if len(pending) == 1:
        return (hopper.warpgroup_mma_wait(LEFT, deps=pending),)
    else:
        return hopper.warpgroup_mma_wait(LEFT, deps=pending)


@gluon.jit
def _as_pending(accumulator: gl.tuple) -> gl.tuple:
    return [hopper.warpgroup_mma_init(subtile) for subtile in accumulator]


@gluon.jit
def multiply(
    ring: Ring,
    state: PipelineState,
    k: gl.tensor,
    steps: gl.tensor,
    row_scales: gl.tensor,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
) -> tuple[gl.tuple, PipelineState]:
    """Each part of the weights is decoded while the tensor cores multiply the part before it."""
    PARTS: gl.constexpr = SPEC.block_k // SPEC.part
    RUN: gl.constexpr = _FP8_RUN // SPEC.part if SPEC.promotes else PARTS
    zeros = zero_accumulators(SPEC)
    SUBTILES: gl.constexpr = len(zeros)
    # No other warpgroup fills a lone warpgroup's pauses, and ptxas would gather W4A4's decoding in the middle of a run.
    # It moves nothing across a wait, so waits that never block spread that work out.
    PACED: gl.constexpr = SPEC.promotes and SPEC.warpgroups == 1 and SUBTILES == 1
    LEAD: gl.constexpr = _LONG_LEAD if PACED and SPEC.block_m >= _LONG_LEAD_TOKENS and SPEC.overhang > 0 else 1
    totals = zeros
    words, scales = _receive(ring, state, k, row_scales, WARPGROUP, SPEC)
    decoded = ()
    for part in gl.static_range(LEAD):
        decoded += (decode(words, scales, part, SPEC),)
    # Were the loop able to run no steps, ptxas would make every matrix instruction wait for the one before it.
    for step in range(gl.maximum(steps, 1)):
        # The last step takes its own tiles again, in place of the next one's.
        more, following = step + 1 < steps, advance(state, SPEC)
        coming = PipelineState(
            stage=gl.where(more, following.stage, state.stage), phase=gl.where(more, following.phase, state.phase)
        )
        for part in gl.static_range(PARTS):
            if part % RUN == 0:
                ping_pong_wait(WARPGROUP, SPEC)
                pending, kept = _as_pending((zeros[0],) if SPEC.promotes else totals), ()
            started, weights = (), decoded[0]
            for subtile in gl.static_range(len(pending)):
                started += (
                    _start_product(
                        weights,
                        ring,
                        zeros[subtile].shape[1],
                        state,
                        pending[subtile],
                        part,
                        not SPEC.promotes or part % RUN > 0,
                        SPEC,
                    ),
                )
            pending, kept = started, kept + (weights,)
            if part % RUN == RUN // 2 - 1:
                ping_pong_arrive(WARPGROUP, SPEC)
            if SPEC.deferred_release and part == 0:
                _release_previous(ring, state, step > 0, SPEC)
            if SPEC.promotes and SUBTILES > 1 and part % RUN == RUN - 1:
                # A run needs registers beside the totals, so FP8's second subtile has a run of its own.
                totals = (totals[0] + _wait(pending, 0)[0], totals[1])
                second = hopper.warpgroup_mma_init(zeros[1])
                for back in gl.static_range(RUN):
                    second = _start_product(
                        kept[back], ring, zeros[1].shape[1], state, second, part + 1 - RUN + back, back > 0, SPEC
                    )
                pending = (second,)
            if (PACED and part % RUN > 0) or part >= (PARTS - 1 if SPEC.promotes else _PARTS_IN_FLIGHT):
                pending = _as_pending(_wait(pending, _PARTS_IN_FLIGHT * SPEC.terms * len(pending)))
            if part == PARTS - LEAD and SPEC.steps > 1:
                words, scales = _receive(ring, coming, k + (step + more) * SPEC.block_k, row_scales, WARPGROUP, SPEC)
            decoded = decoded[1:] + (decode(words, scales, (part + LEAD) % PARTS, SPEC),)
            if part % RUN == RUN - 1:
                # Nothing stays in flight across the loop's edge: there ptxas has read accumulators too early.
                accumulator = _wait(pending, 0)
                if not SPEC.promotes:
                    totals = accumulator
                elif SUBTILES > 1:
                    totals = (totals[0], totals[1] + accumulator[0])
                else:
                    totals = (totals[0] + accumulator[0],)
        if not SPEC.deferred_release:
            mbarrier.arrive(ring.emptied.index(state.stage))
        state = following
    if SPEC.deferred_release:
        _release_previous(ring, state, True, SPEC)
    return totals, state


@gluon.jit
def multiply_by_mma_sync(
    ring: Ring,
    state: PipelineState,
    k: gl.tensor,
    steps: gl.tensor,
    row_scales: gl.tensor,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
) -> tuple[gl.tuple, PipelineState]:
    """`multiply` for `mma_sync.py`, whose matrix instructions need no waiting for."""
    accumulator = mma_sync.zeros(SPEC)
    for step in range(1 if SPEC.steps == 1 else gl.maximum(steps, 1)):
        words, scales = _receive(ring, state, k + step * SPEC.block_k, row_scales, WARPGROUP, SPEC)
        accumulator = mma_sync.add_step(accumulator, words, scales, ring.x, state.stage, SPEC)
        mbarrier.arrive(ring.emptied.index(state.stage))
        state = advance(state, SPEC)
    return (mma_sync.total(accumulator, SPEC),), state
