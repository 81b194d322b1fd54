"""The backend for every GPU without one of its own: 16-bit matrix instructions, and MI300's FP8, from plain Triton."""

from ...formats.mxfp4 import BLOCK
from ...formats.prepared import TILED, TILED_128
from .. import Backend, passes
from .chips import chip_of
from .config import Config, default_config, why_illegal
from .launches import plan

__all__ = ["BACKEND", "Config", "default_config", "plan", "why_illegal"]

BACKEND = Backend(
    layout=lambda target: TILED if chip_of(target).amd else TILED_128,
    quantizer=passes.ARITHMETIC_QUANTIZER,
    quantizes_in_gate=lambda gate_up, down: gate_up.block_n >= 2 * BLOCK and not down.fp8,
)
