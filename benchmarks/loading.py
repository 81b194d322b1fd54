"""Measures the memory that `mxfp4_transformers.from_pretrained` allocates on a CPU, and its time.

Each load runs under torch's profiler, which sees every tensor that is allocated or freed. Mapped files are not counted.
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


def measure(name: str | Path) -> tuple[Any, float, float]:
    """The model, the most bytes that were allocated at once, and the seconds."""
    start = time.perf_counter()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        model = mxfp4_transformers.from_pretrained(name)
        seconds = time.perf_counter() - start
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]  # type: ignore[union-attr]
    # The profiler reports a mapping as an allocation of the file's size.
    mapped = {path.stat().st_size for path in Path(cached_file(name, "config.json")).parent.iterdir()}
    sizes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    changes = (size for size in sizes if abs(size) not in mapped)
    return model, max(itertools.accumulate(changes)), seconds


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


def parameters(name: str | Path) -> int:
    return int(float_model(name).num_parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a float checkpoint")
    parser.add_argument("--times", type=int, default=1, help="measure a random model that is this many times larger")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        name = arguments.model
        if arguments.times > 1:
            name = widened(name, arguments.times, Path(scratch, "float"))
        largest = max(parameter.nbytes for parameter in float_model(name).parameters())
        print(f"{parameters(name):,} parameters; the largest float tensor has {largest / _MB:.1f} MB")
        for label, source in ("float", name), ("MXFP4", Path(scratch, "packed")):
            model, peak, seconds = measure(source)
            size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
            print(f"From {label}: peak {peak / _MB:.1f} MB, packed model {size / _MB:.1f} MB, {seconds:.1f} s")
            if label == "float":
                model.save_pretrained(Path(scratch, "packed"))


if __name__ == "__main__":
    main()
