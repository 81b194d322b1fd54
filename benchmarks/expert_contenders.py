"""What the benchmark times on a layer of experts. Each call that a contender makes has the next routing."""

import functools
import itertools
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from contenders import PRODUCTS, READ, Call, Contender, Maker, humming_layer, hummings
from expert_workload import GATE, TOLERANCE, ExpertWorkload
from workload import Product

_HUMMING_TOLERANCE = 0.05


def _layer(package: ModuleType, product: Product, work: ExpertWorkload) -> Maker:
    layer = package.Experts(**work.arguments, quantize_input=product).requires_grad_(False)
    calls = [
        functools.partial(layer, work.x, ids, shares, expert_map=work.expert_map) for _, ids, shares in work.routings
    ]
    return itertools.cycle(calls).__next__


def _triton_kernels(work: ExpertWorkload) -> Maker:
    """With the layouts and the constraint that vLLM gives it on Hopper. It starts from the logits."""
    from triton_kernels import matmul_ogs, routing, swiglu, tensor
    from triton_kernels.matmul_ogs_details.opt_flags import update_opt_flags_constraints
    from triton_kernels.tensor_details import layout

    def laid_out(values: torch.Tensor, choice: Any, **options: Any) -> Any:
        return tensor.convert_layout(tensor.wrap_torch_tensor(values.mT, **options), choice[0], **choice[1])

    def product(name: str, **options: Any) -> Call:
        data, scales = work.arguments[name]
        scales = F.pad(scales, (0, -scales.shape[-1] % 4))
        scales = laid_out(scales, layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8))
        return functools.partial(
            matmul_ogs.matmul_ogs,
            w=laid_out(data, layout.make_default_matmul_mxfp4_w_layout(mx_axis=1), dtype=tensor.FP4),
            bias=work.arguments[f"{name}_bias"].float(),
            precision_config=matmul_ogs.PrecisionConfig(weight_scale=scales),
            **options,
        )

    update_opt_flags_constraints({"split_k": 1})
    function = matmul_ogs.FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit"))
    gate_up = product("gate_up", fused_activation=matmul_ogs.FusedActivation(function, (GATE.alpha, GATE.limit), 2))
    down, ranks = product("down"), max(work.layer.among // work.layer.experts, 1)

    def call(logits: torch.Tensor) -> torch.Tensor:
        data, gather, scatter = routing.routing(logits, work.layer.top_k, simulated_ep=ranks)
        hidden = gate_up(work.x, routing_data=data, gather_indx=gather)
        return down(hidden, routing_data=data, scatter_indx=scatter, gammas=data.gate_scal)

    return itertools.cycle([functools.partial(call, each.logits) for each in work.routings]).__next__


def _humming_products(input_config: dict[str, str], work: ExpertWorkload) -> Maker:
    """Its two grouped GEMMs alone, on rows that are sorted already. That is no layer, so each is checked here."""
    layouts = [F.pad(work.counts(routing).cumsum(0), (1, 0)).int() for routing in work.routings]
    rows = [int(layout[-1]) for layout in layouts]
    products = []
    for name, k in ("gate_up", work.layer.hidden), ("down", work.layer.inner):
        data, scales = work.arguments[name]
        layer, options = humming_layer(input_config, data, scales, round(sum(rows) / len(rows)))
        x = torch.randn(max(rows), k, device=work.x.device).bfloat16()
        expert = int(layouts[0].diff().argmax())
        own = slice(*layouts[0][expert : expert + 2].tolist())
        expected, y = work.project(x[own], name, expert), layer(x[: rows[0]], expert_layout=layouts[0], **options)
        if not (y[own] - expected).norm() < _HUMMING_TOLERANCE * expected.norm():
            raise ArithmeticError(f"its {name} is wrong")
        products.append((functools.partial(layer, **options), x))

    def call(count: int, layout: torch.Tensor, **keywords: Any) -> None:
        for multiply, x in products:
            multiply(x[:count], expert_layout=layout, **keywords)

    return itertools.cycle([functools.partial(call, *each) for each in zip(rows, layouts, strict=True)]).__next__


def ours(package: ModuleType) -> list[Contender]:
    return [
        Contender(name, functools.partial(_layer, package, product), product, TOLERANCE[product])
        for name, product in PRODUCTS.items()
    ]


def others() -> list[Contender]:
    """The floor, the layer that gpt-oss runs on in vLLM and transformers, and Humming's products."""
    products = (each._replace(name=f"{each.name}, GEMMs", product=None) for each in hummings(_humming_products))
    return [READ, Contender("triton_kernels", _triton_kernels, False, 0.01), *products]
