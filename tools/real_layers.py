"""Calls at the sizes of real models, for the reports on AMD's kernels. Their weights are zeros, in no memory."""

import numpy as np
import torch

import offline

# isort: split
import expert_workload
import mxfp4_gemm
from expert_workload import LAYERS, Layer
from mxfp4_gemm import backends
from mxfp4_gemm.formats import prepared
from mxfp4_gemm.formats.kind import WeightKind
from mxfp4_gemm.ops.moe import EXPERTS
from mxfp4_gemm.spec.options import Options

QUANTIZE_INPUT: dict[str, bool | str] = {"weight-only": False, "W4A8": "fp8", "W4A4": True}
NAMED = {"DeepSeek-R1 TP8": LAYERS["DeepSeek-V3 TP8"], "gpt-oss-120b": LAYERS["gpt-oss-120b"]}
TARGET = offline.target_named("gfx950")


def zeros(*shape: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """numpy's stay untouched pages until they are written."""
    return torch.from_numpy(np.zeros((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)).view(dtype)


def _prepared(n: int, k: int, *stack: int) -> tuple[torch.Tensor, torch.Tensor, WeightKind]:
    """As `prepare_weight` lays a weight out for the GPU that is pretended."""
    wanted = backends.layout_for(torch.device("cpu"))
    layout = wanted if wanted.fits(n, k) else prepared.PLAIN
    data, scales = (zeros(*stack, *shape) for shape in layout.shapes(n, k))
    return data, scales, WeightKind(layout=prepared.LAYOUTS.index(layout), n=n, k=k, **layout.when_ordinary)


def call_dense(m: int, n: int, k: int, product: str) -> None:
    weight = mxfp4_gemm.Weight.from_parts(*_prepared(n, k))
    mxfp4_gemm.matmul(zeros(m, k, dtype=torch.bfloat16), weight, quantize_input=QUANTIZE_INPUT[product])


def routed(layer: Layer, tokens: int) -> torch.Tensor:
    """Each token's experts, as unevenly as in the benchmark."""
    generator, among = torch.Generator().manual_seed(0), layer.among or layer.experts
    offsets = expert_workload.UNEVENNESS * torch.randn(among, generator=generator)
    return (torch.randn(tokens, among, generator=generator) + offsets).topk(layer.top_k).indices.int()


def rows_of_experts(layer: Layer, tokens: int) -> list[int]:
    return routed(layer, tokens).flatten().bincount(minlength=layer.experts)[: layer.experts].tolist()


def call_experts(layer: Layer, tokens: int, product: str) -> None:
    """What `Experts` calls, with the benchmark's gate and biases. The module itself would copy the weights."""
    experts, ids = layer.experts, routed(layer, tokens)
    w, w_scales, kind = _prepared(2 * layer.inner, layer.hidden, experts)
    down_w, down_w_scales, down_kind = _prepared(layer.hidden, layer.inner, experts)
    every = torch.arange(layer.among, dtype=torch.int32)
    options = Options(
        dtype=torch.bfloat16,
        kind=kind,
        down_kind=down_kind,
        quantize_input=QUANTIZE_INPUT[product],
        interleaved=True,
        **expert_workload.GATE._asdict(),
    )
    tensors = {
        "x": zeros(tokens, layer.hidden, dtype=torch.bfloat16),
        "w": w,
        "w_scales": w_scales,
        "bias": zeros(experts, 2 * layer.inner, dtype=torch.bfloat16),
        "down_w": down_w,
        "down_w_scales": down_w_scales,
        "down_bias": zeros(experts, layer.hidden, dtype=torch.bfloat16),
        "ids": ids,
        "weights": torch.ones(ids.shape),
        "expert_map": every.masked_fill(every >= experts, -1) if layer.among else None,
    }
    EXPERTS(options, tensors, None)
