"""The Hopper GEMM. Each program stays on its SM, and works through the segments that `segments.py` deals it.

A tile is `block_m` rows of x, its tokens, by one or two groups of 64 rows of the weights. The operands are swapped:
only the left one of a Hopper matrix instruction can come from registers, which is where the weights are decoded, and
only the right one can be as narrow as 8 tokens. Four warps fill a ring of tiles in shared memory (`loads.py`), and four
more for each group multiply them (`loop.py`). That takes Gluon, Triton's dialect with explicit layouts and barriers.

SPEC is a `KernelSpec`, from `backends/hopper/launches.py`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from .. import dependent_launch
from ..addresses import summary_offset
from ..schedule import listed_tiles
from . import exchange, layouts, packets, segments
from .library import ANY_WIDE
from .loads import load_loop, prefetch
from .loop import multiply, multiply_in_quarters, pass_baton, take_baton, zero_sums
from .records import Deal, Operands, Ring, Segment, Turn
from .results import finish_slab, load_bias, load_row_scales, load_x_row_scales

_LOADER_THREADS = gl.constexpr(128)


@gluon.jit
def _multiply_in_pieces(
    segment: Segment,
    scratch: gl.tensor,
    ring: Ring,
    turn: Turn,
    row_scales: gl.tensor,
    GROUP: gl.constexpr,
    SPEC: gl.constexpr,
) -> tuple[gl.tuple, Turn]:
    """W4A8's sums lose more as they grow, and no registers are left to add pieces in. So that is done in scratch."""
    slabs = [zero_sums(tiles.shape[1], SPEC) for tiles in ring.x]
    for done in range(0, gl.maximum(segment.steps, 1), SPEC.longest_sum):
        steps = gl.minimum(segment.steps - done, SPEC.longest_sum)
        slabs, turn = multiply(ring, turn, segment.k + done * SPEC.block_k, steps, row_scales, GROUP, SPEC)
        if done > 0:
            slabs = exchange.add_parked(slabs, scratch, GROUP, SPEC)
        if done + steps < segment.steps:
            exchange.park(slabs, scratch, GROUP, SPEC)
    return slabs, turn


