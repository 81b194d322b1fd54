"""Reads what a checkpoint's writer says in its `quantization_config`: all that the tensors alone can't tell.

To know another writer, add a function to `_READERS`. `recipe.py` acts on what they find.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import translate
from typing import Any, NamedTuple

from ..formats.mxfp4 import BLOCK, ROUNDING_CARRY
from ..nn.linear import ROTATION
from ..nn.packed import Product
from ..spec.checks import FP8
from .targets import LINEAR, PACKED, REGEX, Target, Targets, regex

Config = Mapping[str, Any]
OUR_METHOD, GPT_OSS_METHOD, QUARK_METHOD = "mxfp4-gemm", "mxfp4", "quark"
# Under any writer, an entry with such a name is refused unless its reader has looked into it.
_CHANGES_ARITHMETIC = re.compile("rotation|hadamard|spinquant|transform_|sparsity|smooth")
_FOLDED_LOCATIONS, _ATTENTION_LOCATIONS = ("weight_input", "weight_output"), ("q_attn", "k_cache")
_HADAMARD_TYPES = ("hadamard", "random-hadamard")
# Quark's algorithms that leave nothing to do at run time.
_FOLDED_ALGORITHMS = ("smooth", "autosmoothquant", "awq", "gptq", "gptaq", "qronos", "autoround")
# compressed-tensors stored each scale 2 too low in 0.13.0, and in development builds until 9 January 2026. Of those,
# only a nightly one has its commit's date.
_LOW_SCALES = re.compile(r"0\.(12\.3\D|13\.0|13\.1(?!\.?a20260(1[123]|[2-9]))\D)")
_CALIBRATED = r"_(scale|zero_point|global_scale|quantizer\.(scale|zero_point))$"
_INPUT_KEYS, _OUTPUT_KEYS = rf"\.input{_CALIBRATED}", rf"\.(prob_)?output{_CALIBRATED}"
_CACHE_KEYS = rf"\.([qkv]|[qkv]_proj\.output|prob_output){_CALIBRATED}"


def _mxfp4(rounding: object) -> str:
    return f"MXFP4 with {str(rounding).lower()!r} rounding"


UNQUANTISED, W4A4, W4A8 = "unquantised", _mxfp4("even"), "FP8 with a factor for each row"
_PRODUCTS = {
    UNQUANTISED: Product(quantize_input=False, input_rounding="even"),
    W4A8: Product(quantize_input=FP8, input_rounding="even"),
    **{_mxfp4(rounding): Product(quantize_input=True, input_rounding=rounding) for rounding in ROUNDING_CARRY},
}
INPUTS = {product: inputs for inputs, product in _PRODUCTS.items()}
_SMALL_FLOATS = re.compile(r"[68]-bit (float|(mx_)?fp)|(fp|float)[68]")  # as the writers name them. W4A8 serves all


def product_for(inputs: str) -> Product | None:
    return _PRODUCTS.get(W4A8 if _SMALL_FLOATS.match(inputs) else inputs)


class Scheme(NamedTuple):
    """How some layers are quantised. The first scheme that selects a layer is its own."""

    inputs: str
    target: Target = LINEAR
    foreign: str | None = None  # the weights' format, where that is not MXFP4


@dataclass(eq=False)
class Rotation:
    """A matrix that some layers multiply their input by."""

    label: str  # for messages
    targets: Collection[Target] = ()  # with none, the layers that have one are known by their tensors
    ignore: Targets[str] = Targets()
    key: str | None = None  # of the matrix, after the layer's name. None is Sylvester's Hadamard matrix
    side: int | None = None  # None where the stored matrix or the layer's K decides
    signs: bool = False  # it is stored as ±1, to be divided by the root of its side
    transposed: bool = False
    shared: bool = False  # it is stored under only one of the layers that have it
    permutation: str | None = None  # the key of an order for its rows and columns


class Remark(NamedTuple):
    """Something about the whole checkpoint."""

    step: str | None = None  # work at run time that the layers don't do, and without which the results are garbage
    defect: str | None = None  # why the tensors don't mean what they seem to
    omission: str | None = None  # arithmetic that is left out, so that results differ from the writer's
    caveat: str | None = None  # what may be worth knowing, though the checkpoint's layers run as they should
    spare: str | None = None  # a pattern for the keys of tensors that nothing here needs


Finding = Scheme | Rotation | Remark
# The config need not name it. One of integers is Quark's, and one of floats Quark's or ours.
STORED_ROTATION = Rotation(label="a stored rotation", key=ROTATION)


def _by_prefix(target: str) -> Target:
    """compressed-tensors' rule."""
    return regex(target.removeprefix(REGEX)).match if target.startswith(REGEX) else target


