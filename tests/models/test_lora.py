"""peft trains adapters on frozen MXFP4 weights."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import mxfp4_gemm as mx
from model_kit import M, assert_same_state, error, library, llama, quantised_twin, tiny


def with_adapters(model, **options):
    peft = library("peft")
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", **options))


@pytest.mark.parametrize("quantize_input", [False, True])
def test_a_few_steps_lower_the_loss(place, quantize_input, tmp_path):
    base = mx.quantize_model(llama().to(place), quantize_input=quantize_input)
    frozen, tokens = copy.deepcopy(base), torch.randint(96, (1, M)).to(place)
    model = with_adapters(base).train()
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=3e-3)
    losses = []
    for _ in range(8):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.85 * losses[0]

    model.eval().save_pretrained(tmp_path)
    reloaded = library("peft").PeftModel.from_pretrained(copy.deepcopy(frozen), tmp_path)
    assert torch.equal(reloaded(tokens).logits, model(tokens).logits)
    assert_same_state(model.unload().state_dict(), frozen.state_dict())


def test_the_adapters_get_the_float_models_gradients():
    model, tokens = llama(), torch.randint(96, (1, M))
    twin = quantised_twin(model)[1].double()
    adapted = [with_adapters(base, init_lora_weights=False) for base in (mx.quantize_model(model), twin)]
    gradients = []
    for each in adapted:
        trained = [parameter for parameter in each.parameters() if parameter.requires_grad]
        gradients.append(torch.autograd.grad(each(tokens, labels=tokens).loss, trained))
    assert len(gradients[0]) == 2 * 7 * 2
    assert max(error(ours.view(1, -1), exact.view(1, -1)) for ours, exact in zip(*gradients, strict=True)) < 0.05


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_raises_and_leaves_the_weights(safe_merge):
    base = mx.quantize_model(llama())
    before = copy.deepcopy(base.state_dict())
    model = with_adapters(base, init_lora_weights=False)
    with pytest.raises(RuntimeError, match="packed as MXFP4.*merging"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert_same_state(model.unload().state_dict(), before)


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}]
)
def test_what_needs_float_weights_says_so(layout, options):
    with pytest.raises(RuntimeError, match="packed as MXFP4.*DoRA and PiSSA"):
        with_adapters(mx.quantize_model(llama()), **options)


EXPERT_TARGETS = [
    ("qwen3_moe", {"target_modules": "all-linear"}),
    ("mixtral", {"target_modules": "all-linear"}),
    ("qwen3_moe", {"target_modules": r".*\.(q_proj|gate_proj|up_proj)"}),
    ("deepseek_v3", {"target_modules": ["q_a_proj", "down_proj"]}),
    ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": ["1.mlp.experts.down_proj"]}),
]


@pytest.mark.parametrize("activation", ["silu", "relu"])
@pytest.mark.parametrize(("family", "targets"), EXPERT_TARGETS)
def test_an_adapter_for_packed_experts_is_refused(family, targets, activation, tmp_path):
    peft, base = library("peft"), mx.quantize_model(tiny(family, hidden_act=activation))
    on_floats = peft.get_peft_model(tiny(family), peft.LoraConfig(r=4, **targets))
    if not any(".experts.lora" in name for name in trained(on_floats)):
        pytest.skip("this peft doesn't take these targets for the experts")
    on_floats.save_pretrained(tmp_path)
    for adapt in (
        lambda model: peft.get_peft_model(model, peft.LoraConfig(r=4, **targets)),
        lambda model: peft.PeftModel.from_pretrained(model, tmp_path),
        lambda model: model.add_adapter(peft.LoraConfig(r=4, **targets)),
        lambda model: model.load_adapter(tmp_path),
    ):
        modules = list((model := copy.deepcopy(base)).modules())
        with pytest.raises(ValueError, match=r"targets model.layers.\d.mlp.experts.\w+, which is packed as MXFP4"):
            adapt(model)
        assert list(model.modules()) == modules


def test_a_packed_linear_weight_is_refused_as_a_parameter():
    with pytest.raises(ValueError, match="targets model.layers.0.mlp.up_proj.weight, which is packed"):
        with_adapters(mx.quantize_model(llama()), target_parameters=["up_proj.weight"])


@pytest.mark.parametrize(("family", "targets"), [("gpt_oss", "all-linear"), ("qwen3_moe", ["q_proj", "gate"])])
def test_an_adapter_beside_packed_experts_is_as_on_the_float_model(family, targets):
    peft = library("peft")
    ours, theirs = (
        peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=targets))
        for base in (mx.quantize_model(tiny(family)), tiny(family))
    )
    assert trained(ours) == trained(theirs)


def trained(model):
    return {name: (p.dtype, p.shape, p.device) for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("kind", ["lora", "adaption prompt"])
def test_adapters_are_as_on_the_float_model(place, kind, dtype):
    peft, model, tokens = library("peft"), llama(), torch.randint(96, (1, M)).to(place)
    twin, adapted = quantised_twin(model)[1], []
    for base in (mx.quantize_model(model), twin):
        lora = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        config = lora if kind == "lora" else peft.AdaptionPromptConfig(adapter_len=4, adapter_layers=2)
        adapted.append(peft.get_peft_model(base.to(place, dtype), config, autocast_adapter_dtype=False))
    ours, theirs = adapted
    assert trained(ours) == trained(theirs) and {entry[0] for entry in trained(ours).values()} == {dtype}
    state = {name: torch.randn(entry[1]) / 20 for name, entry in trained(ours).items()}
    for each in adapted:
        each.load_state_dict(state, strict=False)
    assert error(ours(tokens).logits, theirs(tokens).logits) < 0.03


def test_a_model_with_adapters_compiles_whole():
    model, tokens = with_adapters(mx.quantize_model(llama()), init_lora_weights=False), torch.randint(96, (1, M))
    with torch.no_grad():
        logits = torch.compile(model, fullgraph=True, backend="eager")(tokens, use_cache=False).logits
        assert torch.equal(logits, model(tokens).logits)


def test_num_parameters_counts_the_packed_weights(layout):
    state, twin = quantised_twin(llama())
    model = mx.load_quantized(llama(), state)
    for each in (model, mx.quantize_model(llama()), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert each.num_parameters() == twin.num_parameters()
        assert each.model.num_parameters(exclude_embeddings=True) == twin.model.num_parameters(exclude_embeddings=True)
        assert each.num_parameters(only_trainable=True) == sum(map(torch.numel, each.parameters()))
        assert with_adapters(each).num_parameters() == with_adapters(copy.deepcopy(twin)).num_parameters()


def test_a_packed_model_is_freed_without_a_collection():
    model = mx.quantize_model(llama())
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(model.model.layers[0].self_attn.q_proj.weight)
        assert weight() is not None
        del model
        assert weight() is None
    finally:
        gc.enable()
