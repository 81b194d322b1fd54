"""The Hopper GEMM: a persistent kernel, whose programs work through the segments that `segments.py` gives them.

A tile is `block_m` rows of x, its tokens, by 64 rows of the weights for each of one or two consumer warpgroups. The
operands are swapped: only the left one of a `wgmma` can come from registers, which is where the weights are decoded,
and only the right one can be as narrow as 8 tokens. A producer warpgroup fills a ring of tiles in shared memory
(`loads.py`), and the consumers multiply them (`loop.py`). That takes Gluon, Triton's dialect with explicit layouts.

SPEC is a `KernelSpec`, from `backends/hopper/launches.py`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from .. import dependent_launch
from ..addresses import summary_offset
from ..schedule import listed_tiles
from . import fixup, flagged_fixup, layouts, segments
from .cublas import ANY_WIDE
from .loads import load_loop, prefetch
from .loop import multiply, multiply_by_mma_sync, ping_pong_arrive, ping_pong_wait, zero_accumulator
from .records import Operands, Partition, PipelineState, Ring, Segment
from .results import finish_subtile, load_bias, load_row_scales, load_x_row_scales

_PRODUCER_THREADS = gl.constexpr(128)


@gluon.jit
def _multiply_in_pieces(
    segment: Segment,
    scratch: gl.tensor,
    ring: Ring,
    state: PipelineState,
    row_scales: gl.tensor,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
) -> tuple[gl.tuple, PipelineState]:
    """W4A8's accumulators lose more as they grow. No registers are left to promote them to, so scratch takes them."""
    subtiles = [zero_accumulator(tiles.shape[1], SPEC) for tiles in ring.x]
    for done in range(0, gl.maximum(segment.steps, 1), SPEC.longest_sum):
        steps = gl.minimum(segment.steps - done, SPEC.longest_sum)
        subtiles, state = multiply(ring, state, segment.k + done * SPEC.block_k, steps, row_scales, WARPGROUP, SPEC)
        if done > 0:
            subtiles = fixup.add_parked(subtiles, scratch, WARPGROUP, SPEC)
        if done + steps < segment.steps:
            fixup.park(subtiles, scratch, WARPGROUP, SPEC)
    return subtiles, state


