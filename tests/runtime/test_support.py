"""What a user has for looking into a problem: the version, the plan log and the choice of backend."""

import logging

import pytest
import torch

import build
import calls
import mxfp4_gemm
import oracle
from mxfp4_gemm import backends


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, "mxfp4_gemm")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "mxfp4_gemm"]


def test_the_version_is_the_distributions():
    assert mxfp4_gemm.__version__ == build.read_config(name="pyproject.toml")["project"]["version"]


def test_each_new_plan_is_logged_once(backend, log):
    for m in (4, 3, 5):
        calls.multiply("w4a4", "plain", *calls.operands(m, 64, 128), device=backend.device)
    first, second = log()
    assert f"backend {backend.name}" in first and "M<=4 N=64 K=128 w4a4 plain" in first and "M<=8" in second


def test_the_log_has_the_tile_the_launches_and_the_scratch(log):
    offline = pytest.importorskip("offline", exc_type=ImportError)
    with offline.pretend(offline.target_named("sm_80"), lambda *_: None):
        calls.multiply("weight_only", "shuffled", *calls.operands(4, 64, 1024), config={"NUM_KSPLIT": 2})
    (line,) = log()
    assert "backend portable on sm_80" in line and "tile: Config(block_m=8," in line
    staged, partials = 4 * 1024 * 2, 2 * 4 * 64 * 4
    assert "launches: expand_kernel(4, 1, 1), portable_kernel(1, 2, 1), reduce_kernel(1, 1, 1)" in line
    assert f"scratch: {staged + partials} bytes" in line


@pytest.mark.parametrize("value, expected", [("portable", "portable"), ("", "hopper")])
def test_the_variable_chooses_the_backend(monkeypatch, value, expected):
    pytest.importorskip("triton")
    h100 = type("Properties", (), {"major": 9, "minor": 0, "multi_processor_count": 132})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: h100)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setenv("MXFP4_GEMM_BACKEND", value)
    assert backends.target_for(torch.device("cuda")) == (expected, "sm_90", 132)
    assert backends.name_for(torch.device("cpu")) == "cpu"


def test_an_unknown_backend_is_refused(backend, monkeypatch):
    x, data, scales = backend.put(*calls.operands(4, 64, 128))
    weight = mxfp4_gemm.prepare_weight(data, scales)
    monkeypatch.setenv("MXFP4_GEMM_BACKEND", "fastest")
    with pytest.raises(ValueError, match="MXFP4_GEMM_BACKEND is 'fastest'; expected 'portable'"):
        mxfp4_gemm.matmul(x, weight)


def test_a_weight_that_another_backend_laid_out_is_refused(hopper, monkeypatch, log):
    x, data, scales = calls.operands(4, 64, 128)
    tiled = mxfp4_gemm.prepare_weight(*hopper.put(data, scales))
    monkeypatch.setenv("MXFP4_GEMM_BACKEND", "portable")
    with pytest.raises(ValueError, match="prepared for another backend"):
        mxfp4_gemm.matmul(hopper.put(x), tiled)
    y = mxfp4_gemm.matmul(hopper.put(x), mxfp4_gemm.prepare_weight(*tiled.unpack()))
    oracle.assert_close(y, *oracle.product(x, data, scales, False))
    assert "portable_kernel" in log()[-1]
