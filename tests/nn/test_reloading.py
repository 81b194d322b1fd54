"""New weights go to the old addresses, so a captured CUDA graph computes with them, or they are refused."""

import copy

import pytest
import torch
from torch import nn

import mxfp4_gemm as mx
import oracle
from model_kit import K, M, N, assert_linear, assert_same_state, error, loaded_linear, needs_gpu
from mxfp4_gemm.runtime import graphs
from test_gpt_oss import EXPERTS, checkpoint, expected_output, gpt_oss, routed

CAPTURED = "has been captured in a CUDA graph"
LOADERS = pytest.mark.parametrize("load", [nn.Module.load_state_dict, mx.load_quantized], ids=["torch", "ours"])
ROWS, SPREADS = (M, 2048), (16, 1e-6)


def places(model):
    tensors = (*model.buffers(), *model.parameters())
    return list(model.modules()), [(id(tensor), tensor.data_ptr()) for tensor in tensors]


def in_a_model(state):
    return {f"0.{key}": value for key, value in state.items()}


def other_weights(state, shift=0):
    """The same scales need the same kernels, and those times 2^40 need others."""
    return {
        key: value + shift
        if key.endswith(("_scale", "_scales"))
        else -value
        if value.is_floating_point()
        else value ^ 0x88
        for key, value in state.items()
    }


@LOADERS
@pytest.mark.parametrize("shift", [0, 40])
@pytest.mark.parametrize("kind", ["linear", "experts"])
def test_loading_keeps_every_address(layout, load, shift, kind):
    if kind == "linear":
        layer, state = loaded_linear()
        model, state = nn.Sequential(layer), in_a_model(state)
    else:
        model = mx.load_quantized(gpt_oss(), state := checkpoint())
    before, state = places(model), other_weights(state, shift)
    load(model, state)
    assert places(model) == before
    assert_same_state(model.state_dict(), state)


def test_reset_parameters_keeps_every_address(layout):
    layer, state = loaded_linear()
    state = other_weights(state, 40)
    layer = layer.to("meta").to_empty(device="cpu")
    layer.load_state_dict(state)
    before = places(layer)
    layer.reset_parameters()
    assert places(layer) == before
    assert oracle.dequantize(*mx.read_weights(layer.state_dict())[""]).abs().max() <= K**-0.5


@pytest.mark.parametrize("way", ["assign", "load_quantized", "to_empty", "shards"])
def test_a_first_load_takes_weights_that_are_not_ordinary(layout, way):
    state = in_a_model(other_weights(loaded_linear()[1], 40))
    model = nn.Sequential(mx.Linear(K, N, device="meta", dtype=torch.bfloat16))
    if way == "assign":
        model.load_state_dict(state, assign=True)
    elif way == "load_quantized":
        mx.load_quantized(model, state)
    else:
        model.to_empty(device="cpu")
        for shard in [state] if way == "to_empty" else [{key: value} for key, value in state.items()]:
            model.load_state_dict(shard, strict=False)
    assert_same_state(model.state_dict(), state)


def test_a_layer_that_was_packed_in_inference_mode_loads_outside_it():
    with torch.inference_mode():
        model = nn.Sequential(mx.Linear(K, N, bias=False))
    state = {key: value for key, value in in_a_model(loaded_linear()[1]).items() if key != "0.bias"}
    assert_same_state(mx.load_quantized(model, state).state_dict(), state)


