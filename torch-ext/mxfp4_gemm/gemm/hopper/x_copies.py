"""How the producer copies x into the ring: by rows with `cp.async`, or a tall tile by the copy engine (TMA).

Whatever lies past the last row or past K is not read, and arrives as zeros. The copy engine knows only of the whole x:
in a batch it reads on into the next matrix's rows, whose results are dropped.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import layouts, ring
from .layouts import WARPS, indices, opaque
from .records import Operands, Segment
from .ring import LINE_BYTES, VECTOR_BYTES

_ROW_THREADS, _ROWS = gl.constexpr(8), gl.constexpr(16)  # so the producer's threads copy a line of each of 16 rows
_PREFETCHING_WARP = gl.constexpr(2)  # those before it ask for the weights
_FIRST_MAP = gl.constexpr(9)  # among the kernel's parameters
_MAP_PARAMETERS = gl.constexpr(5)  # Triton passes a tensor map, then its two sizes and its two strides


@gluon.jit
def _places(SPEC: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Of (row, thread) in `copy_m` rows: a thread's first row, a constant to add to it, and its place in the line."""
    rows, threads = indices(SPEC.copy_m, _ROW_THREADS, layouts.coalesced(_ROW_THREADS, 1, _ROW_THREADS))
    return rows % _ROWS, rows // _ROWS * _ROWS, threads


@gluon.jit
def first_addresses(operands: Operands, segment: Segment, START: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    """Where `copy_m` rows of x enter the segment."""
    own, later, threads = _places(SPEC)
    later += START
    stride = opaque(operands.x_stride).to(gl.uint32).to(gl.int64)
    if SPEC.gathers:
        present = later < opaque(segment.height) - own
        sources = gl.load(operands.sources + segment.first_m + own + later, mask=present, other=0)
        vectors = sources.to(gl.uint32).to(gl.int64) * stride
    else:
        vectors = (own if SPEC.shares_x else segment.first_m + own) * stride + later * stride
    return (operands.x + segment.k).to(gl.int64) + (vectors + threads) * VECTOR_BYTES


@gluon.jit
def next_addresses(addresses: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """Hidden from the compiler, so that each keeps its registers.

    ptxas would work them all out in one pair, and each copy would wait until the one before it had read that.
    """
    step = gl.to_tensor(SPEC.lines * LINE_BYTES).to(gl.int64)
    return gl.inline_asm_elementwise(
        "add.s64 $0, $1, $2;", "=l,l,n", [addresses, step], gl.int64, is_pure=False, pack=1
    )


@gluon.constexpr_function
def _row_code(lines: int, tokens: int, line_columns: int, masks_columns: bool) -> str:
    """Its operands are the target, the source, and the columns that are left to read."""
    code = ["{ .reg .pred exists; .reg .b32 size;"]
    for line in range(lines):
        start = line * LINE_BYTES.value
        if masks_columns or not line:
            code.append(f"setp.gt.s32 exists, $3, {line * line_columns};    selp.b32 size, 16, 0, exists;")
        code.append(f"cp.async.cg.shared.global [$1 + {start * tokens}], [$2 + {start}], 16, size;")
    return "\n".join([*code, "} // $0"])


@gluon.jit
def by_rows(
    operands: Operands, stage: gl.tensor, addresses: gl.tuple, height: gl.tensor, k: gl.tensor, SPEC: gl.constexpr
) -> None:
    """It leaves out the rows that a lower tile will not read."""
    own, later, threads = _places(SPEC)
    LINE: gl.constexpr = SPEC.block_k // SPEC.lines
    TAIL: gl.constexpr = SPEC.x_columns % SPEC.block_k > 0
    targets = ring.x_address(stage, SPEC) + (own * LINE_BYTES + (threads ^ own % _ROW_THREADS) * VECTOR_BYTES)
    columns = SPEC.x_columns - k - threads * (LINE // _ROW_THREADS) if TAIL else 1
    for term in gl.static_range(SPEC.terms):
        offset = term * operands.term_rows.to(gl.int64) * operands.x_stride * VECTOR_BYTES
        for run in gl.static_range(len(addresses)):
            left = height - run * SPEC.copy_m
            if run == 0 or SPEC.lower_m == 0 or left > 0:
                gl.inline_asm_elementwise(
                    _row_code(SPEC.lines, SPEC.ring_m, LINE, TAIL),
                    "=r,r,l,r,~{memory}",
                    [
                        targets + (term * SPEC.lines * SPEC.ring_m + run * SPEC.copy_m + later) * LINE_BYTES,
                        addresses[run] + offset,
                        gl.where(later < opaque(left) - own, columns, 0),
                    ],
                    gl.int32,
                    is_pure=False,
                    pack=1,
                )


@gluon.constexpr_function
def _find_map(index: int) -> str:
    """Gluon gives no address of a tensor map either, so this names the kernel's parameter. Each subtile has one."""
    place = _FIRST_MAP.value + _MAP_PARAMETERS.value * index
    return f"mov.u64 map, hopper_kernel_param_{place};    cvta.param.u64 map, map;"


@gluon.constexpr_function
def _prefetching(tokens: int) -> str:
    code = [f"{_find_map(index)}    prefetch.tensormap [map];" for index in range(tokens.bit_count())]
    return "\n".join([".reg .b64 map;", *code])


@gluon.jit
def prefetch_maps(SPEC: gl.constexpr) -> None:
    ring.in_one_thread(_prefetching(SPEC.ring_m), _PREFETCHING_WARP)


@gluon.constexpr_function
def _map_code(lines: int, tokens: int, line_columns: int) -> str:
    """Its operands are the warp, its first line's target and column, the first row, and the barrier."""
    own_lines, line_bytes = range(0, lines, WARPS.value), LINE_BYTES.value
    code = [
        "{ .reg .pred idle, chosen; .reg .b64 map; .reg .b32 column, row;",
        f"setp.ge.s32 idle, $1, {lines};    @idle bra.uni DONE;" * (lines < WARPS.value),
        "elect.sync _|chosen, -1;    @!chosen bra DONE;",
        f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$5], {len(own_lines) * tokens * line_bytes};",
    ]
    for index, height in enumerate(layouts.subtile_heights(tokens)):
        first = layouts.subtile_start(tokens, height)
        code.append(_find_map(index))
        for line in own_lines:
            code += [
                f"add.s32 column, $3, {line * line_columns};    add.s32 row, $4, {first};",
                "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes",
                f"[$2 + {(line * tokens + first) * line_bytes}], [map, {{column, row}}], [$5];",
            ]
    return "\n".join([*code, "DONE: } // $0"])


@gluon.jit
def by_maps(stage: gl.tensor, row: gl.tensor, k: gl.tensor, SPEC: gl.constexpr) -> None:
    """The warps take turns at a step's lines."""
    LINE: gl.constexpr = SPEC.block_k // SPEC.lines
    warp = ring.own_warp()
    target = ring.x_address(stage, SPEC) + warp * (SPEC.ring_m * LINE_BYTES)
    gl.inline_asm_elementwise(
        _map_code(SPEC.lines, SPEC.ring_m, LINE),
        "=r,r,r,r,r,r,~{memory}",
        [warp, target, k + warp * LINE, row.to(gl.int32), ring.filled(stage, SPEC)],
        gl.int32,
        is_pure=False,
        pack=1,
    )
