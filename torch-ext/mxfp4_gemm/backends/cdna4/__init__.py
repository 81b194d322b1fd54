"""The gfx950 (MI355X) backend: matrix instructions on FP4 and FP8, with x quantised by the hardware converts."""

from ...formats.mxfp4 import BLOCK
from ...formats.prepared import SHUFFLED
from ...gemm.cdna4.quantize import quantize_kernel
from .. import Backend, Quantizer
from .config import Config, follow_hints, why_illegal
from .heuristic import default_config, ranked
from .launches import plan
from .quadrants import height_step

__all__ = ["BACKEND", "Config", "default_config", "plan", "ranked", "why_illegal"]

BACKEND = Backend(
    layout=lambda target: SHUFFLED,
    # A lane converts eight values, and 32 rows by 256 columns make one run of shuffled scales.
    quantizer=Quantizer(kernel=quantize_kernel, lanes=64, shuffled_columns=256),
    follow_hints=follow_hints,
    height_step=height_step,
    quantizes_in_gate=lambda gate_up, down: gate_up.block_n >= 2 * BLOCK,
    multiplies_blocks=True,
)
