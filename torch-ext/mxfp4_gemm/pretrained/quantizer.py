"""What transformers calls while it loads and saves a model."""

import itertools
import re
import sys
from typing import Any

import torch

from ..checkpoints import method_of, mlx, modelopt
from ..checkpoints.own import METHOD
from ..checkpoints.tensors import read_weights
from ..models import record
from ..models.saving import PackedModel
from . import compat, files, origin
from .names import Names
from .opening import Opening
from .quantizing import Quantizing
from .summary import summary
from .unused import has_another_head, in_head, unused

_BYTES_PER_WEIGHT = 17 / 32


def _check_not_distributed(config: Any) -> None:
    """transformers would shard or route around layers that are not packed yet."""
    plan = getattr(config, "distributed_config", None) or {}
    entries = plan if isinstance(plan, dict) else vars(plan)
    if sizes := [f"{key}={value}" for key, value in entries.items() if key.endswith("_size") and (value or 1) > 1]:
        raise ValueError(
            f"distributed_config or tp_plan asks for {', '.join(sizes)}, and packed layers can't follow transformers' "
            "tensor, expert, pipeline or sharded data parallelism; expected a device_map. vLLM shards them"
        )


class Quantizer:
    """A class with this base, and then transformers' `HfQuantizer`, is that of a loaded model's `hf_quantizer`."""

    library: compat.Transformers
    quantization_config: Any  # the `Choices`
    is_trainable = is_compileable = True
    _job: Any = None  # while the model loads
    _origin: origin.Origin | None = None
    _loading: Any = None  # the model and its checkpoint's tensors, until their names are known

    def validate_environment(self, *arguments: Any, device_map: Any = None, **options: Any) -> None:
        places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                f"the device_map offloads to {'disk' if 'disk' in places else 'the CPU'}, which packed layers can't "
                "follow; expected the whole model on GPUs, or on the CPU. With 'auto', the model does not fit"
            )

    def update_device_map(self, device_map: Any) -> Any:
        return {"": torch.device(device)} if (device := self.quantization_config.device) else device_map

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **options: Any) -> None:
        choices, library = self.quantization_config, self.library
        _check_not_distributed(model.config)
        for config in record.configs(model)[1:]:  # a module's own copy would keep the choices as its format
            vars(config).pop("quantization_config", None)
        with torch.device("cpu"):
            tensors = files.read(library, checkpoint_files or ())
            # Version 1.0 saved no config.
            self.pre_quantized = bool(read_weights(tensors))
        self._files = files.configs_beside(checkpoint_files or ())
        choices.stated = choices.stated or self._files.get(modelopt.FILE)
        if choices.stated and not self.pre_quantized:
            method = method_of(choices.stated)
            raise ValueError(
                f"{model.name_or_path} was quantised by {method!r}, but holds no MXFP4 weight; expected an MXFP4 "
                "checkpoint or a float one"
            )
        if self.pre_quantized and (chosen := choices.made_for_floats()):
            raise ValueError(
                f"{model.name_or_path} is MXFP4 already, so {' and '.join(chosen)} would have no effect; expected "
                "a float checkpoint, or none of rounding, skip and rotation"
            )
        self._job = Opening(library, model, tensors, choices) if self.pre_quantized else Quantizing(model, choices)
        self._shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        self._transposed = {name for name, module in model.named_modules() if type(module).__name__ == "Conv1D"}
        self._loading = model, tensors
        compat.when_loaded(model, lambda report: self._finish(model, report))

    def update_weight_conversions(self, conversions: list[Any], *arguments: Any) -> list[Any]:
        """transformers asks again when it loads an adapter."""
        if self._loading:
            (model, tensors), self._loading = self._loading, None
            kept, dropped = unused(self.library, model, tensors, conversions)
            self._unused, self._passed_over = {key: tensors.pop(key) for key in kept}, {*(kept | dropped).values()}
            for key in dropped:
                del tensors[key]
            if isinstance(self._job, Opening):
                # Our own keys are converted already, and a rule may match them all the same.
                stated = dict(self.quantization_config.stated or {})
                if METHOD in (stated.get("quant_method"), stated.get("packed_by")) and self._job.has_the_models_names():
                    conversions = []
                self._job.set_aside(conversions)
            else:
                self._job.go_before(conversions)
        return conversions

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return isinstance(self._job, Quantizing) and param_name in self._job.waiting

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        return _BYTES_PER_WEIGHT if self.param_needs_quantization(model, param_name) else param.element_size()

    def get_quantize_ops(self) -> Any:
        return self._job

    def _finish(self, model: Any, report: Any) -> None:
        """transformers only logs what it could not load. Here that is an error, unless it is a new head."""
        job, self._job = self._job, None
        if report.conversion_errors:
            return  # transformers raises these itself
        drawn = in_head(model, report.missing_keys) if has_another_head(model) else set()
        resized = in_head(model, (key for key, _, _ in report.mismatched_keys))  # by ignore_mismatched_sizes
        missing, unexpected = (
            sorted(report.missing_keys - drawn - resized),
            sorted(set(report.unexpected_keys) - self._passed_over),
        )
        # Some releases compare no shapes when there is a quantiser.
        floats = itertools.chain(model.named_parameters(), model.named_buffers())
        shapes = {key: tensor.shape for key, tensor in floats if tensor.is_floating_point()}
        shapes |= {key: shape for key, shape, _ in report.mismatched_keys if key not in resized}
        report.missing_keys.intersection_update(drawn)
        report.mismatched_keys.difference_update([each for each in report.mismatched_keys if each[0] not in resized])
        report.unexpected_keys.clear()
        try:
            for key, shape in shapes.items():
                if shape != (expected := self._shapes.get(key, shape)):
                    raise ValueError(f"{key} has shape {tuple(shape)}; expected {tuple(expected)}, as in the model")
            job.finish(missing, unexpected)
        except ValueError as error:
            message = re.sub(r"\bstate_dict", "the checkpoint", str(error))
            if method_of(self.quantization_config.stated or {}) == mlx.METHOD and mlx.MISFIT.search(message):
                message += f". {mlx.REARRANGED}"
            raise ValueError(f"in {model.name_or_path}: {message}") from None
        # They stay in their mapped files, as such a head may be larger than the host's memory.
        model._unused_tensors, self._unused = model._unused_tensors | self._unused, {}
        self._record = model.config.quantization_config
        if isinstance(job, Opening):
            self._origin = job.origin(self._files)

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        model.config.quantization_config = self._record
        if self.library.shows_progress():
            print(summary(model), file=sys.stderr)
        return model

    def is_serializable(self, *arguments: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *arguments: Any) -> tuple[None, dict[str, str]]:
        if not isinstance(model, PackedModel):
            raise TypeError("this model is from an older pickle: call mxfp4_gemm.quantize_model(model, skip='*') first")
        return None, {}

    def as_it_came(self, model: Any, state: dict[str, Any]) -> Any:
        """`origin.contents`, or None for a checkpoint that a usual format holds."""
        return self._origin and origin.contents(self.library, model, self._origin, self.quantization_config, state)

    def checkpoint_names(self, model: Any) -> Names:
        return Names(self.library, model, self._transposed)


def quantizer_for(library: compat.Transformers) -> type:
    """Such a class. No module holds it, so a pickle makes it again."""
    members = {"library": library, "__reduce__": lambda self: (_blank, (self.library,), vars(self))}
    return type("Mxfp4GemmQuantizer", (Quantizer, library.quantizer_class), members)


def _blank(library: compat.Transformers) -> Any:
    return object.__new__(quantizer_for(library))
