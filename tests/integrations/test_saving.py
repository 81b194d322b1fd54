"""A float model is quantised as it loads, and what is saved opens with the same logits, here and elsewhere."""

import copy
import gc
import json
import pickle
import re
import weakref

import pytest
import torch

import mxfp4_gemm as mx
from model_kit import ROOT, assert_same_state, auto_class, library, run_script, stock, tiny
from mxfp4_gemm.checkpoints.targets import Targets
from test_configs import tensors

integration = pytest.importorskip("mxfp4_transformers", exc_type=ImportError)
FAMILIES = ["llama", "qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "llava"]
TOKENS = torch.arange(3, 27).view(2, 12)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@torch.no_grad()
def logits(model):
    if model.config.model_type != "llava":
        return model(TOKENS.to(model.device)).logits
    tokens = TOKENS.index_fill(1, torch.arange(4), model.config.image_token_id)
    return model(tokens, pixel_values=torch.linspace(-1, 1, 2 * 3 * 28 * 28).view(2, 3, 28, 28).bfloat16()).logits


def opened(folder, family="llama", **options):
    return integration.from_pretrained(
        folder, auto_class=getattr(library("transformers"), auto_class(family)), **options
    )


def quantised(family, tmp_path, changes=(), device_map=None, **options):
    """By transformers' own `from_pretrained`. Then the float model that was saved."""
    source = tiny(family, **dict(changes) | ({"image_token_id": 95} if family == "llava" else {}))
    source.save_pretrained(tmp_path / "float", max_shard_size="100KB")
    kind, config = getattr(library("transformers"), auto_class(family)), integration.Mxfp4GemmConfig(**options)
    return kind.from_pretrained(
        tmp_path / "float", quantization_config=config, device_map=device_map
    ), kind.from_pretrained(tmp_path / "float")


def stated(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("family", FAMILIES)
def test_quantise_save_and_load(family, tmp_path):
    model, source = quantised(family, tmp_path)
    count, expected = source.num_parameters(), logits(mx.quantize_model(source))
    assert_same_state(model.state_dict(), source.state_dict())
    assert b"mxfp4_gemm.pretrained" not in pickle.dumps(model._weight_conversions)
    model.save_pretrained(tmp_path / "packed")
    source.save_pretrained(tmp_path / "ours")
    assert stated(tmp_path / "packed")["quant_method"] == ("mxfp4" if family == "gpt_oss" else "compressed-tensors")
    for each in model, *(opened(tmp_path / name, family) for name in ("float", "packed", "ours")):
        assert torch.equal(logits(each), expected) and each.num_parameters() == count
    if family != "gpt_oss":  # transformers misreads llm-compressor's gpt-oss too
        library("compressed_tensors")
        theirs, report = stock(auto_class(family), tmp_path / "packed", output_loading_info=True)
        errors = (logits(theirs) - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)
        assert not any(report.values()) and errors.median() < 0.02  # a router's near tie may fall the other way


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("llama", {"tie_word_embeddings": True}, {"quantize_input": True, "rounding": "rceil"}),
        ("llama", {"attention_bias": True}, {"quantize_input": "fp8", "rotation": 32}),
        ("mixtral", {"hidden_act": "relu"}, {"quantize_input": True}),
        ("mixtral", {}, {"skip": ("lm_head", "*.0.mlp.experts")}),
        ("llava", {}, {"skip": ("lm_head", "vision_tower")}),
    ],
)
def test_the_options_reach_the_layers_and_the_saved_config(family, changes, options, tmp_path):
    model, source = quantised(family, tmp_path, changes, **options)
    expected = logits(mx.quantize_model(source, **options))
    copy.deepcopy(model).save_pretrained(tmp_path / "packed")
    config = stated(tmp_path / "packed") | {"quantization_status": "compressed"}  # another stops transformers
    library("compressed_tensors.quantization").QuantizationConfig.model_validate(config)
    assert torch.equal(logits(model), expected) and torch.equal(logits(opened(tmp_path / "packed", family)), expected)


