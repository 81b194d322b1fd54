"""Checkpoints that mix formats, or keep layers in other pieces than their model, open and save again unchanged."""

import copy
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import families
import mxfp4_gemm as mx
from families import E4M3, FAMILIES
from model_kit import CHECKPOINTS, DEVICES, assert_same_state, library
from mxfp4_gemm.pretrained import fp8_layers

integration = pytest.importorskip("mxfp4_transformers", exc_type=ImportError)
pytestmark = pytest.mark.filterwarnings(
    "error:this save (keeps|is not in the format)",
    "ignore:(these weights are FP8|.* is left unquantised|the quantization_config|transformers can)",
)
WRITTEN = {path.name: path for path in sorted((CHECKPOINTS / "mixed").iterdir())}
PRODUCTS = {"modelopt-qwen3moe": "fp8", "quark-attnfp8": True, "quark-attnfp8-static": True}
TOKENS = torch.randint(3, 96, (2, 12), generator=torch.Generator().manual_seed(1))
QUERY, SIDECAR = "model.layers.0.self_attn.q_proj", "hf_quant_config.json"


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(tokens.to(model.device)).logits.float().cpu()


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """A checkpoint's folder, a function that opens one like it, and the logits of its dequantised model."""
    made = {}

    def make(name):
        kind = getattr(
            library("transformers"), FAMILIES[name].auto_class if name in FAMILIES else "AutoModelForCausalLM"
        )
        if name in FAMILIES:
            folder, floats = families.write(name, tmp_path_factory.mktemp(name))
            expected = {"input_ids": TOKENS, "logits": logits(kind.from_pretrained(floats))}
        else:
            folder, expected = WRITTEN[name], torch.load(WRITTEN[name] / "expected.pt")

        def distance(model):
            """Without the tokens that may go to another expert. In bf16, one of Quark's has two equal router logits."""
            errors = (logits(model, expected["input_ids"]) - expected["logits"]).norm(dim=-1).flatten()
            ties = (name == "quark-attnfp8") + 2 * (model.device.type != "cpu")
            return errors.sort(descending=True).values[ties:].norm() / expected["logits"].norm()

        def open_like(path=folder, **options):
            return integration.from_pretrained(path, **options)

        return SimpleNamespace(folder=folder, open=open_like, distance=distance)

    return lambda name: made.get(name) or made.setdefault(name, make(name))


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    """transformers' FP8 kernels come from the hub, so no test loads them. Calling this puts torch in their place."""
    module = library("transformers.integrations.finegrained_fp8")

    def unreachable():
        raise ImportError("no hub")

    def matmul(x, weight, scales, block_size, *arguments, **options):
        assert weight.dtype == E4M3 and scales.dtype in (torch.float32, families.E8M0)
        assert (block_size, scales.dim()) in (((128, 128), 2), (None, 0))
        scales = torch.kron(scales.float(), x.new_ones(block_size).float())[: len(weight)] if block_size else scales
        return x @ (weight.float() * scales).to(x.dtype).T

    def grouped_matmul(x, weight, scales, *, block_size, **options):
        return torch.cat([matmul(*each, block_size) for each in zip(x.chunk(len(weight)), weight, scales, strict=True)])

    def stand_in():
        found = SimpleNamespace(matmul=matmul, grouped_matmul=grouped_matmul)
        monkeypatch.setattr(module, "load_finegrained_fp8_kernel", lambda: found)
        monkeypatch.setattr(module, "is_deepgemm_loadable", lambda: False)
        monkeypatch.setattr(fp8_layers, "has_fp8", lambda device: True)

    monkeypatch.setattr(module, "load_finegrained_fp8_kernel", unreachable)
    return stand_in


def differences(first, second):
    """The keys of the tensors, and of the config's entries, that two folders don't have alike."""
    (a, first_config), (b, second_config) = families.read(first), families.read(second)
    a, b = (
        {key: (t.dtype, t.shape, t.flatten().view(torch.uint8).numpy().tobytes()) for key, t in each.items()}
        for each in (a, b)
    )
    a, b = a | first_config, b | second_config
    return {key for key in a | b if a.get(key) != b.get(key)}


