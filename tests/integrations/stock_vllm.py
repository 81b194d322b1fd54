"""stock_vllm.py PROMPTS FOLDER...: opens each folder in vLLM on a CPU, without the plugin, and saves vllm.json in it.

That has the logits, or the error. vLLM's own code reads the config and places each tensor. It has no MXFP4 kernel for a
CPU, so plain torch multiplies by what it has loaded.
"""

import json
import os
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import in_vllm
import torch
import torch.nn.functional as F

import oracle

OPTIONS = {"kv_cache_dtype": "bfloat16"}  # a CPU has no FP8 cache


def linear(layer, x, bias=None):
    return F.linear(x, oracle.dequantize(layer.weight.data, layer.weight_scale.data).to(x.dtype), bias)


def experts(method, layer, x, topk_weights, topk_ids, **_):
    def project(name, rows):
        data = getattr(layer, f"{name}_weight_packed", getattr(layer, f"{name}_weight", None))
        scales, bias = getattr(layer, f"{name}_weight_scale", None), getattr(layer, f"{name}_bias", None)
        weights = (data.double() if scales is None else oracle.dequantize(data.data, scales.data))[topk_ids]
        return (weights @ rows.double()[..., None])[..., 0] + (0 if bias is None else bias[topk_ids])

    both = project("w13", x[:, None])
    if layer.activation.value == "swigluoai":
        gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
        hidden = gate * torch.sigmoid(1.702 * gate) * (up + 1)
    else:
        gate, up = both.chunk(2, -1)
        hidden = F.silu(gate) * up
    return (project("w2", hidden) * topk_weights[..., None]).sum(1).to(x.dtype)


def hadamard(x, inplace):
    signs = [[(-1) ** (row & column).bit_count() for column in range(x.shape[-1])] for row in range(x.shape[-1])]
    return (x.float() @ torch.tensor(signs).float() * x.shape[-1] ** -0.5).to(x.dtype)


def supply_kernels():
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
    from vllm.model_executor.layers.quantization import mxfp4
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_w4a4_mxfp4,
        compressed_tensors_moe_w4a8_mxfp4,
    )
    from vllm.model_executor.layers.quantization.compressed_tensors.schemes import compressed_tensors_w4a4_mxfp4
    from vllm.model_executor.layers.quantization.compressed_tensors.transform.module import HadamardTransform
    from vllm.model_executor.layers.quantization.utils import mxfp4_utils

    def start(method, moe, *_, **__):
        FusedMoEMethodBase.__init__(method, moe)
        method.group_size, method.mxfp4_backend, method.unquantized_backend = 32, None, None
        method.weight_dtype = "gpt_oss_mxfp4" if isinstance(method, mxfp4.GptOssMxfp4MoEMethod) else "mxfp4"

    kernel = SimpleNamespace(process_weights_after_loading=lambda layer: None, apply_weights=linear)
    compressed_tensors_w4a4_mxfp4.init_mxfp4_linear_kernel = lambda **_: kernel
    for method in (
        UnquantizedFusedMoEMethod,
        mxfp4.GptOssMxfp4MoEMethod,
        mxfp4.Mxfp4MoEMethod,  # from 0.36 it serves compressed-tensors too
        compressed_tensors_moe_w4a4_mxfp4.CompressedTensorsW4A4Mxfp4MoEMethod,
        compressed_tensors_moe_w4a8_mxfp4.CompressedTensorsW4A8Mxfp4MoEMethod,
    ):
        method.__init__, method.apply, method.maybe_roundup_sizes = (
            start,
            experts,
            FusedMoEMethodBase.maybe_roundup_sizes,
        )
        method.is_monolithic = False
        method.process_weights_after_loading = method.get_fused_moe_quant_config = lambda method, layer: None
    _custom_ops.hadacore_transform, HadamardTransform.cpu_linear = hadamard, staticmethod(F.linear)
    mxfp4_utils.dequant_mxfp4 = lambda data, scales, dtype: oracle.dequantize(data, scales).to(dtype)


def result(folder, prompts):
    job = dict(prompts=prompts, tokens=1, options=OPTIONS, reload=None, refused=(), lengths=(), max_tokens=64)
    job |= dict(change=None, classes=False)
    try:
        return {"logits": [each["logits"][0] for each in in_vllm.run(job | {"model": folder})["first"]]}
    except Exception:
        return {"error": traceback.format_exc()}


if __name__ == "__main__":
    import vllm.v1.worker.cpu_worker  # noqa: F401, once for all engines
    from vllm import LLM  # noqa: F401

    supply_kernels()
    for folder in sys.argv[2:]:
        if not (child := os.fork()):
            Path(folder, "vllm.json").write_text(json.dumps(result(folder, json.loads(sys.argv[1]))))
            os._exit(0)
        os.waitpid(child, 0)
