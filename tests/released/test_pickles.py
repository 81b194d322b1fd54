"""Pickles of version 1.1 open and give their results, and a new one names only what is public.

The files in 1.1.0/ were made with that version. Never edit them.
"""

import importlib
import io
import os
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import build
import mxfp4_gemm as mx
from model_kit import CHECKPOINTS, assert_same_state, error, library, random_weight, tiny

FILES = Path(__file__).parent / "1.1.0"
TOKENS = torch.arange(8)[None]


def load(name):
    """A whole model's pickle holds transformers' own objects, which change from one of its releases to the next."""
    library("kernels")
    if not library("transformers").__version__.startswith("5.27."):
        pytest.skip("the files were made with transformers 5.27")
    return torch.load(FILES / name, weights_only=False)


def ours_in(value):
    """The names that a pickle of `value` takes from our packages."""
    steps = pickletools.genops(pickle.dumps(value, protocol=2))
    return {tuple(name.split()) for step, name, _ in steps if step.name == "GLOBAL" and name.startswith("mxfp4")}


def assert_public(value):
    names = ours_in(value)
    assert names and all(
        "." not in module and name in importlib.import_module(module).__all__ for module, name in names
    )


def opened(folder):
    return pytest.importorskip("mxfp4_transformers", exc_type=ImportError).from_pretrained(folder)


def again(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@torch.no_grad()
def test_layers_and_a_model():
    saved = load("pickles.pt")
    assert_public(saved)
    for each in saved, again(saved):
        assert error(each["linear"](each["x"]), saved["linear_y"]) < 0.01
        assert error(each["experts"](each["x"], each["ids"], each["shares"]), saved["experts_y"]) < 0.01
        assert error(each["model"](each["tokens"]).logits, saved["model_y"]) < 0.01
        for name in "linear", "experts":
            assert_same_state(each[name].state_dict(), saved[f"{name}_state"])


def distance(model, saved):
    """The first token is padding, and its logits may all be zero."""
    return error(model(TOKENS).logits[:, 1:], saved["logits"][:, 1:])


@pytest.mark.parametrize("name", ["llama", "gpt-oss", "grouped", "opened"])
@torch.no_grad()
def test_a_whole_model_runs_counts_and_saves(name, tmp_path):
    saved = load(f"model-{name}.pt")
    assert_public(saved)
    for model in again(saved["model"]), saved["model"]:
        assert distance(model, saved) < 0.01 and model.num_parameters() == saved["count"]
    mx.quantize_model(model, skip="*").save_pretrained(tmp_path)
    assert distance(opened(tmp_path), saved) < 0.01


NEW = {
    "weight": lambda: mx.prepare_weight(*random_weight(8, 32)),
    "linear": lambda: mx.quantize_model(nn.Sequential(nn.Linear(32, 8)), rotation=32),
    "experts": lambda: mx.Experts(random_weight(2, 64, 32), random_weight(2, 32, 32)),
    "fused": lambda: mx.quantize_model(tiny("gpt_oss")),
    "grouped": lambda: mx.quantize_model(tiny("mixtral", hidden_act="relu")),
    "opened": lambda: opened(CHECKPOINTS / "quark-qwen3moe"),
    "with unused tensors": lambda: opened(CHECKPOINTS / "llmcompressor-kv"),
}


@pytest.mark.filterwarnings("ignore:.*cache stay unquantised")
@pytest.mark.parametrize("kind", NEW)
@torch.no_grad()
def test_a_new_pickle_names_only_what_is_public(kind):
    value = NEW[kind]()
    if kind == "linear":
        value(torch.zeros(1, 32))  # whatever a call leaves behind
    if hasattr(value, "save_pretrained"):
        assert torch.equal(value(TOKENS).logits, again(value)(TOKENS).logits)
    assert_public(value)


def run(source, *arguments, path=""):
    command = [sys.executable, "-c", source, *map(str, arguments)]
    paths = os.pathsep.join([str(path), os.environ.get("PYTHONPATH", "")])
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_an_old_pickle_imports_the_package_itself():
    source = "import sys, torch; print(type(torch.load(sys.argv[1], weights_only=False)['experts']).__name__)"
    assert run(source, FILES / "pickles-of-1.0.pt", path=build.package_dir().parent) == ["FusedExperts"]


def test_under_the_name_that_kernels_gives_the_package(tmp_path):
    library("kernels")
    source = """if True:
        import io, pathlib, pickle, sys, kernels
        mx = kernels.get_local_kernel(pathlib.Path(sys.argv[1]))
        new = pickle.dumps(mx.Linear(32, 8), protocol=2)
        old = new.replace(f"c{mx.__name__}\\nLinear".encode(), f"c{mx.__name__}.linear\\nLinear".encode())
        print(old != new, *(type(pickle.loads(each)) is mx.Linear for each in (new, old)), "mxfp4_gemm" in sys.modules)
    """
    assert run(source, build.build(tmp_path / "build")) == ["True", "True", "True", "False"]
