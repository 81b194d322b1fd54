"""How much memory a call takes beside its operands."""

import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch

import calls
import mxfp4_gemm
import oracle

_PEAK_ON_CPU = """
import re, torch, mxfp4_gemm

def kilobytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

x = torch.ones(256, 8192, dtype=torch.bfloat16)
data, scales = torch.full((8192, 4096), 0x22, dtype=torch.uint8), torch.full((8192, 256), 127, dtype=torch.uint8)
before = kilobytes("VmRSS")
assert (mxfp4_gemm.gemm_a16wfp4(x, data, scales) == 8192).all()
assert (mxfp4_gemm.gemm_a16wfp4_preshuffle(x, data.view(512, -1), scales.view(256, -1)) == 8192).all()
print(kilobytes("VmHWM") - before)
"""


def test_the_cpu_works_in_chunks():
    if not os.path.exists("/proc/self/status") or "VmHWM" not in open("/proc/self/status").read():  # noqa: SIM115
        pytest.skip("needs Linux's record of peak memory")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert int(subprocess.check_output([sys.executable, "-c", _PEAK_ON_CPU], env=environment)) < 256e3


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
    scales += 2  # too large for the weights to be fp16
    weight = mxfp4_gemm.prepare_weight(*(part.repeat(n // 64, 1) for part in gpu.put(data, scales)))
    tall, out = gpu.put(x).repeat(m // 64, 1), torch.empty(m, n, dtype=dtype, device=gpu.device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    mxfp4_gemm.matmul(tall, weight, quantize_input=quantize_input, out=out)
    assert torch.cuda.max_memory_allocated() - before <= 256e6 + tall.nbytes + out.nbytes
    for corner in out[:64, :64], out[-64:, -64:]:
        oracle.assert_close(corner, *oracle.product(x, data, scales, quantize_input))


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
