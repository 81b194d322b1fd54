"""What a model's published checkpoints call its tensors, which the package asks when it saves one."""

from collections.abc import Collection, Iterable
from typing import Any

from . import compat

# What one expert's share of each stack may be called.
_PARTS = {
    "gate_up_proj": (["gate_proj", "up_proj"], ["w1", "w3"]),
    "up_proj": (["up_proj"],),
    "down_proj": (["down_proj"], ["w2"]),
}


class Names:
    def __init__(self, model: Any, transposed: Collection[str]) -> None:
        """`transposed` names the layers that were `Conv1D`."""
        self._model, self._transposed, self._forwards = model, transposed, compat.usual_conversions(model)
        self._backwards = [each.reverse_transform() for each in reversed(self._forwards)]
        self._rebuilt = compat.rebuilt_for_compressed_tensors(model)
        stacks = (key for key, tensor in model.named_parameters() if tensor.dim() == 3 and key.endswith(".down_proj"))
        self.splits_float_experts = any(compat.is_converted(key, self._backwards) for key in stacks)

    def _loaded_as(self, name: str) -> str:
        """The tensor that transformers would make of a saved matrix."""
        (stored,) = compat.renamed([f"{name}.weight"], self._backwards).values()
        return compat.converted(stored, self._forwards)

    def parts(self, layer: str, matrix: str) -> list[str]:
        """The matrices of one expert that transformers joins into a stack, if there are any."""
        stack = {f"{layer}.{matrix}"}
        return next(
            (parts for parts in _PARTS[matrix] if {self._loaded_as(f"{layer}.0.{p}") for p in parts} == stack), []
        )

    def obstacle(self, layer: str, stacks: Collection[str]) -> str | None:
        """Why compressed-tensors can't hold a packed layer, which has these `stacks` if it is one of experts."""
        if self._model.config.model_type == "gpt_oss":
            return "others read a gpt-oss only with all its experts packed, weight-only, and nothing else"
        if self._rebuilt:
            return f"transformers would expect other tensors for {self._rebuilt[0]}"
        if layer in self._transposed:
            return f"{layer} was a Conv1D"
        if not all(self.parts(layer, matrix) for matrix in stacks):
            return f"transformers can't read {layer} one by one"
        if not stacks and compat.is_converted(f"{layer}.weight", self._backwards):
            return f"this model's checkpoints have {layer} split, joined or reordered"
        return None

    def aliases(self, names: Iterable[str]) -> list[str]:
        """transformers looks for a module by its name in the class that it builds, and vLLM by the checkpoint's."""
        pairs = compat.renamed((f"{name}.weight" for name in names), self._backwards).items()
        prefix = f"{self._model.base_model_prefix}."
        is_base = self._model.base_model is self._model
        forms = (
            form
            for own, stored in pairs
            for form in (own, stored, prefix + own if is_base else own.removeprefix(prefix))
        )
        return list(dict.fromkeys(form.removesuffix(".weight") for form in forms))

    def stored(self, state: dict[str, Any]) -> dict[str, Any]:
        return compat.reverted(self._model, state, self._forwards)
