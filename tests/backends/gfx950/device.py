"""Stands in for an MI355X or an MI300: plans and compiles a public call on CPU tensors, and runs the machine code."""

import contextlib
import functools
import math
from typing import Any, NamedTuple

import numpy as np

import offline
from interpreters import deterministic, run_time_arguments, vendor_gemm
from mxfp4_gemm.gemm import route
from mxfp4_gemm.runtime import launch

from . import machine

TARGET = offline.target_named("gfx950")
MI300 = offline.target_named("gfx942")


class Run(NamedTuple):
    launch: Any
    compiled: Any
    instructions: int  # executed by the longest wave
    round_trips: int  # to global memory, one after another
    bytes_loaded: int  # by all workgroups
    bytes_stored: int
    paths: list  # each sequence of instructions that was executed, after the count of its waves

    @property
    def workgroups(self):
        return math.prod(self.launch.grid)

    @property
    def assembly(self):
        return self.compiled.asm["amdgcn"]

    @property
    def registers(self):
        return machine.load(self.assembly)[0].metadata["vgpr_count"]

    @property
    def spills(self):
        metadata = machine.load(self.assembly)[0].metadata
        return metadata["vgpr_spill_count"] + metadata["sgpr_spill_count"]


def routes(step):
    return step.kernel.fn.__module__ == route.__name__


@contextlib.contextmanager
def interpreted(target, edit=None, most_workgroups=None):
    """Yields a list that gains a `Run` for each launch.

    `edit` may rewrite each kernel's assembly. With `most_workgroups`, a larger grid is sampled evenly, first and last
    workgroup included, and the totals are scaled up; the result is then incomplete. Routing always runs whole.
    """
    runs = []

    def start(step, tensors):
        compiled = offline.compile_launch(step, tensors, target.arch)
        arguments = run_time_arguments(compiled, launch.bind(step, tensors))
        text = edit(compiled.asm["amdgcn"]) if edit else compiled.asm["amdgcn"]
        count = math.prod(step.grid)
        # Last first: no kernel may count on the order of its workgroups.
        sampled = count if routes(step) else min(count, most_workgroups or count)
        chosen = np.linspace(count - 1, 0, sampled).round().astype(int)
        waves, lds_bytes = compiled.metadata.num_warps, compiled.metadata.shared
        counts = machine.run(text, step.grid, chosen, arguments, waves, lds_bytes, target.arch)
        moved = (each * count // len(chosen) for each in (counts.bytes_loaded, counts.bytes_stored))
        paths = [(each * count / len(chosen), path) for path, each in counts.paths.items()]
        runs.append(Run(step, compiled, counts.instructions, counts.round_trips, *moved, paths))

    with offline.pretend(target, start, vendor_gemm), deterministic():
        yield runs


mi355x, mi300 = functools.partial(interpreted, TARGET), functools.partial(interpreted, MI300)
