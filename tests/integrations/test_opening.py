"""`from_pretrained` gives each writer's own logits, or an error that names the cause."""

import json
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import mxfp4_gemm as mx
import oracle
from model_kit import CHECKPOINTS, DEVICES, ROOT, library, tiny
from test_configs import CONFIGS, GROUP, QUARK_W4A4, TRANSFORM, changed, tensors

pytestmark = pytest.mark.filterwarnings("ignore:.*cache stay unquantised")
integration = pytest.importorskip("mxfp4_transformers", exc_type=ImportError)
# FP8 activations are rounded in other groups, and auto-round rounds its rotation to bf16.
LOOSE = {"llmcompressor-w4a8": 0.1, "quark-w4fp8": 0.1, "autoround-had": 0.25}
DOWN, QUERY = "model.layers.1.mlp.down_proj", "model.layers.0.self_attn.q_proj"


@torch.no_grad()
def distance(model, name, ties=0):
    """From the writer's logits, without the `ties` worst tokens."""
    expected = torch.load(CHECKPOINTS / name / "expected.pt")
    logits = model(expected["input_ids"].to(model.device)).logits.cpu()
    errors = (logits.double() - expected["logits"]).norm(dim=-1).flatten().sort(descending=True).values
    return float(errors[ties:].norm() / expected["logits"].double().norm())


def variant(tmp_path, name, config=None, state=None):
    """A copy of a checkpoint, with changes to its quantization_config and its tensors. None removes a tensor."""
    folder = shutil.copytree(CHECKPOINTS / name, tmp_path / name)
    whole = json.loads((folder / "config.json").read_text()) | {"quantization_config": changed(name, config or {})}
    (folder / "config.json").write_text(json.dumps(whole))
    kept = {
        key: value.contiguous().clone() for key, value in (tensors(folder) | (state or {})).items() if value is not None
    }
    library("safetensors.torch").save_file(kept, folder / "model.safetensors")
    return folder


