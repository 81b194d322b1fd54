"""What the interpreter's tests add to `calls`: a checked run, and operands in huge storage."""

import pytest
import torch
import triton

import oracle
from calls import QUANTIZE_INPUT, multiply

from .device import mi355x


def check(mode, layout, x, data, scales, chip=mi355x, **options):
    """Runs the call in the interpreter and compares it with the oracle. Returns its runs."""
    with chip() as runs:
        y = multiply(mode, layout, x, data, scales, **options)
    expected, magnitude = oracle.product(x, data, scales, QUANTIZE_INPUT[mode])
    oracle.assert_close(y[: len(x)], expected, magnitude)
    if y.dtype == torch.float32:
        # Far inside the contract's bound, so that one wrong product of thousands can't hide.
        assert ((y[: len(x)] - expected).abs() <= 2.0**-20 * magnitude + 2.0**-149)[expected.isfinite()].all()
    return runs


def kernels(runs):
    return [run.compiled.name.removesuffix("_kernel") for run in runs]


def in_huge_storage(tensor):
    """A dense view at the end of more than 2 GiB. Untouched pages take no memory."""
    size = tensor.numel() * tensor.element_size()
    return _untouched(2**31 + size)[2**31 :].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def far_apart(tensor):
    """With its last row more than 2^31 elements after its first."""
    rows, columns = tensor.shape
    stride = (2**31 // (rows - 1) // 16 + 1) * 16
    storage = _untouched(((rows - 1) * stride + columns) * tensor.element_size())
    return storage.view(tensor.dtype).as_strided(tensor.shape, (stride, 1)).copy_(tensor)


def _untouched(size):
    """Not by torch.empty, which fills its result while the interpreter is in use."""
    return torch.zeros(0, dtype=torch.uint8).set_(torch.UntypedStorage(size))


# Registers and instruction counts change with the compiler, so tests of them hold for one version.
pinned_triton = pytest.mark.skipif(
    not triton.__version__.startswith("3.9."), reason="the figures hold for Triton 3.9: pass TRITON=3.9 to make"
)
