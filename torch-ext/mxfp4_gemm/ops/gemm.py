"""The op behind aiter's GEMMs: x times raw weights, which are tensors in the plain or the shuffled layout."""

from dataclasses import replace
from typing import NamedTuple

import torch

from ..formats import shuffled
from ..formats.mxfp4 import BLOCK
from ..formats.prepared import SHUFFLED
from ..formats.shuffled import DATA_GROUP, SCALE_GROUP
from ..formats.sizes import cdiv, round_up, size_class
from ..runtime.dispatch import Op, check_traced
from ..runtime.routine import Routine
from ..spec import checks, hints, problem
from ..spec.checks import Info
from ..spec.options import Options
from ..spec.problem import Epilogue, Format, Input, Operand, Problem, Tensors, operand

Tensor = torch.Tensor
_KEYS = ("x", "x_scales", "w", "w_scales")


class Form(NamedTuple):
    """How one public function lays out and names its operands."""

    packed_x: bool = False  # the caller has quantised x
    quantize_to: Format | None = None  # the call does
    row_factors: bool = False  # x's scales are a float for each row
    shuffled_w: bool = False
    shuffled_scales: bool = False
    by_group: bool = False  # shuffled tensors are viewed with one row for each group, not in their plain shapes
    names: tuple[str, ...] = _KEYS


_PRESHUFFLED = Form(shuffled_w=True, shuffled_scales=True, by_group=True)
_A4W4 = Form(packed_x=True, shuffled_scales=True, names=("A", "A_scale", "B", "B_scale"))
FORMS = {
    "a16wfp4": Form(quantize_to=Format.MXFP4),
    "a16wfp4_preshuffle": _PRESHUFFLED._replace(quantize_to=Format.MXFP4),
    "weight_only_preshuffle": _PRESHUFFLED,
    "afp4wfp4": Form(packed_x=True),
    "afp4wfp4_preshuffle": _PRESHUFFLED._replace(packed_x=True, names=("x_fp4", "x_scales", "w_preshuf", "w_scales")),
    "afp4wfp4_preshuffled_weight_scales": _PRESHUFFLED._replace(packed_x=True),
    "a8wfp4": Form(quantize_to=Format.FP8, row_factors=True),
    "weight_only_a8wfp4": Form(row_factors=True),
    "a4w4": _A4W4,
    "a4w4_preshuffle": _A4W4._replace(shuffled_w=True),
}


def sizes(form: Form, x: Info | Tensor, w: Info | Tensor) -> tuple[int, int, int]:
    """M, N and K, which may be symbolic."""
    checks.rank(form.names[0], x.shape, "(M, K/2)" if form.packed_x else "(M, K)", 2, 2)
    checks.rank(form.names[2], w.shape, "(N/16, 8*K)" if form.by_group else "(N, K/2)", 2, 2)
    return x.shape[0], w.shape[0] * (DATA_GROUP if form.by_group else 1), x.shape[1] * (2 if form.packed_x else 1)


def _shuffled(key: str, view: Info, rows_per_group: int) -> Operand:
    (row_stride, column_stride), width = view.strides, view.shape[1]
    fold, fold_stride = (width, row_stride) if rows_per_group > 1 and row_stride != width * column_stride else (0, 0)
    group_stride = rows_per_group * row_stride
    return operand(key, view, layout=SHUFFLED.name, row_stride=group_stride, fold=fold, fold_stride=fold_stride)


