"""Tokens a second from vLLM, stock and with the plugin, on eight layers of gpt-oss-20b's size with random weights.

It needs vLLM and the installed package: `pip install ".[vllm]"`. The engines start together, compiled and with CUDA
graphs, and then take turns at each load.
"""

import argparse
import functools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

import report

ENGINES = {"Stock": "", "Plugin": "1", "Plugin, fp8": "fp8"}  # and each one's MXFP4_GEMM_VLLM
LAYERS, VOCABULARY, ROUNDS = 8, 32768, 5
# vLLM's defaults report usage, and look for the host's address.
LOOPBACK = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
LOOPBACK |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
_WEIGHT_SCALES = 119, 121  # bytes, which give the weights a standard deviation near 0.02
# Of first tokens with stock's. Random weights leave many near ties: in plain torch, rounding the experts' inputs to FP8
# changes over a third of them. A wrong kernel changes nearly all.
_LEAST_AGREEMENT = {"Plugin": 0.8, "Plugin, fp8": 0.5}


class Load(NamedTuple):
    label: str
    batch: int
    prompt: int
    new: int  # tokens for each prompt

    @property
    def tokens(self) -> int:
        """That count for the rate: the new ones, or for prefill the prompts'."""
        return self.batch * (self.prompt if self.new == 1 else self.new)


LOADS = (
    *(Load(label=f"Decoding, batch {batch}", batch=batch, prompt=8, new=128) for batch in (1, 32, 256)),
    Load(label="Prefill, 8 × 2,048", batch=8, prompt=2048, new=1),
)
CHECK = Load(label="Check", batch=256, prompt=8, new=1)


