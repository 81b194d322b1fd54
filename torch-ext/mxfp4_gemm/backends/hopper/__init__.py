"""The backend for NVIDIA Hopper (sm_90)."""

from ...formats.prepared import TILED
from .. import Backend, passes
from . import few_tokens
from .config import FP8_ROUTES, Config, has_whole_blocks, height_step, why_illegal
from .heuristic import default_config
from .launches import plan

__all__ = ["BACKEND", "Config", "default_config", "plan", "why_illegal"]

BACKEND = Backend(
    layout=lambda target: TILED,
    quantizer=passes.ARITHMETIC_QUANTIZER,
    dependent_launch=True,
    one_sum_order=True,
    weighs_experts=True,
    height_step=height_step,
    quantizes_in_gate=lambda gate_up, down: down.route not in FP8_ROUTES,
    transposes=lambda problem: problem.w.addressing.layout == TILED.name and has_whole_blocks(problem),
    unsorted_layer=few_tokens.plan,
)
