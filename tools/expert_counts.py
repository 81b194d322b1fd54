"""What a whole layer of experts executes on gfx950, from its sorted rows to its summed result: ours, and aiter's."""

import importlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import aiter_experts
import real_layers

device: Any = importlib.import_module("gfx950.device")

CASES = {"DeepSeek-R1 TP8": "W4A4", "gpt-oss-120b": "W4A8"}  # as engines run them
TOKENS = 16, 4096
SAMPLE = 64  # workgroups of each launch


def runs_of(call: Callable[[], None]) -> list[Any]:
    with device.interpreted(real_layers.TARGET, most_workgroups=SAMPLE) as runs:
        call()
    return [run for run in runs if not device.routes(run.launch)]


def counted(call: Callable[[], None]) -> dict[str, Any]:
    runs = runs_of(call)
    executed = [(waves, lines) for run in runs for waves, lines in run.paths]
    return {
        "launches": len(runs),
        "spills": sum(run.spills for run in runs),
        "instructions": round(sum(waves * len(lines) for waves, lines in executed)),
        "matrix_instructions": round(sum(waves * "".join(lines).count("v_mfma") for waves, lines in executed)),
        "bytes_loaded": sum(run.bytes_loaded for run in runs),
        "bytes_stored": sum(run.bytes_stored for run in runs),
    }


def measure(name: str, tokens: int, aiter: Path | None) -> list[dict[str, Any]]:
    """aiter's are for whichever of the layer's forms takes it fewer instructions."""
    layer, product = real_layers.NAMED[name], CASES[name]
    counts = {"ours": counted(partial(real_layers.call_experts, layer, tokens, product))}
    if aiter:
        calls = (
            partial(aiter_experts.call_experts, aiter, form, tokens, product) for form in aiter_experts.forms(layer)
        )
        counts["aiter"] = min(map(counted, calls), key=lambda each: each["instructions"])
    return [
        {"layer": name, "product": product, "tokens": tokens, "kernels": whose, **each}
        for whose, each in counts.items()
    ]


def rows(reports: list[dict[str, Any]]) -> list[list[str]]:
    headings = "Layer|Product|Tokens|Kernels|Launches|Spills|M instructions|M of them matrix|MB loaded|MB stored"
    names = "layer", "product", "tokens", "kernels", "launches", "spills"
    millions = "instructions", "matrix_instructions", "bytes_loaded", "bytes_stored"
    cells = [
        [*(str(each[name]) for name in names), *(f"{each[name] / 1e6:.1f}" for name in millions)] for each in reports
    ]
    return [headings.split("|"), *cells]
