"""A save over a checkpoint leaves the old model or the new one, or a folder that says how to get the old one back."""

import copy
import json
import os
import pickle
import re

import pytest
import torch

import mxfp4_gemm as mx
from model_kit import ROOT, library, run_script, stock, tiny

integration = pytest.importorskip("mxfp4_transformers", exc_type=ImportError)
TOKENS = torch.arange(3, 15)[None]
WHOLE, SHARDED = "1GB", "30KB"
ROUTES = ["plain", "integration"]


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


def source(folder, seed, **changes):
    torch.manual_seed(seed)
    tiny("llama", **changes).save_pretrained(folder)
    return folder


def packed(route, folder, **options):
    if route == "plain":
        return mx.quantize_model(stock("AutoModelForCausalLM", folder), **options)
    return integration.from_pretrained(folder, **options)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def follow(note, folder):
    """Does what the error says."""
    doomed, kept = re.search(r"back, (?:delete any of (.*) from it, and )?move the files in (\S+) into", note).groups()
    for name in doomed.split(", ") if doomed else ():
        (folder / name).unlink(missing_ok=True)
    for path in list((folder / kept).iterdir()):
        path.replace(folder / path.name)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("route", "fault", "old_size", "new_size"),
    [
        ("integration", "kill", SHARDED, SHARDED),
        ("integration", "full", WHOLE, SHARDED),
        ("plain", "kill", SHARDED, WHOLE),
        ("plain", "full", WHOLE, WHOLE),
    ],
)
def test_a_save_that_stops_at_any_file(route, fault, old_size, new_size, tmp_path, monkeypatch):
    library("compressed_tensors")
    old = integration.from_pretrained(source(tmp_path / "first", 0, rms_norm_eps=0.1))
    old.save_pretrained(tmp_path / "old", max_shard_size=old_size)
    (tmp_path / "old" / "tokenizer.json").write_text("{}")
    new = packed(route, source(tmp_path / "second", 1), quantize_input="fp8")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT / "torch-ext"), str(ROOT / "integrations")]), os.pathsep)
    job = route, fault, tmp_path / "old", tmp_path / "second", new_size, tmp_path / "out"
    run_script("tests/integrations/interrupted_save.py", *job)

    folders = sorted((tmp_path / "out").iterdir(), key=lambda folder: int(folder.name))
    before, after, outcomes = files(tmp_path / "old"), files(folders[-1]), []
    for folder in folders:
        outcomes.append("old" if files(folder) == before else "new" if files(folder) == after else "refused")
        if outcomes[-1] == "refused":
            for kind in "AutoModelForCausalLM", "LlamaForCausalLM":
                with pytest.raises(ValueError, match="To get the old checkpoint back"):
                    stock(kind, folder)
            with pytest.raises(ValueError, match="To get the old checkpoint back") as refusal:
                integration.from_pretrained(folder)
            follow(str(refusal.value), folder)
            assert files(folder) == before
        assert torch.equal(logits(integration.from_pretrained(folder)), logits(new if outcomes[-1] == "new" else old))
    assert outcomes.count("old") >= len(after) and {"refused", "new"} < set(outcomes)
    if fault == "full":  # the disk has its room back
        assert all(len(os.listdir(folder)) == len(before) for folder in folders[: len(after)])

    for folder in folders:  # the next save clears up
        new.save_pretrained(folder, max_shard_size=new_size)
        assert files(folder) == after and len(os.listdir(folder)) == len(after)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("old_size", "new_size"), [(WHOLE, SHARDED), (SHARDED, WHOLE), (SHARDED, "60KB")])
def test_no_file_of_the_old_weights_stays(route, old_size, new_size, tmp_path):
    tiny("llama").save_pretrained(tmp_path / "over", max_shard_size=old_size)
    if old_size == SHARDED:  # publishers give shards names of their own
        index = tmp_path / "over" / "model.safetensors.index.json"
        first = min(json.loads(index.read_text())["weight_map"].values())
        (tmp_path / "over" / first).rename(tmp_path / "over" / "mtp.safetensors")
        index.write_text(index.read_text().replace(first, "mtp.safetensors"))
    model = packed(route, tmp_path / "over")  # which maps the files that are about to go
    model.lm_head.weight.data = -model.lm_head.weight.data
    for name in "over", "fresh":
        model.save_pretrained(tmp_path / name, max_shard_size=new_size)
    assert files(tmp_path / "over") == files(tmp_path / "fresh")
    assert torch.equal(logits(integration.from_pretrained(tmp_path / "over")), logits(model))


@pytest.mark.parametrize(("old", "new"), [(None, "fp4"), ("bf16", None)])
def test_another_variant_keeps_its_config(old, new, tmp_path):
    tiny("llama").save_pretrained(tmp_path, variant=old)
    before, model = files(tmp_path), mx.quantize_model(tiny("llama"))
    with pytest.raises(FileExistsError, match="no other variant"):
        model.save_pretrained(tmp_path, variant=new)
    assert files(tmp_path) == before
    model.save_pretrained(tmp_path, variant=old)
    assert torch.equal(logits(integration.from_pretrained(tmp_path, variant=old)), logits(model))


def test_only_the_main_process_writes(tmp_path):
    before = files(source(tmp_path, 0))
    packed("integration", tmp_path).save_pretrained(tmp_path, is_main_process=False)
    assert files(tmp_path) == before


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_saves_as_the_model_does(route, clone, tmp_path):
    model = packed(route, source(tmp_path / "over", 0))
    model.save_pretrained(tmp_path / "fresh", max_shard_size=SHARDED)
    clone(model).save_pretrained(tmp_path / "over", max_shard_size=SHARDED)
    assert files(tmp_path / "over") == files(tmp_path / "fresh")


@pytest.mark.parametrize("route", ROUTES)
def test_saving_leaves_the_model_as_it_was_and_its_config_plain(route, tmp_path):
    model = packed(route, source(tmp_path, 0))
    before = model.config.to_dict()
    model.save_pretrained(tmp_path)
    assert model.config.to_dict() == before and b"mxfp4_" not in pickle.dumps(model.config)
