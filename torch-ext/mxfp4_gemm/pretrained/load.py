"""`from_pretrained`, which keeps transformers from handing a checkpoint to its writer's own library."""

import copy
import json
import os
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..checkpoints import method_of, modelopt
from . import compat, files, mimo
from .choices import Choices
from .diffusion import open_model
from .quantizer import quantizer_for

# These find the files, so both the config and the model need them.
_HUB_OPTIONS = (
    "cache_dir",
    "code_revision",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)
_MODEL_OPTIONS = ("dtype", "torch_dtype")
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def _one_device(device_map: Any) -> str | None:
    """The device that a `device_map` is, as transformers reads it, unless it is a real map."""
    if not isinstance(device_map, str | int | torch.device) or device_map in _STRATEGIES:
        return None
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device_map == "cuda" else str(torch.device(device_map))


def _config(library: compat.Transformers, name: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With the arguments that are not its entries."""
    options = {key: value for key, value in kwargs.items() if key != "trust_remote_code"}
    stored, rest = library.config_class.get_config_dict(name, **options)
    if not mimo.is_published(stored):
        return library.auto_config.from_pretrained(name, return_unused_kwargs=True, **kwargs)
    kind = type(library.auto_config.for_model(mimo.MODEL_TYPE))
    return kind.from_dict(mimo.translated(stored), return_unused_kwargs=True, **rest)


def _base_of(library: compat.Transformers, name: Any, hub: dict[str, Any]) -> Any:
    """The model that has the config: `name`, unless that is only an adapter. transformers then loads both."""
    options = {key: value for key, value in hub.items() if key not in ("code_revision", "trust_remote_code")}
    if Path(name, hub.get("subfolder") or "", files.CONFIG).exists():
        return name
    if not (library.has_peft() or Path(name).is_dir()) or not (found := library.find_adapter(name, **options)):
        return name
    if not library.has_peft():
        raise ImportError(f"{name} is an adapter, which needs peft; expected that to be installed")
    if not (base := json.loads(Path(found).read_text(encoding="utf-8")).get("base_model_name_or_path")):
        raise ValueError(f"the adapter {name} names no base model; expected one opened first, and then load_adapter")
    return base


def load(
    library: compat.Transformers,
    auto_class: Any,
    name: str | os.PathLike[str],
    choices: Choices,
    kwargs: dict[str, Any],
) -> Any:
    """`auto_class.from_pretrained(name, **kwargs)`, by the quantiser that is registered for these `choices`."""
    hub = {key: kwargs[key] for key in _HUB_OPTIONS if key in kwargs}
    base = _base_of(library, name, hub)
    config = kwargs.pop("config", None) or base
    if not isinstance(config, library.config_class):
        own = {key: kwargs.pop(key) for key in _MODEL_OPTIONS if key in kwargs}
        config, unused = _config(library, config, kwargs)
        kwargs = {key: value for key, value in unused.items() if key in kwargs} | hub | own
    auto_class = library.class_for(config, auto_class)
    # An Auto class may pass on only a part of the config.
    choices = choices.taking(config := copy.deepcopy(config))
    if not choices.stated or method_of(choices.stated) == modelopt.METHOD:
        compat.fetch_if_there(library, base, modelopt.FILE, hub)
    # transformers asks for accelerate with any device_map of the caller's, but uses it only for several devices.
    if not library.has_accelerate() and (device := _one_device(kwargs.get("device_map"))):
        choices.device, kwargs["device_map"] = device, None
    try:
        return auto_class.from_pretrained(name, config=config, quantization_config=choices, **kwargs)
    except json.JSONDecodeError as error:  # transformers names the file itself when it is a config
        raise OSError(f"the index of {name}'s shards is not valid JSON ({error})") from error


def from_pretrained(
    transformers: ModuleType,
    name_or_folder: str | os.PathLike[str],
    *,
    auto_class: Any = None,
    quantize_input: bool | str | None = None,
    rounding: str = "even",
    skip: Iterable[str] | None = None,
    input_rounding: str = "even",
    rotation: int | None = None,
    **kwargs: Any,
) -> Any:
    """Opens an MXFP4 checkpoint with its weights packed, or quantises a float one as it loads, a layer at a time.

    `transformers` is that module, which a hub kernel may not import. `auto_class` is `AutoModelForCausalLM` by default.
    `quantize_input` is `matmul`'s; None follows the checkpoint's config, layer by layer. The next four are
    `quantize_model`'s, and `kwargs` are for `auto_class.from_pretrained`. Given `diffusers` in its place, it opens a
    model of that library's which was saved after `quantize_model`.
    """
    if "quantization_config" in kwargs:
        raise TypeError("quantization_config is given; expected quantize_input, rounding, skip or rotation themselves")
    choices = Choices(quantize_input, rounding=rounding, skip=skip, input_rounding=input_rounding, rotation=rotation)
    if getattr(transformers, "__name__", None) == "diffusers":
        return open_model(transformers, name_or_folder, auto_class, choices, **kwargs)
    library = compat.Transformers(transformers)
    compat.register_quantizer(transformers, choices.quant_method, quantizer_for(library))
    return load(library, auto_class or transformers.AutoModelForCausalLM, name_or_folder, choices, kwargs)
