"""compressed-tensors' config, which llm-compressor writes. `models/export.py` writes one too."""

import re

from ..formats.mxfp4 import BLOCK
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
from .targets import Targets, by_prefix

METHOD = "compressed-tensors"
_FOLDED_LOCATIONS, _ATTENTION_LOCATIONS = ("weight_input", "weight_output"), ("q_attn", "k_cache")
_HADAMARD_TYPES = ("hadamard", "random-hadamard")
# It stored each scale 2 too low in 0.13.0, and in development builds until 9 January 2026. Of those, only a nightly
# one has its commit's date.
_LOW_SCALES = re.compile(r"0\.(12\.3\D|13\.0|13\.1(?!\.?a20260(1[123]|[2-9]))\D)")


def _format(tensor: Config) -> Product | str:
    bits, kind, size = (tensor.get(key) for key in ("num_bits", "type", "group_size"))
    is_mxfp4 = (bits, kind, size) == (4, "float", BLOCK)
    return w4a4("even") if is_mxfp4 else f"{bits}-bit {kind}" + f" by {size}" * bool(size)


def _transform(name: str, scheme: Config) -> Findings:
    kind, uses = scheme.get("type"), scheme.get("apply") or ()
    pair = [use | {"location": None} for use in uses if use.get("location") in _ATTENTION_LOCATIONS]
    # The same orthogonal matrix on queries and keys cancels in their product.
    cancels = kind in _HADAMARD_TYPES and len(pair) == len(_ATTENTION_LOCATIONS) and pair[0] == pair[1]
    for use in uses:
        location = use.get("location")
        label = f"a {kind} rotation at {location!r} (transform_config)"
        if location == "input" and kind in (*_HADAMARD_TYPES, "random-matrix"):
            yield Rotation(
                label=label,
                targets=[by_prefix(target) for target in listed(use.get("targets"))],
                ignore=Targets((by_prefix(target), target) for target in listed(use.get("ignore"))),
                key=f"{name}_input.weight",
                side=scheme.get("head_dim"),
                signs=kind in _HADAMARD_TYPES,
                transposed=kind in _HADAMARD_TYPES and bool(use.get("inverse")),
                shared=True,
                permutation=f"{name}_input.perm" if scheme.get("randomize") and kind in _HADAMARD_TYPES else None,
            )
        elif cancels and location in _ATTENTION_LOCATIONS:
            yield Remark(spare=rf"\.{re.escape(name)}_{location}\.(weight|perm)$")
        elif location not in _FOLDED_LOCATIONS:
            yield Remark(step=label)


def read(config: Config) -> Findings:
    by_target: Config = {}
    for group in (config.get("config_groups") or {}).values():
        if isinstance(group, dict) and group.get("weights"):
            by_target |= dict.fromkeys(group.get("targets") or (), group)
            for entry in "block_structure", "group_size":
                yield from odd_blocks(entry, group["weights"].get(entry))
            if group.get("output_activations"):
                yield unquantised_values("output_activations")
        elif isinstance(group, dict) and all(
            re.search("Attention|attn", each) for each in group.get("targets") or [""]
        ):
            yield unquantised_cache("a group for attention")
        else:
            yield Remark(omission="has a group in config_groups that only names a preset, or has no weights of its own")
    # A name goes before a pattern, and that before a class.
    for target in sorted(by_target, key=lambda target: (target[:1].isupper(), target.startswith("re:"), target)):
        weights, x = _format(by_target[target]["weights"]), by_target[target].get("input_activations")
        yield Scheme(inputs=_format(x) if x else UNQUANTISED, target=by_prefix(target), weights=weights)
    for name, scheme in ((config.pop("transform_config", None) or {}).get("config_groups") or {}).items():
        yield from _transform(name, scheme)
    if (packing := (config.pop("sparsity_config", None) or {}).get("format", "dense")) != "dense":
        yield Remark(step=f"{packing} sparsity (sparsity_config)")
    # auto-round borrows the format, and computes the scales itself.
    if _LOW_SCALES.match(version := str(config.get("version"))) and config.get("provider") != "auto-round":
        yield Remark(
            defect=f"is from compressed-tensors {version}. Release 0.13.0 and the builds around it stored each scale 2 "
            "too low, so that weights are 4 times too small. Add 2 to every weight_scale, unless you know that this "
            "build was right, and delete the config's version"
        )
