"""examples/gpu_mode.py, on the task's own test shapes and types."""

import runpy
from pathlib import Path

import pytest
import torch

import oracle

EXAMPLE = Path(__file__).parents[2] / "examples" / "gpu_mode.py"


@pytest.mark.parametrize("device", ["cpu"] + ["cuda"] * torch.cuda.is_available())
@pytest.mark.parametrize(
    "m, n, k", [(8, 2112, 7168), (16, 3072, 1536), (64, 3072, 1536), (256, 2880, 512), (3, 48, 320)]
)
def test_custom_kernel(device, m, n, k):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(rows, k, generator=generator).bfloat16() for rows in (m, n))
    data, scales = oracle.quantize(b)
    # aiter leaves the scales' padding uninitialised. Here it is NaN.
    packed = data, oracle.shuffle_weight(data), oracle.shuffle_scales(scales, fill=255)
    types = torch.float4_e2m1fn_x2, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
    inputs = a.to(device), b.to(device), *(each.to(device).view(kind) for each, kind in zip(packed, types, strict=True))

    y = runpy.run_path(str(EXAMPLE))["custom_kernel"](inputs)

    expected, magnitude = oracle.product(a, data, scales, True)
    assert y.dtype == torch.bfloat16
    oracle.assert_close(y, expected, magnitude)
    torch.testing.assert_close(y.cpu().double(), expected, rtol=1e-2, atol=1e-2)  # the task's tolerance
