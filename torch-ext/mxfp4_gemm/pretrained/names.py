"""What a model's published checkpoints call its tensors, which the package asks when it saves one."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from .compat import Transformers

# What one expert's share of each stack may be called.
_PARTS = {
    "gate_up_proj": (["gate_proj", "up_proj"], ["w1", "w3"]),
    "up_proj": (["up_proj"],),
    "down_proj": (["down_proj"], ["w2"]),
}


class Names:
    def __init__(self, library: Transformers, model: Any, transposed: Collection[str]) -> None:
        """`transposed` names the layers that were `Conv1D`."""
        self._library, self._model, self._transposed = library, model, transposed
        self._forwards = library.usual_conversions(model)
        self._backwards = [each.reverse_transform() for each in reversed(self._forwards)]
        self._rebuilt = library.rebuilt_for_compressed_tensors(model)
        stacks = (key for key, tensor in model.named_parameters() if tensor.dim() == 3 and key.endswith(".down_proj"))
        self.splits_float_experts = any(library.is_converted(key, self._backwards) for key in stacks)

    def _loaded_as(self, name: str) -> str:
        """The tensor that transformers would make of a saved matrix."""
        (stored,) = self._library.renamed([f"{name}.weight"], self._backwards).values()
        return self._library.converted(stored, self._forwards)

    def parts(self, layer: str, matrix: str) -> list[str]:
        """The matrices of one expert that transformers joins into a stack, if there are any."""
        stack = {f"{layer}.{matrix}"}
        return next(
            (parts for parts in _PARTS[matrix] if {self._loaded_as(f"{layer}.0.{p}") for p in parts} == stack), []
        )

    def obstacles(self, name: str, layer: Any, stacks: Collection[str]) -> Iterator[str]:
        """Why compressed-tensors can't hold a packed layer, which has these `stacks` if it is one of experts."""
        if self._model.config.model_type == "gpt_oss":
            yield "others read a gpt-oss only with all its experts packed, weight-only, and nothing else"
        for other in self._rebuilt:
            yield f"transformers would expect other tensors for {other}"
        if name in self._transposed:
            yield f"{name} was a Conv1D"
        if not all(self.parts(name, stack) and getattr(layer, f"{stack}_bias") is None for stack in stacks):
            yield f"transformers can't read {name} one by one"
        if not stacks and self._library.is_converted(f"{name}.weight", self._backwards):
            yield f"this model's checkpoints have {name} split, joined or reordered"

    def targets(self, names: Iterable[str]) -> list[str]:
        """transformers looks for a module by its name in the class that it builds, and vLLM by the checkpoint's."""
        prefix, is_base = f"{self._model.base_model_prefix}.", self._model.base_model is self._model
        forms = dict.fromkeys(
            form.removesuffix(".weight")
            for own, stored in self._library.renamed((f"{name}.weight" for name in names), self._backwards).items()
            for form in (own, stored, prefix + own if is_base else own.removeprefix(prefix))
        )
        return [f"re:{re.escape(form[:-1])}" if form.endswith("*") else form for form in forms]

    def float_targets(self) -> list[str]:
        """For whatever a reader might take for a linear layer. vLLM's routers are, though transformers' are not."""
        names = []
        for key, tensor in (
            *self._model.named_parameters(remove_duplicate=False),
            *self._model._unused_tensors.items(),
        ):
            name, _, last = key.rpartition(".")
            if (last, tensor.dim()) in (("weight", 2), ("down_proj", 3)):
                names.append(name if last == "weight" else f"{name}.*")
        return self.targets(names)

    def stored(self, state: dict[str, Any]) -> dict[str, Any]:
        return self._library.reverted(self._model, state, self._forwards)
