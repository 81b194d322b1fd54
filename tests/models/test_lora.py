"""peft trains adapters on frozen MXFP4 weights."""

import copy
import gc
import json
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import mxfp4_gemm as mx
import oracle
from model_kit import M, assert_same_state, error, library, llama, quantised_twin, run_script, stock, tiny

TOKENS = torch.randint(3, 96, (2, 24), generator=torch.Generator().manual_seed(0))
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
BY_PARAMETER = {"target_modules": ["q_proj"], "target_parameters": STACKS}
ALL_LINEAR = {"target_modules": "all-linear"}
LLAMA4 = dict(num_local_experts=4, intermediate_size_mlp=64, head_dim=32)
# A family, what is changed in its config, and the targets. Mish makes experts grouped.
MIXTURES = {
    "gpt-oss": ("gpt_oss", {}, BY_PARAMETER),
    "qwen3": ("qwen3_moe", {}, ALL_LINEAR),
    "grouped": ("qwen3_moe", {"hidden_act": "mish"}, ALL_LINEAR),
    "llama 4": ("llama4_text", LLAMA4, BY_PARAMETER),
    "a pattern": ("qwen3_moe", {}, {"target_modules": r".*\.(q_proj|gate_proj|up_proj)"}),
    "shared experts": ("deepseek_v3", {}, {"target_modules": ["q_a_proj", "down_proj"]}),
    "one stack": ("gpt_oss", {}, {"target_modules": [], "target_parameters": ["1.mlp.experts.down_proj"]}),
    "a bias": ("gpt_oss", {}, {"target_modules": [], "target_parameters": [*STACKS, "experts.gate_up_proj_bias"]}),
    "a linear weight": ("qwen3_moe", {}, {"target_modules": [], "target_parameters": ["q_proj.weight", *STACKS]}),
}


def config(**options):
    return library("peft").LoraConfig(**{"r": 4} | ALL_LINEAR | options)


def with_adapters(model, **options):
    torch.manual_seed(1)
    return library("peft").get_peft_model(model, config(**options))


def route_alike(router, arguments):
    """Rounding would turn a near tie, and a token's whole result with it."""
    x = arguments[0]
    return (torch.randn(x.shape, generator=torch.Generator().manual_seed(2)).to(x),)


def pair(family, place="cpu", **changes):
    """A packed model in fp32, and a float one with the same values, by the oracle."""
    twin = tiny(family, **changes).float()
    for name, module in twin.named_modules():
        if name.endswith((".gate", ".router")):
            module.register_forward_pre_hook(route_alike)
    packed = mx.quantize_model(copy.deepcopy(twin))
    for key in dict(twin.named_parameters()).keys() - dict(packed.named_parameters()).keys():
        weight, transposed = twin.get_parameter(key).data, family in ("gpt_oss", "llama4_text", "gpt2")
        rows = weight.mT if transposed and (family == "gpt2" or ".experts." in key) else weight
        rows.copy_(oracle.dequantize(*oracle.quantize(rows.contiguous())))
    return packed.to(place), twin.to(place)


def adapted_pair(case, place="cpu"):
    family, changes, targets = MIXTURES[case]
    return [with_adapters(base, init_lora_weights=False, **targets) for base in pair(family, place, **changes)]


def logits(model):
    return model(TOKENS.to(model.device), use_cache=False).logits


def packed_names(model):
    kinds = mx.Linear, mx.FusedExperts, mx.GroupedExperts
    return {name for name, module in model.named_modules() if isinstance(module, kinds)}


def assert_same_gradients(ours, theirs):
    assert list(trained(ours).items()) == list(trained(theirs).items())
    for each in ours, theirs:
        tokens = TOKENS.to(each.device)
        each(tokens, labels=tokens, use_cache=False).loss.backward()
    for name in trained(theirs):
        assert error(*(each.get_parameter(name).grad.reshape(1, -1) for each in (ours, theirs))) < 0.04, name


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


@pytest.mark.parametrize("case", MIXTURES)
def test_adapters_on_experts_have_the_float_models_names_results_and_gradients(case, place):
    ours, theirs = adapted_pair(case, place)
    assert any(".experts." in name for name in trained(ours))
    assert error(logits(ours), logits(theirs)) < 0.03
    with ours.disable_adapter(), theirs.disable_adapter():
        assert error(plain := logits(ours), logits(theirs)) < 0.03
    assert error(plain, logits(theirs)) > 0.1
    ours.train().gradient_checkpointing_enable()
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_bf16_model_trains_its_experts(place, autocast):
    ours, theirs = (base.bfloat16() for base in pair("gpt_oss", place))
    ours, theirs = (with_adapters(base, init_lora_weights=False, **BY_PARAMETER) for base in (ours, theirs.float()))
    theirs.load_state_dict({name: ours.get_parameter(name) for name in trained(ours)}, strict=False)
    with torch.autocast(place, torch.bfloat16, enabled=autocast):
        result = logits(ours)
    for each in result, (expected := logits(theirs)):
        each.float().square().sum().backward()
    assert result.dtype == torch.bfloat16 and error(result, expected) < 0.08
    for name in trained(theirs):
        assert error(*(each.get_parameter(name).grad.reshape(1, -1) for each in (ours, theirs))) < 0.1, name


