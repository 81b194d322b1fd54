"""What peft sees of packed weights. It takes them for float parameters, and has no hook for a layer that differs."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_READ_NO_VALUE = ("__get__", "size", "dim", "numel", "element_size", "is_floating_point", "is_complex")


class AbsentWeight(torch.Tensor):
    """It has the float weight's shape, dtype and device. Any use of its values raises, and says why."""

    @classmethod
    def like(cls, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> "AbsentWeight":
        return torch.empty((), dtype=dtype, device=device).expand(shape).as_subclass(cls)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in _READ_NO_VALUE:
            raise RuntimeError(
                "this layer's weight is frozen and packed as MXFP4, so peft can't read or change it as floats, as "
                "merging an adapter, DoRA and PiSSA do. Keep a plain adapter beside the layer, or do this on the "
                "float model and quantise afterwards"
            )
        return super().__torch_function__(func, types, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"AbsentWeight(shape={tuple(self.shape)}, dtype={self.dtype})"


class FloatNames(nn.Module):
    """While peft looks through a model's parameters, a packed layer has an empty one under each float weight's name.

    peft takes a module's device from its first parameter, and passes over a target that it doesn't find among them.
    A real parameter would need a key in the state dict, or break whatever offloads and shards by those keys.
    """

    _matrices: tuple[str, ...]

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        yield from super().named_modules(memo, prefix, remove_duplicate)
        frame = None if torch.compiler.is_compiling() else inspect.currentframe()
        is_shown = not isinstance(self, nn.Linear)  # peft would wrap a linear layer again for a second module
        while frame and frame.f_globals.get("__name__") in (__name__, nn.Module.__module__):
            is_shown |= frame.f_code.co_name == "named_parameters"
            frame = frame.f_back
        if frame and frame.f_globals.get("__name__", "").startswith("peft."):
            targets = getattr(frame.f_locals.get("peft_config"), "target_parameters", None) or ()
            shown, device = nn.Module(), next(self.buffers(recurse=False)).device
            for matrix in self._matrices:
                if any(f".{prefix}.{matrix}".endswith(f".{target}") for target in targets):
                    raise ValueError(
                        f"the adapter targets {prefix}.{matrix}, which is packed as MXFP4, and peft can't adapt it. "
                        "Target only linear modules, such as ['q_proj', 'v_proj'], or name this layer in skip"
                    )
                shown.register_parameter(matrix, nn.Parameter(torch.empty(0, device=device), requires_grad=False))
            if is_shown:
                yield prefix, shown
