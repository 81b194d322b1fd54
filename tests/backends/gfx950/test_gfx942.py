"""MI300's machine code, which is the portable backend's. The interpreter refuses any access outside a tensor."""

import re

import pytest
import torch

import calls
import expert_layers as layers
import isa_report
import mxfp4_gemm
import oracle
import tune_table
from calls import FORMS, ragged
from mxfp4_gemm.backends import portable, tuning

from .cases import check, kernels, pinned_triton
from .device import MI300, mi300
from .errors import OutOfBounds, Race
from .matrix import E4M3_FNUZ, E5M2_FNUZ

DOCUMENTED_COUNT = 3923
FP8 = "_(fp8_bf8|bf8_fp8)"  # Triton may swap the operands


def in_fp8(runs):
    """Of each launch that multiplies, whether it does so in FP8."""
    return [bool(re.search(FP8, run.assembly)) for run in runs if "v_mfma" in run.assembly]


@pytest.mark.parametrize("mode, layout", [*FORMS, ("w4a8", "prepared")])
def test_each_product_and_layout(mode, layout):
    """On views with NaN all round them, in sizes that no tile divides."""
    x, data, scales = ragged(layout, 13)
    x[7, 45], scales[3, 2] = float("nan"), 255
    runs = check(mode, layout, x, data, scales, chip=mi300, place=calls.inset)
    assert "portable" in kernels(runs) and all("gfx942" in run.assembly for run in runs)


@pytest.mark.parametrize(
    "mode, dtype, m, height",
    [
        ("weight_only", torch.float16, 131, 160),
        ("w4a4", torch.bfloat16, 230, 128),
        ("w4a8", torch.float16, 161, 96),
    ],
    ids=str,
)
def test_many_rows(mode, dtype, m, height):
    runs = check(mode, "prepared", *calls.operands(m, 259, 288, dtype), chip=mi300, dtype=dtype, place=calls.inset)
    assert [run.launch.arguments["SPEC"].block_m for run in runs if "SPEC" in run.launch.arguments] == [height]
    assert in_fp8(runs) == [mode == "w4a8"]


@pytest.mark.parametrize("values, dtype", [(E4M3_FNUZ, torch.float8_e4m3fnuz), (E5M2_FNUZ, torch.float8_e5m2fnuz)])
def test_the_interpreter_reads_fp8_as_torch_does(values, dtype):
    expected = torch.arange(256, dtype=torch.uint8).view(dtype).double()
    torch.testing.assert_close(torch.from_numpy(values), expected, rtol=0, atol=0, equal_nan=True)


