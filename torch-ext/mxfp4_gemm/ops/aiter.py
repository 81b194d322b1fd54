"""Functions with aiter's names and argument order. They translate arguments and nothing more.

In all of them a given `y` is written and returned, its dtype wins over `dtype`, and rows past M stay untouched.
`config` takes aiter's keys as hints; only `NUM_KSPLIT` binds. `skip_reduce=True` returns fp32 partials
(splits, M, N) when K is split and the finished (M, N) otherwise; `splitk_reduce` takes either.
"""

from collections.abc import Mapping
from typing import Any

import torch

from ..formats.mxfp4 import ROUNDING_CARRY
from ..runtime.dispatch import is_eager
from ..spec import checks, hints
from ..spec.options import Options
from .batched import BATCHED
from .gemm import FORMS, GEMM, sizes
from .quantize import QUANTIZE, as_rows
from .shuffle import shuffle_data, shuffle_scales

Tensor = torch.Tensor
Config = Mapping[str, Any] | None


def _check_operands(form: str, x: Tensor, x_scales: Tensor | None, w: Tensor, w_scales: Tensor) -> None:
    names = FORMS[form].names
    checks.tensor(names[0], x)
    if FORMS[form].packed_x:
        checks.tensor(names[1], x_scales)
    checks.tensor(names[2], w)
    checks.tensor(names[3], w_scales)


def _gemm(
    form: str,
    operands: tuple[Tensor, Tensor | None, Tensor, Tensor],
    dtype: torch.dtype,
    y: Tensor | None,
    config: Config,
    skip_reduce: bool = False,
    accumulate: bool = False,
) -> Tensor:
    _check_operands(form, *operands)
    dtype, codes = checks.result_dtype(dtype, "y", y), hints.encode(config)
    skip_reduce = checks.flag("skip_reduce", skip_reduce)
    if skip_reduce and not is_eager(*operands, y):
        # A traced result's shape can't depend on the device's plan, so only a forced split yields partials.
        _, _, k = sizes(FORMS[form], operands[0], operands[2])
        skip_reduce = bool((hints.forced_span(k, codes) or k) < k)
        y = None if skip_reduce else y
    accumulate = accumulate and y is not None
    options = Options(form=form, dtype=dtype, config=codes, skip_reduce=skip_reduce, accumulate=accumulate)
    return GEMM(options, *operands, None, out=y)


def gemm_a16wfp4(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    atomic_add: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
) -> Tensor:
    """W4A4, despite the name: quantises x (M, K) to MXFP4, then multiplies by plain weights (N, K/2), transposed.

    `w_scales` is (N, K/32). With `atomic_add` the product is added to `y`, in a fixed order and without atomics.
    """
    accumulate = checks.flag("atomic_add", atomic_add)
    return _gemm("a16wfp4", (x, None, w, w_scales), dtype, y, config, accumulate=accumulate)


def gemm_a16wfp4_preshuffle(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    prequant: bool = True,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
    skip_reduce: bool = False,
) -> Tensor:
    """W4A4 of x (M, K) and weights as `preshuffle` returns them; weight-only with `prequant=False`."""
    form = "a16wfp4_preshuffle" if checks.flag("prequant", prequant) else "weight_only_preshuffle"
    return _gemm(form, (x, None, w, w_scales), dtype, y, config, skip_reduce)


def gemm_afp4wfp4(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
    skip_reduce: bool = False,
) -> Tensor:
    """W4A4 of quantised x (M, K/2) and weights (N, K/2), with plain scales (M, K/32) and (N, K/32)."""
    return _gemm("afp4wfp4", (x, x_scales, w, w_scales), dtype, y, config, skip_reduce)


def gemm_afp4wfp4_preshuffle(
    x_fp4: Tensor,
    w_preshuf: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
    skip_reduce: bool = False,
) -> Tensor:
    """W4A4 of quantised x (M, K/2) and weights as `preshuffle` returns them.

    `x_scales` is plain when M < 32. Otherwise it is shuffled, and viewed with 32 rows in each row as `w_scales` is.
    """
    return _gemm("afp4wfp4_preshuffle", (x_fp4, x_scales, w_preshuf, w_scales), dtype, y, config, skip_reduce)


