"""The registry: which backend serves a device. A GPU backend is a module with these names, and no state:

    BACKEND                                 a `Backend`: all that shared code may know of it
    Config                                  a NamedTuple of ints, bools and strings: one way to run a GEMM, in tiles of
                                            `block_m` rows
    default_config(problem, target)         the heuristic
    why_illegal(config, problem, target)    a reason, or None; the tuner, the tables and the hints all go by it
    plan(problem, target, config)           the launches; it obeys `problem.forced_span` whatever the config says

They are imported on first use, because they need Triton and a CPU does not.
"""

import importlib
import importlib.util
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from ..formats.prepared import BY_NAME, PLAIN, Layout
from ..spec.plan import Plan, Target
from ..spec.problem import ExpertLayer, Problem

VARIABLE = "MXFP4_GEMM_BACKEND"
FALLBACK = "portable"
_BY_ARCH = {"gfx950": "cdna4", "sm_90": "hopper"}
NAMES = (*_BY_ARCH.values(), FALLBACK)


class Quantizer(NamedTuple):
    """A kernel with the parameters of `gemm.quantize.quantize_kernel`, and the tiles that suit it."""

    kernel: Any
    lanes: int = 32  # of a warp
    shuffled_columns: int = 1024  # the widest tile where it writes shuffled scales


class Backend(NamedTuple):
    layout: Callable[[Target], Layout]  # of prepared weights
    quantizer: Quantizer
    dependent_launch: bool = False  # its launches may start before the one before them ends
    one_sum_order: bool = False  # an unsplit sum has the same bits whatever the tile
    follow_hints: Callable[[Any, Problem, Target], Any] = lambda config, problem, target: config
    weighs_experts: bool = False  # its heuristic is asked about the experts themselves, not about a dense stand-in
    # If an expert's last tile runs at a lower height: a config's step between those heights.
    height_step: Callable[[Any], int] | None = None
    # Whether, with the two products' configs, the first can quantise the hidden values:
    quantizes_in_gate: Callable[[Any, Any], bool] = lambda gate_up, down: False
    multiplies_blocks: bool = False  # the second then takes them as MXFP4, or e4m3 with block scales, and not as bf16
    # Whether the main kernel takes this gradient of an input. Otherwise `transposed.py` plans it:
    transposes: Callable[[Problem], bool] = lambda problem: False
    # The whole layer's plan, where those configs need no sorted rows:
    unsorted_layer: Callable[[ExpertLayer, Target, Any, Any], Plan | None] = lambda layer, target, gate_up, down: None


def why_unlisted(config: Any, choices: dict[str, Any]) -> str | None:
    """For `why_illegal`. `choices` has the values that each field may take, as a tuple or a range."""
    for name, values in choices.items():
        if getattr(config, name) not in values:
            return f"{name} must be " + (
                f"{values[0]} to {values[-1]}" if type(values) is range else f"one of {values}"
            )
    return None


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def target_of(arch: str, units: int) -> Target:
    return Target(backend=_BY_ARCH.get(arch, FALLBACK), arch=arch, units=units)


def target_for(device: torch.device) -> Target | None:
    """None for a device that runs plain torch."""
    if (forced := os.environ.get(VARIABLE, "")) not in ("", FALLBACK):
        raise ValueError(f"{VARIABLE} is {forced!r}; expected {FALLBACK!r}, or no value for each GPU's own kernels")
    if device.type != "cuda":
        return None
    if not has_triton():
        raise ImportError("mxfp4_gemm needs Triton 3.6 or newer on a GPU: install the one that matches your torch")
    properties = torch.cuda.get_device_properties(device)
    arch = properties.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    target = target_of(arch, properties.multi_processor_count)
    return target._replace(backend=forced or target.backend)


def name_for(device: torch.device) -> str:
    target = target_for(device)
    return "cpu" if target is None else target.backend


def module_of(target: Target) -> ModuleType:
    return importlib.import_module(f".{target.backend}", __name__)


def backend_of(target: Target) -> Backend:
    return module_of(target).BACKEND


def layout_for(device: torch.device) -> Layout:
    """How the device wants prepared weights."""
    target = target_for(device)
    return PLAIN if target is None else backend_of(target).layout(target)


def reads(target: Target | None, layout: str) -> bool:
    return not BY_NAME[layout].private or (target is not None and backend_of(target).layout(target).name == layout)
