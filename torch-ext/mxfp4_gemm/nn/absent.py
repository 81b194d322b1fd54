"""What peft gets for a packed layer's `weight`, which it takes for a float matrix."""

from typing import Any

import torch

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
