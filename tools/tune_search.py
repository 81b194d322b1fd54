"""Finds the fastest config that gives the right result, for one case."""

import contextlib
import functools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

import timing
from mxfp4_gemm import backends
from mxfp4_gemm.backends import tuning
from mxfp4_gemm.spec.plan import Target
from mxfp4_gemm.spec.problem import Problem
from tune_cases import Call, Case, make_calls
from tune_compile import Workers, compile_config, summary
from workload import Workload

Timer = Callable[[Sequence[Call], float], float]  # the calls and a budget in ms, to µs per call
# Every config is timed briefly. The best few, and the one in use today, are then timed again for longer.
_BRIEF_MS, _FINAL_MS, _FINALISTS = 20, 200, 4


class Outcome(NamedTuple):
    config: Any  # None if every config was rejected
    microseconds: float | None
    untuned_microseconds: float | None  # None if that config was rejected
    tried: int
    rejected: int


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def spell(config: Any) -> str:
    return " ".join(f"{name}={value}" for name, value in config._asdict().items())


def legal_configs(problem: Problem, target: Target) -> list[Any]:
    """Each once. The first is what the package uses without a user's table."""
    backend = backends.module_of(target)
    path = tuning.shipped_path(target.backend)
    shipped = path and tuning.find(tuning.read(path), problem, target)
    configs = dict.fromkeys((shipped, backend.default_config(problem, target), *backend.candidates(problem, target)))
    return [config for config in configs if config and backend.why_illegal(config, problem, target) is None]


@contextlib.contextmanager
def _using(config: Any, problem: Problem, target: Target) -> Iterator[None]:
    """Puts a config in force as a user would, so what is measured is what the written table gives."""
    # Plans are cached by the table's path, so each trial has a new one.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trial.json")
        path.write_text(tuning.dumps({tuning.key_of(problem, target): {tuning.bucket(problem.m): config}}))
        with mock.patch.dict(os.environ, {tuning.VARIABLE: str(path)}):
            yield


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

    def __init__(self, case: Case, work: Workload, target: Target, timer: Timer) -> None:
        self.work, self.target, self.timer, self.product = work, target, timer, case.product
        self.y = work.x.new_empty((case.shape.m, case.shape.n))
        self.problem, self.calls = make_calls(case, work, self.y, timing.copies_for(work.weight_bytes))

    def _check(self, when: str) -> None:
        if not self.work.is_right(self.y, self.product):
            raise ArithmeticError(
                f"wrong result {when}, with relative error {self.work.error(self.y, self.product):.1e}"
            )

    def run(self, config: Any, budget_ms: float) -> float | None:
        """The config's time, or None after saying why it is rejected."""
        self.y.fill_(torch.nan)
        try:
            with _using(config, self.problem, self.target):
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


def search(case: Case, work: Workload, target: Target, workers: Workers, timer: Timer, limit: int | None) -> Outcome:
    trials = _Trials(case, work, target, timer)
    configs = legal_configs(trials.problem, target)[:limit]
    started = time.monotonic()
    failures = workers.map(functools.partial(compile_config, trials.problem, target), configs)
    say(f"  compiled {failures.count(None)} of {len(configs)} configs in {time.monotonic() - started:.0f} s")

    times: dict[Any, float] = {}
    for index, (config, failure) in enumerate(zip(configs, failures, strict=True), 1):
        if failure:
            say(f"  rejected {spell(config)}: it does not compile: {failure}")
        elif (microseconds := trials.run(config, _BRIEF_MS)) is not None:
            if microseconds < min(times.values(), default=torch.inf):
                say(f"  {index}/{len(configs)}: {microseconds:.2f} µs with {spell(config)}")
            times[config] = microseconds

    finals: dict[Any, float] = {}
    for config in sorted(times, key=times.__getitem__):
        if len(finals) < _FINALISTS or config == configs[0]:
            if (microseconds := trials.run(config, _FINAL_MS)) is None:
                del times[config]
            else:
                finals[config] = microseconds
    best = min(finals, key=finals.__getitem__, default=None)
    untuned = finals.get(configs[0]) if configs else None
    return Outcome(best, finals.get(best), untuned, len(configs), len(configs) - len(times))
