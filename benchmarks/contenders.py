"""What the benchmark times. Each contender prepares one copy of the weights and returns the call to time."""

import copy
import functools
import importlib.util
import json
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from mxfp4_gemm import format
from workload import Workload

Call = Callable[[], Any]
Maker = Callable[[], Call]


class Contender(NamedTuple):
    name: str
    setup: Callable[[Workload], Maker]
    w4a4: bool | None  # None when it computes no product
    tolerance: float | None = None  # on the relative error; None holds every element to the package's accuracy
    needs_shuffle: bool = False


@triton.jit
def _read_kernel(words: tl.tensor, sink: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sink + tl.program_id(0), tl.max(tl.load(words + places, mask=places < count, other=0)))


def _read(work: Workload) -> Maker:
    count = triton.cdiv(work.weight_bytes, 16) * 4
    block = 2048 if count < 1 << 21 else 4096
    sink = work.x.new_empty(triton.cdiv(count, block), dtype=torch.int32)

    def make() -> Call:
        words = torch.randint(1 << 30, (count,), dtype=torch.int32, device=sink.device)
        return lambda: _read_kernel[sink.shape](words, sink, count, block)

    return make


def _dense(work: Workload) -> Maker:
    weight = format.dequantize(work.data, work.scales).bfloat16()
    return lambda: functools.partial(F.linear, work.x, weight.clone())


def _on_tensors(function: Callable[..., Any], arrange: Callable[..., Any] | None = None) -> Callable[[Workload], Maker]:
    def setup(work: Workload) -> Maker:
        weights = arrange(work.data, work.scales) if arrange else (work.data, work.scales)
        return lambda: functools.partial(function, work.x, *(tensor.clone() for tensor in weights))

    return setup


def _humming(input_config: dict[str, str], work: Workload) -> Maker:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    layer = HummingLayer(
        work.shape.n, work.shape.k, weight_config={"quant_method": "mxfp4"}, input_config=dict(input_config),
        torch_dtype=torch.bfloat16, pad_n_to_multiple=256, pad_k_to_multiple=128,
    ).to(work.x.device)  # fmt: skip
    layer.load_from_tensors({"weight": work.data, "weight_scale": work.scales})
    layer.transform()
    # Left alone, it compiles a kernel for every range of M in its table. This is the entry that it would pick.
    entry = next(entry for entry in get_heuristics_config(layer.humming_config) if entry[0] < work.shape.m <= entry[1])
    tuning_config = json.dumps([entry])

    def make() -> Call:
        twin = copy.copy(layer)
        twin._parameters = copy.deepcopy(layer._parameters)
        return functools.partial(twin, work.x, tuning_config=tuning_config)

    return make


def _aiter(work: Workload) -> Maker:
    from aiter.ops.triton.gemm.basic.gemm_a16wfp4 import gemm_a16wfp4

    return _on_tensors(gemm_a16wfp4)(work)


def ours(package: ModuleType) -> list[Contender]:
    weight_only = functools.partial(package.gemm_a16wfp4_preshuffle, prequant=False)
    return [
        Contender("W4A4", _on_tensors(package.gemm_a16wfp4), True),
        Contender("W4A4 preshuffled", _on_tensors(package.gemm_a16wfp4_preshuffle, package.preshuffle), True, None, True),
        Contender("Weight-only preshuffled", _on_tensors(weight_only, package.preshuffle), False, None, True),
    ]


def others() -> list[Contender]:
    """The floor, the vendor's bf16 GEMM, and the peers that are installed."""
    found = [
        Contender("Read", _read, None),
        Contender("hipBLAS bf16" if torch.version.hip else "cuBLAS bf16", _dense, False, 0.01),
    ]
    if importlib.util.find_spec("humming") and not torch.version.hip:
        found.append(Contender("Humming bf16", functools.partial(_humming, {}), False, 0.01))
        # It rounds x to e4m3, so it approximates the weight-only product.
        found.append(Contender("Humming FP8", functools.partial(_humming, {"dtype": "float8e4m3"}), False, 0.05))
    if importlib.util.find_spec("aiter") and torch.version.hip:
        found.append(Contender("aiter", _aiter, True, 0.01))
    return found
