"""`dequantize_model` undoes `quantize_model` and the loaders."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import mxfp4_gemm as mx
import oracle
from model_kit import CHECKPOINTS, K, assert_same_state, error, library, mlp, stock
from test_lora import LLAMA4, TOKENS, logits, pair

FAMILIES = [
    ("gpt_oss", {}),
    ("qwen3_moe", {}),
    ("mixtral", {"hidden_act": "relu"}),
    ("llama4_text", LLAMA4),
    ("gpt2", {}),
]


@pytest.mark.parametrize(("family", "changes"), FAMILIES)
def test_it_gives_the_float_model_with_rounded_weights(family, changes, place, tmp_path):
    packed, twin = pair(family, place, **changes)
    model = pickle.loads(pickle.dumps(packed)).dequantize()
    assert list(map(type, model.modules())) == list(map(type, twin.modules()))
    assert list(model.state_dict()) == list(twin.state_dict()) and model.config.to_dict() == twin.config.to_dict()
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert_same_state(model.state_dict(), twin.state_dict())
    assert error(logits(model), logits(twin)) < 1e-5
    model.save_pretrained(tmp_path)
    assert_same_state(stock("AutoModelForCausalLM", tmp_path).state_dict(), twin.state_dict())
    assert error(logits(mx.quantize_model(model)), logits(packed)) < 1e-5


def test_any_layout_and_dtype_and_hooks_stay(layout):
    source, calls = mlp(), []
    model = mx.quantize_model(copy.deepcopy(source)).float()
    model.up.register_forward_hook(lambda *_: calls.append(1))
    assert mx.dequantize_model(copy.deepcopy(model), torch.float16).up.bias.dtype == torch.float16
    assert mx.dequantize_model(model) is model and type(model.up) is nn.Linear and model.down.bias is None
    assert torch.equal(model.up.weight, oracle.dequantize(*oracle.quantize(source.up.weight.detach())).float())
    assert model(torch.zeros(1, K)).dtype == torch.float32 and calls
    with pytest.raises(TypeError, match="dtype"):
        mx.dequantize_model(model, torch.int8)


def test_a_rotation_is_folded_out():
    data, scales = oracle.quantize(torch.randn(8, 64))
    rotation, x = torch.randn(16, 16), torch.randn(4, 64)
    model = mx.dequantize_model(nn.Sequential(mx.Linear.from_packed(data, scales, rotation=rotation)))
    assert error(model(x), oracle.rotate(x, rotation).double() @ oracle.dequantize(data, scales).T) < 1e-5


def test_an_opened_checkpoint_becomes_one_that_transformers_reads(tmp_path):
    model = mx.from_pretrained(library("transformers"), CHECKPOINTS / "quark-qwen3moe", quantize_input=False)
    before = model(TOKENS % 32).logits.float()
    model.dequantize().save_pretrained(tmp_path)
    assert not model.is_quantized and not hasattr(model, "hf_quantizer")
    after = stock("AutoModelForCausalLM", tmp_path)(TOKENS % 32).logits
    assert ((after - before).norm(dim=-1) / before.norm(dim=-1)).median() < 0.02


def test_a_diffusers_model_forgets_its_format(tmp_path):
    kind = library("diffusers").DiTTransformer2DModel
    model = mx.quantize_model(kind(num_attention_heads=2, attention_head_dim=32, num_layers=1, sample_size=4))
    mx.dequantize_model(model).save_pretrained(tmp_path)
    assert_same_state(kind.from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("name", ["llama", "grouped", "gpt-oss"])
def test_a_pickle_of_version_1_1(name, tmp_path):
    """Its fused experts don't know what they replaced, until the model is saved and opened."""
    if not (transformers := library("transformers")).__version__.startswith("5.27."):
        pytest.skip("the files were made with transformers 5.27")
    saved = torch.load(Path(__file__).parents[1] / f"released/1.1.0/model-{name}.pt", weights_only=False)
    model = saved["model"]
    for module in filter(lambda module: hasattr(module, "quantize_input"), model.modules()):
        module.quantize_input = False
    expected = model(TOKENS % model.config.vocab_size).logits
    if name == "gpt-oss":
        with pytest.raises(ValueError, match="pickle of version 1.1.*save_pretrained"):
            mx.dequantize_model(model)
        mx.quantize_model(model, skip="*").save_pretrained(tmp_path)
        model = mx.from_pretrained(transformers, tmp_path)
    after = mx.dequantize_model(model)(TOKENS % model.config.vocab_size).logits
    assert ((after - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.05
