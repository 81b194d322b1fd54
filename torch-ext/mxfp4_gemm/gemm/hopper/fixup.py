"""Stream-K's fixup: brings the accumulators of a tile's segments to the program that finishes it, through scratch.

Each warp writes its accumulators as they lie in its registers, then sets a flag. The same warp of the finishing program
waits for its peers' flags, clears them and adds in the order of the programs, so every run gives the same bits. It
waits only for programs before it in the grid, which started no later and wait for nothing before they hand over.

Clearing the flags beforehand would take a launch. Instead a set flag is a 64-bit pattern, mixed with its own address,
that no finished call leaves behind. Other data matches it by a chance of 2^-64.

`scratch` has a slot of accumulators for each consumer warpgroup of each program, and then four flags for each slot.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .layouts import WARPS, in_order, subtile_start

SET = gl.constexpr(0x5BD1_E995_C6A4_A793)
_LANES = gl.constexpr(32)
_SPARE_REGISTERS = gl.constexpr(48)  # of a thread, beside its accumulators and those that it has asked for
_MOST_AT_ONCE = gl.constexpr(4)  # peers whose accumulators are asked for before any are added
_EXPERT_TOKENS_AT_ONCE = gl.constexpr(64)  # of those together. Experts' kernels have this code for each height


@gluon.jit
def _flatten(accumulator: gl.tensor) -> gl.tensor:
    """A matrix instruction's (rows, tokens), ordered so that each thread has runs of four. No value moves."""
    TOKENS: gl.constexpr = accumulator.shape[1]
    flat = accumulator.reshape(4, 2, 8, TOKENS // 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(accumulator.numel)
    return gl.convert_layout(flat, in_order(4), assert_trivial=True)


@gluon.jit
def _unflatten(flat: gl.tensor, like: gl.tensor) -> gl.tensor:
    accumulator = flat.reshape(like.shape[1] // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(like.shape)
    return gl.convert_layout(accumulator, like.type.layout, assert_trivial=True)


@gluon.jit
def _places(accumulator: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """Of one subtile's flattened accumulators in a slot."""
    return subtile_start(SPEC.block_m, accumulator.shape[1]) * SPEC.rows + gl.arange(0, accumulator.numel, in_order(4))


@gluon.jit
def slot_of(scratch: gl.tensor, program: gl.tensor, WARPGROUP: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    return scratch.to(gl.pointer_type(gl.float32)) + (program * SPEC.warpgroups + WARPGROUP) * (SPEC.slot_bytes // 4)


@gluon.jit
def _flags(
    scratch: gl.tensor, first: gl.tensor, WARPGROUP: gl.constexpr, SPEC: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Each thread's lane, and the address of its warp's flag in the program that many after `first`."""
    threads = gl.arange(0, WARPS * _LANES, in_order(1))
    lanes = threads % _LANES
    flags = slot_of(scratch, gl.num_programs(0), 0, SPEC).to(gl.pointer_type(gl.int64))
    return lanes, (flags + (((first + lanes) * SPEC.warpgroups + WARPGROUP) * WARPS + threads // _LANES)).to(gl.int64)


@gluon.jit
def hand_over(subtiles: gl.tuple, scratch: gl.tensor, WARPGROUP: gl.constexpr, SPEC: gl.constexpr) -> None:
    slot = slot_of(scratch, gl.program_id(0), WARPGROUP, SPEC)
    for subtile in gl.static_range(len(subtiles)):
        gl.store(slot + _places(subtiles[subtile], SPEC), _flatten(subtiles[subtile]))
    lanes, flags = _flags(scratch, gl.program_id(0), WARPGROUP, SPEC)
    gl.inline_asm_elementwise(
        """{ .reg .pred first; setp.eq.s32 first, $3, 0;
        bar.warp.sync -1;    @first st.release.gpu.global.b64 [$1], $2; } // $0""",
        "=r,l,l,r,~{memory}", [flags, flags ^ SET, lanes], gl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@gluon.jit
def _parked(accumulator: gl.tensor, scratch: gl.tensor, WARPGROUP: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    start = SPEC.slot_bytes // 4 - SPEC.rows * SPEC.block_m
    return slot_of(scratch, gl.program_id(0), WARPGROUP, SPEC) + start + _places(accumulator, SPEC)


@gluon.jit
def park(subtiles: gl.tuple, scratch: gl.tensor, WARPGROUP: gl.constexpr, SPEC: gl.constexpr) -> None:
    """Puts accumulators aside for the same threads, at the end of their slot, which is longer for it."""
    for subtile in gl.static_range(len(subtiles)):
        gl.store(_parked(subtiles[subtile], scratch, WARPGROUP, SPEC), _flatten(subtiles[subtile]))


@gluon.jit
def add_parked(subtiles: gl.tuple, scratch: gl.tensor, WARPGROUP: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    return [
        _unflatten(_flatten(accumulator) + gl.load(_parked(accumulator, scratch, WARPGROUP, SPEC)), accumulator)
        for accumulator in subtiles
    ]


@gluon.jit
def _add_slot(
    totals: gl.tuple, subtiles: gl.tuple, slot: gl.tensor, exists: gl.tensor | None, SPEC: gl.constexpr
) -> gl.tuple:
    added = ()
    for subtile in gl.static_range(len(subtiles)):
        pointers = slot + _places(subtiles[subtile], SPEC)
        added += (totals[subtile] + gl.load(pointers, exists, None if exists is None else 0.0, cache_modifier=".cg"),)
    return added


@gluon.jit
def collect(
    subtiles: gl.tuple, scratch: gl.tensor, first: gl.tensor, WARPGROUP: gl.constexpr, SPEC: gl.constexpr
) -> gl.tuple:
    """Adds what the programs from `first` up to this one hand over. Each lane waits for one, so they are at most 32."""
    lanes, flags = _flags(scratch, first, WARPGROUP, SPEC)
    gl.inline_asm_elementwise(
        # The lanes leave the loop together. Otherwise ptxas would use no uniform registers in the main loop.
        """{ .reg .pred wanted, waiting; .reg .b64 seen;
        setp.gt.s32 wanted, $3, 0;    mov.b64 seen, $2;
        POLL: @wanted ld.acquire.gpu.global.b64 seen, [$1];
        setp.ne.b64 waiting, seen, $2;    vote.sync.any.pred waiting, waiting, -1;    @waiting bra.uni POLL;
        @wanted st.relaxed.gpu.global.b64 [$1], 0;    bar.warp.sync -1; } // $0""",
        "=r,l,l,r,~{memory}", [flags, flags ^ SET, gl.program_id(0) - first - lanes], gl.int32, is_pure=False, pack=1,
    )  # fmt: skip
    ROOM: gl.constexpr = (SPEC.consumer_registers - _SPARE_REGISTERS) // (SPEC.block_m // 2) - 1
    AT_ONCE: gl.constexpr = max(min(ROOM, _EXPERT_TOKENS_AT_ONCE // SPEC.block_m if SPEC.experts else _MOST_AT_ONCE), 1)
    totals = [_flatten(accumulator) for accumulator in subtiles]
    for program in range(first, gl.program_id(0), AT_ONCE):
        for ahead in gl.static_range(AT_ONCE):
            exists = program + ahead < gl.program_id(0) if ahead > 0 else None
            totals = _add_slot(totals, subtiles, slot_of(scratch, program + ahead, WARPGROUP, SPEC), exists, SPEC)
    collected = ()
    for subtile in gl.static_range(len(subtiles)):
        collected += (_unflatten(totals[subtile], subtiles[subtile]),)
    return collected