def _each_weight(lowest, highest):
    """Every code under every scale of a range, in each row. Blocks of zeros, of both signs, have any other scale."""
    _, data, _ = calls.operands(1, 16, 1024)
    scales = (lowest + torch.arange(32) * (highest - lowest) // 27).to(torch.uint8).repeat(16, 1)
    data[:, 28 * 16 :] &= 0x88
    scales[:, 28:] = torch.tensor([0, 1, 136, 254])
    return data, scales


def _picks(dtype):
    """A row for each block, which has one of its columns alone. So no weight hides behind a larger one."""
    return torch.eye(1024, dtype=dtype)[torch.arange(32) * 33]


@pytest.mark.parametrize(
    "mode, dtype, lowest, highest, multiplied_as",
    [
        ("weight_only", torch.bfloat16, 9, 135, "_bf16"),
        ("weight_only", torch.bfloat16, 2, 252, "_bf16"),
        ("weight_only", torch.float16, 104, 128, "_f16"),
        ("w4a8", torch.bfloat16, 108, 134, FP8),
        ("w4a8", torch.bfloat16, 64, 90, FP8),
        ("w4a8", torch.bfloat16, 107, 134, "_bf16"),
        ("w4a8", torch.bfloat16, 10, 20, "_bf16"),
        ("w4a8", torch.bfloat16, 230, 240, "_bf16"),
    ],
    ids=str,
)
def test_each_decode_is_exact_to_the_ends_of_its_scales(mode, dtype, lowest, highest, multiplied_as):
    x, (data, scales) = _picks(dtype), _each_weight(lowest, highest)
    with mi300() as runs:
        y = calls.multiply(mode, "prepared", x, data, scales)
    assert torch.equal(y.double(), x.double() @ oracle.dequantize(data, scales).T)
    assert any(re.search(rf"v_mfma_f32_16x16x\d+{multiplied_as} ", run.assembly) for run in runs)


@pytest.mark.parametrize("weights_scale", [64, 125, 134])
def test_fp8_takes_every_value_of_x_at_any_size(weights_scale):
    """Each e4m3 number and the ties between them. 448 is past e4m3fnuz's largest, and -0 is its NaN."""
    grid = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    row = torch.cat([grid, (grid[1:] + grid[:-1]) / 2, torch.tensor([1e-4, 1e-9, 1e-30])])
    powers = [power for power in (-125, -100, -50, 0, 50, 100, 119) if -110 < power + weights_scale - 127 < 120]
    x = (torch.cat([row, -row]) * 2.0 ** torch.tensor([*powers, *[0] * 10])[:13, None]).bfloat16()
    x[-1], x[-2, 5], x[-3, 300] = -0.0, torch.nan, -torch.inf
    data, scales = oracle.quantize(torch.eye(512) * 2.0 ** (weights_scale - 125))
    assert in_fp8(check("w4a8", "prepared", x, data, scales, chip=mi300)) == [True]


def test_split_k_with_a_bias_and_an_activation():
    (x, data, scales), bias = calls.operands(3, 70, 2080, torch.float16), torch.arange(70.0) - 30
    with mi300() as runs:
        y = mxfp4_gemm.matmul(x, mxfp4_gemm.prepare_weight(data, scales), bias=bias, activation="gelu")
    oracle.assert_close(y, *oracle.finish(*oracle.product(x, data, scales, False), bias, "gelu"))
    assert kernels(runs)[-1] == "reduce"


@pytest.mark.parametrize(
    "mode, layout, dtype",
    [
        ("weight_only", "prepared", torch.float16),
        ("w4a8", "prepared", torch.bfloat16),
        ("w4a4", "plain", torch.bfloat16),
    ],
    ids=str,
)
def test_the_passes_around_the_vendor_gemm(force_config, monkeypatch, mode, layout, dtype):
    """In two panels, of which the second overhangs the weights."""
    shape = 37, 1100, 160
    monkeypatch.setattr(portable.vendor_gemm, "_most_tiles", lambda problem: 5)
    force_config(MI300, mode, "plain", *shape, portable.Config(16, 64, 128, 1, 4, 2, library=True))
    runs = check(mode, layout, *calls.operands(*shape, dtype), chip=mi300, place=calls.inset)
    assert kernels(runs)[-4:] == ["expand_panel", "finish_panel"] * 2


def test_a_rotation_of_fp16():
    x, data, scales = calls.operands(20, 40, 256, torch.float16)
    # A signed permutation, so that the rotated values are exact.
    rotation = torch.eye(32, dtype=x.dtype).roll(5, 0) * (-1) ** torch.arange(32)
    options = {"quantize_input": True, "rotation": rotation}
    with mi300():
        y = mxfp4_gemm.matmul(x, mxfp4_gemm.prepare_weight(data, scales), **options)
    oracle.assert_close(y, *oracle.product(x, data, scales, **options))


@torch.no_grad()
def _layer(arguments, *tensors):
    with mi300():
        return mxfp4_gemm.Experts(**arguments)(*tensors)


@layers.every_product
def test_experts_under_any_routing(quantize_input):
    layers.check_routings(_layer, quantize_input, 70)


@pytest.mark.sweep
@pytest.mark.parametrize("quantize_input", [False, "fp8"])
@torch.no_grad()
def test_an_experts_last_tile_runs_at_a_height_that_fits(quantize_input):
    counts = torch.tensor([1, 33, 96, 97, 160, 161, 0, 300])
    arguments = layers.layer(experts=len(counts), hidden=160, inner=160, quantize_input=quantize_input)
    x, _, weights = layers.routed(arguments, int(counts.sum()), 1)

    def products(ids):
        with mi300() as runs:
            layers.agrees(lambda arguments, *given: mxfp4_gemm.Experts(**arguments)(*given), arguments, x, ids, weights)
        return [run for run in runs if "SPEC" in run.launch.arguments]

    ids = torch.arange(len(counts)).repeat_interleave(counts).flip(0)[:, None]
    tall, low = products(ids), products(ids.masked_fill(ids != 1, -1))
    assert in_fp8(tall) == [bool(quantize_input)] * 2
    assert all(0 < lower.instructions < 0.7 * taller.instructions for lower, taller in zip(low, tall, strict=True))


@pytest.mark.parametrize("quantize_input, dtype", [("fp8", torch.bfloat16), (True, torch.float16)])
def test_hidden_values_are_quantised_by_the_gate(quantize_input, dtype):
    layers.check_hidden_values(_layer, 8, quantize_input, dtype)


def test_experts_in_fp16_with_their_gradients():
    arguments = layers.layer(hidden=96, inner=64, **layers.GPT_OSS)
    with mi300():
        module = mxfp4_gemm.Experts(**arguments)
        layers.assert_gradients(module, module, arguments, *layers.routed(arguments, 30, 2, torch.float16, among=6))


@pytest.mark.parametrize(
    "pattern, replacement, fault",
    [("s_barrier", "s_nop 0", Race), (r"(_store_\w+ .*)", r"\1 offset:4", OutOfBounds)],
    ids=["no barriers", "stores one element on"],
)
def test_a_planted_fault_is_caught(pattern, replacement, fault):
    with pytest.raises(fault), mi300(lambda text: re.sub(pattern, replacement, text)):
        calls.multiply("weight_only", "prepared", *ragged("prepared", 13), place=calls.inset)


@pinned_triton
def test_the_count_at_a_real_size_does_not_rise(monkeypatch):
    monkeypatch.setattr(isa_report, "_WHOLE_GRID_PRODUCTS", 0)  # a sample has the longest wave too
    report = isa_report.measure(isa_report.SHAPES["gfx942"][0], "gfx942", "weight-only")
    assert 0 < report["busiest_simd"] <= DOCUMENTED_COUNT and not report["spills"]


@pytest.mark.parametrize("experts", [0, 4])
def test_a_tuning_table_may_ask_for_fp8_only_in_w4a8(tmp_path, experts):
    config, path = portable.Config(32, 128, 128, 1, 4, 2, fp8=True), tmp_path / "table.json"
    key = tuning.Key("portable", "gfx942", "w4a8", "plain", 256, 512, 64, experts)
    path.write_text(tune_table.dumps({key: config}))
    assert tuning.read(path) == {key: config}
    for other in key._replace(mode="weight_only"), key._replace(arch="gfx90a"):
        path.write_text(tune_table.dumps({other: config}))
        with pytest.raises(ValueError, match="fp8 needs MI300"):
            tuning.read(path)
