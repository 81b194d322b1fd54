"""auto-round's config."""

from ..formats.mxfp4 import BLOCK
from .findings import UNQUANTISED, Config, Findings, Product, Remark, Rotation, Scheme, w4a4
from .targets import LINEAR, PACKED, Targets, regex

METHOD = "auto-round"


def _inputs(scheme: Config) -> Product | str:
    bits, kind = scheme.get("act_bits") or 16, str(scheme.get("act_data_type"))
    if bits == 4 and kind.startswith("mx_fp") and scheme.get("act_group_size") in (None, BLOCK):
        return w4a4("rceil" if "rceil" in kind else "floor")
    return UNQUANTISED if bits >= 16 else f"{bits}-bit {kind}"


def _rotation(rotation: Config) -> Findings:
    kind, head = rotation.get("hadamard_type", "hadamard"), Targets([(regex("lm_head").search, "lm_head")])
    label = f"a {kind} rotation (rotation_config)"
    if rotation.get("backend") == "inplace" or "inplace" in kind or rotation.get("fuse_online_to_weight"):
        if rotation.get("allow_online_rotation", True):
            yield Remark(step=f"{label} inside attention and the MLP")
    elif kind == "hadamard":
        yield Rotation(label=label, targets=[PACKED], ignore=head, side=rotation.get("block_size") or BLOCK)
    elif kind == "random_hadamard":
        yield Rotation(label=label, targets=[PACKED], ignore=head, key="hadamard_matrix", transposed=True)
    else:
        yield Remark(step=label)


def read(config: Config) -> Findings:
    by_layer = config.get("extra_config") or {}
    patterns = [(regex(name).search, changes) for name, changes in by_layer.items() if set(name) & set("*+?[\\^$")]
    for target, changes in (*by_layer.items(), *patterns, (LINEAR, config)):
        scheme = config | changes
        weights = f"{scheme.get('bits', 4)}-bit {scheme.get('data_type', 'mx_fp')}"
        yield Scheme(
            inputs=_inputs(scheme), target=target, weights=None if weights.startswith("4-bit mx_fp") else weights
        )
        if changes.get("rotation_config") not in (None, config.get("rotation_config")):
            yield Remark(step="a rotation for one layer alone (extra_config)")
    if rotation := config.pop("rotation_config", None):
        yield from _rotation(rotation)
