"""transformers and vLLM, without this package, give each kind of save its right logits or stop with an error."""

import json
import os
import re
import subprocess
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import mxfp4_gemm as mx
import oracle
from engine_kit import LOOPBACK, ON_GPU, PROGRAMS
from model_kit import CHECKPOINTS, ROOT, library, stock, tiny
from test_configs import built, tensors
from test_vllm import CPU, PLAIN, PYTHON

integration = pytest.importorskip("mxfp4_transformers", exc_type=ImportError)
TOKENS = torch.arange(3, 48, 5)[None]
RIGHT = None
SIZES = dict(hidden_size=128, intermediate_size=128, head_dim=64, initializer_range=0.06)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64, shared_expert_intermediate_size=64)
CHANGES = {
    "qwen3_next": EXPERTS | dict(layer_types=["full_attention"] * 2),  # vLLM's linear attention needs a GPU
    "gpt2": dict(n_inner=128),
    "llama4_text": dict(num_local_experts=2, intermediate_size_mlp=128),
}
OWN_LINEAR = dict(transformers="mismatch", vllm="Unknown quantization method: mxfp4-gemm")
OWN_EXPERTS = dict(transformers="no `quant_method`", vllm="_normalize_quantization_config")


def rotate_by(matrix):
    def change(model):
        for layer in model.model.layers:
            floats = layer.mlp.down_proj
            folded = (floats.weight.double().unflatten(1, (-1, len(matrix))) @ matrix.double()).flatten(1)
            layer.mlp.down_proj = mx.Linear.from_packed(*oracle.quantize(folded.float()), rotation=matrix)

    return change


def mix_products(model):
    model.model.layers[0].self_attn.o_proj.quantize_input = "fp8"


class Kind(NamedTuple):
    family: str  # or one of the writers' checkpoints
    options: dict = {}
    transformers: str | None = RIGHT  # or else its error
    vllm: str | None = RIGHT
    plain: bool = False  # by `quantize_model`
    change: object = None


SIGNS = torch.tensor([[1.0, 1, 1, -1], [1, 1, -1, 1], [-1, 1, -1, -1], [1, -1, -1, -1]])
ONLY_EXPERTS, FLOAT_DOWN = {"skip": ("lm_head", "self_attn")}, {"skip": ("lm_head", "down_proj")}
KINDS = {
    "dense": Kind("llama"),
    "w4a8": Kind("qwen3_moe", {"quantize_input": "fp8"}),
    "w4a4": Kind("llama", {"quantize_input": True}),
    "mixed-products": Kind("qwen3_moe", change=mix_products),
    "packed-head": Kind("llama", {"skip": ()}, vllm="lm_head.weight_packed"),
    "half-of-a-fused-layer": Kind("llama", {"skip": ("lm_head", "up_proj")}, vllm="different quantization schemes"),
    "renamed-experts": Kind("mixtral"),
    "float-experts": Kind(
        "mixtral", {"skip": ("lm_head", "*.0.mlp.experts")}, transformers="open with mxfp4_transformers"
    ),
    "qwen3-next": Kind("qwen3_next"),
    "packed-gate": Kind("qwen3_next", {"skip": ("lm_head",)}, vllm="shared_expert_gate"),
    "stacked-experts": Kind("granitemoe", **OWN_LINEAR),
    "llama4": Kind("llama4_text", {"skip": ("lm_head", "feed_forward")}, **OWN_LINEAR),
    "gpt-oss": Kind("gpt_oss"),
    "gpt-oss-plain": Kind("gpt_oss", plain=True),
    "gpt-oss-all": Kind("gpt_oss", {"skip": ("lm_head",)}, **OWN_LINEAR),
    "gpt-oss-attention": Kind("gpt_oss", {"skip": ("lm_head", "experts")}, **OWN_LINEAR),
    "gpt-oss-w4a8": Kind("gpt_oss", {"quantize_input": "fp8"}, **OWN_EXPERTS),
    "rotated": Kind("llama", {"rotation": 32}, transformers="open with mxfp4_transformers"),
    "rotated-by-signs": Kind("llama", FLOAT_DOWN, "open with mxfp4_transformers", change=rotate_by(SIGNS / 2)),
    "rotated-by-any": Kind("llama", FLOAT_DOWN, change=rotate_by(torch.eye(4).roll(1, 0)), **OWN_LINEAR),
    "rotated-head": Kind("llama", {"rotation": 32, "skip": ()}, **OWN_LINEAR),
    "floor": Kind("llama", {"quantize_input": True, "input_rounding": "floor"}, **OWN_LINEAR),
    "conv1d": Kind("gpt2", **OWN_LINEAR),
    "cache-scales": Kind("llmcompressor-kv"),
    "static-scales": Kind("quark-w4fp8", plain=True, transformers="[Qq]uark"),
    "plain": Kind("llama", plain=True, **OWN_LINEAR),
    "plain-experts": Kind("qwen3_moe", ONLY_EXPERTS, plain=True, **OWN_EXPERTS),
}


