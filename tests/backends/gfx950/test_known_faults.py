"""Small inputs on which other MXFP4 libraries have failed, through the gfx950 machine code."""

import pytest
import torch

import calls
import mxfp4_gemm
import oracle
from calls import RAW_FORMS, multiply, ones, operands

from .cases import check
from .device import mi355x

every_form = pytest.mark.parametrize("mode, layout", RAW_FORMS)


@pytest.mark.parametrize("pair, scale, byte", [((2, -0.625), 126, 0xA6), ((0.5, 6), 127, 0x71)], ids=["tie", "order"])
def test_quantised_bytes(pair, scale, byte):
    with mi355x():
        data, scales = mxfp4_gemm.quantize(torch.tensor([*pair] + [0] * 30, dtype=torch.bfloat16))
    assert (scales.tolist(), data.tolist()) == ([scale], [byte] + [0] * 15)


@every_form
def test_the_tail_of_k_is_masked(mode, layout):
    with mi355x():
        assert (multiply(mode, layout, *ones(3, 48, 2880), place=calls.inset) == 2880).all()


@pytest.mark.parametrize("mode", ["w4a4", "prequantized", "weight_only"])
def test_padding_of_shuffled_scales_never_leaks(mode):
    check(mode, "shuffled", *operands(33, 48, 320))


def test_the_last_tile_reads_no_row_past_the_weights():
    (run,) = check("w4a4", "shuffled", *operands(4, 2112, 512), config={"BLOCK_SIZE_N": 128})
    assert run.workgroups == 17


def test_every_m_is_written_and_few_compile():
    with mi355x() as runs:
        for m in range(1, 129):
            assert (multiply("w4a4", "shuffled", *ones(m, 256, 512)) == 512).all()
    assert len({run.compiled.hash for run in runs}) <= 8  # one for each power of two


def test_bytes_are_not_confused_with_elements():
    with mi355x():
        w, w_scales = torch.full((512, 65536), 0x22, dtype=torch.uint8), torch.full((256, 8192), 127, dtype=torch.uint8)
        y = mxfp4_gemm.gemm_a16wfp4_preshuffle(torch.ones(32, 8192, dtype=torch.bfloat16), w, w_scales)
    assert (y == 8192).all()


def test_the_last_row_of_a_tensor_past_2_to_the_31_elements():
    """Only the grid's first and last workgroups run."""
    x = torch.empty(40960, 53248, dtype=torch.bfloat16)
    corner = x[-1:, -256:].copy_(operands(1, 1, 256)[0])
    with mi355x(most_workgroups=2):
        data, scales = mxfp4_gemm.quantize(x)
    expected_data, expected_scales = oracle.quantize(corner)
    assert torch.equal(data[-1:, -128:], expected_data) and torch.equal(scales[-1:, -8:], expected_scales)


def test_an_odd_shard():
    with mi355x():
        assert (multiply("w4a4", "plain", *ones(2, 130, 256)) == 256).all()


@every_form
def test_scale_0_is_not_zero(mode, layout):
    x, data, scales = ones(2, 32, 128)
    with mi355x():
        assert (multiply(mode, layout, x * 2.0**112, data, scales * 0) == 2.0**-8).all()


@every_form
def test_scale_255_is_nan_in_its_column_only(mode, layout):
    x, data, scales = ones(2, 32, 128)
    scales[5, 1] = 255
    with mi355x():
        y = multiply(mode, layout, x, data, scales)
    assert y[:, 5].isnan().all() and (y[:, torch.arange(32) != 5] == 128).all()


@every_form
def test_the_largest_fp16_does_not_overflow_on_the_way(mode, layout):
    x, data, scales = ones(2, 32, 128, torch.float16)
    with mi355x():
        y = multiply(mode, layout, x * 65504, data, scales - 30, dtype=torch.float16)
    assert (y == (65504 if mode == "weight_only" else 65536) * 128 * 2.0**-30).all()
