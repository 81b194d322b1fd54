"""The plugins' checks of a checkpoint's tensors, and its choice of layers. These tests need no engine."""

import json

import pytest
import torch
from safetensors.torch import load_file

import mxfp4_gemm as mx
import oracle
from model_kit import CHECKPOINTS
from mxfp4_engines.layers import Addends, Routed, Routing, Storage, _blank
from mxfp4_engines.session import Engine, Session
from mxfp4_engines.spot_check import SpotCheck
from mxfp4_engines.tensors import TensorCheck
from mxfp4_vllm import PLUGIN

DATA, SCALES = torch.zeros(4, 32, dtype=torch.uint8), torch.ones(4, 2, dtype=torch.uint8)
ENGINE = Engine(
    plugin=PLUGIN,
    dtype=torch.bfloat16,
    max_tokens=8,
    batch_invariant=False,
    keeps_graphs=True,
    compile_factors={},
    objection=None,
)
ENDINGS = [
    (".weight", ".weight_scale"),
    (".weight", ".weight_scale_inv"),
    (".weight", ".scale"),
    (".weight_packed", ".weight_scale"),
    ("_blocks", "_scales"),
    ("", "_scale"),
]


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
@pytest.mark.parametrize(("data", "scales"), ENDINGS)
def test_a_tensor_that_vllm_would_cast_is_named(data, scales, dtype, order):
    good = {f"mlp.up_proj{data}": DATA, f"mlp.up_proj{scales}": SCALES.view(torch.float8_e8m0fnu)}
    assert dict(TensorCheck([])(good.items())).keys() == good.keys()
    for key, tensor in zip(good, (DATA, SCALES), strict=True):
        check, (first, second) = TensorCheck([]), order((good | {key: tensor.to(dtype)}).items())
        list(check([first]))
        with pytest.raises(ValueError, match=f"^{key} is {dtype}"):
            list(check([second]))


def test_other_formats_pass():
    fp8 = {"a.weight": DATA.to(torch.float8_e4m3fn), "a.weight_scale": torch.ones(4, 2)}
    nvfp4 = {"b.weight_packed": DATA, "b.weight_scale": torch.ones(4, 4).to(torch.float8_e4m3fn)}
    floats = {"c.weight": DATA.float(), "c.proj_input.weight": torch.ones(4, 4)}
    assert len(list(TensorCheck([])((fp8 | nvfp4 | floats).items()))) == 6


@pytest.mark.parametrize(
    ("name", "ending"), [("quark-rot", "input_rotation"), ("llmcompressor-quip-v32", "v_input.weight")]
)
def test_a_rotation_needs_a_place_in_the_model(name, ending):
    tensors = load_file(CHECKPOINTS / name / "model.safetensors")
    assert len(list(TensorCheck([f"model.layers.0.mlp.down_proj.{ending}"])(tensors.items()))) == len(tensors)
    with pytest.raises(ValueError, match=f"{ending} is a rotation, but"):
        list(TensorCheck(["model.layers.0.mlp.down_proj.weight"])(tensors.items()))


@pytest.mark.parametrize("names", [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")])
def test_the_spot_check_finds_an_experts_matrices_among_others(names):
    def drawn():
        return torch.randint(256, (64, 32), dtype=torch.uint8), torch.randint(256, (64, 2), dtype=torch.uint8)

    owners = (
        "mtp.layers.1.ffn.experts.2",
        "layers.1.ffn.experts.2",
        "layers.1.ffn.experts.12",
        "layers.11.ffn.experts.2",
    )
    stored = {owner: dict(zip(names, iter(drawn, None), strict=False)) for owner in owners}
    tensors = [
        (f"{owner}.{name}.{ending}", tensor)
        for owner, pairs in stored.items()
        for name, pair in pairs.items()
        for ending, tensor in zip(("weight", "scale"), pair, strict=True)
    ]

    def verdict(held, layer="model.layers.1.mlp.experts"):
        check = SpotCheck.of(layer, expert=2)
        assert len(list(check.watch(tensors))) == len(tensors)
        return check.agrees(dict(zip(("gate", "up", "down"), held, strict=True)))

    gate, up, down = stored[owners[1]].values()
    assert verdict([gate, up, down]) and verdict([gate, up, (down[0][:, :16], down[1][:, :1])])
    wrong = [up, gate, down], [gate, up, (down[0], down[1] + 1)], *(stored[owner].values() for owner in owners[2:])
    assert [verdict(held) for held in wrong] == [False] * 4
    assert verdict([gate, up, down], "model.layers.5.mlp.experts") is None


@pytest.mark.parametrize("arch", ["sm_90", "gfx950", "gfx942"])
def test_the_zeros_that_compiling_starts_with_have_the_kernels_of_real_weights(arch):
    offline = pytest.importorskip("offline", exc_type=ImportError)
    pairs = _blank(96, 256), oracle.quantize(torch.randn(96, 256) / 50)
    with offline.pretend(offline.target_named(arch), lambda *_: None):
        blank, real = (mx.prepare_weight(*pair) for pair in pairs)
    assert blank.parts()[2] == real.parts()[2]


@torch.no_grad()
@pytest.mark.parametrize(("has_adapters", "postpones"), [(False, False), (False, True), (True, False)])
def test_no_step_needs_a_kernel_that_loading_left_out(has_adapters, postpones, monkeypatch):
    monkeypatch.setattr(Session, "postponed", [] if postpones else None)
    offline, kernels, layer = pytest.importorskip("offline", exc_type=ImportError), set(), torch.nn.Module()
    routing = Routing(max_tokens=40, top_k=4, first_expert=0, share=64, is_first_share=True, has_adapters=has_adapters)
    storage = Storage(replace=lambda layer, name, tensor: setattr(getattr(layer, name), "data", tensor))
    ours = Routed(Session(ENGINE, None), "experts", {}, storage, routing)

    def note(step, tensors):
        kernels.add(repr((step.kernel.__name__, step.options, offline.specialize(step, tensors, "sm_90")[2:])))

    with offline.pretend(offline.target_named("sm_90"), note):
        ours.create(layer, 8, 96, 64, has_bias=True, weight_loader=layer.forward)
        ours.prepare(layer)
        assert bool(kernels) != postpones
        Session.stop_postponing()
        warm = set(kernels)
        for tokens in range(1, 41):
            (weights, ids), x = torch.rand(tokens, 8).bfloat16().topk(4), torch.ones(tokens, 96).bfloat16()
            addends = Addends(gate_up=x.new_ones(4 * tokens, 128), down=lambda hidden: hidden.new_ones(len(hidden), 96))
            ours.adapted(x, ids, weights, None, addends) if has_adapters else ours(x, ids, weights, out=x.clone())
    assert warm and kernels == warm


def test_other_arithmetic_stays_with_vllm_unless_a_product_is_chosen(caplog):
    config = json.loads((CHECKPOINTS / "llmcompressor-w4a8" / "config.json").read_text())["quantization_config"]
    config["config_groups"]["group_0"]["input_activations"]["type"] = "int"
    session = Session(ENGINE, None)
    assert [session.take(f"layers.{index}.up_proj", config, None) for index in range(3)] == [None] * 3
    (warning,) = caplog.messages
    assert session.reasons == ["the config asks for arithmetic that the kernels don't have"]
    assert "8-bit int" in warning and "set MXFP4_GEMM_VLLM to fp8 or weight-only" in warning
    assert Session(ENGINE, "fp8").take("layers.0.up_proj", config, None)["quantize_input"] == "fp8"