def test_layers_with_products_and_rotations_of_their_own(tmp_path):
    model, _ = quantised("llama", tmp_path, rotation=32)
    first, second = model.model.layers[0].mlp.up_proj, model.model.layers[1].self_attn.k_proj
    first.quantize_input, first.input_rotation = True, first.input_rotation[:16, :16].sign() / 4
    second.quantize_input, second.input_rotation = "fp8", second.input_rotation.flip(0)
    model.save_pretrained(tmp_path / "packed")
    config = library("compressed_tensors.transform").TransformConfig(**stated(tmp_path / "packed")["transform_config"])
    assert [each.type for each in config.config_groups.values()] == ["hadamard", "hadamard", "random-hadamard"]
    assert torch.equal(logits(opened(tmp_path / "packed")), logits(model))


def test_the_packages_own_saves_open_with_each_layers_product(tmp_path):
    model = mx.quantize_model(tiny("llama"), quantize_input=True, input_rounding="floor", skip=("lm_head", "mlp"))
    mx.quantize_model(model, rotation=32).save_pretrained(tmp_path)
    assert torch.equal(logits(opened(tmp_path)), logits(model))
    assert torch.equal(logits(library("transformers").AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))

    model.model.layers[0].mlp.up_proj.quantize_input = "fp8"  # after the config was last rewritten
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(opened(tmp_path)), logits(model))

    plain = mx.quantize_model(tiny("llama"))
    plain.save_pretrained(tmp_path)
    del plain.config.quantization_config  # as version 1.0 saved it
    plain.config.save_pretrained(tmp_path)
    assert torch.equal(logits(opened(tmp_path)), logits(plain))


def test_own_keys_are_not_converted_again(tmp_path):
    model = mx.quantize_model(tiny("mixtral"))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(opened(tmp_path, key_mapping={"blocks": "layers"})), logits(model))  # as Kimi K2.5 has


def test_own_keys_can_be_asked_for(tmp_path):
    model, _ = quantised("mixtral", tmp_path)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_same_state(tensors(tmp_path), model.state_dict())