def changed(folder, copy_to, tensors=None, **entries):
    """With other tensors, of which None removes one, and other entries in its quantization_config."""
    old, config = families.read(folder)
    config["quantization_config"] |= entries
    return families.save(copy_to, {key: t for key, t in (old | (tensors or {})).items() if t is not None}, config)


def in_fp8(model):
    return {key.split(".")[-2] for key, parameter in model.named_parameters() if parameter.dtype == E4M3}


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("name", [*FAMILIES, *WRITTEN])
def test_the_dequantised_models_logits_and_a_save_of_the_same_bytes(case, name, place, tmp_path):
    given = case(name)
    assert given.distance(given.open(device_map=place, quantize_input=False)) < 0.04
    model = given.open(device_map=place)
    packed = [module for module in model.modules() if hasattr(module, "quantize_input")]
    assert {module.quantize_input for module in packed} == {PRODUCTS.get(name, False)}
    stored = mx.read_weights(families.read(given.folder)[0])
    held = sum(data.numel() for key, (data, _) in stored.items() if not key.startswith("mtp") and "embed" not in key)
    assert sum(data.numel() for data, _ in mx.read_weights(model.state_dict()).values()) == held
    assert all(type(module) in (mx.Linear, mx.FusedExperts) for module in packed)
    torch.save(model, tmp_path / "model.pt")
    torch.load(tmp_path / "model.pt", weights_only=False).save_pretrained(tmp_path)
    # Nemotron's is a usual one, whose config is written anew.
    assert differences(given.folder, tmp_path) == ({"quantization_config"} if name == "nemotron" else set())


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("deepseek-v4", {"q_a_proj", "q_b_proj", "kv_proj", "o_a_proj", "o_b_proj", "gate_proj", "up_proj"}),
        ("mimo-v2", {"q_proj", "k_proj", "gate_proj", "up_proj"}),  # the shards of v end within blocks
        ("llmcompressor-fp8block", {"q_proj", "k_proj", "v_proj", "o_proj"}),
        ("llmcompressor-fp8dynamic", set()),
    ],
)
def test_fp8_layers_go_to_transformers_modules(case, kernels, name, layers, place, tmp_path):
    kernels()
    given = case(name)
    model = given.open(device_map=place)
    assert in_fp8(model) == layers and given.distance(model) < 0.04
    assert not in_fp8(given.open(quantize_input=False))
    model.save_pretrained(tmp_path / "same")
    assert not differences(given.folder, tmp_path / "same")
    model.save_pretrained(tmp_path / "own", save_original_format=False)
    assert torch.equal(logits(given.open(tmp_path / "own", device_map=place)), logits(model))


@pytest.mark.parametrize("name", ["deepseek-v4", "llmcompressor-fp8block"])
@pytest.mark.filterwarnings("ignore:this save is not in compressed")
def test_fp8_layers_are_expanded_by_dequantize_and_for_an_adapter(case, kernels, name, tmp_path):
    kernels()
    given, peft = case(name), library("peft")
    assert in_fp8(model := given.open())
    expected = given.open(quantize_input=False).dequantize().state_dict()
    assert_same_state(copy.deepcopy(model).dequantize().state_dict(), expected)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=r".*attn\.kv?_proj", use_dora=True))
    assert not in_fp8(adapted) and given.distance(adapted) < 0.04
    with pytest.warns(UserWarning, match="not in the format of the model's checkpoint"):
        adapted.merge_and_unload().save_pretrained(tmp_path)
    assert given.distance(given.open(tmp_path)) < 0.04


def test_only_layers_whose_writer_rounds_their_inputs_go_there(case, kernels, tmp_path):
    kernels()
    given = case("llmcompressor-fp8block")
    one_scale = changed(given.folder, tmp_path / "one", {f"{QUERY}.weight_scale": torch.tensor([0.001])})
    model = given.open(one_scale)
    assert model.get_submodule(QUERY).block_size is None
    assert torch.equal(logits(model), logits(given.open(one_scale, quantize_input=False)))
    groups = families.read(given.folder)[1]["quantization_config"]["config_groups"]
    groups["group_0"]["input_activations"] = None
    assert not in_fp8(given.open(changed(given.folder, tmp_path / "weight-only", config_groups=groups)))


