"""Each causal model in transformers that has experts quantises, runs, saves and opens again."""

import copy
import warnings

import pytest
import torch

import mxfp4_gemm as mx
import oracle
from every_moe import MODEL_TYPES, tiny_moe, transformers

TOKENS = torch.arange(3, 27).view(2, 12)
# Any other model's experts must run fused.
GROUPED = {"ergo"}  # a norm follows each expert
REFUSED = {"dbrx", "jetmoe"}  # their experts stay float, with a warning
EMBEDDINGS = {"doge"}  # each expert is a row of one
QUICK = {"dbrx", "granitemoe_swa", "nemotron_h"}


def rounded(model, packed):
    """The oracle rounds each of `model`'s weights that `packed` no longer has as floats."""
    twin, floats = copy.deepcopy(model), dict(packed.named_parameters(remove_duplicate=False))
    for key, weight in twin.named_parameters():
        if key not in floats:
            owner = twin.get_submodule(key.rpartition(".")[0])
            rows = weight.mT if getattr(owner, "is_transposed", "Llama4TextExperts" in str(type(owner))) else weight
            rows.copy_(oracle.dequantize(*oracle.quantize(rows.contiguous())))
    return twin


def logits(model):
    return model(TOKENS).logits.float()


def distance(first, second):
    """The median token's, as a router's near tie may fall the other way."""
    return ((first - second).norm(dim=-1) / second.norm(dim=-1)).median()


@pytest.mark.parametrize(
    "model_type", [pytest.param(each, marks=() if each in QUICK else pytest.mark.sweep) for each in MODEL_TYPES]
)
@torch.no_grad()
def test_quantise_run_save_and_open(model_type, tmp_path):
    tiny_moe(model_type).save_pretrained(tmp_path / "float")
    source = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = mx.from_pretrained(transformers, tmp_path / "float")
        in_place = mx.quantize_model(copy.deepcopy(source))
        model.save_pretrained(tmp_path / "published")
        in_place.save_pretrained(tmp_path / "own")

    kinds = {type(each) for each in model.modules()} & {mx.FusedExperts, mx.GroupedExperts}
    usual = mx.GroupedExperts if model_type in GROUPED else mx.FusedExperts
    assert kinds == (set() if model_type in REFUSED | EMBEDDINGS else {usual})
    named = [str(each.message) for each in caught if "experts interface" in str(each.message)]
    assert any("shared_experts" not in text for text in named) == (model_type in REFUSED)
    assert all(text.endswith("more like it") for text in named)
    result = logits(model)
    assert distance(result, logits(rounded(source, model))) < 0.04
    for each in in_place, *(mx.from_pretrained(transformers, tmp_path / name) for name in ("published", "own")):
        assert torch.equal(logits(each), result) and each.num_parameters() == source.num_parameters()
    assert each.generate(TOKENS, max_new_tokens=2, min_new_tokens=2, do_sample=False).shape == (2, 14)
