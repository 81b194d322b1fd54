"""Without its variable a plugin does nothing. These tests need no engine."""

import re
import subprocess
import sys
from unittest import mock

import pytest

import mxfp4_engines
import mxfp4_gemm as mx
from model_kit import ROOT
from mxfp4_vllm import PLUGIN
from test_configs import CONFIGS, QUARK_W4A4, changed

ENGINES = ["vllm", "sglang"]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("value", [None, "0", "False", "OFF", "no"])
def test_it_imports_nothing_unless_it_is_asked_for(value, engine):
    program = f"import sys, mxfp4_{engine} as it; it.register(); print({{'torch', '{engine}'}} & sys.modules.keys())"
    variables = {} if value is None else {f"MXFP4_GEMM_{engine.upper()}": value}
    done = subprocess.run(
        [sys.executable, "-Bc", program], cwd=ROOT / "integrations", env=variables, capture_output=True
    )
    assert done.stdout.strip() == b"set()" and not done.stderr


@pytest.mark.parametrize(
    ("value", "quantize_input"),
    [("1", None), ("true", None), ("Yes", None), ("ON", None), ("FP8", "fp8"), ("Weight-Only ", False)],
)
@pytest.mark.parametrize("engine", ENGINES)
def test_values_that_turn_it_on(engine, value, quantize_input, monkeypatch):
    monkeypatch.setenv(f"MXFP4_GEMM_{engine.upper()}", value)
    monkeypatch.setattr(plugin := __import__(f"mxfp4_{engine}"), "loading", loading := mock.Mock(), raising=False)
    plugin.register()
    loading.install.assert_called_once_with(quantize_input)


@pytest.mark.parametrize(("engine", "error"), [("vllm", ValueError), ("sglang", SystemExit)])
@pytest.mark.parametrize("value", ["fp-8", "2", "weight_only"])
def test_any_other_value_is_an_error(value, engine, error, monkeypatch):
    monkeypatch.setenv(variable := f"MXFP4_GEMM_{engine.upper()}", value)
    with pytest.raises(error, match=f"{variable} is '{value}'; expected 1, fp8"):
        __import__(f"mxfp4_{engine}").register()


def test_a_release_is_refused_for_a_missing_name_and_not_for_its_number(monkeypatch):
    monkeypatch.setattr(mxfp4_engines.metadata, "version", lambda name: "7.0")
    with PLUGIN.looking_for_names():
        mxfp4_engines.require({"json:JSONDecoder": "decode raw_decode"})
    for names in {"json:JSONDecoder": "decode gone"}, {"json.gone": "loads"}:
        with (
            pytest.raises(RuntimeError, match=r"vLLM 7\.0: .*gone.* unset MXFP4_GEMM_VLLM"),
            PLUGIN.looking_for_names(),
        ):
            mxfp4_engines.require(names)


def test_only_its_own_plugin_imports_an_engine():
    for file in (ROOT / "integrations").rglob("*.py"):
        found = re.findall(r"(?:from|import) (vllm|sglang)\b", file.read_text())
        assert {f"mxfp4_{engine}" for engine in found} <= {file.parent.name}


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
