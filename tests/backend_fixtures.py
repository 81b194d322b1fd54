"""Fixtures for the tests that run on every backend that the machine has."""

import contextlib
import os
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import tune_table
from interpreters import deterministic
from mxfp4_gemm import backends
from mxfp4_gemm.backends import tuning
from mxfp4_gemm.formats.sizes import next_power_of_two
from mxfp4_gemm.runtime import compat, planning, routine

CUDA = torch.device("cuda", 0)
NATIVE = backends.name_for(CUDA) if torch.cuda.is_available() else None
ON_GPU = sorted({NATIVE, "portable"}) if NATIVE else []
INTERPRETS, INTERPRETED_UNITS = os.environ.get("MXFP4_TEST_PTX") == "1", 12


class Backend(NamedTuple):
    name: str
    device: torch.device

    def put(self, *tensors):
        moved = [tensor.to(self.device) for tensor in tensors]
        return moved if len(moved) > 1 else moved[0]


def plan_of(problem, target):
    """The plan that a call would get, under the tuning table that is in force."""
    return backends.module_of(target).plan(problem, target, planning.choose_config(problem, target))


def _poisoned(tensor):
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 255)


@contextlib.contextmanager
def poisoned_allocations():
    """torch.empty fills its result with NaN or 255, so that reading or returning unwritten memory shows."""
    empty = compat.empty_on_gpu  # which the deterministic mode doesn't reach
    with (
        deterministic(warn_only=True),
        mock.patch.object(compat, "empty_on_gpu", lambda *arguments: _poisoned(empty(*arguments))),
    ):
        yield


@pytest.fixture(autouse=True)
def _no_plans():
    """Planning reads the environment, which tests change."""
    routine.forget()


def _select(name, monkeypatch):
    if name not in ("cpu", NATIVE):
        monkeypatch.setenv(backends.VARIABLE, name)
    with poisoned_allocations():
        yield Backend(name, torch.device("cpu") if name == "cpu" else CUDA)


@pytest.fixture(params=["cpu", *ON_GPU])
def backend(request, monkeypatch):
    yield from _select(request.param, monkeypatch)


@pytest.fixture(params=ON_GPU or [pytest.param(None, marks=pytest.mark.skip(reason="needs a GPU"))])
def gpu(request, monkeypatch):
    yield from _select(request.param, monkeypatch)


@pytest.fixture
def interpreted_hopper():
    """The launches of a small Hopper, whose PTX runs on the CPU."""
    import offline
    from ptx.device import interpreted

    with interpreted(offline.target_named("sm_90")._replace(units=INTERPRETED_UNITS)) as runs:
        yield runs


@pytest.fixture
def hopper(request, monkeypatch):
    if INTERPRETS:
        request.getfixturevalue("interpreted_hopper")
        yield Backend("hopper", torch.device("cpu"))
    elif NATIVE == "hopper":
        yield from _select("hopper", monkeypatch)
    else:
        pytest.skip("needs a Hopper GPU, or MXFP4_TEST_PTX=1")


@pytest.fixture
def portable(monkeypatch):
    if not NATIVE:
        pytest.skip("needs a GPU")
    yield from _select("portable", monkeypatch)


@pytest.fixture
def launches(request, monkeypatch):
    """Each launch on the GPU, with its compiled kernel."""
    if INTERPRETS and "hopper" in request.fixturenames:
        return request.getfixturevalue("interpreted_hopper")
    from mxfp4_gemm.runtime import launch

    seen, start = [], launch.start

    def record(step, tensors):
        seen.append((step, start(step, tensors)))

    # Returning no kernel keeps every call on this path.
    monkeypatch.setattr(launch, "start", record)
    return seen


@pytest.fixture
def force_config(tmp_path_factory, monkeypatch):
    """Makes calls of one shape use a config, as a user would: through a tuning table."""

    def write(target, mode, layout, m, n, k, config, experts=0):
        path = tmp_path_factory.mktemp("tuning") / "table.json"
        key = tuning.Key(target.backend, target.arch, mode, layout, n, k, next_power_of_two(m), experts)
        path.write_text(tune_table.dumps({key: config}))
        monkeypatch.setenv(tuning.VARIABLE, str(path))
        routine.forget()

    return write
