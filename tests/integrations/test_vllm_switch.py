"""Without its variable the plugin does nothing. These tests need no vLLM."""

import subprocess
import sys
from unittest import mock

import pytest

import mxfp4_gemm as mx
import mxfp4_vllm
from model_kit import ROOT
from test_configs import CONFIGS, QUARK_W4A4, changed


@pytest.mark.parametrize("value", [None, "0", "False", "OFF", "no"])
def test_it_imports_nothing_unless_it_is_asked_for(value):
    program = "import sys, mxfp4_vllm; mxfp4_vllm.register(); print({'torch', 'vllm'} & sys.modules.keys())"
    variables = {} if value is None else {"MXFP4_GEMM_VLLM": value}
    done = subprocess.run(
        [sys.executable, "-Bc", program], cwd=ROOT / "integrations", env=variables, capture_output=True
    )
    assert done.stdout.strip() == b"set()" and not done.stderr


@pytest.mark.parametrize(
    ("value", "quantize_input"),
    [("1", None), ("true", None), ("Yes", None), ("ON", None), ("FP8", "fp8"), ("Weight-Only ", False)],
)
def test_values_that_turn_it_on(value, quantize_input, monkeypatch):
    monkeypatch.setenv("MXFP4_GEMM_VLLM", value)
    monkeypatch.setattr(mxfp4_vllm.metadata, "version", lambda name: "0.35.0")
    monkeypatch.setattr(mxfp4_vllm, "internals", internals := mock.Mock(), raising=False)
    mxfp4_vllm.register()
    internals.install.assert_called_once_with(quantize_input)


@pytest.mark.parametrize("value", ["fp-8", "2", "weight_only"])
def test_any_other_value_is_an_error(value, monkeypatch):
    monkeypatch.setenv("MXFP4_GEMM_VLLM", value)
    with pytest.raises(ValueError, match=f"MXFP4_GEMM_VLLM is '{value}'; expected 1, fp8"):
        mxfp4_vllm.register()


@pytest.mark.parametrize("version", ["0.34.2", "0.350.0", "0.36.0rc1"])
def test_another_release_of_vllm_is_refused(version, monkeypatch):
    monkeypatch.setenv("MXFP4_GEMM_VLLM", "1")
    monkeypatch.setattr(mxfp4_vllm.metadata, "version", lambda name: version)
    with pytest.raises(RuntimeError, match=f"needs vLLM 0.35.* is {version}"):
        mxfp4_vllm.register()


def test_one_file_imports_vllm():
    files = (ROOT / "integrations").rglob("*.py")
    assert [file.name for file in files if "from vllm" in file.read_text() or "import vllm" in file.read_text()] == [
        "internals.py"
    ]


def test_read_config():
    config = changed("quark-a16", {"layer_quant_config": {"*.up_proj": QUARK_W4A4}})
    assert [mx.read_config(config, f"mlp.{name}")["quantize_input"] for name in ("up_proj", "down_proj")] == [
        True,
        False,
    ]
    assert mx.read_config(CONFIGS["torchao-w4a4"]) == {"quantize_input": True, "input_rounding": "rceil"}
    assert mx.read_config(CONFIGS["torchao-w4a4"], quantize_input="fp8")["input_rounding"] == "even"
    with pytest.raises(ValueError, match="hadamard rotation"):
        mx.read_config(CONFIGS["autoround-had"], "mlp.up_proj")
