"""The machine code of the kernels around the main loop: quantise, dequantise and reduce."""

import pytest
import torch
import torch.nn.functional as F

import calls
import mxfp4_gemm
import oracle

from . import cases
from .device import mi355x

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
ACTIVATIONS = {
    None: lambda value: value,
    "relu": F.relu,
    "relu2": lambda sums: F.relu(sums) ** 2,
    "relu6": F.relu6,
    "gelu": F.gelu,
    "gelu_tanh": lambda value: F.gelu(value, approximate="tanh"),
    "silu": F.silu,
}


def assert_same_bytes(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert torch.equal(got, wanted)


@pytest.mark.parametrize("rounding", oracle.STEPS_UP)
@pytest.mark.parametrize("dtype", FLOATS)
def test_quantize_every_value(dtype, rounding):
    """Every 16-bit pattern, among its neighbours and among strangers. fp32 gets each bf16, and one step either way."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if dtype == torch.float32:
        values = torch.cat([(patterns << 16) + step for step in (-1, 0, 1)]).view(dtype)
    else:
        values = patterns.to(torch.int16).view(dtype)
    x = torch.cat([values, values.view(-1, 32, 16).transpose(1, 2).flatten()]).view(-1, 1024)
    with mi355x() as runs:
        assert_same_bytes(mxfp4_gemm.quantize(x, rounding=rounding), oracle.quantize(x, rounding))
    assert "v_cvt_scalef32_pk_fp4" in runs[0].assembly


@pytest.mark.parametrize("m, k", [(1, 32), (37, 1312), (300, 2080)])
def test_one_launch_writes_shuffled_scales_and_their_padding(m, k):
    x = calls.inset(calls.operands(m, 1, k)[0])
    data, scales = oracle.quantize(x)
    with mi355x() as runs:
        assert_same_bytes(mxfp4_gemm.dynamic_mxfp4_quant(x, shuffle=True), (data, oracle.shuffle_scales(scales)))
    assert len(runs) == 1


PLACES = [calls.inset, calls.misaligned, calls.column_major, cases.in_huge_storage, cases.far_apart]


@pytest.mark.parametrize("place", PLACES)
def test_quantize_and_dequantize_any_storage(place):
    x, data, scales = calls.operands(19, 21, 352)
    with mi355x():
        assert_same_bytes(mxfp4_gemm.quantize(place(x)), oracle.quantize(x))
        assert torch.equal(mxfp4_gemm.dequantize(place(data), place(scales)).double(), oracle.dequantize(data, scales))


@pytest.mark.parametrize("dtype", FLOATS)
def test_dequantize_every_byte_at_every_scale(dtype):
    byte = torch.arange(256, dtype=torch.uint8)
    data, scales = byte.repeat(256, 1), byte[:, None].repeat(1, 16)
    with mi355x():
        actual = mxfp4_gemm.dequantize(data, scales, dtype)
    torch.testing.assert_close(actual, oracle.dequantize(data, scales).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_reduce_with_bias_and_activation(activation):
    generator = torch.Generator().manual_seed(0)
    partials, bias = torch.randn(19, 7, 131, generator=generator), torch.randn(131, generator=generator).bfloat16()
    partials[4, 2, 9] = float("nan")
    with mi355x():
        actual = mxfp4_gemm.splitk_reduce(partials, bias=bias, activation=activation, dtype=torch.float32)
    expected = ACTIVATIONS[activation](partials.double().sum(0) + bias)
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("place", PLACES)
def test_reduce_any_storage(place):
    partials = place(torch.arange(3 * 5 * 40.0).view(15, 40) % 61).unflatten(0, (3, 5))
    out = place(torch.full((5, 40), float("nan"), dtype=torch.bfloat16))
    with mi355x():
        mxfp4_gemm.splitk_reduce(partials, out=out)
    assert torch.equal(out.float(), partials.sum(0))
