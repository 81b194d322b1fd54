"""What the tuner times: for a shape or a layer of experts, and a mode, the public call that a user would make."""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch

import mxfp4_gemm
import offline
import timing
from expert_workload import ExpertShape, ExpertWorkload, Layer
from mxfp4_gemm.backends import tuning
from mxfp4_gemm.formats import mxfp4
from mxfp4_gemm.formats.prepared import BY_NAME, pack
from mxfp4_gemm.formats.shuffled import SCALE_GROUP, pack_scales
from mxfp4_gemm.runtime import planning
from mxfp4_gemm.spec.plan import Target
from mxfp4_gemm.spec.problem import ExpertLayer, Problem
from workload import Product, Shape, Workload

Call = Callable[[], object]
QUANTIZE_INPUT: dict[str, Product] = {"weight_only": False, "w4a8": "fp8", "w4a4": True, "prequantized": True}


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

    def is_reachable(self, target: Target) -> bool:
        """Whether any public function makes this product on `target`."""
        _, n, k = self.shape
        if not self.needs_prepared_weight:
            return BY_NAME[self.layout].fits(n, k)
        return self.mode != "prequantized" and tuning.prepared_layout(target, n, k) == self.layout

    def workload(self, device: str) -> Workload:
        return Workload(self.shape, device)

    def calls(self, work: Workload) -> tuple[torch.Tensor, list[Call]]:
        """A result, and calls that write it, each from its own copy of the weights."""
        y, copies = work.x.new_empty((self.shape.m, self.shape.n)), range(timing.copies_for(work.weight_bytes))
        if self.needs_prepared_weight:
            matmul = functools.partial(mxfp4_gemm.matmul, work.x, quantize_input=QUANTIZE_INPUT[self.mode], out=y)
            return y, [functools.partial(matmul, mxfp4_gemm.prepare_weight(work.data, work.scales)) for _ in copies]

        shuffled = self.layout == "shuffled"
        multiply: Callable[..., torch.Tensor]
        if self.mode == "prequantized":
            x, x_scales = mxfp4.quantize(work.x, "even")
            if shuffled and len(x) >= SCALE_GROUP:
                x_scales = pack_scales(x_scales)
            function = mxfp4_gemm.gemm_afp4wfp4_preshuffle if shuffled else mxfp4_gemm.gemm_afp4wfp4
            multiply = functools.partial(function, x, x_scales=x_scales, y=y)
        elif shuffled:
            multiply = functools.partial(mxfp4_gemm.gemm_a16wfp4_preshuffle, work.x, prequant=self.mode == "w4a4", y=y)
        else:
            multiply = functools.partial(mxfp4_gemm.gemm_a16wfp4, work.x, y=y)
        w, w_scales, _ = pack(work.data, work.scales, BY_NAME[self.layout])
        return y, [functools.partial(multiply, w.clone(), w_scales=w_scales.clone()) for _ in copies]


class LayerShape(NamedTuple):
    tokens: int
    layer: Layer


def parse_layer(text: str) -> LayerShape:
    sizes = [int(size) if size.strip().isdecimal() else 0 for size in text.split(",")]
    if len(sizes) in (5, 6) and all(sizes):
        tokens, experts, top_k, hidden, inner, among = (*sizes, 0)[:6]
        if not (hidden % mxfp4.BLOCK or inner % mxfp4.BLOCK) and max(top_k, experts) <= (among or experts):
            layer = Layer(experts=experts, top_k=top_k, hidden=hidden, inner=inner, among=among)
            return LayerShape(tokens=tokens, layer=layer)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not TOKENS,E,TOP_K,H,I or TOKENS,E,TOP_K,H,I,AMONG with positive sizes, H and I multiples of 32, "
        "and no more than the router chooses among as E and TOP_K"
    )


class ExpertCase(NamedTuple):
    shape: LayerShape
    mode: str

    def __str__(self) -> str:
        tokens, layer = self.shape
        return f"({tokens} tokens, {layer.top_k} of {layer.experts} experts, {layer.hidden}, {layer.inner}) {self.mode}"

    def is_reachable(self, target: Target) -> bool:
        return self.mode != "prequantized"

    def workload(self, device: str) -> ExpertWorkload:
        return ExpertWorkload(ExpertShape(layer="", tokens=self.shape.tokens), device, self.shape.layer)

    def calls(self, work: ExpertWorkload) -> tuple[torch.Tensor, list[Call]]:
        """A result, and calls that write it, each with its own routing. They take turns with copies of the layer."""
        y, count = torch.empty_like(work.x), len(work.routings)
        stack_bytes = sum(part.nbytes for name in ("gate_up", "down") for part in work.arguments[name])
        layers = [
            mxfp4_gemm.Experts(**work.arguments, quantize_input=QUANTIZE_INPUT[self.mode]).requires_grad_(False)
            for _ in range(min(timing.copies_for(stack_bytes), count))
        ]
        return y, [
            functools.partial(layers[index % len(layers)], work.x, ids, shares, expert_map=work.expert_map, out=y)
            for index, (ids, shares) in enumerate(work.routings)
        ]


def products_of(call: Call, target: Target) -> dict[tuning.Key, Problem]:
    """The problems that the package looks up in a table when it plans `call`. Nothing is compiled or launched."""
    with (
        offline.pretend(target, lambda *_: None),
        mock.patch.object(planning, "choose_config", wraps=planning.choose_config) as choose,
    ):
        call()
    problems = (asked.args[0] for asked in choose.call_args_list)
    return {key: problem for problem in problems if (key := tuning.key_of(problem, target))}


def layer_of(call: Call, target: Target) -> tuple[ExpertLayer, list[Any]] | None:
    """If `call` is a layer of experts: that, and its products' configs under the table in force."""
    from mxfp4_gemm.backends import experts  # needs Triton

    with offline.pretend(target, lambda *_: None), mock.patch.object(experts, "plan", wraps=experts.plan) as plan:
        call()
    return (plan.call_args.args[0], list(plan.call_args.args[2:])) if plan.called else None
