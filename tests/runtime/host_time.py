"""Prints the host time of eager calls through the stubs of the drivers, for AMD's chips over Hopper's.

It needs no GPU, and runs on each Triton that `stubbed_process.py` finds. A stub returns at once, so a driver's own time
is left out, and tensors come from the CPU's allocator.
"""

import functools
import json
import tempfile
import timeit
from pathlib import Path

import stubbed_process

ARCHS = ("sm_90", "gfx950", "gfx942")
SHAPES = [(1, 4096, 4096), (1, 14336, 4096), (128, 4096, 4096)]  # those of the benchmarks' table of host times
PRODUCTS = {"Weight-only": False, "W4A4": True, "W4A8": "fp8"}
# Short bursts in processes that take turns, so that the least of them meets no other work on the machine.
_ROUNDS, _BURSTS, _CALLS = 3, 100, 50


def measure():
    """In a stubbed process: prints each case's microseconds."""
    import torch

    import calls
    import expert_layers
    import mxfp4_gemm

    cases = {}
    for shape in SHAPES:
        x, *pair = calls.operands(*shape)
        call = functools.partial(mxfp4_gemm.matmul, x, mxfp4_gemm.prepare_weight(*pair))
        cases |= {f"{name} {shape}": functools.partial(call, quantize_input=each) for name, each in PRODUCTS.items()}
    layer = expert_layers.layer(experts=32, hidden=1024, inner=512)
    for name, product in PRODUCTS.items():
        experts = mxfp4_gemm.Experts(**layer, quantize_input=product)
        cases[f"{name} experts, 16 tokens"] = functools.partial(experts, *expert_layers.routed(layer, 16, 4))
    with torch.no_grad():
        bursts = [{name: timeit.timeit(call, number=_CALLS) for name, call in cases.items()} for _ in range(_BURSTS)]
    print(json.dumps({name: min(burst[name] for burst in bursts) * 1e6 / _CALLS for name in cases}))


def report(release, scratch):
    runners = {arch: stubbed_process.runner(arch, release, scratch) for arch in ARCHS}
    script = "import host_time; host_time.measure()"
    rounds = [{arch: json.loads(run(script)) for arch, run in runners.items()} for _ in range(_ROUNDS)]
    print(f"\n| Triton {release}: µs on the host | {' | '.join(ARCHS)} |\n|---|{'--:|' * len(ARCHS)}")
    for case in rounds[0][ARCHS[0]]:
        hopper, *others = (min(each[arch][case] for each in rounds) for arch in ARCHS)
        cells = (f"{time:.1f} ({time / hopper:.2f}×)" for time in others)
        print(f"| {case} | {hopper:.1f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    for release in sorted(stubbed_process.FOLDERS):
        with tempfile.TemporaryDirectory() as scratch:
            report(release, Path(scratch))
