"""`self_check` passes right kernels, and names the case of a wrong one."""

import pytest
import torch

import mxfp4_gemm as mx
from mxfp4_gemm.backends import cpu
from mxfp4_gemm.runtime import routine
from mxfp4_gemm.spec.activations import Gate

launch = pytest.importorskip("mxfp4_gemm.runtime.launch", reason="needs Triton")


def test_the_kernels_pass(backend):
    state = torch.get_rng_state()
    assert mx.self_check(backend.device) is None and torch.equal(torch.get_rng_state(), state)


def spoil_plans(monkeypatch, spoil):
    """After each call's last launch, `spoil` gets its tensors."""
    real_gemm, real_program = cpu.gemm, launch.Program.run
    monkeypatch.setattr(cpu, "gemm", lambda problem, tensors: (real_gemm(problem, tensors), spoil(tensors)))
    monkeypatch.setattr(launch.Program, "run", lambda *given, **more: (real_program(*given, **more), spoil(given[1])))
    routine.forget()


@pytest.fixture(autouse=True)
def _forget_spoilt_plans():
    yield
    routine.forget()


@pytest.mark.parametrize("value", [0, torch.nan])
def test_a_kernel_that_gets_one_row_of_a_tall_tile_wrong_is_caught(backend, value, monkeypatch):
    spoil_plans(monkeypatch, lambda tensors: tensors["y"][149:, -32:].fill_(value))
    with pytest.raises(RuntimeError, match="weight-only on prepared weights, with 150 rows is off by") as caught:
        mx.self_check(backend.device)
    gpu = torch.cuda.get_device_name() if backend.device.type == "cuda" else "cpu"
    assert all(
        part in str(caught.value) for part in (gpu, mx.__version__, torch.__version__, "MXFP4_GEMM_BACKEND=portable")
    )


def test_wrong_experts_and_a_kernel_that_fails_are_caught(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("mxfp4_gemm.ops.moe._gate", lambda options: Gate("gelu", 1.0, 0.0, None))
        routine.forget()
        with pytest.raises(RuntimeError, match="weight-only experts with 3 tokens is off by"):
            mx.self_check("cpu")
    spoil_plans(monkeypatch, lambda tensors: 1 / 0)
    with pytest.raises(RuntimeError, match="with 3 rows raised ZeroDivisionError"):
        mx.self_check("cpu")
