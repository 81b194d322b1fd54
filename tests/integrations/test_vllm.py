"""A real vLLM engine, with the package installed from its wheel, gives the dequantised model's logits.

MXFP4_TEST_VLLM names a Python that has vLLM, if this one doesn't. Each engine has a process of its own.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import oracle
from model_kit import CHECKPOINTS, ROOT, needs_gpu, tiny

PYTHON = os.environ.get("MXFP4_TEST_VLLM") or (find_spec("vllm") and sys.executable)
pytestmark = pytest.mark.skipif(not PYTHON, reason="vLLM is not installed (.ci/run installs it, for MXFP4_TEST_VLLM)")
ON_GPU = torch.cuda.is_available()
HERE = Path(__file__).parent / "vllm_engine"
# vLLM's defaults report usage, and look for the host's address.
LOOPBACK = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
LOOPBACK |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
PLAIN = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}
CPU = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
MAX_TOKENS = 256 if ON_GPU else 64  # the writers' checkpoints have no more positions
PROMPTS = [[(7 * place + length) % 90 + 3 for place in range(length)] for length in (1, 5, 19, 40)]
GRAPHS = pytest.param({"enforce_eager": False}, marks=needs_gpu, id="graphs")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the installed wheel."""
    sys.path.append(str(ROOT / "tests" / "release"))
    from outside import copy_checkout, run

    folder = tmp_path_factory.mktemp("wheel")
    pip, offline = (sys.executable, "-m", "pip"), ("--no-build-isolation", "--no-deps")
    run(*pip, "wheel", *offline, copy_checkout(folder / "checkout"), cwd=folder)
    run(*pip, "install", *offline, "--target", folder / "site", *folder.glob("*.whl"), cwd=folder)
    return folder / "site"


@pytest.fixture
def serve(site, tmp_path):
    def call(model, mode="1", variables=(), check=True, **job):
        """What the engine saved, with its log."""
        usual = dict(prompts=PROMPTS, tokens=4, options={}, refused=(), reload=None, max_tokens=MAX_TOKENS)
        usual["lengths"] = range(2, MAX_TOKENS - 1, 7) if ON_GPU else ()
        job = usual | job | {"model": str(model), "lengths": list(usual["lengths"])}
        (tmp_path / "job.json").write_text(json.dumps(job, default=str))
        environment = os.environ | LOOPBACK | PLAIN | ({} if ON_GPU else CPU) | dict(variables)
        path = os.pathsep.join(filter(None, [str(site), str(HERE), os.environ.get("PYTHONPATH")]))
        environment |= {"MXFP4_GEMM_VLLM": mode, "PYTHONPATH": path, "VLLM_CACHE_ROOT": str(tmp_path / "cache")}
        command = [PYTHON, HERE / "engine.py", "job.json", "result.json"]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        log = done.stdout + done.stderr
        assert (done.returncode == 0) == check, log[-8000:]
        if not check:
            return {"log": log}
        result = json.loads((tmp_path / "result.json").read_text())
        assert not result["compiled"] and not result["strays"]
        return result | {"log": log}

    return call


def saved(family, folder, seed=0):
    """The dequantised model of a new checkpoint in `folder`. An expert of gpt-oss is three blocks wide."""
    torch.manual_seed(seed)
    sizes = dict(
        hidden_size=128,
        intermediate_size=96 if family == "gpt_oss" else 128,
        head_dim=64,
        attention_bias=family != "qwen3_moe",
    )
    own = {"gpt_oss": {"sliding_window": 8}, "qwen3_moe": {"moe_intermediate_size": 64}}.get(family, {})
    model = tiny(family, **sizes | own | {"initializer_range": 0.06})
    skip = ("lm_head", "self_attn") if family == "gpt_oss" else ("lm_head",)
    for name, weight in model.named_parameters():
        if name.endswith(("proj", "proj.weight")) and not any(part in name for part in skip):
            rows = weight.data.mT if family == "gpt_oss" else weight.data
            rows.copy_(oracle.dequantize(*oracle.quantize(rows)))
    model.save_pretrained(folder / "float")
    integration = pytest.importorskip("mxfp4_transformers", exc_type=ImportError)
    config = integration.Mxfp4GemmConfig(skip=skip)
    integration.from_pretrained(folder / "float", quantization_config=config).save_pretrained(folder)
    return model.float()


