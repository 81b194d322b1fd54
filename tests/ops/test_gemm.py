"""Every GEMM function against the oracle, on every backend."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import calls
import mxfp4_gemm
import oracle
from calls import check, multiply, operands, ragged

every_form = pytest.mark.parametrize("mode, layout", calls.FORMS)
raw_forms = pytest.mark.parametrize("mode, layout", calls.RAW_FORMS)


@every_form
@pytest.mark.parametrize("dtype", calls.HALVES)
def test_odd_shapes(backend, mode, layout, dtype):
    check(backend, mode, layout, *ragged(layout, dtype=dtype), dtype=dtype)


@every_form
def test_odd_shapes_at_their_smallest(backend, mode, layout):
    check(backend, mode, layout, *operands(1, *((16, 64) if layout == "shuffled" else (1, 32))))


@every_form
def test_odd_shapes_with_many_rows(backend, mode, layout):
    check(backend, mode, layout, *ragged(layout, 1301))


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(calls.FORMS), st.integers(1, 300), st.integers(1, 300), st.integers(1, 70))
def test_any_shape(backend, form, m, n, blocks):
    sizes = (-(-n // 16) * 16, -(-blocks // 2) * 64) if form[1] == "shuffled" else (n, 32 * blocks)
    check(backend, *form, *operands(m, *sizes))


@every_form
@pytest.mark.parametrize("m, n, k", [(0, 16, 64), (3, 0, 64), (3, 16, 0)])
def test_empty_operands(backend, mode, layout, m, n, k):
    y = multiply(mode, layout, *operands(m, n, k), device=backend.device)
    assert torch.equal(y.cpu(), torch.zeros(m, n))


@every_form
@pytest.mark.parametrize("place", [calls.inset, calls.misaligned, calls.column_major])
def test_odd_strides(backend, mode, layout, place):
    check(backend, mode, layout, *ragged(layout), place=place)


def test_odd_strides_of_the_scales_alone(backend):
    """vLLM passes column-major scales."""
    x, data, scales = operands(5, 128, 1024)
    for place in calls.column_major, calls.misaligned:
        y = mxfp4_gemm.gemm_a16wfp4(*backend.put(x, data), place(backend.put(scales)))
        oracle.assert_close(y, *oracle.product(x, data, scales, True))


@pytest.mark.parametrize("data_type", [torch.int8, torch.float4_e2m1fn_x2])
def test_typed_operands(backend, data_type):
    x, data, scales = ragged("plain")
    typed = backend.put(data).view(data_type), backend.put(scales).view(torch.float8_e8m0fnu)
    oracle.assert_close(mxfp4_gemm.gemm_a16wfp4(backend.put(x), *typed), *oracle.product(x, data, scales, True))


@every_form
def test_the_identity_returns_the_weights(backend, mode, layout):
    _, data, _ = operands(1, 256, 64)
    scales = torch.arange(256).clamp(2, 252).to(torch.uint8)[:, None].repeat(1, 2)
    y = multiply(mode, layout, torch.eye(64, dtype=torch.bfloat16), data, scales, device=backend.device)
    assert torch.equal(y.cpu().double(), oracle.dequantize(data, scales).T)


@every_form
def test_gaussian_data_is_accurate_and_repeats(backend, mode, layout):
    generator = torch.Generator().manual_seed(0)
    x, w = torch.randn(64, 8192, generator=generator).bfloat16(), torch.randn(128, 8192, generator=generator)
    data, scales = oracle.quantize(w * 0.02)
    function, arguments = calls.bind(mode, layout, x, data, scales, device=backend.device)
    y, expected = function(*arguments, dtype=torch.float32), oracle.product(x, data, scales, mode != "weight_only")[0]
    assert (y.cpu() - expected).norm() < 1e-5 * expected.norm()
    assert all(torch.equal(function(*arguments, dtype=torch.float32), y) for _ in range(3))


@pytest.mark.parametrize("layout", ["shuffled", "prepared"])
@pytest.mark.parametrize("scale", [90, 104, 127, 128, 160])
def test_fp16_keeps_all_its_bits(backend, layout, scale):
    """Scales 104 to 128 let prepared weights be fp16 too."""
    x = torch.arange(65536).to(torch.int16).view(torch.float16).nan_to_num(0, 0, 0).view(-1, 64)
    data, scales = oracle.quantize(torch.eye(64) * 4)
    y = multiply("weight_only", layout, x, data, torch.where(scales > 0, scale, scales), device=backend.device)
    assert torch.equal(y.cpu().double(), x.double() * 4 * 2.0 ** (scale - 127))


@every_form
def test_nan_and_infinity_in_x_reach_their_own_rows(backend, mode, layout):
    x, data, scales = ragged(layout)
    x[3, 1300], x[36, 0] = float("nan"), float("inf")
    assert check(backend, mode, layout, x, data, scales).isfinite().all(1).sum() == 35


@raw_forms
@pytest.mark.parametrize("place", [calls.misaligned, calls.column_major])
def test_odd_strides_of_a_taller_y(backend, mode, layout, place):
    x, data, scales = ragged(layout)
    y = place(torch.full((40, len(data)), 7.0, device=backend.device))
    assert check(backend, mode, layout, x, data, scales, y=y, dtype=torch.bfloat16) is y
    assert (y[37:] == 7).all()


def test_atomic_add_adds_into_y(backend):
    x, data, scales = ragged("plain")
    arguments, (expected, magnitude) = backend.put(x, data, scales), oracle.product(x, data, scales, True)
    oracle.assert_close(mxfp4_gemm.gemm_a16wfp4(*arguments, True, torch.float32), expected, magnitude)
    y = torch.full(expected.shape, 1000.0, device=backend.device)
    mxfp4_gemm.gemm_a16wfp4(*arguments, True, y=y, config={"NUM_KSPLIT": 1})
    mxfp4_gemm.gemm_afp4wfp4_pre_quant(*arguments, y=y, config={"NUM_KSPLIT": 2})
    oracle.assert_close(y, 1000 + 2 * expected, 2 * magnitude)


@pytest.mark.parametrize("mode, layout", calls.RAW_FORMS[1:])
def test_odd_shapes_split_into_partials(backend, mode, layout):
    x, data, scales = ragged(layout)
    y, config = torch.full((37, len(data)), 7.0, device=backend.device), {"NUM_KSPLIT": 3, "BLOCK_SIZE_M": 32}
    partials = multiply(mode, layout, x, data, scales, device=backend.device, y=y, config=config, skip_reduce=True)
    assert partials.shape == (3, *y.shape) and partials.dtype == torch.float32
    assert (y == 7).all() and config == {"NUM_KSPLIT": 3, "BLOCK_SIZE_M": 32}
    oracle.assert_close(mxfp4_gemm.splitk_reduce(partials), *oracle.product(x, data, scales, mode != "weight_only"))


def test_skip_reduce_finishes_what_is_not_split(backend):
    y = check(backend, "w4a4", "shuffled", *operands(4, 32, 512), config={"NUM_KSPLIT": 4}, skip_reduce=True)
    assert torch.equal(mxfp4_gemm.splitk_reduce(y, dtype=torch.float32), y)


@pytest.mark.parametrize("activation", [None, *oracle.ACTIVATIONS])
def test_splitk_reduce_sums_adds_and_activates(backend, activation):
    values = 3 * torch.randn(4, 5, 131, generator=torch.Generator().manual_seed(0))
    values[0, 0, :3] = torch.tensor([float("nan"), 1e4, -1e4])
    partials, bias = values[:3], values[3, 0].half()
    out = calls.inset(torch.zeros(5, 131, device=backend.device))
    result = mxfp4_gemm.splitk_reduce(backend.put(partials), bias=backend.put(bias), activation=activation, out=out)
    expected, magnitude = oracle.finish(partials.double().sum(0), partials.double().abs().sum(0), bias, activation)
    assert result is out
    oracle.assert_close(out, expected, magnitude / 256)


@pytest.mark.parametrize("shuffled, bias_shape", [(True, (144,)), (False, (36, 1)), (True, (36, 144))])
def test_gemm_a4w4(backend, shuffled, bias_shape):
    x, data, scales = ragged("shuffled", 36)
    x_data, x_scales = oracle.quantize(x)
    bias = torch.randn(bias_shape, generator=torch.Generator().manual_seed(0)) * 100
    arguments = backend.put(
        x_data.view(4, 9, -1),
        oracle.shuffle_weight(data) if shuffled else data,
        oracle.shuffle_scales(x_scales, fill=255),
        oracle.shuffle_scales(scales, fill=255),
        bias,
    )
    y = mxfp4_gemm.gemm_a4w4(*arguments, torch.float32, 0.5, -2.0, shuffled)
    expected, magnitude = oracle.finish(*(0.5 * part for part in oracle.product(x, data, scales, True)), -2 * bias)
    oracle.assert_close(y, expected.view(4, 9, 144), magnitude.view(4, 9, 144))


def test_the_name_that_vllm_calls():
    x, data, scales = operands(4, 32, 64)
    _, arguments = calls.bind("prequantized", "shuffled", x, data, scales)
    y = mxfp4_gemm.gemm_afp4wfp4_preshuffled_weight_scales(*arguments)
    oracle.assert_close(y, *oracle.product(x, data, scales, True))
