"""`quantize_model` converts what it can, and says what it leaves."""

import gc
import inspect
import warnings
import weakref

import pytest
import torch
from torch import nn

import mxfp4_gemm as mx
import oracle
from model_kit import K, M, assert_same_state, error, library, llama, mlp, quantised_twin, tiny


def packed(model):
    return [name for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, mx.Linear)]


def test_it_works_in_place_and_frees_the_floats():
    model = mlp().eval()
    state, twin = quantised_twin(model)
    floats, bias = weakref.ref(model.up.weight), model.up.bias
    assert mx.quantize_model(model) is model
    gc.collect()
    assert floats() is None and model.up.bias is bias and not model.up.training
    assert_same_state(model.state_dict(), state)
    x = torch.randn(M, K).bfloat16()
    assert error(model(x), twin.double()(x.double())) < 0.01
    assert_same_state(mx.quantize_model(model).state_dict(), state)


@pytest.mark.parametrize("options", [{"rounding": "ceil"}, {"rotation": 32}, {"quantize_input": "fp8"}], ids=str)
def test_choices_that_would_reach_no_layer_are_refused(options):
    with pytest.raises(ValueError, match="up is MXFP4 already"):
        mx.quantize_model(mx.quantize_model(mlp()), **options)
    assert packed(mx.quantize_model(mx.quantize_model(mlp(), skip="down"), **options)) == ["up", "down"]


def test_the_options_reach_every_layer():
    model = mlp()
    expected = oracle.quantize(model.down.weight.detach(), "ceil")[1]
    mx.quantize_model(model, quantize_input=True, rounding="ceil")
    assert model.up.quantize_input and model.down.quantize_input
    assert torch.equal(model.state_dict()["down.weight_scale"], expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["a.up", "a.down", "b.up", "b.down"]),
        ({"skip": ()}, ["a.up", "a.down", "b.up", "b.down", "lm_head"]),
        ({"skip": ["up", "lm_*"]}, ["a.down", "b.down"]),
        ({"skip": iter(["a.up", "*.down"])}, ["b.up", "lm_head"]),
        ({"skip": ["re:.*up$", "re:b"]}, ["a.down", "lm_head"]),
        ({"skip": "a"}, ["b.up", "b.down", "lm_head"]),
    ],
)
def test_skip(options, expected):
    model = nn.ModuleDict({"a": mlp(), "b": mlp(), "lm_head": nn.Linear(32, 8)})
    assert packed(mx.quantize_model(model, **options)) == expected


def test_routers_and_gates_stay_float_but_not_half_of_a_gated_mlp():
    sizes = {"gate": 8, "router": 64, "shared_expert_gate": 1, "gate_proj": 32, "aggregate": 8}
    moe = nn.ModuleDict({name: nn.Linear(32, n) for name, n in sizes.items()})
    model = nn.ModuleDict({"moe": moe, "mlp": nn.ModuleDict({"gate": nn.Linear(32, 64)}), "score": nn.Linear(32, 2)})
    assert packed(mx.quantize_model(model)) == ["moe.gate_proj", "moe.aggregate", "mlp.gate"]


def test_of_gpt_oss_only_the_experts_are_packed():
    model = mx.quantize_model(tiny("gpt_oss"))
    assert packed(model) == [] and all(isinstance(layer.mlp.experts, mx.Experts) for layer in model.model.layers)
    assert len(packed(mx.quantize_model(model, skip="lm_head"))) == 8


@pytest.mark.parametrize("skip", [None, ("lm_head",)])
def test_the_head_stays_float_whatever_it_is_called(skip):
    model = tiny("biogpt", tie_word_embeddings=False)
    assert type(mx.quantize_model(model, skip=skip).output_projection) is nn.Linear and len(packed(model)) == 12
    assert packed(mx.quantize_model(mlp(), skip=skip)) == ["up", "down"]


