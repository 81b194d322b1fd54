"""A tiny config for each causal model in transformers that has experts."""

import inspect
import re
from pathlib import Path

import torch

from model_kit import library

transformers = library("transformers")
_AUTO = library("transformers.models.auto.modeling_auto")
_NAMES = library("transformers.models.auto.configuration_auto")
# A config takes each of these whose name it has.
_SIZES = {
    r"(hidden_size|d_model|router_hidden_size|ple_embed_dim|moe_latent_size)": 64,
    r"\w*(intermediate_size|ffn_hidden_size)\w*": 64,
    r"(unpadded_)?vocab_size\w*|ngram_vocab_size_base": 128,
    r"num_(hidden_)?layers|n_layers": 4,
    r"\w*(num|_n|^n)_(\w+_)?heads|n_heads|index\w*_heads": 2,
    r"\w*head_dim|kv_channels|\w*_rank|hc_lowrank|hidden_size_per_layer_input": 32,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|zero_expert_num|o_groups": 2,
    r"n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|[be]os_token_id": 1,
    r"pad_token_id": 0,
    r"initializer_range": 0.05,
}
_HYBRID = dict(layer_types=["linear_attention", "full_attention"] * 2)
_INDEXED = dict(indexer_kv_heads=1, indexer_budget=8, indexer_compress_ratio=2)
_CHANGES = {
    "bailing_hybrid": dict(layer_group_size=2),
    "dbrx": dict(attn_config=dict(rope_theta=1e4, clip_qkv=8.0), ffn_config=dict(hidden_size=64, ffn_hidden_size=64)),
    "doge": dict(is_moe=True),
    "dots1": dict(n_shared_experts=1),
    "dots3_note": dict(vision_config=dict(adapter_out_dim=64), audio_config=dict(adapter_out_dim=64)),
    "dots3_note_text": dict(layer_types=["indexed_attention"] * 4),
    "gemma4_text": dict(enable_moe_block=True),
    "granitemoehybrid": _HYBRID,
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "kimi_linear": _HYBRID,
    "kolibri1_1": dict(index_num_heads=1),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * 2),
    "longcat_flash": dict(qk_head_dim=64),
    "mimo_v2_flash": dict(num_key_value_heads=1),
    "qwen4_exp_text": _INDEXED,
    "qwen4_moe_text": _INDEXED,
    "zaya": dict(num_experts_per_tok=1),
}


def _has_experts(model_type):
    folder = Path(transformers.__file__).parent / "models" / _NAMES.model_type_to_module_name(model_type)
    sources = (path.read_text(encoding="utf-8") for path in folder.glob("modeling_*.py"))
    return any(re.search(r"^class \w*(Expert|Mo[eE](?![a-z]))", source, re.MULTILINE) for source in sources)


MODEL_TYPES = sorted(filter(_has_experts, _AUTO.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))


def _small(kind, changes):
    names = inspect.signature(kind).parameters
    sizes = {name: size for name in names for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)}
    if "text_config" in kind.sub_configs:
        text = type(kind().text_config)
        sizes = {"text_config": _small(text, _CHANGES.get(text.model_type, {})).to_dict()}
    return kind(**sizes | changes)


def tiny_moe(model_type):
    config = _small(_NAMES.CONFIG_MAPPING[model_type], _CHANGES.get(model_type, {}))
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
