"""Finds the fastest configs that give the right result, for one case."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch

from mxfp4_gemm.backends.tuning import Key
from mxfp4_gemm.spec.plan import Target
from mxfp4_gemm.spec.problem import Problem
from tune_candidates import legal_configs
from tune_cases import QUANTIZE_INPUT, Call, Case, ExpertCase, layer_of, products_of
from tune_compile import Workers, compile_config, compile_layer, summary
from tune_table import Table, in_force

Timer = Callable[[Sequence[Call], float], float]  # the calls and a budget in ms, to µs per call
# Every config is timed briefly. The best few, and the one in use today, are then timed again for longer.
_BRIEF_MS, _FINAL_MS, _FINALISTS = 20, 200, 4


class Outcome(NamedTuple):
    table: Table  # the best config of each product. It is empty if one of them has no right config
    microseconds: float | None
    untuned_microseconds: float | None  # None if the untuned config was rejected
    tried: int
    rejected: int


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def spell(config: Any) -> str:
    return " ".join(f"{name}={value}" for name, value in config._asdict().items())


def _poisoned_scratch() -> contextlib.AbstractContextManager[Any]:
    """Fills new tensors with one bits, which are NaN in every type. They might else hold the last config's sums."""
    empty = torch.empty

    def poisoned(*arguments: Any, **keywords: Any) -> torch.Tensor:
        tensor = empty(*arguments, **keywords)
        tensor.flatten().view(torch.uint8).fill_(255)
        return tensor

    return mock.patch.object(torch, "empty", poisoned)


class _Trials:
    """Checks and times configs on one case's operands."""

    def __init__(self, case: Case | ExpertCase, work: Any, timer: Timer) -> None:
        self.work, self.timer, self.product = work, timer, QUANTIZE_INPUT[case.mode]
        self.y, self.calls = case.calls(work)
        self.chosen: Table = {}  # for the products that have been tuned

    def _check(self, when: str) -> None:
        if not self.work.is_right(self.y, self.product):
            raise ArithmeticError(
                f"wrong result {when}, with relative error {self.work.error(self.y, self.product):.1e}"
            )

    def run(self, key: Key, config: Any, budget_ms: float) -> float | None:
        """The config's time, or None after saying why it is rejected."""
        self.y.fill_(torch.nan)
        try:
            with in_force(self.chosen | {key: config}):
                with _poisoned_scratch():
                    self.calls[-1]()
                self._check("on the first call")
                microseconds = self.timer(self.calls, budget_ms)
                self._check("after repeated calls")
        except Exception as error:
            say(f"  rejected {spell(config)}: {summary(error)}")
            if self.y.is_cuda:
                torch.cuda.synchronize()  # raises if the device has faulted, after which nothing can run
            return None
        torch.cuda.empty_cache()  # each graph leaves a pool of its own behind
        return microseconds


def compile_jobs(
    call: Call, chosen: Table, problem: Problem, target: Target, configs: list[Any]
) -> tuple[Callable[[Any], str | None], list[Any]]:
    """A function, and its argument for each config of one of the call's products."""
    with in_force(chosen):
        found = layer_of(call, target)
    if found is None:
        return functools.partial(compile_config, problem, target), configs
    layer, (first, second) = found
    pairs = [(config, second) if problem == layer.gate_up else (first, config) for config in configs]
    return functools.partial(compile_layer, layer, target), pairs


def _search_product(
    trials: _Trials, key: Key, problem: Problem, target: Target, workers: Workers, limit: int | None
) -> Outcome:
    configs = legal_configs(problem, target)[:limit]
    started = time.monotonic()
    failures = workers.map(*compile_jobs(trials.calls[-1], trials.chosen, problem, target, configs))
    say(f"  compiled {failures.count(None)} of {len(configs)} configs in {time.monotonic() - started:.0f} s")

    times: dict[Any, float] = {}
    for index, (config, failure) in enumerate(zip(configs, failures, strict=True), 1):
        if failure:
            say(f"  rejected {spell(config)}: it does not compile: {failure}")
        elif (microseconds := trials.run(key, config, _BRIEF_MS)) is not None:
            if microseconds < min(times.values(), default=torch.inf):
                say(f"  {index}/{len(configs)}: {microseconds:.2f} µs with {spell(config)}")
            times[config] = microseconds

    finals: dict[Any, float] = {}
    for config in sorted(times, key=times.__getitem__):
        if len(finals) < _FINALISTS or config == configs[0]:
            if (microseconds := trials.run(key, config, _FINAL_MS)) is None:
                del times[config]
            else:
                finals[config] = microseconds
    best = min(finals, key=finals.__getitem__, default=None)
    return Outcome(
        table={key: best} if best else {},
        microseconds=finals.get(best),
        untuned_microseconds=finals.get(configs[0]),
        tried=len(configs),
        rejected=len(configs) - len(times),
    )


def search(
    case: Case | ExpertCase, work: Any, target: Target, workers: Workers, timer: Timer, limit: int | None
) -> Outcome:
    """A layer of experts has two products. They are tuned in turn, and each time is the whole layer's."""
    trials, outcomes = _Trials(case, work, timer), []
    for key, problem in products_of(trials.calls[-1], target).items():
        outcomes.append(_search_product(trials, key, problem, target, workers, limit))
        trials.chosen |= outcomes[-1].table
    return Outcome(
        table=trials.chosen if all(outcome.table for outcome in outcomes) else {},
        microseconds=outcomes[-1].microseconds,
        untuned_microseconds=outcomes[0].untuned_microseconds,
        tried=sum(outcome.tried for outcome in outcomes),
        rejected=sum(outcome.rejected for outcome in outcomes),
    )
