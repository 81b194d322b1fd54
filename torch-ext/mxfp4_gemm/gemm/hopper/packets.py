"""`exchange.py` for small tiles, whose calls are so short that one trip to L2 counts.

Each two sums travel in a packet of 16 bytes with a flag of their own, which is written and read in one piece. So the
writer needs no fence, and the reader no second load. A slot is twice the size of its sums.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .exchange import SET, slot_of

# Of a thread: those that it needs otherwise, and the most that packets may take without making ptxas spill.
_OTHER_REGISTERS, _PACKET_REGISTERS = gl.constexpr(56), gl.constexpr(64)


@gluon.constexpr_function
def _prologue(sums: int) -> str:
    """Operands come in runs of `sums`: the results, the sums, the slot, the set flag, and a count of programs."""
    return f"""{{ .reg .b32 thread; .reg .b64 at, pair, zero; .reg .b128 packet;
    mov.u32 thread, %tid.x;    and.b32 thread, thread, 127;    mad.wide.u32 at, thread, 16, ${2 * sums};
    mov.b64 zero, 0;"""


@gluon.constexpr_function
def _constraints(sums: int) -> str:
    return ",".join(kind for kind in ("=f", "f", "l", "l", "r") for _ in range(sums)) + ",~{memory}"


@gluon.constexpr_function
def _send(sums: int) -> str:
    lines = [
        f"""mov.b64 pair, {{${sums + 2 * index}, ${sums + 2 * index + 1}}};    mov.b128 packet, {{pair, ${3 * sums}}};
        st.relaxed.gpu.global.b128 [at + {2048 * index}], packet;"""
        for index in range(sums // 2)
    ]
    return "\n".join([_prologue(sums), *lines, "}"])


@gluon.constexpr_function
def _receive(sums: int, programs: int, distance: int) -> str:
    """Reads the packets of `programs` slots, `distance` bytes apart, until all are set. Then adds and clears them."""
    flag, left = f"${3 * sums}", f"${4 * sums}"
    packets = [(slot, index, f"{slot}_{index}") for slot in range(programs) for index in range(sums // 2)]
    places = {name: f"[at + {distance * slot + 2048 * index}]" for slot, index, name in packets}
    lines = [_prologue(sums), ".reg .pred waiting; .reg .b64 seen; .reg .f32 low, high;"]
    lines += [f".reg .pred wanted{slot};    setp.gt.s32 wanted{slot}, {left}, {slot};" for slot in range(programs)]
    lines += [f".reg .b128 packet{name};    mov.b128 packet{name}, {{zero, {flag}}};" for name in places]
    lines += ["POLL:    mov.pred waiting, 0;"]
    lines += [f"@wanted{slot} ld.relaxed.gpu.global.b128 packet{name}, {places[name]};" for slot, _, name in packets]
    lines += [
        f"mov.b128 {{pair, seen}}, packet{name};    setp.ne.or.b64 waiting, seen, {flag}, waiting;" for name in places
    ]
    lines += ["vote.sync.any.pred waiting, waiting, -1;    @waiting bra.uni POLL;    mov.b128 packet, {zero, zero};"]
    for slot, index, name in packets:
        first, source = 2 * index, 2 * index + (0 if slot else sums)
        lines += [
            f"""mov.b128 {{pair, seen}}, packet{name};    mov.b64 {{low, high}}, pair;
            add.rn.f32 ${first}, ${source}, low;    add.rn.f32 ${first + 1}, ${source + 1}, high;
            @wanted{slot} st.relaxed.gpu.global.b128 {places[name]}, packet;"""
        ]
    return "\n".join([*lines, "}"])


@gluon.jit
def hand_over(sums: gl.tensor, scratch: gl.tensor, GROUP: gl.constexpr, SPEC: gl.constexpr) -> None:
    COUNT: gl.constexpr = SPEC.block_m // 2
    operands = sums, slot_of(scratch, gl.program_id(0), GROUP, SPEC).to(gl.int64), scratch.to(gl.int64) ^ SET, 0
    gl.inline_asm_elementwise(_send(COUNT), _constraints(COUNT), operands, gl.float32, is_pure=False, pack=COUNT)


@gluon.jit
def collect(
    sums: gl.tensor, scratch: gl.tensor, first: gl.tensor, GROUP: gl.constexpr, SPEC: gl.constexpr
) -> gl.tensor:
    COUNT: gl.constexpr = SPEC.block_m // 2
    AT_ONCE: gl.constexpr = max(
        min(SPEC.group_registers - _OTHER_REGISTERS, _PACKET_REGISTERS) // max(2 * COUNT, 16), 1
    )
    CODE: gl.constexpr = _receive(COUNT, AT_ONCE, SPEC.groups * SPEC.slot_bytes)
    for program in range(first, gl.program_id(0), AT_ONCE):
        slot = slot_of(scratch, program, GROUP, SPEC).to(gl.int64)
        operands = sums, slot, scratch.to(gl.int64) ^ SET, gl.program_id(0) - program
        sums = gl.inline_asm_elementwise(CODE, _constraints(COUNT), operands, gl.float32, is_pure=False, pack=COUNT)
    return sums
