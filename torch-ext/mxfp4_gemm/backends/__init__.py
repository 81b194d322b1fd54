"""Picks a device's backend. A GPU backend is a module of pure functions:

    Config                              a NamedTuple of ints, bools and strings: one way to run a GEMM
    default_config(problem, target)     the heuristic
    candidates(problem, target)         what the tuner tries
    why_illegal(config, problem, target)    a reason, or None; the tuner, the tables and the hints all go by it
    plan(problem, target, config)       the launches; it obeys `problem.forced_span` whatever the config says
    follow_hints(config, problem, target)   optional: the config, changed as `problem.hints` asks where that is legal

They are imported on first use, because they need Triton and a CPU does not.
"""

import dataclasses
import functools
import importlib
from types import ModuleType
from typing import Any

import torch

from ..plan import Plan, Target
from ..problem import Operand, Problem
from . import tuning

_SPECIALISED = {"sm_90": "hopper", "gfx950": "cdna4"}
_ARRANGEMENTS = {"hopper": "tiled", "cdna4": "grouped"}


def target_of(arch: str, units: int) -> Target:
    return Target(_SPECIALISED.get(arch, "portable"), arch, units)


@functools.cache
def target_for(device: torch.device) -> Target | None:
    """None for a device that runs plain torch."""
    if device.type != "cuda":
        return None
    if not tuning.has_triton():
        raise ImportError("mxfp4_gemm needs Triton 3.6 or newer on a GPU: install the one that matches your torch")
    properties = torch.cuda.get_device_properties(device)
    arch = properties.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    return target_of(arch, properties.multi_processor_count)


def name_for(device: torch.device) -> str:
    target = target_for(device)
    return "cpu" if target is None else target.backend


def arrangement_for(device: torch.device) -> str:
    """How the device's backend wants prepared weights: see `storage`."""
    return _ARRANGEMENTS.get(name_for(device), "plain")


def module_of(target: Target) -> ModuleType:
    return importlib.import_module(f".{target.backend}", __name__)


@functools.lru_cache(1024)
def _cached_config(problem: Problem, target: Target) -> Any:
    return module_of(target).default_config(problem, target)


def _sizeless(operand: Operand | None) -> Any:
    return operand and operand._replace(extent=0)


def _heuristic(problem: Problem, target: Target) -> Any:
    """The backend's choice, made once for each size class: a server meets a new M on most calls."""
    epilogue = problem.epilogue._replace(y=_sizeless(problem.epilogue.y), bias=_sizeless(problem.epilogue.bias))
    m, x, x_scales = tuning.size_class(problem.m), _sizeless(problem.x), _sizeless(problem.x_scales)
    return _cached_config(dataclasses.replace(problem, m=m, x=x, x_scales=x_scales, epilogue=epilogue), target)


def plan_gemm(problem: Problem, target: Target, overrides: tuning.Table) -> Plan:
    """The plan with the first legal config of: the user's table, the shipped table and the heuristic."""
    backend = module_of(target)
    if problem.batch_invariant:
        # K is not split. Hopper then adds in one order whatever its tile; the others keep one tile for every M.
        model = problem if target.backend == "hopper" else dataclasses.replace(problem, m=32)
        return backend.plan(problem, target, _heuristic(model, target))
    from .stacks import as_dense  # needs Triton

    for table in () if problem.stack else (overrides, tuning.shipped(target.backend)):
        config = tuning.find(table, problem, target)
        if config is not None and backend.why_illegal(config, problem, target) is None:
            break
    else:
        config = _heuristic(as_dense(problem), target)
    if problem.hints and hasattr(backend, "follow_hints"):
        config = backend.follow_hints(config, problem, target)
    return backend.plan(problem, target, config)