def capture(module, *inputs):
    module(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = module(*inputs)
    return graph, y


def on_a_gpu(test):
    for mark in (
        needs_gpu,
        pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"]),
        pytest.mark.parametrize("quantize_input", [False, True], ids=["weight-only", "w4a4"]),
        pytest.mark.parametrize("rows", ROWS),
    ):
        test = mark(test)
    return test


def loaders(quantize_input):
    return nn.Module.load_state_dict, lambda model, state: mx.load_quantized(
        model, state, quantize_input=quantize_input
    )


@on_a_gpu
@torch.no_grad()
def test_a_captured_linear_follows_its_weights(rows, quantize_input, dtype):
    model = nn.Sequential(loaded_linear("cuda", quantize_input)[0])
    x = torch.randn(rows, K).to("cuda", dtype)
    graph, y = capture(model, x)
    for load in loaders(quantize_input):
        for spread in SPREADS:
            data, scales = oracle.quantize(spread * torch.randn(N, K))
            state = {"weight": data, "weight_scale": scales, "bias": (spread * torch.randn(N)).bfloat16()}
            load(model, in_a_model(state))
            graph.replay()
            assert_linear(y, x, state, quantize_input)


def experts_of_spread(state, projection, spread):
    """One projection at a time, so that the hidden values stay within fp16's normal range."""
    name = f"model.layers.0.mlp.experts.{projection}"
    _, n, blocks, _ = state[f"{name}_blocks"].shape
    data, scales = oracle.quantize(spread * torch.randn(EXPERTS, n, 32 * blocks))
    bias = (spread * torch.randn(EXPERTS, n)).bfloat16()
    return state | {f"{name}_blocks": data.unflatten(-1, (blocks, 16)), f"{name}_scales": scales, f"{name}_bias": bias}


@on_a_gpu
@torch.no_grad()
def test_captured_experts_follow_their_weights(rows, quantize_input, dtype):
    first = checkpoint()
    first["model.layers.0.mlp.experts.down_proj_bias"].zero_()  # it would hide tiny products
    model = mx.load_quantized(gpt_oss().cuda(), first, quantize_input=quantize_input)
    x, indices, weights = routed(rows, "cuda")
    x, shares = x.to(dtype), weights.clone()
    graph, y = capture(model.model.layers[0].mlp.experts, x, indices, shares)
    cases = ("gate_up_proj", 16, 1), ("down_proj", 16, 1), ("down_proj", 1e-6, 2**16)
    for load, (projection, spread, factor) in zip(2 * loaders(quantize_input), cases, strict=False):
        state = experts_of_spread(first, projection, spread)
        load(model, state)
        shares.copy_(factor * weights)  # which lifts tiny results above fp16's subnormals
        graph.replay()
        expected = expected_output(state, x, indices, shares, quantize_input)
        # Over all rows: in a few of thousands, a hidden value that rounds the other way moves by a whole MXFP4 step.
        assert error(y.view(1, -1), expected.view(1, -1)) < (0.03 if quantize_input else 0.004)


def as_if_captured(model):
    for layer in model.modules():
        if isinstance(layer, mx.Linear | mx.Experts):
            graphs.note_capture({"w": next(layer.buffers())})
    return model


@LOADERS
@pytest.mark.parametrize("layout", ["tiled", "tiled128"], indirect=True)
@pytest.mark.parametrize("kind", ["linear", "experts"])
def test_a_captured_layer_takes_only_weights_for_its_kernels(layout, load, kind):
    if kind == "linear":
        layer, state = loaded_linear()
        model, state = nn.Sequential(layer), in_a_model(state)
    else:
        model = mx.load_quantized(gpt_oss(), state := checkpoint())
    load(as_if_captured(model), state := other_weights(state))
    packed = {key: value for key, value in state.items() if kind == "linear" or ".experts." in key}
    with pytest.raises((RuntimeError, ValueError), match=f"{CAPTURED}.*not ordinary"):
        load(model, state | other_weights(packed, 40))
    assert_same_state(model.state_dict(), state)
    load(twin := copy.deepcopy(model), state := state | other_weights(packed, 40))
    assert_same_state(twin.state_dict(), state)


@pytest.mark.parametrize(
    "change, reason",
    [
        (lambda model, state: mx.load_quantized(model, state, quantize_input=True), "product"),
        (lambda model, state: model.load_state_dict(state, assign=True), "addresses"),
        (lambda model, state: model.load_state_dict(state | {"0.input_rotation": torch.eye(32)}), "rotation"),
    ],
)
def test_a_captured_layer_keeps_its_product_addresses_and_rotation(change, reason):
    layer, state = loaded_linear()
    model = as_if_captured(nn.Sequential(layer))
    with pytest.raises((RuntimeError, ValueError), match=f"{CAPTURED}.*{reason}"):
        change(model, in_a_model(other_weights(state)))
    assert_same_state(layer.state_dict(), state)
    assert layer.quantize_input is False


@needs_gpu
@torch.no_grad()
@pytest.mark.parametrize("wrap", [lambda layer: layer, torch.compile], ids=["eager", "compiled"])
def test_a_real_capture_is_noticed_and_moving_the_layer_is_the_way_out(wrap):
    (layer, state), x = loaded_linear("cuda"), torch.randn(M, K).to("cuda", torch.bfloat16)
    graph, y = capture(wrap(layer), x)
    with pytest.raises(RuntimeError, match=CAPTURED):
        layer.load_state_dict(unusual := other_weights(state, 40))
    graph.replay()
    assert_linear(y, x, state)
    layer.cpu().load_state_dict(unusual)
    assert_linear(layer.cuda()(x), x, unusual)
