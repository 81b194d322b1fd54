"""Memories, a block's barriers, and the registers of a warpgroup: the 128 threads that are run together."""

import ctypes
import dataclasses

import numpy as np

from gfx950.errors import Fault, Unsupported

from . import values

WARP, WARPGROUP = 32, 128
LANES = np.arange(WARPGROUP)
POISON = 0xFF  # NaN in every float type
_UNWRITTEN = np.full(WARPGROUP, 2**64 - 1, np.uint64)
_SHARED_START = 1024  # the driver's own bytes come first


class Memory:
    def __init__(self, data, origin, spans):
        """`data` starts at the address `origin`. Only the `spans` of addresses may be touched."""
        self._data, self._origin = data, origin
        self._starts, self._ends = np.array(sorted(spans), np.int64).T

    @classmethod
    def of_tensors(cls, tensors):
        storages = [tensor.untyped_storage() for tensor in tensors]
        spans = {(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages if each.nbytes()}
        first, last = min(spans)[0], max(spans)[1]
        return cls(np.frombuffer((ctypes.c_uint8 * (last - first)).from_address(first), np.uint8), first, spans)

    def _places(self, addresses, size):
        addresses = addresses.astype(np.int64)
        span = np.searchsorted(self._starts, addresses, "right") - 1
        if ((span < 0) | (addresses + size > self._ends[span])).any():
            raise Fault("an access is out of bounds")
        if (addresses % size).any():
            raise Fault("an access is misaligned")
        return addresses[..., None] - self._origin + np.arange(size)

    def load(self, addresses, size):
        return self._data[self._places(addresses, size)]

    def store(self, addresses, data):
        self._data[self._places(addresses, data.shape[-1])] = data


@dataclasses.dataclass
class Mbarrier:
    count: int
    pending: int
    bytes_due: int = 0
    phase: int = 0
    landings: list = dataclasses.field(default_factory=list)  # of copies, which happen only when someone waits

    def arrive(self, arrivals=0, size=0):
        self.pending, self.bytes_due = self.pending - arrivals, self.bytes_due + size
        if self.pending < 0:
            raise Fault("an mbarrier has too many arrivals")
        if not (self.pending or self.bytes_due):
            self.pending, self.phase = self.count, self.phase ^ 1


class Block:
    def __init__(self, memory, parameters, specials, threads, shared_bytes):
        self.memory, self.parameters, self.threads = memory, parameters, threads
        self.specials = specials | {"global_smem": _SHARED_START, "%ntid.x": threads}
        span = _SHARED_START, _SHARED_START + shared_bytes
        self.shared = Memory(np.full(shared_bytes, POISON, np.uint8), _SHARED_START, [span])
        self.mbarriers, self.arrived = {}, {}  # by address; and by a named barrier's number, who came to it
        self.changes = 0  # of anything that another thread may wait for


class Warpgroup:
    def __init__(self, block, first_thread):
        self.block, threads = block, first_thread + LANES
        given = block.specials | {"%tid.x": threads, "%laneid": LANES % WARP}
        self._registers = {name: np.broadcast_to(value, WARPGROUP).astype(np.uint64) for name, value in given.items()}
        self.places = np.zeros(WARPGROUP, int)  # of each thread's next instruction
        self.alive, self.asleep = threads < block.threads, np.zeros(WARPGROUP, bool)
        self.active, self.is_whole = self.alive, False  # the threads that run the current instruction
        self.yields = False  # others should run before it goes on
        self.copies, self.products = [[]], [[]]  # in flight, by committed group

    def bits(self, operand):
        if (known := self._registers.get(operand)) is not None:
            return known
        if operand[0] == "!":
            return self.bits(operand[1:]) ^ np.uint64(1)
        if operand[0] in "-0123456789":
            return self._registers.setdefault(operand, np.full(WARPGROUP, values.literal(operand), np.uint64))
        if operand in self.block.parameters:
            return np.full(WARPGROUP, list(self.block.parameters).index(operand), np.uint64)
        return _UNWRITTEN

    def set_bits(self, register, bits):
        self._registers[register] = bits if self.is_whole else np.where(self.active, bits, self.bits(register))

    def read(self, operand, kind):
        return values.decode(self.bits(operand), kind)

    def write(self, register, kind, value):
        self.set_bits(register, values.encode(value, kind))

    def uniform(self, operand, kind="u32"):
        return self.same(self.read(operand, kind))

    def same(self, value):
        first, *others = np.unique(value[self.active]).tolist()
        if others:
            raise Unsupported("an operand differs between a warpgroup's threads")
        return first

    def address(self, operand, is_shared=False):
        total = sum(self.read(part, "s64") for part in operand)
        return total & 0xFFFFFFFF if is_shared else total
