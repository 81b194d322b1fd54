"""The GEMM kernels' machine code against the oracle, through the public functions."""

import pytest
import torch

import calls
import mxfp4_gemm
import oracle
from calls import RAW_FORMS, operands, ragged
from mxfp4_gemm.backends.cdna4 import Config

from . import cases
from .cases import check, kernels
from .device import mi355x

HALVES = [torch.bfloat16, torch.float16]
every_form = pytest.mark.parametrize("mode, layout", RAW_FORMS)


@every_form
@pytest.mark.parametrize("dtype", HALVES)
def test_ragged_shapes(mode, layout, dtype):
    check(mode, layout, *ragged(layout, dtype=dtype), dtype=dtype)


@every_form
def test_the_smallest_shape(mode, layout):
    check(mode, layout, *operands(1, *((16, 64) if layout == "shuffled" else (1, 32))))


@every_form
def test_split_k_and_its_reduce(mode, layout):
    runs = check(mode, layout, *ragged(layout, 21), config={"NUM_KSPLIT": 3})
    assert kernels(runs) == ["cdna4", "reduce"] and runs[0].launch.grid[1] == 3


def test_each_partial_is_its_own_run_of_k():
    x, data, scales = ragged("shuffled", 21)
    with mi355x():
        partials = calls.multiply("w4a4", "shuffled", x, data, scales, config={"NUM_KSPLIT": 3}, skip_reduce=True)
    for partial, *parts in zip(partials, x.split(512, 1), data.split(256, 1), scales.split(16, 1), strict=True):
        oracle.assert_close(partial, *oracle.product(*parts, True))


@pytest.mark.parametrize("layout", ["plain", "shuffled"])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("config", [Config(16, 64, 512, 2, two_pass=True), Config(64, 64, 256, two_pass=True)])
def test_two_passes(force, layout, dtype, config):
    x, data, scales = ragged(layout, 70, dtype)
    x[69, 40] = float("nan")
    force("w4a4", layout, 70, len(data), x.shape[1], config)
    assert kernels(check("w4a4", layout, x, data, scales))[:2] == ["quantize", "cdna4"]


@every_form
@pytest.mark.parametrize("dtype", HALVES)
def test_nan_and_infinity_reach_their_own_rows_and_columns(mode, layout, dtype):
    x, data, scales = ragged(layout, dtype=dtype)
    x[1, 0], x[7, 45], x[20, 1311], x[36, 700] = float("nan"), float("inf"), -float("inf"), -float("nan")
    scales[3, 2] = scales[-1, -1] = 255
    expected, _ = oracle.product(x, data, scales, mode != "weight_only")
    assert expected.isfinite().sum() == (len(x) - 4) * (len(data) - 2)
    check(mode, layout, x, data, scales, dtype=dtype)


@every_form
def test_identity_returns_the_weights_at_every_scale(mode, layout):
    _, data, _ = operands(1, 256, 64)
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 2)
    scales[255] = 127
    data[253:255] &= 0xBB  # up to 1.5, which stays finite at the largest scales
    with mi355x():
        y = calls.multiply(mode, layout, torch.eye(64, dtype=torch.bfloat16), data, scales)
    assert torch.equal(y.double(), oracle.dequantize(data, scales).T)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_value_through_the_fused_quantiser(dtype):
    """Identity weights read the quantised x back. Neighbours share a block first, and then strangers."""
    values = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(dtype)
    values = values.masked_fill(~values.isfinite() | (values.float().abs() >= 2.0**127), 0)
    x = torch.cat([values.view(-1, 128), values.view(32, -1).T.reshape(-1, 128), values.view(8, -1).T.reshape(-1, 128)])
    data, scales = oracle.quantize(torch.eye(128))
    with mi355x() as runs:
        y = calls.multiply("w4a4", "plain", x, data, scales)
    assert kernels(runs) == ["cdna4"]
    assert torch.equal(y.double(), oracle.dequantize(*oracle.quantize(x)))


def test_weight_only_keeps_every_bit_of_fp16():
    values = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(torch.float16)
    x = values.masked_fill(~values.isfinite(), 0).view(-1, 128)
    with mi355x():
        y = calls.multiply("weight_only", "shuffled", x, *oracle.quantize(torch.eye(128)))
    assert torch.equal(y, x.float())


