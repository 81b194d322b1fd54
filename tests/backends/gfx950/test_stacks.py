"""The machine code of grouped and batched GEMM against the oracle."""

import pytest
import torch

import calls
import mxfp4_gemm
import oracle
from calls import ROUTINGS, stack

from . import cases
from .device import mi355x

both_modes = pytest.mark.parametrize("quantize_input", [False, True])


def check(x, data, scales, offsets, ends, quantize_input, bias=None, activation=None):
    options = {"quantize_input": quantize_input, "bias": bias, "activation": activation, "dtype": torch.float32}
    with mi355x() as runs:
        weight = mxfp4_gemm.prepare_weight(data, scales)
        y = mxfp4_gemm.grouped_matmul(x, weight, torch.tensor(offsets, dtype=torch.int32), **options)
    oracle.assert_close(y, *oracle.grouped_product(x, data, scales, ends, quantize_input, bias, activation))
    return runs


@both_modes
@pytest.mark.parametrize("offsets, ends", ROUTINGS)
def test_any_routing(quantize_input, offsets, ends):
    check(*stack(70, 5, 48, 2880), offsets, ends, quantize_input)


@both_modes
def test_fp16_with_an_odd_n_a_bias_and_many_experts(quantize_input):
    ends, bias = [0] * 20 + [1] * 30 + [3] * 20, torch.arange(70.0 * 19).view(70, 19) - 600
    check(*stack(4, 70, 19, 96, torch.float16), ends, ends, quantize_input, bias, "silu")


def test_experts_with_x_quantised_in_a_pass_of_its_own():
    ends = [37, 37, 300]
    assert "quantize" in cases.kernels(check(*stack(301, 3, 4096, 1024), ends, ends, True))


def test_an_expert_with_no_rows_costs_no_weight_traffic():
    x, data, scales = stack(4, 8, 128, 512)
    one, four = (check(x, data, scales, ends, ends, True)[-1] for ends in ([0] * 7 + [4], [1, 2, 3] + [4] * 5))
    assert one.workgroups == four.workgroups and data[0].numel() <= one.bytes_loaded < 0.3 * four.bytes_loaded


@pytest.mark.parametrize("prequant, dtype", [(True, torch.bfloat16), (False, torch.bfloat16), (False, torch.float16)])
def test_a_batch_transposed_and_scaled(prequant, dtype):
    x, data, scales = stack(3 * 21, 3, 35, 2880, dtype)
    y = calls.inset(torch.full((23, 3, 35), 7.0))
    with mi355x():
        options = {"y": y, "transpose_bm": True, "prequant": prequant, "y_scale": torch.tensor([3.0])}
        mxfp4_gemm.batched_gemm_a16wfp4(x.view(3, 21, -1), calls.inset(data), scales, **options)
    expected, magnitude = oracle.grouped_product(x, data, scales, [21, 42, 63], prequant)
    oracle.assert_close(y[:21].transpose(0, 1).flatten(0, 1), expected / 3, magnitude / 3)
    assert (y[21:] == 7).all()


def test_a_batch_whose_matrices_are_past_32_bit_offsets():
    x, data, scales = stack(10, 2, 32, 256)
    with mi355x():
        y = mxfp4_gemm.batched_gemm_a16wfp4(x.view(2, 5, -1), cases.far_apart(data.flatten(1)).view(data.shape), scales)
    oracle.assert_close(y.flatten(0, 1), *oracle.grouped_product(x, data, scales, [5, 10], True))
