"""Functions with aiter's names and argument order. They translate arguments and nothing more.

In all of them a given `y` is written and returned, its dtype wins over `dtype`, and rows past M stay untouched.
`config` takes aiter's keys as hints; only `NUM_KSPLIT` binds. `skip_reduce=True` returns fp32 partials
(splits, M, N) when K is split and the finished (M, N) otherwise; `splitk_reduce` takes either. None for an optional
flag or factor means its default.
"""

from collections.abc import Mapping
from typing import Any

import torch

from ..formats.mxfp4 import BLOCK, ROUNDING_CARRY
from ..runtime.dispatch import eager_keys
from ..runtime.routine import as_rows
from ..spec import checks, hints
from ..spec.options import Options
from ..spec.problem import Tensors
from .batched import BATCHED, result_shape
from .gemm import FORMS, GEMM, sizes
from .quantize import HIP_ROUNDING, QUANTIZE

Tensor = torch.Tensor
Config = Mapping[str, Any] | None
_QUANT_K_MULTIPLE = 4  # that aiter's quantiser asks of K
# bf16 holds either type exactly. W4A8's rounding gives back the first's values, but not the smallest of the second's.
_FP8_FORMS = {torch.float8_e4m3fn: "a8wfp4", torch.float8_e4m3fnuz: "weight_only_a8wfp4"}


def _operands(form: str, x: Tensor, x_scales: Tensor | None, w: Tensor, w_scales: Tensor) -> Tensors:
    tensors = {"x": x, "x_scales": x_scales, "w": w, "w_scales": w_scales}
    for name, (key, tensor) in zip(FORMS[form].names, tensors.items(), strict=True):
        if key != "x_scales" or FORMS[form].packed_x or FORMS[form].row_factors:
            checks.tensor(name, tensor)
    return tensors


def _first_rows(y: Tensor | None, shape: tuple[int, ...], axis: int) -> Tensor | None:
    """y may have more rows than a result of this shape."""
    if y is not None and y.dim() == len(shape) and y.shape[axis] > shape[axis]:
        return y.narrow(axis, 0, shape[axis]) if y.shape[axis + 1 :] == shape[axis + 1 :] else y
    return y


def _gemm(
    form: str,
    operands: tuple[Any, Any, Any, Any],
    dtype: torch.dtype | None,
    y: Tensor | None,
    config: Config,
    skip_reduce: bool | None = False,
    accumulate: bool = False,
) -> Tensor:
    tensors: Tensors = _operands(form, *operands) | {"bias": None}
    m, n, k = sizes(FORMS[form], tensors["x"], tensors["w"])
    dtype, codes = checks.result_dtype(dtype, "y", y), hints.encode(config)
    skip_reduce = skip_reduce is not None and checks.flag("skip_reduce", skip_reduce)
    if skip_reduce and eager_keys(tensors, y) != ():
        # A traced result's shape can't depend on the device's plan, so only a forced split yields partials.
        skip_reduce = bool((hints.forced_span(k, codes) or k) < k)
        y = None if skip_reduce else y
    accumulate = accumulate and y is not None
    options = Options(form=form, dtype=dtype, config=codes, skip_reduce=skip_reduce, accumulate=accumulate)
    result = GEMM(options, tensors, rows := _first_rows(y, (m, n), 0))
    return y if y is not None and result is rows else result


def gemm_a16wfp4(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    atomic_add: bool | None = False,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
) -> Tensor:
    """W4A4, despite the name: quantises x (M, K) to MXFP4, then multiplies by plain weights (N, K/2), transposed.

    `w_scales` is (N, K/32). With `atomic_add` the product is added to `y`, in a fixed order and without atomics.
    """
    accumulate = atomic_add is not None and checks.flag("atomic_add", atomic_add)
    return _gemm("a16wfp4", (x, None, w, w_scales), dtype, y, config, accumulate=accumulate)


def gemm_a16wfp4_preshuffle(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    prequant: bool = True,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
    skip_reduce: bool | None = False,
) -> Tensor:
    """W4A4 of x (M, K) and weights as `preshuffle` returns them; weight-only with `prequant=False`."""
    form = "a16wfp4_preshuffle" if checks.flag("prequant", prequant) else "weight_only_preshuffle"
    return _gemm(form, (x, None, w, w_scales), dtype, y, config, skip_reduce)


