"""What the tests of the engines' plugins share: small checkpoints, a process for the engine, and the comparison."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import oracle
from model_kit import ROOT, tiny

ON_GPU = torch.cuda.is_available()
PROGRAMS = Path(__file__).parent / "engines"
# The engines' defaults report usage, and look for the host's address.
LOOPBACK = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
LOOPBACK |= dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), "127.0.0.1")
LOOPBACK |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
PROMPTS = [[(7 * place + length) % 90 + 3 for place in range(length)] for length in (1, 5, 19, 40)]
FP8_BLOCK = 128


def installed(folder):
    """A folder with the installed wheel."""
    sys.path.append(str(ROOT / "tests" / "release"))
    from outside import copy_checkout, run

    pip, offline = (sys.executable, "-m", "pip"), ("--no-build-isolation", "--no-deps")
    run(*pip, "wheel", *offline, copy_checkout(folder / "checkout"), cwd=folder)
    run(*pip, "install", *offline, "--target", folder / "site", *folder.glob("*.whl"), cwd=folder)
    return folder / "site"


@contextlib.contextmanager
def engine_process(python, program, folder, variables):
    """Gives a function that runs a job in a folder. That returns the engine's log, and its result if it has one."""
    folders = installed(folder), PROGRAMS, ROOT / "tests"
    path = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))
    environment = os.environ | LOOPBACK | variables | {"PYTHONPATH": path}
    with (folder / "log").open("w") as log:
        streams = dict(stdin=subprocess.PIPE, stdout=log, stderr=log, text=True)
        process = subprocess.Popen(
            [python, "-u", PROGRAMS / program], env=environment, start_new_session=True, **streams
        )

    def run(job, place, succeeds=True):
        place.mkdir()
        (place / "job.json").write_text(json.dumps(job, default=str))
        print(place, file=process.stdin, flush=True)
        while not (place / "done").exists():
            assert process.poll() is None, (folder / "log").read_text()[-8000:]
            time.sleep(0.1)
        log, result = (place / "log").read_text(), place / "result.json"
        assert result.exists() == succeeds, log[-8000:]
        return {"log": log} | (json.loads(result.read_text()) if succeeds else {})

    with process:
        try:
            yield run
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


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


def saved_with_fp8(folder, scales):
    """As `saved`, for a Qwen3-MoE whose attention is block-scaled FP8. `scales` ends the experts' scales' keys."""
    model, state = saved("qwen3_moe", folder / "plain"), {}
    for key, tensor in load_file(folder / "plain" / "float" / "model.safetensors").items():
        if ".experts." in key:
            data, exponents = oracle.quantize(tensor)
            state |= {key: data.view(torch.int8), key + scales: exponents.view(torch.float8_e8m0fnu)}
        elif key.endswith("_proj.weight"):  # FP8 holds these MXFP4 values exactly
            factors = torch.full([-(-size // FP8_BLOCK) for size in tensor.shape], 2.0**-8)
            state |= {key: (tensor * 2**8).to(torch.float8_e4m3fn), f"{key}_scale_inv": factors}
        else:
            state[key] = tensor
    save_file(state, folder / "model.safetensors")
    config = json.loads((folder / "plain" / "float" / "config.json").read_text())
    own = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [FP8_BLOCK] * 2}
    own |= {"store_dtype": "mxfp4", "routed_experts_quant_method": "mxfp4"}
    own["ignored_layers"] = ["lm_head", *(f"model.layers.{index}.mlp.gate" for index in range(2))]
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": own}))
    return model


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


def errors(actual, expected):
    return (torch.as_tensor(actual) - expected).norm(dim=-1) / expected.norm(dim=-1)


def as_logits(logprobs, expected):
    """SGLang gives only log-probabilities, which differ from the logits by a constant."""
    logprobs = torch.tensor(logprobs)
    return logprobs - (logprobs - expected).mean(-1, keepdim=True)


@torch.no_grad()
def assert_logits(generated, model, bound=0.03):
    """Where a router's two choices nearly tie it may take the other, so an eighth of the tokens may differ."""
    found = []
    for each in generated:
        given = each.get("logits") or each["logprobs"]
        expected = model(torch.tensor([each["tokens"][:-1]])).logits[0, -len(given) :]
        found += errors(given if "logits" in each else as_logits(given, expected), expected).tolist()
    spared = len(found) // 8 * (model.config.model_type != "llama")
    assert sorted(found)[-1 - spared] < bound, found


def served(result):
    (line,) = set(re.findall(r"mxfp4-gemm \S+ serves (.*)", result["log"]))
    return line


def checked(result):
    """The layers that were compared with the checkpoint's bytes."""
    return sorted(set(re.findall(r"has checked model\.layers\.0\.(\S+) against", result["log"])))


LINES = {
    "llama": "8 layers as weight-only (self_attn.qkv_proj, self_attn.o_proj, mlp.gate_up_proj, mlp.down_proj)",
    "gpt_oss": "2 layers as weight-only (mlp.experts)",
    "qwen3_moe": "6 layers as weight-only (self_attn.qkv_proj, self_attn.o_proj, mlp.experts)",
}
CHECKED = {"llama": ["self_attn.o_proj"], "gpt_oss": ["mlp.experts"], "qwen3_moe": ["mlp.experts", "self_attn.o_proj"]}