def edited(source, folder, tensors=lambda key, tensor: tensor, config=lambda config: None):
    """A copy of a checkpoint. `tensors` returns each new tensor or None, and `config` changes the config in place."""
    folder.mkdir()
    shutil.copy(source / "generation_config.json", folder)
    new = {key: tensors(key, tensor) for key, tensor in load_file(source / "model.safetensors").items()}
    save_file({key: tensor for key, tensor in new.items() if tensor is not None}, folder / "model.safetensors")
    config(stated := json.loads((source / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(stated))
    return folder


def float_scales(part):
    def change(key, tensor):
        return torch.exp2(tensor.float() - 127) if part in key and key.endswith(("_scale", "_scales")) else tensor

    return change


def unusual_scales(part):
    """In the last row alone, so that only the last of several ranks may meet them."""

    def change(key, tensor):
        if part in key and key.endswith("_scale"):
            tensor[-1, -1] -= 40
        return tensor

    return change


def errors(actual, expected):
    return (torch.tensor(actual) - expected).norm(dim=-1) / expected.norm(dim=-1)


@torch.no_grad()
def assert_logits(generated, model, bound=0.03):
    """Where a router's two choices nearly tie it may take the other, so an eighth of the tokens may differ."""
    found = []
    for each in generated:
        expected = model(torch.tensor([each["tokens"][:-1]])).logits[0, -len(each["logits"]) :]
        found += errors(each["logits"], expected).tolist()
    spared = len(found) // 8 * (model.config.model_type != "llama")
    assert sorted(found)[-1 - spared] < bound, found


def served(result):
    (line,) = set(re.findall(r"mxfp4-gemm \S+ serves (.*)", result["log"]))
    return line


LINES = {
    "llama": "8 layers as weight-only (self_attn.qkv_proj, self_attn.o_proj, mlp.gate_up_proj, mlp.down_proj)",
    "gpt_oss": "2 layers as weight-only (mlp.experts)",
    "qwen3_moe": "6 layers as weight-only (self_attn.qkv_proj, self_attn.o_proj, mlp.experts)",
}


@pytest.mark.parametrize("options", [pytest.param({}, id="eager"), GRAPHS])
@pytest.mark.parametrize("family", LINES)
def test_a_model_and_then_other_weights(family, options, serve, tmp_path):
    first, second = saved(family, tmp_path / "first"), saved(family, tmp_path / "second", seed=1)
    result = serve(tmp_path / "first", options=options, reload=tmp_path / "second")
    assert served(result) == LINES[family]
    assert_logits(result["first"], first)
    assert_logits(result["reloaded"], second)


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs, or none")
@pytest.mark.parametrize(("family", "by_expert"), [("gpt_oss", False), ("qwen3_moe", True)])
def test_two_ranks(family, by_expert, serve, tmp_path):
    model = saved(family, tmp_path)
    result = serve(tmp_path, options={"tensor_parallel_size": 2, "enable_expert_parallel": by_expert})
    assert served(result) == LINES[family]
    assert_logits(result["first"], model)


def test_fp8_and_a_direct_reload(serve, tmp_path):
    model, options = saved("qwen3_moe", tmp_path), {"enforce_eager": not ON_GPU}
    saved("qwen3_moe", tmp_path / "first", seed=1)
    result = serve(tmp_path / "first", "fp8", {"VLLM_RELOAD_MODE": "direct"}, options=options, reload=tmp_path)
    assert served(result).startswith("6 layers as W4A8")
    assert_logits(result["reloaded"], model, bound=0.12)


@needs_gpu
def test_batch_invariance(serve, tmp_path):
    model = saved("qwen3_moe", tmp_path)
    result = serve(tmp_path, variables={"VLLM_BATCH_INVARIANT": "1"})
    assert_logits(result["first"], model)
    assert sorted(result["batch"]) == sorted(each["logits"][0] for each in result["first"])


@pytest.mark.parametrize(
    ("name", "line", "bound"),
    [
        ("llmcompressor-w4a4", "8 layers as W4A4", 0.3),
        ("quark-w4fp8", "8 layers as W4A8", 0.1),
        ("quark-rot", "8 layers as weight-only", 0.04),
        ("quark-qwen3moe", "6 layers as weight-only", 0.04),
    ],
)
def test_a_writers_checkpoint_in_the_mode_that_its_config_asks_for(name, line, bound, serve):
    expected, lengths = torch.load(CHECKPOINTS / name / "expected.pt"), range(1, 17, 2)
    result = serve(CHECKPOINTS / name, prompts=[expected["input_ids"][0, :n].tolist() for n in lengths], tokens=1)
    found = errors([each["logits"][0] for each in result["first"]], expected["logits"][0, 0:16:2].float())
    assert served(result).startswith(line) and found.median() < bound, found
    # W4A4 magnifies each difference in rounding, but a first token has none from attention. Weight-only is 0.2 off.
    assert found[0] < 0.1


def test_a_layer_that_it_cant_serve_stays_with_vllm(serve, tmp_path):
    saved("gpt_oss", tmp_path)
    log = serve(tmp_path, options={"moe_backend": "aiter"}, check=False)["log"]  # which no machine here has
    assert "leaves model.layers.0.mlp.experts, and layers like it, to vLLM: moe_backend is 'aiter'" in log


def test_a_float_model_gets_a_warning(serve, tmp_path):
    model = saved("llama", tmp_path)
    result = serve(tmp_path / "float", "TRUE")
    assert re.search("WARNING.*serves no layer of .*float: its config has no quantization_config", result["log"])
    assert_logits(result["first"], model)


def test_a_config_under_compression_config(serve, tmp_path):
    def move(config):
        config["compression_config"] = config.pop("quantization_config")

    model = saved("gpt_oss", tmp_path)
    result = serve(edited(tmp_path, tmp_path / "moved", config=move))
    assert served(result) == LINES["gpt_oss"]
    assert_logits(result["first"], model)


def test_scales_as_floats_are_refused(serve, tmp_path):
    saved("gpt_oss", tmp_path)
    log = serve(edited(tmp_path, tmp_path / "floats", float_scales("1.mlp.experts.down")), check=False)["log"]
    assert "model.layers.1.mlp.experts.down_proj_scales is torch.float32; expected MXFP4's scales as bytes" in log


def stating(**entries):
    return {"config": lambda config: config["quantization_config"].update(entries)}


ROTATED_EXPERTS = {"type": "hadamard", "head_dim": 32, "apply": [{"targets": ["re:.*down_proj"], "location": "input"}]}
# vLLM's own kernels would get these wrong too, so it is not enough to leave them the layers.
GARBAGE = {
    "a rotation that no config names": ("quark-rot", stating(algo_config=None), r"\.input_rotation is a rotation, but"),
    "a rotation with no tensors": (
        "quark-rot",
        {"tensors": lambda key, tensor: None if key.endswith("input_rotation") else tensor},
        "names an online rotation",
    ),
    "rotated experts": (
        "llmcompressor-qwen3moe",
        stating(transform_config={"config_groups": {"v": ROTATED_EXPERTS}}),
        r"experts\.0\.down_proj has a rotation at run time",
    ),
    "scales that are too low": ("llmcompressor-a16", stating(version="0.13.0"), "each scale 2 too low"),
}


@pytest.mark.parametrize(("name", "changes", "message"), GARBAGE.values(), ids=GARBAGE)
def test_a_checkpoint_that_would_give_garbage_is_refused(name, changes, message, serve, tmp_path):
    log = serve(edited(CHECKPOINTS / name, tmp_path / "edited", **changes), check=False)["log"]
    assert re.search(f"ValueError: .*{message}", log), log[-8000:]


@pytest.mark.parametrize(("mode", "ranks"), [("direct", 1), ("layerwise", 2)])
def test_a_refused_reload_changes_nothing(mode, ranks, serve, tmp_path):
    if ON_GPU and torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs, or none")
    first, second = saved("qwen3_moe", tmp_path / "first"), saved("qwen3_moe", tmp_path / "second", seed=1)
    faults = {
        "layers.1.self_attn.o_proj have unusual scales": unusual_scales("1.self_attn.o_proj"),
        "layers.1.mlp.experts have unusual scales": unusual_scales("1.mlp.experts"),
        "layers.1.self_attn.v_proj.weight_scale is torch.float32": float_scales("1.self_attn.v_proj"),
    }
    refused = [edited(tmp_path / "second", tmp_path / str(n), change) for n, change in enumerate(faults.values())]
    options = {"enforce_eager": False, "tensor_parallel_size": ranks}
    if not ON_GPU:  # the plugin goes by enforce_eager, and compiling would only take time
        options["compilation_config"] = {"mode": 0, "custom_ops": ["none"]}
        options["kernel_config"] = {"enable_jit_warmup": False}
    variables = {"VLLM_RELOAD_MODE": mode, "MXFP4_TEST_KINDS": "1"}
    result = serve(tmp_path / "first", "1", variables, options=options, refused=refused, reload=tmp_path / "second")
    for expected, by_rank in zip(faults, result["refusals"], strict=True):
        assert [expected in message for message in by_rank] == [True] * ranks, by_rank
    assert_logits(result["first"], first)
    assert result["kept"] == result["first"]
    assert_logits(result["reloaded"], second)


def test_the_cpu_engine_keeps_off_amx():
    """vLLM's routes for it need ops that its wheel lacks."""
    program = """
import torch, cpu_ops
torch.cpu._is_amx_tile_supported = lambda: True
cpu_ops.install()
from vllm.model_executor.layers.utils import check_cpu_sgl_kernel
assert not check_cpu_sgl_kernel(128, 128, torch.bfloat16)
"""
    subprocess.run([PYTHON, "-Bc", program], cwd=HERE, env=os.environ | LOOPBACK | PLAIN | CPU, check=True)
