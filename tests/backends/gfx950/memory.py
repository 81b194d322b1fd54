"""Global memory and LDS, each with the checks that the hardware lacks."""

import ctypes

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .errors import MissingWait, OutOfBounds, Race

_REGION_BITS = 40  # tensors lie a terabyte apart, so no overrun of one can land in another
_IN_FLIGHT = 1 << 30  # plus the wave's number: the stamp of a write that nobody has waited for


def _runs(array, size):
    """A view whose row i is array[i : i + size], so that one index moves a lane's whole access."""
    return as_strided(array, (max(len(array) - size + 1, 0), size), array.strides * 2)


class _Region:
    """The bytes from a tensor's first element to its last, and which of them are its own."""

    def __init__(self, name, tensor, address):
        self.name, self.tensor, self.address = name, tensor, address
        item = tensor.element_size()
        strides = [stride * item for stride in tensor.stride()]
        span = sum((n - 1) * step for n, step in zip(tensor.shape, strides, strict=True)) + item
        span = span if tensor.numel() else 0
        self.bytes = np.frombuffer((ctypes.c_uint8 * span).from_address(tensor.data_ptr()), np.uint8)
        self.owned = None
        if not tensor.is_contiguous() and span:
            # Pages of zeros cost nothing until they are written, so a sparse view of gigabytes stays cheap.
            self.owned = np.zeros(span, bool)
            as_strided(self.owned, (*tensor.shape, item), (*strides, 1))[...] = True

    def offsets(self, addresses, size):
        offsets = addresses - self.address
        stray = (offsets < 0) | (offsets + size > len(self.bytes))
        if self.owned is not None and not stray.any():
            stray = ~_runs(self.owned, size)[offsets].all(axis=1)
        if stray.any():
            raise OutOfBounds(
                f"{size} bytes at offset {offsets[stray][0]} are outside `{self.name}`, "
                f"of shape {tuple(self.tensor.shape)} and strides {self.tensor.stride()}"
            )
        return offsets


class GlobalMemory:
    """Maps CPU tensors into the device's address space. Stores go straight to the tensors."""

    def __init__(self):
        self._regions = {}
        self.bytes_loaded = self.bytes_stored = 0

    def map(self, name, tensor):
        number = len(self._regions) + 1
        # The middle of the region, with the alignment that the kernel was specialised for.
        address = (number << _REGION_BITS) + (1 << _REGION_BITS - 1) + tensor.data_ptr() % 256
        self._regions[number] = _Region(name, tensor, address)
        return address

    def _locate(self, addresses, size):
        region = self._regions.get(int(addresses[0]) >> _REGION_BITS)
        if region is None:
            raise OutOfBounds(f"address {int(addresses[0]):#x} is near no tensor")
        return _runs(region.bytes, size), region.offsets(addresses, size)

    def load(self, addresses, size, counted=True):
        if not len(addresses):
            return np.empty((0, size), np.uint8)
        runs, offsets = self._locate(addresses, size)
        self.bytes_loaded += len(addresses) * size if counted else 0
        return runs[offsets]

    def store(self, addresses, data):
        if len(addresses):
            runs, offsets = self._locate(addresses, data.shape[1])
            runs[offsets] = data
            self.bytes_stored += data.size


class Lds:
    """The LDS of several workgroups, end to end.

    Waves run in lockstep, which would hide a missing barrier, so each byte carries a stamp of its last write and of
    its last read. A stamp is the number of barriers passed, times 32, plus the wave's number in its workgroup.
    """

    _SEVERAL = 31  # stands for more than one wave

    def __init__(self, workgroups, size):
        self.size = size
        self.barriers = 0
        self._bytes = np.full(workgroups * size, 0xFF, np.uint8)
        self._written = np.full(workgroups * size, -1, np.int32)
        self._read = np.full(workgroups * size, -1, np.int32)
        self._by_load = np.zeros(workgroups * size, bool)

    def _locate(self, workgroup, wave, addresses, size):
        if len(addresses) and not 0 <= addresses.min() <= addresses.max() <= self.size - size:
            raise OutOfBounds(f"LDS address {addresses.max()} is past the {self.size} bytes allocated")
        return workgroup * self.size + addresses, (self.barriers * 32 + wave).astype(np.int32)[:, None]

    def _by_others(self, stamps, mine):
        """Which stamps were left by another wave since the last barrier."""
        return (stamps >= self.barriers * 32) & (stamps != mine)

    def read(self, workgroup, wave, addresses, size):
        at, mine = self._locate(workgroup, wave, addresses, size)
        written = _runs(self._written, size)[at]
        clash = self._by_others(written, mine)
        if clash.any():
            flying = written >= _IN_FLIGHT
            # One wave's LDS instructions run in order, but its loads from global memory do not wait for them.
            own = (written == _IN_FLIGHT + wave[:, None]) & ~_runs(self._by_load, size)[at]
            if (flying & ~own).any():
                raise MissingWait("LDS is read while a write to it is in flight")
            if (clash & ~own).any():
                raise Race("LDS is read with no barrier after another wave's write")
        stamps = _runs(self._read, size)
        shared = self._by_others(stamps[at], mine)
        stamps[at] = mine
        shared |= stamps[at] != mine
        lanes, columns = np.nonzero(shared)
        self._read[at[lanes] + columns] = self.barriers * 32 + self._SEVERAL
        return _runs(self._bytes, size)[at]

    def add(self, workgroup, wave, addresses, values):
        """Adds words atomically. Waves may do so together, but not beside another kind of access."""
        at, mine = self._locate(workgroup, wave, addresses, 4)
        written, adding = _runs(self._written, 4), self.barriers * 32 + self._SEVERAL
        if (self._by_others(written[at], mine) & (written[at] != adding)).any():
            raise Race("LDS is added to with no barrier after another wave's write")
        if self._by_others(_runs(self._read, 4)[at], mine).any():
            raise Race("LDS is added to with no barrier after another wave's read")
        np.add.at(self._bytes.view(np.uint32), at // 4, values)
        shared = self._by_others(written[at], mine).any(1)
        written[at] = mine
        written[at[shared | (written[at] != mine).any(1)]] = adding

    def write(self, workgroup, wave, addresses, data, by_load=False):
        """Starts a write, and returns the function that completes it."""
        size = data.shape[1]
        at, mine = self._locate(workgroup, wave, addresses, size)
        if self._by_others(_runs(self._read, size)[at], mine).any():
            raise Race("LDS is overwritten with no barrier after another wave's read")
        stamps, loads = _runs(self._written, size), _runs(self._by_load, size)
        if not by_load and ((stamps[at] >= _IN_FLIGHT) & loads[at]).any():
            raise MissingWait("LDS is overwritten while a load into it is in flight")
        _runs(self._bytes, size)[at] = data
        stamps[at] = (_IN_FLIGHT + wave)[:, None]
        loads[at] = by_load

        def complete(waiting_workgroup, waiting_wave):
            # A branch may have parted the waves that issued the write, and each part waits for its own share.
            lanes = np.isin(workgroup * 32 + wave, waiting_workgroup * 32 + waiting_wave)
            stamps[at[lanes]] = (self.barriers * 32 + wave[lanes])[:, None]

        return complete