def test_skip_while_a_float_checkpoint_loads(tmp_path):
    integration = pytest.importorskip("mxfp4_transformers", exc_type=ImportError)
    sizes = dict(moe_intermediate_size=32, shared_expert_intermediate_size=32, num_experts=4)
    tiny("qwen2_moe", **sizes).save_pretrained(tmp_path)
    block = integration.from_pretrained(tmp_path).model.layers[0].mlp
    assert type(block.shared_expert_gate) is nn.Linear and type(block.shared_expert.gate_proj) is mx.Linear
    with pytest.raises(ValueError, match="'self_atn', which matches no module. The nearest names are self_attn"):
        integration.from_pretrained(tmp_path, quantization_config=integration.Mxfp4GemmConfig(skip=["self_atn"]))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(32, 8)

    def project(self, x):
        return x @ self.inner.weight.T

    @torch.no_grad()
    def forward(self, x):
        return self.project(x)


class DeepReader(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.ModuleDict({"inner": nn.Linear(32, 8)})

    def forward(self, x):
        return x.to(self.block.inner.weight.dtype)


def asking_for_fp32(attribute, entry):
    model = nn.ModuleDict({"indexer": nn.ModuleDict({"proj": nn.Linear(32, 8)})})
    setattr(model, attribute, [entry, "ine"])
    return model


def tied(tie):
    embedding, head = nn.Embedding(8, 32), nn.Linear(32, 8)
    tie(head, embedding.weight)
    return nn.ModuleDict({"embedding": embedding, "head": head})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(48, 8), "odd is left unquantised: its K is 48"),
        (lambda: tied(lambda head, weight: setattr(head, "weight", weight)), "odd.head .* tied"),
        (lambda: tied(lambda head, weight: setattr(head.weight, "data", weight.data)), "odd.head .* tied"),
        (lambda: Doubled(32, 8), "odd .* forward of its own"),
        (lambda: nn.MultiheadAttention(32, 2), "odd.out_proj .* reads its weight"),
        (Reader, "odd.inner .* reads its weight"),
        (DeepReader, "odd.block.inner .* reads its weight"),
        (lambda: asking_for_fp32("_keep_in_fp32_modules", "indexer.proj"), "odd.indexer.proj .* full precision"),
        (lambda: asking_for_fp32("_keep_in_fp32_modules", "indexer"), "odd.indexer.proj .* full precision"),
        (lambda: asking_for_fp32("_keep_in_fp32_modules_strict", "proj.weight"), "odd.indexer.proj .* full precision"),
        (lambda: nn.Linear(32, 8).double(), "odd .* torch.float64"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(32, 8)), "odd .* not a plain parameter"),
        (lambda: nn.LazyLinear(8), "odd .* not a plain parameter"),
    ],
)
def test_a_layer_that_cant_be_converted_is_left_with_one_warning(make, message):
    model = nn.ModuleDict({"fine": nn.Linear(32, 8), "odd": make()})
    with warnings.catch_warnings(), pytest.raises(UserWarning, match=message):
        warnings.simplefilter("error")
        mx.quantize_model(model)
    assert packed(model) == []
    with pytest.warns(UserWarning, match=message) as caught:
        mx.quantize_model(model)
    assert len(caught) == 1 and caught[0].filename == __file__ and packed(model) == ["fine"]


def test_a_layer_used_twice_stays_one_layer_and_keeps_its_hooks():
    layer, calls = nn.Linear(32, 32), []
    handle = layer.register_forward_hook(lambda module, *_: calls.append(type(module)))
    model = mx.quantize_model(nn.Sequential(layer, nn.ReLU(), layer))
    model(torch.zeros(1, 32))
    handle.remove()
    model(torch.zeros(1, 32))
    assert model[0] is model[2] and calls == [mx.Linear] * 2


def test_a_meta_model_then_takes_a_state_dict():
    state, _ = quantised_twin(mlp())
    with torch.device("meta"):
        model = mx.quantize_model(mlp())
    model.load_state_dict(state, assign=True)
    assert_same_state(model.state_dict(), state)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"rounding": "up"}, ValueError, "rounding is 'up'"),
        ({"skip": 3}, TypeError, "skip has 3"),
        ({"skip": ("lm_head", "dwon")}, ValueError, "'dwon', which matches no module. The nearest names are down"),
        ({"skip": ["up", "re:own"]}, ValueError, "'re:own', which matches no module"),
        ({"skip": "re:(up"}, ValueError, r"'\(up' is no regular expression"),
        ({"skip": [nn.Linear]}, TypeError, "expected patterns"),
        ({"quantize_input": "yes"}, ValueError, "quantize_input is 'yes'"),
        ({"model": {}}, TypeError, "model is dict"),
        ({"model": nn.Linear(32, 8)}, TypeError, "Linear.from_float"),
    ],
)
def test_bad_arguments(options, kind, message):
    model = mlp()
    with pytest.raises(kind, match=message):
        mx.quantize_model(**{"model": model} | options)
    assert packed(model) == []


