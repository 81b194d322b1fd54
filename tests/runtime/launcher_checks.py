"""What `test_launcher.py` runs, each in a process of its own. Importing this puts the driver's stub in place."""

import functools
import gc
import threading
import weakref
from unittest import mock

import torch
import triton

import calls
import mxfp4_gemm
import stubbed_gpu
from mxfp4_gemm.runtime import launch, routine

stubbed_gpu.install()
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


def launches(call):
    """What reaches the driver, with the addresses of the call's own allocations named, and Triton's count of them."""
    made, empty = [], torch.empty
    with (
        mock.patch.object(torch, "empty", lambda *sizes, **options: made.append(empty(*sizes, **options)) or made[-1]),
        mock.patch.object(launch, "start", wraps=launch.start) as start,
    ):
        stubbed_gpu.seen.clear()
        call()
    own, names = {tensor.data_ptr() for tensor in made}, {}

    def named(value):
        return (
            names.setdefault(value, f"buffer {len(names)}") if value in own or value >= stubbed_gpu.SCRATCH else value
        )

    return [seen._replace(parameters=[*map(named, seen.parameters)]) for seen in stubbed_gpu.seen], start.call_count


def compare(release):
    assert triton.__version__.startswith(f"{release}.")
    for call in CALLS:
        (first, dispatched), second = launches(call), launches(call)
        assert dispatched == len(first) > 0 and all(seen.overlaps for seen in first)
        assert second == (first, 0), (first, second)
    # Another M of the size class repeats that plan.
    fewer_rows = [functools.partial(call.func, call.args[0][5:], WEIGHT, **call.keywords) for call in CALLS[1:4]]
    repeated = [launches(call) for call in fewer_rows]
    routine.forget()
    assert repeated == [(launches(call)[0], 0) for call in fewer_rows]
    # The copy engine is told of x's own rows, and not of the size class's.
    parameters = repeated[1][0][-1].parameters
    assert parameters.count(TALL[5:].data_ptr()) > 1 and parameters.count(len(TALL) - 5) >= 3


def outlive_tritons_cache():
    """A repeated launch names its kernel by a bare handle, which is void once that kernel is collected."""
    made, start = [], launch.start

    def watched(step, tensors):
        made.append((step.kernel, weakref.ref(compiled := start(step, tensors))))
        return compiled

    with mock.patch.object(launch, "start", watched):
        CALLS[1]()
    for kernel, _ in made:
        kernel.device_caches.clear()
    gc.collect()
    assert made and all(compiled() for _, compiled in made)
    assert launches(CALLS[1])[1] == 0


def warm_up():
    """Every kernel compiles off the main thread, and none is launched until all have."""
    threads = []
    triton.knobs.compilation.listener = lambda **details: threads.append((threading.get_ident(), len(stubbed_gpu.seen)))
    mxfp4_gemm.warmup(WEIGHT, 70)
    assert len(threads) > 2 and all(thread != threading.get_ident() and not seen for thread, seen in threads), threads
    seen, dispatched = launches(functools.partial(mxfp4_gemm.matmul, TALL[:67], WEIGHT))
    assert seen and not dispatched


def in_another_order():
    found = []
    triton.knobs.compilation.listener = lambda cache_hit, **details: found.append(cache_hit)
    for call in reversed(CALLS):
        call()
    assert found and all(found), found


def as_unknown():
    with mock.patch.object(triton, "__version__", "3.99.0"):
        first = launches(CALLS[0])
        assert launches(CALLS[0]) == first and first[1] == 1
