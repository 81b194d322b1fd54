"""MXFP4 matrix multiplication for PyTorch: `y = x @ W.T`, with 4-bit weights W.

W4A4 quantises x to MXFP4 first; weight-only uses x as it is. Each function says which it computes.
"""

from . import layers
from .aiter_api import (
    batched_gemm_a16wfp4,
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
from .checkpoints import from_gguf_blocks, read_weights
from .conversion import quantize_model
from .linear import Linear
from .loading import load_quantized
from .serving import grouped_matmul, matmul, warmup
from .weight import Weight, prepare_weight

__all__ = [
    "Linear",
    "Weight",
    "batched_gemm_a16wfp4",
    "dequantize",
    "dynamic_mxfp4_quant",
    "e8m0_shuffle",
    "from_gguf_blocks",
    "gemm_a4w4",
    "gemm_a16wfp4",
    "gemm_a16wfp4_preshuffle",
    "gemm_afp4wfp4",
    "gemm_afp4wfp4_pre_quant",
    "gemm_afp4wfp4_preshuffle",
    "gemm_afp4wfp4_preshuffled_weight_scales",
    "grouped_matmul",
    "layers",
    "load_quantized",
    "matmul",
    "prepare_weight",
    "preshuffle",
    "quantize",
    "quantize_model",
    "read_weights",
    "shuffle_weight",
    "splitk_reduce",
    "warmup",
]
