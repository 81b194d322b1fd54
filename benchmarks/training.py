"""Times a forward and a backward pass through frozen layers, packed and in bf16, and the gates beside SiLU."""

import argparse
import functools
import json
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import run  # which makes the package importable

# isort: split
import torch
import torch.nn.functional as F

import drawn
import expert_workload
import mxfp4_gemm as mx
import report
import timing
from expert_workload import LAYERS, ExpertShape, ExpertWorkload
from mxfp4_gemm.models.warmup import compile_together
from workload import Shape

Tensor = torch.Tensor
COUNT, FEWEST_TOKENS, MOST_TOKENS = 12, 512, 8192
_DEPTH = 4  # layers in a step, as autograd's engine starts once for a whole model
_ROUNDS, _ROUND_SECONDS = 5, 0.03
_TOLERANCE = 0.02  # bf16 layers round every step on the way
GATES: dict[str, dict[str, Any]] = {
    "silu": {},
    "swiglu_step": {"activation": "swiglu_step", "limit": 7.0},
    "situ": {"activation": "situ", "limit": 4.0, "up_limit": 25.0},
    "silu, no gate": {"gated": False},
    "relu2, no gate": {"activation": "relu2", "gated": False},
}
_RATIOS = {
    "Dense layers over bf16's": ("dense", "packed", "bf16"),
    "Experts over bf16's": ("experts", "packed", "bf16"),
    '`"swiglu_step"` over SiLU': ("gates", "swiglu_step", "silu"),
    '`"situ"` over SiLU': ("gates", "situ", "silu"),
    '`"relu2"` over SiLU, both with no gate': ("gates", "relu2, no gate", "silu, no gate"),
}


class Step(NamedTuple):
    """Each layer maps the leaves to a result. Packed weights, then their values in bf16."""

    leaves: list[Tensor]
    packed: list[Callable[..., Tensor]]
    floats: list[Callable[..., Tensor]]


def shapes(seed: int) -> tuple[list[Shape], list[ExpertShape]]:
    """One count of tokens from each twelfth of their range on a log scale, each with a layer of any model."""
    draw = random.Random(seed)

    def tokens(index: int) -> int:
        return round(FEWEST_TOKENS * (MOST_TOKENS / FEWEST_TOKENS) ** ((index + draw.random()) / COUNT))

    dense = [Shape(tokens(index), *draw.choice(drawn.shapes(draw.getrandbits(32)))[1:]) for index in range(COUNT)]
    whole = [name for name, layer in LAYERS.items() if not layer.among]
    return dense, [ExpertShape(layer=draw.choice(whole), tokens=tokens(index)) for index in range(COUNT)]