def _by_glob(target: str) -> Target:
    return regex(translate(target)).match if set(target) & set("*?[") else target


def _unread(config: Config, read: tuple[str, ...] = ()) -> Iterator[Finding]:
    for key, value in config.items():
        if value and key not in read and _CHANGES_ARITHMETIC.search(key):
            yield Remark(step=key)


def _unquantised_cache(entry: str) -> Remark:
    return Remark(caveat=f"has {entry}, but attention and its cache stay unquantised here", spare=_CACHE_KEYS)


def _cache(config: Config, *keys: str) -> Iterator[Finding]:
    return (_unquantised_cache(key) for key in keys if config.get(key))


def _outputs(config: Config, *keys: str) -> Iterator[Finding]:
    for key in keys:
        if config.get(key):
            yield Remark(omission=f"has {key}, but those values stay unquantised here", spare=_OUTPUT_KEYS)


def _transforms(config: Config) -> Iterator[Finding]:
    for name, scheme in (config.get("config_groups") or {}).items():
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
                    targets=[_by_prefix(target) for target in _listed(use.get("targets"))],
                    ignore=Targets((_by_prefix(target), target) for target in _listed(use.get("ignore"))),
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


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | Mapping) else list(value or ())


def _compressed_format(tensor: Config) -> str:
    bits, kind, size = (tensor.get(key) for key in ("num_bits", "type", "group_size"))
    return W4A4 if (bits, kind, size) == (4, "float", BLOCK) else f"{bits}-bit {kind}" + f" by {size}" * bool(size)


