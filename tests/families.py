"""Tiny checkpoints with the keys, dtypes and configs of published families, made from a seed.

Each comes with a float checkpoint of the same values, which is expanded here and by the oracle, not by the package.
"""

import json
import re
from typing import NamedTuple

import pytest
import torch

import oracle
from model_kit import library

E4M3, E8M0, BYTE = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8
TEXT = dict(hidden_size=128, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, vocab_size=96)
TEXT |= dict(num_key_value_heads=2, initializer_range=0.1, bos_token_id=1, eos_token_id=2, pad_token_id=0)
VISION = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=56)
EXPERT = r"(?<!shared_)experts\.\d+\."
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": MXFP4, "input_activations": None}},
}
QUARK_MXFP4 = {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0", "scale_calculation_mode": "even"}
QUARK = {"quant_method": "quark", "global_quant_config": {"weight": QUARK_MXFP4, "input_tensors": None}}


def mxfp4(data="weight", scales="weight_scale", dtypes=(BYTE, BYTE)):
    def write(weight):
        pair = oracle.quantize(weight)
        return {data: pair[0].view(dtypes[0]), scales: pair[1].view(dtypes[1])}, oracle.dequantize(*pair)

    return write


def fp8(scales_key="weight_scale_inv", dtype=torch.float32):
    """Blocks of 128 by 128, each with another share of FP8's range, so that a scale in the wrong place shows."""

    def write(weight):
        data, values = torch.empty_like(weight, dtype=E4M3), weight.double()
        scales = torch.empty([-(-size // 128) for size in weight.shape], dtype=dtype)
        for place, (row, column) in enumerate(torch.ones(scales.shape).nonzero().tolist()):
            block = slice(128 * row, 128 * row + 128), slice(128 * column, 128 * column + 128)
            share = (190 + 20 * torch.rand(())) / 3 ** (place % 3)
            scales[row, column] = scale = (values[block].abs().max() / share).float().to(dtype)
            data[block] = (values[block] / scale.double()).to(E4M3)
            values[block] = data[block].double() * scale.double()
        return {"weight": data, scales_key: scales}, values

    return write


class Family(NamedTuple):
    model_type: str
    options: dict
    quantization: dict
    rules: dict  # for the first pattern that a weight's key matches, how it is written
    auto_class: str = "AutoModelForCausalLM"
    publish: object = None  # changes the quantised tensors and the config in place
    transformers: str = "5.17"  # a release whose own class is known to serve


def publish_deepseek_v4(tensors, config):
    for key in list(tensors):
        name = key.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc", "hc_head")
        tensors[name.replace(".attn.norm.", ".attn.kv_norm.")] = tensors.pop(key)
    spare = {"mtp.0.attn.wq_a": fp8("scale", E8M0), "mtp.0.ffn.experts.0.w1": DEEPSEEK_EXPERT}
    for name, write in spare.items():
        tensors |= {f"{name}.{key}": tensor for key, tensor in write(torch.randn(64, 128))[0].items()}
    for key in "layer_types", "mlp_layer_types":
        del config[key]
    config |= {"expert_dtype": "fp4", "compress_ratios": [4, 128, 0], "num_hash_layers": 1}


def publish_mimo(tensors, config):
    """Two shards of each `qkv_proj`, whose rows are a query head, then the shard's keys and values."""
    for layer in range(2):
        name = f"model.layers.{layer}.self_attn"
        for key in "weight", "weight_scale_inv":
            tensors[f"{name}.qkv_proj.{key}"] = torch.cat([tensors.pop(f"{name}.{shard}.{key}") for shard in "01"])
    tensors["visual.merger.ln_q.weight"] = torch.randn(8).bfloat16()
    for key in "layer_types", "mlp_layer_types", "rms_norm_eps":
        del config[key]
    config |= dict(model_type="mimo_v2", architectures=["MiMoV2ForCausalLM"], attention_projection_layout="fused_qkv")
    config |= dict(hybrid_layer_pattern=[1, 0], moe_layer_freq=[1, 0], layernorm_epsilon=0.01, swa_rope_theta=30.0)
    config |= dict(rope_theta=900.0, partial_rotary_factor=0.5, rope_parameters={"rope_type": "default"})
    config["auto_map"] = {"AutoConfig": "configuration_mimo_v2.MiMoV2Config"}


def publish_step_by_expert(tensors, config):
    for key in [key for key in tensors if re.search(r"\.moe\.\w+_proj", key)]:
        tensors |= {key.replace(".moe.", f".moe.experts.{e}."): each for e, each in enumerate(tensors.pop(key))}


DEEPSEEK_EXPERT = mxfp4(scales="scale", dtypes=(torch.int8, E8M0))
ROPE = {"rope_type": "default", "partial_rotary_factor": 0.5}
MOE = TEXT | dict(moe_intermediate_size=32, num_experts_per_tok=2)
STEP = Family(
    "step3p7",
    dict(
        text_config=MOE
        | dict(head_dim=32, n_routed_experts=4, share_expert_dim=32, mlp_layer_types=["dense", "sparse"])
        | dict(swiglu_limits=[0, 0.7], swiglu_limits_shared=[0, 0], sliding_window=8),
        vision_config=VISION | dict(mlp_ratio=1.0),
    ),
    QUARK,
    {r"\.moe\.\w+_proj": mxfp4()},
    "AutoModelForImageTextToText",
    transformers="5.27",  # in 5.17 its experts are outside the experts interface
)
FAMILIES = {
    "deepseek-v4": Family(
        "deepseek_v4",
        MOE
        | dict(num_key_value_heads=1, head_dim=128, q_lora_rank=128, o_groups=2, o_lora_rank=128, n_routed_experts=4)
        | dict(index_n_heads=2, index_head_dim=64, sliding_window=8, mlp_layer_types=["hash_moe", "moe"])
        | dict(layer_types=["compressed_sparse_attention", "heavily_compressed_attention"]),
        BLOCK_FP8 | {"scale_fmt": "ue8m0"},
        {EXPERT: DEEPSEEK_EXPERT, r"attn\.(wq_[ab]|wkv|wo_[ab])|indexer\.wq_b|shared_experts": fp8("scale", E8M0)},
        publish=publish_deepseek_v4,
        transformers="5.27",  # 5.17's float model fails in bf16
    ),
    "mimo-v2": Family(
        "mimo_v2_flash",
        MOE
        | dict(num_attention_heads=4, head_dim=64, v_head_dim=32, n_routed_experts=4, sliding_window=5)
        | dict(layer_types=["sliding_attention", "full_attention"], mlp_layer_types=["sparse", "dense"])
        | dict(rms_norm_eps=0.01)
        | dict(
            rope_parameters={
                "full_attention": ROPE | {"rope_theta": 900.0},
                "sliding_attention": ROPE | {"rope_theta": 30.0},
            }
        ),
        BLOCK_FP8 | {"store_dtype": "mxfp4", "mxfp4_block_size": 32},
        {EXPERT: mxfp4(), r"mlp\.\w+_proj": fp8()},
        publish=publish_mimo,
    ),
    "ling": Family(
        "bailing_hybrid",
        MOE
        | dict(num_local_experts=4, n_group=1, topk_group=1, first_k_dense_replace=1, layer_group_size=2, head_dim=32)
        | dict(kv_lora_rank=128, qk_rope_head_dim=32, qk_nope_head_dim=32, v_head_dim=32),
        BLOCK_FP8 | {"scale_fmt": "ue8m0", "routed_experts_quant_method": "mxfp4", "routed_experts_group_size": 32},
        {
            EXPERT: mxfp4(scales="weight_scale_inv", dtypes=(torch.int8, E8M0)),
            r"\.([qkvo]_proj|kv_a_proj_with_mqa|dense|(gate|up|down)_proj)\.": fp8(dtype=E8M0),
        },
        publish=lambda _, config: config.update(architectures=["BailingMoeV3ForCausalLM"]),
    ),
    "step": STEP,
    "step-by-expert": STEP._replace(publish=publish_step_by_expert),
    "nemotron": Family(
        "nemotron_h",
        MOE
        | dict(layers_block_type=["mamba", "moe", "attention"], num_hidden_layers=3, head_dim=32, n_routed_experts=4)
        | dict(mamba_num_heads=4, mamba_head_dim=32, n_groups=1, ssm_state_size=16, chunk_size=4, moe_latent_size=64)
        | dict(moe_shared_expert_intermediate_size=32),
        COMPRESSED,
        {"experts": mxfp4("weight_packed")},
    ),
    "minimax-m3": Family(
        "minimax_m3_vl",
        dict(
            text_config=TEXT
            | dict(head_dim=32, rotary_dim=16, num_local_experts=4, num_experts_per_tok=2, shared_intermediate_size=32)
            | dict(dense_intermediate_size=64, mlp_layer_types=["dense", "sparse"]),
            vision_config=VISION,
            projector_hidden_size=32,
        ),
        QUARK,
        {r"language_model.*(experts|mlp)\.": mxfp4()},
        "AutoModelForImageTextToText",
    ),
}


def save(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    tensors = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    library("safetensors.torch").save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def read(folder):
    tensors = library("safetensors.torch").load_file(folder / "model.safetensors")
    return {key: tensor.clone() for key, tensor in tensors.items()}, json.loads((folder / "config.json").read_text())


def shard_attention(tensors, floats):
    """MiMo-V2 quantises each shard of q, k and v as one matrix."""
    for name in [key.removesuffix(".q_proj.weight") for key in tensors if key.endswith(".q_proj.weight")]:
        halves = [floats[f"{name}.{part}_proj.weight"].chunk(2) for part in "qkv"]
        for shard, rows in enumerate(zip(*halves, strict=True)):
            written, values = fp8()(torch.cat(rows))
            tensors |= {f"{name}.{shard}.{key}": tensor for key, tensor in written.items()}
            for old, new in zip(rows, values.split([len(each) for each in rows]), strict=True):
                old.copy_(new)
        for part in "qkv":
            del tensors[f"{name}.{part}_proj.weight"]


def write(name, folder):
    """The folders of the quantised checkpoint and of the float one."""
    family = FAMILIES[name]
    transformers = pytest.importorskip("transformers", minversion=family.transformers)
    library(f"transformers.models.{family.model_type}")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family.model_type, **family.options)
    model = getattr(transformers, family.auto_class).from_config(config, dtype=torch.bfloat16)
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, :2])
        elif key.endswith("score_correction_bias"):
            tensor.copy_(torch.tensor([1.0, 0, 0.5, -1]))  # fewer tokens are then near a tie between experts
    model.save_pretrained(folder / "float")
    floats, config = read(folder / "float")
    tensors = {}
    for key, weight in floats.items():
        rule = next((rule for pattern, rule in family.rules.items() if re.search(pattern, key)), None)
        if rule and key.endswith(".weight") and weight.dim() > 1:
            written, values = rule(weight)
            tensors |= {key.removesuffix("weight") + ending: tensor for ending, tensor in written.items()}
            weight.copy_(values)
        else:
            tensors[key] = weight
    if name == "mimo-v2":
        shard_attention(tensors, floats)
    save(folder / "float", floats, config)
    config["quantization_config"] = family.quantization
    if family.publish:
        family.publish(tensors, config)
    return save(folder / name, tensors, config), folder / "float"
