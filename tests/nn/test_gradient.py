"""The gradient of `matmul` and `Linear` in x and the bias, against float64."""

import pytest
import torch

import calls
import mxfp4_gemm as mx
import oracle
from model_kit import K, M, N, loaded_linear, random_weight
from mxfp4_gemm.backends import cpu
from mxfp4_gemm.ops import backward


def expected_gradients(x, data, scales, bias, incoming, quantize_input=False, activation=None):
    """For x and then the bias: the gradient, and the sum of its terms' magnitudes."""
    x, incoming = x.detach().cpu().flatten(0, -2), incoming.cpu().double().flatten(0, -2)
    size = incoming.abs()
    if activation:
        before = (oracle.product(x, data, scales, quantize_input)[0] + bias.detach().cpu()).requires_grad_()
        (incoming,) = torch.autograd.grad(oracle.ACTIVATIONS[activation](before), before, incoming)
        size = size.maximum(incoming.abs())  # only the square is much steeper than 1
    weight = oracle.dequantize(data, scales)
    return (incoming @ weight, size @ weight.abs()), (incoming.sum(0), size.sum(0))


def check(call, x, data, scales, bias, slack=1, **options):
    y = call(x.requires_grad_())
    incoming = torch.randn(y.shape).to(y)
    x_gradient, bias_gradient = torch.autograd.grad(y, (x, bias), incoming)
    for_x, for_bias = expected_gradients(x, data, scales, bias, incoming, **options)
    assert (x_gradient.shape, x_gradient.dtype, bias_gradient.dtype) == (x.shape, x.dtype, bias.dtype)
    oracle.assert_close(x_gradient.flatten(0, -2), for_x[0], slack * for_x[1])
    oracle.assert_close(bias_gradient, *for_bias)


@pytest.mark.parametrize("quantize_input", [False, True], ids=["weight-only", "straight-through"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_linear(place, quantize_input, compiled):
    layer, state = loaded_linear(place, quantize_input)
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    check(call, torch.randn(2, M // 2, K).to(place, torch.bfloat16), state["weight"], state["weight_scale"], layer.bias)


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_through_an_activation(activation, dtype, compiled):
    data, scales = random_weight(37, 96)
    weight, bias = mx.prepare_weight(data, scales), (3 * torch.randn(37)).requires_grad_()
    options = {"quantize_input": dtype == torch.float16, "activation": activation}

    def call(x):
        return mx.matmul(x, weight, bias=bias, **options)

    # For bf16, the activation's gradient is rounded to 8 bits before it meets the weights.
    slack = 16 if dtype == torch.bfloat16 else 1
    traced = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    check(traced, torch.randn(5, 96).to(dtype), data, scales, bias, slack, **options)


def test_weights_beyond_fp16s_range():
    data, scales = random_weight(N, K)
    scales -= 24
    x = torch.randn(M, K).half().requires_grad_()
    incoming = torch.randn(M, N) * 2.0**24
    mx.matmul(x, mx.prepare_weight(data, scales), dtype=torch.float32).backward(incoming)
    oracle.assert_close(x.grad, *expected_gradients(x, data, scales, None, incoming)[0])


@pytest.mark.parametrize("layout", ["plain", "shuffled"], indirect=True)
def test_from_each_layout_in_chunks(layout, monkeypatch):
    monkeypatch.setattr(cpu, "_CHUNK", 96)
    data, scales = random_weight(N, K)
    x, incoming = torch.randn(M, K).bfloat16().requires_grad_(), torch.randn(M, N).bfloat16()
    weight = mx.prepare_weight(data, scales)
    oracle.assert_close(
        backward.input_gradient(
            weight._kind, incoming, x.dtype, x.dtype, {"w": weight._data, "w_scales": weight._scales}
        ),
        *expected_gradients(x, data, scales, None, incoming)[0],
    )


@pytest.mark.parametrize(
    "m, n, k, dtype, nan_scale",
    [
        (3, 131, 352, torch.bfloat16, False),
        (40, 1000, 160, torch.float16, False),
        (90, 2056, 96, torch.bfloat16, True),
        (300, 200, 1184, torch.bfloat16, False),
        (2100, 1344, 2080, torch.bfloat16, False),
    ],
)
def test_odd_shapes_of_the_inputs_gradient(backend, monkeypatch, m, n, k, dtype, nan_scale):
    if backend.name != "cpu":
        monkeypatch.setattr("mxfp4_gemm.backends.transposed._PANEL_BYTES", 2 << 20)
    calls.check_input_gradient(backend.put, m, n, k, dtype, nan_scale)


@pytest.mark.parametrize("shape", [(0, K), (K,)])
def test_no_rows_and_a_vector(shape):
    layer, state = loaded_linear()
    x = torch.randn(shape).bfloat16().requires_grad_()
    layer(x).sum().backward()
    weight = oracle.dequantize(state["weight"], state["weight_scale"])
    oracle.assert_close(x.grad, weight.sum(0).expand(shape), weight.abs().sum(0).expand(shape))
    assert layer.bias.grad.tolist() == [x.numel() // K] * N


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_nothing_dequantised_is_saved(place, compiled):
    layer, _ = loaded_linear(place)
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    x = torch.randn(M, K).to(place, torch.bfloat16).requires_grad_()
    call(x)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        call(x)
    own = {tensor.data_ptr() for tensor in (*layer.buffers(), layer.bias)}
    assert layer.weight.data_ptr() in {tensor.data_ptr() for tensor in saved} <= own


def test_a_second_derivative_raises():
    layer, _ = loaded_linear()
    x = torch.randn(M, K).bfloat16().requires_grad_()
    (first,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="autograd formula|no gradient"):
        first.sum().backward()
