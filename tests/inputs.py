"""What every backend must do with x: W4A8, W4A4's roundings and rotations.

A check takes `run(x, data, scales, **options)`, which calls `matmul` on a backend and returns the result on the CPU.
`run.backend` is that backend's name.
"""

import pytest
import torch

import calls
import oracle

PRODUCTS = [False, True, "fp8"]


def identity(k, scale=127):
    data, _ = oracle.quantize(4 * torch.eye(k), "floor")
    return data, torch.full((k, k // 32), scale - 2, dtype=torch.uint8)


def agrees(run, x, data, scales, quantize_input, **options):
    y = run(x, data, scales, quantize_input=quantize_input, dtype=torch.float32, **options)
    chosen = {name: options[name] for name in ("input_rounding", "rotation") if name in options}
    expected, magnitude = oracle.product(x, data, scales, quantize_input, **chosen)
    oracle.assert_close(y, *oracle.allowed(expected, magnitude, quantize_input, run.backend))
    return y, expected


def every_value(dtype):
    """Rows of 128 that hold each finite value twice: among its neighbours, and below a largest value that is far off.

    The first column of a row is its largest.
    """
    values = torch.arange(1 << 16).to(torch.int16).view(dtype)
    values = values[values.isfinite()]
    values = values[values.abs().argsort(stable=True)]
    rows = torch.cat([values, values.new_zeros(-len(values) % 127)]).view(-1, 127)
    tops = rows.abs().amax(1, keepdim=True).float()
    above = (tops * 1.3 ** (torch.arange(len(rows))[:, None] * 7 % 53)).clamp(max=torch.finfo(dtype).max)
    return torch.cat([torch.cat([largest.to(dtype), rows], 1) for largest in (tops, above)])


def check_every_value(run, dtype, **options):
    """Each sum has one product, so it is exact. The weights are a half, because a value may round up to 2^128."""
    x = every_value(dtype)
    y = run(x, *identity(128, 126), quantize_input="fp8", dtype=torch.float32, **options)
    assert torch.equal(y.double(), oracle.to_fp8(x) / 2)


def check_special_rows(run, m, k, dtype, **options):
    """Outlier channels, a row of zeros, and rows whose NaN or infinity must reach all their results and no others."""
    x, data, scales = calls.operands(m, 131, k, dtype)
    x[:, [5, k // 2, k - 1]] *= 300
    x[0], x[1, 0], x[3, k - 1], x[4, k // 3] = 0, float("nan"), float("inf"), -float("inf")
    data[7] = 0
    y = run(x, data, scales, quantize_input="fp8", dtype=torch.float32, **options)
    expected, _ = oracle.product(x, data, scales, "fp8")
    assert not y[0].any() and y.isnan().sum(1).tolist() == [131 * (row in (1, 3, 4)) for row in range(m)]
    assert ((y - expected).norm(dim=1) <= 3e-3 * expected.norm(dim=1))[[2, *range(5, m)]].all()


def check_rounding(run, m, input_rounding):
    x, data, scales = calls.ragged("shuffled", m)
    y, _ = agrees(run, x, data, scales, True, input_rounding=input_rounding)
    assert (y - oracle.product(x, data, scales, True)[0]).norm() > 0.01 * y.norm()


def rotation_operands(m, k, side, dtype, rotation_dtype):
    """The matrix has no symmetry. The rotation's sums are exact in fp32, in any order, but not in x's type."""
    generator = torch.Generator().manual_seed(side)
    x = torch.randint(-127, 128, (m, k), generator=generator) * 2.0 ** -(torch.arange(m)[:, None] % 5)
    rotation = torch.randint(-31, 32, (side, side), generator=generator) / 256
    return x.to(dtype), *calls.operands(1, 80, k)[1:], rotation.to(rotation_dtype)


def check_rotation(run, m, k, side, quantize_input, dtype, rotation_dtype):
    *operands, rotation = rotation_operands(m, k, side, dtype, rotation_dtype)
    agrees(run, *operands, quantize_input, rotation=rotation.T.contiguous().T if m % 2 else rotation)


def check_all_bits_of_a_rotation_count(run, dtype, quantize_input):
    """Each result is the difference of two entries that agree in all but their last four bits of fp32."""
    x, rotation = torch.zeros(19, 128, dtype=dtype), torch.zeros(32, 32)
    x[:, 0::32], x[:, 1::32] = 1024, -1024
    rotation[1] = torch.linspace(1.1, 1.9, 32)
    rotation[0] = rotation[1] + torch.arange(32) % 13 * 2.0**-23
    y, expected = agrees(run, x, *identity(128), quantize_input, rotation=rotation)
    assert expected.any() and torch.equal(y.double(), expected)


def check_overflow_in_a_rotation(run, quantize_input):
    """In a row that a pass takes in several parts."""
    x, data, scales, rotation = rotation_operands(3, 16416, 32, torch.float16, torch.float32)
    x[1, -32:], rotation[:, 0] = 60000, 0.125
    y, _ = agrees(run, x, data, scales, quantize_input, rotation=rotation)
    assert y.isnan().sum(1).tolist() == [0, 80, 0]


BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
every_rotation = pytest.mark.parametrize(
    "m, k, side, quantize_input, dtype, rotation_dtype",
    [
        *((5, 1408, side, product, BF16, FP32) for side in (32, 128) for product in PRODUCTS),
        *((200, 1344, 64, product, FP16, FP16) for product in PRODUCTS),
        (5, 1312, 32, True, FP16, FP32),
        (200, 1312, 32, True, BF16, BF16),
        (200, 1408, 128, True, BF16, torch.float64),
        (3, 8224, 32, "fp8", BF16, FP16),
        (3, 32, 32, "fp8", FP16, BF16),
        (37, 1312, 41, "fp8", BF16, FP32),
        (37, 288, 288, True, FP16, FP32),
        (6, 96, 1, False, BF16, BF16),
        (6, 96, 16, True, BF16, FP32),
    ],
    ids=lambda value: str(value).removeprefix("torch."),
)
every_rounding = pytest.mark.parametrize("input_rounding", ["floor", "rceil", "ceil"])
both_halves = pytest.mark.parametrize("dtype", calls.HALVES)
