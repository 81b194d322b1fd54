"""`quantize` and `dequantize`: between floats and MXFP4."""

import torch

from ..formats import shuffled
from ..formats.mxfp4 import BLOCK, ROUNDING_CARRY, Pair
from ..formats.sizes import rows_of
from ..runtime import prepare
from ..runtime.dispatch import Op
from ..runtime.prepare import Call, Pass
from ..spec import checks
from ..spec.checks import Info
from ..spec.options import Options
from ..spec.problem import Format, Input, operand

Tensor = torch.Tensor


def quantize(x: Tensor, *, rounding: str = "even") -> Pair:
    """Quantises (..., K) bf16, fp16 or fp32 to MXFP4: uint8 data (..., K/2) and uint8 scales (..., K/32).

    `rounding` picks each block's scale: "even" (aiter's Triton kernels, Quark), "floor" (the OCP specification),
    "rceil" or "ceil". A block that holds a NaN or an infinity gets scale 255, which is NaN, and zero data.
    """
    checks.tensor("x", x)
    checks.choice("rounding", rounding, ROUNDING_CARRY)
    return QUANTIZE(Options(rounding=rounding), x)


def dequantize(data: Tensor, scales: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Expands plain MXFP4 data (..., K/2) and scales (..., K/32) to (..., K) bf16, fp16 or fp32."""
    checks.tensor("data", data)
    checks.tensor("scales", scales)
    checks.dtype("dtype", dtype, checks.FLOATS)
    return DEQUANTIZE(Options(dtype=dtype), data, scales)


def as_rows(tensor: Tensor) -> Tensor:
    """(..., K) as a matrix: a view, unless the leading dimensions' strides forbid one."""
    if tensor.dtype in (*checks.DATA, *checks.SCALES):
        tensor = tensor.view(torch.uint8)
    return tensor.reshape(rows_of(tensor.shape), tensor.shape[-1])


def _empty_pair(options: Options, x: Tensor) -> Pair:
    checks.dtype("x's dtype", x.dtype, checks.FLOATS)
    checks.rank("x", x.shape, "(..., K)", 1)
    *leading, k = x.shape
    checks.whole_blocks("x", x.shape, k)
    scales = shuffled.scales_shape(rows_of(x.shape), k // BLOCK) if options.shuffle else (*leading, k // BLOCK)
    return x.new_empty((*leading, k // 2), dtype=torch.uint8), x.new_empty(scales, dtype=torch.uint8)


def _describe_quantize(options: Options, x: Info, **outputs: Info) -> Call:
    m, k = x.shape
    source = Input(values=operand("x", x), quantize_to=Format.MXFP4, rounding=options.rounding)
    arguments = dict(x=source, m=m, k=k, shuffle=options.shuffle)
    return Call(work=Pass("quantize", arguments) if m and k else None, shape=())


def _quantize(options: Options, x: Tensor) -> Pair:
    data, scales = _empty_pair(options, x)
    prepare.execute(
        _describe_quantize, options, {"x": as_rows(x), "x_data": as_rows(data), "x_scales": as_rows(scales)}
    )
    return data, scales


def _empty_values(options: Options, data: Tensor, scales: Tensor) -> Tensor:
    checks.packed_pair(data, scales)
    return data.new_empty((*data.shape[:-1], 2 * data.shape[-1]), dtype=options.dtype)


def _describe_dequantize(options: Options, data: Info, scales: Info, values: Info) -> Call:
    m, k = values.shape
    arguments = dict(data=operand("data", data), scales=operand("scales", scales), m=m, k=k)
    return Call(work=Pass("dequantize", arguments) if m and k else None, shape=())


def _dequantize(options: Options, data: Tensor, scales: Tensor) -> Tensor:
    values = _empty_values(options, data, scales)
    tensors = {"data": as_rows(data), "scales": as_rows(scales), "values": as_rows(values)}
    prepare.execute(_describe_dequantize, options, tensors)
    return values


QUANTIZE = Op(
    "quantize", schema="(Tensor x, str rounding, bool shuffle) -> (Tensor, Tensor)", run=_quantize, fake=_empty_pair
)
DEQUANTIZE = Op(
    "dequantize", schema="(Tensor data, Tensor scales, ScalarType dtype) -> Tensor", run=_dequantize, fake=_empty_values
)
