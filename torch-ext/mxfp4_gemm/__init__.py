"""MXFP4 matrix multiplication for PyTorch: `y = x @ W.T`, with 4-bit weights W.

W4A4 quantises x to MXFP4 first; weight-only uses x as it is. Each function says which it computes.
"""

from .aiter_api import (
    dynamic_mxfp4_quant,
    e8m0_shuffle,
    gemm_a4w4,
    gemm_a16wfp4,
    gemm_a16wfp4_preshuffle,
    gemm_afp4wfp4,
    gemm_afp4wfp4_pre_quant,
    gemm_afp4wfp4_preshuffle,
    gemm_afp4wfp4_preshuffled_weight_scales,
    shuffle_weight,
)
from .api import dequantize, preshuffle, quantize, splitk_reduce
from .serving import matmul, warmup
from .weight import Weight, prepare_weight

__all__ = [
    "Weight",
    "dequantize",
    "dynamic_mxfp4_quant",
    "e8m0_shuffle",
    "gemm_a4w4",
    "gemm_a16wfp4",
    "gemm_a16wfp4_preshuffle",
    "gemm_afp4wfp4",
    "gemm_afp4wfp4_pre_quant",
    "gemm_afp4wfp4_preshuffle",
    "gemm_afp4wfp4_preshuffled_weight_scales",
    "matmul",
    "prepare_weight",
    "preshuffle",
    "quantize",
    "shuffle_weight",
    "splitk_reduce",
    "warmup",
]
