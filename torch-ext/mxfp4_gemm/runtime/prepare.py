"""Turns a call into a function that computes it, and remembers that. Every cache of the package is here.

Checking and planning depend on no address, so a call is known by its options and by its tensors' shapes, strides,
types, devices and alignment.
"""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import backends
from ..backends import cpu, cpu_stacks, tuning
from ..backends.stand_ins import stand_in
from ..formats.sizes import size_class
from ..spec import aliasing, checks
from ..spec.checks import Info, fields
from ..spec.options import Options
from ..spec.plan import Launch, Plan, Target
from ..spec.problem import ExpertLayer, Problem, Tensors
from .compat import ENVIRONMENT

Runner = Callable[[Tensors], None]

_CACHED_CALLS, _CACHED_CONFIGS, _CACHED_MAPS = 4096, 1024, 1024
_TUNING, _BACKEND = map(os.environ.encodekey, (tuning.VARIABLE, backends.VARIABLE))
_log = logging.getLogger("mxfp4_gemm")  # not `__name__`, which `kernels` changes with every build


class Pass(NamedTuple):
    """Work that is no GEMM: the name of a function of both `backends.cpu` and `backends.passes`, and its arguments."""

    name: str
    arguments: dict[str, Any]


ZEROS = Pass("zeros", {})  # for y, on any device


class Call(NamedTuple):
    """What an op's `describe` function makes of its options and of the `Info` of each tensor."""

    work: Problem | ExpertLayer | Pass | None  # None where there is nothing to compute
    shape: tuple[int, ...]  # of the result
    names: Mapping[str, str] = {}  # for errors: what the caller calls a tensor, where that is not its key


class Prepared(NamedTuple):
    run: Runner
    result: str  # the key of the tensor that `run` leaves the result in
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    sizes: dict[str, tuple[str, int]]  # each tensor's name for the caller, and its extent in bytes


@functools.cache
def _table(path: str | Path | None) -> dict[tuning.Key, Any]:
    return tuning.read(path) if path else {}


@functools.lru_cache(_CACHED_CONFIGS)
def _heuristic(problem: Problem, target: Target) -> Any:
    return backends.module_of(target).default_config(problem, target)


def choose_config(problem: Problem, target: Target) -> Any:
    """The first legal config of: the user's table, the shipped table and the heuristic. Then the caller's hints."""
    module = backends.module_of(target)
    paths = os.environ.get(tuning.VARIABLE), tuning.shipped_path(target.backend)
    listed = (tuning.find(_table(path), problem, target) for path in paths)
    legal = (config for config in listed if config and module.why_illegal(config, problem, target) is None)
    config = next(legal, None) or _heuristic(stand_in(problem, target), target)
    return module.BACKEND.follow_hints(config, problem, target) if problem.hints else config


def _program(plan: Plan, target: Target, device: torch.device, work: str) -> Runner:
    from .launch import Program  # needs Triton, which a CPU may lack

    if _log.isEnabledFor(logging.DEBUG):
        steps = (f"{s.kernel.__name__}{s.grid}" if isinstance(s, Launch) else "BLAS" for s in plan.launches)
        scratch = sum(buffer.nbytes for buffer in plan.buffers)
        _log.debug(
            "backend %s on %s: %s; launches: %s; scratch: %d bytes", *target[:2], work, ", ".join(steps), scratch
        )
    return Program(plan, target, device)


def _in_row_chunks(problem: Problem, step: int, target: Target, device: torch.device) -> Runner:
    """Computes `step` rows at a time."""
    m, epilogue = problem.m, problem.epilogue
    parts = (dataclasses.replace(problem, m=rows, skip_reduce=False) for rows in (step, m % step or step))
    whole, last = (_gemm(part, target, device)[0] for part in parts)
    tall = (problem.x.values, problem.k), (epilogue.y, problem.n), (epilogue.bias, problem.n)

    def run(tensors: Tensors) -> None:
        for start in range(0, m, step):
            chunk = {each.name: each.view(tensors, m, width)[start : start + step] for each, width in tall if each}
            (whole if start + step < m else last)(tensors | chunk)

    return run


def _accepted(problem: Problem, target: Target | None) -> str:
    """Raises unless the target can take this product. Returns its description, for the log."""
    _table(os.environ.get(tuning.VARIABLE))  # a broken table is an error on every device
    if not backends.reads(target, problem.w.addressing.layout):
        raise ValueError(f"weight was prepared for another backend; expected {backends.VARIABLE} to be set before that")
    return f"M={problem.m} N={problem.n} K={problem.k} {tuning.mode_of(problem.x)} {problem.w.addressing.layout}"


