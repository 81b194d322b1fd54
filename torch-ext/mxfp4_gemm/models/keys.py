"""Finds a checkpoint's keys their place in a model whose modules have other names."""

import re
from collections.abc import Container

# Each is taken only where it leads further into the model.
_ALIASES = {
    re.compile(r"\.block_sparse_moe\."): ".mlp.",  # Mixtral and its kin
    re.compile(r"\.switch_mlp\."): ".experts.",  # MLX
    re.compile(r"\.moe\.(experts\.)?(?=(\d+\.)?(gate|up|down)_proj\.)"): ".mlp.experts.",  # Step
    re.compile(r"(?=\.(gate|up)_proj\.)"): ".gate_up_proj",  # the two parts of one linear layer, as in MiniMax-M3
}


def owner(key: str, modules: Container[str]) -> str:
    """The innermost module on a key's path. For one expert's matrix, that is the whole layer of experts."""
    while key not in modules:
        key = key.rpartition(".")[0]
    return key


def placed(key: str, modules: Container[str]) -> str:
    for pattern, alias in _ALIASES.items():
        if pattern.search(key):
            forms = key, pattern.sub(alias, key, count=1)
            key = max(forms, key=lambda form: owner(form, modules).count("."))
    return key
