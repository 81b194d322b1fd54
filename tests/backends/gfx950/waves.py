"""The registers of a set of waves that are at the same instruction, so that numpy runs them all at once."""

import copy
from collections import Counter
from typing import NamedTuple

import numpy as np

from .assembly import EXEC, Operand

LANE = np.arange(64)
TYPES = {f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "uif" for bits in (16, 32, 64)}
TYPES |= {f"b{bits}": TYPES[f"u{bits}"] for bits in (16, 32, 64)}
EXEC_MASK = Operand("s", EXEC, 2)
FIRST_SPILL = 512
# A wave stalls rather than overflow a counter, and the compiler leaves out the waits that this makes needless.
_CAPACITY = {"vector memory": 63, "lds": 15}
_POISON = 0xFFFFDEAD  # a NaN, a wild offset, and scale byte 255


class Opcode(NamedTuple):
    """A row of an opcode table."""

    run: object  # (waves, instruction) -> None
    modifiers: frozenset = frozenset()
    loads: bool = False  # the first operand is written later, when the data arrives


def constant_bits(value, dtype):
    """A constant's bits. The assembly prints some as floats, even in integer instructions."""
    if isinstance(value, float):
        return int(np.array(value, f"f{dtype.itemsize}").view(f"u{dtype.itemsize}"))
    return value % (1 << 8 * dtype.itemsize)


class Waves:
    """`s` is (register, wave) and `v` is (register, wave, lane)."""

    def __init__(self, program, memory, lds, workgroup, number, vector_registers):
        self.program, self.memory, self.lds = program, memory, lds
        self.workgroup, self.number = workgroup, number  # each wave's workgroup in `lds`, and its place in that
        self.s = np.full((128, len(number)), _POISON, np.uint32)
        self.v = np.full((vector_registers, len(number), 64), _POISON, np.uint32)
        self.scc = np.zeros(len(number), bool)
        self.saturates = False  # converts turn a finite overflow into the largest number
        self.pc = 0
        self.path = []  # the instructions that they have executed
        self.round_trips = 0  # the longest chain of loads, each issued after a wait for the one before
        self.queues = {"vector memory": [], "lds": [], "scalar memory": []}
        self.in_flight = Counter()
        self.set_scalar(EXEC_MASK, np.full(len(number), -1, np.int64))

    def __len__(self):
        return len(self.number)

    def subset(self, chosen):
        """A copy that holds some of the waves, for when a branch parts them."""
        other = copy.copy(self)
        other.s, other.v = self.s[:, chosen], self.v[:, chosen]
        for name in ("workgroup", "number", "scc", "active"):
            setattr(other, name, getattr(self, name)[chosen])
        other.queues = {name: list(queue) for name, queue in self.queues.items()}
        other.in_flight, other.path = self.in_flight.copy(), self.path.copy()
        return other

    def scalar(self, operand, dtype=TYPES["u32"]):
        """One value per wave."""
        unsigned = f"u{dtype.itemsize}"
        if operand.kind == "constant":
            return np.full(len(self), constant_bits(operand.value, dtype), unsigned).view(dtype)
        return _join(self.s, operand.value, dtype)

    def vector(self, operand, dtype=TYPES["u32"]):
        """One value per lane, from any kind of operand. It may be a view of the register."""
        if operand.kind == "v":
            return _join(self.v, operand.value, dtype)
        return self.scalar(operand, dtype)[:, None].repeat(64, axis=1)

    def mask(self, operand):
        """A scalar register pair as one boolean per lane."""
        octets = self.scalar(operand, TYPES["u64"]).view(np.uint8).reshape(-1, 8)
        return np.unpackbits(octets, axis=1, bitorder="little").view(bool)

    def set_scalar(self, operand, value):
        for index, word in enumerate(_words(value)):
            self.s[operand.value + index] = word
        if operand.value >= EXEC:
            self.active = self.mask(EXEC_MASK)
            self._all_active = self.active.all()

    def set_vector(self, operand, value, lanes=None):
        if lanes is None:
            lanes = True if self._all_active else self.active
        for index, word in enumerate(_words(value)):
            np.copyto(self.v[operand.value + index], word, where=lanes)

    def set_mask(self, operand, lanes):
        self.set_scalar(operand, np.packbits(lanes & self.active, axis=1, bitorder="little").view(np.uint64)[:, 0])

    def register_bytes(self, operand):
        """A range of vector registers as (wave, lane, byte)."""
        return self.v[operand.value : operand.value + operand.size].transpose(1, 2, 0).copy().view(np.uint8)

    def set_register_bytes(self, operand, data):
        words = np.ascontiguousarray(data).view(np.uint32).transpose(2, 0, 1)
        np.copyto(self.v[operand.value : operand.value + operand.size], words, where=self.active)

    def issue(self, queue, destination=None, on_completion=None, past_barrier=None):
        """Notes a memory instruction that an s_waitcnt has yet to cover."""
        if queue in _CAPACITY:
            self.retire(queue, _CAPACITY[queue] - 1)
        registers = destination.registers if destination else []
        self.in_flight.update(registers)
        fetches = queue == "vector memory" and (destination or on_completion)
        self.queues[queue].append((registers, on_completion, past_barrier, self.round_trips + 1 if fetches else 0))

    def pass_barrier(self):
        """A read of LDS that no wait has covered may yet happen, so it counts on this side of the barrier too."""
        for _, _, past_barrier, _ in self.queues["lds"]:
            if past_barrier:
                past_barrier()

    def retire(self, queue, leave):
        entries = self.queues[queue]
        while len(entries) > leave:
            registers, on_completion, _, round_trips = entries.pop(0)
            self.round_trips = max(self.round_trips, round_trips)
            for register in registers:
                self.in_flight[register] -= 1
                if not self.in_flight[register]:
                    del self.in_flight[register]
            if on_completion:
                on_completion(self.workgroup, self.number)


def _join(file, first, dtype):
    if dtype.itemsize == 8:
        return (file[first] | file[first + 1].astype(np.uint64) << 32).view(dtype)
    return (file[first].astype(np.uint16) if dtype.itemsize == 2 else file[first]).view(dtype)


def _words(value):
    bits = value.view(f"u{value.itemsize}")
    if value.itemsize == 8:
        return bits.astype(np.uint32), (bits >> 32).astype(np.uint32)
    return (bits.astype(np.uint32, copy=False),)
