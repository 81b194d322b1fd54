"""Small products that are planned as a real layer's are, so that a check reaches every kernel of a backend.

A heuristic keeps some kernels for large problems, and only a tuning table chooses others. These plans enter no cache.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .. import backends
from ..backends import tuning
from ..formats.prepared import PLAIN
from ..formats.sizes import size_class
from ..spec.plan import Launch, Target
from ..spec.problem import QUANTIZED_TO, Problem
from . import planning
from .launch import Program

_REAL_SIDE = 8192  # N and K
_REAL_ROWS = (8192, 2048, 512, 128, 32, 8, 1)


class Product(NamedTuple):
    quantize_input: bool | str
    rows: int
    aligned: bool  # the weights are prepared, and ordinary. Otherwise they are plain, and start at an odd address


class Sample(NamedTuple):
    product: Product
    config: Any
    program: Program


def _problem(product: Product, target: Target, m: int, n: int, k: int) -> Problem:
    layout = backends.backend_of(target).layout(target) if product.aligned else PLAIN
    problem = tuning.example("weight_only", layout.name, size_class(m), n, k)
    x = problem.x._replace(quantize_to=QUANTIZED_TO[product.quantize_input])
    return dataclasses.replace(problem, x=x, w=problem.w._replace(misalignment=int(not product.aligned)))


def _configs(product: Product, target: Target) -> Iterator[Any]:
    """A real layer's, from the most rows down. Each is followed by itself with one flag turned, as a table may have."""
    for m in _REAL_ROWS:
        yield (config := planning.choose_config(_problem(product, target, m, _REAL_SIDE, _REAL_SIDE), target))
        flags = (name for name, value in config._asdict().items() if isinstance(value, bool))
        yield from (config._replace(**{name: not getattr(config, name)}) for name in flags)


def samples(products: list[Product], n: int, k: int, target: Target, device: torch.device) -> Iterator[Sample]:
    """For prepared weights, each product's config for the most rows. Then any config that launches another kernel."""
    module = backends.module_of(target)
    seen: set[object] = set()
    configs = {product: list(_configs(product, target)) for product in products}
    largest = [(product, configs[product][0], True) for product in products if product.aligned]
    others = [(product, config, False) for product in products for config in configs[product]]
    for product, config, always in largest + others:
        problem = _problem(product, target, product.rows, n, k)
        if module.why_illegal(config, problem, target):
            continue
        plan = module.plan(problem, target, config)
        kernels = {step.kernel.fn for step in plan.launches if isinstance(step, Launch)}
        if always or kernels - seen:
            seen |= kernels
            yield Sample(product=product, config=config, program=Program(plan, target, device))
