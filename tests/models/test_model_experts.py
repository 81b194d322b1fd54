"""Every model that uses transformers' experts interface gets packed experts, which compute what its own did."""

import copy
import pickle

import pytest
import torch
from torch import nn

import mxfp4_gemm as mx
import oracle
from model_kit import assert_same_state, error, library, tiny

E, H, I, TOKENS, TOP_K = 4, 64, 32, 9, 2  # noqa: E741


def clamped_late(self, sums):
    gate, up = sums.chunk(2, -1)
    return self.act_fn(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)


def clamped_early(self, sums):
    gate, up = sums.chunk(2, -1)
    return self.act_fn(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)


def soft_capped(self, sums):
    gate, up = sums.chunk(2, -1)
    return self.limit * (gate / self.limit).tanh() * gate.sigmoid() * self.up_cap * (up / self.up_cap).tanh()


class ReLUSquared(nn.Module):
    def forward(self, sums):
        return sums.relu() ** 2


def as_gpt_oss(self, sums):
    gate, up = sums[..., ::2].clamp(max=self.limit), sums[..., 1::2].clamp(-self.limit, self.limit)
    return gate * torch.sigmoid(self.swiglu_alpha * gate) * (up + 1)


# Whether the kernels have the gate; then the activation, an `_apply_gate`, and the interface's options.
FORMS = {
    "silu": (True, nn.SiLU(), None, {}),
    "gelu": (True, nn.GELU(), None, {"is_transposed": True}),
    "gelu_tanh": (True, nn.GELU("tanh"), None, {"has_bias": True}),
    "clamped early": (True, nn.SiLU(), clamped_early, {}),
    "as gpt-oss": (True, None, as_gpt_oss, {"is_concatenated": False, "has_bias": True, "is_transposed": True}),
    "clamped late": (True, nn.SiLU(), clamped_late, {}),
    "soft-capped": (True, None, soft_capped, {}),
    "squared, with no gate": (True, ReLUSquared(), None, {"has_gate": False, "has_bias": True}),
    "relu": (False, nn.ReLU(), None, {"has_bias": True}),
    "with a parameter": (False, nn.PReLU(), None, {}),
    "no gate": (False, nn.ReLU(), None, {"has_gate": False}),
    "a norm": (False, nn.SiLU(), None, {"has_post_expert_norm": True}),
}


def layer_of(form):
    """In a Sequential. Its weights are exact in MXFP4, and transformers' `batched_mm` computes it."""
    moe, (_, activation, gate, options) = library("transformers.integrations.moe"), FORMS[form]
    if (
        "has_post_expert_norm" in options
        and "has_post_expert_norm" not in moe.use_experts_implementation.__kwdefaults__
    ):
        pytest.skip("this transformers has no norm after an expert")

    class Layer(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.limit, self.swiglu_alpha, self.act_fn = E, 0.75, 1.702, copy.deepcopy(activation)
            self.up_cap = 1.5
            first = ("gate_up_proj", 2 * I) if options.get("has_gate", True) else ("up_proj", I)
            for name, n, k in ((*first, H), ("down_proj", H, I)):
                weight = oracle.dequantize(*oracle.quantize(torch.randn(E, n, k) / k**0.5)).float()
                setattr(self, name, nn.Parameter(weight.mT.contiguous() if options.get("is_transposed") else weight))
                if options.get("has_bias"):
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(E, n) / 4))
            if options.get("has_post_expert_norm"):
                self.norm = nn.Embedding(E, H)

        def _apply_post_expert_norm(self, rows, experts):
            return nn.functional.rms_norm(rows, (H,)) * self.norm(experts)

    if gate:
        Layer._apply_gate = gate
    config = library("transformers").PreTrainedConfig(experts_implementation="batched_mm")
    return nn.Sequential(moe.use_experts_implementation(Layer, **options)(config))


def routed():
    weights, ids = torch.randn(TOKENS, E).topk(TOP_K)
    return torch.randn(TOKENS, H).bfloat16().float(), ids, weights.softmax(1)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_models_own_result_and_gradient(form, place):
    model, (x, ids, weights) = layer_of(form), routed()
    expected = model[0](x.requires_grad_(), ids, weights)
    packed = mx.quantize_model(copy.deepcopy(model)).to(place)
    assert isinstance(packed[0], mx.Experts) == FORMS[form][0] and len(mx.read_weights(packed.state_dict())) == 2
    y = packed[0](x.to(place), ids.to(place), weights.to(place))
    assert y.dtype == x.dtype and error(y, expected) < 0.01
    assert error(*(torch.autograd.grad(each.square().sum(), x)[0] for each in (y, expected))) < 0.03

    state = packed.state_dict()
    for again in copy.deepcopy(packed), mx.load_quantized(layer_of(form).to("meta"), state):
        assert_same_state(mx.load_quantized(again, state).state_dict(), state)
        assert torch.equal(again[0](x.to(place), ids.to(place), weights.to(place)), y)


