"""What the tuner times: for a shape, a mode and a layout, the public call that a user would make."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

import mxfp4_gemm
from mxfp4_gemm import backends
from mxfp4_gemm.backends import tuning
from mxfp4_gemm.formats import mxfp4
from mxfp4_gemm.formats.prepared import BY_NAME, LAYOUTS, PLAIN, WeightInfo, pack
from mxfp4_gemm.formats.shuffled import SCALE_GROUP, pack_scales
from mxfp4_gemm.spec.plan import Target
from mxfp4_gemm.spec.problem import Problem
from workload import Product, Shape, Workload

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
        on_tensors = self.mode != "w4a8" and (self.mode, self.layout) != ("weight_only", "plain")
        return BY_NAME[self.layout].private or not on_tensors

    @property
    def product(self) -> Product:
        return "fp8" if self.mode == "w4a8" else self.mode != "weight_only"

    def is_reachable(self, target: Target) -> bool:
        """Whether any public function makes this product on `target`."""
        _, n, k = self.shape
        if not self.needs_prepared_weight:
            return BY_NAME[self.layout].fits(n, k)
        own = backends.backend_of(target).layout(target)
        return self.mode != "prequantized" and tuning.listed_as(own if own.fits(n, k) else PLAIN, target) == self.layout


def make_calls(case: Case, work: Workload, y: torch.Tensor, copies: int) -> tuple[Problem, list[Call]]:
    """The problem that the backend will be given, and calls that write `y`, each from its own copy of the weights."""
    if case.needs_prepared_weight:
        prepared = [mxfp4_gemm.prepare_weight(work.data, work.scales) for _ in range(copies)]
        matmul = functools.partial(mxfp4_gemm.matmul, work.x, quantize_input=case.product, out=y)
        info = prepared[0]._info
        problem = dataclasses.replace(
            tuning.example(case.mode, LAYOUTS[info.layout].name, *case.shape), weight_info=info
        )
        return problem, [functools.partial(matmul, weight) for weight in prepared]

    problem = tuning.example(case.mode, case.layout, *case.shape)
    problem = dataclasses.replace(problem, weight_info=WeightInfo())  # nothing is known of these weights' scales
    shuffled = case.layout == "shuffled"
    multiply: Callable[..., torch.Tensor]
    if case.mode == "prequantized":
        x, x_scales = mxfp4.quantize(work.x, "even")
        if shuffled and len(x) >= SCALE_GROUP:
            x_scales = pack_scales(x_scales)
        function = mxfp4_gemm.gemm_afp4wfp4_preshuffle if shuffled else mxfp4_gemm.gemm_afp4wfp4
        multiply = functools.partial(function, x, x_scales=x_scales, y=y)
    elif shuffled:
        multiply = functools.partial(mxfp4_gemm.gemm_a16wfp4_preshuffle, work.x, prequant=case.mode == "w4a4", y=y)
    else:
        multiply = functools.partial(mxfp4_gemm.gemm_a16wfp4, work.x, y=y)
    w, w_scales, _ = pack(work.data, work.scales, BY_NAME[case.layout])
    return problem, [functools.partial(multiply, w.clone(), w_scales=w_scales.clone()) for _ in range(copies)]
