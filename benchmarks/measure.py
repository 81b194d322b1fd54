"""Checks and times the contenders on one shape, after worker processes have compiled their kernels."""

import contextlib
import functools
import importlib
import itertools
import multiprocessing
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

import contenders
import costs
import expert_contenders
import timing
from contenders import Contender
from expert_workload import LAYERS, ROUTINGS, ExpertShape, ExpertWorkload
from workload import Shape, Workload

_WORKER_BYTES = 5e9  # of the GPU's memory: a mean layer of experts, a contender's copy, and what making that takes
_EXPERT_BUDGET_MS = 100


class Job(NamedTuple):
    shape: Shape | ExpertShape
    in_model: bool = False  # a plain kernel comes before each call
    every_function: bool = False  # of the package
    raw_pair: bool = False
    rotations: bool = False
    scratch: bool = False  # ours is measured too
    peers: bool = True


@functools.cache
def load(built: Path | None) -> ModuleType:
    """The package, through `kernels` if there is a build."""
    if built is None:
        return importlib.import_module("mxfp4_gemm")
    return importlib.import_module("kernels").get_local_kernel(built)


def line_up(package: ModuleType, job: Job) -> tuple[list[Contender], list[Contender], list[Contender]]:
    """The others, ours, and those that are compared only with each other."""
    if isinstance(job.shape, ExpertShape):
        others = expert_contenders.others(LAYERS[job.shape.layer])
        return others if job.peers else others[:1], expert_contenders.ours(package), []
    others, ours = contenders.others(), contenders.ours(package, job.every_function)
    if job.rotations:
        return others[:2], ours + contenders.rotations(package), []
    return others, ours, contenders.raw_pair(package) if job.raw_pair else []


def _workload(shape: Shape | ExpertShape) -> Any:
    return ExpertWorkload(shape) if isinstance(shape, ExpertShape) else Workload(shape)


def _call_once(contender: Contender, work: Any) -> None:
    call = contender.setup(work)()
    torch.cuda.empty_cache()  # for the other workers, while this one compiles
    for keywords in contender.variants:
        call(**keywords)


def _compile(built: Path | None, job: Job) -> None:
    """What fails here is tried again, and reported, when it is timed."""
    with contextlib.suppress(torch.OutOfMemoryError):
        work = _workload(job.shape)
        for contender in itertools.chain(*line_up(load(built), job)):
            if not contender.tunes:
                with contextlib.suppress(Exception):
                    _call_once(contender, work)
        del work
    torch.cuda.empty_cache()


def compile_ahead(built: Path | None, jobs: Sequence[Job], workers: int) -> None:
    """Fills the caches that Triton and the peers keep on disk. The workers have ended when it returns."""
    if any(isinstance(job.shape, ExpertShape) for job in jobs):
        workers = min(workers, max(int(torch.cuda.get_device_properties().total_memory / _WORKER_BYTES), 1))
    with ProcessPoolExecutor(min(workers, len(jobs)), multiprocessing.get_context("spawn")) as pool:
        for done, _ in enumerate(pool.map(functools.partial(_compile, built), jobs), 1):
            print(f"Compiled {done} of {len(jobs)} shapes", end="\r" if done < len(jobs) else "\n", file=sys.stderr)


def _check(contender: Contender, work: Workload, y: torch.Tensor) -> None:
    if contender.product is not None:
        work = work if contender.rotation is None else work.rotated(contender.rotation)
        error = work.error(y, contender.product)
        if not (work.is_right(y, contender.product) if contender.tolerance is None else error < contender.tolerance):
            raise ArithmeticError(f"{contender.name} is wrong at {work.shape}: relative error {error:.1e}")


def _microseconds(contender: Contender, work: Workload, in_model: bool) -> float:
    make, times, experts = contender.setup(work), [], isinstance(work, ExpertWorkload)
    measure = functools.partial(timing.microseconds, budget_ms=_EXPERT_BUDGET_MS) if experts else timing.microseconds
    # Copies are counted by the packed size, so the dense GEMM cycles through more memory than it needs to.
    copies = [make() for _ in range(ROUTINGS if experts else timing.copies_for(work.weight_bytes))]
    for keywords in contender.variants:
        calls = [functools.partial(call, **keywords) for call in copies]
        _check(contender, work, calls[-1]())
        times.append(timing.after_plain_kernel(calls, work.x) if in_model else measure(calls))
    return round(min(times), 2)


def row(package: ModuleType, job: Job) -> dict[str, Any]:
    """A peer that fails is left out, with the reason. A failure of ours ends the run."""
    shape, work = job.shape, _workload(job.shape)
    times: dict[str, float] = {}
    failures: dict[str, str] = {}
    others, ours, pair = line_up(package, job)
    for contender in (*others, *ours, *pair):
        if contender.needs_shuffle and (work.shape.n % 16 or work.shape.k % 64):
            continue
        try:
            times[contender.name] = _microseconds(contender, work, job.in_model and not contender.back_to_back)
        except Exception as error:
            if contender in (*ours, *pair[1:]):
                raise
            failures[contender.name] = f"{type(error).__name__}: {error}"
            print(f"{contender.name} is left out: {failures[contender.name]}", file=sys.stderr)
        torch.cuda.empty_cache()  # frees the graphs' pools
    result: dict[str, Any] = {"shape": shape, "microseconds": times, "failures": failures}
    if isinstance(work, ExpertWorkload):
        result |= {"sizes": work.layer[:4], "flops": work.flops}
    if job.scratch:
        result["scratch_bytes"] = {each.name: costs.scratch_bytes(each.setup(work)()) for each in ours}
    return result
