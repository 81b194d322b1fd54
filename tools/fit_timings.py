"""Times drawn dense products on Hopper under many configs. A file of timings has one to a line, as JSON."""

import functools
import itertools
import json
import random
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import drawn
import mxfp4_gemm
import timing
from mxfp4_gemm.backends import tuning
from mxfp4_gemm.backends.hopper import Config
from mxfp4_gemm.spec.plan import Target
from mxfp4_gemm.spec.problem import Problem
from tune_candidates import distinct_on_hopper
from tune_cases import QUANTIZE_INPUT, Call, products_of
from tune_compile import Workers, compile_config
from tune_search import say, spell
from tune_table import in_force
from workload import Shape, Workload

Timer = Callable[[Sequence[Call], torch.Tensor, float], float]  # the calls, their x and a budget in ms, to µs per call
_MODES = ("weight_only", "w4a4", "w4a8")
_ROW_COUNTS = 4  # for each layer. They share its weights, and many of its kernels
_SHORT_KS, _SHORT_EVERY = (256, 512, 768, 1024), 4  # as low-rank projections have, which the drawn models lack
_BUDGET_MS = 5
_POOL = 4  # configs are drawn from this many times as many: the others are too slow to matter


class Drawn(NamedTuple):
    """A product of prepared weights, as a tuning table names it."""

    mode: str
    m: int
    n: int
    k: int
    units: int  # the GPU's SMs


class Timing(NamedTuple):
    problem: Drawn
    config: Config
    microseconds: float

    def as_json(self) -> str:
        return json.dumps(self._asdict() | {"problem": self.problem._asdict(), "config": self.config._asdict()})


def read(path: Path) -> list[Timing]:
    timings = []
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        try:
            values = json.loads(line)
            each = Timing(**values | {"problem": Drawn(**values["problem"]), "config": Config(**values["config"])})
            if not each.microseconds > 0 or each.problem.mode not in _MODES:
                raise ValueError(f"expected a positive time, and one of {_MODES} as the mode")
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"line {number} is no timing: {error!r}") from None
        timings.append(each)
    return timings


def draw(seed: int, units: int) -> Iterator[list[Drawn]]:
    """Layers of published models without end. Each has a mode, and Ms on a log scale. Some get a short K."""
    chance = random.Random(seed)
    for index in itertools.count(seed):
        model = chance.choice(list(drawn.MODELS.values()))
        n, k = chance.choice(drawn.layers(model, chance.choice(model.ranks)))
        k = k if index % _SHORT_EVERY else chance.choice(_SHORT_KS)
        rows = [round(drawn.MOST_ROWS ** ((part + chance.random()) / _ROW_COUNTS)) for part in range(_ROW_COUNTS)]
        yield [Drawn(mode=_MODES[index % len(_MODES)], m=m, n=n, k=k, units=units) for m in rows]


def some_configs(problem: Problem, target: Target, count: int, chance: random.Random) -> list[Config]:
    """Half are the best by estimate, among which the heuristic must tell. The others are drawn from the next best."""
    ranked = distinct_on_hopper(problem, target)
    best, others = ranked[: count - count // 2], ranked[count - count // 2 : _POOL * count]
    return best + chance.sample(others, min(count // 2, len(others)))


class Bench(NamedTuple):
    target: Target
    device: str
    workers: Workers
    timer: Timer
    deadline: float  # by `time.monotonic`


class _Trial(NamedTuple):
    drawn: Drawn
    key: tuning.Key
    problem: Problem
    config: Config
    x: torch.Tensor
    calls: list[Call]

    @property
    def kernel(self) -> tuple[int, Config]:
        """How the work is partitioned is not compiled in."""
        return self.drawn.m, self.config._replace(splits=1, held_waves=0)


def _weights(layer: Drawn, device: str) -> list[mxfp4_gemm.Weight]:
    """More copies than the cache holds."""
    work = Workload(Shape(m=1, n=layer.n, k=layer.k), device)
    return [mxfp4_gemm.prepare_weight(work.data, work.scales) for _ in range(timing.copies_for(work.weight_bytes))]


def _calls(product: Drawn, x: torch.Tensor, weights: list[mxfp4_gemm.Weight]) -> list[Call]:
    options: dict[str, Any] = {"quantize_input": QUANTIZE_INPUT[product.mode], "out": x.new_empty((len(x), product.n))}
    return [functools.partial(mxfp4_gemm.matmul, x, weight, **options) for weight in weights]


def _trials(bench: Bench, products: list[Drawn], configs: int, chance: random.Random) -> Iterator[_Trial]:
    weights = _weights(products[0], bench.device)
    for product in products:
        x = torch.randn(product.m, product.k, device=bench.device).bfloat16()
        calls = _calls(product, x, weights)
        (key, problem), *chunks = products_of(calls[0], bench.target).items()
        if not chunks:  # the model is of one launch over all of x
            for config in some_configs(problem, bench.target, configs, chance):
                yield _Trial(drawn=product, key=key, problem=problem, config=config, x=x, calls=calls)


def _compile(job: tuple[Problem, Target, Config]) -> str | None:
    return compile_config(*job)


def measure(bench: Bench, layers: int, configs: int, seed: int) -> Iterator[Timing]:
    chance = random.Random(seed)
    for products in itertools.islice(draw(seed, bench.target.units), layers):
        trials = list(_trials(bench, products, configs, chance))
        jobs = {trial.kernel: (trial.problem, bench.target, trial.config) for trial in trials}
        mode, _, n, k, _ = products[0]
        say(f"{mode} N={n} K={k}: {len(trials)} timings of up to {len(jobs)} kernels")
        failures = dict(zip(jobs, bench.workers.map(_compile, jobs.values()), strict=True))
        for trial in trials:
            if failure := failures[trial.kernel]:
                say(f"  left out {spell(trial.config)}: it does not compile: {failure}")
                continue
            with in_force({trial.key: trial.config}):
                microseconds = bench.timer(trial.calls, trial.x, _BUDGET_MS)
            torch.cuda.empty_cache()  # each graph leaves a pool of its own behind
            yield Timing(problem=trial.drawn, config=trial.config, microseconds=microseconds)
            if time.monotonic() > bench.deadline:
                return
