"""The Hopper main loop: one group's fp32 sums over one segment, from the tiles that arrive in the ring.

A matrix instruction's count of tokens must be a power of two, so a tile may be several slabs, such as 128 and 32.
All multiply the same decoded weights. The sums are a tuple, with one (rows, tokens) tensor for each slab.

A group works in runs of matrix instructions, and waits for the last of each. Left alone, a program's two groups would
wait at the same time. So with wide 16-bit tiles they pass a baton: each starts a run only when the other is halfway
through.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from . import layouts, quarters
from .decode import as_operand, decode, load_scales, load_words
from .records import Ring, Turn

_FP8_RUN = gl.constexpr(128)  # columns after which W4A4 moves the FP8 instructions' sums, which keep few bits, to fp32
_PARTS_IN_FLIGHT = gl.constexpr(2)  # waiting for the earlier ones frees their registers
# Parts that are decoded ahead, where K is long enough for TMA and a lone group's tile this tall. Otherwise one is.
_LONG_LEAD, _LONG_LEAD_TOKENS = gl.constexpr(3), gl.constexpr(128)
_FIRST_BATON = gl.constexpr(8)  # a hardware barrier's number, above those that Triton uses


@gluon.jit
def next_turn(turn: Turn, SPEC: gl.constexpr) -> Turn:
    wraps = turn.stage == SPEC.stages - 1
    return Turn(stage=gl.where(wraps, 0, turn.stage + 1), phase=turn.phase ^ wraps.to(gl.int32))


@gluon.jit
def pass_baton(GROUP: gl.constexpr, SPEC: gl.constexpr) -> None:
    if SPEC.baton:
        barrier = gl.to_tensor(_FIRST_BATON + (GROUP + 1) % SPEC.groups)
        gl.inline_asm_elementwise("bar.arrive $1, 256; // $0", "=r,n", [barrier], gl.int32, is_pure=False, pack=1)


@gluon.jit
def take_baton(GROUP: gl.constexpr, SPEC: gl.constexpr) -> None:
    if SPEC.baton:
        barrier = gl.to_tensor(_FIRST_BATON + GROUP)
        gl.inline_asm_elementwise("bar.sync $1, 256; // $0", "=r,n", [barrier], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _receive(
    ring: Ring, turn: Turn, k: gl.tensor, row_scales: gl.tensor, GROUP: gl.constexpr, SPEC: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Waits for a step's tiles, and takes the group's words and scales into registers."""
    mbarrier.wait(ring.filled.index(turn.stage), turn.phase)
    if not (SPEC.overhang or SPEC.quarters):
        hopper.fence_async_shared()  # `wgmma` reads x through another proxy than `cp.async` wrote it
    scales = load_scales(ring.scales.index(turn.stage * SPEC.groups + GROUP), k, row_scales, SPEC)
    return load_words(ring.w.index(turn.stage * SPEC.groups + GROUP), SPEC), scales


@gluon.jit
def _release_previous(ring: Ring, turn: Turn, wanted: gl.tensor, SPEC: gl.constexpr) -> None:
    """Hands the stage before this one back to the loader."""
    mbarrier.arrive(ring.emptied.index(gl.where(turn.stage == 0, SPEC.stages, turn.stage) - 1), pred=wanted)


