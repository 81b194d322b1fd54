"""Builds SGLang's own layers inside a running engine, for what needs a GPU: other models' gates, and graphs."""

import functools
import itertools
from unittest import mock

import torch
import torch.nn.functional as F
from cases import EXPERTS, HIDDEN, INNER, TOP_K, assert_experts, faults, load_experts, routed
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization import get_quantization_config

import mxfp4_gemm
from mxfp4_gemm import backends
from mxfp4_gemm.formats import prepared
from mxfp4_sglang import configs

NUMBERS = itertools.count(100)


def experts(**options):
    number, config = next(NUMBERS), get_quantization_config("mxfp4").from_config({"quant_method": "mxfp4"})
    prefix = f"model.layers.{number}.mlp.experts"
    return FusedMoE(EXPERTS, HIDDEN, INNER, layer_id=0, top_k=TOP_K, quant_config=config, prefix=prefix, **options)


def computes(expected, factor=1, **options):
    layer = experts(**options)
    stacks, (x, ids, weights) = load_experts(layer, gated=options.get("is_gated", True)), routed()
    assert_experts(layer(x, StandardTopKOutput(weights, ids, None)), stacks, expected, x, ids, weights * factor)


def silu(both, limit=torch.inf):
    gate, up = both.chunk(2, -1)
    return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def situ(both):
    gate, up = both.chunk(2, -1)
    return 3 * torch.tanh(gate / 3) * torch.sigmoid(gate) * 9 * torch.tanh(up / 9)


def scaling_factor():
    """SGLang's models apply it themselves, except on NVIDIA's GPUs."""
    computes(silu, routed_scaling_factor=2.5)
    with mock.patch.object(configs, "is_cuda", lambda: True):
        computes(silu, factor=2.5, routed_scaling_factor=2.5)


def own_sum():
    with mock.patch.object(configs.Mxfp4Config, "get_quant_method", return_value=None):
        layer = experts(no_combine=True)
    assert layer.quant_config.session.reasons == ["the model has its own way to compute them"]


def graphs():
    """A graph has addresses. With a GPU's layout, which pads, they stay through an update and the bytes come back."""
    with mock.patch.object(backends, "layout_for", lambda device: prepared.TILED), mock.patch("mxfp4_gemm.warmup"):
        load_experts(layer := experts())
        addresses = [each.data_ptr() for each in layer.parameters()]
        assert layer.w2_weight.shape != (EXPERTS, HIDDEN, INNER // 2)
        layer.quant_method.restore_weights_before_loading(layer)
        _, down = load_experts(layer)
        assert [each.data_ptr() for each in layer.parameters()] == addresses
        layer.quant_method.restore_weights_before_loading(layer)
    assert torch.equal(mxfp4_gemm.dequantize(layer.w2_weight.data, layer.w2_weight_scale.data).float(), down)


def update_without_preparing(model):
    """As `update_weights_from_tensor` does it."""
    layer, x = model.model.layers[0].self_attn.o_proj, torch.randn(3, 128).bfloat16()
    before, address = layer.quant_method.apply(layer, x), layer.weight_packed.data_ptr()
    model.load_weights([("model.layers.0.self_attn.o_proj.weight_scale", layer.weight_scale.data + 1)])
    assert torch.equal(layer.quant_method.apply(layer, x), 2 * before) and layer.weight_packed.data_ptr() == address


def traced(model):
    """SGLang's --enable-torch-compile traces the layers."""
    load_experts(layer := experts())
    linear, (x, ids, weights) = model.model.layers[0].self_attn.o_proj, routed()
    picks = StandardTopKOutput(weights, ids, None)
    for call in (
        lambda: layer.quant_method.apply(layer, layer.dispatcher.dispatch(x, picks)).hidden_states,
        lambda: linear.quant_method.apply(linear, x.repeat(1, 2)),
    ):
        with torch.compiler.set_stance("default"):
            assert torch.equal(torch.compile(call, fullgraph=True, backend="aot_eager")(), call())


def check(model):
    case = functools.partial
    minimax = case(fused_moe.swiglu_no_interleaved_with_alpha_and_limit, gemm1_alpha=1.5, gemm1_limit=6.0)
    return faults(
        {
            "Kimi K3": case(computes, situ, activation="situ", gemm1_alpha=3.0, gemm1_clamp_limit=9.0),
            "Step": case(computes, case(fused_moe._swiglu_silu_clamp_mul, gemm1_limit=2.0), gemm1_clamp_limit=2.0),
            "MiniMax": case(computes, minimax, gemm1_alpha=1.5, gemm1_clamp_limit=6.0, gate_up_interleaved=False),
            "DeepSeek-V4": case(computes, case(silu, limit=10), swiglu_limit=10),
            "squared ReLU, no gate": case(computes, lambda x: F.relu(x) ** 2, activation="relu2", is_gated=False),
            "a scaling factor": scaling_factor,
            "a model's own sum": own_sum,
            "graphs": graphs,
            "torch.compile": case(traced, model),
            "an update without preparing": case(update_without_preparing, model),
        }
    )
