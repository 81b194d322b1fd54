"""Loads and stores: scalar, buffer, global, scratch and LDS.

Data moves at once. The destination is then marked as in flight, and touching it before an s_waitcnt is a fault.
"""

import re

import numpy as np

from .assembly import M0, Operand
from .errors import Unsupported
from .waves import FIRST_SPILL, LANE, TYPES, Opcode

_CACHE_POLICY = frozenset({"sc0", "sc1", "nt"})
_RAW_BUFFER = 0x27000  # the last word of a descriptor for plain bytes, with no swizzle and no lane offset


def _buffer_addresses(waves, instruction, size):
    """Returns each lane's address, and the lanes that are in range. The rest load zeros and store nothing."""
    lane_offset, descriptor, wave_offset = instruction.operands[-3:]
    base = waves.scalar(descriptor, TYPES["i64"])
    if (base >> 48).any() or (waves.scalar(descriptor.part(3)) != _RAW_BUFFER).any():
        raise Unsupported("a buffer descriptor with a stride or a swizzle")
    offset = np.full(waves.active.shape, instruction.modifiers.get("offset", 0), np.int64)
    if "offen" in instruction.modifiers:
        offset += waves.vector(lane_offset)
    in_range = offset + size <= waves.scalar(descriptor.part(2))[:, None]
    return (base + waves.scalar(wave_offset))[:, None] + offset, waves.active & in_range


def _global_addresses(waves, instruction, size):
    operands = instruction.operands
    by_lane, by_wave = operands[0 if "store" in instruction.opcode or len(operands) == 2 else 1], operands[-1]
    if by_wave.kind == "off":
        addresses = waves.vector(by_lane, TYPES["i64"])
    else:
        addresses = waves.vector(by_wave, TYPES["i64"]) + waves.vector(by_lane)
    return addresses + instruction.modifiers.get("offset", 0), waves.active


def _owners(waves):
    """The workgroup and the wave of each active lane."""
    counts = waves.active.sum(axis=1)
    return waves.workgroup.repeat(counts), waves.number.repeat(counts)


def _spread(rows, lanes, signed=False):
    """Rows of bytes for some lanes, as whole registers for every lane."""
    if rows.shape[1] < 4:
        rows = rows.view(f"{'i' if signed else 'u'}{rows.shape[1]}").astype(np.int32).view(np.uint8)
    data = np.zeros((*lanes.shape, rows.shape[1]), np.uint8)
    data[lanes] = rows
    return data


def _load(find_addresses, size, modifiers, signed=False, to_lds=False):
    def run(waves, instruction):
        addresses, lanes = find_addresses(waves, instruction, size)
        data = _spread(waves.memory.load(addresses[lanes], size), lanes, signed)
        if to_lds or "lds" in instruction.modifiers:
            if size not in (4, 16):
                raise Unsupported(f"a load of {size} bytes to LDS")
            start = waves.scalar(Operand("s", M0)).astype(np.int64) + instruction.modifiers.get("offset", 0)
            targets = (start[:, None] + size * LANE)[waves.active]
            waves.issue("vector memory", None, waves.lds.write(*_owners(waves), targets, data[waves.active], True))
        else:
            waves.set_register_bytes(instruction.operands[0], data)
            waves.issue("vector memory", instruction.operands[0])

    return Opcode(run, modifiers, loads=not to_lds)


def _store(find_addresses, size, modifiers, data_operand, first_byte=0):
    def run(waves, instruction):
        addresses, lanes = find_addresses(waves, instruction, size)
        data = waves.register_bytes(instruction.operands[data_operand])[..., first_byte : first_byte + size]
        waves.memory.store(addresses[lanes], data[lanes])
        waves.issue("vector memory")

    return Opcode(run, modifiers)


def _scalar_load(waves, instruction):
    destination, base, offset = instruction.operands
    addresses = waves.scalar(base, TYPES["i64"]) + waves.scalar(offset) + instruction.modifiers.get("offset", 0)
    # The hardware ignores the low two bits of the address.
    words = waves.memory.load(addresses & ~3, 4 * destination.size, counted=False).view(np.uint32)
    waves.s[destination.value : destination.value + destination.size] = words.T
    waves.issue("scalar memory", destination)