@pytest.mark.parametrize("trained_on", ["packed", "floats"])
@pytest.mark.parametrize("case", ["gpt-oss", "qwen3"])
def test_an_adapter_trained_on_either_model_serves_the_other(case, trained_on, place, tmp_path):
    family, _, targets = MIXTURES[case]
    source, target = pair(family, place)[:: 1 if trained_on == "packed" else -1]
    model, tokens, before = with_adapters(source, **targets), TOKENS.to(place), logits(target)
    stacks = [each for name, each in model.named_parameters() if ".experts." in name and each.requires_grad]
    optimizer = torch.optim.Adam(stacks, lr=0.02)
    for _ in range(3):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path)
    assert error(expected := logits(model), before) > 0.3
    assert error(logits(library("peft").PeftModel.from_pretrained(copy.deepcopy(target), tmp_path)), expected) < 0.03
    target.load_adapter(tmp_path)
    assert error(logits(target), expected) < 0.03


def two_adapters(base):
    model = with_adapters(base, init_lora_weights=False)
    model.add_adapter("second", config(r=3, lora_alpha=5, init_lora_weights=False))
    return model


def test_several_adapters_switch_add_up_and_merge(place):
    ours, theirs = map(two_adapters, pair("qwen3_moe", place))
    for active in ["default"], ["second"], ["default", "second"]:
        for each in ours, theirs:
            each.base_model.set_adapter(active)
        assert error(logits(ours), logits(theirs)) < 0.03
    assert_same_gradients(ours, theirs)
    with pytest.raises(ValueError, match="mixed"):
        ours.eval()(TOKENS.to(place), adapter_names=["default", "second"])
    assert error(*(logits(each.merge_and_unload(adapter_names=["second"])) for each in (ours, theirs))) < 1e-4


