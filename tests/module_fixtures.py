"""Fixtures for the tests of layers, checkpoints and models."""

import pytest
import torch

from model_kit import DEVICES
from mxfp4_gemm import backends
from mxfp4_gemm.formats.prepared import BY_NAME


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture(params=DEVICES)
def place(request):
    """Each kind of device that the machine has."""
    return request.param


@pytest.fixture(params=BY_NAME)
def layout(request, monkeypatch):
    """Makes the CPU store weights as each GPU does. It can't multiply by them, but everything else works."""
    monkeypatch.setattr(backends, "layout_for", lambda device: BY_NAME[request.param])
    return request.param
