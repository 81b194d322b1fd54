"""How much memory a call takes beside its operands."""

import gc
import math
import os
import subprocess
import sys
import weakref

import pytest
import torch

import calls
import mxfp4_gemm
import oracle
from mxfp4_gemm.runtime import compat

_PEAK_ON_CPU = """
import re, torch, mxfp4_gemm as mx

def kilobytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

def ones(m, n, k):
    data, scales = torch.full((n, k // 2), 0x22, dtype=torch.uint8), torch.full((n, k // 32), 127, dtype=torch.uint8)
    return torch.ones(m, k, dtype=torch.bfloat16), data, scales

def measure(name, call, value):
    open("/proc/self/clear_refs", "w").write("5")  # forgets the peak
    before, result = kilobytes("VmRSS"), call()
    parts = result if isinstance(result, tuple) else (result,)
    print(name, kilobytes("VmHWM") - before - sum(part.nbytes for part in parts) // 1024)
    assert parts[0].min() == parts[0].max() == value, name

for m, n, k in (256, 8192, 8192), (32, 32, 2**21):
    x, data, scales = ones(m, n, k)
    measure(f"plain_{k}", lambda: mx.gemm_a16wfp4(x, data, scales), k)
    measure(f"shuffled_{k}", lambda: mx.gemm_a16wfp4_preshuffle(x, data.view(n // 16, -1), scales.view(n // 32, -1)), k)
weight = mx.prepare_weight(data, scales)
measure("a4w4", lambda: mx.gemm_a4w4(data, data, scales, scales), k)
measure("batch_invariant", lambda: mx.matmul(x[:2], weight, batch_invariant=True), k)
measure("experts", lambda: mx.batched_gemm_a16wfp4(x[None], data[None], scales[None]), k)
measure("quantize", lambda: mx.quantize(x.view(-1)), 0x66)
measure("shuffled_quantize", lambda: mx.dynamic_mxfp4_quant(x.view(2, -1)[:1, : 2**24], shuffle=True), 0x66)
measure("dequantize", lambda: mx.dequantize(data.view(-1), scales.view(-1)), 1)
measure("reduce", lambda: mx.splitk_reduce(x.view(1, 1, -1)), 1)
y = mx.matmul(x.requires_grad_(), weight)
measure("gradient", lambda: torch.autograd.grad(y, x, torch.ones_like(y)), n)
"""


def test_the_cpu_works_in_chunks():
    if not os.access("/proc/self/clear_refs", os.W_OK):
        pytest.skip("needs Linux's record of peak memory")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    lines = subprocess.check_output([sys.executable, "-c", _PEAK_ON_CPU], env=environment, text=True).splitlines()
    assert len(lines) == 12 and not [line for line in lines if int(line.split()[1]) >= 256e3]


@pytest.mark.parametrize(
    "m, n, k, dtype, quantize_input",
    [
        (4096, 28672, 8192, torch.bfloat16, True),  # the most that is expanded for cuBLAS
        (4096, 65536, 8192, torch.bfloat16, True),
        (65600, 64, 8192, torch.float16, False),  # staged at twice its size
    ],
)
def test_scratch_is_bounded_whatever_the_weight(gpu, m, n, k, dtype, quantize_input):
    x, data, scales = calls.operands(64, 64, k, dtype)
    scales[:, 0] -= 0 if quantize_input else 30  # too wide for the weights to be fp16
    weight = mxfp4_gemm.prepare_weight(*(part.repeat(n // 64, 1) for part in gpu.put(data, scales)))
    tall, out = gpu.put(x).repeat(m // 64, 1), torch.empty(m, n, dtype=dtype, device=gpu.device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    mxfp4_gemm.matmul(tall, weight, quantize_input=quantize_input, out=out)
    assert torch.cuda.max_memory_allocated() - before <= 256e6 + tall.nbytes + out.nbytes
    for corner in out[:64, :64], out[-64:, -64:]:
        oracle.assert_close(corner, *oracle.product(x, data, scales, quantize_input))


def test_warmup_leaves_the_allocator_with_little_more_than_its_largest_call(hopper):
    """A block for each size would be dozens of times as much."""
    m, n, k = 4096, 16384, 128
    weight = mxfp4_gemm.prepare_weight(*hopper.put(*calls.ones(1, n, k)[1:]))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    mxfp4_gemm.warmup(weight, m)
    assert torch.cuda.memory_reserved() - before <= 3 * 2 * m * (n + k)


@pytest.mark.parametrize("mode, layout", calls.FORMS)
def test_a_call_holds_nothing_until_the_next_collection(backend, mode, layout):
    function, arguments = calls.bind(mode, layout, *calls.ragged(layout), device=backend.device)
    function(*arguments)  # Triton's compiler may keep its arguments for a while
    gc.disable()
    try:
        result = weakref.ref(function(*arguments))
        assert result() is None
    finally:
        gc.enable()


def test_a_prepared_weight_is_one_copy(backend):
    _, data, scales = backend.put(*calls.operands(1, 256, 1024))
    weight = mxfp4_gemm.prepare_weight(data, scales)
    held = sum(part.untyped_storage().nbytes() for part in (weight._data, weight._scales))
    assert held <= 1.02 * (data.nbytes + scales.nbytes)


@pytest.mark.parametrize(("current", "quick"), [(1, True), (0, False)])
def test_a_result_takes_the_quick_allocator_only_on_the_current_gpu(monkeypatch, current, quick):
    make = compat.tensor_maker((2, 3, 5), torch.float16, device := torch.device("cuda", 1))
    monkeypatch.setattr(compat, "current_device", lambda: current)
    monkeypatch.setattr(compat, "empty_on_gpu", lambda *arguments: arguments)
    monkeypatch.setattr(torch, "empty", lambda shape, dtype, device: device)
    assert make() == (((2, 3, 5), (15, 5, 1), torch.float16) if quick else device)


@pytest.mark.parametrize("rows", [(0,), (3,), (2, 3)])
@pytest.mark.parametrize("inference", [False, True])
def test_an_eager_result_is_an_ordinary_tensor(backend, rows, inference):
    x, data, scales = backend.put(*calls.operands(6, 40, 64))
    x, weight = x[: math.prod(rows)].view(*rows, 64), mxfp4_gemm.prepare_weight(data, scales)
    with torch.inference_mode(inference):
        y = mxfp4_gemm.matmul(x, weight)
    assert (y.shape, y.device, y.is_inference()) == ((*rows, 40), x.device, inference)
    assert y.is_contiguous() and y.untyped_storage().resizable()
