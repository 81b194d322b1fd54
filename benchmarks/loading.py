"""Measures the memory that `mxfp4_transformers.from_pretrained` allocates on a CPU, and its CPU time.

One load runs under torch's profiler, which sees every tensor that is allocated or freed, and another is timed. Mapped
files are not counted, and a float tensor that needs no cast stays in its file.
"""

import argparse
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / folder) for folder in ("tools", "torch-ext", "integrations")]
os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # the profiler follows one thread

import torch  # noqa: E402
from transformers import AutoConfig, AutoModelForCausalLM  # noqa: E402
from transformers.utils import cached_file  # noqa: E402

import build  # noqa: E402

build.write_source_ops()

import mxfp4_transformers  # noqa: E402

_MB = 1e6
_EXPERTS = dict(hidden_size=512, moe_intermediate_size=256, num_experts=64, num_attention_heads=8, vocab_size=4096)
_EXPERT_LAYERS = 5


def allocated(name: str | Path) -> tuple[Any, float, float]:
    """The model, the most bytes that were allocated at once, and those that stay."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        model = mxfp4_transformers.from_pretrained(name)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]  # type: ignore[union-attr]
    # The profiler reports a mapping as an allocation of the file's size.
    mapped = {path.stat().st_size for path in Path(cached_file(name, "config.json")).parent.iterdir()}
    sizes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    totals = list(itertools.accumulate(size for size in sizes if abs(size) not in mapped))
    return model, max(totals), totals[-1]


def cpu_seconds(name: str | Path) -> float:
    start = time.process_time()
    mxfp4_transformers.from_pretrained(name)
    return time.process_time() - start


def with_experts(factor: int, folder: Path) -> Path:
    """A Qwen3-MoE with random weights, whose depth grows with `factor`. Each of an expert's matrices has its key."""
    config = AutoConfig.for_model("qwen3_moe", num_hidden_layers=factor * _EXPERT_LAYERS, **_EXPERTS)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="1GB")
    return folder


def widened(name: str, factor: int, folder: Path) -> Path:
    """A model of this kind with random weights, and about `factor` times as many."""
    config, width = AutoConfig.from_pretrained(name), round(factor**0.5)
    for size in ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"):
        setattr(config, size, getattr(config, size) * width)
    with torch.device("meta"):
        while AutoModelForCausalLM.from_config(config).num_parameters() < factor * parameters(name):
            config.num_hidden_layers += 1
    AutoModelForCausalLM.from_config(config).save_pretrained(folder, max_shard_size="1GB")
    return folder


def float_model(name: str | Path) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))


def blocks(model: Any) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__ in model._no_split_modules]


def parameters(name: str | Path) -> int:
    return int(float_model(name).num_parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a float checkpoint")
    parser.add_argument("--times", type=int, default=1, help="measure a random model that is this many times larger")
    parser.add_argument("--experts", action="store_true", help="measure a random mixture of experts instead")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # waiting threads would add to the CPU time
    with tempfile.TemporaryDirectory() as scratch:
        name = arguments.model
        if arguments.experts:
            name = with_experts(arguments.times, Path(scratch, "float"))
        elif arguments.times > 1:
            name = widened(name, arguments.times, Path(scratch, "float"))
        layer = max(sum(each.nbytes for each in block.parameters()) for block in blocks(float_model(name)))
        print(f"{parameters(name):,} parameters; a float layer has {layer / _MB:.1f} MB")
        for label, source in ("float", name), ("MXFP4", Path(scratch, "packed")):
            model, peak, kept = allocated(source)
            size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
            print(
                f"From {label}: peak {peak / _MB:.1f} MB, packed model {size / _MB:.1f} MB, of which "
                f"{kept / _MB:.1f} MB are allocated; {cpu_seconds(source):.1f} s"
            )
            if label == "float":
                model.save_pretrained(Path(scratch, "packed"))


if __name__ == "__main__":
    main()