@gluon.jit
def _compute_segment(
    segment: Segment,
    operands: Operands,
    stack: gl.tuple,
    output: gl.tuple,
    ring: Ring,
    turn: Turn,
    work: Deal,
    GROUP: gl.constexpr,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> Turn:
    row_scales = load_row_scales(operands, segment, GROUP, SPEC) if SPEC.fp8 or SPEC.fp16 else 0
    x_row_scales = [load_x_row_scales(operands, segment, t.shape[1], SPEC) if SPEC.x_unit else 0 for t in ring.x]
    bias = load_bias(segment, output, GROUP, SPEC, EPILOGUE) if EPILOGUE.bias_columns else None
    if SPEC.quarters:
        slabs, turn = multiply_in_quarters(ring, turn, segment.k, segment.steps, row_scales, SPEC)
    elif SPEC.longest_sum < SPEC.steps:
        slabs, turn = _multiply_in_pieces(segment, operands.scratch, ring, turn, row_scales, GROUP, SPEC)
    else:
        slabs, turn = multiply(ring, turn, segment.k, segment.steps, row_scales, GROUP, SPEC)
    if segment.closes:
        if not segment.opens:
            first = segments.first_sharer(work, SPEC)
            if SPEC.packets:
                slabs = (packets.collect(slabs[0], operands.scratch, first, GROUP, SPEC),)
            else:
                slabs = exchange.collect(slabs, operands.scratch, first, GROUP, SPEC)
        for slab in gl.static_range(len(slabs)):
            finish_slab(
                slabs[slab],
                row_scales,
                x_row_scales[slab],
                bias,
                segment,
                operands,
                stack,
                output,
                GROUP,
                SPEC,
                EPILOGUE,
            )
    elif SPEC.packets:
        packets.hand_over(slabs[0], operands.scratch, GROUP, SPEC)
    else:
        exchange.hand_over(slabs, operands.scratch, GROUP, SPEC)
    return turn


@gluon.jit
def _compute(
    operands: Operands,
    stack: gl.tuple,
    output: gl.tuple,
    ring: Ring,
    work: Deal,
    GROUP: gl.constexpr,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """All that one group's warps do."""
    turn = Turn(stage=0, phase=0)
    if SPEC.groups - 1 == GROUP:
        pass_baton(GROUP, SPEC)
    for index in range(segments.count(work, SPEC)):
        segment = segments.segment(index, work, operands, stack, SPEC)
        if index == 0:
            dependent_launch.wait()
        if SPEC.shortens and segment.height <= ring.x[0].shape[1]:
            short = Ring(x=(ring.x[0],), w=ring.w, scales=ring.scales, filled=ring.filled, emptied=ring.emptied)
            turn = _compute_segment(segment, operands, stack, output, short, turn, work, GROUP, SPEC, EPILOGUE)
        elif not SPEC.repairs or segment.steps > 0:
            turn = _compute_segment(segment, operands, stack, output, ring, turn, work, GROUP, SPEC, EPILOGUE)
    if GROUP == 0:
        take_baton(GROUP, SPEC)  # so that no barrier is left half passed


@gluon.jit
def _work(
    operands: Operands,
    stack: gl.tuple,
    output: gl.tuple,
    ring: Ring,
    work: Deal,
    JOB: gl.constexpr,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """The groups come first, and the loader last."""
    if SPEC.groups > JOB:
        _compute(operands, stack, output, ring, work, JOB, SPEC, EPILOGUE)
    else:
        load_loop(operands, stack, ring, work, SPEC)


@gluon.jit
def _allocate_x(X_TYPE: gl.constexpr, TOKENS: gl.constexpr, SPEC: gl.constexpr) -> gl.shared_memory_descriptor:
    LAYOUT: gl.constexpr = layouts.shared_x(X_TYPE.primitive_bitwidth)
    return gl.allocate_shared_memory(X_TYPE, [SPEC.stages * SPEC.planes, TOKENS, SPEC.block_k], LAYOUT)


@gluon.jit
def _allocate_ring(X_TYPE: gl.constexpr, SPEC: gl.constexpr) -> Ring:
    WORDS: gl.constexpr = SPEC.block_k // 8
    SCALE_WORDS: gl.constexpr = SPEC.block_k // (128 if SPEC.scale_read == "runs" else 32)
    x_tiles = ()
    for power in gl.static_range(8, 2, -1):
        if SPEC.block_m >> power & 1:
            x_tiles += (_allocate_x(X_TYPE, 1 << power, SPEC),)
    w_tiles = gl.allocate_shared_memory(
        gl.int32, [SPEC.stages * SPEC.groups, SPEC.rows, WORDS], layouts.shared_words(SPEC.rows, WORDS, SPEC.w)
    )
    scale_tiles = gl.allocate_shared_memory(
        gl.int32, [SPEC.stages * SPEC.groups, SPEC.rows, SCALE_WORDS], layouts.shared_scales(SCALE_WORDS, SPEC.w_scales)
    )
    filled = gl.allocate_shared_memory(gl.int64, [SPEC.stages, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [SPEC.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(SPEC.stages):
        mbarrier.init(filled.index(stage), count=_LOADER_THREADS + (SPEC.overhang > 0) + (SPEC.scale_read == "bytes"))
        mbarrier.init(emptied.index(stage), count=SPEC.groups)
    if SPEC.overhang:
        fence_async_shared()  # TMA reaches the barriers through another proxy
    return Ring(x=x_tiles, w=w_tiles, scales=scale_tiles, filled=filled, emptied=emptied)


@gluon.jit(do_not_specialize=["x_stride", "plane_rows", "m", "splits", "held_waves", *Deal._fields])
def hopper_kernel(
    x: gl.tensor,
    first_map: gl.tensor,
    second_map: gl.tensor,
    third_map: gl.tensor,
    x_stride: gl.tensor,
    plane_rows: gl.tensor,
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
    sharers: gl.tensor,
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
        work = segments.deal(listed_tiles(stack), SPEC.column_tiles, SPEC.steps, gl.num_programs(0), splits, held_waves)
    else:
        work = Deal(row_tiles=row_tiles, waves=waves, sharers=sharers, length=length, longer=longer)
    # Triton 3.6 takes no tensor map inside a tuple.
    maps = () if first_map is None else (first_map,)
    maps += () if second_map is None else (second_map,)
    maps += () if third_map is None else (third_map,)
    operands = Operands(
        x=x,
        x_maps=maps,
        x_stride=x_stride,
        plane_rows=plane_rows,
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
        [(_work, (operands, stack, output, ring, work, job, SPEC, EPILOGUE)) for job in (0, 1, 2)[: SPEC.groups + 1]],
        [4 for _ in (0, 1)[: SPEC.groups]],
        [SPEC.group_registers if job < SPEC.groups else SPEC.loader_registers for job in (1, 2)[: SPEC.groups]],
    )
