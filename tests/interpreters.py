"""What the interpreters of AMD's and NVIDIA's kernels share. The tools import them too, so this needs no pytest."""

import contextlib

import torch


def _members(name, kind, value):
    if isinstance(kind, tuple):
        names = (f"{name}.{field}" for field in getattr(value, "_fields", range(len(value))))
        return [leaf for member in zip(names, kind, value, strict=True) for leaf in _members(*member)]
    return [] if kind == "constexpr" else [(name, kind, value)]


def run_time_arguments(compiled, values):
    """Each one's name, type and value. Triton passes a tuple as its members, less those that it compiled in."""
    return [leaf for name, kind in compiled.src.signature.items() for leaf in _members(name, kind, values[name])]


def vendor_gemm(x, w, sums):
    assert x.dtype == w.dtype and x.itemsize == 2 and sums.dtype == torch.float32
    sums.copy_(x.double() @ w.double().T)


@contextlib.contextmanager
def deterministic(warn_only=False):
    """In this mode torch fills every new tensor with NaN, or with 255."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])
