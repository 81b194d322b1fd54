"""Builds vLLM's own layers beside a running engine, for the models and backends that need a GPU."""

import functools
import itertools
from unittest import mock

import torch
import torch.nn.functional as F
from cases import EXPERTS, HIDDEN, INNER, TOKENS, TOP_K, assert_experts, faults, load_experts, routed
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.fused_moe import RoutedExperts, modular_kernel
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.platforms import current_platform

import mxfp4_gemm

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "mx_fp"}
WEIGHTS = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
PACKED = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized", "version": "0.20.1", "ignore": []}
PACKED["config_groups"] = {"all": {"targets": ["Linear"], "weights": WEIGHTS}}
NUMBERS = itertools.count(100)


def config(name="mxfp4", stated=None):
    return get_quantization_config(name).from_config(stated or {"quant_method": name})


def experts(quant_config=None, **options):
    prefix, quant_config = f"model.layers.{next(NUMBERS)}.mlp.experts", quant_config or config()
    sizes = EXPERTS, TOP_K, HIDDEN, INNER
    options |= dict(params_dtype=torch.bfloat16, quant_config=quant_config, prefix=prefix)
    as_a_gpu = mock.Mock(wraps=current_platform, is_cuda_alike=lambda: True)  # 0.35 wants one for experts with no gate
    with mock.patch("vllm.model_executor.layers.fused_moe.config.current_platform", as_a_gpu):
        return FusedMoEFactory(*sizes, **options).routed_experts


def computes(expected, quant_config=None, **options):
    gated = "no_mul" not in options.get("activation", "")
    layer = experts(quant_config, **options | ({} if gated else {"ckpt_names": ("up_proj", "down_proj", None)}))
    stacks, (x, ids, weights) = load_experts(layer, gated), routed()
    y = layer.quant_method.apply(layer, x, weights, ids, shared_experts=None, shared_experts_input=None)
    assert_experts(y, stacks, expected, x, ids, weights)


def through_all_to_all(is_mori):
    """The backends' libraries need GPUs. This gives our kernel what they give: two rows of tokens, and then garbage."""
    layer, live = experts(), 2
    stacks, (x, ids, weights) = load_experts(layer), routed()
    kernel, y = layer.quant_method.moe_kernel.fused_experts, torch.empty_like(x)
    assert kernel.activation_format().is_superset(modular_kernel.FusedMoEActivationFormat.PaddedStandard)
    x[live:] = weights[live:] = torch.nan
    if not is_mori:
        ids[live:] = -1
    count = modular_kernel.ExpertTokensMetadata(torch.tensor([live]) if is_mori else None, None)
    with mock.patch.object(type(kernel.moe_config), "use_mori_epv1_kernels", is_mori):
        kernel.apply(y, x, weights, ids, torch.arange(EXPERTS), count, apply_router_weight_on_input=False)
    assert_experts(y[:live], stacks, activation.SiluAndMul.forward_native, x[:live], ids[:live], weights[:live])
    assert torch.equal(y[live:], torch.zeros(TOKENS - live, HIDDEN, dtype=y.dtype))


def declines(reason, build):
    with mock.patch("vllm.model_executor.layers.quantization.inc.INCConfig.get_quant_method") as stock:
        build(quant_config := config("inc", AUTO_ROUND))
    assert stock.called and quant_config.session.reasons == [reason]


def linear(quant_config, name="o_proj"):
    prefix = f"model.layers.0.self_attn.{name}"
    return ColumnParallelLinear(HIDDEN, INNER, bias=False, quant_config=quant_config, prefix=prefix)


def own_method():
    """As Muse Spark's experts have."""

    def build(quant_config):
        layer = experts()
        layer.__class__ = type("WithOwnMethod", (RoutedExperts,), {"_get_quant_method": lambda *_: None})
        quant_config.get_quant_method(layer, "model.layers.0.mlp.experts")

    declines("the model has its own way to compute them", build)


def backend_for_mxfp4(kernels):
    with mock.patch.object(kernels, "linear_backend_per_quant", {"mxfp4": "marlin"}):
        declines("linear_backend is 'marlin'", linear)
    with mock.patch.multiple(kernels, linear_backend_per_quant={"mxfp4": "auto"}, linear_backend="marlin"):
        assert rows_warmed("o_proj")


def rows_warmed(name):
    layer = linear(config("inc", AUTO_ROUND), name)
    with mock.patch.object(mxfp4_gemm, "warmup") as warmup:
        layer.quant_method.process_weights_after_loading(layer)
    return warmup.call_args.args[1]


def latent_attention(vllm_config):
    """vLLM's workspace holds eight whole sequences."""
    assert rows_warmed("o_proj") == vllm_config.scheduler_config.max_num_batched_tokens
    assert rows_warmed("kv_b_proj") >= 8 * vllm_config.model_config.max_model_len


def other_experts_beside_fp8(hf_config):
    with mock.patch("vllm.model_executor.layers.quantization.fp8.Fp8Config.get_quant_method", return_value="stock"):
        layer, name = experts(), "model.layers.0.mlp.experts"
        assert config("fp8", FP8).get_quant_method(layer, name) == "stock"
        ignored = FP8 | {"store_dtype": "mxfp4", "ignored_layers": [name]}
        assert config("fp8", ignored).get_quant_method(layer, name) == "stock"
        with mock.patch.object(hf_config, "expert_dtype", "fp8", create=True):
            assert config("deepseek_v4_fp8", FP8).get_quant_method(layer, name) == "stock"


def check(vllm_config):
    case = functools.partial
    with set_current_vllm_config(vllm_config):
        situ = case(computes, activation="situ", activation_situ_beta=4.0)
        clamped = activation.SiluAndMulWithClamp(10.0).forward_native
        return faults(
            {
                "Kimi K3": case(situ, activation.SituAndMul(4.0, 9.0).forward_native, activation_situ_linear_beta=9.0),
                "situ with up uncapped": case(situ, activation.SituAndMul(4.0).forward_native),
                "Step": case(computes, activation.SwigluStepAndMul().forward_native, activation="swiglustep"),
                "Step's limit": case(
                    computes, activation.SwigluStepAndMul(2.0).forward_native, activation="swiglustep", swiglu_limit=2.0
                ),
                "squared ReLU, no gate": case(computes, lambda x: F.relu(x) ** 2, activation="relu2_no_mul"),
                "SiLU, no gate": case(computes, F.silu, config("compressed-tensors", PACKED), activation="silu_no_mul"),
                "GELU, no gate": case(computes, F.gelu, activation="gelu_no_mul"),
                "DeepSeek-V4": case(computes, clamped, config("deepseek_v4_fp8", FP8), swiglu_limit=10.0),
                "Ling": case(computes, clamped, config("fp8", FP8 | {"store_dtype": "mxfp4"}), swiglu_limit=10.0),
                "other experts beside FP8": case(other_experts_beside_fp8, vllm_config.model_config.hf_config),
                "deepep_v2's padding": case(through_all_to_all, is_mori=False),
                "MoRI's stale rows": case(through_all_to_all, is_mori=True),
                "a model's own method": own_method,
                "linear_backend_per_quant": case(backend_for_mxfp4, vllm_config.kernel_config),
                "latent attention": case(latent_attention, vllm_config),
            }
        )