@pytest.mark.parametrize("route", [lambda folder: opened(folder), lambda folder: mx.quantize_model(tiny("llama"))])
def test_layers_inside_adapters_are_not_written(route, tmp_path):
    peft = library("peft")
    tiny("llama").save_pretrained(tmp_path)
    tuned = peft.get_peft_model(route(tmp_path), peft.LoraConfig(r=4, target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="q_proj.base_layer is inside an adapter"):
        tuned.get_base_model().save_pretrained(tmp_path / "packed")
    assert not (tmp_path / "packed").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.layers.1.mlp.up_proj.weight": None}, "lacks model.layers.1.mlp.up_proj.weight"),
        ({"model.layers.1.mlp.up_proj.weight": torch.ones(32, 64)}, r"up_proj.weight has shape \(32, 64\)"),
        ({"model.layers.2.mlp.up_proj.weight": torch.ones(64, 64)}, "layers.2.mlp.up_proj.weight, for which"),
    ],
)
def test_a_damaged_float_checkpoint_is_refused(changes, message, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    state = {key: value.clone() for key, value in (tensors(tmp_path) | changes).items() if value is not None}
    library("safetensors.torch").save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        opened(tmp_path)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_lora_trains_and_its_adapter_is_saved(family, tmp_path):
    peft, (model, _) = library("peft"), quantised(family, tmp_path)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "o_proj"]))
    optimizer, losses = torch.optim.AdamW([each for each in tuned.parameters() if each.requires_grad], lr=1e-2), []
    for _ in range(4):
        losses.append(tuned(TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.9 * losses[0]
    tuned.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(opened(tmp_path / "float"), tmp_path / "adapter")
    assert torch.equal(logits(again), logits(tuned))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("place", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_generating_with_a_static_cache_needs_one_graph(family, place, tmp_path):
    quantised(family, tmp_path, device_map=place)[0].save_pretrained(tmp_path / "packed")
    model = opened(tmp_path / "packed", device_map=place)
    config = library("transformers").CompileConfig(
        fullgraph=True, **{"backend": "aot_eager", "mode": None} if place == "cpu" else {}
    )
    config._compile_all_devices = True
    options = dict(
        max_new_tokens=6, min_new_tokens=6, do_sample=False, return_dict_in_generate=True, output_logits=True
    )
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    output = model.generate(TOKENS.to(place), cache_implementation="static", compile_config=config, **options)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    with torch.no_grad():
        expected = model(output.sequences).logits[:, TOKENS.shape[1] - 1 : -1].float()
    assert ((torch.stack(output.logits, 1) - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.03


def test_a_model_is_freed_when_its_last_name_goes(tmp_path):
    quantised("llama", tmp_path)[0].save_pretrained(tmp_path / "packed")
    for name in "float", "packed":
        model = opened(tmp_path / name)
        gc.collect()
        layer = weakref.ref(model.model.layers[0].mlp.up_proj)
        del model
        assert layer() is None


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("qwen3_moe", {"moe_intermediate_size": 1024})])
def test_loading_holds_the_packed_model_and_at_most_one_layer(family, changes, tmp_path):
    sizes = dict(hidden_size=1024, intermediate_size=4096, num_hidden_layers=3) | changes
    tiny(family, **sizes).save_pretrained(tmp_path)
    output = run_script("benchmarks/loading.py", tmp_path).stdout
    layer = float(re.search(r"layer has ([\d.]+) MB", output)[1])
    figures = re.findall(r"peak ([\d.]+) MB, packed model ([\d.]+) MB, of which ([\d.]+)", output)
    assert len(figures) == 2
    for peak, size, kept in (map(float, each) for each in figures):
        assert 0.9 * size < kept <= peak < kept + layer


@pytest.mark.parametrize("change", [None, torch.ones(32, 32)], ids=["missing", "misshapen"])
def test_a_damaged_expert_is_refused(change, tmp_path):
    tiny("qwen3_moe").save_pretrained(tmp_path)
    state = tensors(tmp_path) | {"model.layers.1.mlp.experts.3.down_proj.weight": change}
    kept = {key: value.clone() for key, value in state.items() if value is not None}
    library("safetensors.torch").save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises((ValueError, RuntimeError), match="experts.down_proj has shape|conversion"):
        opened(tmp_path)


def test_the_time_for_a_layers_names_does_not_follow_the_depth(tmp_path, monkeypatch):
    """Each block's modules hold the config, and so are roots from which it may count names."""
    find, counts = Targets.find, []
    monkeypatch.setattr(Targets, "find", lambda self, names: counts[-1].append(len(names)) or find(self, names))
    for depth in 1, 6:
        quantised("qwen3_moe", tmp_path / str(depth), {"num_hidden_layers": depth})[0].save_pretrained(
            tmp_path / "packed"
        )
        counts.append([])
        opened(tmp_path / "packed")
    assert max(counts[0]) == max(counts[1])


def test_the_docs_lines_lead_to_a_folder_that_pipeline_opens(tmp_path, monkeypatch):
    library("compressed_tensors")
    transformers, tokenizers = library("transformers"), library("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(96)}, unk_token="w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "source")
    tiny("llama").save_pretrained(tmp_path / "source")
    lines = next(
        block
        for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/transformers.md").read_text(), re.S)
        if "save_pretrained" in block
    )
    monkeypatch.chdir(tmp_path)
    exec(re.sub(r'"[\w-]+/[\w.-]+"', '"source"', lines).replace('"cuda"', '"cpu"'), names := {})

    (folder,) = set(tmp_path.iterdir()) - {tmp_path / "source"}
    answer = transformers.pipeline("text-generation", str(folder), device="cpu")(
        "w5 w9", max_new_tokens=1, do_sample=False
    )
    token = names["model"](torch.tensor([[5, 9]], device=names["model"].device)).logits[0, -1].argmax()
    assert answer[0]["generated_text"].endswith(f"w{token}")