def _gemm(problem: Problem, target: Target | None, device: torch.device) -> tuple[Runner, str]:
    """What computes `problem`, and the key of the tensor that it leaves the result in."""
    work = _accepted(problem, target)
    if target is None or not (problem.m and problem.n and problem.k and (not problem.stack or problem.stack.matrices)):
        _log.debug("backend cpu: %s; plain torch in chunks, with no tile, launches or scratch of its own", work)
        return functools.partial(cpu_stacks.gemm if problem.stack else cpu.gemm, problem), cpu.result_of(problem)
    from ..backends import rotation, transposed  # these need Triton

    if problem.transposed:
        return _program(transposed.plan(problem, target), target, device, f"{work}, transposed"), "y"
    module, rest = backends.module_of(target), rotation.after(problem)
    config, most_rows = choose_config(rest, target), module.BACKEND.row_limit(problem)
    if rest is not problem:
        most_rows = rotation.row_limit(problem)
    plan = rotation.before(module.plan(rest, target, config), problem, target)
    if most_rows and problem.m > most_rows and plan.result == "y" and not problem.stack:
        return _in_row_chunks(problem, most_rows, target, device), "y"
    return _program(plan, target, device, f"{work}; tile: {config}"), plan.result


def _layer(layer: ExpertLayer, target: Target | None, device: torch.device) -> Runner:
    products = layer.gate_up, layer.down
    work = f"{layer.experts} experts, {' and '.join(_accepted(product, target) for product in products)}"
    if target is None:
        _log.debug("backend cpu: %s; plain torch in chunks", work)
        return functools.partial(cpu_stacks.experts, layer)
    from ..backends import experts  # needs Triton

    configs = [choose_config(product, target) for product in products]
    return _program(experts.plan(layer, target, *configs), target, device, f"{work}; tiles: {configs}")


def _pass(work: Pass, target: Target | None, device: torch.device) -> Runner:
    if work is ZEROS:
        return lambda tensors: tensors["y"].zero_()
    if target is None:
        return functools.partial(getattr(cpu, work.name), **work.arguments)
    from ..backends import passes  # needs Triton

    return _program(getattr(passes, work.name)(target, **work.arguments), target, device, work.name)


def check(describe: Callable[..., Call], options: Options, views: dict[str, Info | None]) -> Call:
    """Raises if the call is bad, whatever its tensors' addresses."""
    call = describe(options, **views)
    checks.same_device({call.names.get(key, key): view.device for key, view in views.items() if view})
    return call


def prepare(describe: Callable[..., Call], options: Options, keys: tuple[str, ...], *operands: Any) -> Prepared:
    """`operands` are the `checks.fields` of the tensors that have these `keys`. The first gives the device."""
    views = {key: item and Info(*item) for key, item in zip(keys, operands, strict=True)}
    call, device = check(describe, options, views), Info(*operands[0]).device
    target = backends.target_for(device)
    if isinstance(call.work, Problem):
        run, result = _gemm(call.work, target, device)
    elif isinstance(call.work, ExpertLayer):
        run, result = _layer(call.work, target, device), "y"
    else:
        run, result = _pass(call.work, target, device) if call.work else lambda tensors: None, "y"
    sizes = {key: (call.names.get(key, key), aliasing.byte_extent(view)) for key, view in views.items() if view}
    return Prepared(run=run, result=result, shape=call.shape, dtype=options.dtype, device=device, sizes=sizes)


@functools.lru_cache(_CACHED_CALLS, typed=True)
def _remembered(table: Any, backend: Any, make: Callable[..., Any], *arguments: Any) -> Any:
    return make(*arguments)


def remember(*make_and_arguments: Any) -> Any:
    """`make(*arguments)`, computed once for each value of the environment variables that planning reads."""
    return _remembered(ENVIRONMENT.get(_TUNING), ENVIRONMENT.get(_BACKEND), *make_and_arguments)


def for_size_class(key: tuple[Any, ...], m: int, make: Callable[[], Runner]) -> Runner:
    """`make()`, unless an earlier call with this `key` and an M of the same size class has left a plan that serves `m`.

    That spares a server, which meets a new M on most steps, the checks, the planning and Triton's dispatch.
    """
    earlier = remember(_nothing_yet, size_class(m), *key)
    if earlier:
        return functools.partial(earlier[0], rows=m)
    run = make()
    if getattr(getattr(run, "plan", None), "rows", None):
        earlier.append(run)
    return run


def _nothing_yet(*key: Any) -> list[Runner]:
    return []


@functools.lru_cache(_CACHED_MAPS)
def tensor_map(encode: Callable[[int, int], Any], address: int, rows: int) -> Any:
    """Encoding one for TMA takes half as long as a launch, and an allocator gives the same few addresses again."""
    return encode(address, rows)


def forget() -> None:
    """Empties the caches, for tools that change what a device is taken for."""
    for cache in _remembered, _heuristic, _table:
        cache.cache_clear()


def execute(describe: Callable[..., Call], options: Options, tensors: Tensors) -> Any:
    """Checks a call and runs it. The key "y" has the caller's output, or None for a new one.

    A call without that key has put its outputs among the tensors itself, and gets None.
    """
    call = remember(prepare, describe, options, tuple(tensors), *map(fields, tensors.values()))
    if (y := tensors.get("y")) is not None:
        y_name, y_size = call.sizes["y"]
        for key, (name, size) in call.sizes.items():
            if key != "y":
                aliasing.check_apart(y_name, y_size, y, name, size, tensors[key])
    elif call.result in tensors:
        tensors["y"] = torch.empty(call.shape, dtype=call.dtype, device=call.device)
    call.run(tensors)
    return tensors.get(call.result)
