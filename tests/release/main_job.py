"""The package's main job, for any copy of it, however it was loaded. Needs only torch."""

import torch


def check_gemm(mx, device="cpu", *, shape=(5, 96, 256), dtype=torch.bfloat16, preshuffled=False, wrap=lambda f: f):
    """Compare the W4A4 product with float64 on the dequantised operands, to the accuracy that the docs promise."""
    m, n, k = shape
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(m, k, generator=generator).to(dtype)
    weight = mx.quantize(torch.randn(n, k, generator=generator))
    a, b = mx.dequantize(*mx.quantize(x)).double(), mx.dequantize(*weight).double()
    assert (a - x).norm() < 0.2 * x.norm(), "the reference's operand is not x"

    gemm, operands = (mx.gemm_a16wfp4_preshuffle, mx.preshuffle(*weight)) if preshuffled else (mx.gemm_a16wfp4, weight)
    y = wrap(gemm)(x.to(device), *(operand.to(device) for operand in operands))

    assert (y.shape, y.dtype, y.device.type) == ((m, n), torch.bfloat16, device)
    exact = a @ b.T
    allowed = 2**-8 * exact.abs() + 2**-12 * (a.abs() @ b.abs().T)
    assert ((y.cpu().double() - exact).abs() <= allowed).all()
