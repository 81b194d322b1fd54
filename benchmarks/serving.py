"""Tokens a second from vLLM, stock and with the plugin, and the time to load, for a whole model with random weights.

It needs vLLM and the installed package. The engines start together with empty caches, compiled and with CUDA graphs,
and then take turns at each load. Three of them fit an H100.
"""

import argparse
import functools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

import report
from serving_models import LEAST_AGREEMENT, MODELS, write_model


class Engine(NamedTuple):
    mode: str = ""  # MXFP4_GEMM_VLLM
    moe_backend: str = "auto"


ENGINES = {
    "Stock": Engine(),
    "Stock, Humming": Engine(moe_backend="humming"),
    "Stock, unfused Triton": Engine(moe_backend="triton_unfused"),
    "Plugin": Engine(mode="1"),
    "Plugin, fp8": Engine(mode="fp8"),
}
_USUAL_ENGINES = "Stock", "Stock, Humming", "Plugin"
ROUNDS, _PROMPT_VOCABULARY = 3, 32768
# vLLM's defaults report usage, and look for the host's address.
LOOPBACK = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
LOOPBACK |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
_CACHES = "TRITON_CACHE_DIR", "HUMMING_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT"


class Load(NamedTuple):
    label: str
    requests: list[tuple[int, int]]  # each one's tokens: those of its prompt, and the new ones
    counts_prompts: bool = False

    @property
    def tokens(self) -> int:
        """That count for the rate."""
        return sum(prompt if self.counts_prompts else new for prompt, new in self.requests)


LOADS = (
    *(Load(label=f"Decoding, batch {batch}", requests=[(8, 128)] * batch) for batch in (1, 8, 64, 256)),
    Load(label="Prefill, 8 × 2,048", requests=[(2048, 1)] * 8, counts_prompts=True),
    # Prompts of 16 to 1,024 tokens and answers of 4 to 256, both out of order.
    Load(label="Chat, mixed", requests=[(16 * (1 + 27 * n % 64), 4 * (1 + 11 * n % 64)) for n in range(64)]),
)
CHECK = Load(label="Check", requests=[(8, 1)] * 256)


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


def _start(folder: str, engine: Engine, options: dict[str, Any]) -> Any:
    from vllm import LLM

    usual = dict(max_model_len=4096, max_num_seqs=256, max_num_batched_tokens=16384, kv_cache_memory_bytes=4 << 30)
    usual |= dict(skip_tokenizer_init=True, enable_prefix_caching=False)
    return LLM(folder, gpu_memory_utilization=0.1, moe_backend=engine.moe_backend, **usual | options)


def _backends(model: Any, engine: Engine) -> str:
    """What computes the experts."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    methods = [each.quant_method for each in model.modules() if isinstance(each, RoutedExperts)]
    if any(type(method).__module__.startswith("mxfp4_vllm") for method in methods) != bool(engine.mode):
        raise SystemExit("The plugin did not take the layers: pip install .")
    return ", ".join({str(getattr(method, "mxfp4_backend", type(method).__module__)) for method in methods})


def load(folder: str, engine: Engine, options: dict[str, Any], pipe: Connection) -> None:
    """A process that says when it is about to load, and waits for its turn.

    It answers with the seconds in which vLLM builds the model, reads its weights and prepares them. Then with those
    until the plugin's warm-up has ended too, which an engine does later.
    """
    import vllm.entrypoints.llm  # noqa: F401
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    from mxfp4_engines.session import Session

    def timed(*arguments: Any, load_model: Any = BaseModelLoader.load_model, **named: Any) -> None:
        pipe.send(None)
        pipe.recv()
        start, model = time.perf_counter(), load_model(*arguments, **named)
        torch.cuda.synchronize()
        loaded = time.perf_counter() - start
        Session.stop_postponing()
        torch.cuda.synchronize()
        warm = time.perf_counter() - start
        _backends(model, engine)
        pipe.send((loaded, warm))
        os._exit(0)

    BaseModelLoader.load_model = timed
    _start(folder, engine, options)


def serve(folder: str, engine: Engine, options: dict[str, Any], pipe: Connection) -> None:
    """A process that names its backend, and the seconds that it took to start.

    It answers a load and a seed with the seconds, and each first new token. If it is asked to profile, it answers with
    the GPU's seconds alone.
    """
    from vllm import SamplingParams

    start, llm = time.perf_counter(), _start(folder, engine, options)
    pipe.send((*llm.apply_model(functools.partial(_backends, engine=engine)), round(time.perf_counter() - start)))
    for (_, requests, _), seed, profiles in iter(pipe.recv, None):
        torch.manual_seed(seed)
        prompts = [{"prompt_token_ids": torch.randint(_PROMPT_VOCABULARY, (n,)).tolist()} for n, _ in requests]
        choices = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, detokenize=False) for _, n in requests]
        generate = functools.partial(llm.generate, prompts, choices, use_tqdm=False)
        if profiles:
            pipe.send(gpu_seconds(generate))
        else:
            start, results = time.perf_counter(), generate()
            pipe.send((time.perf_counter() - start, [result.outputs[0].token_ids[0] for result in results]))


def _spawn(program: Any, folder: Path, name: str, options: dict[str, Any], caches: Path) -> Connection:
    context, engine = multiprocessing.get_context("spawn"), ENGINES[name]
    ours, theirs = context.Pipe()
    variables = {variable: str(caches / str(list(ENGINES).index(name)) / variable) for variable in _CACHES}
    with theirs, mock.patch.dict(os.environ, LOOPBACK | variables, MXFP4_GEMM_VLLM=engine.mode):
        context.Process(target=program, args=(str(folder), engine, options, theirs), daemon=True).start()
    return ours


def measure_loading(folder: Path, names: list[str], options: dict[str, Any], caches: Path) -> dict[str, Any]:
    """One engine at a time, first with empty caches. The files are in the system's cache both times."""
    turns = [(name, state, _spawn(load, folder, name, options, caches)) for name in names for state in ("cold", "warm")]
    for *_, pipe in turns:
        pipe.recv()
    seconds: dict[str, dict[str, float]] = defaultdict(dict)
    for name, state, pipe in turns:
        pipe.send(None)
        for label, taken in zip(("Loading", "Loading and warming up"), pipe.recv(), strict=True):
            seconds[f"{label}, {state}"][name] = round(taken, 1)
            print(f"{name}: {label}, {state}: {taken:.1f} s", flush=True)
    return {"seconds_to_load": seconds}


