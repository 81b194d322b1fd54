"""The shapes and operands that the benchmark and the tuner time, and the check that comes before any timing."""

import argparse
import functools
from typing import NamedTuple

import torch

from mxfp4_gemm import format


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


def parse_shape(text: str) -> Shape:
    sizes = text.replace("x", ",").split(",")
    if len(sizes) != 3 or not all(size.strip().isdecimal() and int(size) for size in sizes) or int(sizes[2]) % 32:
        raise argparse.ArgumentTypeError(f"{text!r} is not M,N,K with positive sizes and K a multiple of 32")
    return Shape(*map(int, sizes))


class Workload:
    """Gaussian x and weights. The expected results come from plain torch, not from any kernel."""

    def __init__(self, shape: Shape, device: torch.device | str = "cuda") -> None:
        self.shape = shape
        random = functools.partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
        self.x = random(shape.m, shape.k).bfloat16()
        self.data, self.scales = format.quantize(random(shape.n, shape.k) * 0.02, "even")
        self._expected: dict[bool, tuple[torch.Tensor, torch.Tensor]] = {}

    @property
    def weight_bytes(self) -> int:
        return self.data.numel() + self.scales.numel()

    def expected(self, w4a4: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """The product in float64, and the error that the package allows each element of a bf16 result."""
        if w4a4 not in self._expected:
            x = (format.dequantize(*format.quantize(self.x, "even")) if w4a4 else self.x).double()
            w = format.dequantize(self.data, self.scales).double()
            product = x @ w.T
            self._expected[w4a4] = product, 2**-8 * product.abs() + 2**-12 * (x.abs() @ w.abs().T)
        return self._expected[w4a4]

    def error(self, y: torch.Tensor, w4a4: bool) -> float:
        """The norm of the error over the norm of the product."""
        product, _ = self.expected(w4a4)
        return float((y - product).norm() / product.norm())

    def is_right(self, y: torch.Tensor, w4a4: bool) -> bool:
        """Whether every element is within its allowance. NaN is not."""
        product, allowance = self.expected(w4a4)
        return y.shape == product.shape and bool(((y - product).abs() <= allowance).all())