@gluon.jit
def zero_sums(TOKENS: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    return gl.zeros([SPEC.rows, TOKENS], gl.float32, layouts.sums(TOKENS, SPEC.fp8))


@gluon.jit
def _start_product(
    weights: gl.tensor,
    tiles: gl.shared_memory_descriptor,
    turn: Turn,
    pending: gl.tensor,
    PART: gl.constexpr,
    ADD: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tensor:
    """Starts multiplying one part of a step's weights by one slab of x."""
    operand = as_operand(weights, layouts.sums(tiles.shape[1], SPEC.fp8), SPEC)
    for plane in gl.static_range(SPEC.planes):
        tokens = tiles.index(turn.stage * SPEC.planes + plane).slice(SPEC.part * PART, SPEC.part, 1)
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
def _as_pending(sums: gl.tuple) -> gl.tuple:
    return [hopper.warpgroup_mma_init(slab) for slab in sums]


@gluon.jit
def multiply(
    ring: Ring,
    turn: Turn,
    k: gl.tensor,
    steps: gl.tensor,
    row_scales: gl.tensor,
    GROUP: gl.constexpr,
    SPEC: gl.constexpr,
) -> tuple[gl.tuple, Turn]:
    """Each part of the weights is decoded while the tensor cores multiply the part before it."""
    PARTS: gl.constexpr = SPEC.block_k // SPEC.part
    RUN: gl.constexpr = _FP8_RUN // SPEC.part if SPEC.promotes else PARTS
    SLABS: gl.constexpr = len(ring.x)
    # No other group fills a lone group's pauses, and ptxas would gather W4A4's decoding in the middle of a run.
    # It moves nothing across a wait, so waits that never block spread that work out.
    PACED: gl.constexpr = SPEC.promotes and SPEC.groups == 1 and SLABS == 1
    LEAD: gl.constexpr = _LONG_LEAD if PACED and SPEC.block_m >= _LONG_LEAD_TOKENS and SPEC.overhang > 0 else 1
    zeros = [zero_sums(tiles.shape[1], SPEC) for tiles in ring.x]
    totals = zeros
    words, scales = _receive(ring, turn, k, row_scales, GROUP, SPEC)
    decoded = ()
    for part in gl.static_range(LEAD):
        decoded += (decode(words, scales, part, SPEC),)
    # Were the loop able to run no steps, ptxas would make every matrix instruction wait for the one before it.
    for step in range(gl.maximum(steps, 1)):
        # The last step takes its own tiles again, in place of the next one's.
        more, following = step + 1 < steps, next_turn(turn, SPEC)
        coming = Turn(
            stage=gl.where(more, following.stage, turn.stage), phase=gl.where(more, following.phase, turn.phase)
        )
        for part in gl.static_range(PARTS):
            if part % RUN == 0:
                take_baton(GROUP, SPEC)
                pending, kept = _as_pending((zeros[0],) if SPEC.promotes else totals), ()
            started, weights = (), decoded[0]
            for slab in gl.static_range(len(pending)):
                started += (
                    _start_product(
                        weights, ring.x[slab], turn, pending[slab], part, not SPEC.promotes or part % RUN > 0, SPEC
                    ),
                )
            pending, kept = started, kept + (weights,)
            if part % RUN == RUN // 2 - 1:
                pass_baton(GROUP, SPEC)
            if SPEC.deferred_release and part == 0:
                _release_previous(ring, turn, step > 0, SPEC)
            if SPEC.promotes and SLABS > 1 and part % RUN == RUN - 1:
                # A run needs registers beside the totals, so FP8's second slab has a run of its own.
                totals = (totals[0] + _wait(pending, 0)[0], totals[1])
                second = hopper.warpgroup_mma_init(zeros[1])
                for back in gl.static_range(RUN):
                    second = _start_product(kept[back], ring.x[1], turn, second, part + 1 - RUN + back, back > 0, SPEC)
                pending = (second,)
            if (PACED and part % RUN > 0) or part >= (PARTS - 1 if SPEC.promotes else _PARTS_IN_FLIGHT):
                pending = _as_pending(_wait(pending, _PARTS_IN_FLIGHT * SPEC.planes * len(pending)))
            if part == PARTS - LEAD and SPEC.steps > 1:
                words, scales = _receive(ring, coming, k + (step + more) * SPEC.block_k, row_scales, GROUP, SPEC)
            decoded = decoded[1:] + (decode(words, scales, (part + LEAD) % PARTS, SPEC),)
            if part % RUN == RUN - 1:
                # Nothing stays in flight across the loop's edge: there ptxas has read sums before waiting for them.
                sums = _wait(pending, 0)
                if not SPEC.promotes:
                    totals = sums
                elif SLABS > 1:
                    totals = (totals[0], totals[1] + sums[0])
                else:
                    totals = (totals[0] + sums[0],)
        if not SPEC.deferred_release:
            mbarrier.arrive(ring.emptied.index(turn.stage))
        turn = following
    if SPEC.deferred_release:
        _release_previous(ring, turn, True, SPEC)
    return totals, turn


@gluon.jit
def multiply_in_quarters(
    ring: Ring, turn: Turn, k: gl.tensor, steps: gl.tensor, row_scales: gl.tensor, SPEC: gl.constexpr
) -> tuple[gl.tuple, Turn]:
    """`multiply` for `quarters.py`, which has one group, and matrix instructions that need no waiting for."""
    sums = quarters.zeros(SPEC)
    for step in range(gl.maximum(steps, 1)):
        words, scales = _receive(ring, turn, k + step * SPEC.block_k, row_scales, 0, SPEC)
        sums = quarters.add_step(sums, words, scales, ring.x[0], turn.stage, SPEC)
        mbarrier.arrive(ring.emptied.index(turn.stage))
        turn = next_turn(turn, SPEC)
    return (quarters.total(sums, SPEC),), turn
