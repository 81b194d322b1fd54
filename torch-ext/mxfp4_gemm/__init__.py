"""MXFP4 matrix multiplication for PyTorch: `y = x @ W.T`, with 4-bit weights W.

Weight-only uses x as it is, W4A8 rounds it to FP8 first, and W4A4 to MXFP4. Each function says which it computes.
"""

from . import layers
from .checkpoints.recipe import read_config
from .checkpoints.tensors import from_gguf_blocks, read_weights
from .models.convert import quantize_model
from .models.llama4 import Llama4Moe
from .models.load import load_quantized
from .models.saving import PackedModel
from .models.stacks import FusedExperts, GroupedExperts
from .models.warmup import warmup
from .nn.experts import Experts
from .nn.linear import Linear
from .nn.pickles import register as _register_pickles
from .ops.aiter import (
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
from .ops.matmul import grouped_matmul, matmul
from .ops.quantize import dequantize, quantize
from .ops.reduce import splitk_reduce
from .ops.shuffle import preshuffle
from .ops.weight import Weight, prepare_weight
from .pretrained.load import from_pretrained
from .self_check import self_check

__version__ = "1.2.0"

__all__ = [
    "Experts",
    "FusedExperts",
    "GroupedExperts",
    "Linear",
    "Llama4Moe",
    "PackedModel",
    "Weight",
    "batched_gemm_a16wfp4",
    "dequantize",
    "dynamic_mxfp4_quant",
    "e8m0_shuffle",
    "from_gguf_blocks",
    "from_pretrained",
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
    "read_config",
    "read_weights",
    "self_check",
    "shuffle_weight",
    "splitk_reduce",
    "warmup",
]

_register_pickles(__name__)
