"""The quick subset, run against a build that `kernels` loads, on the GPU when there is one.

kernel-builder's `ci-test` collects this file alone. It may import only pytest, torch, kernels and main_job.
"""

import os
from pathlib import Path

import pytest
import torch

from main_job import check_gemm

pytestmark = pytest.mark.kernels_ci

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    kernels = pytest.importorskip("kernels")
    # The builder names its build as "repo-id=folder". The repo-id is the owner's to choose.
    if override := os.environ.get("LOCAL_KERNELS"):
        return kernels.get_local_kernel(Path(override.partition("=")[2]))
    import build

    return build.load(tmp_path_factory.mktemp("build"))


def test_quantize_gives_the_formats_bytes(built):
    x = torch.zeros(1, 32, dtype=torch.bfloat16)
    x[0, :8] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    data, scales = built.quantize(x.to(DEVICE))

    assert scales.tolist() == [[127]]
    assert data.tolist() == [[0x07, 0x22, 0x44, 0x66] + [0] * 12]
    assert built.dequantize(data, scales).tolist() == [[6, 0, 1, 1, 2, 2, 4, 4] + [0] * 24]


@pytest.mark.parametrize(("shape", "dtype"), [((5, 100, 352), torch.bfloat16), ((70, 64, 512), torch.float16)])
def test_gemm(built, shape, dtype):
    check_gemm(built, DEVICE, shape=shape, dtype=dtype)


def test_gemm_preshuffle(built):
    check_gemm(built, DEVICE, shape=(16, 128, 512), preshuffled=True)


def test_split_k(built):
    def split(gemm):
        def call(*operands):
            partials = gemm(*operands, config={"NUM_KSPLIT": 2}, skip_reduce=True)
            assert partials.shape == (2, 16, 128)
            return built.splitk_reduce(partials)

        return call

    check_gemm(built, DEVICE, shape=(16, 128, 2048), preshuffled=True, wrap=split)


def test_the_registered_op_traces_in_one_graph(built):
    check_gemm(built, DEVICE, wrap=torch.compile(fullgraph=True, backend="aot_eager"))


def test_a_bad_argument_is_refused(built):
    data, scales = built.quantize(torch.ones(16, 64, device=DEVICE))
    with pytest.raises(ValueError):
        built.gemm_a16wfp4(torch.ones(1, 32, dtype=torch.bfloat16, device=DEVICE), data, scales)