def gemm_afp4wfp4(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
    skip_reduce: bool | None = False,
) -> Tensor:
    """W4A4 of quantised x (M, K/2) and weights (N, K/2), with plain scales (M, K/32) and (N, K/32)."""
    return _gemm("afp4wfp4", (x, x_scales, w, w_scales), dtype, y, config, skip_reduce)


def gemm_afp4wfp4_preshuffle(
    x_fp4: Tensor,
    w_preshuf: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
    skip_reduce: bool | None = False,
) -> Tensor:
    """W4A4 of quantised x (M, K/2) and weights as `preshuffle` returns them.

    `x_scales` is plain when M < 32. Otherwise it is shuffled, and viewed with 32 rows in each row as `w_scales` is.
    """
    return _gemm("afp4wfp4_preshuffle", (x_fp4, x_scales, w_preshuf, w_scales), dtype, y, config, skip_reduce)


def gemm_afp4wfp4_preshuffled_weight_scales(
    x_fp4: Tensor | None = None,
    w_preshuf: Tensor | None = None,
    x_scales: Tensor | None = None,
    w_scales: Tensor | None = None,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
    skip_reduce: bool | None = False,
    *,
    x: Tensor | None = None,
    w: Tensor | None = None,
) -> Tensor:
    """`gemm_afp4wfp4_preshuffle`, under the name that vLLM calls. `x` and `w` are aiter's names for the first two."""
    if x is None and w is None:
        return _gemm("afp4wfp4_preshuffle", (x_fp4, x_scales, w_preshuf, w_scales), dtype, y, config, skip_reduce)
    if (x is not None and x_fp4 is not None) or (w is not None and w_preshuf is not None):
        raise TypeError("an operand is given twice; expected one of x and x_fp4, and one of w and w_preshuf")
    operands = x_fp4 if x is None else x, x_scales, w_preshuf if w is None else w, w_scales
    return _gemm("afp4wfp4_preshuffled_weight_scales", operands, dtype, y, config, skip_reduce)


def gemm_afp4wfp4_pre_quant(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
) -> Tensor:
    """W4A4: `gemm_a16wfp4` with `atomic_add=True`, so the product is added to a given `y`."""
    return gemm_a16wfp4(x, w, w_scales, True, dtype, y, config)


def gemm_a8wfp4(
    x: Tensor,
    w: Tensor,
    y: Tensor | None,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    config: Config = None,
) -> Tensor:
    """W4A8 of e4m3 x (M, K), each row times its float in `x_scales` (M, 1), and plain weights (N, K/2)."""
    checks.tensor("x", x)
    checks.dtype("x's dtype", x.dtype, tuple(_FP8_FORMS))
    return _gemm(_FP8_FORMS[x.dtype], (x.bfloat16(), x_scales, w, w_scales), dtype, y, config)


def gemm_a4w4(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    alpha: float | None = 1.0,
    beta: float | None = 0.0,
    bpreshuffle: bool | None = True,
    apreshuffle: bool | None = False,
    global_A_scale: Tensor | None = None,
    global_B_scale: Tensor | None = None,
) -> Tensor:
    """W4A4: `alpha * A @ B.T + beta * bias`, for quantised A (..., K/2) and B (N, K/2).

    B comes from `shuffle_weight` unless `bpreshuffle=False`. Both scales come from `e8m0_shuffle`.
    `bias` broadcasts to (M, N), where M counts all of A's rows. The last three must keep their defaults.
    """
    if apreshuffle is not False and apreshuffle is not None and checks.flag("apreshuffle", apreshuffle):
        raise checks.unsupported("apreshuffle", apreshuffle, "False, with A in the plain layout")
    if global_A_scale is not None or global_B_scale is not None:
        name = "global_B_scale" if global_A_scale is None else "global_A_scale"
        raise ValueError(f"{name} is given; expected None, as it belongs to NVFP4, which is another format")
    form = "a4w4_preshuffle" if bpreshuffle is None or checks.flag("bpreshuffle", bpreshuffle) else "a4w4"
    tensors = _operands(form, A, A_scale, B, B_scale) | {"bias": bias}
    checks.rank("A", A.shape, "(..., K/2)", 1)
    checks.dtype("dtype", dtype, checks.FLOATS)
    alpha = 1.0 if alpha is None else checks.number("alpha", alpha)
    beta = 0.0 if beta is None else checks.number("beta", beta)
    if bias is not None:
        checks.tensor("bias", bias)
        if beta == 0:
            raise ValueError("beta is 0, which would drop the given bias; expected beta=1.0 to add it, or bias=None")
    options = Options(form=form, dtype=dtype, alpha=alpha, beta=beta)
    if A.dim() == 2:
        return GEMM(options, tensors)
    checks.dtype("A's dtype", A.dtype, checks.DATA)
    y = GEMM(options, tensors | {"x": as_rows(A)})
    return y.view(*A.shape[:-1], y.shape[1])