def products(model):
    return {name: layer.quantize_input for name, layer in model.named_modules() if hasattr(layer, "quantize_input")}


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("name", sorted(CONFIGS))
def test_each_writers_logits(name, place):
    model = integration.from_pretrained(CHECKPOINTS / name, device_map=place)
    floats = [key for key, value in model.named_parameters() if "proj" in key and not key.endswith("bias")]
    assert not floats and {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {place}
    # One of gpt-oss's tokens has two router logits 0.0003 apart. Exact arithmetic, too, picks another expert there.
    # A GPU rounds differently from the writer's CPU in every layer, and W4A4 magnifies that.
    on_gpu = 0.15 * (place != "cpu" and True in set(products(model).values()))
    ties = ("gptoss" in name) + 2 * (place != "cpu" and any(isinstance(each, mx.Experts) for each in model.modules()))
    assert distance(model, name, ties) < max(LOOSE.get(name, 0.04), on_gpu)


def test_a_chosen_product_goes_before_the_configs():
    with pytest.warns(UserWarning, match="results will differ"):
        model = integration.from_pretrained(CHECKPOINTS / "llmcompressor-w4a4", quantize_input="fp8")
    assert set(products(model).values()) == {"fp8"}


W4A4_GROUP = CONFIGS["llmcompressor-w4a4"]["config_groups"]["group_0"]
TORCHAO = CONFIGS["torchao-w4a4"]["quant_type"]["default"]
TORCHAO_FP8 = changed("torchao-w4a4", {"quant_type/default/_data/activation_dtype/_data": "float8_e4m3fn"})


@pytest.mark.parametrize(
    ("name", "changes", "usual", "own"),
    [
        ("llmcompressor-a16", {"config_groups/a": W4A4_GROUP | {"targets": ["re:.*1.mlp.down"]}}, False, True),
        ("llmcompressor-a16", {"config_groups/z": W4A4_GROUP | {"targets": [DOWN]}}, False, True),
        ("quark-a16", {"layer_quant_config": {"*1.mlp.down*": QUARK_W4A4}}, False, True),
        ("autoround-w4a4", {"extra_config": {DOWN: {"act_bits": 16}}}, True, False),
        ("autoround-w4a4", {"extra_config": {r".*1\.mlp\.down.*": {"act_bits": 8}}}, True, "fp8"),
        (
            "torchao-w4a4",
            {
                "quant_type/default/_data": {
                    "fqn_to_config": {"_default": TORCHAO, DOWN: TORCHAO_FP8["quant_type"]["default"]}
                }
            },
            True,
            "fp8",
        ),
    ],
)
def test_the_product_is_read_layer_by_layer(name, changes, usual, own, tmp_path):
    found = products(integration.from_pretrained(variant(tmp_path, name, changes)))
    assert found.pop(DOWN) == own and set(found.values()) == {usual}


def test_a_config_may_use_the_checkpoints_names_for_renamed_layers(tmp_path):
    group = W4A4_GROUP | {"targets": [r"re:.*1\.block_sparse_moe\.experts\.\d+\."]}
    found = products(
        integration.from_pretrained(variant(tmp_path, "llmcompressor-mixtral", {"config_groups/a": group}))
    )
    assert [name for name, product in found.items() if product] == ["model.layers.1.mlp.experts"]


@pytest.mark.parametrize("kind", ["hadamard", "random-hadamard", "random-matrix"])
@pytest.mark.parametrize(("inverse", "randomize", "head_dim"), [(False, False, None), (True, True, 32)])
@torch.no_grad()
def test_each_rotation_of_compressed_tensors_own(kind, inverse, randomize, head_dim, tmp_path):
    """Also on a layer that the checkpoint keeps in floats."""
    transform, name = library("compressed_tensors.transform"), "llmcompressor-a16"
    use = {"targets": ["re:.*q_proj", "lm_head"], "location": "input", "inverse": inverse}
    scheme = {"type": kind, "apply": [use], "randomize": randomize, "head_dim": head_dim}
    config, theirs = {"config_groups": {"v": scheme}}, torch.nn.ModuleDict({"lm_head": torch.nn.Linear(128, 128)})
    transform.apply_transform_config(theirs, transform.TransformConfig(**config))
    stored = {key: value for key, value in theirs.state_dict().items() if "v_input" in key}
    plain = integration.from_pretrained(CHECKPOINTS / name, dtype=torch.float32)
    model = integration.from_pretrained(
        variant(tmp_path, name, {"transform_config": config}, stored), dtype=torch.float32
    )
    x = torch.randn(4, 128).bfloat16().float()
    for layer in QUERY, "lm_head":
        expected = plain.get_submodule(layer)(theirs["lm_head"].v_input(x))
        assert (model.get_submodule(layer)(x) - expected).norm() < 0.01 * expected.norm()


def test_auto_rounds_random_rotation(tmp_path):
    layers, matrix = mx.read_weights(tensors(CHECKPOINTS / "autoround-had")), torch.linalg.qr(torch.randn(32, 32))[0]
    state = {f"{name}.hadamard_matrix": matrix for name in layers}
    folder = variant(tmp_path, "autoround-had", {"rotation_config/hadamard_type": "random_hadamard"}, state)
    assert torch.equal(integration.from_pretrained(folder).get_submodule(DOWN).input_rotation, matrix.T)


def test_a_rotation_of_queries_and_keys_cancels(tmp_path):
    uses = [{"targets": ["re:.*self_attn$"], "location": location} for location in ("q_attn", "k_cache")]
    config = {"transform_config": {"config_groups": {"R3": {"type": "hadamard", "apply": uses, "head_dim": 32}}}}
    folder = variant(
        tmp_path, "llmcompressor-a16", config, {"model.layers.0.self_attn.R3_q_attn.weight": torch.eye(32)}
    )
    assert distance(integration.from_pretrained(folder), "llmcompressor-a16") < 0.04


def test_a_quantised_head_that_the_model_ties(tmp_path):
    state = tensors(CHECKPOINTS / "quark-a16")
    head = dict(
        zip(
            ("lm_head.weight", "lm_head.weight_scale"), oracle.quantize(state["model.embed_tokens.weight"]), strict=True
        )
    )
    with pytest.warns(UserWarning, match="lm_head is left unquantised: its weight is tied"):
        model = integration.from_pretrained(variant(tmp_path, "quark-a16", state=head), tie_word_embeddings=True)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight, state["model.embed_tokens.weight"])


FP8 = {f"{DOWN}.weight": torch.zeros(128, 128).to(torch.float8_e4m3fn), f"{DOWN}.weight_scale": None}
INT8 = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}


