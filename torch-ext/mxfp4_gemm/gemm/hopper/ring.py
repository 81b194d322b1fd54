"""The ring of stages in shared memory, through which the producer passes each step's tiles to the consumers.

Gluon's tensors have sizes that are powers of two, and a `wgmma` needs all its tokens evenly spaced. So Gluon only
reserves room for x and for the barriers, and PTX reaches them by address. A term of a stage holds a line of 128 bytes
of each token, then the next line of each, and so on. A token's vectors of 16 bytes are swizzled within its line.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import layouts
from .layouts import WARPS
from .records import PipelineState, Ring

LINE_BYTES, VECTOR_BYTES = gl.constexpr(128), gl.constexpr(16)
_THREADS = gl.constexpr(128)  # of a warpgroup
_BARRIER_BYTES, _ROOM_ROW = gl.constexpr(8), gl.constexpr(256)
_SETTING_UP_WARP = gl.constexpr(3)  # those before it ask the caches for the weights and the tensor maps meanwhile
_synchronize = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed in Triton 3.7


@gluon.jit
def _room() -> gl.tensor:
    """Gluon tells no address. But Triton puts the largest allocation first, and that is this one: see `check_room`."""
    return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.int32, is_pure=True, pack=1)


@gluon.constexpr_function
def terms_bytes(terms: int, lines: int, tokens: int) -> int:
    return terms * lines * tokens * LINE_BYTES.value


@gluon.jit
def x_address(stage: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    return _room() + stage * terms_bytes(SPEC.terms, SPEC.lines, SPEC.ring_m)


@gluon.jit
def filled(stage: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """The address of a barrier that passes when a stage's tiles have arrived."""
    return x_address(SPEC.stages, SPEC) + stage * _BARRIER_BYTES


@gluon.jit
def emptied(stage: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """And of one that passes when every consumer warp has done with them."""
    return filled(stage + SPEC.stages, SPEC)


@gluon.constexpr_function
def _without_result(code: str) -> str:
    return f"{{ .reg .pred p; {code} }} // $0"


@gluon.constexpr_function
def _integers(count: int) -> str:
    return ",".join(["=r", *["r"] * count, "~{memory}"])


@gluon.jit
def _ptx(CODE: gl.constexpr, operands: gl.tuple) -> None:
    """For its effect alone. The operands count from $1, and it may use a predicate p."""
    gl.inline_asm_elementwise(_without_result(CODE), _integers(len(operands)), operands, gl.int32, False, 1)


@gluon.jit
def own_warp() -> gl.tensor:
    """Of the warpgroup's four. The shuffle tells ptxas that it is uniform, or no register of any loop would be."""
    threads = gl.arange(0, _THREADS, layouts.in_order(1))
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [threads], gl.int32, False, 1) >> 5


@gluon.constexpr_function
def _chosen(code: str, warp: int) -> str:
    return f"setp.ne.s32 p, $1, {warp};    @p bra.uni DONE;    elect.sync _|p, -1;    @!p bra DONE;\n{code}\nDONE:"


@gluon.jit
def in_one_thread(CODE: gl.constexpr, WARP: gl.constexpr) -> None:
    """The other warps go on at once. Under a plain predicate, ptxas would make a loop of each instruction."""
    _ptx(_chosen(CODE, WARP), (own_warp(),))


@gluon.jit
def wait(barrier: gl.tensor, phase: gl.tensor) -> None:
    _ptx("AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2;    @!p bra.uni AGAIN;", (barrier, phase))


@gluon.jit
def release(stage: gl.tensor, wanted: gl.tensor, SPEC: gl.constexpr) -> None:
    """Hands a stage back to the producer, for this warp."""
    _ptx(
        "elect.sync _|p, -1;    setp.ne.and.s32 p, $2, 0, p;    @p mbarrier.arrive.shared::cta.b64 _, [$1];",
        (emptied(stage, SPEC), gl.to_tensor(wanted).to(gl.int32)),
    )


