"""What a caller of `from_pretrained` chooses. transformers carries it as the model's `quantization_config`."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from ..checkpoints import mlx
from ..models.convert import quantize_model
from ..nn.packed import Product

CONFIG_KEYS = "quantization_config", "compression_config"
_FOR_FLOATS = "rounding", "skip", "rotation"


def _configs_of(config: Any) -> Iterator[Any]:
    """A config, and those of its model's parts."""
    yield config
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            yield from _configs_of(part)


class Choices:
    # The quantiser's key in transformers' registry. Each build in a process has its own.
    quant_method = __name__
    stated: Any = None  # the checkpoint's own `quantization_config`
    device: str | None = None  # of the whole model, where transformers can't be given it

    def __init__(
        self,
        quantize_input: bool | str | None = None,
        *,
        rounding: str = "even",
        skip: Iterable[str] | None = None,
        input_rounding: str = "even",
        rotation: int | None = None,
    ) -> None:
        self.quantize_input, self.input_rounding = quantize_input, input_rounding
        self.rounding, self.rotation = rounding, rotation
        self.skip = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else skip
        quantize_model(nn.Sequential(), **self.options(float_model=True))  # which checks them

    def options(self, float_model: bool = False) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in (*_FOR_FLOATS, "input_rounding")}
        return options | {
            "quantize_input": False if float_model and self.quantize_input is None else self.quantize_input
        }

    def product(self) -> Product | None:
        """For every layer, or None to follow the checkpoint's config."""
        return None if self.quantize_input is None else Product.checked(self.quantize_input, self.input_rounding)

    def made_for_floats(self) -> list[str]:
        """The choices that are not the default, and that only a float checkpoint can follow."""
        return [name for name in _FOR_FLOATS if getattr(self, name) != getattr(Choices(), name)]

    def taking(self, config: Any) -> "Choices":
        """A copy, with what the checkpoint's writer says. That leaves `config`, or transformers would act on it."""
        choices = copy.copy(self)
        stated = [vars(part).pop(key, None) for part in _configs_of(config) for key in CONFIG_KEYS]
        if isinstance(second := getattr(config, mlx.SECOND_KEY, None), dict) and mlx.is_writer_of(second):
            stated.append(vars(config).pop(mlx.SECOND_KEY))
        choices.stated = next(filter(None, stated), self.stated)
        return choices

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method} | copy.deepcopy(vars(self))
