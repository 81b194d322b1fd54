"""`mxfp4_gemm.from_pretrained` with transformers imported, and a config for transformers' own `from_pretrained`.

Importing it registers `Mxfp4GemmConfig` with transformers.
"""

import os
import sys
from typing import Any

from mxfp4_gemm.checkpoints.own import METHOD
from mxfp4_gemm.pretrained import compat
from mxfp4_gemm.pretrained.choices import Choices
from mxfp4_gemm.pretrained.load import load
from mxfp4_gemm.pretrained.quantizer import Quantizer

try:
    import transformers
    from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
    from transformers.utils.quantization_config import QuantizationConfigMixin

    _LIBRARY = compat.Transformers(transformers)
except ImportError as error:
    raise ImportError(
        f"mxfp4_transformers needs transformers 5.17 or later ({error}). Install mxfp4-gemm[transformers]: "
        'in a checkout, that is pip install ".[transformers]"'
    ) from error

__all__ = ["Mxfp4GemmConfig", "Mxfp4GemmQuantizer", "from_pretrained"]

sys.modules[f"{__name__}.quantizer"] = sys.modules[__name__]  # as version 1.1's pickles name it


@register_quantization_config(METHOD)
class Mxfp4GemmConfig(Choices, QuantizationConfigMixin):
    """A `quantization_config` for `from_pretrained`. Its arguments are `mxfp4_gemm.quantize_model`'s.

    `quantize_input=None` follows an MXFP4 checkpoint's config, and is weight-only for a float one. `rounding`, `skip`
    and `rotation` are for a float one.
    """

    quant_method = METHOD

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> "Mxfp4GemmConfig":
        """transformers calls this for a checkpoint that `quantize_model` has packed."""
        config = cls()
        config.stated = dict(config_dict)
        return config


@register_quantizer(METHOD)
class Mxfp4GemmQuantizer(Quantizer, HfQuantizer):
    """A loaded model's `hf_quantizer`."""

    library = _LIBRARY


compat.before_choosing_a_quantizer(transformers, Mxfp4GemmConfig, Mxfp4GemmConfig.taking)


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    auto_class: Any = transformers.AutoModelForCausalLM,
    quantize_input: bool | str | None = None,
    **kwargs: Any,
) -> Any:
    """`auto_class.from_pretrained`, with the model's linear layers and experts packed as MXFP4.

    It opens an MXFP4 checkpoint, and quantises a float one as it loads. `quantize_input` is `matmul`'s; None follows
    the checkpoint's config, layer by layer. `quantization_config`, an `Mxfp4GemmConfig`, has the other choices. The
    rest of `kwargs` are transformers' own.
    """
    choices = kwargs.pop("quantization_config", None) or Mxfp4GemmConfig()
    if not isinstance(choices, Mxfp4GemmConfig):
        raise TypeError(f"quantization_config is {type(choices).__name__}; expected an Mxfp4GemmConfig")
    if quantize_input is not None:
        options: dict[str, Any] = choices.options() | {"quantize_input": quantize_input}
        choices = Mxfp4GemmConfig(**options)
    return load(_LIBRARY, auto_class, name_or_folder, choices, kwargs)