@gluon.jit
def fill(stage: gl.tensor, SPEC: gl.constexpr) -> None:
    """Hands a stage to the consumers, once this thread's copies have arrived."""
    _ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$1];", (filled(stage, SPEC),))
    if SPEC.scale_read == "bytes":  # for its plain stores
        _ptx("mbarrier.arrive.shared::cta.b64 _, [$1];", (filled(stage, SPEC),))


@gluon.jit
def check_room(ring: Ring) -> None:
    """Fails the launch under a Triton that allocates otherwise. It runs last, while the results are on their way.

    It is also the one use of the room that Triton sees. Without it, the room would not be allocated.
    """
    _ptx("st.shared.b32 [$1], 1;", (_room(),))
    _synchronize()
    ring.room.index(0).store(gl.zeros([_ROOM_ROW // 4], gl.int32, layouts.in_order(1)))
    _synchronize()
    _ptx("ld.shared.b32 $0, [$1];    setp.ne.s32 p, $0, 0;    @p trap;", (_room(),))


@gluon.constexpr_function
def _setting_up(origin: int, stages: int, fillers: int, emptiers: int, for_tma: bool) -> str:
    code = [
        f"mbarrier.init.shared::cta.b64 [global_smem + {origin + _BARRIER_BYTES.value * index}], {count};"
        for index, count in enumerate([fillers] * stages + [emptiers] * stages)
    ]
    return "\n".join([*code, "fence.proxy.async.shared::cta;" * for_tma])  # TMA reaches them through another proxy


@gluon.jit
def allocate(SPEC: gl.constexpr) -> Ring:
    room = gl.allocate_shared_memory(
        gl.int32, [SPEC.room // _ROOM_ROW, _ROOM_ROW // 4], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    SLOTS: gl.constexpr = SPEC.stages * SPEC.warpgroups
    if SPEC.transposed:
        w_tiles = gl.allocate_shared_memory(
            gl.int16, [SLOTS, SPEC.block_k, SPEC.rows // 4], layouts.shared_transposed_halves()
        )
        scale_tiles = gl.allocate_shared_memory(gl.int32, [SLOTS, SPEC.block_k, 1], layouts.shared_transposed_scales())
    else:
        WORDS: gl.constexpr = SPEC.block_k // 8
        SCALE_WORDS: gl.constexpr = SPEC.block_k // (128 if SPEC.scale_read == "runs" else 32)
        w_tiles = gl.allocate_shared_memory(
            gl.int32, [SLOTS, SPEC.rows, WORDS], layouts.shared_words(SPEC.rows, WORDS, SPEC.w)
        )
        scale_tiles = gl.allocate_shared_memory(
            gl.int32, [SLOTS, SPEC.rows, SCALE_WORDS], layouts.shared_scales(SCALE_WORDS, SPEC.w_scales)
        )
    MAPPING_WARPS: gl.constexpr = min(SPEC.lines, WARPS) if SPEC.overhang else 0
    FILLERS: gl.constexpr = _THREADS * (1 + (SPEC.scale_read == "bytes")) + MAPPING_WARPS
    ORIGIN: gl.constexpr = SPEC.stages * terms_bytes(SPEC.terms, SPEC.lines, SPEC.ring_m)
    CODE: gl.constexpr = _setting_up(ORIGIN, SPEC.stages, FILLERS, WARPS * SPEC.warpgroups, SPEC.overhang > 0)
    in_one_thread(CODE, _SETTING_UP_WARP)
    return Ring(room=room, w=w_tiles, scales=scale_tiles)


@gluon.jit
def advance(state: PipelineState, SPEC: gl.constexpr) -> PipelineState:
    wraps = state.stage == SPEC.stages - 1
    return PipelineState(stage=gl.where(wraps, 0, state.stage + 1), phase=state.phase ^ wraps.to(gl.int32))
