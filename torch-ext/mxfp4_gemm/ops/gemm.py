"""The op behind aiter's GEMMs: x times raw weights, which are tensors in the plain or the shuffled layout."""

from typing import Any, NamedTuple

import torch

from ..formats import shuffled
from ..formats.mxfp4 import BLOCK
from ..formats.prepared import SHUFFLED
from ..formats.shuffled import DATA_GROUP, SCALE_GROUP
from ..formats.sizes import cdiv
from ..runtime import prepare
from ..runtime.dispatch import Op
from ..runtime.prepare import Call
from ..spec import checks, hints, problem
from ..spec.checks import Info
from ..spec.options import Options
from ..spec.problem import Epilogue, Input, Operand, Problem, operand

Tensor = torch.Tensor
_KEYS = ("x", "x_scales", "w", "w_scales")


class Form(NamedTuple):
    """How one public function lays out and names its operands."""

    packed_x: bool = False  # the caller has quantised x
    quantizes: bool = False  # the call does
    shuffled_w: bool = False
    shuffled_scales: bool = False
    by_group: bool = False  # shuffled tensors are viewed with one row for each group, not in their plain shapes
    names: tuple[str, ...] = _KEYS


_PRESHUFFLED = Form(shuffled_w=True, shuffled_scales=True, by_group=True)
_A4W4 = Form(packed_x=True, shuffled_scales=True, names=("A", "A_scale", "B", "B_scale"))
FORMS = {
    "a16wfp4": Form(quantizes=True),
    "a16wfp4_preshuffle": _PRESHUFFLED._replace(quantizes=True),
    "weight_only_preshuffle": _PRESHUFFLED,
    "afp4wfp4": Form(packed_x=True),
    "afp4wfp4_preshuffle": _PRESHUFFLED._replace(packed_x=True, names=("x_fp4", "x_scales", "w_preshuf", "w_scales")),
    "afp4wfp4_preshuffled_weight_scales": _PRESHUFFLED._replace(packed_x=True),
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


def _scales(form: Form, key: str, scales: Info, rows: int, k: int) -> Operand:
    name, shape, plain = form.names[_KEYS.index(key)], tuple(scales.shape), (rows, k // BLOCK)
    checks.dtype(f"{name}'s dtype", scales.dtype, checks.SCALES)
    # aiter's `_preshuffle` functions take x's scales plain where they would not fill one group.
    if not form.shuffled_scales or (key == "x_scales" and form.by_group and rows < SCALE_GROUP):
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


def describe(
    options: Options, x: Info, x_scales: Info | None, w: Info, w_scales: Info, bias: Info | None, y: Info | None
) -> Call:
    form = FORMS[options.form]
    m, n, k = sizes(form, x, w)
    checks.dtype(f"{form.names[0]}'s dtype", x.dtype, checks.DATA if form.packed_x else checks.HALVES)
    checks.whole_blocks(form.names[0], x.shape, k)
    weights, weight_scales = _weights(form, w, n, k), _scales(form, "w_scales", w_scales, n, k)
    if x_scales is None:
        rows = problem.float_input(x, form.quantizes)
    else:
        rows = Input(values=operand("x", x), scales=_scales(form, "x_scales", x_scales, m, k))
    if y is not None and (len(y.shape) != 2 or y.shape[0] < m or y.shape[1] != n):
        raise ValueError(f"y has shape {tuple(y.shape)}; expected {(m, n)}, or more rows than that")
    result = problem.output("y", y, options.dtype, m, n)
    addend = result if options.accumulate else problem.broadcast_bias(bias, m, n)
    work = Problem(
        m=m,
        n=n,
        k=k,
        x=rows,
        w=weights,
        w_scales=weight_scales,
        epilogue=Epilogue(y=result, bias=addend, alpha=options.alpha, beta=options.beta),
        hints=options.config,
        skip_reduce=options.skip_reduce,
    )
    return Call(work=work, shape=(m, n), names=dict(zip(_KEYS, form.names, strict=True)))


def _run(options: Options, x: Tensor, x_scales: Any, w: Tensor, w_scales: Tensor, bias: Any, y: Any = None) -> Tensor:
    tensors = {"x": x, "x_scales": x_scales, "w": w, "w_scales": w_scales, "bias": bias, "y": y}
    return prepare.execute(describe, options, tensors)


def _fake(options: Options, x: Tensor, x_scales: Any, w: Tensor, *others: Any) -> Tensor:
    m, n, k = sizes(FORMS[options.form], x, w)
    if options.skip_reduce and (span := hints.forced_span(k, options.config)) and span < k:
        return x.new_empty((cdiv(k, span), m, n), dtype=torch.float32)
    return x.new_empty((m, n), dtype=options.dtype)


_OPERANDS = "Tensor x, Tensor? x_scales, Tensor w, Tensor w_scales"
GEMM = Op(
    "gemm",
    schema=f"({_OPERANDS}, Tensor? bias, str form, ScalarType dtype, SymInt[] config, bool skip_reduce, float alpha, "
    "float beta) -> Tensor",
    out_schema=f"(Tensor(a0!) y, {_OPERANDS}, str form, SymInt[] config, bool accumulate) -> ()",
    run=_run,
    fake=_fake,
    describe=describe,
)
