"""Layers and models with W4A8, with W4A4's roundings and with rotations."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import inputs
import mxfp4_gemm as mx
import oracle
from model_kit import K, M, assert_same_state, error, library, llama, mlp, needs_gpu
from mxfp4_gemm import backends
from test_configs import CONFIGS, built, load_quietly, tensors
from test_gpt_oss import gpt_oss

CHOICES = [{}, {"quantize_input": "fp8"}, {"quantize_input": True, "input_rounding": "floor"}]
every_choice = pytest.mark.parametrize("choice", CHOICES, ids=["weight_only", "w4a8", "w4a4_floor"])
X, DATA, SCALES, ROTATION = inputs.rotation_operands(M, K, 32, torch.bfloat16, torch.float32)
BIAS = torch.linspace(-9, 9, len(DATA)).bfloat16()


def assert_right(y, choice, rotation=ROTATION):
    product = oracle.product(X, DATA, SCALES, **{"quantize_input": False} | choice, rotation=rotation)
    product = oracle.allowed(*product, choice.get("quantize_input"), backends.name_for(y.device))
    oracle.assert_close(y.detach(), *oracle.finish(*product, BIAS))


@every_choice
@pytest.mark.parametrize("rotation", [None, ROTATION], ids=["plain", "rotated"])
def test_from_packed_copies_saves_and_compiles(place, choice, rotation):
    given = [None if tensor is None else tensor.to(place, copy=True) for tensor in (DATA, SCALES, BIAS, rotation)]
    layer, x = mx.Linear.from_packed(*given[:3], rotation=given[3], **choice), X.to(place)
    for tensor in given[: 3 + (rotation is not None)]:
        tensor.zero_()
    state = {"weight": DATA, "weight_scale": SCALES, "bias": BIAS}
    assert_same_state(layer.state_dict(), state if rotation is None else state | {"input_rotation": rotation})
    assert ("rotation=32" in repr(layer)) == (rotation is not None) and all(map(repr(layer).count, choice))
    fresh = mx.Linear(K, len(DATA), **choice, device=place, dtype=torch.bfloat16)
    fresh.load_state_dict(layer.state_dict())
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for twin in layer, fresh, compiled, copy.deepcopy(layer).cpu().to(place), pickle.loads(pickle.dumps(layer)):
        assert_right(twin(x), choice, rotation)
        with torch.no_grad():
            assert_right(twin(x), choice, rotation)


def test_a_cast_leaves_the_rotation_exact(place):
    rotation = torch.randn(32, 32)
    layer = mx.Linear.from_packed(DATA, SCALES, BIAS, rotation=rotation).to(place, torch.float16)
    assert layer.bias.dtype == torch.float16 and torch.equal(layer.input_rotation, rotation.to(place))


@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_on_the_meta_device_takes_a_rotation(place, assign):
    state = mx.Linear.from_packed(DATA, SCALES, BIAS, rotation=ROTATION).to(place).state_dict()
    layer = mx.Linear(K, len(DATA), device="meta", dtype=torch.bfloat16)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (layer if assign else layer.to_empty(device=place)).load_state_dict(state, assign=assign)
    assert_right(layer(X.to(place)), {})


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"input_rotation": None}, "Missing key.*input_rotation"),
        ({"input_rotation": torch.eye(48)}, "input_rotation has shape"),
        ({"input_rotation": torch.eye(32, dtype=torch.int8)}, "input_rotation's dtype"),
        ({"input_rotation": torch.eye(32), "weight": DATA[:8]}, "size mismatch"),
    ],
)
def test_a_bad_state_leaves_the_rotation(changes, message):
    layer = mx.Linear.from_packed(DATA, SCALES, BIAS, rotation=ROTATION)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(
            {key: value for key, value in (layer.state_dict() | changes).items() if value is not None}
        )
    assert_right(layer(X), {})


@needs_gpu
@torch.no_grad()
def test_a_captured_graph_follows_a_reloaded_rotation():
    layer = mx.Linear.from_packed(DATA, SCALES, BIAS, quantize_input="fp8", rotation=torch.eye(32)).cuda()
    x, graph = X.cuda(), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
    layer.load_state_dict(layer.state_dict() | {"input_rotation": ROTATION})
    graph.replay()
    assert_right(y, {"quantize_input": "fp8"})
    with pytest.raises(RuntimeError, match="captured in a CUDA graph"):
        layer.load_state_dict(layer.state_dict() | {"input_rotation": torch.eye(64)})


@pytest.mark.parametrize(
    "arguments, options, kind, message",
    [
        ((DATA[None], SCALES[None]), {}, ValueError, r"expected \(N, K/2\)"),
        ((DATA.float(), SCALES), {}, TypeError, "looks unquantised"),
        ((DATA, SCALES.T), {}, ValueError, "transposed"),
        ((DATA, SCALES, BIAS[1:]), {}, ValueError, "bias has shape"),
        ((DATA, SCALES, True), {}, TypeError, "bias is bool"),
        ((DATA, SCALES), {"rotation": torch.eye(48)}, ValueError, "divides K"),
        ((DATA, SCALES), {"rotation": ROTATION.to("meta")}, ValueError, "rotation is on meta"),
        ((DATA, SCALES), {"input_rounding": "floor"}, ValueError, "only quantize_input=True"),
    ],
)
def test_from_packed_refuses_bad_arguments(arguments, options, kind, message):
    with pytest.raises(kind, match=message):
        mx.Linear.from_packed(*arguments, **options)


@pytest.mark.parametrize("side", [2, 32, 128])
def test_quantize_model_folds_a_hadamard_matrix(place, side):
    model = mlp()
    weight, bias = model.up.weight.detach().double(), model.up.bias.detach()
    layer = mx.quantize_model(model.to(place), rotation=side).up
    signs = [[(-1) ** (row & column).bit_count() for column in range(side)] for row in range(side)]
    rotation = (torch.tensor(signs).double() / side**0.5).float()
    assert torch.equal(layer.input_rotation.cpu(), rotation)
    assert torch.equal(layer.state_dict()["weight"].cpu(), oracle.quantize(oracle.rotate(weight, rotation).float())[0])
    x = torch.randn(M, K).bfloat16()
    assert error(layer(x.to(place)), x.double() @ weight.T + bias) < 0.2  # a wrong fold costs over 1


def test_a_layer_that_the_rotation_does_not_divide_goes_without():
    with pytest.warns(UserWarning, match="down is quantised without a rotation"):
        model = mx.quantize_model(mlp(), rotation=K)
    assert model.down.input_rotation is None and len(model.up.input_rotation) == K


@pytest.mark.parametrize("side, kind", [(48, ValueError), (0, ValueError), (True, TypeError), (ROTATION, TypeError)])
def test_quantize_model_refuses_a_bad_rotation(side, kind):
    model = mlp()
    with pytest.raises(kind, match="rotation is"):
        mx.quantize_model(model, rotation=side)
    assert type(model.up) is nn.Linear


@torch.no_grad()
@every_choice
def test_a_rotated_model_is_saved_and_loaded(choice, tmp_path):
    model, tokens = mx.quantize_model(llama(), rotation=32, **choice), torch.arange(M)[None]
    model.save_pretrained(tmp_path)
    again = load_quietly(built(tmp_path), tensors(tmp_path), **choice)
    assert torch.equal(again(tokens).logits, model(tokens).logits)
    hint = ", ".join(f"{name}={value!r}" for name, value in ({"quantize_input": False} | choice).items())
    with pytest.warns(UserWarning, match=f"asks for {hint}, but"):
        mx.load_quantized(built(tmp_path), tensors(tmp_path), quantize_input=True)

    # Loading into packed layers takes each rotation away, or brings it, with the weights that it belongs to.
    plain = mx.quantize_model(llama(), **choice)
    for source in plain, model:
        mx.load_quantized(again, source.state_dict(), **choice)
        assert torch.equal(again(tokens).logits, source(tokens).logits)


@pytest.mark.parametrize("name, choice", [("llmcompressor-w4a8", CHOICES[1]), ("autoround-w4a4", CHOICES[2])])
def test_a_writers_activations_have_a_product(name, choice):
    layer = load_quietly(built(quantization_config=CONFIGS[name]), tensors(), **choice).model.layers[0].mlp.up_proj
    assert all(getattr(layer, option) == value for option, value in choice.items())


@torch.no_grad()
def test_gpt_oss_experts_take_each_product():
    library("transformers")
    model, tokens = gpt_oss(), torch.arange(M)[None]
    exact, fp8, floor, even = (
        mx.quantize_model(copy.deepcopy(model), skip=("lm_head", "self_attn"), **choice)(tokens).logits
        for choice in (*CHOICES, {"quantize_input": True})
    )
    assert 0 < (fp8 - exact).norm() < (even - exact).norm() and not torch.equal(floor, even)


def test_the_hub_layer_reads_a_modules_choices():
    module = mx.layers.MXFP4Linear()
    vars(module).update(weight=DATA, weight_scale=SCALES, bias=BIAS, input_rotation=ROTATION, **CHOICES[2])
    assert_right(module(X), CHOICES[2])
