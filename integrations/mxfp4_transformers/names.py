"""What a model's published checkpoints call its tensors, which the package asks when it saves one."""

from collections.abc import Collection, Iterable
from typing import Any

from transformers.core_model_loading import WeightConverter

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
        self._model, self.transposed, self._conversions = model, transposed, compat.usual_conversions(model)
        self._backwards = [each.reverse_transform() for each in reversed(self._conversions)]

    def parts(self, layer: str, matrix: str) -> list[str]:
        """The matrices of one expert that transformers joins into a stack."""
        patterns = [pattern for each in self._conversions for pattern in each.source_patterns]
        return _PARTS[matrix][-any("*.w2." in pattern for pattern in patterns)]

    def aliases(self, names: Iterable[str]) -> list[str]:
        """transformers' reader looks for a module by the model's name, and vLLM's by the checkpoint's."""
        pairs = compat.renamed((f"{name}.weight" for name in names), self._backwards).items()
        return list(dict.fromkeys(key.removesuffix(".weight") for pair in pairs for key in pair))

    def stored(self, floats: dict[str, Any], packed: dict[str, Any]) -> dict[str, Any]:
        """Both, as the checkpoint has them."""

        def changes_packed(conversion: Any) -> bool:
            """It would merge or permute them, so they keep the model's own names."""
            undo = conversion.reverse_transform()
            return isinstance(conversion, WeightConverter) and any(undo.rename_source_key(key)[1] for key in packed)

        return compat.reverted(self._model, floats | packed, [c for c in self._conversions if not changes_packed(c)])
