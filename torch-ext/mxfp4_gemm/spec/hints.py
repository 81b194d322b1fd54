"""aiter's `config` dict: checked, and held as integers so that it can be hashed and passed to an op."""

from collections.abc import Mapping
from typing import Any

from ..formats.sizes import cdiv, round_up
from . import checks

KEYS = (
    "BLOCK_SIZE_M",
    "BLOCK_SIZE_N",
    "BLOCK_SIZE_K",
    "GROUP_SIZE_M",
    "NUM_KSPLIT",
    "SPLITK_BLOCK_SIZE",
    "num_warps",
    "num_stages",
    "waves_per_eu",
    "matrix_instr_nonkdim",
    "cache_modifier",
    "kpack",
    "NUM_BUFFERS",
)
CACHE_MODIFIERS = ("", ".ca", ".cg", ".cs", ".cv", ".wb", ".wt")
UNSET = -1
SPLIT_GRANULE = 512  # a split that NUM_KSPLIT forces cuts K at multiples of this, on every backend


def encode(config: Mapping[str, Any] | None) -> tuple[int, ...]:
    """One integer for each of `KEYS`, or nothing at all for no hints."""
    if config is None:
        return ()
    if not isinstance(config, Mapping):
        raise TypeError(f"config is {type(config).__name__}; expected a dict or None")
    codes = [UNSET] * len(KEYS)
    for key, value in config.items():
        checks.choice("a key of config", key, KEYS)
        if value is None:
            continue
        if key == "cache_modifier":
            checks.choice("config['cache_modifier']", value, CACHE_MODIFIERS)
            value = CACHE_MODIFIERS.index(value)
        elif not isinstance(value, int):
            raise TypeError(f"config[{key!r}] is {value!r}; expected an int")
        elif value < (least := 1 if key == "NUM_KSPLIT" else 0):
            raise ValueError(f"config[{key!r}] is {value}; expected at least {least}")
        codes[KEYS.index(key)] = value
    return tuple(codes)


def decode(codes: tuple[int, ...]) -> dict[str, Any]:
    return {
        key: CACHE_MODIFIERS[code] if key == "cache_modifier" else code
        for key, code in zip(KEYS, codes, strict=False)
        if code != UNSET
    }


def forced_span(k: int, codes: tuple[int, ...]) -> int | None:
    """How much of K each split must cover under `NUM_KSPLIT`, the one hint that binds. None if it is not given."""
    count = codes[KEYS.index("NUM_KSPLIT")] if codes else UNSET
    if count == UNSET:
        return None
    return k if count == 1 or k < 2 * SPLIT_GRANULE else round_up(cdiv(k, count), SPLIT_GRANULE)
