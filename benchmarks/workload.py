"""The shapes and operands that the benchmark and the tuner time, and the check that comes before any timing."""

import argparse
import copy
import functools
from typing import NamedTuple

import torch

from mxfp4_gemm.formats import fp8, mxfp4

Product = bool | str  # as `quantize_input`
_SLACK = 2**-12  # of the products' summed magnitudes
# W4A8's promise is on the norm of the error. An element's allowance then only catches one that is far off.
_W4A8_ERROR, _W4A8_SLACK = 3e-3, 2**-10


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}, {self.n}, {self.k}"


# The first six are the benchmark of GPU MODE's amd-mxfp4-mm task.
SHAPES = [
    Shape(4, 2880, 512),
    Shape(16, 2112, 7168),
    Shape(32, 4096, 512),
    Shape(32, 2880, 512),
    Shape(64, 7168, 2048),
    Shape(256, 3072, 1536),
    Shape(1, 8192, 8192),
    Shape(16, 8192, 8192),
    Shape(16, 28672, 8192),
    Shape(128, 8192, 8192),
    Shape(4096, 8192, 8192),
]
# Layers of published models, which `drawn.py` has many more of.
MODEL_SHAPES = [
    Shape(1, 14336, 4096),  # Llama-3-8B, up
    Shape(3, 5120, 2880),  # gpt-oss, q, k and v
    Shape(8, 5120, 13824),  # Llama-2-13B, down
    Shape(24, 37888, 3584),  # Qwen2.5-7B, gate and up
    Shape(48, 4096, 14336),  # Llama-3-8B, down
    Shape(100, 2880, 4096),  # gpt-oss, attention output
    Shape(200, 13824, 5120),  # Llama-2-13B, up
    Shape(512, 6144, 4096),  # Llama-3-8B, q, k and v
    Shape(1000, 7168, 16384),  # DeepSeek-V3, attention output
    Shape(2048, 5760, 2880),  # gpt-oss, one expert's gate and up
]
# Each multiple of 16 up to 256 and each power of two, and the row after it, where a tile has most room to spare.
_FULL_TILES = {8, *range(16, 257, 16), 384, 512, 1024, 2048}
SWEEP = [Shape(m, 8192, 8192) for m in sorted({1, 4, *_FULL_TILES, *(m + 1 for m in _FULL_TILES), 4096})]
ROTATION_SHAPES = [Shape(16, 8192, 8192), Shape(2048, 8192, 8192)]


def parse_shape(text: str) -> Shape:
    sizes = text.replace("x", ",").split(",")
    if len(sizes) != 3 or not all(size.strip().isdecimal() and int(size) for size in sizes) or int(sizes[2]) % 32:
        raise argparse.ArgumentTypeError(f"{text!r} is not M,N,K with positive sizes and K a multiple of 32")
    return Shape(*map(int, sizes))


def rounded(x: torch.Tensor, kind: Product) -> torch.Tensor:
    """x as that product multiplies it."""
    if kind == "fp8":
        return fp8.round_trip(x, fp8.row_scales(x.abs().amax(1, keepdim=True).float()))
    return mxfp4.dequantize(*mxfp4.quantize(x, "even")) if kind else x


class Workload:
    """Gaussian x and weights. The expected results come from plain torch, not from any kernel."""

    def __init__(self, shape: Shape, device: torch.device | str = "cuda") -> None:
        self.shape = shape
        random = functools.partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
        self.x = random(shape.m, shape.k).bfloat16()
        self.data, self.scales = mxfp4.quantize(random(shape.n, shape.k) * 0.02, "even")
        self._expected: dict[Product, tuple[torch.Tensor, torch.Tensor]] = {}

    @property
    def weight_bytes(self) -> int:
        return self.data.numel() + self.scales.numel()

    def rotated(self, rotation: torch.Tensor) -> "Workload":
        """What a call with this rotation should compute."""
        twin = copy.copy(self)
        twin.x = (self.x.double().view(-1, len(rotation)) @ rotation.double()).view(self.x.shape).to(self.x.dtype)
        twin._expected = {}
        return twin

    def expected(self, kind: Product) -> tuple[torch.Tensor, torch.Tensor]:
        """The product in float64, and the error that the package allows each element of a bf16 result."""
        if kind not in self._expected:
            x, w = rounded(self.x, kind).double(), mxfp4.dequantize(self.data, self.scales).double()
            product, magnitude = x @ w.T, x.abs() @ w.abs().T
            self._expected[kind] = (
                product,
                2**-8 * product.abs() + (_W4A8_SLACK if kind == "fp8" else _SLACK) * magnitude,
            )
        return self._expected[kind]

    def error(self, y: torch.Tensor, kind: Product) -> float:
        """The norm of the error over the norm of the product."""
        product, _ = self.expected(kind)
        return float((y - product).norm() / product.norm())

    def is_right(self, y: torch.Tensor, kind: Product) -> bool:
        """Whether every element is within its allowance. NaN is not."""
        product, allowance = self.expected(kind)
        within = y.shape == product.shape and bool(((y - product).abs() <= allowance).all())
        return within and (kind != "fp8" or self.error(y, kind) < _W4A8_ERROR)
