"""AMD Quark's config."""

import re
from typing import Any

from ..formats.mxfp4 import BLOCK
from ..nn.linear import ROTATION
from .findings import (
    UNQUANTISED,
    Config,
    Findings,
    Product,
    Remark,
    Rotation,
    Scheme,
    listed,
    odd_blocks,
    unquantised_cache,
    unquantised_values,
    w4a4,
)
from .targets import LINEAR, by_glob

METHOD = "quark"
# These leave nothing to do at run time.
_FOLDED_ALGORITHMS = ("smooth", "autosmoothquant", "awq", "gptq", "gptaq", "qronos", "autoround")


def _format(tensor: Any) -> Product | str:
    if not isinstance(tensor, dict):
        return "quantised in several stages"
    is_mxfp4 = (tensor.get("dtype"), tensor.get("group_size"), tensor.get("scale_format")) == ("fp4", BLOCK, "e8m0")
    return w4a4(tensor.get("scale_calculation_mode") or "even") if is_mxfp4 else str(tensor.get("dtype"))


def _algorithm(algorithm: Config) -> Findings:
    """Of its rotations, r2 is always folded into the weights, and r1 unless it is online. r3 cancels in attention."""
    if (name := algorithm.get("name")) not in ("rotation", "quarot", *_FOLDED_ALGORITHMS):
        yield Remark(step=f"the algorithm {name!r} (algo_config)")
    elif algorithm.get("r4") or (algorithm.get("r1") and algorithm.get("online_r1_rotation")):
        online = algorithm.get("online_config") or {}
        layers = online.get("online_rotation_layers") or ["*down_proj"] * bool(algorithm.get("r4"))
        yield Rotation(label="an online rotation (algo_config)", targets=list(map(by_glob, layers)), key=ROTATION)
        if online.get("use_input_prescale"):
            yield Remark(step="a smoothing scale (use_input_prescale)")


def read(config: Config) -> Findings:
    by_name, by_class = (config.get(key) or {} for key in ("layer_quant_config", "layer_type_quant_config"))
    names_first = sorted(by_name.items(), key=lambda entry: callable(by_glob(entry[0])))
    for target, scheme in (*names_first, *by_class.items(), (LINEAR, config.get("global_quant_config") or {})):
        if scheme.get("weight"):
            weights, x = _format(scheme["weight"]), scheme.get("input_tensors")
            yield Scheme(inputs=_format(x) if x else UNQUANTISED, target=by_glob(target), weights=weights)
            for entry in ("block_size", "group_size") * isinstance(scheme["weight"], dict):
                yield from odd_blocks(entry, scheme["weight"].get(entry))
        for key in filter(scheme.get, ("output_tensors", "bias")):
            # Quark quantises a cache as the outputs of the layers that fill it.
            is_cache = key != "bias" and re.search("[qkv]_proj|qkv", target)
            yield unquantised_cache(key) if is_cache else unquantised_values(key)
    for algorithm in listed(config.get("algo_config")):
        yield from _algorithm(algorithm)
