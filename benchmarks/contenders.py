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

from mxfp4_gemm.formats import mxfp4
from workload import ExpertWorkload, Workload

Call = Callable[..., Any]
Maker = Callable[[], Call]


class Contender(NamedTuple):
    name: str
    setup: Callable[[Any], Maker]
    w4a4: bool | None  # None when it computes no product
    tolerance: float | None = None  # on the relative error; None holds every element to the package's accuracy
    needs_shuffle: bool = False
    variants: tuple[dict[str, Any], ...] = ({},)  # keywords for its call. It gets the best time of them
    back_to_back: bool = False  # even in a suite that puts a plain kernel before each call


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
    weight = mxfp4.dequantize(work.data, work.scales).bfloat16()
    return lambda: functools.partial(F.linear, work.x, weight.clone())


def _dense_experts(work: ExpertWorkload) -> Maker:
    weight = torch.stack([mxfp4.dequantize(*pair).bfloat16() for pair in zip(work.data, work.scales, strict=True)])
    return lambda: functools.partial(torch._grouped_mm, work.x, weight.clone().mT, work.offsets)


def _prepared(package: ModuleType, work: Workload, **options: bool) -> Maker:
    def make() -> Call:
        weight = package.prepare_weight(work.data, work.scales)
        if isinstance(work, ExpertWorkload):
            return functools.partial(package.grouped_matmul, work.x, weight, work.offsets, **options)
        return functools.partial(package.matmul, work.x, weight, **options)

    return make


def _on_tensors(function: Callable[..., Any], arrange: Callable[..., Any] | None = None) -> Callable[[Workload], Maker]:
    def setup(work: Workload) -> Maker:
        weights = arrange(work.data, work.scales) if arrange else (work.data, work.scales)
        return lambda: functools.partial(function, work.x, *(tensor.clone() for tensor in weights))

    return setup


def _humming(input_config: dict[str, str], work: Workload) -> Maker:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    kind, experts, routing = "dense", None, {}
    if isinstance(work, ExpertWorkload):
        kind, experts, routing = "grouped_contiguous", len(work.data), {"expert_layout": F.pad(work.offsets, (1, 0))}
    layer = HummingLayer(
        work.shape.n,
        work.shape.k,
        weight_config={"quant_method": "mxfp4"},
        input_config=dict(input_config),
        torch_dtype=torch.bfloat16,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        num_experts=experts,
    ).to(work.x.device)
    layer.load_from_tensors({"weight": work.data, "weight_scale": work.scales})
    layer.transform()
    # Left alone, it compiles a kernel for every range of M. This is its own heuristic's choice for this M.
    tuning = json.dumps(get_heuristics_config(layer.humming_config, work.shape.m, gemm_type=kind))
    options = routing | {"compute_config": json.dumps({"gemm_type": kind}), "tuning_config": tuning}

    def make() -> Call:
        twin = copy.copy(layer)
        twin._parameters = copy.deepcopy(layer._parameters)
        return functools.partial(twin, work.x, **options)

    return make


def _aiter(work: Workload) -> Maker:
    from aiter.ops.triton.gemm.basic.gemm_a16wfp4 import gemm_a16wfp4

    return _on_tensors(gemm_a16wfp4)(work)


def ours(package: ModuleType, every_function: bool) -> list[Contender]:
    """Prepared weights in both modes. Then, if wanted, `batch_invariant` and the functions that take raw tensors."""
    prepared = functools.partial(functools.partial, _prepared, package)
    found = [Contender("Weight-only", prepared(), False), Contender("W4A4", prepared(quantize_input=True), True)]
    if every_function:
        shuffled = _on_tensors(package.gemm_a16wfp4_preshuffle, package.preshuffle)
        found += [
            Contender("Weight-only, invariant", prepared(batch_invariant=True), False),
            Contender("W4A4, invariant", prepared(quantize_input=True, batch_invariant=True), True),
            Contender("gemm_a16wfp4", _on_tensors(package.gemm_a16wfp4), True),
            Contender("gemm_a16wfp4_preshuffle", shuffled, True, needs_shuffle=True),
        ]
    return found


def raw_pair(package: ModuleType) -> list[Contender]:
    """`gemm_a16wfp4` and the first peer, each called back to back, as aiter's users time them."""
    pair = [*others(experts=False)[2:3], *(each for each in ours(package, True) if each.name == "gemm_a16wfp4")]
    return [each._replace(name=f"{each.name}, back to back", back_to_back=True) for each in pair]


def others(experts: bool) -> list[Contender]:
    """The floor, the vendor's bf16 GEMM, and the peers that are installed."""
    dense = "torch._grouped_mm bf16" if experts else "hipBLAS bf16" if torch.version.hip else "cuBLAS bf16"
    found = [Contender("Read", _read, None), Contender(dense, _dense_experts if experts else _dense, False, 0.01)]
    if importlib.util.find_spec("humming") and not torch.version.hip:
        humming = functools.partial(Contender, w4a4=False, variants=({"use_pdl": None}, {"use_pdl": True}))
        found.append(humming("Humming bf16", functools.partial(_humming, {}), tolerance=0.01))
        # It rounds x to e4m3, so it approximates the weight-only product.
        found.append(humming("Humming FP8", functools.partial(_humming, {"dtype": "float8e4m3"}), tolerance=0.05))
    if importlib.util.find_spec("aiter") and torch.version.hip and not experts:
        found.append(Contender("aiter", _aiter, True, 0.01))
    return found