def measure_rates(folder: Path, names: list[str], options: dict[str, Any], caches: Path) -> dict[str, Any]:
    pipes = {name: _spawn(serve, folder, name, options, caches) for name in names}
    started = {name: pipe.recv() for name, pipe in pipes.items()}
    for pipe in pipes.values():
        pipe.send((CHECK, 0, False))
    first = {name: torch.tensor(pipe.recv()[1]) for name, pipe in pipes.items()}
    agreement = {name: round(float((tokens == first[names[0]]).float().mean()), 3) for name, tokens in first.items()}
    if min(agreement.values()) < LEAST_AGREEMENT[folder.name]:
        raise SystemExit(f"Too few first tokens agree: {agreement}")
    rates = {}
    for each in LOADS:
        seconds: dict[str, list[float]] = {name: [] for name in pipes}
        for seed in range(1 + ROUNDS):  # the first round is not counted
            for name, pipe in pipes.items():
                pipe.send((each, seed, False))
                seconds[name].append(pipe.recv()[0])
        rates[each.label] = {name: round(each.tokens / statistics.median(times[1:])) for name, times in seconds.items()}
        print(each.label, rates[each.label], flush=True)
    on_gpu: dict[str, dict[str, int]] = {each.label: {} for each in LOADS}
    for each in LOADS:  # last, because the profiler may leave a process slower
        for name, pipe in pipes.items():
            pipe.send((each, ROUNDS, True))
            on_gpu[each.label][name] = round(each.tokens / pipe.recv())
    for pipe in pipes.values():
        pipe.send(None)
    return {
        "backends": {name: backend for name, (backend, _) in started.items()},
        "seconds_to_start": {name: seconds for name, (_, seconds) in started.items()},
        "tokens_a_second": rates,
        "tokens_a_gpu_second": on_gpu,
        "first_tokens_as_stock": agreement,
    }


def _rates_table(title: str, rates: dict[str, dict[str, int]]) -> str:
    """A ratio is to the best of the stock engines at that load."""
    names = list(next(iter(rates.values())))
    best = {label: max(rate[name] for name in names if not ENGINES[name].mode) for label, rate in rates.items()}
    rows = [
        [label, *(f"{n:,} ({n / best[label]:.2f}×)" if ENGINES[name].mode else f"{n:,}" for name, n in rate.items())]
        for label, rate in rates.items()
    ]
    means = {name: statistics.geometric_mean(rates[label][name] / best[label] for label in rates) for name in names}
    rows.append(["Geometric mean", *(f"{mean:.2f}×" if ENGINES[name].mode else "" for name, mean in means.items())])
    return report.markdown([title, *names], rows)


def tables(results: dict[str, Any]) -> list[str]:
    titles = {"tokens_a_second": "Tokens a second", "tokens_a_gpu_second": "Tokens a second of the GPU's work"}
    found = [_rates_table(title, results[key]) for key, title in titles.items() if key in results]
    seconds = {"The whole start, cold": results.get("seconds_to_start")} | results.get("seconds_to_load", {})
    if rows := {label: row for label, row in seconds.items() if row}:
        names = list(dict.fromkeys(name for row in rows.values() for name in row))
        cells = [[label, *(str(row.get(name, "")) for name in names)] for label, row in rows.items()]
        found.append(report.markdown(["Seconds", *names], cells))
    return found


def main() -> None:
    measures = {"loading": measure_loading, "rates": measure_rates}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="gpt-oss-20b")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(_USUAL_ENGINES), metavar="NAME")
    parser.add_argument("--only", choices=measures, help="its figures join those that the JSON has")
    parser.add_argument("--checkpoints", type=Path, help="a folder that keeps the models for later runs")
    parser.add_argument("--options", type=json.loads, default={}, help="more arguments for each vllm.LLM, as JSON")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results", help="a folder for the JSON")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    if arguments.only != "loading" and ENGINES[arguments.engines[0]].mode:
        parser.error("the first engine must be a stock one, which the others are checked against")
    gpu = torch.cuda.get_device_name()
    path = arguments.output / f"{gpu.lower().replace(' ', '-')}-serving-{arguments.model}.json"
    results = json.loads(path.read_text(encoding="utf-8")) if arguments.only and path.exists() else {}
    results |= {"gpu": gpu, "model": arguments.model, "options": arguments.options}
    results |= {name: metadata.version(name) for name in ("vllm", "torch")}
    arguments.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(arguments.checkpoints or scratch, arguments.model)
        if not (folder / "config.json").exists():
            write_model(MODELS[arguments.model], folder, "cuda")
            torch.cuda.empty_cache()
        for name in [arguments.only] if arguments.only else measures:
            results |= measures[name](folder, arguments.engines, arguments.options, Path(scratch, name))
            path.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    print(*tables(results), sep="\n")


if __name__ == "__main__":
    main()