@gluon.jit
def _compute_segment(
    segment: Segment,
    operands: Operands,
    stack: gl.tuple,
    output: gl.tuple,
    ring: Ring,
    state: PipelineState,
    work: Partition,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> PipelineState:
    row_scales = load_row_scales(operands, segment, WARPGROUP, SPEC) if SPEC.fp8 or SPEC.fp16 else 0
    x_row_scales = [load_x_row_scales(operands, segment, t.shape[1], SPEC) if SPEC.x_unit else 0 for t in ring.x]
    bias = load_bias(segment, output, WARPGROUP, SPEC, EPILOGUE) if EPILOGUE.bias_columns else None
    if SPEC.mma_sync:
        subtiles, state = multiply_by_mma_sync(ring, state, segment.k, segment.steps, row_scales, SPEC)
    elif SPEC.longest_sum < SPEC.steps:
        subtiles, state = _multiply_in_pieces(segment, operands.scratch, ring, state, row_scales, WARPGROUP, SPEC)
    else:
        subtiles, state = multiply(ring, state, segment.k, segment.steps, row_scales, WARPGROUP, SPEC)
    if segment.closes:
        if not segment.opens:
            first = segments.first_peer(work, SPEC)
            if SPEC.flagged_fixup:
                subtiles = (flagged_fixup.collect(subtiles[0], operands.scratch, first, WARPGROUP, SPEC),)
            else:
                subtiles = fixup.collect(subtiles, operands.scratch, first, WARPGROUP, SPEC)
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
def _compute(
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
    state = PipelineState(stage=0, phase=0)
    if SPEC.warpgroups - 1 == WARPGROUP:
        ping_pong_arrive(WARPGROUP, SPEC)
    for index in range(segments.count(work, SPEC)):
        segment = segments.segment(index, work, operands, stack, SPEC)
        if index == 0:
            dependent_launch.wait()
        if SPEC.shortens and segment.height <= ring.x[0].shape[1]:
            short = Ring(x=(ring.x[0],), w=ring.w, scales=ring.scales, filled=ring.filled, emptied=ring.emptied)
            state = _compute_segment(segment, operands, stack, output, short, state, work, WARPGROUP, SPEC, EPILOGUE)
        elif not SPEC.repairs or segment.steps > 0:
            state = _compute_segment(segment, operands, stack, output, ring, state, work, WARPGROUP, SPEC, EPILOGUE)
    if WARPGROUP == 0:
        ping_pong_wait(WARPGROUP, SPEC)  # so that no barrier is left half passed


@gluon.jit
def _work(
    operands: Operands,
    stack: gl.tuple,
    output: gl.tuple,
    ring: Ring,
    work: Partition,
    JOB: gl.constexpr,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """The consumers come first, and the producer last."""
    if SPEC.warpgroups > JOB:
        _compute(operands, stack, output, ring, work, JOB, SPEC, EPILOGUE)
    else:
        load_loop(operands, stack, ring, work, SPEC)


@gluon.jit
def _allocate_x(X_TYPE: gl.constexpr, TOKENS: gl.constexpr, SPEC: gl.constexpr) -> gl.shared_memory_descriptor:
    LAYOUT: gl.constexpr = layouts.shared_x(X_TYPE.primitive_bitwidth)
    return gl.allocate_shared_memory(X_TYPE, [SPEC.stages * SPEC.terms, TOKENS, SPEC.block_k], LAYOUT)


@gluon.jit
def _allocate_ring(X_TYPE: gl.constexpr, SPEC: gl.constexpr) -> Ring:
    WORDS: gl.constexpr = SPEC.block_k // 8
    SCALE_WORDS: gl.constexpr = SPEC.block_k // (128 if SPEC.scale_read == "runs" else 32)
    x_tiles = ()
    for power in gl.static_range(8, 2, -1):
        if SPEC.block_m >> power & 1:
            x_tiles += (_allocate_x(X_TYPE, 1 << power, SPEC),)
    w_tiles = gl.allocate_shared_memory(
        gl.int32, [SPEC.stages * SPEC.warpgroups, SPEC.rows, WORDS], layouts.shared_words(SPEC.rows, WORDS, SPEC.w)
    )
    scale_tiles = gl.allocate_shared_memory(
        gl.int32,
        [SPEC.stages * SPEC.warpgroups, SPEC.rows, SCALE_WORDS],
        layouts.shared_scales(SCALE_WORDS, SPEC.w_scales),
    )
    filled = gl.allocate_shared_memory(gl.int64, [SPEC.stages, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [SPEC.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(SPEC.stages):
        mbarrier.init(filled.index(stage), count=_PRODUCER_THREADS + (SPEC.overhang > 0) + (SPEC.scale_read == "bytes"))
        mbarrier.init(emptied.index(stage), count=SPEC.warpgroups)
    if SPEC.overhang:
        fence_async_shared()  # TMA reaches the barriers through another proxy
    return Ring(x=x_tiles, w=w_tiles, scales=scale_tiles, filled=filled, emptied=emptied)


@gluon.jit(do_not_specialize=["x_stride", "term_rows", "m", "splits", "held_waves", *Partition._fields])
def hopper_kernel(
    x: gl.tensor,
    first_map: gl.tensor,
    second_map: gl.tensor,
    third_map: gl.tensor,
    x_stride: gl.tensor,
    term_rows: gl.tensor,
    sources: gl.tensor,
    x_row_scales: gl.tensor,
    w: gl.tensor,
    w_scales: gl.tensor,
    m: gl.tensor,
    stack: gl.tuple,
    output: gl.tuple,
    scratch: gl.tensor,
    splits: gl.tensor,
    held_waves: gl.tensor,
    row_tiles: gl.tensor,
    waves: gl.tensor,
    stream_k_programs: gl.tensor,
    length: gl.tensor,
    longer: gl.tensor,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    if SPEC.repairs:
        dependent_launch.wait()
        if gl.load(w_scales + summary_offset(0, SPEC.w_scales) + ANY_WIDE) == 0:
            return
    if SPEC.experts:
        dependent_launch.wait()  # for the table of their tiles
        work = segments.partition(
            listed_tiles(stack), SPEC.column_tiles, SPEC.steps, gl.num_programs(0), splits, held_waves
        )
    else:
        work = Partition(
            row_tiles=row_tiles, waves=waves, stream_k_programs=stream_k_programs, length=length, longer=longer
        )
    # Triton 3.6 takes no tensor map inside a tuple.
    maps = () if first_map is None else (first_map,)
    maps += () if second_map is None else (second_map,)
    maps += () if third_map is None else (third_map,)
    operands = Operands(
        x=x,
        x_maps=maps,
        x_stride=x_stride,
        term_rows=term_rows,
        sources=sources if SPEC.gathers else m,
        x_row_scales=x_row_scales,
        w=w,
        w_scales=w_scales,
        m=m,
        scratch=scratch,
    )
    if segments.count(work, SPEC) > 0:  # memory then works while the warps are set up
        prefetch(operands, segments.segment(0, work, operands, stack, SPEC), SPEC)
    ring = _allocate_ring(x.dtype.element_ty, SPEC)
    gl.warp_specialize(
        [
            (_work, (operands, stack, output, ring, work, job, SPEC, EPILOGUE))
            for job in (0, 1, 2)[: SPEC.warpgroups + 1]
        ],
        [4 for _ in (0, 1)[: SPEC.warpgroups]],
        [
            SPEC.consumer_registers if job < SPEC.warpgroups else SPEC.producer_registers
            for job in (1, 2)[: SPEC.warpgroups]
        ],
    )