def test_a_llama_decodes_without_a_graph_break(place):
    model = llama()
    twin = quantised_twin(model)[1].float()
    mx.quantize_model(model.to(place))
    tokens = torch.randint(96, (1, 4))
    cache = library("transformers").StaticCache(config=model.config, max_cache_len=8)
    step = torch.compile(model, fullgraph=True, backend="aot_eager")
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    with torch.no_grad():
        calls = zip((model, step, step, step), tokens.to(place).split(1, dim=1), strict=True)
        logits = torch.cat([call(token, **{keyword: cache}).logits for call, token in calls], dim=1)
        assert error(logits, twin(tokens).logits) < 0.02


def test_gpt2s_transposed_layers():
    transformers = library("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=96)).eval()
    for name, parameter in model.named_parameters():
        if ".c_" in name and parameter.dim() == 2:
            parameter.data.copy_(oracle.dequantize(*oracle.quantize(parameter.data.T)).T)
    tokens = torch.randint(96, (1, M))
    expected = model(tokens).logits
    assert len(packed(mx.quantize_model(model))) == 4
    assert error(model(tokens).logits, expected) < 0.01
    fresh = mx.load_quantized(transformers.GPT2LMHeadModel(model.config).eval(), model.state_dict())
    assert torch.equal(fresh(tokens).logits, model(tokens).logits)


def test_t5_keeps_the_layer_whose_dtype_it_reads():
    transformers = library("transformers")
    model = transformers.T5EncoderModel(transformers.T5Config(d_model=64, d_ff=64, num_layers=1, vocab_size=96))
    with pytest.warns(UserWarning, match="DenseReluDense.wo is left unquantised"):
        mx.quantize_model(model)
    assert len(packed(model)) == 5 and model(torch.randint(96, (1, M))).last_hidden_state.isfinite().all()


LATENT = dict(moe_intermediate_size=32, n_routed_experts=16, first_k_dense_replace=2, q_lora_rank=32, kv_lora_rank=32)


@pytest.mark.filterwarnings("ignore:.* is left unquantised")
@pytest.mark.parametrize(
    ("family", "sizes", "floats"),
    [
        ("deepseek_v32", LATENT, {"weights_proj"}),
        ("glm_moe_dsa", LATENT, {"weights_proj"}),
        ("mamba", {"time_step_rank": 32}, {"dt_proj"}),
        ("falcon", {"bias": True}, set()),
        ("bloom", {}, set()),
    ],
)
@torch.no_grad()
def test_a_model_that_reads_or_wraps_its_layers(family, sizes, floats, tmp_path):
    integration = pytest.importorskip("mxfp4_transformers", exc_type=ImportError)
    model, tokens = tiny(family, **sizes), torch.randint(96, (1, M))
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.copy_(oracle.dequantize(*oracle.quantize(layer.weight)))
    model.save_pretrained(tmp_path / "float")
    expected = model(tokens).logits
    integration.from_pretrained(tmp_path / "float").save_pretrained(tmp_path / "packed")
    for each in mx.quantize_model(model), *(integration.from_pretrained(path) for path in tmp_path.iterdir()):
        left = {name for name, layer in each.named_modules() if isinstance(layer, nn.Linear)} - {*packed(each)}
        assert {name.rpartition(".")[2] for name in left} == {"lm_head", *floats}
        assert error(each(tokens).logits, expected) < 0.04


def test_experts_with_a_forward_of_their_own_are_reported():
    experts = nn.ParameterDict({"gate_up_proj": torch.zeros(2, 64, 32), "down_proj": torch.zeros(2, 32, 32)})
    with pytest.warns(UserWarning, match="0 is left unquantised: these experts don't use"):
        mx.quantize_model(nn.Sequential(experts))