class Watch(TorchDispatchMode):
    """Notes the largest tensor that an op makes, and fails at one that reads a value on the host."""

    largest = 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        assert op not in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        result = op(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.largest = max(self.largest, result.untyped_storage().nbytes() // result.element_size())
        return result


@pytest.mark.parametrize("activation", ["silu", "relu"])
def test_no_tensor_is_as_large_as_a_stack_and_the_host_reads_no_id(activation, place):
    base = mx.quantize_model(tiny("qwen3_moe", hidden_size=256, moe_intermediate_size=256, hidden_act=activation))
    x = torch.randn(1, 40, 256, dtype=torch.bfloat16, device=place, requires_grad=True)
    model = two_adapters(base.to(place))
    model.base_model.set_adapter(["default", "second"])
    with Watch() as watch:
        base.model.layers[0].mlp(x).sum().backward()
    assert 80 * 512 <= watch.largest < 8 * 256 * 256 // 4


@pytest.mark.parametrize("tokens", [0, 1, 37, 200])
@pytest.mark.parametrize("quantize_input", [False, "fp8"])
def test_low_rank_terms_follow_any_routing(tokens, quantize_input, place):
    """Most picks are one expert's, one expert has none, and some are another rank's."""
    from mxfp4_gemm.nn.sorted_rows import LowRank

    pairs = [oracle.quantize(torch.randn(4, n, 64) / 8) for n in (128, 64)]
    layer = mx.Experts(*pairs, gate_up_bias=(bias := torch.randn(4, 128)), quantize_input=quantize_input).to(place)
    factors = [(torch.randn(4, 64, 3) / 8, torch.randn(4, 3, n)) for n in (128, 64)]
    x, weights, expert_map = torch.randn(tokens, 64), torch.rand(tokens, 2), torch.tensor([3, -1, 0, 2])
    ids = torch.stack([torch.zeros(tokens, dtype=torch.long), torch.randint(-1, 5, (tokens,))], 1)
    terms = [LowRank(product=index, a=a.to(place), b=b.to(place), scale=0.5) for index, (a, b) in enumerate(factors)]
    y = layer._with_low_rank(x.to(place), ids.to(place), weights.to(place), terms, expert_map.to(place))

    first, second = (oracle.dequantize(*each).mT + 0.5 * a @ b for each, (a, b) in zip(pairs, factors, strict=True))
    expected = torch.zeros(tokens, 64, dtype=torch.float64)
    for chosen, expert in (0, 3), (2, 0), (3, 2):
        gate, up = (x.double() @ first[expert] + bias[expert]).chunk(2, 1)
        expected += (weights * (ids == chosen)).sum(1, True) * (nn.functional.silu(gate) * up @ second[expert])
    assert y.shape == x.shape and (not tokens or error(y, expected) < (0.15 if quantize_input else 0.02))


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("case", ["gpt-oss", "qwen3", "grouped", "llama 4"])
def test_a_merge_gives_float_layers_where_there_was_an_adapter(case, safe_merge, place, tmp_path):
    ours, theirs = adapted_pair(case, place)
    others = {name for name in packed_names(ours.get_base_model()) if "base_layer" not in name}
    ours, theirs = (each.merge_and_unload(safe_merge=safe_merge) for each in (ours, theirs))
    assert packed_names(ours) == others and bool(others) == (case == "llama 4") == hasattr(
        ours.config, "quantization_config"
    )
    assert error(logits(ours), logits(theirs)) < 0.03
    for name, parameter in ours.named_parameters():
        torch.testing.assert_close(parameter, theirs.get_parameter(name))
    ours.save_pretrained(tmp_path)
    again = mx.from_pretrained(library("transformers"), tmp_path) if others else stock("AutoModelForCausalLM", tmp_path)
    assert_same_state(again.state_dict(), ours.state_dict())


def test_a_merge_can_be_undone_and_follows_a_cast_of_the_parameters():
    packed, twin = pair("qwen3_moe")
    prepared = library("peft").prepare_model_for_kbit_training(packed.bfloat16())
    model = with_adapters(prepared, init_lora_weights=False)
    adapted = logits(model)
    model.merge_adapter()
    assert not packed_names(model) and error(logits(model), adapted) < 0.03
    model.unmerge_adapter()
    assert error(logits(model), adapted) < 0.03
    assert error(logits(model.unload()), logits(twin)) < 0.01


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_dora_is_as_on_the_float_model(family, place):
    ours, theirs = (with_adapters(base, use_dora=True, init_lora_weights=False) for base in pair(family, place))
    for each in ours, theirs:
        for name in filter(lambda name: "magnitude" in name, trained(each.eval())):
            each.get_parameter(name).data[::2] *= 1.25
    assert error(logits(ours), logits(theirs)) < 0.03
    assert_same_gradients(ours, theirs)
    assert error(logits(ours.merge_and_unload()), logits(theirs.merge_and_unload())) < 1e-4


def test_another_kind_of_adapter_merges_too():
    peft = library("peft")
    ours, theirs = (
        peft.get_peft_model(base, peft.IA3Config(init_ia3_weights=False))
        for base in pair("llama")
        if torch.manual_seed(1)
    )
    assert error(logits(ours), logits(theirs)) < 0.03
    assert error(logits(ours.merge_and_unload()), logits(theirs)) < 0.03


@pytest.mark.parametrize("kind", ["LoraConfig", "IA3Config"])
def test_unloading_gives_the_packed_model_back(kind):
    peft, model = library("peft"), mx.quantize_model(llama())
    before = copy.deepcopy(model)
    assert peft.get_peft_model(model, getattr(peft, kind)()).unload() is model
    assert torch.equal(logits(model), logits(before))
    assert model.model.layers[0].self_attn.v_proj.weight.dtype == torch.uint8


def test_only_pefts_tuners_of_packed_models_change_their_class():
    class Own(nn.Module):
        def inject_adapter(self):
            pass

    (own := Own()).model = mx.quantize_model(llama())
    assert type(own) is Own and type(with_adapters(llama()).base_model) is library("peft").LoraModel
    assert with_adapters(own.model).peft_config["default"]._custom_modules is None


def test_experts_that_a_kernel_config_replaced_refuse_an_adapter():
    model = tiny("gpt_oss")
    model.config.quantization_config = None
    model.model.layers[1].mlp.experts = mx.layers.MXFP4ExpertsLayout(model.config)
    with pytest.raises(ValueError, match="layers.1.mlp.experts, which a KernelConfig"):
        with_adapters(model, **BY_PARAMETER)
    assert trained(with_adapters(model, target_parameters=["0.mlp.experts.down_proj"]))


@pytest.mark.parametrize(
    "copies", [{"modules_to_save": ["o_proj", "experts"]}, {"layer_replication": [(0, 2), (1, 2)]}]
)
def test_what_peft_copies_trains_as_on_the_float_model(copies):
    options = dict(target_modules=["q_proj"], init_lora_weights=False, **copies)
    assert_same_gradients(*(with_adapters(base, **options) for base in pair("qwen3_moe")))


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_what_needs_float_weights_says_so_and_leaves_the_model(layout, start):
    model = mx.quantize_model(llama())
    before, names = copy.deepcopy(model.state_dict()), list(dict(model.named_parameters()))
    with pytest.raises(RuntimeError, match="packed as MXFP4.*PiSSA"):
        with_adapters(model, init_lora_weights=start)
    assert_same_state(model.state_dict(), before)
    assert list(dict(model.named_parameters())) == names
    assert model.model.layers[0].self_attn.q_proj.weight.dtype == torch.uint8


def test_one_layers_merge_raises():
    for model in adapted_pair("qwen3")[0], adapted_pair("gpt-oss")[0]:
        block, before = model.get_base_model().model.layers[0], logits(model)
        with pytest.raises(RuntimeError, match="packed as MXFP4"):
            (block.self_attn.q_proj if model.config.model_type == "qwen3_moe" else block.mlp.experts).merge()
        assert torch.equal(logits(model), before)


def test_a_model_is_quantised_before_it_gets_adapters():
    with pytest.raises(ValueError, match="has adapters"):
        mx.quantize_model(with_adapters(llama()))


def test_a_model_with_adapters_copies_and_pickles():
    model = adapted_pair("qwen3")[0]
    assert b"mxfp4_gemm." not in (pickled := pickle.dumps(model))
    for twin in copy.deepcopy(model), pickle.loads(pickled):
        assert torch.equal(logits(twin), logits(model))
        assert error(logits(twin.merge_and_unload()), logits(model)) < 0.03


@pytest.mark.parametrize("base", ["float", "packed"])
@pytest.mark.parametrize("case", ["gpt-oss", "qwen3"])
def test_an_adapters_folder_opens_by_its_name(case, base, tmp_path):
    (family, _, targets), transformers = MIXTURES[case], library("transformers")
    tiny(family).save_pretrained(tmp_path / "float")
    mx.from_pretrained(transformers, tmp_path / "float").save_pretrained(tmp_path / "packed")
    model = with_adapters(mx.from_pretrained(transformers, tmp_path / base), init_lora_weights=False, **targets)
    for name in trained(model):
        model.get_parameter(name).data = model.get_parameter(name).bfloat16()  # as transformers loads them
    model.save_pretrained(tmp_path / "adapter")
    again = mx.from_pretrained(transformers, tmp_path / "adapter")
    assert packed_names(again) == packed_names(model.get_base_model()) and torch.equal(logits(again), logits(model))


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


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_model_with_adapters_compiles_whole(family):
    targets = ["q_proj", "gate_proj", "up_proj", "down_proj"]  # peft's own code for a router doesn't trace
    model = with_adapters(mx.quantize_model(tiny(family)), init_lora_weights=False, target_modules=targets)
    with torch.no_grad():
        assert torch.equal(
            torch.compile(model, fullgraph=True, backend="eager")(TOKENS, use_cache=False).logits, logits(model)
        )


def test_trainer_resumes_an_adapter_on_experts(tmp_path):
    transformers = library("transformers")
    tiny("gpt_oss").save_pretrained(tmp_path / "base")
    options = transformers.TrainingArguments(
        tmp_path, max_steps=2, save_steps=1, learning_rate=0.02, gradient_checkpointing=True, bf16=True, use_cpu=True
    )
    data, results = [{"input_ids": tokens, "labels": tokens} for tokens in TOKENS], []
    for checkpoint in None, tmp_path / "checkpoint-1":
        model = with_adapters(mx.from_pretrained(transformers, tmp_path / "base"), **BY_PARAMETER)
        transformers.Trainer(model, options, train_dataset=data).train(checkpoint and str(checkpoint))
        results.append({name: model.get_parameter(name).detach() for name in trained(model)})
    assert all(each.any() for each in results[0].values())
    assert_same_state(*results)


def test_the_example_learns_its_sentence(tmp_path):
    library("peft")
    output, sentence = run_script("examples/finetune.py", tmp_path).stdout, "'Four bits are enough to learn this.'"
    assert output.count(sentence) == 2 and f"With the adapter: {sentence}" in output and f"Merged: {sentence}" in output
    assert not mx.read_weights(stock("AutoModelForCausalLM", tmp_path / "merged").state_dict())
    assert packed_names(mx.from_pretrained(library("transformers"), tmp_path / "adapter"))


def test_the_benchmark_of_a_step(tmp_path):
    library("peft")
    sizes = dict(num_hidden_layers=1, num_local_experts=4, hidden_size=64, intermediate_size=32, vocab_size=96)
    options = "--config", json.dumps(sizes | {"num_attention_heads": 8}), "--tokens", 520, "--steps", 1
    run_script("benchmarks/lora_step.py", *options, "--output", tmp_path / "step.json")
    results = json.loads((tmp_path / "step.json").read_text())
    assert [row["loss"] for row in results["rows"]] == pytest.approx([results["rows"][-1]["loss"]] * 4, rel=1e-4)
    assert results["trained"] == 8 * (4 * (64 + 512) + 4 * (64 + 64 + 32 + 64))
    assert min(results["cosine_with_the_bf16_gradient"].values()) > 0.999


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
