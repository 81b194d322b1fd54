"""The formats that MXFP4 checkpoints keep their other weights in. The kernels multiply none, so each expands."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..formats.sizes import cdiv

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_AFFINE_BITS, _AFFINE_GROUPS = (2, 3, 4, 5, 6, 8), (32, 64, 128)


def _block_side(size: int, scales: int) -> int | None:
    """The last block may be cut short. No two powers of two give the same count of scales, unless that is 1."""
    side = 1 << (cdiv(size, scales) - 1).bit_length() if scales else 0
    return side if side and cdiv(size, side) == scales else None


class Fp8(NamedTuple):
    """A weight of 8-bit floats, with a scale for the whole, for each row, or for each block."""

    keys: tuple[str, ...]  # of its tensors, the data's first
    data: Tensor
    scales: Tensor  # floats or E8M0, with the data's rank
    block: tuple[int, ...]

    @classmethod
    def of(cls, keys: tuple[str, ...], data: Tensor, scales: Tensor) -> "Fp8 | None":
        """None unless the scales tile the data."""
        if scales.dim() == data.dim() + 2:  # ModelOpt leaves a 1 for each side of a block
            scales = scales.squeeze((-3, -1))
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        scales = scales.detach()[(..., *[None] * (data.dim() - scales.dim()))]
        block = tuple(filter(None, map(_block_side, data.shape, scales.shape)))
        fits = scales.is_floating_point() and len(block) == data.dim() == scales.dim() > 1
        return cls(keys=keys, data=data.detach(), scales=scales, block=block) if fits else None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    def floats(self, dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
        scales = self.scales.to(device).float()
        for axis, (size, side) in enumerate(zip(self.shape, self.block, strict=True)):
            if scales.shape[axis] > 1:
                scales = scales.repeat_interleave(side, axis).narrow(axis, 0, size)
        return self.data.to(device).float().mul_(scales).to(dtype)


class Affine(NamedTuple):
    """MLX's weight of unsigned integers, in a stream of bits for each row. Each group has a scale and an offset."""

    keys: tuple[str, ...]
    data: Tensor  # uint8
    scales: Tensor
    offsets: Tensor
    bits: int = 8

    def with_columns(self, k: int) -> "Affine":
        """The tensors alone don't tell 4 bits in groups of 64 from 8 in groups of 32."""
        bits, rest = divmod(8 * self.data.shape[-1], k)
        fits = not rest and bits in _AFFINE_BITS and k in (group * self.scales.shape[-1] for group in _AFFINE_GROUPS)
        return self._replace(bits=bits) if fits else self

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-1], 8 * self.data.shape[-1] // self.bits

    def floats(self, dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
        data = self.data.to(device)
        starts = torch.arange(self.shape[-1], dtype=torch.int32, device=data.device) * self.bits
        low, high = (data[..., (starts + bit) // 8].short() for bit in (0, self.bits - 1))
        codes = (low | high << 8) >> (starts % 8).short() & (1 << self.bits) - 1
        groups = codes.unflatten(-1, (self.scales.shape[-1], -1)).float()
        scales, offsets = (each.to(device)[..., None] for each in (self.scales, self.offsets))
        return groups.mul_(scales).add_(offsets).flatten(-2).to(dtype)
