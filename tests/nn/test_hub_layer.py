"""`kernels.kernelize` puts the hub layer on a model's own module."""

import pytest
import torch
from torch import nn

import build
import mxfp4_gemm as mx
import oracle
from model_kit import K, M, N, assert_linear, library, loaded_linear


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
