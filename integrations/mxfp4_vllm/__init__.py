"""A vLLM plugin that serves MXFP4 linear layers and experts through `mxfp4_gemm`, if MXFP4_GEMM_VLLM asks for it."""

import logging
import os
from importlib import metadata

VARIABLE = "MXFP4_GEMM_VLLM"
# Each value's `quantize_input`. None follows the checkpoint's config.
MODES = {"1": None, "fp8": "fp8", "weight-only": False}
_RELEASE = "0.35"

__all__ = ["register"]


def register() -> None:
    """vLLM calls this in each of its processes."""
    value = os.environ.get(VARIABLE, "")
    if value not in MODES:
        if value not in ("", "0"):
            logging.getLogger(__name__).warning("%s is %r, so it is off; expected one of %s", VARIABLE, value, [*MODES])
        return
    if (found := metadata.version("vllm")).split(".")[:2] != _RELEASE.split("."):
        raise RuntimeError(
            f"{VARIABLE} needs vLLM {_RELEASE}, as it uses that release's internals, but vLLM is {found}. "
            f"Install vllm=={_RELEASE}.*, or unset {VARIABLE}"
        )
    from . import internals

    internals.install()
