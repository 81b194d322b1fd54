"""W4A8, W4A4's roundings and rotations, on each backend of this machine."""

import pytest
import torch

import calls
import inputs
import mxfp4_gemm
import oracle
from inputs import PRODUCTS, both_halves, every_rotation, every_rounding


@pytest.fixture
def run(backend):
    def matmul(x, data, scales, rotation=None, **options):
        weight = mxfp4_gemm.prepare_weight(*backend.put(data, scales))
        rotation = None if rotation is None else backend.put(rotation)
        first, again = (mxfp4_gemm.matmul(backend.put(x), weight, rotation=rotation, **options) for _ in range(2))
        assert torch.equal(first.nan_to_num(), again.nan_to_num())  # the second call repeats the first's launches
        return first.cpu()

    matmul.backend = backend.name
    return matmul


def test_the_oracle_rounds_to_fp8_as_worked_by_hand():
    x = torch.tensor([[448, 17, 19, 2.0**-10, 3 * 2.0**-10], [450, 17, 19, 2.0**-8, -1.0], [-3.5, 0.1, 0, 0, 0]])
    expected = [[448, 16, 20, 0, 2.0**-8], [448, 16, 20, 2.0**-8, -1], [-3.5, 13 / 128, 0, 0, 0]]
    assert oracle.to_fp8(x).tolist() == expected


@both_halves
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_every_value_is_rounded_to_fp8_bit_for_bit(run, dtype, batch_invariant):
    inputs.check_every_value(run, dtype, batch_invariant=batch_invariant)


@both_halves
@pytest.mark.parametrize("m, k", [(7, 96), (7, 8288), (70, 1312), (300, 1312), (6, 40032), (140, 40032)])
def test_odd_shapes_of_w4a8_with_special_rows(run, m, k, dtype):
    inputs.check_special_rows(run, m, k, dtype)


@pytest.mark.parametrize("m, k", [(4, 4096), (300, 4096), (300, 32768), (300, 65536)])
def test_w4a8_on_gaussian_data(backend, run, m, k):
    generator, n = torch.Generator().manual_seed(k), 32 if backend.name == "cpu" else 256
    x = torch.randn(m, k, generator=generator).bfloat16()
    weights = oracle.quantize(torch.randn(n, k, generator=generator))
    expected, exact = (oracle.product(x, *weights, product)[0] for product in ("fp8", False))
    assert 0.02 < (expected - exact).norm() / exact.norm() < 0.03
    assert (run(x, *weights, quantize_input="fp8") - expected).norm() < 3e-3 * expected.norm()
    invariant = run(x, *weights, quantize_input="fp8", dtype=torch.float32, batch_invariant=True)
    assert (invariant - expected).norm() < 1e-5 * max(1, k / 8192) * expected.norm()


@pytest.mark.parametrize("span", [26, 27, 100])
def test_w4a8_keeps_weights_whose_scales_span_much(run, span):
    _, data, scales = calls.operands(1, 208, 320)
    scales[:], scales[:, 1::2] = 128, 128 - span
    y = run(3 * torch.eye(300, 320, dtype=torch.bfloat16), data, scales, quantize_input="fp8", dtype=torch.float32)
    assert torch.equal(y.double(), 3 * oracle.dequantize(data, scales).T[:300])


@pytest.mark.parametrize("x_power, w_power", [(110, -110), (-115, 115), (-50, -50), (50, 50)])
@pytest.mark.parametrize("m", [5, 300])
def test_w4a8_takes_rows_of_any_size(run, m, x_power, w_power):
    x, data, scales = calls.ragged("plain", m)
    x *= 2.0 ** (x_power + torch.arange(m)[:, None] % 9 - 4)
    inputs.agrees(run, x, data, (scales + (w_power + torch.arange(131)[:, None] % 9 - 4)).to(torch.uint8), "fp8")


@every_rounding
@pytest.mark.parametrize("m", [5, 300])
def test_each_rounding(run, m, input_rounding):
    inputs.check_rounding(run, m, input_rounding)


@every_rotation
def test_odd_shapes_with_a_rotation(run, m, k, side, quantize_input, dtype, rotation_dtype):
    inputs.check_rotation(run, m, k, side, quantize_input, dtype, rotation_dtype)


@both_halves
@pytest.mark.parametrize("quantize_input", PRODUCTS)
def test_all_bits_of_an_fp32_rotation_count(run, dtype, quantize_input):
    inputs.check_all_bits_of_a_rotation_count(run, dtype, quantize_input)


