"""The backend for NVIDIA Hopper (sm_90)."""

from ...formats.prepared import TILED
from .. import Backend, passes
from .config import Config, why_illegal
from .heuristic import default_config
from .launches import plan

__all__ = ["BACKEND", "Config", "default_config", "plan", "why_illegal"]

BACKEND = Backend(
    layout=lambda target: TILED,
    quantizer=passes.ARITHMETIC_QUANTIZER,
    dependent_launch=True,
    one_sum_order=True,
)
