"""Reads what a checkpoint's writer says in its `quantization_config`: all that the tensors alone can't tell.

To know another writer, add a function to `_READERS`.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ..formats.mxfp4 import BLOCK, ROUNDING_CARRY
from ..spec.checks import FP8
from .packed import Product

Config = Mapping[str, Any]
OUR_METHOD, GPT_OSS_METHOD, QUARK_METHOD = "mxfp4-gemm", "mxfp4", "quark"
# Under any writer, an entry with such a name is refused unless its reader has looked into it.
_CHANGES_ARITHMETIC = re.compile("rotation|hadamard|spinquant|transform_|sparsity|smooth")
_FOLDED_LOCATIONS = ("weight_input", "weight_output")
# Quark's algorithms that leave nothing to do at run time.
_FOLDED_ALGORITHMS = ("smooth", "autosmoothquant", "awq", "gptq", "gptaq", "qronos", "autoround")
# compressed-tensors stored each scale 2 too low in this release, and in some of the development builds around it.
_LOW_SCALES_RELEASE = "0.13.0"
_LOW_SCALES_BUILDS = re.compile(r"0\.(12\.3|13\.1)\D")


def _mxfp4(rounding: object) -> str:
    return f"MXFP4 with {str(rounding).lower()!r} rounding"


UNQUANTISED, W4A4, W4A8 = "unquantised", _mxfp4("even"), "FP8 with a factor for each row"
_PRODUCTS = {
    UNQUANTISED: Product(quantize_input=False, input_rounding="even"),
    W4A8: Product(quantize_input=FP8, input_rounding="even"),
    **{_mxfp4(rounding): Product(quantize_input=True, input_rounding=rounding) for rounding in ROUNDING_CARRY},
}
_INPUTS = {product: inputs for inputs, product in _PRODUCTS.items()}
_SMALL_FLOATS = re.compile(r"[68]-bit (float|(mx_)?fp)|(fp|float)[68]")  # as the writers name them. W4A8 serves all


def _product_for(inputs: str) -> Product | None:
    return _PRODUCTS.get(W4A8 if _SMALL_FLOATS.match(inputs) else inputs)


class Finding(NamedTuple):
    """One thing that a config says. It sets one field."""

    inputs: str | None = None  # the form in which some of the packed layers take their input
    step: str | None = None  # work at run time that the layers don't do, and without which the results are garbage
    defect: str | None = None  # why the tensors don't mean what they seem to
    caveat: str | None = None  # why the results may differ from the writer's


def _plain_data(config: Any) -> Any:
    """transformers' `from_pretrained` leaves an object where `from_config` leaves a dict."""
    return config.to_dict() if hasattr(config, "to_dict") else config


def _unread(config: Config, read: tuple[str, ...] = ()) -> Iterator[Finding]:
    for key, value in config.items():
        if value and key not in read and _CHANGES_ARITHMETIC.search(key):
            yield Finding(step=key)


def _other_activations(config: Config, *keys: str) -> Iterator[Finding]:
    for key in keys:
        if config.get(key):
            yield Finding(caveat=f"has {key}, but those activations stay unquantised here")


