"""The workloads of `kernels benchmark`. This file is uploaded alone, so it imports nothing from the repository.

Both products are W4A4. The reference, which the command also times, is a bf16 matmul of the dequantised operands.
"""

import torch
from kernels.benchmark import Benchmark


class Decode(Benchmark):
    """A few tokens against a large weight, where reading the weight is the cost."""

    seed = 0
    m, n, k = 16, 4096, 4096

    def setup(self) -> None:
        self.x = torch.randn(self.m, self.k, device=self.device, dtype=torch.bfloat16)
        # The runner's tolerance is an absolute 0.01. Results below 1 keep bf16's rounding under half of that.
        weight = torch.randn(self.n, self.k, device=self.device) / (8 * self.k**0.5)
        self.plain = self.kernel.quantize(weight)
        self.shuffled = self.kernel.preshuffle(*self.plain)
        self.reference_x = self.kernel.dequantize(*self.kernel.quantize(self.x))
        self.reference_weight = self.kernel.dequantize(*self.plain)

    def benchmark_plain(self) -> None:
        self.out = self.kernel.gemm_a16wfp4(self.x, *self.plain)

    def benchmark_preshuffle(self) -> None:
        self.out = self.kernel.gemm_a16wfp4_preshuffle(self.x, *self.shuffled)

    def verify_plain(self) -> torch.Tensor:
        return self.reference_x @ self.reference_weight.T

    verify_preshuffle = verify_plain


class Batch(Decode):
    """Enough rows for the arithmetic to matter."""

    m, n, k = 256, 3072, 1536
