"""MXFP4 matrix multiplication for PyTorch: `y = x @ W.T`, with 4-bit weights W.

Weight-only uses x as it is, W4A8 rounds it to FP8 first, and W4A4 to MXFP4. Each function says which it computes.
"""

from . import layers
from .checkpoints.recipe import read_config
from .checkpoints.tensors import from_gguf_blocks, read_weights
from .models.adapters import register as _register_adapters
from .models.convert import quantize_model
from .models.llama4 import Llama4Moe
from .models.load import load_quantized
from .models.restore import dequantize_model
from .models.saving import PackedModel
from .models.stacks import FusedExperts, GroupedExperts
from .models.warmup import warmup
from .nn.experts import Experts
from .nn.linear import Linear
from .nn.pickles import register as _register_pickles
from .ops.aiter import (
    batched_gemm_a16wfp4,
    batched_gemm_afp4wfp4_pre_quant,
    dynamic_mxfp4_quant,
    gemm_a4w4,
    gemm_a8wfp4,
    gemm_a16wfp4,
    gemm_a16wfp4_preshuffle,
    gemm_afp4wfp4,
    gemm_afp4wfp4_pre_quant,
    gemm_afp4wfp4_preshuffle,
    gemm_afp4wfp4_preshuffled_weight_scales,
    per_1x32_f4_quant_hip,
)
from .ops.aiter_moe import ActivationType, QuantType, fused_moe
from .ops.matmul import grouped_matmul, matmul
from .ops.quantize import dequantize, quantize
from .ops.reduce import splitk_reduce
from .ops.shuffle import (
    e8m0_shuffle,
    preshuffle,
    shuffle_scale,
    shuffle_scale_a16w4,
    shuffle_weight,
    shuffle_weight_a16w4,
)
from .ops.weight import Weight, prepare_weight
from .pretrained.load import from_pretrained
from .self_check import self_check

__version__ = "1.2.0"

__all__ = [
    "ActivationType",
    "QuantType",
    "fused_moe",
    "per_1x32_f4_quant_hip",
    "batched_gemm_afp4wfp4_pre_quant",
    "shuffle_scale",
    "shuffle_scale_a16w4",
    "shuffle_weight_a16w4",
    "Experts",
    "FusedExperts",
    "GroupedExperts",
    "Linear",
    "Llama4Moe",
    "PackedModel",
    "Weight",
    "batched_gemm_a16wfp4",
    "dequantize",
    "dequantize_model",
    "dynamic_mxfp4_quant",
    "e8m0_shuffle",
    "from_gguf_blocks",
    "from_pretrained",
    "gemm_a4w4",
    "gemm_a8wfp4",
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
_register_adapters()
