"""What `test_launcher.py` runs on the stub of NVIDIA's driver."""

import functools
import gc
import subprocess
import sys
import weakref
from unittest import mock

import torch
import triton

import calls
import mxfp4_gemm
import stubbed_gpu
from mxfp4_gemm.runtime import launch, precompile, routine
from stubbed_gpu import launches

X, DATA, SCALES = calls.operands(16, 128, 4096)
WEIGHT, STACK = mxfp4_gemm.prepare_weight(DATA, SCALES), mxfp4_gemm.prepare_weight(DATA[None], SCALES[None])
BIAS, ENDS = torch.ones(128), torch.tensor([16], dtype=torch.int32)
TALL = calls.operands(4000, 1, 4096)[0]
# Between them they have scratch, nested tuples, floats, None, constants and tensor maps among their kernels' arguments.
CALLS = [
    functools.partial(mxfp4_gemm.matmul, X, WEIGHT),
    functools.partial(mxfp4_gemm.matmul, X, WEIGHT, quantize_input=True, bias=BIAS),
    functools.partial(mxfp4_gemm.matmul, TALL, WEIGHT),
    functools.partial(mxfp4_gemm.matmul, TALL, WEIGHT, quantize_input="fp8"),
    functools.partial(mxfp4_gemm.grouped_matmul, X, STACK, ENDS),
    functools.partial(
        mxfp4_gemm.gemm_a4w4, DATA[:32], DATA, SCALES[:32], SCALES, BIAS, torch.bfloat16, 0.5, 2.0, False
    ),
]


def compare():
    for call in CALLS:
        assert all(seen.overlaps for seen in stubbed_gpu.repeats(call)[0].seen)
    # Another M of the size class repeats that plan.
    fewer_rows = [functools.partial(call.func, call.args[0][5:], WEIGHT, **call.keywords) for call in CALLS[1:4]]
    repeated = [launches(call) for call in fewer_rows]
    routine.forget()
    for call, again in zip(fewer_rows, repeated, strict=True):
        stubbed_gpu.assert_repeats(launches(call), again)
    # The copy engine is told of x's own rows, and not of the size class's.
    parameters = repeated[1].seen[-1].parameters
    assert parameters.count(TALL[5:].data_ptr()) > 1 and parameters.count(len(TALL) - 5) >= 3


def outlive_tritons_cache():
    """A repeated launch names its kernel by a bare handle, which is void once that kernel is collected."""
    made, start = [], launch.start

    def watched(step, tensors):
        made.append((step.kernel, weakref.ref(compiled := start(step, tensors))))
        return compiled

    routine.forget()
    with mock.patch.object(launch, "start", watched):
        CALLS[1]()
    for kernel, _ in made:
        kernel.device_caches.clear()
    gc.collect()
    assert made and all(compiled() for _, compiled in made)
    assert not launches(CALLS[1]).dispatched


def warm_up():
    """Every kernel compiles in another process, which a first call only starts. With a warm cache none starts."""
    found, warmup = [], functools.partial(mxfp4_gemm.warmup, WEIGHT, 70)
    triton.knobs.compilation.listener = lambda cache_hit, **details: found.append(cache_hit)
    for is_cold in True, False:
        routine.forget()
        with mock.patch.object(subprocess, "Popen", wraps=subprocess.Popen) as popen:
            assert not launches(functools.partial(warmup, wait=False)).seen
            assert launches(warmup).seen
        commands = [call.args[0] for call in popen.call_args_list]
        assert any(command[0] == sys.executable for command in commands) == is_cold
        assert "__triton_launcher" not in str(commands)
    assert len(found) > 2 and all(found), found
    seen, dispatched, _ = launches(functools.partial(mxfp4_gemm.matmul, TALL[:67], WEIGHT))
    assert seen and not dispatched


def a_call_waits_for_what_is_being_compiled():
    found, weight = [], mxfp4_gemm.prepare_weight(DATA[:64], SCALES[:64])
    triton.knobs.compilation.listener = lambda cache_hit, **details: found.append(cache_hit)
    mxfp4_gemm.matmul(X, WEIGHT)
    routine.forget()
    mxfp4_gemm.warmup(weight, 1, wait=False)
    with mock.patch.object(precompile, "wait", wraps=precompile.wait) as wait:
        assert launches(CALLS[0]).seen and not wait.called
        found.clear()
        assert launches(functools.partial(mxfp4_gemm.matmul, X[:1], weight)).seen and wait.called
    assert found == [True]


def in_another_order():
    found = []
    triton.knobs.compilation.listener = lambda cache_hit, **details: found.append(cache_hit)
    for call in reversed(CALLS):
        call()
    assert found and all(found), found


def an_unknown_triton_gets_its_own_dispatch():
    with mock.patch.object(triton, "__version__", "3.99.0"):
        routine.forget()
        first, second = launches(CALLS[0]), launches(CALLS[0])
        assert first.seen == second.seen and len(first.dispatched) == len(second.dispatched) == 1