def _weights(form: Form, w: Info, n: int, k: int) -> Operand:
    x_name, _, name, _ = form.names
    checks.dtype(f"{name}'s dtype", w.dtype, checks.DATA)
    shape, group_bytes = tuple(w.shape), DATA_GROUP * k // 2
    if shape[1] != (columns := group_bytes if form.by_group else k // 2):
        cause = ""
        if shape[1] == k // 2:
            cause = ". These look like plain weights: call preshuffle"
        elif shape[1] == group_bytes:
            cause = ". These look like preshuffled weights: call the _preshuffle function"
        elif shape[0] == k // 2:
            cause = ". The weights look transposed"
        expected = f"({'N/16' if form.by_group else 'N'}, {columns})"
        raise ValueError(f"{name} has shape {shape}; expected {expected}, as {x_name} has K = {k}{cause}")
    if not form.shuffled_w:
        return operand("w", w)
    shuffled.check_fits(name, shape, n, k)
    return _shuffled("w", w, 1 if form.by_group else DATA_GROUP)


def _are_shuffled(form: Form, key: str, rows: int) -> bool:
    """aiter's `_preshuffle` functions take x's scales plain where they would not fill one group."""
    return form.shuffled_scales and not (key == "x_scales" and form.by_group and rows < SCALE_GROUP)


def _scales(form: Form, key: str, scales: Info, rows: int, k: int) -> Operand:
    name, shape, plain = form.names[_KEYS.index(key)], tuple(scales.shape), (rows, k // BLOCK)
    checks.dtype(f"{name}'s dtype", scales.dtype, checks.SCALES)
    if not _are_shuffled(form, key, rows):
        checks.plain_scales(name, shape, plain)
        return operand(key, scales)
    # aiter pads the rows to 256 and vLLM to 32.
    per_group = 1 if form.by_group else SCALE_GROUP
    padded_rows, padded_columns = shuffled.scales_shape(*plain)
    least, most = cdiv(rows, SCALE_GROUP) * per_group, padded_rows // SCALE_GROUP * per_group
    columns = padded_columns * SCALE_GROUP // per_group
    if len(shape) != 2 or shape[0] not in range(least, most + 1, per_group) or shape[1] != columns:
        cause = ""
        if shape == plain:
            cause = ". These look like plain scales: call preshuffle or e8m0_shuffle"
        elif form.by_group and shape[1:] == (padded_columns,):
            cause = f". View e8m0_shuffle's result as (-1, {columns})"
        expected = f"{(least, columns)}" + (f", or padded up to {(most, columns)}" if most > least else "")
        raise ValueError(f"{name} has shape {shape}; expected shuffled scales of shape {expected}{cause}")
    return _shuffled(key, scales, per_group)


def _row_factors(scales: Info, rows: int) -> Operand:
    checks.dtype("x_scales's dtype", scales.dtype, checks.FLOATS)
    checks.exact_shape("x_scales", scales, (rows, 1), ", a factor for each row of x")
    return operand("x_scales", scales, column_stride=0)


def _describe(
    options: Options,
    m: int,
    *,
    x: Info,
    x_scales: Info | None = None,
    w: Info,
    w_scales: Info,
    bias: Info | None = None,
    y: Info | None = None,
) -> Problem:
    form = FORMS[options.form]
    count, n, k = sizes(form, x, w)
    checks.dtype(f"{form.names[0]}'s dtype", x.dtype, checks.DATA if form.packed_x else checks.HALVES)
    checks.whole_blocks(form.names[0], x.shape, k)
    weights, weight_scales = _weights(form, w, n, k), _scales(form, "w_scales", w_scales, n, k)
    if x_scales is None or form.row_factors:
        rows = problem.float_input(x, form.quantize_to)
    else:
        rows = Input(values=operand("x", x), scales=_scales(form, "x_scales", x_scales, count, k))
    result = problem.output("y", y, options.dtype, m, n)
    addend = result if options.accumulate else problem.broadcast_bias(bias, x, n)
    factors = _row_factors(x_scales, count) if x_scales and form.row_factors else None
    return Problem(
        m=m,
        n=n,
        k=k,
        x=rows,
        w=weights,
        w_scales=weight_scales,
        epilogue=Epilogue(y=result, bias=addend, alpha=options.alpha, beta=options.beta, row_factors=factors),
        hints=options.config,
        skip_reduce=options.skip_reduce,
    )


def _routines(form: Form) -> tuple[Routine, Routine]:
    """For plain scales of x, or none. Then for shuffled ones, whose shape follows the count of their groups."""
    plain = Routine(
        shape=lambda options, tensors: sizes(form, tensors["x"], tensors["w"])[:2],
        describe=_describe,
        by_row=("x", "x_scales", "bias", "y"),
        names=dict(zip(_KEYS, form.names, strict=True)),
    )
    by_group = replace(
        plain, by_row=("x", "bias", "y"), size_class=lambda m: min(size_class(m), round_up(m, SCALE_GROUP))
    )
    return plain, by_group


_ROUTINES = {name: _routines(form) for name, form in FORMS.items()}


def _run(options: Options, tensors: Tensors, y: Tensor | None = None) -> Tensor:
    form, x = FORMS[options.form], tensors["x"]
    in_groups = form.packed_x and x.dim() == 2 and _are_shuffled(form, "x_scales", x.shape[0])
    return _ROUTINES[options.form][in_groups].run(options, tensors, y)


def _fake(options: Options, tensors: Tensors, y: Tensor | None = None) -> Tensor:
    m, n, k = sizes(FORMS[options.form], x := tensors["x"], tensors["w"])
    check_traced(_ROUTINES[options.form][0], options, tensors | {"y": y})
    if options.skip_reduce and (span := hints.forced_span(k, options.config)) and span < k:
        return x.new_empty((cdiv(k, span), m, n), dtype=torch.float32)
    return x.new_empty((m, n), dtype=options.dtype)


GEMM = Op(
    "gemm",
    schema="(Tensor x, Tensor? x_scales, Tensor w, Tensor w_scales, Tensor? bias, str form, ScalarType dtype, "
    "SymInt[] config, bool skip_reduce, bool accumulate, float alpha, float beta) -> Tensor",
    run=_run,
    fake=_fake,
    writes=True,
)