class Saved(NamedTuple):
    folder: Path
    logits: torch.Tensor
    weight_only: torch.Tensor
    warnings: str


def packed(kind, folder):
    if (written := CHECKPOINTS / kind.family).exists():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*cache stay unquantised")
            return (
                mx.load_quantized(built(written), tensors(written))
                if kind.plain
                else integration.from_pretrained(written)
            )
    torch.manual_seed(0)
    source = tiny(kind.family, **SIZES | CHANGES.get(kind.family, {}))
    unused = {"mtp.fc.weight": torch.randn(128, 256)} if kind.family == "qwen3_next" else {}
    source.save_pretrained(folder, state_dict=source.state_dict() | unused)
    if kind.plain:
        return mx.quantize_model(stock("AutoModelForCausalLM", folder), **kind.options)
    return integration.from_pretrained(folder, quantization_config=integration.Mxfp4GemmConfig(**kind.options))


@torch.no_grad()
def save(kind, folder):
    model = packed(kind, folder / "float")
    if kind.change:
        kind.change(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.save_pretrained(folder)
    logits = model(TOKENS).logits[0]
    for module in model.modules():
        if hasattr(module, "quantize_input"):
            module.quantize_input, module.input_rounding = False, "even"
    said = " ".join(str(each.message) for each in caught)
    return Saved(folder=folder, logits=logits, weight_only=model(TOKENS).logits[0], warnings=said)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {name: save(kind, tmp_path_factory.mktemp(name)) for name, kind in KINDS.items()}


@pytest.fixture(scope="module")
def served(saved, tmp_path_factory):
    if not PYTHON or ON_GPU:
        pytest.skip("needs vLLM, and a machine without a GPU")
    prompts = [TOKENS[0, : length + 1].tolist() for length in range(TOKENS.shape[1])]
    variables = {"MXFP4_GEMM_VLLM": "0", "PYTHONPATH": os.pathsep.join([str(PROGRAMS), str(ROOT / "tests")])}
    variables["VLLM_CACHE_ROOT"] = str(tmp_path_factory.mktemp("cache"))
    folders = [each.folder for each in saved.values()]
    command = [PYTHON, PROGRAMS.parent / "stock_vllm.py", json.dumps(prompts), *folders]
    done = subprocess.run(command, env=os.environ | LOOPBACK | PLAIN | CPU | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-8000:]
    return {name: json.loads((each.folder / "vllm.json").read_text()) for name, each in saved.items()}


def distance(actual, expected):
    """The median, as a router's near tie may fall the other way."""
    return float(((actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)).median())


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.filterwarnings("ignore:.*cache stay unquantised")
@torch.no_grad()
def test_we_open_it_and_have_said_if_others_do_not(name, saved):
    assert torch.equal(integration.from_pretrained(saved[name].folder)(TOKENS).logits[0], saved[name].logits)
    refused = KINDS[name].transformers and KINDS[name].vllm
    assert ("other readers" in saved[name].warnings) == bool(refused and not KINDS[name].plain)


@pytest.mark.parametrize("name", KINDS)
@torch.no_grad()
def test_transformers(name, saved):
    library("compressed_tensors")
    kind, folder = KINDS[name], saved[name].folder
    if kind.transformers:
        with pytest.raises((ImportError, RuntimeError, ValueError), match=kind.transformers):
            stock("AutoModelForCausalLM", folder)
        return
    # For gpt-oss it would otherwise download a kernel.
    own = {"quantization_config": library("transformers").Mxfp4Config(dequantize=True)} if "gpt-oss" in name else {}
    model, report = stock("AutoModelForCausalLM", folder, device_map="cpu", output_loading_info=True, **own)
    # It rounds inputs in bf16, and leaves those of experts as they are.
    bound = {False: 0.03, "fp8": 0.08, True: 0.2}[kind.options.get("quantize_input", "fp8" if kind.change else False)]
    assert not any(report.values()) and distance(model(TOKENS).logits[0], saved[name].logits) < bound


@pytest.mark.parametrize("name", KINDS)
def test_vllm(name, saved, served):
    result = served[name]
    if KINDS[name].vllm:
        assert re.search(KINDS[name].vllm, result.get("error", "")), result.get("error")
    else:
        assert "error" not in result, result["error"]
        bound = 0.1 if name == "static-scales" else 0.03  # only there does it round the inputs
        assert distance(torch.tensor(result["logits"]), saved[name].weight_only) < bound
