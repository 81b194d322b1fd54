"""`kernels.kernelize` puts the hub layer on a model's own module."""

import pytest
import torch
from torch import nn

import build
import expert_layers
import mxfp4_gemm as mx
import oracle
from model_kit import K, M, N, assert_linear, error, library, loaded_linear


class Packed(nn.Module):
    """What a model that has its own MXFP4 layer would hold."""

    kernel_layer_name = "MXFP4Linear"

    def __init__(self, state):
        super().__init__()
        self.weight = nn.Parameter(state["weight"], requires_grad=False)
        self.weight_scale = nn.Buffer(state["weight_scale"])
        self.bias = nn.Parameter(state["bias"])

    def forward(self, x):
        raise NotImplementedError("the hub layer was not swapped in")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build.build(tmp_path_factory.mktemp("hub") / "build")


@pytest.mark.parametrize("quantize_input", [False, True])
def test_kernelize(built, place, quantize_input):
    kernels = library("kernels")
    _, state = loaded_linear()
    model = nn.Sequential(Packed(state)).to(place)
    if quantize_input:
        model[0].quantize_input = True
    kind = "rocm" if place == "cuda" and torch.version.hip else place
    repository = kernels.LocalLayerRepository(built, layer_name="MXFP4Linear")
    with kernels.use_kernel_mapping({"MXFP4Linear": {kind: repository}}):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE, device=kind)

    x = torch.randn(M, K).to(place, torch.bfloat16).requires_grad_()
    weight = oracle.dequantize(state["weight"], state["weight_scale"])
    for call in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        y = call(x)
        assert_linear(y, x, state, quantize_input)
        (gradient,) = torch.autograd.grad(y.sum(), x)
        oracle.assert_close(gradient, weight.sum(0).expand(M, K), weight.abs().sum(0).expand(M, K))


def test_any_strides_and_dtypes(place):
    layer, state = loaded_linear(place)
    module = Packed(state).to(place)
    module.weight_scale = module.weight_scale.T.contiguous().T.view(torch.float8_e8m0fnu)
    x = torch.randn(M, K).to(place, torch.bfloat16)
    for holder in (module, layer):
        assert_linear(mx.layers.MXFP4Linear.forward(holder, x), x, state)


def test_a_float_layer_is_refused():
    with pytest.raises(TypeError, match="looks unquantised"):
        mx.layers.MXFP4Linear.forward(nn.Linear(K, N), torch.randn(M, K))


class PackedExperts(nn.Module):
    kernel_layer_name = "MXFP4Experts"

    def __init__(self, gate_up, down, gate_up_bias, down_bias, interleaved, **choices):
        super().__init__()
        vars(self).update(choices)
        for name, (data, scales), bias in ("gate_up_proj", gate_up, gate_up_bias), ("down_proj", down, down_bias):
            self.register_buffer(f"{name}_blocks", data.unflatten(2, (-1, 16)))
            self.register_buffer(f"{name}_scales", scales)
            self.register_buffer(f"{name}_bias", bias)

    def forward(self, x, ids, weights):
        raise NotImplementedError("the hub layer was not swapped in")


@pytest.mark.parametrize("choices", [expert_layers.GPT_OSS, {"interleaved": True, "quantize_input": "fp8"}], ids=str)
def test_kernelize_experts(built, place, choices):
    kernels, arguments = library("kernels"), expert_layers.layer(**choices)
    model, kind = (
        nn.Sequential(PackedExperts(**arguments)).to(place),
        "rocm" if place != "cpu" and torch.version.hip else place,
    )
    repository = kernels.LocalLayerRepository(built, layer_name="MXFP4Experts")
    with kernels.use_kernel_mapping({"MXFP4Experts": {kind: repository}}):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE, device=kind)

    x, ids, weights = expert_layers.routed(arguments, 9, 2)
    expected = oracle.experts(x, ids, weights, **arguments)
    for call in (model[0], torch.compile(model[0], fullgraph=True, backend="aot_eager")):
        y = call(x.to(place), ids.to(place), shares := weights.to(place).clone().requires_grad_())
        expert_layers.assert_close(y, expected, choices.get("quantize_input", False))
        # The result is linear in the weights.
        (gradient,) = torch.autograd.grad((y.float() * expected.to(y.device)).sum(), shares)
        assert error((gradient * shares).sum(1)[None], expected.square().sum(1)[None]) < 0.03


def test_experts_of_unequal_sizes_are_refused():
    arguments = expert_layers.layer(interleaved=True)
    module = PackedExperts(**arguments | {"down": expert_layers.layer(inner=32)["down"]})
    with pytest.raises(ValueError, match=r"gate_up_proj has weights of shape \(5, 320, 352\); expected \(5, 64, 352\)"):
        mx.layers.MXFP4Experts.forward(module, *expert_layers.routed(arguments, 9, 2))


@pytest.mark.parametrize("arch", ["sm_90", "gfx950", "gfx942"])
def test_each_gpu_plans_for_plain_experts(arch):
    offline, launches = pytest.importorskip("offline", exc_type=ImportError), []
    arguments = expert_layers.layer(**expert_layers.GPT_OSS)
    with offline.pretend(offline.target_named(arch), lambda *launch: launches.append(launch)):
        for tokens in 1, 300:
            mx.layers.MXFP4Experts.forward(PackedExperts(**arguments), *expert_layers.routed(arguments, tokens, 2))
    assert len(launches) >= 4
