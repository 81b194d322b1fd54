"""MiMo-V2's MXFP4 checkpoints, which transformers' class for MiMo-V2-Flash runs once they are in its terms."""

import re
from typing import Any

import torch

from ..checkpoints import fp8, method_of
from ..checkpoints.other_formats import FP8_DTYPES
from ..checkpoints.tensors import Tensors
from ..formats.sizes import cdiv

MODEL_TYPE = "mimo_v2_flash"
TOWERS = r"^(visual|audio_encoder|audio_tokenizer|speech_embeddings)\."  # the class has only the text model
_FUSED, _SCALES = re.compile(r"model\.layers\.(\d+)\.self_attn\.qkv_proj\.weight"), "_scale_inv"
_BLOCK = 128


def is_published(config: dict[str, Any]) -> bool:
    return config.get("model_type") == "mimo_v2" and method_of(config.get("quantization_config") or {}) == fp8.METHOD


def translated(config: dict[str, Any]) -> dict[str, Any]:
    """config.json, as the class reads it. Sizes that it can't follow show in the weights' shapes."""
    needed = "hybrid_layer_pattern", "moe_layer_freq", "layernorm_epsilon", "rope_theta", "partial_rotary_factor"
    if missing := [key for key in needed if key not in config]:
        raise ValueError(f"this MiMo-V2's config.json lacks {', '.join(missing)}")
    rope = {"rope_type": "default", "partial_rotary_factor": config["partial_rotary_factor"]}
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or rope
    if (kind := scaling.get("rope_type") or scaling.get("type")) != "default":
        raise ValueError(f"this MiMo-V2's config.json has the rope_type {kind!r}; expected 'default'")
    own = {
        "rms_norm_eps": config["layernorm_epsilon"],
        "attention_value_scale": None,
        "layer_types": ["sliding_attention" if each else "full_attention" for each in config["hybrid_layer_pattern"]],
        "mlp_layer_types": ["sparse" if each else "dense" for each in config["moe_layer_freq"]],
    }
    by_layer = {
        "full_attention": rope | {"rope_theta": config["rope_theta"]},
        "sliding_attention": rope | {"rope_theta": config.get("swa_rope_theta", config["rope_theta"])},
    }
    rest = {key: value for key, value in config.items() if key not in ("auto_map", "rope_scaling")}
    return own | rest | {"model_type": MODEL_TYPE, "rope_parameters": by_layer, "architectures": None}


def fused(model: Any, tensors: Tensors) -> Tensors:
    """The FP8 tensors of each `qkv_proj`, where the model has three layers in its place."""
    keys = [key for key in tensors if _FUSED.fullmatch(key) and model.config.model_type == MODEL_TYPE]
    pairs = [(key, key + _SCALES) for key in keys if tensors[key].dtype in FP8_DTYPES and key + _SCALES in tensors]
    return {key: tensors[key] for pair in pairs for key in pair}


def split(model: Any, tensors: Tensors) -> Tensors:
    """From what `fused` gives. Its rows are in one shard for each head of full attention, with blocks of its own."""
    shards, parts = model.config.num_key_value_heads, Tensors()
    for key, match in ((key, match) for key in tensors if (match := _FUSED.fullmatch(key))):
        data, scales = tensors[key], tensors[key + _SCALES]
        attention = model.base_model.layers[int(match[1])].self_attn
        rows = [getattr(attention, f"{part}_proj").out_features // shards for part in "qkv"]
        expected = shards * sum(rows), shards * cdiv(sum(rows), _BLOCK)
        if (len(data), len(scales)) != expected:
            raise ValueError(
                f"{key} and its scales have {len(data)} and {len(scales)} rows; expected {expected[0]} and "
                f"{expected[1]}, in {shards} shards as num_key_value_heads says"
            )
        by_row = scales.unflatten(0, (shards, -1)).repeat_interleave(_BLOCK, 1)[:, : sum(rows)]
        shares = (each.split(rows, 1) for each in (data.unflatten(0, (shards, -1)), by_row))
        for part, own_data, own_scales in zip("qkv", *shares, strict=True):
            name, own_scales = key.replace("qkv", part), own_scales.flatten(0, 1)
            in_blocks = own_scales[::_BLOCK].contiguous()
            is_aligned = torch.equal(in_blocks.repeat_interleave(_BLOCK, 0), own_scales)
            parts |= {name: own_data.flatten(0, 1), name + _SCALES: in_blocks if is_aligned else own_scales}
    return parts
