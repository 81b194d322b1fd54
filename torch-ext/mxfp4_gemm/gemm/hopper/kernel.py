"""The Hopper GEMM: a persistent kernel, whose programs work through the segments that `segments.py` gives them.

A tile is `block_m` rows of x, its tokens, by 64 rows of the weights for each of one or two consumer warpgroups. The
operands are swapped: only the left one of a `wgmma` can come from registers, which is where the weights are decoded,
and only the right one can be as narrow as 8 tokens. A producer warpgroup fills a ring of tiles in shared memory
(`loads.py`), and the consumers multiply them (`consumer.py`). That takes Gluon, Triton's dialect with explicit layouts.

SPEC is a `KernelSpec`, from `backends/hopper/kernel_spec.py`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .. import dependent_launch
from ..addresses import summary_offset
from ..schedule import listed_tiles
from . import prefetch, ring, segments, x_copies
from .consumer import compute
from .cublas import ANY_WIDE
from .loads import load_loop
from .records import Operands, Partition, Ring


@gluon.jit
def _work(
    operands: Operands,
    stack: gl.tuple,
    output: gl.tuple,
    stages: Ring,
    work: Partition,
    splits: gl.tensor,
    held_waves: gl.tensor,
    JOB: gl.constexpr,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """The consumers come first, and the producer last."""
    if SPEC.experts:
        if SPEC.gathers and SPEC.warpgroups == JOB:
            prefetch.first_wave(operands, SPEC)
        if not SPEC.routed_early:
            dependent_launch.wait()  # for the table of their tiles
        work = segments.partition(
            listed_tiles(stack),
            SPEC.column_tiles // SPEC.panel,
            SPEC.panel if SPEC.panel > 1 else SPEC.steps,
            gl.num_programs(0),
            splits,
            held_waves,
        )
    if SPEC.warpgroups > JOB:
        compute(operands, stack, output, stages, work, JOB, SPEC, EPILOGUE)
    else:
        load_loop(operands, stack, output, stages, work, SPEC, EPILOGUE)


@gluon.jit(do_not_specialize=["x_stride", "term_rows", "m", "splits", "held_waves", *Partition._fields])
def hopper_kernel(
    w: gl.tensor,
    w_scales: gl.tensor,
    row_tiles: gl.tensor,
    waves: gl.tensor,
    stream_k_programs: gl.tensor,
    length: gl.tensor,
    longer: gl.tensor,
    m: gl.tensor,
    x: gl.tensor,
    first_map: gl.tensor,
    second_map: gl.tensor,
    third_map: gl.tensor,
    fourth_map: gl.tensor,
    x_stride: gl.tensor,
    term_rows: gl.tensor,
    sources: gl.tensor,
    x_row_scales: gl.tensor,
    stack: gl.tuple,
    output: gl.tuple,
    scratch: gl.tensor,
    splits: gl.tensor,
    held_waves: gl.tensor,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """What the first prefetch needs comes first, in one line of the constant cache.

    `x_copies.py` finds the tensor maps by their places among the parameters.
    """
    if SPEC.repairs:
        dependent_launch.wait()
        if gl.load(w_scales + summary_offset(0, SPEC.w_scales) + ANY_WIDE) == 0:
            return
    work = Partition(
        row_tiles=row_tiles, waves=waves, stream_k_programs=stream_k_programs, length=length, longer=longer
    )
    operands = Operands(
        x=x,
        x_stride=x_stride,
        term_rows=term_rows,
        sources=sources if SPEC.gathers else m,
        x_row_scales=x_row_scales,
        w=w,
        w_scales=w_scales,
        m=m,
        scratch=scratch,
    )
    # Memory then works while the warps are set up.
    if not (SPEC.experts or SPEC.transposed) and segments.count(work, SPEC) > 0:
        prefetch.weights(operands, segments.segment(0, work, operands, stack, SPEC), SPEC.prefetch_k, SPEC)
    if SPEC.overhang:
        x_copies.prefetch_maps(SPEC)
    stages = ring.allocate(SPEC)
    gl.warp_specialize(
        [
            (_work, (operands, stack, output, stages, work, splits, held_waves, job, SPEC, EPILOGUE))
            for job in (0, 1, 2)[: SPEC.warpgroups + 1]
        ],
        [4 for _ in (0, 1)[: SPEC.warpgroups]],
        [
            SPEC.consumer_registers if job < SPEC.warpgroups else SPEC.producer_registers
            for job in (1, 2)[: SPEC.warpgroups]
        ],
    )
    ring.check_room(stages)
