import pytest
import torch

from model_kit import DEVICES
from mxfp4_gemm import backends


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture(params=DEVICES)
def place(request):
    """Each kind of device that the machine has."""
    return request.param


@pytest.fixture(params=["plain", "grouped", "tiled"])
def arrangement(request, monkeypatch):
    """Makes the CPU store weights as each GPU does. It can't multiply by them, but everything else works."""
    monkeypatch.setattr(backends, "arrangement_for", lambda device: request.param)
    return request.param
