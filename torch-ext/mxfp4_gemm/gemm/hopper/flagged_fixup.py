"""The fixup for small tiles, whose calls are so short that one trip to L2 counts. It is like NCCL's LL protocol.

Each two accumulators travel with a flag of their own, in a packet of 16 bytes that is written and read in one piece. So
the writer needs no fence, and the reader no second load. A slot is twice the size of its accumulators.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .fixup import SET, slot_of

# Of a thread: those that it needs otherwise, and the most that packets may take without making ptxas spill.
_OTHER_REGISTERS, _PACKET_REGISTERS = gl.constexpr(56), gl.constexpr(64)


@gluon.constexpr_function
def _prologue(count: int) -> str:
    """Operands come in runs of `count`: the results, the accumulators, the slot, the set flag, and the peers left."""
    return f"""{{ .reg .b32 thread; .reg .b64 at, pair, zero; .reg .b128 packet;
    mov.u32 thread, %tid.x;    and.b32 thread, thread, 127;    mad.wide.u32 at, thread, 16, ${2 * count};
    mov.b64 zero, 0;"""


@gluon.constexpr_function
def _constraints(count: int) -> str:
    return ",".join(kind for kind in ("=f", "f", "l", "l", "r") for _ in range(count)) + ",~{memory}"


@gluon.constexpr_function
def _send(count: int) -> str:
    lines = [
        f"""mov.b64 pair, {{${count + 2 * index}, ${count + 2 * index + 1}}};
        mov.b128 packet, {{pair, ${3 * count}}};
        st.relaxed.gpu.global.b128 [at + {2048 * index}], packet;"""
        for index in range(count // 2)
    ]
    return "\n".join([_prologue(count), *lines, "}"])


@gluon.constexpr_function
def _receive(count: int, programs: int, distance: int) -> str:
    """Reads the packets of `programs` slots, `distance` bytes apart, until all are set. Then adds and clears them."""
    flag, left = f"${3 * count}", f"${4 * count}"
    packets = [(slot, index, f"{slot}_{index}") for slot in range(programs) for index in range(count // 2)]
    places = {name: f"[at + {distance * slot + 2048 * index}]" for slot, index, name in packets}
    lines = [_prologue(count), ".reg .pred waiting; .reg .b64 seen; .reg .f32 low, high;"]
    lines += [f".reg .pred wanted{slot};    setp.gt.s32 wanted{slot}, {left}, {slot};" for slot in range(programs)]
    lines += [f".reg .b128 packet{name};    mov.b128 packet{name}, {{zero, {flag}}};" for name in places]
    lines += ["POLL:    mov.pred waiting, 0;"]
    lines += [f"@wanted{slot} ld.relaxed.gpu.global.b128 packet{name}, {places[name]};" for slot, _, name in packets]
    lines += [
        f"mov.b128 {{pair, seen}}, packet{name};    setp.ne.or.b64 waiting, seen, {flag}, waiting;" for name in places
    ]
    lines += ["vote.sync.any.pred waiting, waiting, -1;    @waiting bra.uni POLL;    mov.b128 packet, {zero, zero};"]
    for slot, index, name in packets:
        first, source = 2 * index, 2 * index + (0 if slot else count)
        lines += [
            f"""mov.b128 {{pair, seen}}, packet{name};    mov.b64 {{low, high}}, pair;
            add.rn.f32 ${first}, ${source}, low;    add.rn.f32 ${first + 1}, ${source + 1}, high;
            @wanted{slot} st.relaxed.gpu.global.b128 {places[name]}, packet;"""
        ]
    return "\n".join([*lines, "}"])


@gluon.jit
def hand_over(accumulator: gl.tensor, scratch: gl.tensor, WARPGROUP: gl.constexpr, SPEC: gl.constexpr) -> None:
    COUNT: gl.constexpr = SPEC.block_m // 2
    operands = (
        accumulator,
        slot_of(scratch, gl.program_id(0), WARPGROUP, SPEC).to(gl.int64),
        scratch.to(gl.int64) ^ SET,
        0,
    )
    gl.inline_asm_elementwise(_send(COUNT), _constraints(COUNT), operands, gl.float32, is_pure=False, pack=COUNT)


@gluon.jit
def collect(
    accumulator: gl.tensor, scratch: gl.tensor, first: gl.tensor, WARPGROUP: gl.constexpr, SPEC: gl.constexpr
) -> gl.tensor:
    COUNT: gl.constexpr = SPEC.block_m // 2
    AT_ONCE: gl.constexpr = max(
        min(SPEC.consumer_registers - _OTHER_REGISTERS, _PACKET_REGISTERS) // max(2 * COUNT, 16), 1
    )
    CODE: gl.constexpr = _receive(COUNT, AT_ONCE, SPEC.warpgroups * SPEC.slot_bytes)
    for program in range(first, gl.program_id(0), AT_ONCE):
        slot = slot_of(scratch, program, WARPGROUP, SPEC).to(gl.int64)
        operands = accumulator, slot, scratch.to(gl.int64) ^ SET, gl.program_id(0) - program
        accumulator = gl.inline_asm_elementwise(
            CODE, _constraints(COUNT), operands, gl.float32, is_pure=False, pack=COUNT
        )
    return accumulator
