"""A checkpoint's tensors that its model has no place for and does not need. The model keeps them for its next save."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from ..checkpoints import entries_of, own, read
from ..checkpoints.findings import Remark
from .replace import Layer

_CACHE_SCHEME, _CACHE_SCALES = "kv_cache_scheme", (".q_scale", ".k_scale", ".v_scale")


def find(
    model: nn.Module, layers: list[Layer], stored_keys: Mapping[str, str], configs: list[Any]
) -> tuple[set[str], dict[str, Any]]:
    """Their keys in the checkpoint, and the entries that a saved config needs for them.

    They are what the model's class passes over, such as a head for more tokens, and what the config calibrated.
    """
    names = {name for layer in layers for name in layer.names}
    held = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    loose = [key for key in stored_keys if key not in held]
    spare = {each.spare for config in configs for each in read(config) if type(each) is Remark}
    calibrated = {key: pattern for pattern in filter(None, spare) for key in filter(re.compile(pattern).search, loose)}
    ignored = (
        key
        for pattern in getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
        for key in filter(re.compile(pattern).search, loose)
        if names.isdisjoint(itertools.accumulate(key.split("."), "{}.{}".format))
    )
    scheme = next(filter(None, (entries_of(config).get(_CACHE_SCHEME) for config in configs)), None)
    unexplained = {pattern for key, pattern in calibrated.items() if not (scheme and key.endswith(_CACHE_SCALES))}
    entries = {_CACHE_SCHEME: calibrated and scheme, own.UNUSED: sorted(unexplained)}
    return {stored_keys[key] for key in (*calibrated, *ignored)}, {
        key: value for key, value in entries.items() if value
    }