def write_model(folder: Path) -> None:
    """In gpt-oss's published format. The embedding is large enough for each token to take its own route."""
    from safetensors.torch import save_file
    from transformers import GptOssConfig, GptOssForCausalLM

    config = GptOssConfig(num_hidden_layers=LAYERS, num_local_experts=32, vocab_size=VOCABULARY, dtype=torch.bfloat16)
    with torch.device("meta"):
        shapes = {key: value.shape for key, value in GptOssForCausalLM(config).state_dict().items()}
    torch.manual_seed(0)
    state = {}
    with torch.device("cuda"):
        for key, shape in shapes.items():
            if key.endswith("_proj"):
                blocks = shape[0], shape[2], shape[1] // 32
                state[f"{key}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8).cpu()
                state[f"{key}_scales"] = torch.randint(*_WEIGHT_SCALES, blocks, dtype=torch.uint8).cpu()
            else:
                values = torch.ones(shape) if "norm" in key else torch.randn(shape) * (1 if "embed" in key else 0.01)
                state[key] = values.bfloat16().cpu()
    config.architectures, config.quantization_config = ["GptOssForCausalLM"], {"quant_method": "mxfp4"}
    config.save_pretrained(folder)
    save_file(state, folder / "model.safetensors")
    torch.cuda.empty_cache()


def covered(spans: Iterable[tuple[int, int]]) -> int:
    """The time that lies in at least one span. A dependent launch overlaps the kernel before it."""
    total = reached = 0
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def gpu_seconds(call: Callable[[], object]) -> float:
    """For which a kernel or a copy runs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
    profiler: Any = profile.profiler  # whose raw events take far less time to list
    events = (each for each in profiler.kineto_results.events() if each.device_type() == torch.autograd.DeviceType.CUDA)
    return covered((event.start_ns(), event.end_ns()) for event in events) / 1e9


def serve(folder: str, mode: str, options: dict[str, Any], pipe: Connection) -> None:
    """One engine's process. It answers a load and a seed with the seconds, and each prompt's first new token.

    If it is asked to profile, it answers with the GPU's seconds alone.
    """
    os.environ.update(LOOPBACK, MXFP4_GEMM_VLLM=mode)
    from vllm import LLM, SamplingParams

    sizes = dict(max_model_len=4096, max_num_seqs=256, max_num_batched_tokens=16384, kv_cache_memory_bytes=4 << 30)
    engine = LLM(
        folder, skip_tokenizer_init=True, enable_prefix_caching=False, gpu_memory_utilization=0.2, **sizes | options
    )
    (methods,) = engine.apply_model(lambda model: [getattr(each, "quant_method", None) for each in model.modules()])
    if any(type(method).__module__.startswith("mxfp4_vllm") for method in methods) != bool(mode):
        raise SystemExit('The plugin did not take the layers: pip install ".[vllm]"')
    for load, seed, profiles in iter(pipe.recv, None):
        tokens = torch.randint(VOCABULARY, (load.batch, load.prompt), generator=torch.Generator().manual_seed(seed))
        choices = SamplingParams(temperature=0, max_tokens=load.new, ignore_eos=True, detokenize=False)
        prompts = [{"prompt_token_ids": row} for row in tokens.tolist()]
        generate = functools.partial(engine.generate, prompts, choices, use_tqdm=False)
        if profiles:
            pipe.send(gpu_seconds(generate))
        else:
            start, results = time.perf_counter(), generate()
            pipe.send((time.perf_counter() - start, [result.outputs[0].token_ids[0] for result in results]))


def measure(pipes: dict[str, Connection]) -> dict[str, Any]:
    for pipe in pipes.values():
        pipe.send((CHECK, 0, False))
    first = {name: torch.tensor(pipe.recv()[1]) for name, pipe in pipes.items()}
    agreement = {name: round(float((tokens == first["Stock"]).float().mean()), 3) for name, tokens in first.items()}
    if any(agreement[name] < least for name, least in _LEAST_AGREEMENT.items()):
        raise SystemExit(f"Too few first tokens are stock's: {agreement}")
    rates = {}
    for load in LOADS:
        seconds: dict[str, list[float]] = {name: [] for name in pipes}
        for seed in range(1 + ROUNDS):  # the first round is not counted
            for name, pipe in pipes.items():
                pipe.send((load, seed, False))
                seconds[name].append(pipe.recv()[0])
        rates[load.label] = {name: round(load.tokens / statistics.median(times[1:])) for name, times in seconds.items()}
    on_gpu: dict[str, dict[str, int]] = {load.label: {} for load in LOADS}
    for load in LOADS:  # last, because the profiler may leave a process slower
        for name, pipe in pipes.items():
            pipe.send((load, ROUNDS, True))
            on_gpu[load.label][name] = round(load.tokens / pipe.recv())
    return {"tokens_a_second": rates, "tokens_a_gpu_second": on_gpu, "first_tokens_as_stock": agreement}


def _table(title: str, rates: dict[str, dict[str, int]]) -> str:
    stock, *others = ENGINES
    rows = [
        [label, f"{rate[stock]:,}", *(f"{rate[name]:,} ({rate[name] / rate[stock]:.2f}×)" for name in others)]
        for label, rate in rates.items()
    ]
    means = (statistics.geometric_mean(rate[name] / rate[stock] for rate in rates.values()) for name in others)
    rows.append(["Geometric mean", "", *(f"{mean:.2f}×" for mean in means)])
    return report.markdown([title, *ENGINES], rows)


def tables(results: dict[str, Any]) -> list[str]:
    return [
        _table("Tokens a second", results["tokens_a_second"]),
        _table("Tokens a second of the GPU's work", results["tokens_a_gpu_second"]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--options", type=json.loads, default={}, help="more arguments for each vllm.LLM, as JSON")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results", help="a folder for the JSON")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    results = {"gpu": torch.cuda.get_device_name(), "options": arguments.options}
    results |= {name: metadata.version(name) for name in ("vllm", "torch")}
    context, pipes = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        for name, mode in ENGINES.items():
            pipes[name], theirs = context.Pipe()
            context.Process(target=serve, args=(folder, mode, arguments.options, theirs), daemon=True).start()
            theirs.close()
        results |= measure(pipes)
        for pipe in pipes.values():
            pipe.send(None)
    arguments.output.mkdir(parents=True, exist_ok=True)
    path = arguments.output / f"{results['gpu'].lower().replace(' ', '-')}-serving.json"
    path.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    print(*tables(results), sep="\n")


if __name__ == "__main__":
    main()
