"""A consumer warpgroup: it multiplies each of its program's segments, and finishes the tiles that end with them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .. import dependent_launch
from . import fixup, flagged_fixup, segments, wgmma
from .layouts import subtile_heights
from .loop import multiply, multiply_by_mma_sync, ping_pong_arrive, ping_pong_wait
from .records import Operands, Partition, PipelineState, Ring, Segment
from .results import finish_subtile, load_bias, load_row_scales, load_x_row_scales


@gluon.jit
def _multiply_and_park(
    segment: Segment,
    scratch: gl.tensor,
    ring: Ring,
    state: PipelineState,
    row_scales: gl.tensor,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
) -> tuple[gl.tuple, PipelineState]:
    """W4A8's accumulators lose more as they grow. No registers are left to promote them to, so scratch takes them."""
    subtiles = wgmma.as_subtiles(wgmma.zeros(SPEC), SPEC)
    for done in range(0, gl.maximum(segment.steps, 1), SPEC.longest_sum):
        steps = gl.minimum(segment.steps - done, SPEC.longest_sum)
        subtiles, state = multiply(ring, state, segment.k + done * SPEC.block_k, steps, row_scales, WARPGROUP, SPEC)
        if done > 0:
            subtiles = fixup.add_parked(subtiles, scratch, WARPGROUP, SPEC)
        if done + steps < segment.steps:
            fixup.park(subtiles, scratch, WARPGROUP, SPEC)
    return subtiles, state


@gluon.jit
def multiply_segment(
    segment: Segment,
    operands: Operands,
    ring: Ring,
    state: PipelineState,
    row_scales: gl.tensor,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
) -> tuple[gl.tuple, PipelineState]:
    if SPEC.mma_sync:
        return multiply_by_mma_sync(ring, state, segment.k, segment.steps, row_scales, WARPGROUP, SPEC)
    elif SPEC.longest_sum < SPEC.steps:
        return _multiply_and_park(segment, operands.scratch, ring, state, row_scales, WARPGROUP, SPEC)
    else:
        return multiply(ring, state, segment.k, segment.steps, row_scales, WARPGROUP, SPEC)


@gluon.jit
def _compute_segment(
    segment: Segment,
    operands: Operands,
    stack: gl.tuple,
    output: gl.tuple,
    ring: Ring,
    state: PipelineState,
    first_peer: gl.tensor,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> PipelineState:
    row_scales = load_row_scales(operands, segment, WARPGROUP, SPEC) if SPEC.fp8 or SPEC.fp16 else 0
    x_row_scales = [
        load_x_row_scales(operands, segment, tokens, SPEC) if SPEC.x_unit else 0
        for tokens in gl.tuple(subtile_heights(SPEC.block_m))
    ]
    bias = load_bias(segment, output, WARPGROUP, SPEC, EPILOGUE) if EPILOGUE.bias_columns else None
    subtiles, state = multiply_segment(segment, operands, ring, state, row_scales, WARPGROUP, SPEC)
    if SPEC.panel > 1 or segment.closes:
        if SPEC.panel == 1 and not segment.opens:
            if SPEC.flagged_fixup:
                subtiles = (flagged_fixup.collect(subtiles[0], operands.scratch, first_peer, WARPGROUP, SPEC),)
            else:
                subtiles = fixup.collect(subtiles, operands.scratch, first_peer, WARPGROUP, SPEC)
        for subtile in gl.static_range(len(subtiles)):
            finish_subtile(
                subtiles[subtile],
                row_scales,
                x_row_scales[subtile],
                bias,
                segment,
                operands,
                stack,
                output,
                WARPGROUP,
                SPEC,
                EPILOGUE,
            )
    elif SPEC.flagged_fixup:
        flagged_fixup.hand_over(subtiles[0], operands.scratch, WARPGROUP, SPEC)
    else:
        fixup.hand_over(subtiles, operands.scratch, WARPGROUP, SPEC)
    return state


@gluon.jit
def _compute_at_its_height(
    segment: Segment,
    operands: Operands,
    stack: gl.tuple,
    output: gl.tuple,
    ring: Ring,
    state: PipelineState,
    first_peer: gl.tensor,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> PipelineState:
    """An expert's last tile runs code that is compiled for the lowest height that holds its rows."""
    if SPEC.lower_m > 0 and segment.height <= SPEC.lower_m:
        state = _compute_at_its_height(
            segment, operands, stack, output, ring, state, first_peer, WARPGROUP, SPEC.lower, EPILOGUE
        )
    elif SPEC.panel > 1:
        for index in range(segments.pieces(segment, SPEC)):
            piece = segments.piece(segment, index, segment.matrix, SPEC)
            state = _compute_segment(piece, operands, stack, output, ring, state, first_peer, WARPGROUP, SPEC, EPILOGUE)
    else:
        state = _compute_segment(segment, operands, stack, output, ring, state, first_peer, WARPGROUP, SPEC, EPILOGUE)
    return state


@gluon.jit
def compute(
    operands: Operands,
    stack: gl.tuple,
    output: gl.tuple,
    ring: Ring,
    work: Partition,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """All that one consumer warpgroup does."""
    state, first_peer = PipelineState(stage=0, phase=0), segments.first_peer(work, SPEC)
    if SPEC.warpgroups - 1 == WARPGROUP:
        ping_pong_arrive(WARPGROUP, SPEC)
    for index in range(segments.count(work, SPEC)):
        segment = segments.segment(index, work, operands, stack, SPEC)
        if index == 0:
            dependent_launch.wait()
        if not SPEC.repairs or segment.steps > 0:
            state = _compute_at_its_height(
                segment, operands, stack, output, ring, state, first_peer, WARPGROUP, SPEC, EPILOGUE
            )
    if WARPGROUP == 0:
        ping_pong_wait(WARPGROUP, SPEC)  # so that no barrier is left half passed
