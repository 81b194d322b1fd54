"""An SGLang plugin that serves MXFP4 linear layers and experts through `mxfp4_gemm`, if MXFP4_GEMM_SGLANG asks."""

from mxfp4_engines import Plugin

PLUGIN = Plugin(engine="SGLang", tested="1.0.1")

__all__ = ["register"]


def register() -> None:
    """SGLang calls this in each of its processes."""
    if not PLUGIN.is_on:
        return
    try:
        quantize_input = PLUGIN.quantize_input()
        with PLUGIN.looking_for_names():
            from . import loading

            loading.install(quantize_input)
    except Exception as error:  # SGLang would log this, and serve without the plugin
        raise SystemExit(str(error)) from error
