"""A vLLM plugin that serves MXFP4 linear layers and experts through `mxfp4_gemm`, if MXFP4_GEMM_VLLM asks for it."""

import os
from importlib import metadata

VARIABLE = "MXFP4_GEMM_VLLM"
# Each value's `quantize_input`. None follows the checkpoint's config.
_MODES: dict[str, bool | str | None] = {
    "1": None,
    "true": None,
    "yes": None,
    "on": None,
    "fp8": "fp8",
    "weight-only": False,
}
_OFF = ("", "0", "false", "no", "off")
_RELEASE = "0.35"

__all__ = ["register"]


def register() -> None:
    """vLLM calls this in each of its processes."""
    value = os.environ.get(VARIABLE, "").strip().lower()
    if value in _OFF:
        return
    if value not in _MODES:
        raise ValueError(f"{VARIABLE} is {os.environ[VARIABLE]!r}; expected 1, fp8, weight-only or 0")
    if (found := metadata.version("vllm")).split(".")[:2] != _RELEASE.split("."):
        raise RuntimeError(
            f"{VARIABLE} needs vLLM {_RELEASE}, as it uses that release's internals, but vLLM is {found}. "
            f"Install vllm=={_RELEASE}.*, or unset {VARIABLE}"
        )
    from . import internals

    internals.install(_MODES[value])