def _grouped_mm_layer(x: Tensor, weights: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    experts, picks = ids.flatten().sort()
    offsets = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x.index_select(0, picks // ids.shape[1]), gate_up.mT, offsets).chunk(2, 1)
    rows = torch._grouped_mm(F.silu(gate) * up, down.mT, offsets)
    by_pick = torch.empty_like(rows).index_copy(0, picks, rows).view(*ids.shape, -1)
    return (weights[:, None].to(x.dtype) @ by_pick).squeeze(1)


def _step(shape: Shape | ExpertShape, with_floats: bool) -> Step:
    if isinstance(shape, Shape):
        data, scales = expert_workload.stack(_DEPTH, shape.n, shape.k, torch.Generator("cuda").manual_seed(0))
        return Step(
            leaves=[torch.randn(shape.m, shape.k, device="cuda", dtype=torch.bfloat16)],
            packed=[mx.Linear.from_packed(*pair) for pair in zip(data, scales, strict=True)],
            floats=[functools.partial(F.linear, weight=each) for each in mx.dequantize(data, scales)],
        )
    work = ExpertWorkload(shape)
    stacks, routings = {name: work.arguments[name] for name in ("gate_up", "down")}, work.routings[:_DEPTH]
    layer, values = mx.Experts(**stacks), {name: mx.dequantize(*pair) for name, pair in stacks.items() if with_floats}
    return Step(
        leaves=[work.x, routings[0].weights],
        packed=[lambda x, weights, ids=each.ids: layer(x, ids, weights) for each in routings],
        floats=[functools.partial(_grouped_mm_layer, ids=each.ids, **values) for each in routings],
    )


def _passes(leaves: list[Tensor], layers: list[Callable[..., Tensor]]) -> Callable[[], tuple[Tensor, ...]]:
    own = [[leaf.detach().requires_grad_() for leaf in leaves] for _ in layers]
    upstream = torch.empty_like(layers[0](*leaves)).normal_(generator=torch.Generator("cuda").manual_seed(0))
    return lambda: torch.autograd.grad(
        [layer(*each) for layer, each in zip(layers, own, strict=True)],
        [leaf for each in own for leaf in each],
        [upstream] * len(layers),
    )


def _gated_layers(shape: ExpertShape) -> dict[str, list[Callable[[], Tensor]]]:
    work = ExpertWorkload(shape)
    data, scales = work.arguments["gate_up"]
    calls: dict[str, list[Callable[[], Tensor]]] = {}
    for name, gate in GATES.items():
        rows = work.layer.inner * (2 if gate.get("gated", True) else 1)
        layer = mx.Experts((data[:, :rows], scales[:, :rows]), work.arguments["down"], **gate)
        calls[name] = [functools.partial(layer, work.x, *routing) for routing in work.routings]
    return calls


def compile_ahead(suites: dict[str, Any]) -> None:
    def call_each() -> None:
        for name, own in suites.items():
            for shape in own:
                if name == "gates":
                    for calls in _gated_layers(shape).values():
                        calls[0]()
                else:
                    step = _step(shape, with_floats=False)
                    _passes(step.leaves, step.packed[:1])()

    with torch.autograd.set_multithreading_enabled(False):  # only this thread's calls are compiled ahead
        compile_together(call_each, [torch.device("cuda", 0)])


def _eager_microseconds(call: Callable[[], Any]) -> float:
    """By the host's clock, so that its own time counts wherever the GPU has to wait for it."""
    torch.cuda.synchronize()
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < _ROUND_SECONDS and count < timing.LEAST_CALLS:
        call()
        count += 1
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / count / _DEPTH


def _in_turns(timers: dict[str, Callable[[], float]]) -> dict[str, float]:
    """So that a change in the GPU's clock reaches them all."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(_ROUNDS)]
    return {name: round(statistics.median(each[name] for each in rounds), 1) for name in timers}


def training_row(shape: Shape | ExpertShape) -> dict[str, float]:
    step = _step(shape, with_floats=True)
    calls = {"bf16": _passes(step.leaves, step.floats), "packed": _passes(step.leaves, step.packed)}
    for expected, found in zip(calls["bf16"](), calls["packed"](), strict=True):
        if not (found - expected).float().norm() < _TOLERANCE * expected.float().norm():
            raise ArithmeticError(f"a gradient is wrong at {shape}")
    return _in_turns({name: functools.partial(_eager_microseconds, call) for name, call in calls.items()})


def gates_row(shape: ExpertShape) -> dict[str, float]:
    timer = functools.partial(timing.microseconds, budget_ms=1e3 * _ROUND_SECONDS)
    return _in_turns({name: functools.partial(timer, calls) for name, calls in _gated_layers(shape).items()})


def summary(results: dict[str, Any]) -> str:
    lines = []
    for label, (suite, ours, base) in _RATIOS.items():
        if each := [row["microseconds"][ours] / row["microseconds"][base] for row in results.get(suite, ())]:
            lines.append([label, f"{statistics.geometric_mean(each):.2f}×", f"{max(each):.2f}×"])
    return report.markdown(["Time", "Geometric mean", "Worst"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="draws the layers")
    parser.add_argument("--suite", action="append", choices=["dense", "experts", "gates"], help="default: all")
    parser.add_argument("--output", type=Path, default=run.ROOT / "build" / "training.json", help="the file to write")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "The benchmark needs a GPU, and torch sees none.\n")
    dense, experts = shapes(arguments.seed)
    gates = [shape for shape in expert_workload.shapes(arguments.seed) if not LAYERS[shape.layer].among][::-3]
    every: dict[str, Any] = {"dense": dense, "experts": experts, "gates": gates}
    suites = {name: every[name] for name in arguments.suite or every}
    compile_ahead(suites)
    results: dict[str, Any] = {
        "device": torch.cuda.get_device_name(),
        "seed": arguments.seed,
        "versions": run.versions(),
    }
    for name, own in suites.items():
        rows = results[name] = []
        for shape in own:
            rows.append({"shape": shape, "microseconds": (gates_row if name == "gates" else training_row)(shape)})
            print(*shape, rows[-1]["microseconds"], flush=True)
    print(summary(results))
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