def batched_gemm_a16wfp4(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
    transpose_bm: bool | None = False,
    prequant: bool = True,
    y_scale: Tensor | None = None,
) -> Tensor:
    """W4A4 of each matrix of x (B, M, K) and its plain weights (B, N, K/2); weight-only with `prequant=False`.

    The result is (B, M, N), or (M, B, N) with `transpose_bm`. `y_scale`, a tensor of one element, divides it.
    K is never split.
    """
    _operands("a16wfp4", x, None, w, w_scales)
    checks.optional_tensor("y_scale", y_scale)
    options = Options(
        dtype=checks.result_dtype(dtype, "y", y),
        config=hints.encode(config),
        transpose_bm=transpose_bm is not None and checks.flag("transpose_bm", transpose_bm),
        quantize_input=checks.flag("prequant", prequant),
    )
    tensors = {"x": x, "w": w, "w_scales": w_scales, "y_scale": y_scale}
    result = BATCHED(options, tensors, _first_rows(y, result_shape(options, tensors), 0 if options.transpose_bm else 1))
    return result if y is None else y


def batched_gemm_afp4wfp4_pre_quant(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
) -> Tensor:
    """W4A4: `batched_gemm_a16wfp4`, under the name that SGLang calls. A given `y` is overwritten."""
    return batched_gemm_a16wfp4(x, w, w_scales, dtype, y, config)


def dynamic_mxfp4_quant(x: Tensor, scaling_mode: str = "even", shuffle: bool = False) -> tuple[Tensor, Tensor]:
    """`quantize`, under aiter's name. With `shuffle` the scales are written as `e8m0_shuffle` would return them.

    K may be any multiple of 4. A last block that is not whole is quantised as if zeros filled it.
    """
    checks.tensor("x", x)
    checks.choice("scaling_mode", scaling_mode, ROUNDING_CARRY)
    options = Options(rounding=scaling_mode, shuffle=checks.flag("shuffle", shuffle))
    k = x.shape[-1] if x.ndim else 0
    if k % BLOCK == 0:
        return QUANTIZE(options, {"x": x})
    checks.dtype("x's dtype", x.dtype, checks.FLOATS)
    if k % _QUANT_K_MULTIPLE:
        raise ValueError(f"x has shape {tuple(x.shape)}, so K is {k}; expected a multiple of {_QUANT_K_MULTIPLE}")
    data, scales = QUANTIZE(options, {"x": torch.nn.functional.pad(x, (0, BLOCK - k % BLOCK))})
    return data[..., : k // 2].clone(memory_format=torch.contiguous_format), scales


def per_1x32_f4_quant_hip(
    x: Tensor,
    scale: None = None,
    quant_dtype: torch.dtype = torch.float4_e2m1fn_x2,
    shuffle: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> tuple[Tensor, Tensor]:
    """`quantize` with the rounding "rceil", as `float4_e2m1fn_x2` data and `float8_e8m0fnu` scales.

    `num_rows` and its factor only let aiter skip the last rows. Here every row is written.
    """
    checks.tensor("x", x)
    checks.optional_tensor("num_rows", num_rows)
    if scale is not None:
        raise ValueError("scale is given; expected None, as the scales are found from x")
    checks.dtype("quant_dtype", quant_dtype, (torch.float4_e2m1fn_x2,))
    data, scales = QUANTIZE(Options(rounding=HIP_ROUNDING, shuffle=checks.flag("shuffle", shuffle)), {"x": x})
    return data.view(quant_dtype), scales.view(torch.float8_e8m0fnu)
