"""Finds the tensors of a checkpoint that the class which opens it has no use for."""

from typing import Any

from . import compat


def unused(model: Any, tensors: dict[str, Any], conversions: list[Any]) -> dict[str, str]:
    """What the class says to pass over, and a head beside a base model. Each key comes with its renamed form."""
    targets, state = compat.renamed(tensors, conversions, model), model.state_dict()
    layers = {key.rpartition(".")[0] for key, tensor in model.named_parameters() if tensor.dim() > 1}
    loose = {
        key: target
        for key, target in targets.items()
        if not {key, target} & state.keys() and not any(_is_within(form, layers) for form in forms_of(model, target))
    }
    reported = compat.unexpected(model, loose.values())
    parts = {model.base_model_prefix, *(key.partition(".")[0] for key in state)}
    heads = {key for key in reported if model.base_model is model and key.partition(".")[0] not in parts}
    return {key: target for key, target in loose.items() if target not in reported or target in heads}


def forms_of(model: Any, key: str) -> tuple[str, ...]:
    """A checkpoint may be that of the base model, or of one with a head."""
    prefix = f"{model.base_model_prefix}."
    return key, prefix + key, key.removeprefix(prefix)


def _is_within(key: str, modules: set[str]) -> bool:
    while key := key.rpartition(".")[0]:
        if key in modules:
            return True
    return False