gemm_afp4wfp4_preshuffled_weight_scales = gemm_afp4wfp4_preshuffle  # the name that vLLM calls


def gemm_afp4wfp4_pre_quant(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
) -> Tensor:
    """W4A4: `gemm_a16wfp4` with `atomic_add=True`, so the product is added to a given `y`."""
    return gemm_a16wfp4(x, w, w_scales, True, dtype, y, config)


def gemm_a4w4(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    alpha: float = 1.0,
    beta: float = 0.0,
    bpreshuffle: bool = True,
) -> Tensor:
    """W4A4: `alpha * A @ B.T + beta * bias`, for quantised A (..., K/2) and B (N, K/2).

    B comes from `shuffle_weight` unless `bpreshuffle=False`. Both scales come from `e8m0_shuffle`.
    `bias` broadcasts to (M, N), where M counts all of A's rows.
    """
    form = "a4w4_preshuffle" if checks.flag("bpreshuffle", bpreshuffle) else "a4w4"
    _check_operands(form, A, A_scale, B, B_scale)
    checks.rank("A", A.shape, "(..., K/2)", 1)
    checks.dtype("dtype", dtype, checks.FLOATS)
    alpha, beta = checks.number("alpha", alpha), checks.number("beta", beta)
    if bias is not None:
        checks.tensor("bias", bias)
        if beta == 0:
            raise ValueError("beta is 0, which would drop the given bias; expected beta=1.0 to add it, or bias=None")
    options = Options(form=form, dtype=dtype, alpha=alpha, beta=beta)
    if A.dim() == 2:
        return GEMM(options, A, A_scale, B, B_scale, bias)
    checks.dtype("A's dtype", A.dtype, checks.DATA)
    y = GEMM(options, as_rows(A), A_scale, B, B_scale, bias)
    return y.view(*A.shape[:-1], y.shape[1])


def batched_gemm_a16wfp4(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
    transpose_bm: bool = False,
    prequant: bool = True,
    y_scale: Tensor | None = None,
) -> Tensor:
    """W4A4 of each matrix of x (B, M, K) and its plain weights (B, N, K/2); weight-only with `prequant=False`.

    The result is (B, M, N), or (M, B, N) with `transpose_bm`. `y_scale`, a tensor of one element, divides it.
    K is never split.
    """
    _check_operands("a16wfp4", x, None, w, w_scales)
    checks.optional_tensor("y_scale", y_scale)
    options = Options(
        dtype=checks.result_dtype(dtype, "y", y),
        config=hints.encode(config),
        transpose_bm=checks.flag("transpose_bm", transpose_bm),
        prequant=checks.flag("prequant", prequant),
    )
    return BATCHED(options, x, w, w_scales, y_scale, out=y)


def dynamic_mxfp4_quant(x: Tensor, scaling_mode: str = "even", shuffle: bool = False) -> tuple[Tensor, Tensor]:
    """`quantize`, under aiter's name. With `shuffle` the scales are written as `e8m0_shuffle` would return them."""
    checks.tensor("x", x)
    checks.choice("scaling_mode", scaling_mode, ROUNDING_CARRY)
    return QUANTIZE(Options(rounding=scaling_mode, shuffle=checks.flag("shuffle", shuffle)), x)


def shuffle_weight(x: Tensor, layout: tuple[int, int] = (16, 16)) -> Tensor:
    """Shuffles MXFP4 data (..., N, K/2), keeping its shape and dtype. N must be a multiple of 16 and K of 64."""
    checks.tensor("x", x)
    if not isinstance(layout, tuple | list) or tuple(layout) != (16, 16):
        raise ValueError(f"layout is {layout!r}; expected (16, 16), the one that the GEMM functions read")
    return shuffle_data("x", x)


def e8m0_shuffle(scale: Tensor) -> Tensor:
    """Shuffles scales (rows, K/32), padding the rows to a multiple of 256 and the columns to one of 8 with 127."""
    checks.tensor("scale", scale)
    return shuffle_scales("scale", scale)
