"""Finds where a checkpoint and the class that opens it differ by design: heads, and what the class passes over."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from . import compat

_POOLER = "pooler"  # a base model has one only under some heads


class Unused(NamedTuple):
    """Keys of a checkpoint, each with its renamed form."""

    kept: dict[str, str]  # for the next save: what the class says to pass over, and a head beside a base model
    dropped: dict[str, str]  # the head of another task


def _task(class_name: str) -> str:
    """Such as "CausalLM". A checkpoint's own code may name the rest of the class otherwise than transformers does."""
    return re.sub(r".*For(?=[A-Z])", "", class_name)


def has_another_head(model: Any) -> bool:
    """Whether the checkpoint was saved for another task than this class's, which has a head."""
    tasks = {_task(name) for name in model.config.architectures or ()}
    return bool(tasks) and model.base_model is not model and _task(type(model).__name__) not in tasks


def in_head(model: Any, keys: Iterable[str]) -> set[str]:
    """Those of a model's keys that belong to its task."""
    base = f"{model.base_model_prefix}."
    heads = {key for key in keys if not key.startswith(base) or key.startswith(f"{base}{_POOLER}.")}
    return heads if model.base_model is not model else set()


def unused(library: compat.Transformers, model: Any, tensors: dict[str, Any], conversions: list[Any]) -> Unused:
    targets, state = library.renamed(tensors, conversions, model), model.state_dict()
    layers = {key.rpartition(".")[0] for key, tensor in model.named_parameters() if tensor.dim() > 1}
    loose = {
        key: target
        for key, target in targets.items()
        if key not in state
        and target not in state
        and not any(_is_within(form, layers) for form in forms_of(model, target))
    }
    reported = compat.unexpected(model, loose.values())
    parts = {model.base_model_prefix, *(key.partition(".")[0] for key in model.base_model.state_dict())}
    heads = {key for key in reported if key.partition(".")[0] not in parts or _POOLER in key.split(".")[:2]}
    is_base, has_another = model.base_model is model, has_another_head(model)
    return Unused(
        kept={key: new for key, new in loose.items() if new not in reported or (is_base and new in heads)},
        dropped={key: new for key, new in loose.items() if has_another and new in heads},
    )


def forms_of(model: Any, key: str) -> tuple[str, ...]:
    """A checkpoint may be that of the base model, or of one with a head."""
    prefix = f"{model.base_model_prefix}."
    return key, prefix + key, key.removeprefix(prefix)


def _is_within(key: str, modules: set[str]) -> bool:
    while key := key.rpartition(".")[0]:
        if key in modules:
            return True
    return False
