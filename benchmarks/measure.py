"""Checks and times the contenders on one shape, after worker processes have compiled their kernels."""

import contextlib
import functools
import importlib
import multiprocessing
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import cache_keys
import contenders
import timing
from contenders import Contender
from mxfp4_gemm import backends
from workload import ExpertShape, ExpertWorkload, Shape, Workload

Job = tuple[Shape | ExpertShape, bool]  # and whether every function of the package runs on it


@functools.cache
def load(built: Path | None) -> ModuleType:
    """The package, through `kernels` if there is a build."""
    if built is None:
        package = importlib.import_module("mxfp4_gemm")
    else:
        package = importlib.import_module("kernels").get_local_kernel(built)
    cache_keys.settle(package, backends.name_for(torch.device("cuda")))
    return package


def line_up(package: ModuleType, job: Job) -> tuple[list[Contender], list[Contender]]:
    """The others, and ours."""
    return contenders.others(isinstance(job[0], ExpertShape)), contenders.ours(package, job[1])


def _workload(shape: Shape | ExpertShape) -> Workload:
    return ExpertWorkload(shape) if isinstance(shape, ExpertShape) else Workload(shape)


def _compile(built: Path | None, job: Job) -> None:
    work, (others, ours) = _workload(job[0]), line_up(load(built), job)
    for contender in (*others, *ours):
        with contextlib.suppress(Exception):  # it comes up again, and is reported, when the contender is timed
            contender.setup(work)()()
    del work
    torch.cuda.empty_cache()


def compile_ahead(built: Path | None, jobs: Sequence[Job], workers: int) -> None:
    """Fills the caches that Triton and the peers keep on disk. The workers have ended when it returns."""
    with ProcessPoolExecutor(min(workers, len(jobs)), multiprocessing.get_context("spawn")) as pool:
        for done, _ in enumerate(pool.map(functools.partial(_compile, built), jobs), 1):
            print(f"Compiled {done} of {len(jobs)} shapes", end="\r" if done < len(jobs) else "\n", file=sys.stderr)


def _microseconds(contender: Contender, work: Workload) -> float:
    make = contender.setup(work)
    # Copies are counted by the packed size, so the dense GEMM cycles through more memory than it needs to.
    calls = [make() for _ in range(timing.copies_for(work.weight_bytes))]
    if contender.w4a4 is not None:
        y = calls[-1]()
        error = work.error(y, contender.w4a4)
        if not (work.is_right(y, contender.w4a4) if contender.tolerance is None else error < contender.tolerance):
            raise ArithmeticError(f"{contender.name} is wrong at {work.shape}: relative error {error:.1e}")
    return round(timing.microseconds(calls), 2)


def row(package: ModuleType, job: Job) -> dict[str, Any]:
    """A peer that fails is left out, with the reason. A failure of ours ends the run."""
    shape, work, (others, ours) = job[0], _workload(job[0]), line_up(package, job)
    times: dict[str, float] = {}
    failures: dict[str, str] = {}
    for contender in (*others, *ours):
        if contender.needs_shuffle and (shape.n % 16 or shape.k % 64):
            continue
        try:
            times[contender.name] = _microseconds(contender, work)
        except Exception as error:
            if contender in ours:
                raise
            failures[contender.name] = f"{type(error).__name__}: {error}"
            print(f"{contender.name} is left out: {failures[contender.name]}", file=sys.stderr)
    torch.cuda.empty_cache()  # frees the graphs' pools
    return {"shape": shape, "microseconds": times, "failures": failures}
