"""The shapes and operands that the benchmark and the tuner time, and the check that comes before any timing."""

import argparse
import copy
import functools
from typing import NamedTuple

import torch

from mxfp4_gemm.formats import fp8, mxfp4

Product = bool | str  # as `quantize_input`


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}, {self.n}, {self.k}"


class ExpertShape(NamedTuple):
    """A mixture-of-experts layer: each token is multiplied by `top` of the experts' (N, K) matrices."""

    tokens: int
    n: int
    k: int
    experts: int = 32
    top: int = 4

    def __str__(self) -> str:
        return f"{self.tokens}, {self.n}, {self.k}"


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
# Each power of two, the row after it, where a tile has most room to spare, and a point between.
_SWEEP_ROWS = {m for power in range(3, 12) for m in (2**power, 2**power + 1, 23 * 2**power // 16)}
SWEEP = [Shape(m, 8192, 8192) for m in sorted({1, 4, *_SWEEP_ROWS, 4096})]
ROTATION_SHAPES = [Shape(16, 8192, 8192), Shape(2048, 8192, 8192)]
EXPERT_SHAPES = [ExpertShape(tokens, n, 2880) for n in (5760, 2880) for tokens in (1, 16, 128, 2048)]  # gpt-oss-20b


def parse_shape(text: str) -> Shape:
    sizes = text.replace("x", ",").split(",")
    if len(sizes) != 3 or not all(size.strip().isdecimal() and int(size) for size in sizes) or int(sizes[2]) % 32:
        raise argparse.ArgumentTypeError(f"{text!r} is not M,N,K with positive sizes and K a multiple of 32")
    return Shape(*map(int, sizes))


def _product_and_magnitude(
    x: torch.Tensor, data: torch.Tensor, scales: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    w = mxfp4.dequantize(data, scales).double()
    return x @ w.T, x.abs() @ w.abs().T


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

    def _product(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return _product_and_magnitude(x, self.data, self.scales)

    def _rounded_x(self, kind: Product) -> torch.Tensor:
        if kind == "fp8":
            return fp8.round_trip(self.x, fp8.row_scales(self.x.abs().amax(1, keepdim=True).float()))
        return mxfp4.dequantize(*mxfp4.quantize(self.x, "even")) if kind else self.x

    def rotated(self, rotation: torch.Tensor) -> "Workload":
        """What a call with this rotation should compute."""
        twin = copy.copy(self)
        twin.x = (self.x.double().view(-1, len(rotation)) @ rotation.double()).view(self.x.shape).to(self.x.dtype)
        twin._expected = {}
        return twin

    def expected(self, kind: Product) -> tuple[torch.Tensor, torch.Tensor]:
        """The product in float64, and the error that the package allows each element of a bf16 result."""
        if kind not in self._expected:
            product, magnitude = self._product(self._rounded_x(kind).double())
            self._expected[kind] = product, 2**-8 * product.abs() + 2**-12 * magnitude
        return self._expected[kind]

    def error(self, y: torch.Tensor, kind: Product) -> float:
        """The norm of the error over the norm of the product."""
        product, _ = self.expected(kind)
        return float((y - product).norm() / product.norm())

    def is_right(self, y: torch.Tensor, kind: Product) -> bool:
        """Whether every element is within its allowance. NaN is not."""
        product, allowance = self.expected(kind)
        return y.shape == product.shape and bool(((y - product).abs() <= allowance).all())


class ExpertWorkload(Workload):
    """Each token picks its experts at random, and x has a row for each pick, sorted by expert."""

    def __init__(self, layer: ExpertShape, device: torch.device | str = "cuda") -> None:
        tokens, n, k, experts, top = layer
        super().__init__(Shape(tokens * top, n, k), device)
        random = functools.partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(1))
        pairs = [mxfp4.quantize(random(n, k) * 0.02, "even") for _ in range(experts)]
        self.data, self.scales = (torch.stack(parts) for parts in zip(*pairs, strict=True))
        counts = torch.bincount(random(tokens, experts).topk(top).indices.flatten(), minlength=experts)
        self.counts, self.offsets = counts.tolist(), counts.cumsum(0).int()

    @property
    def weight_bytes(self) -> int:
        """Of the experts that have rows."""
        return super().weight_bytes // len(self.counts) * sum(map(bool, self.counts))

    def _product(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        products, magnitudes = zip(
            *map(_product_and_magnitude, x.split(self.counts), self.data, self.scales), strict=True
        )
        return torch.cat(products), torch.cat(magnitudes)