def test_without_their_kernels_they_are_expanded(case, monkeypatch):
    monkeypatch.setattr(fp8_layers, "has_fp8", lambda device: True)
    with pytest.warns(UserWarning, match=r"can't load its FP8 kernels \(no hub\)"):
        model = case("ling").open()
    assert not in_fp8(model) and case("ling").distance(model) < 0.04


@torch.no_grad()
def test_a_save_has_what_was_trained_or_loaded_since(case, tmp_path):
    given = case("ling")
    model = given.open()
    model.model.norm.weight.mul_(2)
    model.model.layers[0].self_attn.conv1d.weight[0].mul_(2)
    model.config.rms_norm_eps = 0.1
    experts = model.model.layers[1].mlp.experts
    state = copy.deepcopy(experts.state_dict())
    state["gate_up_proj_scales"][2, -1] += 1
    experts.load_state_dict(state)
    model.save_pretrained(tmp_path)
    keys = "model.layers.0.attention.q_conv1d.weight", "model.layers.1.mlp.experts.2.up_proj.weight_scale_inv"
    assert differences(given.folder, tmp_path) == {"model.norm.weight", "rms_norm_eps", *keys}


def train_query(model):
    model.get_submodule(QUERY).weight.data[0] += 1


def change_product(model):
    model.model.layers[0].mlp.experts.quantize_input = "fp8"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (train_query, f"{QUERY}.weight has changed"),
        (change_product, "product or the rotation of model.layers.0.mlp.experts"),
        (lambda model: mx.quantize_model(model, skip="lm_head"), "k_proj has been replaced"),
    ],
)
@pytest.mark.filterwarnings("ignore:this save is not in compressed")
def test_what_the_format_cant_hold_is_saved_in_another(case, change, message, tmp_path):
    given = case("mlx-gptoss-q8")
    change(model := given.open())
    with pytest.warns(UserWarning, match=f"not in the format of the model's checkpoint, as .*{message}"):
        model.save_pretrained(tmp_path)
    assert torch.equal(logits(given.open(tmp_path)), logits(model)) and "quantization" not in families.read(tmp_path)[1]


def test_a_chosen_product_is_not_saved_silently(case, tmp_path):
    with pytest.warns(UserWarning, match="keeps its writer's config"):
        case("quark-attnfp8").open(quantize_input=False).save_pretrained(tmp_path)
    assert not differences(WRITTEN["quark-attnfp8"], tmp_path)


def test_a_new_head_takes_the_old_ones_place(tmp_path):
    source, kind = WRITTEN["mlx-qwen3moe"], library("transformers").AutoModelForSequenceClassification
    model = integration.from_pretrained(source, auto_class=kind)
    model.save_pretrained(tmp_path)
    assert differences(source, tmp_path) == {"architectures", "lm_head.scales", "lm_head.weight", "score.weight"}
    assert torch.equal(logits(integration.from_pretrained(tmp_path, auto_class=kind)), logits(model))


def test_floats_keep_the_checkpoints_dtype(case, tmp_path):
    source = changed(WRITTEN["mlx-qwen3moe"], tmp_path / "source", {"model.norm.weight": torch.rand(64)})
    case("mlx-qwen3moe").open(source, dtype=torch.float16).save_pretrained(tmp_path / "saved")
    assert differences(source, tmp_path / "saved") == {"dtype"}


def test_modelopts_own_file_is_enough(tmp_path):
    source = shutil.copytree(WRITTEN["modelopt-qwen3moe"], tmp_path / "source")
    tensors, config = families.read(source)
    del config["quantization_config"]
    model = integration.from_pretrained(families.save(source, tensors, config))
    assert model.get_submodule(QUERY).quantize_input == "fp8"
    model.save_pretrained(saved := tmp_path / "saved")
    assert not differences(source, saved)
    assert json.loads((saved / SIDECAR).read_text()) == json.loads((source / SIDECAR).read_text())
    (source / SIDECAR).write_text("{")
    with pytest.raises(OSError, match=f"{SIDECAR} is not valid JSON"):
        integration.from_pretrained(source)


