"""What the tuner times: for a shape, a mode and a layout, the public call that a user would make."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

import mxfp4_gemm
from mxfp4_gemm import backends, format
from mxfp4_gemm.backends import tuning
from mxfp4_gemm.layouts import DATA_GROUP, SCALE_GROUP
from mxfp4_gemm.problem import Problem
from workload import Shape, Workload

Call = Callable[[], torch.Tensor]


class Case(NamedTuple):
    shape: Shape
    mode: str
    layout: str

    def __str__(self) -> str:
        return f"({self.shape}) {self.mode} {self.layout}"

    @property
    def needs_prepared_weight(self) -> bool:
        """Whether only `matmul` reaches it."""
        return self.layout == "tiled" or (self.mode, self.layout) == ("weight_only", "plain")

    def is_reachable(self, device: torch.device) -> bool:
        """Whether any public function makes this product on `device`."""
        shufflable = self.shape.n % DATA_GROUP == 0 and self.shape.k % 64 == 0
        if not self.needs_prepared_weight:
            return self.layout == "plain" or shufflable
        prepared = backends.arrangement_for(device)
        if prepared == "grouped" and not shufflable:
            prepared = "plain"
        return self.mode != "prequantized" and prepared == self.layout


def make_calls(case: Case, work: Workload, y: torch.Tensor, copies: int) -> tuple[Problem, list[Call]]:
    """The problem that the backend will be given, and calls that write `y`, each from its own copy of the weights."""
    problem = tuning.example(case.mode, case.layout, *case.shape)
    if case.needs_prepared_weight:
        prepared = [mxfp4_gemm.prepare_weight(work.data, work.scales) for _ in range(copies)]
        matmul = functools.partial(mxfp4_gemm.matmul, work.x, quantize_input=case.mode == "w4a4", out=y)
        problem = dataclasses.replace(problem, facts=prepared[0]._facts)
        return problem, [functools.partial(matmul, weight) for weight in prepared]

    problem = dataclasses.replace(problem, facts=Problem.facts)  # nothing is known of these weights' scales
    shuffled = case.layout == "shuffled"
    multiply: Callable[..., torch.Tensor]
    if case.mode == "prequantized":
        x, x_scales = format.quantize(work.x, "even")
        if shuffled and len(x) >= SCALE_GROUP:
            x_scales = mxfp4_gemm.e8m0_shuffle(x_scales)
            x_scales = x_scales.view(-1, SCALE_GROUP * x_scales.shape[1])
        function = mxfp4_gemm.gemm_afp4wfp4_preshuffle if shuffled else mxfp4_gemm.gemm_afp4wfp4
        multiply = functools.partial(function, x, x_scales=x_scales, y=y)
    elif shuffled:
        multiply = functools.partial(mxfp4_gemm.gemm_a16wfp4_preshuffle, work.x, prequant=case.mode == "w4a4", y=y)
    else:
        multiply = functools.partial(mxfp4_gemm.gemm_a16wfp4, work.x, y=y)
    w, w_scales = mxfp4_gemm.preshuffle(work.data, work.scales) if shuffled else (work.data, work.scales)
    return problem, [functools.partial(multiply, w.clone(), w_scales=w_scales.clone()) for _ in range(copies)]