def _spill(loads):
    """Spills lie at fixed offsets in each lane's private memory, which is kept behind the registers."""

    def run(waves, instruction):
        first, second, by_wave = instruction.operands
        registers, by_lane = (first, second) if loads else (second, first)
        if by_lane.kind != "off":
            raise Unsupported("scratch memory with an address per lane")
        offset = instruction.modifiers.get("offset", 0) + (
            0 if by_wave.kind == "off" else int(waves.scalar(by_wave)[0])
        )
        slot = Operand("v", FIRST_SPILL + offset // 4, registers.size)
        source, destination = (slot, registers) if loads else (registers, slot)
        waves.set_register_bytes(destination, waves.register_bytes(source))
        waves.issue("vector memory", registers if loads else None)

    return Opcode(run, frozenset({"offset"}), loads)


def _lds_addresses(waves, instruction, operand, unit):
    """One array of addresses, or two for the paired forms, whose offsets count in `unit` bytes."""
    modifiers = instruction.modifiers
    offsets = [modifiers.get(f"offset{i}", 0) * unit for i in (0, 1)] if unit else [modifiers.get("offset", 0)]
    return [(waves.vector(operand)[waves.active] + np.uint32(offset)).astype(np.int64) for offset in offsets]


def _transpose(data, item):
    """Each 16 lanes read a matrix of 16 columns, row after row, and lane i keeps column i."""
    rows = data.view(f"u{item}").reshape(-1, 8 // item, 16)
    return rows.transpose(0, 2, 1).copy().view(np.uint8).reshape(data.shape)


def _lds_read(size, unit=0, signed=False, transposed_item=0):
    def run(waves, instruction):
        destination, address = instruction.operands
        lds, owners, addresses = waves.lds, _owners(waves), _lds_addresses(waves, instruction, address, unit)

        def read():
            return [lds.read(*owners, at, size) for at in addresses]

        data = _spread(np.concatenate(read(), axis=1), waves.active, signed)
        waves.set_register_bytes(destination, _transpose(data, transposed_item) if transposed_item else data)
        waves.issue("lds", destination, past_barrier=read)

    return Opcode(run, frozenset({"offset0", "offset1"} if unit else {"offset"}), loads=True)


def _lds_write(size, unit=0, first_byte=0):
    def run(waves, instruction):
        address, *operands = instruction.operands
        parts = [waves.register_bytes(each)[waves.active][:, first_byte : first_byte + size] for each in operands]
        addresses = np.concatenate(_lds_addresses(waves, instruction, address, unit))
        owners = (np.tile(each, len(parts)) for each in _owners(waves))
        waves.issue("lds", None, waves.lds.write(*owners, addresses, np.concatenate(parts)))

    return Opcode(run, frozenset({"offset0", "offset1"} if unit else {"offset"}))


def _lds_add(waves, instruction):
    address, operand = instruction.operands
    (addresses,) = _lds_addresses(waves, instruction, address, 0)
    waves.lds.add(*_owners(waves), addresses, waves.vector(operand)[waves.active])
    waves.issue("lds", None)


def _between_lanes(find_origin):
    """An exchange that passes through the LDS unit, and so needs a wait, but touches no memory."""

    def run(waves, instruction):
        destination, operand = instruction.operands[0], instruction.operands[-1]
        origin = find_origin(waves, instruction)
        waves.set_vector(destination, np.take_along_axis(waves.vector(operand) * waves.active, origin, axis=1))
        waves.issue("lds", destination)

    return Opcode(run, frozenset({"offset"}), loads=True)


def _addressed_lane(waves, instruction):
    return (waves.vector(instruction.operands[1]) + instruction.modifiers.get("offset", 0)) // 4 % 64


def _swizzled_lane(waves, instruction):
    swap = re.fullmatch(r"swizzle\(SWAP,(\d+)\)", str(instruction.modifiers["offset"]))
    if not swap:
        raise Unsupported("a swizzle other than a swap")
    return LANE[None] ^ int(swap[1])


_DWORDS = {"dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
OPCODES = {
    f"s_load_dword{suffix}": Opcode(_scalar_load, frozenset({"offset"})) for suffix in ("", "x2", "x4", "x8", "x16")
}
for space, find, allowed, data_at in (
    ("buffer", _buffer_addresses, _CACHE_POLICY | {"offset", "offen"}, 0),
    ("global", _global_addresses, _CACHE_POLICY | {"offset"}, 1),
):
    for name, size in (_DWORDS | {"ubyte": 1, "sbyte": 1, "ushort": 2, "sshort": 2}).items():
        OPCODES[f"{space}_load_{name}"] = _load(find, size, allowed | {"lds"}, signed=name.startswith("s"))
    for name, size in (_DWORDS | {"byte": 1, "short": 2, "byte_d16_hi": 1, "short_d16_hi": 2}).items():
        OPCODES[f"{space}_store_{name}"] = _store(find, size, allowed, data_at, 2 * name.endswith("hi"))
for name in _DWORDS:
    OPCODES |= {f"scratch_load_{name}": _spill(True), f"scratch_store_{name}": _spill(False)}
for name in ("dword", "dwordx4"):
    OPCODES[f"global_load_lds_{name}"] = _load(_global_addresses, _DWORDS[name], _CACHE_POLICY, to_lds=True)

for name, size in {"u8": 1, "i8": 1, "u16": 2, "i16": 2, "b32": 4, "b64": 8, "b96": 12, "b128": 16}.items():
    OPCODES[f"ds_read_{name}"] = _lds_read(size, signed=name.startswith("i"))
for name, size in {
    "b8": 1,
    "b16": 2,
    "b32": 4,
    "b64": 8,
    "b96": 12,
    "b128": 16,
    "b8_d16_hi": 1,
    "b16_d16_hi": 2,
}.items():
    OPCODES[f"ds_write_{name}"] = _lds_write(size, first_byte=2 * name.endswith("hi"))
for size in (4, 8):
    for name, unit in ((f"2_b{8 * size}", size), (f"2st64_b{8 * size}", 64 * size)):
        OPCODES |= {f"ds_read{name}": _lds_read(size, unit), f"ds_write{name}": _lds_write(size, unit)}
OPCODES |= {
    "ds_read_b64_tr_b8": _lds_read(8, transposed_item=1),
    "ds_read_b64_tr_b16": _lds_read(8, transposed_item=2),
    "ds_add_u32": Opcode(_lds_add, frozenset({"offset"})),
    "ds_bpermute_b32": _between_lanes(_addressed_lane),
    "ds_swizzle_b32": _between_lanes(_swizzled_lane),
}