@pytest.mark.parametrize("name", ["mlx-gptoss-q8", "mlx-llama", "mlx-qwen3moe", "quark-attnfp8-static"])
def test_load_quantized_takes_them_too(case, name):
    transformers = library("transformers")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(WRITTEN[name]))
    mx.load_quantized(model.eval(), families.read(WRITTEN[name])[0], quantize_input=False)
    assert case(name).distance(model) < 0.04 and isinstance(model.model.embed_tokens.weight, nn.Parameter)


GATE, SHARED = "model.layers.0.mlp.gate", "language_model.model.layers.1.block_sparse_moe.shared_experts"
FUSED = "model.layers.0.self_attn.qkv_proj.weight"


@pytest.mark.parametrize(
    ("name", "tensors", "entries", "message"),
    [
        ("quark-attnfp8", {f"{QUERY}.weight_scale": None}, {}, f"{QUERY}.weight .* FP8, and has no scales"),
        ("quark-attnfp8", {f"{QUERY}.weight_scale": torch.ones(63)}, {}, f"{QUERY}.weight_scale .* does not fit"),
        ("quark-attnfp8", {f"{QUERY}.weight_zero_point": torch.ones(64)}, {}, f"{QUERY}.weight .* looks like"),
        ("mlx-qwen3moe", {f"{GATE}.biases": None}, {}, f"{GATE}.weight has no offsets"),
        ("mlx-qwen3moe", {f"{GATE}.biases": torch.ones(4, 2)}, {}, f"{GATE}.scales .* does not fit"),
        ("mlx-qwen3moe", dict.fromkeys([f"{GATE}.biases", f"{GATE}.scales"], torch.ones(4, 3)), {}, "does not fit"),
        ("mlx-qwen3moe", {f"{QUERY}.scales": torch.ones(64, 4).byte()}, {}, f"{QUERY}.weight .* looks like NVFP4"),
        ("mlx-qwen3moe", {"model.norm.weight": torch.ones(1, 64)}, {}, "norm.weight has shape .* mlx-lm rearranges"),
        ("mlx-qwen3moe", {}, {"mode": "nvfp4"}, "are 4-bit nvfp4; expected MXFP4"),
        ("modelopt-qwen3moe", {}, {"quant_algo": "W4A8_AWQ"}, "are W4A8_AWQ; expected MXFP4"),
        ("mimo-v2", {}, {"weight_block_size": [96, 128]}, "weight_block_size .* powers of two"),
        ("mimo-v2", {}, {"mxfp4_block_size": 16}, r"in blocks of 16 \(mxfp4_block_size\)"),
        ("mimo-v2", {f"{FUSED}_scale_inv": torch.ones(5, 1)}, {}, "qkv_proj.weight and its scales have 640 and 5 rows"),
        ("mimo-v2", {f"{FUSED}_scale_inv": None}, {}, "qkv_proj.weight .* has no scales"),
        ("ling", {}, {"routed_experts_quant_method": "int4"}, r"are int4 \(routed_experts_quant_method\)"),
        (
            "minimax-m3",
            dict.fromkeys([f"{SHARED}.up_proj.weight", f"{SHARED}.up_proj.weight_scale"]),
            {},
            "lacks .*up_",
        ),
    ],
)
def test_a_bad_file_is_refused_by_name(case, name, tensors, entries, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        case(name).open(changed(case(name).folder, tmp_path, tensors, **entries))


def test_the_advice_for_an_unknown_method_works(case, tmp_path):
    folder = changed(WRITTEN["modelopt-qwen3moe"], tmp_path, quant_method="new")
    with pytest.raises(ValueError, match="unknown quant_method 'new'.* choose a quantize_input"):
        integration.from_pretrained(folder)
    assert case("modelopt-qwen3moe").distance(integration.from_pretrained(folder, quantize_input=False)) < 0.04