@torch.no_grad()
def test_grouped_experts_compile_warm_up_and_pass_over_other_ids(place):
    packed, (x, ids, weights) = mx.quantize_model(layer_of("relu")).to(place), (each.to(place) for each in routed())
    mx.warmup(packed, 2, top_k=TOP_K)
    ids[:, 0], weights[:, 0] = E, torch.nan
    y = torch.compile(packed[0], fullgraph=True, backend="aot_eager")(x, ids, weights)
    assert error(y, packed[0](x, ids[:, 1:], weights[:, 1:])) < 1e-3


def test_a_real_models_grouped_experts_pickle():
    experts, (x, ids, weights) = (
        mx.quantize_model(tiny("mixtral", hidden_act="relu")).model.layers[0].mlp.experts,
        routed(),
    )
    assert torch.equal(pickle.loads(pickle.dumps(experts))(x, ids, weights), experts(x, ids, weights))


def one_by_one(model, names):
    """The layer's tensors, with a module for each of an expert's matrices."""
    layer, state = model[0], {}
    for matrix, parts in zip(("gate_up_proj", "down_proj"), names, strict=True):
        stack, bias = getattr(layer, matrix).detach(), getattr(layer, f"{matrix}_bias").detach()
        for expert, weight in enumerate(stack.mT if layer.is_transposed else stack):
            every = torch.arange(len(weight))
            for part, rows in zip(
                parts,
                every.view(len(parts), -1) if layer.is_concatenated else every.view(-1, len(parts)).T,
                strict=True,
            ):
                stem = f"0.{expert}.{part}"
                state[f"{stem}.weight"], state[f"{stem}.weight_scale"] = oracle.quantize(weight[rows])
                state[f"{stem}.bias"] = bias[expert, rows]
    return state


APART = (["gate_proj", "up_proj"], ["down_proj"])


@torch.no_grad()
@pytest.mark.parametrize("names", [APART, (["w1", "w3"], ["w2"]), (["gate_up_proj"], ["down_proj"])], ids=str)
@pytest.mark.parametrize("form", ["gelu_tanh", "as gpt-oss"])
def test_experts_that_are_stored_one_by_one(form, names):
    model, inputs = layer_of(form), routed()
    packed = mx.load_quantized(layer_of(form).to("meta"), one_by_one(model, names))
    assert isinstance(packed[0], mx.Experts) and error(packed[0](*inputs), model[0](*inputs)) < 0.01


@torch.no_grad()
def test_a_layer_with_one_float_expert_stays_float():
    model, inputs = layer_of("as gpt-oss"), routed()
    state = one_by_one(model, APART)
    state["0.2.up_proj.weight"] = oracle.dequantize(
        state["0.2.up_proj.weight"], state.pop("0.2.up_proj.weight_scale")
    ).float()
    with pytest.warns(UserWarning, match="only some of its weights are MXFP4"):
        loaded = mx.load_quantized(layer_of("as gpt-oss"), state)
    assert torch.equal(loaded[0](*inputs), model[0](*inputs))


@torch.no_grad()
def test_experts_whose_inputs_are_rotated():
    model, (x, ids, weights) = layer_of("gelu_tanh"), routed()
    state, rotation = one_by_one(model, APART), torch.linalg.qr(torch.randn(32, 32))[0]
    state |= {f"0.{expert}.{part}.input_rotation": rotation for expert in range(E) for part in APART[0]}
    packed = mx.load_quantized(layer_of("gelu_tanh"), state)
    expected = model[0]((x.view(-1, 32) @ rotation).view(x.shape), ids, weights)
    for each in packed, mx.load_quantized(layer_of("gelu_tanh"), packed.half().state_dict()):
        assert error(each[0](x, ids, weights), expected) < 0.02
    assert torch.equal(packed[0].gate_up_proj_input_rotation, rotation)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"0.1.up_proj.weight": None, "0.1.up_proj.weight_scale": None}, "lacks 0.1.up_proj.weight"),
        ({"0.3.down_proj.bias": None}, "lacks 0.3.down_proj.bias"),
        ({"0.3.down_proj.bias": torch.zeros(1)}, r"0.3.down_proj.bias has shape \(1,\)"),
        ({"0.4.down_proj.weight": torch.zeros(H, I)}, "0.4.down_proj.weight, for which the model has no place"),
        ({"0.1.down_proj.input_rotation": torch.eye(32)}, "0.1.down_proj and 0.0.down_proj have different rotations"),
    ],
)
def test_damaged_experts_are_refused(changes, message):
    model = layer_of("gelu_tanh")
    state = {key: value for key, value in (one_by_one(model, APART) | changes).items() if value is not None}
    with pytest.raises(ValueError, match=message):
        mx.load_quantized(model, state)


def test_torchaos_stacks():
    tensor = library("torchao.prototype.mx_formats.mx_tensor").MXTensor.to_mx
    flatten = library("torchao.prototype.safetensors.safetensors_support").flatten_tensor_state_dict
    model = layer_of("silu")
    state, _ = flatten({key: tensor(value, torch.float4_e2m1fn_x2) for key, value in model.state_dict().items()})
    weights = mx.read_weights(mx.load_quantized(layer_of("silu"), state).state_dict())
    assert torch.equal(oracle.dequantize(*weights["0.gate_up_proj"]).float(), model[0].gate_up_proj)
