"""Small models and checkpoints for the tests. Weights are quantised and expanded by the oracle, not the package."""

import copy
import os
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import mxfp4_gemm as mx
import oracle

ROOT = Path(__file__).resolve().parents[1]
CHECKPOINTS = ROOT / "tests" / "checkpoints"
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# A GPU compiles anew for each shape, so most tests share this one.
M, N, K = 8, 128, 256


def library(name):
    return pytest.importorskip(name, reason=f"{name} is not installed")


def random_weight(*shape):
    return oracle.quantize(torch.randn(shape) / shape[-1] ** 0.5)


def loaded_linear(device="cpu", quantize_input=False):
    """A bf16 Linear, and the state that it was given."""
    state = dict(zip(("weight", "weight_scale"), random_weight(N, K), strict=True), bias=torch.randn(N).bfloat16())
    layer = mx.Linear(K, N, quantize_input=quantize_input, device="meta", dtype=torch.bfloat16).to_empty(device=device)
    layer.load_state_dict(state)
    return layer, state


def assert_linear(y, x, state, quantize_input=False):
    rows = x.detach().cpu().flatten(0, -2)
    expected, magnitude = oracle.product(rows, state["weight"], state["weight_scale"], quantize_input)
    assert y.shape[:-1] == x.shape[:-1]
    oracle.assert_close(y.detach().flatten(0, -2), expected + state["bias"], magnitude + state["bias"].abs())


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for key, tensor in actual.items():
        assert tensor.dtype == expected[key].dtype and torch.equal(tensor.cpu(), expected[key].cpu()), key


def error(actual, expected):
    """The worst relative error of a row."""
    actual, expected = (tensor.detach().cpu().double().flatten(0, -2) for tensor in (actual, expected))
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())


def mlp():
    layers = OrderedDict(up=nn.Linear(K, N), norm=nn.LayerNorm(N), down=nn.Linear(N, 64, bias=False))
    return nn.Sequential(layers).bfloat16()


def quantised_twin(model):
    """An MXFP4 checkpoint of `model`'s linear layers but its head, and a float model that holds the same values."""
    twin, state = copy.deepcopy(model), {key: value.clone() for key, value in model.state_dict().items()}
    for name, module in twin.named_modules():
        if type(module) is nn.Linear and name != "lm_head":
            pair = oracle.quantize(module.weight.detach())
            state[f"{name}.weight"], state[f"{name}.weight_scale"] = pair
            module.weight.data.copy_(oracle.dequantize(*pair))
    return state, twin


def llama(**changes):
    transformers = library("transformers")
    sizes = dict(hidden_size=N, intermediate_size=K, num_hidden_layers=2, num_attention_heads=2, vocab_size=96)
    config = transformers.LlamaConfig(**sizes | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def auto_class(family):
    return "AutoModelForImageTextToText" if family == "llava" else "AutoModelForCausalLM"


def tiny(family, **changes):
    """A small random model, with weights large enough for every layer to matter."""
    transformers = library("transformers")
    sizes = dict(
        hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.1
    )
    text = sizes | dict(num_key_value_heads=2, vocab_size=96, bos_token_id=1, eos_token_id=2, pad_token_id=0)
    options = {
        "llava": dict(
            text_config=text, vision_config=sizes | dict(model_type="clip_vision_model", image_size=28, patch_size=14)
        ),
        "qwen3_moe": text | dict(moe_intermediate_size=32, num_experts=8, num_experts_per_tok=2),
        "gpt_oss": text | dict(num_local_experts=4, num_experts_per_tok=2),
        "deepseek_v3": text
        | dict(moe_intermediate_size=32, n_routed_experts=16, first_k_dense_replace=1, q_lora_rank=32, kv_lora_rank=32),
    }.get(family, text)
    config = transformers.AutoConfig.for_model(family, **options | changes)
    model = getattr(transformers, auto_class(family)).from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.1)
    return model


def stock(kind, folder, **options):
    """`from_pretrained`, as it is without `mxfp4_transformers`, which another test may have imported."""
    registry = library("transformers.quantizers.auto")
    with mock.patch.dict(registry.AUTO_QUANTIZATION_CONFIG_MAPPING) as configs:
        configs.pop("mxfp4-gemm", None)
        return getattr(library("transformers"), kind).from_pretrained(folder, **options)


def run_script(path, *arguments, check=True):
    """Runs one of the project's scripts on the CPU."""
    hidden = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "-1")
    command = [sys.executable, ROOT / path, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | hidden | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    assert (result.returncode == 0) == check, result.stderr
    return result