def test_weight_only_decodes_in_hardware_and_expands_nothing():
    runs = check("weight_only", "shuffled", *operands(16, 128, 512))
    assert kernels(runs) == ["cdna4"] and "v_cvt_scalef32_pk_bf16_fp4" in runs[0].assembly


@every_form
@pytest.mark.parametrize("place", [calls.inset, calls.misaligned, calls.column_major])
def test_strided_operands_and_output(mode, layout, place):
    x, data, scales = operands(33, 80, 576)
    y = place(torch.full((35, 80), 3.0))
    check(mode, layout, x, data, scales, place=place, y=y)
    assert (y[33:] == 3).all()


@every_form
def test_storage_over_2_gib(mode, layout):
    """Triton compiles another binary for it, with global loads in place of buffer loads."""
    x, data, scales = ragged(layout)
    y = cases.in_huge_storage(torch.full((len(x), len(data)), float("nan")))
    runs = check(mode, layout, x, data, scales, place=cases.in_huge_storage, y=y, config={"NUM_KSPLIT": 1})
    assert "global_load" in runs[0].assembly and "buffer_load" not in runs[0].assembly


@every_form
def test_elements_more_than_2_to_the_31_apart(mode, layout):
    y = cases.far_apart(torch.full((65, 80), float("nan"), dtype=torch.float16))
    check(mode, layout, *operands(65, 80, 576), place=cases.far_apart, y=y)


@pytest.mark.parametrize("m", [97, 128, 200])
def test_a_grid_larger_than_the_chip_covers_every_tile(force, m):
    """The order by XCD and by group, where 8 doesn't divide the programs or the group the rows."""
    force("w4a4", "plain", m, 290, 128, Config(8, 16, 128, warps=2, group=3))
    (run,) = check("w4a4", "plain", *operands(m, 290, 128))
    assert run.workgroups == -(-m // 8) * 19


@pytest.mark.parametrize("config", [None, {"NUM_KSPLIT": 2}])
def test_atomic_add_adds_to_y(config):
    x, data, scales = ragged("plain", 5)
    before = torch.randn(5, len(data))
    with mi355x():
        y = mxfp4_gemm.gemm_afp4wfp4_pre_quant(x, data, scales, y=before.clone(), config=config)
    expected, magnitude = oracle.product(x, data, scales, True)
    oracle.assert_close(y, expected + before, magnitude)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("place", [torch.clone, calls.inset])
def test_gemm_a4w4(shuffled, place):
    """A shuffled group spans several rows of these tensors, so a slice has gaps inside each group."""
    x, data, scales = operands(19, 80, 576)
    (a, a_scales), bias = oracle.quantize(x), torch.randn(80)
    b = oracle.shuffle_weight(data) if shuffled else data
    arguments = map(place, (a, b, calls.shuffled_scales(a_scales), calls.shuffled_scales(scales)))
    with mi355x():
        y = mxfp4_gemm.gemm_a4w4(*arguments, bias, torch.float32, 0.5, -2.0, shuffled)
    expected, magnitude = oracle.product(x, data, scales, True)
    oracle.assert_close(y, 0.5 * expected - 2 * bias, magnitude)


@pytest.mark.parametrize("mode", ["w4a4", "prequantized", "weight_only"])
def test_hints_are_followed(mode):
    config = {
        "BLOCK_SIZE_M": 32,
        "BLOCK_SIZE_N": 64,
        "BLOCK_SIZE_K": 256,
        "GROUP_SIZE_M": 2,
        "SPLITK_BLOCK_SIZE": 768,
        "num_warps": 2,
        "num_stages": 1,
        "waves_per_eu": 1,
        "matrix_instr_nonkdim": 32,
        "cache_modifier": ".cg",
        "kpack": 2,
    }
    run, _ = check(mode, "shuffled", *ragged("shuffled", 45), config=config)
    options = run.compiled.metadata
    assert run.launch.grid == (2 * 3, 2, 1) and run.launch.arguments["GROUP"] == 2
    assert (options.num_warps, options.num_stages, options.waves_per_eu) == (2, 1, 1)
    assert "_32x32x" in run.assembly and " nt" in run.assembly


def test_illegal_hints_are_dropped_and_the_rest_kept():
    config = {"BLOCK_SIZE_M": 48, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 1024, "num_warps": 3, "NUM_KSPLIT": 3}
    run, _ = check("w4a4", "shuffled", *ragged("shuffled", 3), config=config)
    assert run.launch.grid == (5, 3, 1)
