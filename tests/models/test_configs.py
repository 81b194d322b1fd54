"""A writer's config is heeded, and what a packed model saves is true to its own."""

import copy
import itertools
import json
import shutil
import sys
import warnings

import pytest
import torch

import mxfp4_gemm as mx
import oracle
from model_kit import CHECKPOINTS, M, assert_same_state, auto_class, error, library, llama, stock, tiny
from test_gpt_oss import checkpoint, gpt_oss

FOLDER = CHECKPOINTS / "llmcompressor-a16"
CONFIGS = {
    path.parent.name: json.loads(path.read_text())["quantization_config"] for path in CHECKPOINTS.glob("*/config.json")
}
GROUP, TRANSFORM = "config_groups/group_0", "transform_config/config_groups/v/apply/0/location"
TORCHAO = CONFIGS["torchao-w4a4"]["quant_type"]["default"]
QUARK_W4A4 = CONFIGS["quark-a16"]["global_quant_config"] | {
    "input_tensors": CONFIGS["quark-a16"]["global_quant_config"]["weight"] | {"is_dynamic": True}
}


def changed(name, changes):
    config = copy.deepcopy(CONFIGS[name])
    for path, value in changes.items():
        node, (*parents, last) = config, path.split("/")
        for key in parents:
            node = node[int(key) if isinstance(node, list) else key]
        node[last] = copy.deepcopy(value)
    return config


def tensors(folder=FOLDER):
    return library("safetensors.torch").load_file(folder / "model.safetensors")


def built(folder=FOLDER, quantization_config=None, kind="AutoModelForCausalLM"):
    transformers = library("transformers")
    config = transformers.AutoConfig.from_pretrained(folder)
    if quantization_config:
        config.quantization_config = quantization_config
    return getattr(transformers, kind).from_config(config, dtype=torch.bfloat16).eval()


def load_quietly(model, state, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return mx.load_quantized(model, state, **options)


@pytest.mark.parametrize(("name", "quantize_input"), [("llmcompressor-a16", False), ("llmcompressor-w4a4", True)])
def test_the_writers_logits_before_and_after_a_save(name, quantize_input, tmp_path):
    expected = torch.load(CHECKPOINTS / name / "expected.pt")
    model = load_quietly(built(CHECKPOINTS / name), tensors(CHECKPOINTS / name), quantize_input=quantize_input)
    model.save_pretrained(tmp_path)
    again = load_quietly(built(tmp_path), tensors(tmp_path), quantize_input=quantize_input)
    for each in (model, again):
        assert error(each(expected["input_ids"]).logits, expected["logits"]) < 0.04
    with pytest.warns(UserWarning, match=f"asks for quantize_input={quantize_input}, but"):
        mx.load_quantized(built(tmp_path), tensors(tmp_path), quantize_input=not quantize_input)
    with pytest.raises(RuntimeError, match="mismatch"):
        stock("AutoModelForCausalLM", tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("autoround-had", {"rotation_config/backend": "inplace"}, "hadamard rotation"),
        ("autoround-had", {"rotation_config/hadamard_type": "random_hadamard"}, "lacks .*hadamard_matrix"),
        ("autoround-had", {"rotation_config/block_size": 96}, "hadamard rotation"),
        ("autoround-w4a4", {"data_type": "mx_int"}, "q_proj are 4-bit mx_int; expected MXFP4"),
        ("quark-rot", {"algo_config/0/online_config/use_input_prescale": True}, "smoothing scale"),
        ("autoround-w4a4", {"extra_config": {"a": {"rotation_config": {"block_size": 32}}}}, "rotation"),
        ("autoround-w4a4", {"spinquant_config": {"r1": True}}, "spinquant_config"),
        ("llmcompressor-quip-v32", {}, "rotation at 'input'"),
        ("llmcompressor-quip-v32", {TRANSFORM: "output"}, "rotation at 'output'"),
        ("llmcompressor-a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask sparsity"),
        ("llmcompressor-a16", {"version": "0.13.0"}, "0.13.0. .* stored each scale 2 too low"),
        ("llmcompressor-a16", {"version": "0.12.3.a20251114"}, "2 too low"),
        ("llmcompressor-a16", {"version": "0.13.1.a20260109"}, "2 too low"),
        ("llmcompressor-a16", {"version": "0.13.1.dev1+g08fa977"}, "2 too low"),
        ("llmcompressor-a16", {"config_groups": [1]}, "is not laid out as"),
        ("llmcompressor-a16", {"quant_method": "new", "hadamard_group_size": 32}, "hadamard_group_size"),
        ("llmcompressor-a16", {f"{GROUP}/targets": ["Linear", "re:*.mlp"]}, r"'\*.mlp' is no regular expression"),
        ("llmcompressor-quip-v32", {TRANSFORM.replace("location", "ignore"): ["re:("]}, r"'\(' is no regular"),
        ("autoround-w4a4", {"extra_config": {"*.mlp": {"act_bits": 16}}}, r"'\*.mlp' is no regular expression"),
        ("torchao-w4a4", {"quant_type/default/_data": {"fqn_to_config": {"re:[": TORCHAO}}}, r"'\[' is no regular"),
        ("quark-rot", {}, "online rotation"),
        ("quark-rot", {"algo_config/0/online_r1_rotation": False, "algo_config/0/r4": True}, "online rotation"),
        ("quark-a16", {"algo_config": [{"name": "svdquant"}]}, "svdquant"),
    ],
)
def test_what_would_give_garbage_is_refused(name, changes, message):
    model = built(FOLDER, changed(name, changes))
    modules, before = list(model.modules()), copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        mx.load_quantized(model, tensors())
    assert list(model.modules()) == modules and model.config.quantization_config == changed(name, changes)
    assert_same_state(model.state_dict(), before)


