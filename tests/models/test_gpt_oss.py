"""gpt-oss runs on packed experts, and gives what transformers gives on dequantised ones."""

import copy
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mxfp4_gemm as mx
import oracle
from model_kit import K, M, N, assert_same_state, error, library, needs_gpu, random_weight

EXPERTS, TOP_K = 4, 2


def gpt_oss():
    transformers = library("transformers")
    config = transformers.GptOssConfig(
        hidden_size=N,
        intermediate_size=K,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_local_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        vocab_size=96,
        sliding_window=4,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def checkpoint():
    """As published. The weights are large enough for the experts to dominate, and for their clamps to act."""
    state = dict(gpt_oss().state_dict())
    for key in list(state):
        if key.endswith(("gate_up_proj", "down_proj")):
            experts, k, n = state.pop(key).shape
            data, scales = random_weight(experts, n, k)
            state[f"{key}_blocks"], state[f"{key}_scales"] = data.view(experts, n, k // 32, 16), scales + 2
        elif key.endswith("proj_bias"):
            state[key] = torch.randn_like(state[key])
        elif key.endswith("router.weight"):
            state[key] = torch.randn_like(state[key]) / N**0.5
    return state


def routed(tokens=M, device="cpu"):
    weights, indices = torch.randn(tokens, EXPERTS).topk(TOP_K)
    return torch.randn(tokens, N).to(device, torch.bfloat16), indices.to(device), weights.softmax(1).to(device)


def first_experts(state, device="cpu", **options):
    return mx.load_quantized(gpt_oss().to(device), state, **options).model.layers[0].mlp.experts


def expected_output(state, x, indices, weights, quantize_input=False):
    def project(rows, name, expert):
        data, scales, bias = (state[f"model.layers.0.mlp.experts.{name}_{end}"] for end in ("blocks", "scales", "bias"))
        return oracle.product(rows, data[expert].flatten(1), scales[expert], quantize_input)[0] + bias[expert]

    total = torch.zeros(x.shape, dtype=torch.float64)
    for expert in range(EXPERTS):
        both = project(x.cpu(), "gate_up_proj", expert)
        gate, up = both[:, 0::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
        hidden = ((up + 1) * gate / (1 + torch.exp(-1.702 * gate))).to(x.dtype)
        total += ((indices == expert) * weights).sum(1, keepdim=True).cpu() * project(hidden, "down_proj", expert)
    return total


def test_read_weights_decodes_as_transformers_does():
    convert = library("transformers.integrations.mxfp4").convert_moe_packed_tensors
    blocks, scales = torch.randint(256, (3, 8, 2, 16)).byte(), torch.randint(2, 252, (3, 8, 2)).byte()
    decoded = mx.dequantize(*mx.read_weights({"w_blocks": blocks, "w_scales": scales})["w"])
    assert torch.equal(decoded.mT.view(torch.int16), convert(blocks, scales).cpu().view(torch.int16))


def test_the_logits_are_those_of_transformers_own_dequantised_model(place, tmp_path):
    transformers = library("transformers")
    library("accelerate")
    state, config = checkpoint(), gpt_oss().config
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(tmp_path)
    library("safetensors.torch").save_file(state, tmp_path / "model.safetensors")
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "dtype": torch.bfloat16}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu", **options).float()

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    mx.load_quantized(model, state).to(place)
    with torch.no_grad():
        # Where the router is close to a tie, any rounding may pick another expert. So take the clearest of some texts.
        texts = torch.randint(96, (64, M))
        expected = theirs(texts, output_router_logits=True)
        ranked = torch.stack(expected.router_logits).view(-1, *texts.shape, EXPERTS).sort(descending=True).values
        clearest = (ranked[..., TOP_K - 1] - ranked[..., TOP_K]).amin((0, 2)).argmax()
        assert error(model(texts[clearest][None].to(place)).logits, expected.logits[clearest]) < 0.03
    assert_same_state(model.state_dict(), state)


@pytest.mark.parametrize("quantize_input", [False, True])
def test_the_experts_against_the_oracle(place, quantize_input):
    state = checkpoint()
    experts = first_experts(state, place, quantize_input=quantize_input)
    x, indices, weights = routed(device=place)
    # Expert parallelism marks a choice that another device serves with the count of experts.
    for choice in (indices, torch.full_like(indices, 2), indices.masked_fill(indices == 0, EXPERTS)):
        y = experts(x, choice, weights)
        # Under W4A4, a hidden value that rounds to another bf16 can move by a whole MXFP4 step.
        assert error(y, expected_output(state, x, choice, weights, quantize_input)) < (
            0.03 if quantize_input else 0.004
        )
        assert y.dtype == x.dtype and torch.equal(y, experts(x, choice, weights))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_an_id_that_is_no_experts_adds_nothing(place, dtype):
    state = checkpoint()
    x, indices, weights = routed(device=place)
    indices[:6, 0] = torch.tensor([-1, -1, EXPERTS, -EXPERTS, 2**31 - 1, -(2**31)])
    indices[0, 1] = -1
    expected = expected_output(state, x, indices, weights)
    weights[0], weights[1:4, 0] = torch.nan, torch.tensor([torch.inf, torch.nan, torch.nan])
    x[0] = torch.nan
    y = first_experts(state, place)(x, indices.to(dtype), weights)
    assert not y[0].any() and error(y[1:], expected[1:]) < 0.004


def test_no_tokens_and_bad_routing():
    experts = first_experts(checkpoint())
    assert experts(*routed(0)).shape == (0, N)
    x, indices, weights = routed()
    with pytest.raises(ValueError, match=r"weights has shape \(8, 4\)"):
        experts(x, indices, weights.repeat(1, 2))


def test_lora_on_the_attention_gets_the_dequantised_models_gradients_and_learns(place):
    peft, state, twin = library("peft"), checkpoint(), gpt_oss()
    for key in [key for key in state if key.endswith("router.bias")]:
        state[key] = torch.tensor([9.0, 0, 0, 9], dtype=torch.bfloat16)  # no rounding then changes the router's choice
    for key in [key for key in state if key.endswith("_scales")]:
        state[key] -= 2  # nor which values are clamped
    floats = {key: value for key, value in state.items() if not key.endswith(("_blocks", "_scales"))}
    twin.load_state_dict(floats | {name: oracle.dequantize(*pair).mT for name, pair in mx.read_weights(state).items()})
    twin.set_experts_implementation("eager")
    tokens, trained, models = torch.randint(96, (1, M)), [], []
    for base in mx.load_quantized(gpt_oss(), state).float(), twin.float():
        torch.manual_seed(1)
        options = {"r": 4, "target_modules": ["q_proj", "v_proj", "o_proj"], "init_lora_weights": False}
        models.append(peft.get_peft_model(base, peft.LoraConfig(**options)).to(place))
        trained.append([parameter for parameter in models[-1].parameters() if parameter.requires_grad])

    def loss(model):
        return model(tokens.to(place), labels=tokens.to(place)).loss

    ours, exact = (torch.autograd.grad(loss(model), own) for model, own in zip(models, trained, strict=True))
    assert len(ours) == 2 * 3 * 2
    assert max(error(first.view(1, -1), second.view(1, -1)) for first, second in zip(ours, exact, strict=True)) < 0.03
    optimizer, before = torch.optim.AdamW(trained[0], lr=3e-3), loss(models[0]).item()
    for _ in range(8):
        loss(models[0]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert loss(models[0]) < 0.95 * before


def test_forward_is_one_op_and_reads_no_value():
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            calls.append(function.name())
            return function(*arguments, **options or {})

    experts, inputs = first_experts(checkpoint()).to("meta"), routed(device="meta")  # these have no values to read
    with torch.no_grad(), Record():
        experts(*inputs)
    assert [name.partition("::")[2] for name in calls] == ["experts"]


def test_the_model_compiles_whole():
    model = mx.load_quantized(gpt_oss(), checkpoint())
    tokens = torch.randint(96, (1, M))
    with torch.no_grad():
        logits = torch.compile(model, fullgraph=True, backend="aot_eager")(tokens, use_cache=False).logits
        assert torch.equal(logits, model(tokens).logits)


@needs_gpu
@torch.no_grad()
def test_a_cuda_graph_follows_the_routing():
    state = checkpoint()
    experts, inputs = first_experts(state, "cuda"), routed(device="cuda")
    experts(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = experts(*inputs)
    for _ in range(3):
        for static, fresh in zip(inputs, routed(), strict=True):
            static.copy_(fresh)
        graph.replay()
        assert error(y, expected_output(state, *inputs)) < 0.004


def test_quantize_model_writes_the_published_format(layout):
    model = gpt_oss()
    expected = {key: value.clone() for key, value in model.state_dict().items()}
    for key in [key for key in expected if key.endswith(("gate_up_proj", "down_proj"))]:
        data, scales = oracle.quantize(expected.pop(key).mT)
        expected |= {f"{key}_blocks": data.unflatten(-1, (-1, 16)), f"{key}_scales": scales}
    mx.quantize_model(model, skip=("lm_head", "self_attn"))
    for twin in (model, copy.deepcopy(model), mx.load_quantized(gpt_oss(), model.state_dict())):
        assert_same_state(twin.state_dict(), expected)

    experts = model.model.layers[0].mlp.experts
    assert_same_state(pickle.loads(pickle.dumps(experts)).state_dict(), experts.state_dict())
    model.load_state_dict(other := checkpoint())
    assert_same_state(model.state_dict(), other)


@pytest.mark.parametrize(
    ("end", "change", "message"),
    [
        ("scales", None, "down_proj_blocks has no scales"),
        ("blocks", lambda blocks: blocks.flatten(-2), r"down_proj_blocks has shape \(4, 128, 128\)"),
        ("scales", lambda scales: scales[:2], r"down_proj_scales has shape \(2, 128, 8\)"),
        ("bias", None, "lacks model.layers.1.mlp.experts.down_proj_bias"),
    ],
)
def test_a_damaged_checkpoint_is_refused(end, change, message):
    state, key = checkpoint(), f"model.layers.1.mlp.experts.down_proj_{end}"
    tensor = state.pop(key)
    with pytest.raises(ValueError, match=message):
        mx.load_quantized(gpt_oss(), state | ({key: change(tensor)} if change else {}))
