"""The two launches of a layer of experts whose tokens all fit one tile. `gemm/hopper/few_tokens.py` is the kernel."""

import dataclasses

from ...formats.sizes import next_power_of_two
from ...gemm.hopper.few_tokens import few_tokens_kernel
from ...gemm.hopper.hits import MOST_EXPERTS
from ...spec.plan import Buffer, Launch, Plan, Pointer, Target, chain
from ...spec.problem import ExpertLayer, Problem
from .. import experts, passes, routing
from . import launches
from .config import Config, fitted, has_whole_blocks, takes_x_as_it_is
from .kernel_spec import KernelSpec, kernel_spec

TOKENS = 8  # with twice as many, sorting them is as quick
_LEAST_TOP_K, _MOST_TOP_K = 8, 32  # that the kernel is compiled for: one pick in each thread of a token, to four


def _product(layer: ExpertLayer, problem: Problem, target: Target, config: Config, hits: int) -> Plan:
    config, sums = fitted(config, problem), problem.epilogue.gate is None
    first, x, x_columns = launches.prepare_x(problem, target, config, by_cublas=False)
    spec = kernel_spec(problem, config, x, x_columns, unsorted=True)._replace(
        most_top_k=max(next_power_of_two(layer.down.top_k), _LEAST_TOP_K), shares_x=not sums, sums=sums
    )
    plain = KernelSpec(*spec)
    tiles = plain.column_tiles * (1 if sums else hits)
    programs = min(tiles * config.splits, target.units * config.resident)
    fixup = launches.fixup_buffer(plain, programs)
    arguments = dict(
        **launches.operand_arguments(problem, plain, x, fixup),
        splits=min(config.splits, plain.steps),
        **routing.id_arguments(layer),
        weights=Pointer(layer.weights.name if sums else "w"),
        weights_row_stride=layer.weights.addressing.row_stride,
        weights_column_stride=layer.weights.addressing.column_stride,
        SPEC=spec,
        **passes.epilogue_arguments(problem.epilogue, problem.n),
    )
    options = launches.options(problem, config)
    launch = Launch(kernel=few_tokens_kernel, grid=(programs, 1, 1), arguments=arguments, options=options)
    return chain(first, Plan(launches=(launch,), buffers=(fixup,)))


def plan(layer: ExpertLayer, target: Target, gate_up_config: Config, down_config: Config) -> Plan | None:
    """None unless the layer and both configs allow it."""
    gate_up, hits = layer.gate_up.ungathered, min(layer.down.m, layer.experts)
    if not (
        gate_up_config.block_m == down_config.block_m == TOKENS >= gate_up.m
        and gate_up_config.route == down_config.route == "mma"
        and layer.down.top_k <= _MOST_TOP_K
        and layer.experts <= MOST_EXPERTS
        and has_whole_blocks(gate_up)
        and has_whole_blocks(layer.down)
        and takes_x_as_it_is(layer.down)
    ):
        return None
    down = dataclasses.replace(
        layer.down, m=gate_up.m, top_k=1, epilogue=layer.down.epilogue._replace(y=layer.y, read_next=False)
    )
    hidden = Buffer(name=down.x.values.name, shape=(gate_up.rows * hits, down.k), dtype=down.x.values.dtype)
    products = _product(layer, gate_up, target, gate_up_config, hits), _product(layer, down, target, down_config, hits)
    return chain(Plan(buffers=(hidden,)), experts.in_turn(*products))