@pytest.mark.parametrize(
    ("name", "changes", "quantize_input", "message"),
    [
        ("llmcompressor-a16", {}, True, "asks for quantize_input=False, but .* quantize_input=True"),
        ("llmcompressor-w4a4", {}, False, "asks for quantize_input=True, but .* quantize_input=False"),
        ("llmcompressor-w4a8", {}, False, "asks for quantize_input='fp8'"),
        ("llmcompressor-kv", {}, False, "kv_cache_scheme"),
        ("llmcompressor-a16", {f"{GROUP}/output_activations": {"num_bits": 8}}, False, "output_activations"),
        ("llmcompressor-a16", {"quant_method": "new"}, False, "unknown quant_method 'new'"),
        ("autoround-w4a4", {}, True, "input_rounding='floor', but"),
        ("autoround-w4a4", {"act_data_type": "mx_fp_rceil"}, True, "input_rounding='rceil', but"),
        ("torchao-w4a4", {}, True, "input_rounding='rceil', but"),
        ("quark-w4fp8", {}, False, "asks for quantize_input='fp8'"),
        ("quark-a16", {"layer_quant_config": {"*.up_proj": QUARK_W4A4}}, True, "asks for quantize_input=False"),
    ],
)
def test_what_would_differ_is_warned_of(name, changes, quantize_input, message):
    with pytest.warns(UserWarning, match=message) as caught:
        mx.load_quantized(built(FOLDER, changed(name, changes)), tensors(), quantize_input=quantize_input)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("name", "changes", "quantize_input"),
    [
        ("quark-a16", {"global_quant_config": QUARK_W4A4, "algo_config": [{"name": "awq"}]}, True),
        ("quark-rot", {"algo_config/0/online_r1_rotation": False}, False),
        ("llmcompressor-quip-v32", {TRANSFORM: "weight_output"}, False),
        ("llmcompressor-a16", {"sparsity_config": {"format": "dense"}, "version": "0.14.0"}, False),
        ("llmcompressor-a16", {"version": "0.13.1.a20260115"}, False),
        ("llmcompressor-a16", {"version": "0.13.1a20260203"}, False),
        (
            "autoround-had",
            {"act_bits": 16, "rotation_config": {"backend": "inplace", "allow_online_rotation": False}},
            False,
        ),
    ],
)
def test_what_is_folded_into_the_weights_loads(name, changes, quantize_input):
    load_quietly(built(FOLDER, changed(name, changes)), tensors(), quantize_input=quantize_input)


@pytest.mark.parametrize("name", ["llmcompressor-w4a4", "torchao-w4a4"])
def test_the_default_product_is_the_configs(name):
    expected = torch.load(CHECKPOINTS / name / "expected.pt")
    model = load_quietly(built(CHECKPOINTS / name), tensors(CHECKPOINTS / name))
    assert error(model(expected["input_ids"]).logits, expected["logits"]) < 0.04


def open_by(entry, folder):
    if entry == "load_quantized":
        return mx.load_quantized(built(folder), tensors(folder))
    return pytest.importorskip("mxfp4_transformers", exc_type=ImportError).from_pretrained(folder)


@pytest.mark.parametrize("entry", ["load_quantized", "from_pretrained"])
def test_a_rotation_that_only_the_config_shows(entry, tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "autoround-had", tmp_path / "old")
    config, expected = json.loads((folder / "config.json").read_text()), torch.load(folder / "expected.pt")
    stated = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="weight_packed, but the model's config has no quantization_config"):
        open_by(entry, folder)
    (folder / "config.json").write_text(json.dumps(config | {"compression_config": stated}))
    model = open_by(entry, folder)
    assert error(model(expected["input_ids"]).logits, expected["logits"]) < 0.4  # 1.6 without the rotation
    assert "compression_config" not in model.config.to_dict()


def rotating_each(names):
    uses = {name: {"targets": [name], "location": "input"} for name in names}
    groups = {f"r{name}": {"type": "random-matrix", "apply": [use]} for name, use in uses.items()}
    return changed("llmcompressor-a16", {"transform_config": {"config_groups": groups}})