@pytest.mark.parametrize("quantize_input", PRODUCTS)
def test_a_nan_stays_in_its_row_through_a_rotation(run, quantize_input):
    x, data, scales, rotation = inputs.rotation_operands(5, 1408, 32, torch.bfloat16, torch.float32)
    x[2, 700] = float("nan")
    y, _ = inputs.agrees(run, x, data, scales, quantize_input, rotation=rotation)
    assert y.isnan().sum(1).tolist() == [0, 0, 80, 0, 0]


@pytest.mark.parametrize("side", [96, 32])
def test_rotated_runs_may_cross_the_parts_of_a_long_row(run, side):
    inputs.check_rotation(run, 2, 65568, side, "fp8", torch.bfloat16, torch.float32)


@pytest.mark.parametrize("quantize_input, side", [("fp8", 0), ("fp8", 32), (True, 64), (False, 96)])
def test_batch_invariant_rows_keep_their_bits(run, quantize_input, side):
    x, data, scales = calls.operands(600, 200, 2112)
    scales[:, ::3] -= 9
    rotation = torch.randn(side, side, generator=torch.Generator().manual_seed(0)) if side else None
    options = {"quantize_input": quantize_input, "rotation": rotation, "dtype": torch.float32, "batch_invariant": True}
    first, *others = (run(x[-m:], data, scales, **options)[-30:] for m in (600, 130, 30, 1))
    assert first.isfinite().all() and all(torch.equal(first[-len(rows) :], rows) for rows in others)


@pytest.mark.parametrize("quantize_input", PRODUCTS)
def test_each_new_m_of_a_size_class_with_a_rotation(backend, quantize_input):
    x, data, scales, rotation = inputs.rotation_operands(320, 1344, 64, torch.bfloat16, torch.float32)
    expected, magnitude = oracle.product(x, data, scales, quantize_input, rotation=rotation)
    weight, rotation = mxfp4_gemm.prepare_weight(*backend.put(data, scales)), backend.put(rotation)
    for m in (9, 16, 13, 310, 320, 305):
        y = mxfp4_gemm.matmul(backend.put(x[:m]), weight, quantize_input=quantize_input, rotation=rotation)
        oracle.assert_close(y, *oracle.allowed(expected[:m], magnitude[:m], quantize_input, backend.name))


@pytest.mark.parametrize("quantize_input", PRODUCTS)
@pytest.mark.parametrize("place", [calls.misaligned, calls.column_major])
def test_strides_bias_and_out_with_a_rotation(backend, place, quantize_input):
    x, data, scales, rotation = inputs.rotation_operands(36, 1312, 32, torch.bfloat16, torch.float32)
    weight, bias = mxfp4_gemm.prepare_weight(*backend.put(data, scales)), torch.arange(80.0)
    out = place(torch.zeros(4, 9, 80, device=backend.device))
    options = {"bias": backend.put(bias), "rotation": place(backend.put(rotation)), "activation": "relu", "out": out}
    mxfp4_gemm.matmul(place(backend.put(x.view(4, 9, -1))), weight, quantize_input=quantize_input, **options)
    product = oracle.allowed(
        *oracle.product(x, data, scales, quantize_input, rotation=rotation), quantize_input, backend.name
    )
    oracle.assert_close(out.reshape(36, 80), *oracle.finish(*product, bias, "relu"))


@pytest.mark.parametrize("quantize_input", [True, "fp8"])
@pytest.mark.parametrize("m", [5, 300])
def test_a_rotation_adds_no_launch_where_x_is_quantised(gpu, launches, m, quantize_input):
    x, data, scales = gpu.put(*calls.operands(m, 80, 1408))
    weight, counts = mxfp4_gemm.prepare_weight(data, scales), []
    for rotation in None, *(torch.eye(side, device=gpu.device) for side in (32, 64, 128)):
        launches.clear()
        mxfp4_gemm.matmul(x, weight, quantize_input=quantize_input, rotation=rotation)
        counts.append(len(launches))
    assert len(set(counts)) == 1 and counts[0]


@pytest.mark.parametrize("quantize_input", [True, "fp8"])
def test_a_rotation_that_overflows_fp16_gives_nan(run, quantize_input):
    inputs.check_overflow_in_a_rotation(run, quantize_input)


