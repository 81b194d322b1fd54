"""Llama 4's experts are outside transformers' interface, and a score scales their input."""

import copy
import pickle

import pytest
import torch

import mxfp4_gemm as mx
import oracle
from model_kit import error, library, tiny
from test_configs import CONFIGS

TOKENS = torch.arange(3, 27).view(2, 12)


def llama4(**changes):
    """Its experts are exact in MXFP4."""
    model = tiny("llama4_text", num_local_experts=4, intermediate_size_mlp=64, head_dim=32, **changes)
    for key, weight in model.named_parameters():
        if ".experts." in key:
            weight.data.copy_(oracle.dequantize(*oracle.quantize(weight.detach().mT.contiguous())).mT)
    return model


@pytest.mark.parametrize(("top_k", "activation"), [(1, "silu"), (2, "silu"), (2, "relu")])
def test_the_block_gives_its_own_result_and_gradients(top_k, activation, place):
    block = llama4(num_experts_per_tok=top_k, hidden_act=activation).model.layers[0].feed_forward.float().to(place)
    packed = mx.quantize_model(copy.deepcopy(block), skip=("router", "shared_expert"))
    assert isinstance(packed.experts, mx.FusedExperts if activation == "silu" else mx.GroupedExperts)
    x = torch.randn(2, 5, 64, device=place).requires_grad_()
    results = []
    for each, call in (block, block), (packed, torch.compile(packed, fullgraph=True, backend="aot_eager")):
        y, logits = call(x)
        gradients = torch.autograd.grad(y.square().sum(), (x, each.router.weight))
        results.append([y, logits, *(gradient.view(1, -1) for gradient in gradients)])
    assert max(map(error, *results)) < 0.02
    assert error(pickle.loads(pickle.dumps(packed))(x)[0], y) < 1e-3


@pytest.mark.filterwarnings("ignore:this save is not in")
@pytest.mark.parametrize("stored", ["float", "one by one"])
@torch.no_grad()
def test_a_checkpoint_opens_packed_and_saves(stored, tmp_path):
    transformers, source, options = library("transformers"), llama4(), {}
    source.save_pretrained(tmp_path)
    if stored == "float":
        options["skip"] = "lm_head", "self_attn", "router", "shared_expert"
    else:  # as llm-compressor writes it
        state = source.state_dict()
        for key in [key for key in state if ".experts." in key]:
            stem, _, matrix = key.rpartition(".")
            parts = ["gate_proj", "up_proj"] if matrix == "gate_up_proj" else [matrix]
            for expert, weight in enumerate(state.pop(key).mT):
                for part, rows in zip(parts, weight.chunk(len(parts)), strict=True):
                    name = f"{stem}.{expert}.{part}"
                    state[f"{name}.weight_packed"], state[f"{name}.weight_scale"] = oracle.quantize(rows.contiguous())
        library("safetensors.torch").save_file(state, tmp_path / "model.safetensors")
        source.config.quantization_config = CONFIGS["llmcompressor-a16"]
        source.config.save_pretrained(tmp_path)
    model = mx.from_pretrained(transformers, tmp_path, **options)
    logits, expected = model(TOKENS).logits, source(TOKENS).logits
    assert all(isinstance(layer.feed_forward.experts, mx.FusedExperts) for layer in model.model.layers)
    assert ((logits - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)).median() < 0.02
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(mx.from_pretrained(transformers, tmp_path / "again")(TOKENS).logits, logits)
