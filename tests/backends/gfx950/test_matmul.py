"""`matmul` with weights that are prepared for gfx950, through the machine code."""

import pytest
import torch
import torch.nn.functional as F

import mxfp4_gemm
import oracle
from calls import operands

from .cases import kernels
from .device import mi355x

both_products = pytest.mark.parametrize("quantize_input", [False, True], ids=["weight_only", "w4a4"])


def matmul(x, data, scales, **options):
    with mi355x() as runs:
        return mxfp4_gemm.matmul(x, mxfp4_gemm.prepare_weight(data, scales), **options), runs


@both_products
@pytest.mark.parametrize(
    "n, k, dtype, layout",
    [
        (144, 1344, torch.bfloat16, "shuffled"),
        (144, 1344, torch.float16, "shuffled"),
        (131, 1344, torch.bfloat16, "plain"),
        (144, 1312, torch.float16, "plain"),
    ],
)
def test_weights_are_shuffled_where_their_shape_allows(quantize_input, n, k, dtype, layout):
    x, data, scales = operands(21, n, k, dtype)
    scales[5, 3], scales[n - 1, 0] = 255, 0
    y, runs = matmul(x.view(3, 7, k), data, scales, quantize_input=quantize_input)
    (loop,) = (run.launch.arguments["LOOP"] for run in runs if kernels([run]) == ["cdna4"])
    assert (loop.w.layout, loop.w_scales.layout, y.shape, y.dtype) == (layout, layout, (3, 7, n), dtype)
    oracle.assert_close(y.view(21, n), *oracle.product(x, data, scales, quantize_input))


@both_products
@pytest.mark.parametrize("k, activation, launches", [(320, "gelu", ["cdna4"]), (8192, "silu", ["cdna4", "reduce"])])
def test_bias_and_activation_come_once_after_the_whole_sum(quantize_input, k, activation, launches):
    x, data, scales = operands(5, 80, k)
    scales -= 5  # sums of about one, where the activations bend
    bias = torch.linspace(-2, 2, 80).bfloat16()
    y, runs = matmul(
        x, data, scales, quantize_input=quantize_input, bias=bias, activation=activation, dtype=torch.float32
    )
    assert kernels(runs) == launches
    expected = getattr(F, activation)(oracle.product(x, data, scales, quantize_input)[0] + bias)
    torch.testing.assert_close(y.double(), expected, rtol=1e-5, atol=1e-5)


@both_products
def test_a_batch_invariant_row_has_the_same_bits_in_any_batch(quantize_input):
    x, data, scales = operands(257, 48, 4096)
    # Scales this far apart make the fp32 sums round, so that their order shows.
    scales -= torch.randint(0, 24, scales.shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))

    def last_rows(batch_invariant):
        options = {"quantize_input": quantize_input, "dtype": torch.float32, "batch_invariant": batch_invariant}
        return [matmul(x[-m:], data, scales, **options)[0][-1:] for m in (1, 33, 257)]

    first, *others = last_rows(True)
    oracle.assert_close(first, *oracle.product(x[-1:], data, scales, quantize_input))
    assert all(torch.equal(first, row) for row in others)
    assert not all(torch.equal(first, row) for row in last_rows(False))
