"""The CPU cuts long rows along K. The cuts change no result."""

import pytest
import torch

import calls
import mxfp4_gemm as mx
import oracle
from backend_fixtures import Backend, poisoned_allocations
from mxfp4_gemm.backends import cpu

CPU = Backend("cpu", torch.device("cpu"))
K = 2 * 768 + 320  # the last part ends inside a run of shuffled scales


@pytest.fixture(autouse=True)
def short_parts(monkeypatch):
    """Splits, which begin at multiples of 512, then straddle the parts."""
    monkeypatch.setattr(cpu, "_LONGEST_ROW", 768)
    monkeypatch.setattr(cpu, "_CHUNK", 768 * 8)
    with poisoned_allocations():
        yield


@pytest.mark.parametrize("mode, layout", calls.FORMS)
def test_every_gemm(mode, layout):
    calls.check(CPU, mode, layout, *calls.operands(37, 80, K), place=calls.inset)


def test_shuffled_groups_with_gaps_inside():
    x, data, scales = calls.operands(37, 80, K)
    a, a_scales = oracle.quantize(x)
    operands = a, oracle.shuffle_weight(data), calls.shuffled_scales(a_scales), calls.shuffled_scales(scales)
    y = mx.gemm_a4w4(*map(calls.inset, operands), dtype=torch.float32)
    oracle.assert_close(y, *oracle.product(x, data, scales, True))


def test_each_partial_is_its_own_run_of_k():
    x, data, scales = calls.operands(37, 80, K)
    partials = calls.multiply("w4a4", "shuffled", x, data, scales, config={"NUM_KSPLIT": 4}, skip_reduce=True)
    for partial, *parts in zip(partials, x.split(512, 1), data.split(256, 1), scales.split(16, 1), strict=True):
        oracle.assert_close(partial, *oracle.product(*parts, True))
    calls.check(CPU, "w4a4", "shuffled", x, data, scales, config={"NUM_KSPLIT": 4})


def test_a_batch_invariant_row_keeps_its_bits():
    (x, data, scales), bias = calls.operands(70, 80, K, torch.float16), torch.randn(80)
    options = {"bias": bias, "activation": "silu", "batch_invariant": True}
    alone, *others = (calls.multiply("weight_only", "prepared", x[-m:], data, scales, **options) for m in (1, 5, 70))
    oracle.assert_close(others[-1], *oracle.finish(*oracle.product(x, data, scales, False), bias, "silu"))
    assert all(torch.equal(alone, y[-1:]) for y in others)


def test_the_gradient():
    (x, data, scales), incoming = calls.operands(37, 8, K), torch.randn(37, 8).bfloat16()
    mx.matmul(x.requires_grad_(), mx.prepare_weight(data, scales)).backward(incoming)
    weights = oracle.dequantize(data, scales)
    oracle.assert_close(x.grad, incoming.double() @ weights, incoming.double().abs() @ weights.abs())


def test_the_passes():
    x = calls.operands(37, 1, K)[0]
    data, scales = oracle.quantize(x)
    assert all(map(torch.equal, mx.quantize(x), (data, scales)))
    assert all(map(torch.equal, mx.dynamic_mxfp4_quant(x, shuffle=True), (data, oracle.shuffle_scales(scales))))
    assert torch.equal(mx.dequantize(data, scales).double(), oracle.dequantize(data, scales))
    total = mx.splitk_reduce(torch.stack([x, x]), bias=x[0], dtype=torch.float32)
    oracle.assert_close(total, *oracle.finish(2 * x.double(), 2 * x.double().abs(), x[0]))
