"""Loads, stores and barriers.

An asynchronous copy spoils its target at once, and lands only when it is waited for. So a missing wait gives NaN.
"""

import functools
from typing import NamedTuple

import numpy as np

from gfx950.errors import Unsupported

from . import values
from .arithmetic import halves
from .state import LANES, POISON, WARP, WARPGROUP, Mbarrier

VECTOR = 16  # bytes


class TensorMap(NamedTuple):
    address: int
    rows: int
    row_bytes: int
    row_stride: int  # in bytes
    box_rows: int
    box_bytes: int  # of a row, which is the width of the swizzle
    item_bytes: int


def swizzled(addresses, width):
    return addresses ^ (addresses >> 7) % (width // VECTOR) << 4


def _is_shared(modifiers):
    return any(each.startswith("shared") for each in modifiers)


def _access(group, modifiers, address, registers):
    """The memory, the active threads' addresses, the registers and their type."""
    shared, kind = _is_shared(modifiers), modifiers[-1]
    if kind == "b128":
        registers, kind = halves(registers), "b64"
    memory = group.block.shared if shared else group.block.memory
    registers = registers if isinstance(registers, list) else [registers]
    dtype = np.dtype(f"{'i' if kind[0] == 's' else 'u'}{values.width(kind) // 8}")
    return memory, group.address(address, shared)[group.active], registers, dtype


def _receive(group, registers, data):
    """`data` is (register, active thread)."""
    found = np.zeros((len(registers), WARPGROUP), np.uint64)
    found[:, group.active] = data
    for register, each in zip(registers, found, strict=True):
        group.set_bits(register, each)


def ld(group, modifiers, results, address, policy=None):
    if modifiers[0].startswith("param"):
        return group.write(
            results, modifiers[-1].replace("f", "b"), np.full(WARPGROUP, group.block.parameters[address[0]])
        )
    memory, addresses, results, kind = _access(group, modifiers, address, results)
    _receive(group, results, memory.load(addresses, len(results) * kind.itemsize).view(kind).T)
    group.yields = "gpu" in modifiers  # it may be polling


def st(group, modifiers, address, sources, policy=None):
    memory, addresses, sources, kind = _access(group, modifiers, address, sources)
    data = np.stack([group.bits(each)[group.active] for each in sources], 1)
    memory.store(addresses, data.astype(kind).view(np.uint8))
    group.block.changes += 1


def atom(group, modifiers, result, address, source):
    if "add" not in modifiers or values.is_float(modifiers[-1]):
        raise Unsupported("an atomic other than adding integers")
    memory, addresses, _, kind = _access(group, modifiers, address, source)
    before, addends = np.zeros(WARPGROUP, np.uint64), group.bits(source).astype(kind)
    for lane, place in zip(LANES[group.active][::-1], addresses[::-1, None], strict=True):
        old = memory.load(place, kind.itemsize).view(kind)
        before[lane] = old.item()
        memory.store(place, (old + addends[lane]).view(np.uint8))
    group.set_bits(result, before)


def _matrices(group, modifiers, address, count):
    """The address of each thread's two elements of each 8 x 8 matrix: (matrix, thread, element)."""
    if "m8n8" not in modifiers:
        raise Unsupported("a shape")
    rows, columns = np.broadcast_arrays(LANES[:, None] % WARP // 4, LANES[:, None] % 4 * 2 + np.arange(2))
    if "trans" in modifiers:
        rows, columns = columns, rows
    givers = LANES[:, None] // WARP * WARP + 8 * np.arange(count)[:, None, None] + rows
    return (group.address(address, is_shared=True)[givers] + 2 * columns)[:, group.active]


def ldmatrix(group, modifiers, results, address):
    data = group.block.shared.load(_matrices(group, modifiers, address, len(results)), 2)
    _receive(group, results, data.reshape(len(results), -1).view(np.uint32))


def stmatrix(group, modifiers, address, sources):
    data = np.stack([group.read(each, "u32")[group.active] for each in sources]).view(np.uint8)
    group.block.shared.store(_matrices(group, modifiers, address, len(sources)), data.reshape(len(sources), -1, 2, 2))


def _start_copy(group, targets, data):
    group.block.shared.store(targets, np.full_like(data, POISON))
    return functools.partial(group.block.shared.store, targets, data)


def _mbarrier(group, address):
    return group.block.mbarriers[group.same(group.address(address, is_shared=True))]


def _copy_box(group, target, source, barrier):
    box = list(group.block.parameters.values())[group.uniform(source[0])]
    rows = group.uniform(source[2], "s32") + np.arange(box.box_rows)[:, None]
    columns = group.uniform(source[1], "s32") * box.item_bytes + np.arange(0, box.box_bytes, VECTOR)
    inside = (rows >= 0) & (rows < box.rows) & (columns >= 0) & (columns < box.row_bytes)
    data = np.zeros((*inside.shape, VECTOR), np.uint8)
    data[inside] = group.block.memory.load((box.address + rows * box.row_stride + columns)[inside], VECTOR)
    targets = group.same(group.address(target, is_shared=True)) + VECTOR * np.arange(inside.size).reshape(inside.shape)
    waited = _mbarrier(group, barrier)
    waited.landings.append(_start_copy(group, swizzled(targets, box.box_bytes), data))
    waited.landings.append(functools.partial(waited.arrive, size=-data.size))


def _run(landings):
    while landings:
        landings.pop(0)()


def cp(group, modifiers, *operands):
    group.block.changes += 1
    match modifiers[1:3]:
        case ["ca" | "cg", _]:
            target, source, size, *given = operands
            size = group.uniform(size)
            wanted = (group.read(given[0], "u32") if given else np.full(WARPGROUP, size))[group.active]
            data = np.zeros((len(wanted), size), np.uint8)
            data[wanted > 0] = group.block.memory.load(group.address(source)[group.active][wanted > 0], size)
            data[np.arange(size) >= wanted[:, None]] = 0
            group.copies[-1].append(_start_copy(group, group.address(target, is_shared=True)[group.active], data))
        case ["commit_group"]:
            group.copies.append([])
        case ["wait_group"]:
            while len(group.copies) > group.uniform(operands[0]) + 1:
                _run(group.copies.pop(0))
        case ["mbarrier", "arrive"] if "noinc" in modifiers:
            waited, mine = _mbarrier(group, operands[0]), sum(group.copies, [])
            waited.landings += [*mine, functools.partial(waited.arrive, int(group.active.sum()))]
            group.copies = [[] for _ in group.copies]
        case ["bulk", "tensor"]:
            for thread in LANES[group.active]:
                group.active = thread == LANES
                _copy_box(group, *operands)
        case ["bulk", "prefetch"]:
            addresses, sizes = group.address(operands[0])[group.active], group.read(operands[1], "s32")[group.active]
            group.block.memory.load(np.stack([addresses, addresses + sizes - VECTOR]), VECTOR)
        case _:
            raise Unsupported("a kind of copy")


def mbarrier(group, modifiers, *operands):
    if modifiers[0] == "try_wait":
        waited, parity = _mbarrier(group, operands[1]), group.uniform(operands[2]) & 1
        while waited.phase == parity and waited.landings:
            waited.landings.pop(0)()
        group.yields = waited.phase == parity
        return group.write(operands[0], "pred", np.full(WARPGROUP, not group.yields))
    group.block.changes += 1
    if modifiers[0] == "init":
        count = group.uniform(operands[1])
        group.block.mbarriers[group.same(group.address(operands[0], is_shared=True))] = Mbarrier(count, count)
    elif modifiers[0] == "arrive":
        threads, given = int(group.active.sum()), group.uniform(operands[2]) if operands[2:] else 1
        arrivals, size = (threads, threads * given) if "expect_tx" in modifiers else (threads * given, 0)
        _mbarrier(group, operands[1]).arrive(arrivals, size)
        group.yields = True
    else:
        raise Unsupported("an operation")


def bar(group, modifiers, number, count=None):
    if modifiers[0] == "warp":
        return
    if "red" in modifiers:
        raise Unsupported("a reduction")
    block, number = group.block, group.uniform(number)
    block.changes += 1
    arrived = block.arrived.setdefault(number, [])
    arrived.append((group, group.active.copy(), "sync" in modifiers))
    group.asleep = group.asleep | group.active & ("sync" in modifiers)
    if sum(threads.sum() for _, threads, _ in arrived) >= (group.uniform(count) if count else block.threads):
        for other, threads, waits in block.arrived.pop(number):
            other.asleep = other.asleep & ~(threads & waits)


INSTRUCTIONS = {each.__name__: each for each in (ld, st, atom, ldmatrix, stmatrix, cp, mbarrier, bar)} | {
    "barrier": bar
}
