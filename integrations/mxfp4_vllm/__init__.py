"""A vLLM plugin that serves MXFP4 linear layers and experts through `mxfp4_gemm`, if MXFP4_GEMM_VLLM asks for it."""

from mxfp4_engines import Plugin

PLUGIN = Plugin(engine="vLLM", tested="0.35 and 0.36")

__all__ = ["register"]


def register() -> None:
    """vLLM calls this in each of its processes."""
    if PLUGIN.is_on:
        quantize_input = PLUGIN.quantize_input()
        with PLUGIN.looking_for_names():
            from . import loading

            loading.install(quantize_input)
