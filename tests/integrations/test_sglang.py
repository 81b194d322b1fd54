"""A real SGLang engine on a CPU, with the package installed from its wheel, gives the dequantised model's logits.

MXFP4_TEST_SGLANG names a Python that has SGLang.
"""

import os
import re

import pytest
import torch

from engine_kit import (
    CHECKED,
    LINES,
    PROMPTS,
    as_logits,
    assert_logits,
    checked,
    engine_process,
    errors,
    saved,
    saved_with_fp8,
    served,
)
from model_kit import CHECKPOINTS

PYTHON = os.environ.get("MXFP4_TEST_SGLANG")
pytestmark = pytest.mark.skipif(
    not PYTHON, reason="SGLang is not installed (.ci/run installs it, for MXFP4_TEST_SGLANG)"
)
CPU = {"SGLANG_USE_CPU_ENGINE": "1", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
CPU |= {"SGLANG_CPU_OMP_THREADS_BIND": "0|0"}  # an entry for each rank, which only AMX acts on


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with engine_process(PYTHON, "in_sglang.py", tmp_path_factory.mktemp("sglang"), CPU) as run:
        yield run


@pytest.fixture
def serve(run, tmp_path):
    def call(model, mode="1", check=True, **job):
        usual = dict(model=model, prompts=PROMPTS, tokens=4, options={}, reload=None, classes=False)
        variables = {"MXFP4_GEMM_SGLANG": mode}
        return run(usual | job | {"variables": variables}, tmp_path / "job", check)

    return call


@pytest.mark.parametrize("family", LINES)
def test_a_model_and_then_other_weights(family, serve, tmp_path):
    first, second = saved(family, tmp_path / "first"), saved(family, tmp_path / "second", seed=1)
    result = serve(tmp_path / "first", reload=tmp_path / "second")
    assert served(result) == LINES[family] and checked(result) == CHECKED[family]
    assert_logits(result["first"], first)
    assert_logits(result["reloaded"], second)


@pytest.mark.parametrize(("family", "by_expert"), [("gpt_oss", False), ("qwen3_moe", True)])
def test_two_ranks(family, by_expert, serve, tmp_path):
    model = saved(family, tmp_path)
    result = serve(tmp_path, options={"tp_size": 2, "ep_size": 2 if by_expert else 1})
    assert served(result) == LINES[family] and checked(result) == CHECKED[family]
    assert_logits(result["first"], model)


def test_in_a_mixed_checkpoint_the_fp8_layers_stay_with_sglang(serve, tmp_path):
    model = saved_with_fp8(tmp_path, "_scale_inv")
    result = serve(tmp_path, "fp8")
    assert served(result) == "2 layers as W4A8 (mlp.experts)" and checked(result) == ["mlp.experts"]
    assert_logits(result["first"], model, bound=0.08)


def test_quarks_checkpoint(serve):
    expected, lengths = torch.load(CHECKPOINTS / "quark-qwen3moe" / "expected.pt"), range(1, 17, 2)
    prompts = [expected["input_ids"][0, :n].tolist() for n in lengths]
    result = serve(CHECKPOINTS / "quark-qwen3moe", prompts=prompts, tokens=1)
    logits = expected["logits"][0, 0:16:2].float()
    found = errors(as_logits([each["logprobs"][0] for each in result["first"]], logits), logits)
    assert served(result) == LINES["qwen3_moe"] and found.median() < 0.04, found


def test_what_no_engine_runs_on_a_cpu_through_sglangs_classes(serve, tmp_path):
    saved("llama", tmp_path)
    result = serve(tmp_path, classes=True)
    assert len(result["faults"]) == 10
    assert not (failed := [f"{name}: {fault}" for name, fault in result["faults"].items() if fault]), "\n".join(failed)


def test_a_rotation_is_refused_as_sglang_applies_none(serve):
    log = serve(CHECKPOINTS / "llmcompressor-quip-v32", check=False)["log"]
    assert re.search("ValueError: the quantization_config names .* for model.layers.0", log), log[-8000:]


def test_a_bad_value_stops_the_engine(serve):
    assert "MXFP4_GEMM_SGLANG is 'fp4'; expected" in serve(CHECKPOINTS / "quark-a16", "fp4", check=False)["log"]
