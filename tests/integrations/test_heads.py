"""A checkpoint opened for another task gets a new head, as transformers would draw it."""

import pytest
import torch

import mxfp4_gemm as mx
from model_kit import error, library, quantised_twin, tiny
from test_unused_tensors import TOKENS

integration = pytest.importorskip("mxfp4_transformers", exc_type=ImportError)
transformers = library("transformers")
SOURCES = pytest.mark.parametrize("packed", [False, True], ids=["float", "packed"])


def saved(model, folder, packed):
    model.save_pretrained(folder)
    if packed:
        kind = transformers.AutoModelForCausalLM if model.can_generate() else type(model)
        integration.from_pretrained(folder, auto_class=kind).save_pretrained(folder)
    return folder


@SOURCES
@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification"])
def test_a_new_head_is_drawn_trains_and_is_saved(task, packed, tmp_path):
    source, kind = tiny("llama"), getattr(transformers, f"AutoModelFor{task}")
    options = dict(auto_class=kind, num_labels=40, output_loading_info=True)
    model, report = integration.from_pretrained(saved(source, tmp_path / "causal", packed), **options)

    head = {key: each for key, each in model.named_parameters() if not key.startswith(model.base_model_prefix)}
    weight = next(iter(head.values()))
    assert set(report["missing_keys"]) == head.keys() and not report["unexpected_keys"]
    assert weight.float().std().item() == pytest.approx(source.config.initializer_range, rel=0.3)
    assert error(model.base_model(TOKENS)[0], quantised_twin(source)[1].model(TOKENS)[0]) < 0.04
    model(TOKENS)[0].sum().backward()
    assert weight.grad.any()

    model.save_pretrained(tmp_path / "tuned")
    again, report = integration.from_pretrained(tmp_path / "tuned", **options)
    assert not any(report.values()) and torch.equal(again(TOKENS)[0], model(TOKENS)[0])


@SOURCES
def test_a_pooler_comes_with_the_head(packed, tmp_path):
    masked = transformers.AutoModelForMaskedLM.from_config(tiny("bert").config)
    kind = transformers.AutoModelForSequenceClassification
    model = integration.from_pretrained(saved(masked, tmp_path, packed), auto_class=kind)
    assert isinstance(model.bert.encoder.layer[0].output.dense, mx.Linear) and model(TOKENS)[0].isfinite().all()
    assert model.bert.pooler.dense.weight.std().item() == pytest.approx(0.1, rel=0.1)


@SOURCES
def test_a_head_of_another_size_must_be_asked_for(packed, tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    folder = saved(kind.from_config(tiny("llama").config), tmp_path, packed)
    with pytest.raises((RuntimeError, ValueError), match="ignore_mismatched_sizes|score.weight has shape") as raised:
        integration.from_pretrained(folder, auto_class=kind, num_labels=40)
    if raised.type is ValueError:
        pytest.skip("this transformers compares no shapes when there is a quantiser, and so resizes nothing")
    model = integration.from_pretrained(folder, auto_class=kind, num_labels=40, ignore_mismatched_sizes=True)
    assert model.score.weight.shape == (40, 64) and model.score.weight.std().item() == pytest.approx(0.1, rel=0.1)


@SOURCES
@pytest.mark.parametrize(("task", "key"), [("CausalLM", "lm_head"), ("SequenceClassification", "model.norm")])
def test_nothing_else_is_drawn(task, key, packed, tmp_path):
    file, safetensors = saved(tiny("llama"), tmp_path, packed) / "model.safetensors", library("safetensors.torch")
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("LlamaForCausalLM", "ItsOwnForCausalLM"))
    state = {name: each.clone() for name, each in safetensors.load_file(file).items() if name != f"{key}.weight"}
    safetensors.save_file(state, file)
    with pytest.raises(ValueError, match=f"lacks {key}.weight"):
        integration.from_pretrained(tmp_path, auto_class=getattr(transformers, f"AutoModelFor{task}"))