def _compressed_tensors(config: Config) -> Iterator[Finding]:
    for group in (config.get("config_groups") or {}).values():
        if not isinstance(group, Mapping) or not group.get("weights"):
            yield Finding(caveat="has a group in config_groups with no weights of its own, which is not applied")
            continue
        if not (x := group.get("input_activations")):
            yield Finding(inputs=UNQUANTISED)
        elif (x.get("type"), x.get("num_bits"), x.get("group_size")) == ("float", 4, BLOCK):
            yield Finding(inputs=W4A4)
        else:
            yield Finding(inputs=f"{x.get('num_bits')}-bit {x.get('type')}")
        yield from _other_activations(group, "output_activations")
    for scheme in ((config.get("transform_config") or {}).get("config_groups") or {}).values():
        for use in scheme.get("apply") or ():
            if (location := use.get("location")) not in _FOLDED_LOCATIONS:
                yield Finding(step=f"a {scheme.get('type')} rotation at {location!r} (transform_config)")
    if (packing := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        yield Finding(step=f"{packing} sparsity (sparsity_config)")
    # auto-round borrows the format, and computes the scales itself.
    version = "" if config.get("provider") == "auto-round" else str(config.get("version"))
    low = (
        f"is from compressed-tensors {version}, which {{}} each scale 2 too low, so that weights are 4 times too small"
    )
    if version == _LOW_SCALES_RELEASE:
        yield Finding(defect=low.format("stored") + ". Add 2 to every weight_scale and delete the config's version")
    elif _LOW_SCALES_BUILDS.match(version):
        yield Finding(caveat=low.format("may have stored"))
    yield from _other_activations(config, "kv_cache_scheme")
    yield from _unread(config, read=("transform_config", "sparsity_config"))


def _quark(config: Config) -> Iterator[Finding]:
    by_layer = (config.get(key) or {} for key in ("layer_quant_config", "layer_type_quant_config"))
    for scheme in (config.get("global_quant_config") or {}, *(each for table in by_layer for each in table.values())):
        if not scheme.get("weight"):
            continue
        if not (x := scheme.get("input_tensors")):
            yield Finding(inputs=UNQUANTISED)
        elif not isinstance(x, Mapping):
            yield Finding(inputs="quantised in several stages")
        elif (x.get("dtype"), x.get("group_size"), x.get("scale_format")) == ("fp4", BLOCK, "e8m0"):
            yield Finding(inputs=_mxfp4(x.get("scale_calculation_mode") or "even"))
        else:
            yield Finding(inputs=str(x.get("dtype")))
        yield from _other_activations(scheme, "output_tensors", "bias")
    algorithms = config.get("algo_config") or ()
    for algorithm in [algorithms] if isinstance(algorithms, Mapping) else algorithms:
        if (name := algorithm.get("name")) in ("rotation", "quarot"):
            # r2 is always folded into the weights, and r1 unless it is online. r3 cancels in attention's product.
            if algorithm.get("r4") or (algorithm.get("r1") and algorithm.get("online_r1_rotation")):
                yield Finding(step="an online rotation (algo_config)")
        elif name not in _FOLDED_ALGORITHMS:
            yield Finding(step=f"the algorithm {name!r} (algo_config)")
    yield from _other_activations(config, "kv_cache_quant_config", "softmax_quant_spec")
    yield from _unread(config)


def _auto_round(config: Config) -> Iterator[Finding]:
    by_layer: Config = config.get("extra_config") or {}
    for changes in (config, *by_layer.values()):
        scheme = {**config, **changes}
        if scheme.get("bits", 4) != 4:
            continue
        bits, kind = scheme.get("act_bits") or 16, str(scheme.get("act_data_type"))
        if bits >= 16:
            yield Finding(inputs=UNQUANTISED)
        elif bits == 4 and kind.startswith("mx_fp") and scheme.get("act_group_size") in (None, BLOCK):
            yield Finding(inputs=_mxfp4("rceil" if "rceil" in kind else "floor"))
        else:
            yield Finding(inputs=f"{bits}-bit {kind}")
        if (rotation := scheme.get("rotation_config")) and rotation.get("allow_online_rotation", True):
            yield Finding(step=f"a {rotation.get('hadamard_type', 'hadamard')} rotation (rotation_config)")
    yield from _other_activations(config, "static_kv_dtype", "static_attention_dtype")
    yield from _unread(config, read=("rotation_config",))


def _torchao(config: Config) -> Iterator[Finding]:
    def schemes(node: Any) -> Iterator[Config]:
        """One for the whole model, or one for each of some modules."""
        if isinstance(node, Mapping):
            if "weight_dtype" in node:
                yield node
            for child in node.values():
                yield from schemes(child)

    for scheme in schemes(config.get("quant_type")):
        dtype, mode = ((scheme.get(key) or {}).get("_data") for key in ("activation_dtype", "scaling_mode"))
        yield Finding(inputs=_mxfp4(mode or "floor") if dtype == "float4_e2m1fn_x2" else dtype or UNQUANTISED)
    yield from _unread(config)


def _gpt_oss(config: Config) -> Iterator[Finding]:
    yield Finding(inputs=UNQUANTISED)
    yield from _unread(config)


def _ours(config: Config) -> Iterator[Finding]:
    """As `record.py` writes it. An entry is None where the layers differ."""
    product: Any = config.get("quantize_input"), config.get("input_rounding", "even")
    yield Finding(inputs=_INPUTS.get(Product(*product), "not the same in all layers"))
    for step in config.get("steps") or ():
        yield Finding(step=step)
    yield from _unread(config)


def _unknown(config: Config) -> Iterator[Finding]:
    yield Finding(caveat=f"has the unknown quant_method {config.get('quant_method')!r}, whose settings are not applied")
    yield from _unread(config)


_READERS: dict[Any, Callable[[Config], Iterator[Finding]]] = {
    "compressed-tensors": _compressed_tensors,
    QUARK_METHOD: _quark,
    "auto-round": _auto_round,
    "torchao": _torchao,
    GPT_OSS_METHOD: _gpt_oss,
    OUR_METHOD: _ours,
}


def method_of(config: Any) -> Any:
    config = _plain_data(config)
    method = config.get("quant_method") or config.get("packed_by")
    return getattr(method, "value", method)


def read(config: Any) -> list[Finding]:
    """What a `quantization_config` says, each thing once."""
    try:
        return list(dict.fromkeys(_READERS.get(method_of(config), _unknown)(_plain_data(config))))
    except (AttributeError, TypeError) as error:
        return [Finding(defect=f"is not laid out as its writer's are ({error})")]


def check(configs: list[Any], product: Product) -> list[str]:
    """Raises where packed layers would give garbage. Returns the warnings for where they would only differ."""
    findings = dict.fromkeys(finding for config in configs for finding in read(config))
    subject = "the model's quantization_config"
    if steps := [finding.step for finding in findings if finding.step]:
        raise ValueError(
            f"{subject} names {' and '.join(steps)}, which these layers don't apply; expected a checkpoint that needs "
            "only its weights"
        )
    if defects := [finding.defect for finding in findings if finding.defect]:
        raise ValueError(f"{subject} {defects[0]}")
    notes = [f"{subject} {finding.caveat}" for finding in findings if finding.caveat]
    wanted = {finding.inputs for finding in findings if finding.inputs}
    if (matching := set(map(_product_for, wanted))) - {product}:
        only = matching.pop() if len(matching) == 1 else None
        notes.append(
            f"{subject} has activations that are {' or '.join(sorted(wanted))}, but here they are {_INPUTS[product]}, "
            "so results will differ from its writer's" + (f". Pass {only}" if only else "")
        )
    return notes
