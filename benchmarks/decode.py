"""Times batch-1 decoding by a transformers Llama with random weights, in bf16 and then with weight-only MXFP4 layers.

Both run the same way: a static cache, torch.compile with fullgraph=True, and one CUDA graph for the whole step. The
decoder layer is compiled once for all the layers, which takes seconds where a whole model takes minutes.
"""

import argparse
import copy
import datetime
import importlib.metadata
import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
START = time.perf_counter()
sys.path[:0] = [str(ROOT / "tools"), str(ROOT / "torch-ext")]

import torch  # noqa: E402
from torch._dynamo.utils import counters  # noqa: E402

import build  # noqa: E402

build.write_source_ops()

import mxfp4_gemm as mx  # noqa: E402

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
CHECKED_TOKENS = 8
Tensor = torch.Tensor


def progress(message: str) -> None:
    print(f"[{time.perf_counter() - START:5.1f} s] {message}", file=sys.stderr, flush=True)


class Decoder:
    """Greedy decoding, with its state on the device, so that a step needs nothing from the host."""

    def __init__(self, model: Any, length: int) -> None:
        from transformers import StaticCache

        self.model, self.device = model, model.device
        self.token = torch.zeros((1, 1), dtype=torch.long, device=self.device)
        self.position = torch.zeros_like(self.token)
        self.slots = torch.arange(length, device=self.device)
        # Compiled code is specific to a layer's index. So each layer is layer 0 of a cache of its own.
        single = copy.deepcopy(model.config)
        single.num_hidden_layers = 1
        self.caches = [StaticCache(config=single, max_cache_len=length) for _ in model.model.layers]
        for layer in model.model.layers:
            layer.self_attn.layer_idx = 0
        self.parts: list[Callable[..., Any]] = [self.embed, self.layer, self.choose]

    def embed(self) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
        hidden = self.model.model.embed_tokens(self.token)
        mask = torch.where(self.slots <= self.position, 0, -torch.inf).to(hidden.dtype)[None, None]
        return hidden, mask, self.model.model.rotary_emb(hidden, self.position)

    @staticmethod
    def layer(layer: Any, cache: Any, hidden: Tensor, mask: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        # By position, because transformers has renamed the cache's argument.
        return layer.forward(hidden, mask, None, cache, True, rotation)

    def choose(self, hidden: Tensor) -> Tensor:
        logits = self.model.lm_head(self.model.model.norm(hidden))
        self.token.copy_(logits.argmax(-1))
        self.position.add_(1)
        return logits

    def step(self) -> Tensor:
        embed, run_layer, choose = self.parts
        hidden, mask, rotation = embed()
        for layer, cache in zip(self.model.model.layers, self.caches, strict=True):
            hidden = run_layer(layer, cache, hidden, mask, rotation)
        return choose(hidden)

    def reset(self) -> None:
        self.position.zero_()
        for cache in self.caches:
            cache.reset()

    def compile(self, backend: str) -> None:
        self.parts = [torch.compile(part, fullgraph=True, dynamic=False, backend=backend) for part in self.parts]

    def capture(self) -> Callable[[], Tensor]:
        """`step` as a CUDA graph, where there is a GPU."""
        if self.device.type != "cuda":
            return self.step
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            self.step()  # makes whatever a library keeps for each stream
        with torch.cuda.graph(graph, stream=stream):
            logits = self.step()

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay


def make_model(sizes: dict[str, int], attention: str, device: torch.device) -> Any:
    """A bf16 model whose layers hold values that MXFP4 has too, so that quantising it should not change its logits."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    with device:
        config = LlamaConfig.from_dict(sizes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation=attention)
    for layer in linear_layers(model):
        layer.weight.copy_(mx.dequantize(*mx.quantize(layer.weight)))
    return model.eval()


def linear_layers(model: Any) -> list[torch.nn.Linear]:
    return [module for module in model.model.layers.modules() if isinstance(module, torch.nn.Linear)]


def layer_bytes(model: Any) -> int:
    tensors = [tensor for layer in linear_layers(model) for tensor in (*layer.parameters(), *layer.buffers())]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def logit_error(decoder: Decoder, step: Callable[[], Tensor], tokens: Tensor, expected: Tensor) -> float:
    """The worst relative error of a token's logits, when `tokens` are fed one at a time."""
    decoder.reset()
    rows = []
    for token in tokens:
        decoder.token.fill_(token)
        rows.append(step().flatten().double())
    return float(((torch.stack(rows) - expected).norm(dim=1) / expected.norm(dim=1)).max())


def milliseconds(decoder: Decoder, step: Callable[[], Tensor], tokens: int) -> float:
    """Per token, by the host's clock, from an empty cache to a full one."""
    decoder.reset()
    decoder.token.item()  # waits for the device
    start = time.perf_counter()
    for _ in range(tokens):
        step()
    decoder.token.item()
    return (time.perf_counter() - start) * 1e3 / tokens


def print_profile(decoder: Decoder, step: Callable[[], Tensor]) -> None:
    decoder.reset()
    with torch.profiler.profile() as profile:
        step()
        decoder.token.item()
    key = "self_device_time_total" if decoder.device.type == "cuda" else "self_cpu_time_total"
    for event in sorted(profile.key_averages(), key=lambda event: -getattr(event, key))[:20]:
        print(f"{getattr(event, key):9.1f} µs  {event.count:4} x  {event.key[:110]}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    for name, size in LLAMA_3_8B.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=size, help="of the model")
    parser.add_argument("--tokens", type=int, default=128, help="decoded in a run; also the cache's length")
    parser.add_argument("--runs", type=int, default=3, help="the median is reported")
    parser.add_argument("--attention", choices=("sdpa", "eager"), default="sdpa", help="transformers' implementation")
    parser.add_argument("--backend", default="inductor", help="torch.compile's")
    parser.add_argument("--device", type=torch.device, default="cuda", help="a CPU runs all but the CUDA graph")
    parser.add_argument("--profile", action="store_true", help="end by listing the quantised step's longest kernels")
    parser.add_argument("--output", type=Path, default=ROOT / "benchmarks" / "results", help="the folder to write to")
    arguments = parser.parse_args()
    if min(arguments.runs, *(getattr(arguments, name) for name in LLAMA_3_8B)) < 1 or arguments.tokens < CHECKED_TOKENS:
        parser.error(f"sizes and --runs must be positive, and --tokens at least {CHECKED_TOKENS}")
    if arguments.hidden_size % 32 or arguments.intermediate_size % 32:
        parser.error("--hidden-size and --intermediate-size must be multiples of 32")
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. To try the script without one, pass --device cpu and small sizes")
    return arguments


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    device, on_gpu = arguments.device, arguments.device.type == "cuda"
    if on_gpu and device.index is not None:
        torch.cuda.set_device(device)
    sizes = {name: getattr(arguments, name) for name in LLAMA_3_8B}
    results: dict[str, Any] = {
        "device": torch.cuda.get_device_name(device) if on_gpu else device.type,
        "date": datetime.date.today().isoformat(),
        "versions": {name: importlib.metadata.version(name) for name in ("torch", "transformers")},
        "model": sizes,
        "method": {name: getattr(arguments, name) for name in ("tokens", "runs", "attention", "backend")},
        "cuda_graph": on_gpu,
    }
    arguments.output.mkdir(parents=True, exist_ok=True)
    path = arguments.output / (re.sub(r"\W+", "-", results["device"].lower()) + "-decode.json")

    progress("making the model")
    model = make_model(sizes, arguments.attention, device)
    tokens = torch.randint(sizes["vocab_size"], (CHECKED_TOKENS,), device=device)
    expected = model(tokens[None], use_cache=False).logits[0].double()
    decoder = Decoder(model, arguments.tokens)
    decoder.step()  # allocates the caches
    decoder.compile(arguments.backend)

    for variant in ("bf16", "mxfp4"):
        if variant == "mxfp4":
            progress("quantising")
            mx.quantize_model(model)
        row: dict[str, Any] = {"layer_bytes": layer_bytes(model)}
        progress(f"{variant}: the linear layers take {row['layer_bytes']:,} bytes; compiling")
        graphs = counters["stats"]["unique_graphs"]
        decoder.reset()
        decoder.step()
        row["graphs_compiled"] = counters["stats"]["unique_graphs"] - graphs
        progress(f"{variant}: {row['graphs_compiled']} compiled; checking the logits")
        step = decoder.capture()

        # Rounding to bf16 grows through the layers, so the bf16 step shows how much error to expect.
        row["logit_error"] = error = logit_error(decoder, step, tokens, expected)
        limit = 0.25 if variant == "bf16" else 2 * results["bf16"]["logit_error"] + 0.02
        progress(f"{variant}: {error:.2%} from the logits of transformers' uncompiled forward")
        if not error <= limit:
            sys.exit(f"The {variant} step is wrong: its error should be under {limit:.2%}")

        row["runs"] = [round(milliseconds(decoder, step, arguments.tokens), 4) for _ in range(arguments.runs)]
        row["milliseconds_per_token"] = median = statistics.median(row["runs"])
        progress(f"{variant}: {median:.3f} ms a token, {1e3 / median:.1f} tokens/s")
        results[variant] = row
        if variant == "mxfp4":
            results["speedup"] = round(results["bf16"]["milliseconds_per_token"] / median, 3)
            results["memory_ratio"] = round(row["layer_bytes"] / results["bf16"]["layer_bytes"], 4)
        path.write_text(json.dumps(results, indent=1) + "\n")

    print(f"{results['speedup']:.2f}x the speed of bf16; its layers take {results['memory_ratio']:.1%} of the memory")
    print(f"Wrote {path}", flush=True)
    if arguments.profile:
        print_profile(decoder, step)


if __name__ == "__main__":
    main()
