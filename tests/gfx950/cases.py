"""Operands for the interpreter's tests, laid out by the oracle, and the public call that takes them."""

import pytest
import torch
import triton

import mxfp4_gemm
import oracle

from .device import mi355x

# Each mode with each layout of the weights that a public function takes.
FORMS = [
    ("w4a4", "plain"),
    ("w4a4", "shuffled"),
    ("prequantized", "plain"),
    ("prequantized", "shuffled"),
    ("weight_only", "shuffled"),
]


def operands(m, n, k, dtype=torch.bfloat16):
    """x with a different size in each block, and weights with every code and varied scales."""
    generator = torch.Generator().manual_seed(m + n + k)
    sizes = 2.0 ** torch.randint(-2, 3, (m, k // 32), generator=generator).repeat_interleave(32, 1)
    data = torch.randint(0, 256, (n, k // 2), dtype=torch.uint8, generator=generator)
    scales = torch.randint(122, 128, (n, k // 32), dtype=torch.uint8, generator=generator)
    return (torch.randn(m, k, generator=generator) * sizes).to(dtype), data, scales


def ones(m, n, k, dtype=torch.bfloat16):
    """Operands whose product is K everywhere."""
    data, scales = torch.full((n, k // 2), 0x22, dtype=torch.uint8), torch.full((n, k // 32), 127, dtype=torch.uint8)
    return torch.ones(m, k, dtype=dtype), data, scales


def shuffled_scales(scales):
    """With the least padding that is allowed, all of it NaN."""
    return oracle.shuffle_scales(scales, row_padding=32, fill=255)


def multiply(mode, layout, x, data, scales, place=lambda tensor: tensor, **options):
    """Makes the public call. `place` may move each operand to other storage."""
    shuffled = layout == "shuffled"
    options = {"dtype": torch.float32} | options
    if shuffled:
        data, scales = oracle.grouped(oracle.shuffle_weight(data), 16), oracle.grouped(shuffled_scales(scales), 32)
    if mode == "prequantized":
        x, x_scales = oracle.quantize(x)
        if shuffled and len(x) >= 32:
            x_scales = oracle.grouped(shuffled_scales(x_scales), 32)
        function = mxfp4_gemm.gemm_afp4wfp4_preshuffle if shuffled else mxfp4_gemm.gemm_afp4wfp4
        return function(*map(place, (x, data, x_scales, scales)), **options)
    if shuffled:
        return mxfp4_gemm.gemm_a16wfp4_preshuffle(*map(place, (x, data, scales)), mode == "w4a4", **options)
    return mxfp4_gemm.gemm_a16wfp4(*map(place, (x, data, scales)), **options)


def check(mode, layout, x, data, scales, **options):
    """Runs the call in the interpreter and compares it with the oracle. Returns its runs."""
    with mi355x() as runs:
        y = multiply(mode, layout, x, data, scales, **options)
    expected, magnitude = oracle.product(x, data, scales, mode != "weight_only")
    oracle.assert_close(y[: len(x)], expected, magnitude)
    if y.dtype == torch.float32:
        # Far inside the contract's bound, so that one wrong product of thousands can't hide.
        assert ((y[: len(x)] - expected).abs() <= 2.0**-20 * magnitude + 2.0**-149)[expected.isfinite()].all()
    return runs


def kernels(runs):
    return [run.compiled.name.removesuffix("_kernel") for run in runs]


def inset(tensor, margin=16):
    """The same values as a slice of a larger tensor, with all ones bits (NaN, scale 255) around them."""
    rows, columns = tensor.shape
    frame = torch.empty(rows + 2, columns + 2 * margin, dtype=tensor.dtype)
    frame.view(torch.uint8).fill_(255)
    return frame[1:-1, margin:-margin].copy_(tensor)


def misaligned(tensor):
    return inset(tensor, 3)


def column_major(tensor):
    return tensor.T.contiguous().T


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
    not triton.__version__.startswith("3.9."), reason="the figures hold for the pinned Triton, 3.9"
)