@pytest.mark.parametrize(
    ("name", "config", "state", "message"),
    [
        ("llmcompressor-quip-v32", {TRANSFORM: "output"}, {}, "rotation at 'output'"),
        ("llmcompressor-quip-v32", {}, {f"{QUERY}.v_input.weight": None}, "lacks .*v_input.weight"),
        ("llmcompressor-quip-v32", {TRANSFORM.replace("location", "targets"): ["Conv2d"]}, {}, "for no linear layer"),
        ("llmcompressor-quip-v32", {"transform_config": None}, {}, "v_input.weight, for which .* a rotation"),
        ("llmcompressor-a16", {f"{GROUP}/input_activations": INT8}, {}, "activations for .* 8-bit int"),
        ("llmcompressor-a16", {f"{GROUP}/output_activations": INT8}, {}, "has output_activations"),
        ("llmcompressor-a16", {f"{GROUP}/targets": ["re:.*self_attn"]}, {}, "no entry for .*mlp"),
        ("llmcompressor-a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparsity"),
        ("llmcompressor-a16", {"quant_method": "new"}, {}, "unknown quant_method 'new'"),
        ("llmcompressor-kv", {"kv_cache_scheme": None}, {}, "k_scale.* a quantised KV cache"),
        ("quark-rot", {}, {f"{QUERY}.input_rotation": None}, f"lacks {QUERY}.input_rotation"),
        ("quark-a16", {}, {f"{QUERY}.input_prescale": torch.ones(128)}, "input_prescale.* a smoothing scale"),
        (
            "quark-a16",
            {},
            {"model.extra.weight": torch.ones(2)},
            "model.extra.weight, for which the model has no place",
        ),
        ("quark-a16", {}, {"model.norm.weight": None}, "lacks model.norm.weight"),
        ("quark-a16", {}, {"model.norm.weight": torch.ones(3)}, r"model.norm.weight has shape \(3,\)"),
        ("quark-a16", {}, {f"{DOWN}.weight": None, f"{DOWN}.weight_scale": None}, f"lacks {DOWN}.weight"),
        ("quark-a16", {}, {f"{DOWN}.weight_scale": None}, f"{DOWN}.weight has no scales"),
        ("quark-a16", {}, FP8, f"{DOWN}.weight .* looks like FP8"),
        ("quark-qwen3moe", {"layer_quant_config": {"*.3.up_proj": QUARK_W4A4}}, {}, "activations for .*experts that"),
    ],
)
def test_what_cant_be_run_is_refused_by_name(name, config, state, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        integration.from_pretrained(variant(tmp_path, name, config, state))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "00002-of"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "00002-of.* is truncated"),
        (lambda path: path.write_bytes(b""), "00002-of.* is truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "00002-of.* git lfs pull"),
        (lambda path: path.with_name("model.safetensors.index.json").write_text(""), "index .* is not valid JSON"),
    ],
)
def test_shards(damage, message, tmp_path):
    integration.from_pretrained(CHECKPOINTS / "quark-qwen3moe").save_pretrained(tmp_path, max_shard_size="40KB")
    assert distance(integration.from_pretrained(tmp_path), "quark-qwen3moe") < 0.04
    damage(next(tmp_path.glob("model-00002-of-*")))
    with pytest.raises(OSError, match=message):
        integration.from_pretrained(tmp_path)


