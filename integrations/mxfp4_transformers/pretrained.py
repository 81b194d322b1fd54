"""`from_pretrained`, which keeps transformers from handing a checkpoint to its writer's own library."""

import copy
import json
import os
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from .quantizer import Mxfp4GemmConfig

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


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    auto_class: Any = AutoModelForCausalLM,
    quantize_input: bool | str | None = None,
    **kwargs: Any,
) -> Any:
    """`auto_class.from_pretrained`, with the model's linear layers and experts packed as MXFP4.

    It opens an MXFP4 checkpoint from llm-compressor, Quark, auto-round, torchao, gpt-oss or this package, and quantises
    a float one as it loads. `quantize_input` is `matmul`'s; None follows the checkpoint's config, layer by layer.
    `quantization_config`, an `Mxfp4GemmConfig`, has the other choices. The rest of `kwargs` are transformers' own.
    """
    choices = kwargs.pop("quantization_config", None) or Mxfp4GemmConfig()
    if not isinstance(choices, Mxfp4GemmConfig):
        raise TypeError(f"quantization_config is {type(choices).__name__}; expected an Mxfp4GemmConfig")
    if quantize_input is not None:
        options = choices.options()
        options["quantize_input"] = quantize_input
        choices = Mxfp4GemmConfig(**options)
    config = kwargs.pop("config", None) or name_or_folder
    if not isinstance(config, PreTrainedConfig):
        hub = {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
        own = {name: kwargs.pop(name) for name in _MODEL_OPTIONS if name in kwargs}
        config, unused = AutoConfig.from_pretrained(config, return_unused_kwargs=True, **kwargs)
        kwargs = {name: value for name, value in unused.items() if name in kwargs} | hub | own
    # An Auto class may pass on only a part of the config.
    choices = choices.taking(config := copy.deepcopy(config))
    try:
        return auto_class.from_pretrained(name_or_folder, config=config, quantization_config=choices, **kwargs)
    except json.JSONDecodeError as error:  # transformers names the file itself when it is a config
        raise OSError(f"the index of {name_or_folder}'s shards is not valid JSON ({error})") from error
