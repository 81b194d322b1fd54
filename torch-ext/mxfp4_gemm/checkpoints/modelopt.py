"""NVIDIA ModelOpt's config, as config.json has it, or as the whole of hf_quant_config.json."""

from ..formats.mxfp4 import BLOCK
from .findings import UNQUANTISED, Config, Findings, Product, Remark, Scheme, odd_blocks, unquantised_cache, w4a4
from .targets import LINEAR, by_glob

METHOD, FILE = "modelopt", "hf_quant_config.json"
_MXFP4_INPUTS: dict[str, Product | str] = {"W4A8_MXFP4_FP8": "fp8", "W4A16_MXFP4": UNQUANTISED, "MXFP4": w4a4("rceil")}
_FP8_INPUTS = "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8"


def is_writer_of(config: Config) -> bool:
    return isinstance(producer := config.get("producer"), dict) and producer.get("name") == METHOD


def read(config: Config) -> Findings:
    details = config.get("quantization") or config
    by_layer = details.get("quantized_layers") or {LINEAR: details}
    experts = {f"{name}.*": scheme for name, scheme in by_layer.items() if name.endswith(".experts")}
    for target, scheme in (by_layer | experts).items():
        algorithm, size = str(scheme["quant_algo"]).upper(), scheme.get("group_size") or BLOCK
        if algorithm in _MXFP4_INPUTS:
            weights = None if size == BLOCK else f"in blocks of {size!r}"
            yield Scheme(inputs=_MXFP4_INPUTS[algorithm], target=by_glob(target), weights=weights)
        else:
            inputs = "fp8" if algorithm in _FP8_INPUTS else UNQUANTISED
            yield Scheme(inputs=inputs, target=by_glob(target), weights=algorithm)
            yield from odd_blocks("group_size", size)
    if details.get("kv_cache_quant_algo"):
        yield unquantised_cache("kv_cache_quant_algo")
    if details.get("pre_quant_scale"):
        yield Remark(step="a smoothing scale (pre_quant_scale)")
