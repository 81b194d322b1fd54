"""How a vector instruction gets its sources and writes its result: types, sub-dword selects and lane movement."""

import numpy as np

from .errors import Unsupported
from .waves import LANE, TYPES, Opcode

_FIELDS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16)} | {f"BYTE_{i}": (8 * i, 8) for i in range(4)}
_SDWA = frozenset({"src0_sel", "src1_sel", "dst_sel", "dst_unused"})
# DPP: the lane that each lane reads. A shift finds no source outside its row of 16 lanes.
_DPP_SOURCES = {
    "quad_perm": lambda order: LANE // 4 * 4 + np.array(order)[LANE % 4],
    "row_shl": lambda count: np.where(LANE % 16 + count < 16, LANE + count, -1),
    "row_shr": lambda count: np.where(count <= LANE % 16, LANE - count, -1),
    "row_ror": lambda count: LANE // 16 * 16 + (LANE - count) % 16,
    "row_bcast": lambda last: LANE // (last + 1) * (last + 1) - 1,
    "row_mirror": lambda _: LANE ^ 15,
    "row_half_mirror": lambda _: LANE ^ 7,
}
_DPP = frozenset(_DPP_SOURCES) | {"row_mask", "bank_mask", "bound_ctrl"}


def source(waves, operand, dtype, select="DWORD"):
    if select == "DWORD":
        value = waves.vector(operand, dtype)
    else:
        offset, width = _FIELDS[select]
        field = (waves.vector(operand) >> offset).astype(f"{'i' if operand.sign_extend else 'u'}{width // 8}")
        value = field.astype(f"u{dtype.itemsize}").view(dtype)
    if operand.absolute or operand.negate:
        bits, sign = value.view(f"u{dtype.itemsize}"), 1 << 8 * dtype.itemsize - 1
        bits = bits & sign - 1 if operand.absolute else bits
        value = (bits ^ sign if operand.negate else bits).view(dtype)
    return value


def sources(waves, instruction, operands, types):
    selects = [instruction.modifiers.get(f"src{i}_sel", "DWORD") for i in range(len(types))]
    return [source(waves, *each) for each in zip(operands, types, selects, strict=True)]