NAMING_EACH = {
    "compressed-tensors": lambda names: changed("llmcompressor-w4a4", {f"{GROUP}/targets": names}),
    "rotations": rotating_each,
    "quark": lambda names: changed("quark-a16", {"layer_quant_config": dict.fromkeys(names, QUARK_W4A4)}),
    "auto-round": lambda names: changed("autoround-w4a4", {"extra_config": dict.fromkeys(names, {"act_bits": 8})}),
    "torchao": lambda names: changed(
        "torchao-w4a4", {"quant_type/default/_data": {"fqn_to_config": dict.fromkeys(names, TORCHAO)}}
    ),
    "ours": lambda names: {
        "quant_method": "mxfp4-gemm",
        "layers": dict.fromkeys(names, {"quantize_input": True, "input_rounding": "even"}),
    },
}


@pytest.mark.parametrize("writer", NAMING_EACH)
def test_a_config_that_names_each_matrix_takes_work_in_proportion(writer):
    def calls_for(count):
        model = torch.nn.Sequential(*(torch.nn.Linear(32, 1, bias=False) for _ in range(count)))
        names, calls = [str(index) for index in range(count)], itertools.count()
        model.config = library("transformers").PreTrainedConfig(quantization_config=NAMING_EACH[writer](names))
        layer = dict(zip(("weight", "weight_scale"), oracle.quantize(torch.ones(1, 32)), strict=True))
        state = {f"{name}.{key}": value for name in names for key, value in layer.items()}
        state |= {f"{name}.r{name}_input.weight": torch.eye(32) for name in names if writer == "rotations"}
        # torch's own loader compares each key with each child of a module.
        sys.setprofile(lambda frame, *_: frame.f_globals["__name__"].startswith(mx.__name__) and next(calls))
        try:
            mx.load_quantized(model, state)
        finally:
            sys.setprofile(None)
        return next(calls)

    assert calls_for(160) < 4.2 * calls_for(40)


def test_the_config_of_a_part_is_read():
    with pytest.raises(ValueError, match="rotation"):
        state = {f"0.{key}": value for key, value in tensors().items()}
        mx.load_quantized(torch.nn.Sequential(built(FOLDER, CONFIGS["quark-rot"])), state)


def test_a_config_that_models_share_still_speaks_for_its_writer():
    first = built(FOLDER, CONFIGS["llmcompressor-w4a4"])
    with pytest.warns(UserWarning, match="quantize_input=True"):
        mx.load_quantized(first, tensors(), quantize_input=False)
    load_quietly(type(first)(first.config), tensors(), quantize_input=True)


def test_quarks_config_is_kept_only_while_it_is_true():
    model = load_quietly(built(FOLDER, CONFIGS["quark-a16"]), tensors())
    assert model.config.quantization_config == CONFIGS["quark-a16"]
    assert mx.quantize_model(model, skip=()).config.quantization_config["quant_method"] == "mxfp4-gemm"


def test_a_save_keeps_the_rotation_that_hooks_may_have_applied(tmp_path):
    mx.quantize_model(built(FOLDER, CONFIGS["autoround-had"])).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="hadamard rotation"):
        mx.load_quantized(built(tmp_path), tensors(tmp_path))


def test_a_model_that_stays_float_keeps_its_config():
    assert not hasattr(mx.quantize_model(llama(), skip="*").config, "quantization_config")


@pytest.mark.parametrize("start", ["loaded", "quantised"])
def test_transformers_opens_experts_in_the_published_format(start, tmp_path):
    library("accelerate")
    transformers, model = library("transformers"), gpt_oss()
    if start == "loaded":
        mx.load_quantized(model, checkpoint())
    else:
        mx.quantize_model(model, skip=("lm_head", "self_attn"))
    model.save_pretrained(tmp_path)
    assert_same_state(load_quietly(built(tmp_path), tensors(tmp_path)).state_dict(), model.state_dict())
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "device_map": "cpu"}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options).state_dict()
    for name, pair in mx.read_weights(model.state_dict()).items():
        assert torch.equal(theirs[name].double().mT, oracle.dequantize(*pair))


@pytest.mark.parametrize(
    ("skip", "quantize_input", "message"),
    [
        (("lm_head",), False, "mismatch"),
        (("lm_head", "self_attn"), True, "quant_method"),
        (("lm_head", "self_attn", "*.layers.1"), False, "quant_method"),
    ],
)
def test_transformers_refuses_other_packed_experts(skip, quantize_input, message, tmp_path):
    model = mx.quantize_model(gpt_oss(), skip=skip, quantize_input=quantize_input)
    model.save_pretrained(tmp_path)
    with pytest.raises((RuntimeError, ValueError), match=message):
        stock("AutoModelForCausalLM", tmp_path)
    again = load_quietly(built(tmp_path), tensors(tmp_path), quantize_input=quantize_input)
    assert_same_state(again.state_dict(), model.state_dict())


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3", "llava"])
def test_a_model_whose_keys_transformers_renames_loads_again(family, tmp_path):
    model, kind = mx.quantize_model(tiny(family)), auto_class(family)
    model.save_pretrained(tmp_path)
    again, tokens = mx.load_quantized(built(tmp_path, kind=kind), tensors(tmp_path)), torch.randint(96, (1, M))
    assert torch.equal(again(tokens).logits, model(tokens).logits)
    with pytest.raises(RuntimeError, match="mismatch"):
        stock(kind, tmp_path)
