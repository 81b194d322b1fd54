"""The Hopper main loop: one consumer warpgroup's accumulators over one segment, from the tiles in the ring.

A tensor's sizes are powers of two, so a tile's accumulators are a tuple of subtiles, such as of 128 and 32 tokens.
Each is an fp32 (rows, tokens).

A warpgroup works in runs of `wgmma`, and waits for the last of each. Left alone, a program's two would wait at the same
time. So above 64 tokens, on every route but W4A4's FP8, they take turns by ping-pong barriers: each starts a run only
when the other is halfway through its own.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from . import mma_sync, transposed, wgmma
from .decode import decode, load_scales, load_words
from .records import PipelineState, Ring
from .ring import advance, filled, release, wait

_FP8_RUN = gl.constexpr(128)  # columns after which W4A4 promotes the FP8 accumulators, which keep few bits, to fp32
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
    wait(filled(state.stage, SPEC), state.phase)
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
def _release_previous(state: PipelineState, wanted: gl.tensor, SPEC: gl.constexpr) -> None:
    """Hands the stage before this one back to the producer."""
    release(gl.where(state.stage == 0, SPEC.stages, state.stage) - 1, wanted, SPEC)


@gluon.jit
def _promoted(totals: gl.tuple, run: gl.tuple, FIRST: gl.constexpr) -> gl.tuple:
    """Adds a run's fragments to those of the totals from FIRST."""
    added = totals[:FIRST]
    for index in gl.static_range(len(run)):
        added += (totals[FIRST + index] + run[index],)
    return added + totals[FIRST + len(run) :]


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
    totals = wgmma.zeros(SPEC)
    # A run needs registers beside the totals, so the last tokens of W4A4's tallest tiles have a run of their own.
    FIRST: gl.constexpr = min(SPEC.run_m, SPEC.block_m) // wgmma.FRAGMENT
    SECOND_RUN: gl.constexpr = len(totals) > FIRST
    # No other warpgroup fills a lone warpgroup's pauses, and ptxas would gather W4A4's decoding in the middle of a run.
    # Waits that never block make it spread that work out.
    PACED: gl.constexpr = SPEC.promotes and SPEC.warpgroups == 1 and not SECOND_RUN
    LEAD: gl.constexpr = _LONG_LEAD if PACED and SPEC.block_m >= _LONG_LEAD_TOKENS and SPEC.overhang > 0 else 1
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
        x = wgmma.describe_x(state.stage, SPEC)
        for part in gl.static_range(PARTS):
            if part % RUN == 0:
                ping_pong_wait(WARPGROUP, SPEC)
                pending, kept = totals[:FIRST], ()
            pending = wgmma.start_part(decoded[0], x, pending, 0, part, not SPEC.promotes or part % RUN > 0, SPEC)
            kept += (decoded[0],)
            if part % RUN == max(RUN // 2 - 1, 0):
                ping_pong_arrive(WARPGROUP, SPEC)
            if SPEC.deferred_release and part == 0:
                _release_previous(state, step > 0, SPEC)
            if SECOND_RUN and part % RUN == RUN - 1:
                totals = _promoted(totals, wgmma.finish(pending), 0)
                pending = totals[FIRST:]
                for back in gl.static_range(RUN):
                    pending = wgmma.start_part(
                        kept[back], x, pending, SPEC.run_m, part + 1 - RUN + back, back > 0, SPEC
                    )
            if (PACED and part % RUN > 0) or part >= (PARTS - 1 if SPEC.promotes else SPEC.parts_in_flight):
                wgmma.wait(SPEC.parts_in_flight)
            if part == PARTS - LEAD and SPEC.steps > 1:
                words, scales = _receive(ring, coming, k + (step + more) * SPEC.block_k, row_scales, WARPGROUP, SPEC)
            decoded = decoded[1:] + (decode(words, scales, (part + LEAD) % PARTS, SPEC),)
            if part % RUN == RUN - 1:
                # Nothing stays in flight across the loop's edge: there ptxas has read accumulators too early.
                run = wgmma.finish(pending)
                totals = _promoted(totals, run, len(totals) - len(run)) if SPEC.promotes else run
        if not SPEC.deferred_release:
            release(state.stage, True, SPEC)
        state = following
    if SPEC.deferred_release:
        _release_previous(state, True, SPEC)
    return wgmma.as_subtiles(totals, SPEC), state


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
        accumulator = mma_sync.add_step(accumulator, words, scales, state.stage, SPEC)
        release(state.stage, True, SPEC)
        state = advance(state, SPEC)
    return (mma_sync.total(accumulator, SPEC),), state