def _move_lanes(waves, modifiers, value):
    """Applies DPP to the first source. Returns it, and the lanes that are written."""
    (origin,) = (find(modifiers[name]) for name, find in _DPP_SOURCES.items() if name in modifiers)
    found = (origin >= 0) & waves.active[:, origin]
    enabled = (modifiers["row_mask"] >> LANE // 16 & modifiers["bank_mask"] >> LANE // 4 % 4 & 1) == 1
    return np.where(found, value[:, origin], 0), waves.active & enabled & (found | ("bound_ctrl" in modifiers))


def insert(waves, operand, value, offset, width):
    """The register's present value, with one field replaced."""
    field = np.uint32((1 << width) - 1 << offset)
    return waves.vector(operand) & ~field | value.view(f"u{value.itemsize}").astype(np.uint32) << offset & field


def _place(waves, operand, value, modifiers):
    offset, width = _FIELDS[modifiers["dst_sel"]]
    merged = insert(waves, operand, value, offset, width)
    if modifiers["dst_unused"] not in ("UNUSED_PAD", "UNUSED_PRESERVE"):
        raise Unsupported(f"dst_unused:{modifiers['dst_unused']}")
    return merged & np.uint32((1 << width) - 1 << offset) if modifiers["dst_unused"] == "UNUSED_PAD" else merged


def alu(signature, function, in_place=False, flags=()):
    """An operation on each lane. `signature` lists the result's type, then the sources'.

    `in_place` passes the destination as the last source. The modifiers named in `flags` are passed as keywords.
    """
    result_type, *types = (TYPES[name] for name in signature.split())

    def run(waves, instruction):
        (destination, *operands), modifiers = instruction.operands, instruction.modifiers
        values = sources(waves, instruction, [*operands, destination] if in_place else operands, types)
        lanes = None
        if "row_mask" in modifiers:
            values[0], lanes = _move_lanes(waves, modifiers, values[0])
        result = function(*values, **{name: modifiers.get(name, 0) for name in flags}).astype(result_type, copy=False)
        if "dst_sel" in modifiers:
            result = _place(waves, destination, result, modifiers)
        waves.set_vector(destination, result, lanes)

    return Opcode(run, _SDWA | _DPP | frozenset(flags))


def half(signature, function, flags=()):
    """A three-source 16-bit operation: op_sel picks each half, and the destination's other half is kept."""
    result_type, *types = (TYPES[name] for name in signature.split())

    def run(waves, instruction):
        (destination, *operands), modifiers = instruction.operands, instruction.modifiers
        *high, high_result = modifiers.get("op_sel", (0, 0, 0, 0))
        selects = ["WORD_1" if bit else "DWORD" for bit in high]
        values = [source(waves, *each) for each in zip(operands, types, selects, strict=True)]
        result = function(*values, **{name: modifiers.get(name, 0) for name in flags}).astype(result_type)
        waves.set_vector(destination, insert(waves, destination, result, 16 * high_result, 16))

    return Opcode(run, frozenset({"op_sel", *flags}))


def packed(type_name, function):
    """Two operations at once: on the halves of a register, or for 32-bit types on a register pair."""
    dtype = TYPES[type_name]

    def pick(waves, operand, high, negate):
        if dtype.itemsize == 4:
            if high and operand.kind == "constant" and operand.value:
                raise Unsupported("the high half of a packed constant")
            value = waves.vector(operand.part(high), dtype)
        elif isinstance(operand.value, float) and dtype.kind == "f":
            value = waves.vector(operand, dtype) * dtype.type(not high)
        else:
            value = source(waves, operand, dtype, f"WORD_{high}")
        return -value if negate else value

    def run(waves, instruction):
        (destination, *operands), modifiers = instruction.operands, instruction.modifiers
        results = []
        for select, default, negate in (("op_sel", 0, "neg_lo"), ("op_sel_hi", 1, "neg_hi")):
            choices = zip(operands, modifiers.get(select, [default] * 3), modifiers.get(negate, [0] * 3), strict=False)
            results.append(function(*(pick(waves, *choice) for choice in choices)).astype(dtype))
        waves.set_register_bytes(destination, np.stack(results, axis=-1))

    return Opcode(run, frozenset({"op_sel", "op_sel_hi", "neg_lo", "neg_hi"}))


def compare(signature, function):
    types = [TYPES[name] for name in signature.split()]

    def run(waves, instruction):
        destination, *operands = instruction.operands
        waves.set_mask(destination, function(*sources(waves, instruction, operands, types)))

    return Opcode(run, frozenset({"src0_sel", "src1_sel"}))


def _select(waves, instruction):
    destination, *operands, condition = instruction.operands
    when_clear, when_set = sources(waves, instruction, operands, [TYPES["u32"]] * 2)
    result = np.where(waves.mask(condition), when_set, when_clear)
    if "dst_sel" in instruction.modifiers:
        result = _place(waves, destination, result, instruction.modifiers)
    waves.set_vector(destination, result)


def _read_first_lane(waves, instruction):
    destination, operand = instruction.operands
    waves.set_scalar(destination, waves.vector(operand)[np.arange(len(waves)), waves.active.argmax(axis=1)])


def _read_lane(waves, instruction):
    destination, operand, lane = instruction.operands
    waves.set_scalar(destination, waves.vector(operand)[np.arange(len(waves)), waves.scalar(lane) % 64])


def _write_lane(waves, instruction):
    destination, operand, lane = instruction.operands
    waves.set_vector(destination, waves.vector(operand), waves.vector(lane) % 64 == LANE)


def _swap_rows(width):
    """Exchanges the odd rows of the first register with the even rows of the second."""

    def run(waves, instruction):
        if not waves.active.all():
            raise Unsupported("a lane swap with inactive lanes")
        first, second = (waves.vector(operand).copy() for operand in instruction.operands)
        odd = LANE // width % 2 == 1
        waves.set_vector(instruction.operands[0], np.where(odd, second[:, LANE ^ width], first))
        waves.set_vector(instruction.operands[1], np.where(odd, second, first[:, LANE ^ width]))

    return Opcode(run)


OPCODES = {
    "v_cndmask_b32": Opcode(_select, _SDWA),
    "v_readfirstlane_b32": Opcode(_read_first_lane),
    "v_readlane_b32": Opcode(_read_lane),
    "v_writelane_b32": Opcode(_write_lane),
    "v_permlane16_swap_b32": _swap_rows(16),
    "v_permlane32_swap_b32": _swap_rows(32),
}