def test_transformers_own_options_and_the_progress_bar(tmp_path, capsys):
    folder = variant(tmp_path, "quark-a16")
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 7]}')
    options = dict(
        subfolder="quark-a16", dtype="float16", attn_implementation="eager", use_cache=False, device_map="auto"
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model, report = integration.from_pretrained(tmp_path, output_loading_info=True, **options)
    assert (model.dtype, model.config._attn_implementation, model.config.use_cache) == (torch.float16, "eager", False)
    assert model.generation_config.eos_token_id == [5, 7] and not any(report.values())
    assert "Packing MXFP4 layers: 100%" in capsys.readouterr().err
    with pytest.raises(ValueError, match="offloads to disk"):
        integration.from_pretrained(folder, device_map={"model": "cpu", "lm_head": "disk"}, offload_folder=tmp_path)
    with pytest.raises(ValueError, match="quantize_input"):
        integration.from_pretrained(folder, quantize_input="int8")


@pytest.mark.parametrize("source", ["float", "packed"])
def test_one_line_reports_a_load_unless_progress_is_off(source, tmp_path, capsys):
    floats, logging = tiny("gpt_oss", head_dim=32), library("transformers").logging
    floats.save_pretrained(tmp_path / "float")
    integration.from_pretrained(tmp_path / "float").save_pretrained(tmp_path / "packed")
    capsys.readouterr()
    integration.from_pretrained(tmp_path / source)
    *bars, line = capsys.readouterr().err.splitlines()
    weights = 2 * 4 * 3 * 64 * 64  # layers, experts and matrices
    whole, saved = sum(each.nbytes for each in (*floats.parameters(), *floats.buffers())), weights * (2 - 17 / 32)
    assert "100%" in bars[-1] and line.startswith(
        "MXFP4: packed 0 linear and 2 expert layers; left float: q_proj (2), "
    )
    assert line.endswith(
        f"1 more; {(whole - saved) / 1e6:.3g} MB in memory, {saved / 1e6:.3g} MB less than in bfloat16"
    )
    logging.disable_progress_bar()
    try:
        integration.from_pretrained(tmp_path / source)
    finally:
        logging.enable_progress_bar()
    assert not capsys.readouterr().err


def direct(folder, **options):
    """transformers' own call."""
    options.setdefault("quantization_config", integration.Mxfp4GemmConfig())
    return library("transformers").AutoModelForCausalLM.from_pretrained(folder, **options)


CALLS = pytest.mark.parametrize("call", [integration.from_pretrained, direct])


@pytest.mark.parametrize("name", ["autoround-had", "llmcompressor-quip-v32", "quark-rot", "torchao-w4a4"])
def test_transformers_own_call_takes_our_config(name):
    config = integration.Mxfp4GemmConfig()
    assert distance(direct(CHECKPOINTS / name, quantization_config=config), name) < LOOSE.get(name, 0.04)
    assert config.stated is None  # so it serves for another checkpoint


@pytest.mark.parametrize("skip", [None, ("lm_head", "self_attn")])
def test_transformers_own_call_takes_our_config_for_our_own_keys(skip, tmp_path):
    mx.quantize_model(tiny("mixtral"), skip=skip).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="results will differ"):
        model = direct(tmp_path, quantization_config=integration.Mxfp4GemmConfig("fp8"))
    assert set(products(model).values()) == {"fp8"}


@CALLS
@pytest.mark.parametrize(
    "options", [{"skip": ("lm_head", "mlp")}, {"skip": ()}, {"rotation": 32}, {"rounding": "floor"}]
)
def test_choices_for_a_float_checkpoint_are_refused(call, options):
    with pytest.raises(ValueError, match=f"is MXFP4 already, so {next(iter(options))} would have no effect"):
        call(CHECKPOINTS / "quark-a16", quantization_config=integration.Mxfp4GemmConfig(**options))


@CALLS
@pytest.mark.parametrize("name", ["autoround-had", "llmcompressor-quip-v32"])
@pytest.mark.filterwarnings("ignore:this save is not in")
def test_a_config_under_its_older_key(call, name, tmp_path):
    folder = shutil.copytree(CHECKPOINTS / name, tmp_path / name)
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"quantization_config"', '"compression_config"'))
    model = call(folder)
    model.save_pretrained(folder)
    assert "compression_config" not in config.read_text()
    assert max(distance(each, name) for each in (model, call(folder))) < LOOSE.get(name, 0.04)


def test_parallelism_is_refused_by_name(tmp_path):
    tiny("qwen3_moe").save_pretrained(tmp_path)
    path = os.pathsep.join([str(ROOT / "torch-ext"), str(ROOT / "integrations"), *sys.path])
    variables = {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": "-1"}
    script, folders = Path(__file__).with_name("parallel_load.py"), (tmp_path, CHECKPOINTS / "quark-qwen3moe")
    ranks = [
        subprocess.Popen(
            [sys.executable, script, rank, tmp_path / "store", *folders],
            env=os.environ | variables | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
        )
        for rank in "01"
    ]
    try:
        errors = [error for rank in ranks for error in json.loads(rank.communicate(timeout=300)[0])]
    finally:
        for rank in ranks:
            rank.kill()
    assert len(errors) == 26 and all("distributed_config or tp_plan" in str(error) for error in errors), errors
