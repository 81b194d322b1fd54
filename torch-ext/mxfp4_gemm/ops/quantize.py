"""`quantize` and `dequantize`: between floats and MXFP4."""

import torch

from ..formats import shuffled
from ..formats.mxfp4 import BLOCK, ROUNDING_CARRY, Pair
from ..formats.sizes import rows_of
from ..runtime.dispatch import Op
from ..runtime.planning import Pass
from ..runtime.routine import Routine, as_rows
from ..spec import checks
from ..spec.checks import Info
from ..spec.options import Options
from ..spec.problem import Format, Input, Tensors, operand
from ..spec.rows import Rows

Tensor = torch.Tensor
HIP_ROUNDING = "rceil"  # of aiter's HIP quantisers, which its layers of experts use too


def quantize(x: Tensor, *, rounding: str = "even") -> Pair:
    """Quantises (..., K) bf16, fp16 or fp32 to MXFP4: uint8 data (..., K/2) and uint8 scales (..., K/32).

    `rounding` picks each block's scale: "even" (aiter's Triton kernels, Quark), "floor" (the OCP specification),
    "rceil" or "ceil". A block that holds a NaN or an infinity gets scale 255, which is NaN, and zero data.
    """
    checks.tensor("x", x)
    checks.choice("rounding", rounding, ROUNDING_CARRY)
    return QUANTIZE(Options(rounding=rounding), {"x": x})


def dequantize(data: Tensor, scales: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Expands plain MXFP4 data (..., K/2) and scales (..., K/32) to (..., K) bf16, fp16 or fp32."""
    checks.tensor("data", data)
    checks.tensor("scales", scales)
    checks.dtype("dtype", dtype, checks.FLOATS)
    return DEQUANTIZE(Options(dtype=dtype), {"x": data, "x_scales": scales})


def _shapes(options: Options, x: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    checks.dtype("x's dtype", x.dtype, checks.FLOATS)
    checks.rank("x", x.shape, "(..., K)", 1)
    *leading, k = x.shape
    checks.whole_blocks("x", x.shape, k)
    scales = shuffled.scales_shape(rows_of(x.shape), k // BLOCK) if options.shuffle else (*leading, k // BLOCK)
    return (*leading, k // 2), scales


def _empty_pair(options: Options, tensors: Tensors) -> Pair:
    data, scales = (tensors["x"].new_empty(shape, dtype=torch.uint8) for shape in _shapes(options, tensors["x"]))
    return data, scales


def _describe_quantize(options: Options, m: int, x: Info, **outputs: Info) -> Pass | None:
    source, k = Input(values=operand("x", x), quantize_to=Format.MXFP4, rounding=options.rounding), x.shape[1]
    return Pass("quantize", dict(x=source, m=Rows.of(m), k=k, shuffle=options.shuffle)) if m and k else None


def _describe_dequantize(options: Options, m: int, x: Info, x_scales: Info) -> Pass | None:
    arguments = dict(data=operand("x", x), scales=operand("x_scales", x_scales), m=Rows.of(m), k=2 * x.shape[1])
    return Pass("dequantize", arguments) if m and x.shape[1] else None


_QUANTIZE = Routine(
    shape=lambda options, tensors: (*tensors["x"].shape[:-1], tensors["x"].shape[-1] // 2),
    describe=_describe_quantize,
    by_row=("x", "x_scales"),
)
_DEQUANTIZE = Routine(
    shape=lambda options, tensors: (*tensors["x"].shape[:-1], 2 * tensors["x"].shape[-1]),
    describe=_describe_dequantize,
    by_row=("x", "x_scales"),
)


def _quantize(options: Options, tensors: Tensors) -> Pair:
    scales = tensors["x"].new_empty(_shapes(options, tensors["x"])[1], dtype=torch.uint8)
    return _QUANTIZE.run(options, tensors | {"x_scales": as_rows(scales)}), scales


def _empty_values(options: Options, tensors: Tensors) -> Tensor:
    checks.packed_pair(data := tensors["x"], tensors["x_scales"])
    return data.new_empty(_DEQUANTIZE.shape(options, tensors), dtype=options.dtype)


def _dequantize(options: Options, tensors: Tensors) -> Tensor:
    checks.packed_pair(tensors["x"], tensors["x_scales"])
    return _DEQUANTIZE.run(options, tensors | {"x_scales": as_rows(tensors["x_scales"])})


QUANTIZE = Op(
    "quantize", schema="(Tensor x, str rounding, bool shuffle) -> (Tensor, Tensor)", run=_quantize, fake=_empty_pair
)
DEQUANTIZE = Op(
    "dequantize", schema="(Tensor x, Tensor x_scales, ScalarType dtype) -> Tensor", run=_dequantize, fake=_empty_values
)
