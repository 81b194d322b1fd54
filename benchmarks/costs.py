"""What a call costs besides its time on the GPU: host time, compile time and scratch memory."""

import functools
import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
import triton

import timing
from contenders import PRODUCTS
from expert_workload import ExpertShape, ExpertWorkload, stack
from workload import Shape, Workload

HOST_SHAPES = [Shape(1, 4096, 4096), Shape(1, 14336, 4096), Shape(128, 4096, 4096)]
# These share no kernel with each other, or with anything else in the run.
FIRST_CALL_SHAPES = {"Weight-only": Shape(16, 4160, 4224), "W4A4": Shape(16, 4224, 4352), "W4A8": Shape(16, 4288, 4480)}
GROWTH_SHAPES = [Shape(m, 8192, 8192) for m in (1, 10, 100, 1000, 10000)]
WARMUP_SHAPE, WARMUP_LAYER = Shape(4096, 6144, 4224), ExpertShape("gpt-oss-20b", 2048)
# None ends a size class, so `warmup` has not met them.
_NEW_ROWS, _NEW_TOKENS = range(6, WARMUP_SHAPE.m, 68), range(3, WARMUP_LAYER.tokens, 34)
PREPARED_STACK = (256, 512, 7168)
_BURST = 100  # too few calls to fill the launch queue, so the host never waits for the GPU


def _host_microseconds(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """The calls take turns, so that a change in the host's speed reaches them all."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(31):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_BURST):
                call()
            times[name].append((time.perf_counter() - start) * 1e6 / _BURST)
    return {name: round(statistics.median(values), 2) for name, values in times.items()}


def _calls(package: ModuleType, work: Workload) -> dict[str, Callable[[], Any]]:
    weight = package.prepare_weight(work.data, work.scales)
    return {
        name: functools.partial(package.matmul, work.x, weight, quantize_input=mode) for name, mode in PRODUCTS.items()
    }


def _first_call_seconds(call: Callable[[], Any]) -> float:
    with tempfile.TemporaryDirectory() as empty, triton.knobs.cache.scope():
        triton.knobs.cache.dir = empty
        start = time.perf_counter()
        call()
        return round(time.perf_counter() - start, 2)


def _at_new_sizes(calls: Iterable[Callable[[], Any]]) -> float:
    """The median host time of calls that are each made once."""
    times = []
    for call in calls:
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return round(statistics.median(times), 1)


@torch.no_grad()
def _warmups(package: ModuleType) -> dict[str, dict[str, float]]:
    """`warmup` with an empty disk cache, then the host time of the first call at each of some new values of M."""
    work, layer = Workload(WARMUP_SHAPE), ExpertWorkload(WARMUP_LAYER)
    weight, experts = package.prepare_weight(work.data, work.scales), package.Experts(**layer.arguments)
    ids, shares = layer.routings[0]
    cases = {
        f"A weight, to M = {WARMUP_SHAPE.m}": (
            functools.partial(package.warmup, weight, WARMUP_SHAPE.m),
            [functools.partial(package.matmul, work.x[:m], weight) for m in _NEW_ROWS],
        ),
        f"{WARMUP_LAYER.layer}'s experts, to {WARMUP_LAYER.tokens} tokens": (
            functools.partial(package.warmup, experts, WARMUP_LAYER.tokens, top_k=layer.layer.top_k),
            [functools.partial(experts, layer.x[:m], ids[:m], shares[:m]) for m in _NEW_TOKENS],
        ),
    }
    return {
        name: {"seconds": _first_call_seconds(warmup), "new_m_microseconds": _at_new_sizes(calls)}
        for name, (warmup, calls) in cases.items()
    }


def _layers(package: ModuleType, work: Workload) -> dict[str, Callable[[], Any]]:
    dense = torch.nn.Linear(work.shape.k, work.shape.n, bias=False, device="cuda", dtype=torch.bfloat16)
    packed = {
        f"Linear, {name}": package.Linear.from_float(dense, quantize_input=mode) for name, mode in PRODUCTS.items()
    }
    return {name: functools.partial(layer, work.x) for name, layer in ({"nn.Linear": dense} | packed).items()}


@torch.no_grad()
def host(package: ModuleType) -> list[dict[str, Any]]:
    rows = []
    for shape in HOST_SHAPES:
        work = Workload(shape)
        dense = functools.partial(F.linear, work.x, package.dequantize(work.data, work.scales))
        times = _host_microseconds({"F.linear": dense, **_calls(package, work), **_layers(package, work)})
        rows.append({"shape": shape, "microseconds": times})
    return rows


def scratch_bytes(call: Callable[[], torch.Tensor]) -> int:
    call()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    y = call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - y.nbytes


def preparation(package: ModuleType) -> dict[str, Any]:
    """The median time of `prepare_weight` on a stack of experts, until the GPU is done."""
    pair, times = stack(*PREPARED_STACK, torch.Generator("cuda").manual_seed(0)), []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        package.prepare_weight(*pair)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return {"shape": PREPARED_STACK, "seconds": round(statistics.median(times), 4)}


def measure(package: ModuleType) -> dict[str, Any]:
    first_calls = {name: _calls(package, Workload(shape))[name] for name, shape in FIRST_CALL_SHAPES.items()}
    results: dict[str, Any] = {
        "first_call_seconds": {name: _first_call_seconds(call) for name, call in first_calls.items()},
        "warmup": _warmups(package),
        "self_check_seconds": _first_call_seconds(package.self_check),
        "host": host(package),
        "growth": [],
    }
    for shape in GROWTH_SHAPES:
        work = Workload(shape)
        copies = [_calls(package, work) for _ in range(timing.copies_for(work.weight_bytes))]
        scratch = {name: scratch_bytes(call) for name, call in copies[0].items()}
        if wrong := [name for name, mode in PRODUCTS.items() if not work.is_right(copies[0][name](), mode)]:
            raise ArithmeticError(f"{wrong[0]} is wrong at {shape}")
        times = {name: round(timing.microseconds([calls[name] for calls in copies]), 2) for name in PRODUCTS}
        results["growth"].append({"shape": shape, "microseconds": times, "scratch_bytes": scratch})
    return results
