"""The names of a checkpoint's tensors, and what its writer says in its config. Nothing here holds a module.

Each writer has a file with one function, `read(config)`, which yields the records of `findings.py`. To know another
writer, add its file to `_WRITERS`. `recipe.py` acts on what they find.
"""

import re
from typing import Any

from . import auto_round, compressed_tensors, fp8, gpt_oss, mlx, modelopt, own, quark, torchao
from .findings import UNQUANTISED, Finding, Remark, Scheme, calibrated, unquantised_cache

_WRITERS = {
    each.METHOD: each for each in (auto_round, compressed_tensors, fp8, gpt_oss, mlx, modelopt, own, quark, torchao)
}
_NAMELESS = mlx, modelopt  # their configs may have no `quant_method`
# These go by an entry's name, under any writer. One that applies such an entry pops it from the config that it reads.
_CHANGES_ARITHMETIC = re.compile("rotation|hadamard|spinquant|transform_|sparsity|smooth")
_QUANTISES_CACHE = re.compile("kv_cache_(scheme|quant_config)|softmax_quant_spec|static_(kv|attention)_dtype")


def entries_of(config: Any) -> dict[str, Any]:
    """A copy. transformers' `from_pretrained` leaves an object where `from_config` leaves a dict."""
    return {**(config.to_dict() if hasattr(config, "to_dict") else config)}


def method_of(config: Any) -> Any:
    method = (entries := entries_of(config)).get("quant_method") or entries.get("packed_by")
    return getattr(method, "value", method) or next((w.METHOD for w in _NAMELESS if w.is_writer_of(entries)), None)


def read(config: Any) -> list[Finding]:
    """What a `quantization_config` says."""
    try:
        entries, method = entries_of(config), method_of(config)
        unknown = Remark(omission=f"has the unknown quant_method {method!r}, whose settings are not applied")
        findings = list(_WRITERS[method].read(entries)) if method in _WRITERS else [unknown]
        findings += [Remark(spare=pattern) for pattern in entries.get(own.UNUSED) or ()]
    except (AttributeError, KeyError, TypeError) as error:
        return [Remark(defect=f"is not laid out as its writer's are ({error!r})")]
    findings += [Remark(step=key) for key, value in entries.items() if value and _CHANGES_ARITHMETIC.search(key)]
    findings += [unquantised_cache(key) for key, value in entries.items() if value and _QUANTISES_CACHE.fullmatch(key)]
    # W4A8 finds each row's factor anew, which is at least as exact as a calibrated one.
    quantises = any(isinstance(finding, Scheme) and finding.inputs != UNQUANTISED for finding in findings)
    return findings + [Remark(spare=calibrated("input"))] * (quantises or method not in _WRITERS)