@pytest.mark.parametrize("options", [{"quantize_input": "fp8"}, {"quantize_input": True, "input_rounding": "floor"}])
@pytest.mark.parametrize("factor", [1, 9])
def test_odd_shapes_of_experts(backend, options, factor):
    x, data, scales = calls.stack(70 * factor, 5, 131, 1312)
    x[2], bias, ends = float("nan"), torch.arange(5 * 131.0).view(5, 131), [factor * end for end in (1, 18, 18, 53, 66)]
    weight = mxfp4_gemm.prepare_weight(*backend.put(data, scales))
    offsets = backend.put(torch.tensor(ends, dtype=torch.int32))
    y = mxfp4_gemm.grouped_matmul(backend.put(x), weight, offsets, bias=backend.put(bias), **options)
    product = oracle.grouped_product(x, data, scales, ends, bias=bias, **options)
    oracle.assert_close(y, *oracle.allowed(*product, options["quantize_input"], backend.name))


@pytest.mark.parametrize("quantize_input", PRODUCTS)
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_pass_through_a_rotation(backend, quantize_input, compiled):
    x, data, scales, rotation = inputs.rotation_operands(6, 192, 32, torch.float16, torch.float32)
    weight, upstream = mxfp4_gemm.prepare_weight(*backend.put(data, scales)), torch.linspace(-1, 1, 480).view(6, 80)

    def call(x, rotation):
        return mxfp4_gemm.matmul(x, weight, quantize_input=quantize_input, rotation=rotation, dtype=torch.float32)

    torch.compiler.reset()
    leaves = [tensor.clone().requires_grad_() for tensor in backend.put(x, rotation)]
    y = (torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager") if compiled else call)(*leaves)
    y.backward(backend.put(upstream))
    product = oracle.product(x, data, scales, quantize_input, rotation=rotation)
    oracle.assert_close(y.detach(), *oracle.allowed(*product, quantize_input, backend.name))
    exact = [tensor.double().requires_grad_() for tensor in (x, rotation)]
    ((exact[0].view(-1, 32) @ exact[1]).view(6, -1) @ oracle.dequantize(data, scales).T).backward(upstream.double())
    for leaf, expected in zip(leaves, exact, strict=True):
        assert (leaf.grad.cpu() - expected.grad).norm() < 1e-3 * expected.grad.norm()


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"quantize_input": "FP8"}, ValueError, "quantize_input is 'FP8'; expected False, True or 'fp8'"),
        ({"quantize_input": torch.float8_e4m3fn}, TypeError, "quantize_input is dtype"),
        ({"input_rounding": "floor"}, ValueError, "only quantize_input=True"),
        ({"quantize_input": "fp8", "input_rounding": "ceil"}, ValueError, "only quantize_input=True"),
        ({"quantize_input": True, "input_rounding": "up"}, ValueError, "input_rounding is 'up'"),
        ({"rotation": 32}, TypeError, "rotation is int"),
        ({"rotation": torch.eye(64)}, ValueError, r"rotation has shape \(64, 64\).*divides K, which is 96"),
        ({"rotation": torch.eye(32, 16)}, ValueError, r"expected \(B, B\)"),
        ({"rotation": torch.eye(0)}, ValueError, r"expected \(B, B\)"),
        ({"rotation": torch.ones(32)}, ValueError, r"expected \(B, B\)"),
        ({"rotation": torch.eye(32, dtype=torch.int8)}, TypeError, "rotation's dtype is torch.int8"),
        ({"rotation": torch.eye(32, device="meta")}, ValueError, "rotation is on meta"),
    ],
)
def test_a_bad_choice_is_refused_before_anything_is_written(options, error, message):
    x, data, scales = calls.ones(32, 32, 96)
    out = torch.zeros(32, 32)
    with pytest.raises(error, match=message):
        mxfp4_gemm.matmul(x, mxfp4_gemm.prepare_weight(data, scales), out=out, **options)
    assert not out.any()


@pytest.mark.parametrize("shape", [(32, 96), (2, 16, 96)])
def test_out_may_not_be_the_rotation(shape):
    (x, data, scales), rotation = calls.ones(32, 32, 96), torch.eye(32)
    with pytest.raises(ValueError, match="rotation"):
        weight = mxfp4_gemm.prepare_weight(data, scales)
        mxfp4_gemm.matmul(x.view(shape), weight, rotation=rotation, out=rotation.view(*shape[:-1], 32))


@pytest.mark.parametrize("m, n, k", [(0, 8, 64), (3, 0, 64), (3, 8, 0)])
def test_empty_operands(run, m, n, k):
    y = run(*calls.ones(m, n, k), quantize_input="fp8", rotation=torch.eye(32))
    assert y.shape == (m, n) and not y.any()
