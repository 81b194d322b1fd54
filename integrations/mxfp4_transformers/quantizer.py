"""What transformers calls while it loads and saves a model."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import mxfp4_gemm as mx

from . import compat, files
from .names import Names
from .opening import Opening
from .quantizing import Quantizing
from .unused import unused

METHOD = "mxfp4-gemm"
_BYTES_PER_WEIGHT = 17 / 32
_CONFIG_KEYS = "quantization_config", "compression_config"
_FOR_FLOATS = "rounding", "skip", "rotation"


def _configs_of(config: Any) -> Iterator[Any]:
    """A config, and those of its model's parts."""
    yield config
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            yield from _configs_of(part)


def _check_not_distributed(config: Any) -> None:
    """transformers would shard or route around layers that are not packed yet."""
    plan = getattr(config, "distributed_config", None) or {}
    entries = plan if isinstance(plan, dict) else vars(plan)
    if sizes := [f"{key}={value}" for key, value in entries.items() if key.endswith("_size") and (value or 1) > 1]:
        raise ValueError(
            f"distributed_config or tp_plan asks for {', '.join(sizes)}, and packed layers can't follow transformers' "
            "tensor, expert, pipeline or sharded data parallelism; expected a device_map. vLLM shards them"
        )


@register_quantization_config(METHOD)
class Mxfp4GemmConfig(QuantizationConfigMixin):
    """A `quantization_config` for `from_pretrained`. Its arguments are `mxfp4_gemm.quantize_model`'s.

    `quantize_input=None` follows an MXFP4 checkpoint's config, and is weight-only for a float one. `rounding`, `skip`
    and `rotation` are for a float one.
    """

    stated: Any = None  # the checkpoint's own `quantization_config`

    def __init__(
        self,
        quantize_input: bool | str | None = None,
        *,
        rounding: str = "even",
        skip: Iterable[str] | None = None,
        input_rounding: str = "even",
        rotation: int | None = None,
    ) -> None:
        self.quant_method, self.quantize_input, self.input_rounding = METHOD, quantize_input, input_rounding
        self.rounding, self.rotation = rounding, rotation
        self.skip = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else skip
        mx.quantize_model(nn.Sequential(), **self.options(float_model=True))  # which checks them

    def options(self, float_model: bool = False) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("rounding", "skip", "input_rounding", "rotation")}
        return options | {
            "quantize_input": False if float_model and self.quantize_input is None else self.quantize_input
        }

    def taking(self, config: Any) -> "Mxfp4GemmConfig":
        """A copy, with what the checkpoint's writer says. That leaves `config`, or transformers would act on it."""
        choices = copy.copy(self)
        stated = [vars(part).pop(key, None) for part in _configs_of(config) for key in _CONFIG_KEYS]
        choices.stated = next(filter(None, stated), self.stated)
        return choices

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> "Mxfp4GemmConfig":
        """transformers calls this for a checkpoint that `quantize_model` has packed."""
        config = cls()
        config.stated = dict(config_dict)
        return config


compat.before_choosing_a_quantizer(Mxfp4GemmConfig, Mxfp4GemmConfig.taking)


@register_quantizer(METHOD)
class Mxfp4GemmQuantizer(HfQuantizer):
    """A loaded model's `hf_quantizer`."""

    is_trainable = is_compileable = True
    _job: Any = None  # while the model loads
    _loading: Any = None  # the model and its checkpoint's tensors, until their names are known

    def validate_environment(self, *arguments: Any, device_map: Any = None, **options: Any) -> None:
        places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                f"the device_map offloads to {'disk' if 'disk' in places else 'the CPU'}, which packed layers can't "
                "follow; expected the whole model on GPUs, or on the CPU. With 'auto', the model does not fit"
            )

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **options: Any) -> None:
        choices, usual = self.quantization_config, Mxfp4GemmConfig()
        _check_not_distributed(model.config)
        with torch.device("cpu"):
            tensors = files.read(checkpoint_files or ())
            # Version 1.0 saved no config.
            self.pre_quantized = bool(mx.read_weights(tensors))
        if choices.stated and not self.pre_quantized:
            method = dict(choices.stated).get("quant_method")
            raise ValueError(
                f"{model.name_or_path} was quantised by {method!r}, but holds no MXFP4 weight; expected an MXFP4 "
                "checkpoint or a float one"
            )
        chosen = [name for name in _FOR_FLOATS if getattr(choices, name) != getattr(usual, name)]
        if chosen and self.pre_quantized:
            raise ValueError(
                f"{model.name_or_path} is MXFP4 already, so {' and '.join(chosen)} would have no effect; expected "
                "a float checkpoint, or none of rounding, skip and rotation"
            )
        self._job = Opening(model, tensors, choices) if self.pre_quantized else Quantizing(model, choices)
        self._shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        self._loading = model, tensors
        compat.when_loaded(model, lambda report: self._finish(model, report))

    def update_weight_conversions(self, conversions: list[Any], *arguments: Any) -> list[Any]:
        """transformers asks again when it loads an adapter."""
        if self._loading:
            (model, tensors), self._loading = self._loading, None
            found = unused(model, tensors, conversions)
            self._unused, self._passed_over = {key: tensors.pop(key) for key in found}, set(found.values())
            if isinstance(self._job, Opening):
                # Our own keys are converted already, and a rule may match them all the same.
                stated = dict(self.quantization_config.stated or {})
                if METHOD in (stated.get("quant_method"), stated.get("packed_by")) and self._job.has_the_models_names():
                    conversions = []
                self._job.set_aside(conversions)
        return conversions

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return isinstance(self._job, Quantizing) and param_name in self._job.waiting

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        return _BYTES_PER_WEIGHT if self.param_needs_quantization(model, param_name) else param.element_size()

    def get_quantize_ops(self) -> Any:
        return self._job

    def _finish(self, model: Any, report: Any) -> None:
        """transformers only logs what it could not load. Here that is an error."""
        job, self._job = self._job, None
        if report.conversion_errors:
            return  # transformers raises these itself
        missing, unexpected = sorted(report.missing_keys), sorted(set(report.unexpected_keys) - self._passed_over)
        # Some releases compare no shapes when there is a quantiser.
        floats = itertools.chain(model.named_parameters(), model.named_buffers())
        shapes = {key: tensor.shape for key, tensor in floats if tensor.is_floating_point()}
        shapes |= {key: shape for key, shape, _ in report.mismatched_keys}
        for keys in (report.missing_keys, report.unexpected_keys, report.mismatched_keys):
            keys.clear()
        try:
            for key, shape in shapes.items():
                if shape != (expected := self._shapes.get(key, shape)):
                    raise ValueError(f"{key} has shape {tuple(shape)}; expected {tuple(expected)}, as in the model")
            job.finish(missing, unexpected)
        except ValueError as error:
            raise ValueError(f"in {model.name_or_path}: {str(error).replace('state_dict', 'the checkpoint')}") from None
        # They stay in their mapped files, as such a head may be larger than the host's memory.
        model._unused_tensors, self._unused = model._unused_tensors | self._unused, {}
        self._transposed, self._record = job.transposed, model.config.quantization_config

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        model.config.quantization_config = self._record
        return model

    def is_serializable(self, *arguments: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *arguments: Any) -> tuple[None, dict[str, str]]:
        if not isinstance(model, mx.PackedModel):
            raise TypeError("this model is from an older pickle: call mxfp4_gemm.quantize_model(model, skip='*') first")
        return None, {}

    def checkpoint_names(self, model: Any) -> Names:
        return Names(model, self._transposed)
