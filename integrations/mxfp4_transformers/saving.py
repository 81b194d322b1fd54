"""Turns a packed model into the tensors and config of a published format: gpt-oss's, or else compressed-tensors'."""

import itertools
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from typing import Any

from torch import nn
from transformers.core_model_loading import WeightConverter

import mxfp4_gemm as mx

from . import compat, compressed

Tensors = dict[str, Any]
_GPT_OSS_FLOATS = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
# What one expert's share of each stack is called, unless the model's first checkpoint had its own names.
_PARTS = {"gate_up_proj": ["gate_proj", "up_proj"], "up_proj": ["up_proj"], "down_proj": ["down_proj"]}
_OLDER_PARTS = {"gate_up_proj": ["w1", "w3"], "down_proj": ["w2"]}
_WAY_OUT = "torch.save(model.state_dict(), path) keeps everything, for mxfp4_gemm.load_quantized"


def configs_of(config: Any) -> Iterator[Any]:
    """A config, and those of its model's parts."""
    yield config
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            yield from configs_of(part)


def _to_host(module: nn.Module, state: Tensors, prefix: str, metadata: Any) -> None:
    """A packed layer's state is a copy, and the GPU may have no room for those of all layers."""
    state.update({key: value.cpu() for key, value in state.items() if key.startswith(prefix)})


class Saving:
    """Raises if no published format says what the model does. `transposed` names layers that were `Conv1D`."""

    def __init__(self, model: Any, transposed: Collection[str]) -> None:
        self._model, self._conversions = model, compat.usual_conversions(model)
        self._layers = {name: module for name, module in model.named_modules() if hasattr(module, "input_rounding")}
        for name, layer in self._layers.items():
            if layer.input_rounding != "even":
                reason = (
                    f"quantises its input with {layer.input_rounding!r} rounding, and compressed-tensors only 'even'"
                )
            elif name in transposed:
                reason = "was a Conv1D, which compressed-tensors can't hold"
            elif name.endswith(".base_layer"):
                reason = "is inside an adapter: save the model that peft returned, or unload that"
            else:
                continue
            raise ValueError(f"this model can't be saved in a format that others read: {name} {reason}. {_WAY_OUT}")

    def _is_gpt_oss(self) -> bool:
        config, layers = self._model.config, self._layers.values()
        as_published = all(isinstance(layer, mx.Experts) and layer.quantize_input is False for layer in layers)
        return config.model_type == "gpt_oss" and as_published and len(layers) == config.num_hidden_layers

    def _state(self) -> Tensors:
        with ExitStack() as hooks:
            for layer in self._layers.values():
                hooks.enter_context(layer.register_state_dict_post_hook(_to_host))
            return dict(self._model.state_dict())

    def _parts(self, matrix: str) -> list[str]:
        patterns = [pattern for each in self._conversions for pattern in each.source_patterns]
        return (_OLDER_PARTS if any("*.w2." in pattern for pattern in patterns) else _PARTS)[matrix]

    def _matrices(self, name: str, layer: Any, state: Tensors) -> Iterator[compressed.Matrix]:
        """Takes a layer's tensors out of `state`."""

        def taken(stem: str, data: str, scales: str) -> Tensors:
            keys = {"data": data, "scales": scales, "bias": "bias", "rotation": "input_rotation"}
            return {field: state.pop(stem + key, None) for field, key in keys.items()}

        if isinstance(layer, mx.Linear):
            yield compressed.Matrix(
                name=name, product=layer.quantize_input, **taken(f"{name}.", "weight", "weight_scale")
            )
        for matrix in (matrix for matrix in _PARTS if f"{name}.{matrix}_blocks" in state):
            stack, parts = taken(f"{name}.{matrix}_", "blocks", "scales"), self._parts(matrix)
            stack["data"], count = stack["data"].flatten(-2), len(parts)
            for expert, index in itertools.product(range(len(stack["data"])), range(count)):
                own = {
                    field: (
                        rows[expert, index::count] if layer.interleaved else rows[expert].chunk(count)[index]
                    ).clone()
                    for field, rows in stack.items()
                    if rows is not None and field != "rotation"
                }
                yield compressed.Matrix(
                    name=f"{name}.{expert}.{parts[index]}", product=layer.quantize_input, **stack | own
                )

    def _floats(self) -> Iterator[str]:
        """Whatever a reader might take for a linear layer. vLLM's routers are, though transformers' are not."""
        for name, module in self._model.named_modules():
            ranks = {key: each.dim() for key, each in module.named_parameters(recurse=False)}
            if ranks.get("weight") == 2 and not isinstance(module, nn.Embedding):
                yield name
            elif ranks.get("down_proj") == 3:
                yield f"{name}.*"

    def _aliases(self, names: list[str]) -> dict[str, list[str]]:
        """transformers' reader looks for a module by the model's name, and vLLM's by the checkpoint's."""
        backwards = [each.reverse_transform() for each in reversed(self._conversions)]
        stored = compat.renamed((f"{name}.weight" for name in names), backwards)
        forms = {name: dict.fromkeys([name, stored[f"{name}.weight"].removesuffix(".weight")]) for name in names}
        return {
            name: [f"re:{re.escape(form[:-1])}" if form.endswith("*") else form for form in forms[name]]
            for name in names
        }

    def start(self) -> Tensors:
        """The tensors to write. The model's config now describes them, and transformers will rename them."""
        state, packed = self._state(), dict[str, Any]()
        if self._is_gpt_oss():
            config = {"quant_method": "mxfp4", "modules_to_not_convert": _GPT_OSS_FLOATS}
        else:
            matrices = [each for name, layer in self._layers.items() for each in self._matrices(name, layer, state)]
            floats = list(self._floats())
            packed, config = compressed.write(
                matrices, floats, self._aliases(floats + [each.name for each in matrices])
            )

        def changes_packed(conversion: Any) -> bool:
            """It would merge or permute them, so they keep the model's own names."""
            undo = conversion.reverse_transform()
            return isinstance(conversion, WeightConverter) and any(undo.rename_source_key(key)[1] for key in packed)

        compat.save_through(self._model, [each for each in self._conversions if not changes_packed(each)])
        for part in configs_of(self._model.config):
            vars(part).pop("quantization_config", None)
        self._model.config.quantization_config = config
        return state | packed
