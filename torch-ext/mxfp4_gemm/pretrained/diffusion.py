"""Opens a diffusers model that was saved after `quantize_model`. The caller hands over the `diffusers` module."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..checkpoints.tensors import Tensors
from ..models.load import Device, load_quantized
from ..spec import checks
from .choices import Choices

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def _read(diffusers: Any, name: str, variant: str | None, hub: dict[str, Any]) -> Tensors:
    """Maps the checkpoint's one file, or its shards. These are all the private names of diffusers that are used."""
    utils, read_file = diffusers.utils, diffusers.models.model_loading_utils.load_state_dict

    def find(file: str) -> str:
        return utils._get_model_file(name, weights_name=file, **hub)

    try:
        index = find(utils._add_variant(utils.SAFE_WEIGHTS_INDEX_NAME, variant))
    except OSError:
        files = {utils._add_variant(utils.SAFETENSORS_WEIGHTS_NAME, variant)}
    else:
        files = set(json.loads(Path(index).read_bytes())["weight_map"].values())
    return {key: tensor for file in sorted(files) for key, tensor in read_file(find(file)).items()}


@contextmanager
def _without_weights(dtype: torch.dtype) -> Iterator[None]:
    """New parameters go to the meta device. Buffers don't, as no checkpoint holds some of them."""

    def hollow(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    usual = torch.get_default_dtype()
    with nn.modules.module.register_module_parameter_registration_hook(hollow):  # type: ignore[arg-type]
        try:
            torch.set_default_dtype(dtype)
            yield
        finally:
            torch.set_default_dtype(usual)


def open_model(
    diffusers: Any,
    name_or_folder: str | os.PathLike[str],
    kind: Any,
    choices: Choices,
    *,
    variant: str | None = None,
    device_map: Device = "cpu",
    **hub: Any,
) -> Any:
    """Each tensor keeps the dtype that it was saved in. `kind` is the class, by default the one that saved it."""
    if refused := [*choices.made_for_floats(), *(key for key in hub if key not in _HUB_OPTIONS)]:
        raise TypeError(
            f"{refused[0]} is not for a diffusers model; expected quantize_input, input_rounding, variant, one device "
            f"as device_map, or {', '.join(_HUB_OPTIONS)}"
        )
    device, name = torch.device(device_map), os.fspath(name_or_folder)
    config = (kind or diffusers.AutoModel).load_config(name, **hub)
    tensors = _read(diffusers, name, variant, hub)
    floats = {key: tensor.dtype for key, tensor in tensors.items() if tensor.dtype in checks.FLOATS}
    dtype = max(counts := Counter(floats.values()), key=counts.__getitem__, default=torch.bfloat16)
    with _without_weights(dtype):
        model = (kind or getattr(diffusers, config["_class_name"])).from_config(config)
    for key, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = tensor.data.to(floats.get(key, tensor.dtype))
    model.register_to_config(quantization_config=config.get("quantization_config"), _name_or_path=name)
    load_quantized(
        model, tensors, quantize_input=choices.quantize_input, input_rounding=choices.input_rounding, device=device
    )
    return model.to(device).eval()
