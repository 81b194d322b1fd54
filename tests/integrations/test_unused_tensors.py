"""Tensors that a model has no use for go from the checkpoint that it opened to the one that it saves."""

import json
import warnings

import pytest
import torch

import mxfp4_gemm as mx
import oracle
from model_kit import CHECKPOINTS, assert_same_state, error, library, stock, tiny
from test_configs import CONFIGS, built, tensors

integration = pytest.importorskip("mxfp4_transformers", exc_type=ImportError)
pytestmark = pytest.mark.filterwarnings("ignore:.*cache stay unquantised", "ignore:this save is not in")
TOKENS = torch.arange(3, 15)[None]
NEXT = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, shared_expert_intermediate_size=32)


def plain(folder):
    return mx.load_quantized(built(folder), tensors(folder))


ROUTES = pytest.mark.parametrize("opened", [integration.from_pretrained, plain], ids=["integration", "plain"])


def stated(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def add(folder, extra):
    state = {key: value.clone() for key, value in (tensors(folder) | extra).items()}
    library("safetensors.torch").save_file(state, folder / "model.safetensors")


@torch.no_grad()
def assert_carried(extra, opened, folder, to):
    """Through two saves, the second over the first."""
    first = opened(folder)
    first.save_pretrained(to)
    opened(to).save_pretrained(to)
    assert extra and extra.keys() <= tensors(to).keys()
    assert_same_state({key: tensors(to)[key] for key in extra}, extra)
    assert torch.equal(opened(to)(TOKENS)[0], first(TOKENS)[0])


def with_a_head_for_more_tokens(folder):
    tiny("qwen3_next", **NEXT, layer_types=["full_attention"] * 2).save_pretrained(folder)
    shapes = {"mtp.fc.weight": (64, 128), "mtp.norm.weight": (64,), "mtp.layers.0.mlp.experts.down_proj": (4, 64, 32)}
    extra = {key: torch.randn(shape) for key, shape in shapes.items()}
    add(folder, extra)
    return extra


def test_a_float_head_for_more_tokens(tmp_path):
    extra = with_a_head_for_more_tokens(tmp_path / "float")
    assert_carried(extra, integration.from_pretrained, tmp_path / "float", tmp_path / "packed")
    assert {"mtp.fc", r"re:mtp\.layers\.0\.mlp\.experts\."} < set(stated(tmp_path / "packed")["ignore"])
    assert_carried(extra, plain, tmp_path / "packed", tmp_path / "ours")


@ROUTES
@pytest.mark.parametrize(("key", "method"), [("weight_packed", "compressed-tensors"), ("weight", "mxfp4-gemm")])
def test_a_packed_head_for_more_tokens(opened, key, method, tmp_path):
    with_a_head_for_more_tokens(tmp_path / "first")
    integration.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "first")
    extra = dict(zip((f"mtp.out.{key}", "mtp.out.weight_scale"), oracle.quantize(torch.randn(8, 64)), strict=True))
    add(tmp_path / "first", extra)
    assert_carried(extra, opened, tmp_path / "first", tmp_path / "second")
    assert stated(tmp_path / "second")["quant_method"] == ("mxfp4-gemm" if opened is plain else method)


@ROUTES
def test_a_caches_scales_and_their_scheme(opened, tmp_path):
    folder = CHECKPOINTS / "llmcompressor-kv"
    extra = {key: value for key, value in tensors(folder).items() if key.endswith((".k_scale", ".v_scale"))}
    assert_carried(extra, opened, folder, tmp_path)
    assert stated(tmp_path)["kv_cache_scheme"] == CONFIGS["llmcompressor-kv"]["kv_cache_scheme"]
    if opened is not plain:
        library("compressed_tensors")
        theirs, report = stock("AutoModelForCausalLM", tmp_path, output_loading_info=True)
        assert (
            not any(report.values())
            and error(theirs(TOKENS)[0], stock("AutoModelForCausalLM", folder)(TOKENS)[0]) < 0.01
        )


@ROUTES
def test_static_scales_for_inputs(opened, tmp_path):
    folder = CHECKPOINTS / "quark-w4fp8"
    extra = {key: value for key, value in tensors(folder).items() if key.endswith("input_scale")}
    assert_carried(extra, opened, folder, tmp_path / "quark")
    assert stated(tmp_path / "quark") == CONFIGS["quark-w4fp8"]
    mx.quantize_model(opened(folder), skip=()).save_pretrained(tmp_path / "ours")  # so that Quark's config is untrue
    assert_carried(extra, opened, tmp_path / "ours", tmp_path / "again")
    assert stated(tmp_path / "again")["quant_method"] == "mxfp4-gemm"


@pytest.mark.parametrize("head", ["float", "packed", "of a float model"])
@torch.no_grad()
def test_a_base_model_opens_a_causal_models_checkpoint(head, tmp_path):
    def base(folder, **options):
        return integration.from_pretrained(folder, auto_class=library("transformers").AutoModel, **options)

    tiny("llama").save_pretrained(tmp_path / "first")
    config = integration.Mxfp4GemmConfig(skip=("self_attn",) + ("lm_head",) * (head != "packed"))
    causal = integration.from_pretrained(tmp_path / "first", quantization_config=config)
    if head == "of a float model":
        base(tmp_path / "first", quantization_config=config).save_pretrained(tmp_path / "first")
    else:
        causal.save_pretrained(tmp_path / "first")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert torch.equal(base(tmp_path / "first")(TOKENS)[0], causal.model(TOKENS)[0])
    extra = {key: value for key, value in tensors(tmp_path / "first").items() if key.startswith("lm_head")}
    assert_carried(extra, base, tmp_path / "first", tmp_path / "second")
    assert torch.equal(integration.from_pretrained(tmp_path / "second")(TOKENS)[0], causal(TOKENS)[0])

    library("compressed_tensors")  # its config has the float layers under the names of either class
    assert error(stock("AutoModel", tmp_path / "first")(TOKENS)[0], causal.model(TOKENS)[0]) < 0.03
    assert error(stock("AutoModelForCausalLM", tmp_path / "second")(TOKENS)[0], causal(TOKENS)[0]) < 0.03


def test_a_base_model_still_refuses_a_layer_too_many(tmp_path):
    integration.from_pretrained(CHECKPOINTS / "quark-a16").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="layers.1"):
        integration.from_pretrained(tmp_path, auto_class=library("transformers").AutoModel, num_hidden_layers=1)