def _compressed_tensors(config: Config) -> Iterator[Finding]:
    schemes = {}
    for group in (config.get("config_groups") or {}).values():
        if not isinstance(group, Mapping):
            yield Remark(omission="has a group in config_groups that only names a preset, which is not applied")
        elif not (w := group.get("weights")):
            if all("Attention" in target or "attn" in target for target in group.get("targets") or ["Linear"]):
                yield _unquantised_cache("a group for attention")
            else:
                yield Remark(omission="has a group in config_groups with no weights of its own, which is not applied")
        else:
            weights, x = _compressed_format(w), group.get("input_activations")
            inputs, foreign = _compressed_format(x) if x else UNQUANTISED, None if weights == W4A4 else weights
            for target in group.get("targets") or ():
                schemes[target] = Scheme(inputs=inputs, target=_by_prefix(target), foreign=foreign)
            yield from _outputs(group, "output_activations")
    # A name goes before a pattern, and that before a class.
    for target in sorted(schemes, key=lambda target: (target[:1].isupper(), target.startswith("re:"), target)):
        yield schemes[target]
    yield from _transforms(config.get("transform_config") or {})
    if (packing := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        yield Remark(step=f"{packing} sparsity (sparsity_config)")
    # auto-round borrows the format, and computes the scales itself.
    version = "" if config.get("provider") == "auto-round" else str(config.get("version"))
    if _LOW_SCALES.match(version):
        yield Remark(
            defect=f"is from compressed-tensors {version}. Release 0.13.0 and the builds around it stored each scale 2 "
            "too low, so that weights are 4 times too small. Add 2 to every weight_scale, unless you know that this "
            "build was right, and delete the config's version"
        )
    yield from _cache(config, "kv_cache_scheme")
    yield from _unread(config, read=("transform_config", "sparsity_config"))


def _quark_format(tensor: Any) -> str:
    if not isinstance(tensor, Mapping):
        return "quantised in several stages"
    if (tensor.get("dtype"), tensor.get("group_size"), tensor.get("scale_format")) == ("fp4", BLOCK, "e8m0"):
        return _mxfp4(tensor.get("scale_calculation_mode") or "even")
    return str(tensor.get("dtype"))


def _quark_rotations(algorithm: Config) -> Iterator[Finding]:
    """r2 is always folded into the weights, and r1 unless it is online. r3 cancels in attention's product."""
    if algorithm.get("r4") or (algorithm.get("r1") and algorithm.get("online_r1_rotation")):
        online = algorithm.get("online_config") or {}
        layers = online.get("online_rotation_layers") or ["*down_proj"] * bool(algorithm.get("r4"))
        yield Rotation(label="an online rotation (algo_config)", targets=list(map(_by_glob, layers)), key=ROTATION)
        if online.get("use_input_prescale"):
            yield Remark(step="a smoothing scale (use_input_prescale)")


def _quark(config: Config) -> Iterator[Finding]:
    by_name, by_class = (config.get(key) or {} for key in ("layer_quant_config", "layer_type_quant_config"))
    exact = {pattern: scheme for pattern, scheme in by_name.items() if not set(pattern) & set("*?[")}
    for pattern, scheme in (*(exact | by_name | by_class).items(), (LINEAR, config.get("global_quant_config") or {})):
        if scheme.get("weight"):
            weights, x = _quark_format(scheme["weight"]), scheme.get("input_tensors")
            yield Scheme(
                inputs=_quark_format(x) if x else UNQUANTISED,
                target=_by_glob(pattern),
                foreign=None if weights.startswith("MXFP4") else weights,
            )
        # Quark quantises a cache as the outputs of the layers that fill it.
        yield from (_cache if re.search("[qkv]_proj|qkv", pattern) else _outputs)(scheme, "output_tensors")
        yield from _outputs(scheme, "bias")
    for algorithm in _listed(config.get("algo_config")):
        if (name := algorithm.get("name")) in ("rotation", "quarot"):
            yield from _quark_rotations(algorithm)
        elif name not in _FOLDED_ALGORITHMS:
            yield Remark(step=f"the algorithm {name!r} (algo_config)")
    yield from _cache(config, "kv_cache_quant_config", "softmax_quant_spec")
    yield from _unread(config)


def _auto_round_rotation(rotation: Config) -> Iterator[Finding]:
    kind = rotation.get("hadamard_type", "hadamard")
    label = f"a {kind} rotation (rotation_config)"
    common = Rotation(label=label, targets=[PACKED], ignore=Targets([(regex("lm_head").search, "lm_head")]))
    if rotation.get("backend") == "inplace" or "inplace" in kind or rotation.get("fuse_online_to_weight"):
        if rotation.get("allow_online_rotation", True):
            yield Remark(step=f"{label} inside attention and the MLP")
    elif kind == "hadamard":
        yield replace(common, side=rotation.get("block_size") or BLOCK)
    elif kind == "random_hadamard":
        yield replace(common, key="hadamard_matrix", transposed=True)
    else:
        yield Remark(step=label)


def _auto_round(config: Config) -> Iterator[Finding]:
    by_layer: Config = config.get("extra_config") or {}
    patterns = [(regex(name).search, changes) for name, changes in by_layer.items() if set(name) & set("*+?[\\^$")]
    for target, changes in (*by_layer.items(), *patterns, (LINEAR, config)):
        scheme = {**config, **changes}
        bits, kind = scheme.get("act_bits") or 16, str(scheme.get("act_data_type"))
        if bits >= 16:
            inputs = UNQUANTISED
        elif bits == 4 and kind.startswith("mx_fp") and scheme.get("act_group_size") in (None, BLOCK):
            inputs = _mxfp4("rceil" if "rceil" in kind else "floor")
        else:
            inputs = f"{bits}-bit {kind}"
        weights = f"{scheme.get('bits', 4)}-bit {scheme.get('data_type', 'mx_fp')}"
        yield Scheme(inputs=inputs, target=target, foreign=None if weights.startswith("4-bit mx_fp") else weights)
        if changes.get("rotation_config") not in (None, config.get("rotation_config")):
            yield Remark(step="a rotation for one layer alone (extra_config)")
    if rotation := config.get("rotation_config"):
        yield from _auto_round_rotation(rotation)
    yield from _cache(config, "static_kv_dtype", "static_attention_dtype")
    yield from _unread(config, read=("rotation_config",))


def _by_whole_pattern(target: str) -> Target:
    """torchao's rule. A target is a module or a parameter."""
    if not target.startswith(REGEX):
        return target.removesuffix(".weight")
    pattern = regex(target.removeprefix(REGEX))
    return lambda name: pattern.fullmatch(name) or pattern.fullmatch(f"{name}.weight")


def _torchao(config: Config) -> Iterator[Finding]:
    whole = config["quant_type"]["default"]
    by_name = whole["_data"].get("fqn_to_config") or whole["_data"].get("module_fqn_to_config") or {"_default": whole}
    for target in sorted(by_name, key=lambda target: (target == "_default", target.startswith("re:"))):
        if by_name[target]:
            scheme = by_name[target]["_data"]
            dtype, mode = ((scheme.get(key) or {}).get("_data") for key in ("activation_dtype", "scaling_mode"))
            yield Scheme(
                inputs=_mxfp4(mode or "floor") if dtype == "float4_e2m1fn_x2" else dtype or UNQUANTISED,
                target=LINEAR if target == "_default" else _by_whole_pattern(target),
            )
    yield from _unread(config)


def _gpt_oss(config: Config) -> Iterator[Finding]:
    yield Scheme(inputs=UNQUANTISED)
    yield from _unread(config)


def _ours(config: Config) -> Iterator[Finding]:
    """As `record.py` writes it."""
    for name, product in (config.get("layers") or {}).items():
        yield Scheme(inputs=INPUTS[Product(**product)], target=name)
    common: Any = config.get("quantize_input"), config.get("input_rounding", "even")
    yield Scheme(inputs=INPUTS.get(Product(*common), "not the same in all layers"))
    for step in config.get("steps") or ():
        yield Remark(step=step)
    yield from _unread(config)


def _unknown(config: Config) -> Iterator[Finding]:
    method = config.get("quant_method")
    yield Remark(omission=f"has the unknown quant_method {method!r}, whose settings are not applied")
    yield from _unread(config)


_READERS: dict[Any, Callable[[Config], Iterator[Finding]]] = {
    "compressed-tensors": _compressed_tensors,
    QUARK_METHOD: _quark,
    "auto-round": _auto_round,
    "torchao": _torchao,
    GPT_OSS_METHOD: _gpt_oss,
    OUR_METHOD: _ours,
}


def _plain_data(config: Any) -> Any:
    """transformers' `from_pretrained` leaves an object where `from_config` leaves a dict."""
    return config.to_dict() if hasattr(config, "to_dict") else config


def method_of(config: Any) -> Any:
    config = _plain_data(config)
    method = config.get("quant_method") or config.get("packed_by")
    return getattr(method, "value", method)


def read(config: Any) -> list[Finding]:
    """What a `quantization_config` says."""
    try:
        findings = list(_READERS.get(method_of(config), _unknown)(_plain_data(config)))
    except (AttributeError, KeyError, TypeError) as error:
        return [Remark(defect=f"is not laid out as its writer's are ({error!r})")]
    # W4A8 finds each row's factor anew, which is at least as exact as a calibrated one.
    quantises = any(isinstance(finding, Scheme) and finding.inputs != UNQUANTISED for finding in findings)
    return findings + [Remark(spare=_INPUT_KEYS)] * quantises
