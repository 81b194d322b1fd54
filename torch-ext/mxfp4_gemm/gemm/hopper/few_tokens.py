"""Either product of a layer of experts, for so few tokens that one tile holds them all. The layer is then two launches.

Nothing is sorted. Each expert that is hit (`hits.py`) multiplies every token, which takes no longer than one would, so
the hidden values are (hit, token, I). The second product has one tile of results for each column of tiles. Its
consumers weight each hit's sums and add them up, leaving out the tokens that did not pick it, and stream-K's fixup
adds what different programs have of a column.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .. import dependent_launch
from ..addresses import element
from ..route import experts_at
from . import flagged_fixup, hits, layouts, ring, segments
from .consumer import compute, multiply_segment
from .loads import load_loop
from .records import Hits, Operands, Partition, PipelineState, Ring, Router
from .results import load_bias, load_row_scales, rescaled

_NEGATIVE_ZERO = gl.constexpr(-(2**31))  # as bits. A sum is that only if all its terms are


@gluon.jit
def _weighted(sums: gl.tensor, picked: gl.tensor, weights: gl.tensor) -> gl.tensor:
    """One expert's sums times each token's weights for it. A token that has not picked it gets zeros, even for NaN."""
    nothing = gl.to_tensor(_NEGATIVE_ZERO).to(gl.float32, bitcast=True)
    shares = gl.sum(gl.where(picked, gl.where(weights == 0, 0.0, weights), nothing), 1)
    shares = gl.convert_layout(shares, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[:, None]
    return gl.where(shares.to(gl.int32, bitcast=True) == _NEGATIVE_ZERO, 0.0, shares * sums)


@gluon.jit
def _sum(
    operands: Operands,
    found: Hits,
    chosen: gl.tensor,
    weights: gl.tensor,
    output: gl.tuple,
    stages: Ring,
    work: Partition,
    WARPGROUP: gl.constexpr,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """All that one consumer warpgroup of the second product does."""
    RESULTS: gl.constexpr = layouts.results(SPEC.block_m, SPEC.rows)
    tokens, features = layouts.indices(SPEC.block_m, SPEC.rows, RESULTS)
    state, first_peer = PipelineState(stage=0, phase=0), segments.first_peer(work, SPEC)
    for index in range(segments.count(work, SPEC)):
        segment = segments.segment(index, work, operands, found, SPEC)
        matrix, total = segment.matrix, gl.zeros([SPEC.block_m, SPEC.rows], gl.float32, RESULTS)
        if index == 0:
            dependent_launch.wait()
        for done in range(segments.pieces(segment, SPEC)):
            piece = segments.piece(segment, done, matrix, SPEC)
            row_scales = load_row_scales(operands, piece, WARPGROUP, SPEC) if SPEC.fp16 else 0
            bias = load_bias(piece, output, WARPGROUP, SPEC, EPILOGUE) if EPILOGUE.bias_columns else None
            subtiles, state = multiply_segment(piece, operands, stages, state, row_scales, WARPGROUP, SPEC)
            sums = rescaled(subtiles[0], row_scales, 0, SPEC)
            if bias is not None:
                addend = gl.convert_layout(bias, gl.SliceLayout(0, RESULTS), assert_trivial=True).to(gl.float32)
                sums += gl.where(piece.k == 0, addend, 0.0)[None, :]
            total += _weighted(sums, chosen == piece.matrix.to(gl.int32), weights)
            matrix = segments.next_matrix(matrix, found, SPEC)
        if segment.closes:
            if not segment.opens:
                total = flagged_fixup.collect(total, operands.scratch, first_peer, WARPGROUP, SPEC)
            columns = segment.first_n + WARPGROUP * SPEC.rows + features
            pointers = element(output.y, tokens.to(gl.int64), columns)
            inside = (tokens < operands.m) & (columns < SPEC.n)
            gl.store(pointers, total.to(output.y.pointer.dtype.element_ty), mask=inside)
        else:
            flagged_fixup.hand_over(total, operands.scratch, WARPGROUP, SPEC)


@gluon.jit
def _work(
    operands: Operands,
    router: Router,
    expert_map: gl.tuple,
    output: gl.tuple,
    stages: Ring,
    splits: gl.tensor,
    MAPPED: gl.constexpr,
    JOB: gl.constexpr,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    tokens, picks = layouts.indices(SPEC.block_m, SPEC.most_top_k, layouts.picks(SPEC.block_m, SPEC.most_top_k))
    tokens, picks, present = tokens.to(gl.int64), picks.to(gl.int64), (tokens < operands.m) & (picks < router.top_k)
    pointers = router.ids + tokens * router.row_stride + picks * router.column_stride
    if not SPEC.routed_early:
        dependent_launch.wait()
    chosen = experts_at(pointers, present, expert_map, SPEC.matrices, MAPPED)
    if SPEC.sums and SPEC.warpgroups > JOB:
        offsets = tokens * router.weights_row_stride + picks * router.weights_column_stride
        shares = gl.load(router.weights + offsets, mask=present, other=0.0).to(gl.float32)
    found = hits.find(chosen, SPEC.matrices)
    # With no hits, the second product multiplies by one expert all the same, and so writes its zeros.
    work = segments.all_stream_k(gl.maximum(found.count, 1) if SPEC.sums else found.count, splits, SPEC)
    if SPEC.warpgroups == JOB:
        load_loop(operands, found, output, stages, work, SPEC, EPILOGUE)
    elif SPEC.sums:
        _sum(operands, found, chosen, shares, output, stages, work, JOB, SPEC, EPILOGUE)
    else:
        compute(operands, found, output, stages, work, JOB, SPEC, EPILOGUE)


@gluon.jit(
    do_not_specialize=[
        *("x_stride", "term_rows", "m", "splits", "top_k"),
        *("row_stride", "column_stride", "weights_row_stride", "weights_column_stride"),
    ]
)
def few_tokens_kernel(
    x: gl.tensor,
    x_stride: gl.tensor,
    term_rows: gl.tensor,
    x_row_scales: gl.tensor,
    w: gl.tensor,
    w_scales: gl.tensor,
    m: gl.tensor,
    output: gl.tuple,
    scratch: gl.tensor,
    splits: gl.tensor,
    ids: gl.tensor,
    row_stride: gl.tensor,
    column_stride: gl.tensor,
    expert_map: gl.tuple,
    top_k: gl.tensor,
    weights: gl.tensor,
    weights_row_stride: gl.tensor,
    weights_column_stride: gl.tensor,
    MAPPED: gl.constexpr,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """`m` counts the tokens."""
    operands = Operands(
        x=x,
        x_stride=x_stride,
        term_rows=term_rows,
        sources=m,
        x_row_scales=x_row_scales,
        w=w,
        w_scales=w_scales,
        m=m,
        scratch=scratch,
    )
    stages = ring.allocate(SPEC)
    router = Router(
        ids=ids,
        row_stride=row_stride,
        column_stride=column_stride,
        top_k=top_k,
        weights=weights,
        weights_row_stride=weights_row_stride,
        weights_column_stride=weights_column_stride,
    )
    gl.warp_specialize(
        [
            (_work, (operands, router, expert_map, output, stages, splits, MAPPED, job, SPEC, EPILOGUE))
            for job in (0, 1, 2)[: SPEC.warpgroups + 1]
        ],
        [4 for _ in (0, 1)[: SPEC.warpgroups]],
        [
            SPEC.consumer_registers if job < SPEC.warpgroups else SPEC.producer_registers
            for job in (1, 2)[: SPEC.warpgroups]
        ],
    )
    ring.check_room(stages)
