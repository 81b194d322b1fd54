"""Checks a GEMM call once and describes it: sizes, layouts and epilogue. A description holds no address."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from . import checks, hints, overlap
from .checks import Info
from .format import BLOCK
from .layouts import DATA_GROUP, SCALE_GROUP, cdiv, round_up, shuffled_scales_shape
from .storage import ARRANGEMENTS, Facts

# What becomes of x: quantised by the call, used as it is, or quantised by the caller.
Mode = Literal["w4a4", "weight_only", "prequantized"]
# A shuffled operand keeps its plain shape ("shuffled"), or is viewed with one row per group ("grouped").
Arrangement = Literal["plain", "shuffled", "grouped"]

SPLIT_GRANULE = 512  # a split that NUM_KSPLIT forces cuts K at multiples of this, on every backend


class Form(NamedTuple):
    """How one public function lays out and names its operands."""

    mode: Mode
    w: Arrangement
    scales: Arrangement
    names: tuple[str, ...] = ("x", "x_scales", "w", "w_scales")


_A4W4 = ("A", "A_scale", "B", "B_scale")
FORMS = {
    "a16wfp4": Form("w4a4", "plain", "plain"),
    "a16wfp4_preshuffle": Form("w4a4", "grouped", "grouped"),
    "weight_only_preshuffle": Form("weight_only", "grouped", "grouped"),
    "afp4wfp4": Form("prequantized", "plain", "plain"),
    "afp4wfp4_preshuffle": Form("prequantized", "grouped", "grouped", ("x_fp4", "x_scales", "w_preshuf", "w_scales")),
    "a4w4": Form("prequantized", "plain", "shuffled", _A4W4),
    "a4w4_preshuffle": Form("prequantized", "shuffled", "shuffled", _A4W4),
}


class Options(NamedTuple):
    """The arguments of a GEMM call that are not tensors."""

    form: str
    dtype: torch.dtype
    hints: tuple[int, ...] = ()
    skip_reduce: bool = False
    accumulate: bool = False
    alpha: float = 1.0
    beta: float = 1.0


class MatmulOptions(NamedTuple):
    """The same for `matmul`."""

    facts: Facts
    dtype: torch.dtype
    quantize_input: bool = False
    activation: str | None = None
    batch_invariant: bool = False


class Layout(NamedTuple):
    """Where a matrix's elements lie. `gemm/addresses.py` turns this into offsets."""

    row_stride: int  # when shuffled, from one group of rows to the next
    column_stride: int
    shuffled: bool = False
    # A group that is spread over tensor rows with gaps between them: those rows' length and stride.
    fold: int = 0
    fold_stride: int = 0
    tiled: bool = False  # Hopper's prepared layout; `row_stride` goes from one 64 rows to the next
    matrix_stride: int = 0  # in a stack


class Operand(NamedTuple):
    name: str  # the tensor's key when a plan is run
    dtype: torch.dtype
    layout: Layout
    skew: int  # bytes from a 16-byte boundary to its start
    extent: int  # elements from its first to its last

    @property
    def aligned(self) -> bool:
        return not self.skew


class Epilogue(NamedTuple):
    """y = activation(alpha * sum + beta * bias). Accumulating into y is y as its own bias."""

    y: Operand
    bias: Operand | None = None
    alpha: float = 1.0
    beta: float = 1.0
    activation: str | None = None


class Stack(NamedTuple):
    """Several weight matrices, each with a run of x's rows: experts with `offsets`, else a batch of equal runs."""

    matrices: int
    offsets: Operand | None = None
    divisor: Operand | None = None  # one element, which divides the result


@dataclass(frozen=True)
class Problem:
    m: int
    n: int
    k: int
    mode: Mode
    x: Operand  # (M, K) floats, or (M, K/2) bytes when prequantised
    x_scales: Operand | None
    w: Operand
    w_scales: Operand
    epilogue: Epilogue
    hints: tuple[int, ...] = ()
    skip_reduce: bool = False
    facts: Facts = Facts(0, 0, 0)  # of a prepared weight; the default allows nothing
    batch_invariant: bool = False
    stack: Stack | None = None

    @property
    def forced_span(self) -> int | None:
        """How much of K each split must cover, or None when the backend chooses."""
        return self.k if self.stack or self.batch_invariant else forced_span(self.k, self.hints)


def forced_span(k: int, codes: tuple[int, ...]) -> int | None:
    count = hints.split_count(codes)
    if count == hints.UNSET:
        return None
    return k if count == 1 or k < 2 * SPLIT_GRANULE else round_up(cdiv(k, count), SPLIT_GRANULE)


def dense(name: str, dtype: torch.dtype, rows: int, columns: int) -> Operand:
    """A row-major matrix that the call allocates."""
    return Operand(name, dtype, Layout(columns, 1), 0, rows * columns)


def operand(name: str, view: Info, layout: Layout | None = None) -> Operand:
    dtype = torch.uint8 if view.dtype.itemsize == 1 else view.dtype
    return Operand(name, dtype, layout or Layout(view.strides[-2], view.strides[-1]), view.skew, view.extent)


def _shuffled(name: str, view: Info, rows_per_group: int) -> Operand:
    (row_stride, column_stride), width = view.strides, view.shape[1]
    fold = (width, row_stride) if rows_per_group > 1 and row_stride != width * column_stride else (0, 0)
    return operand(name, view, Layout(rows_per_group * row_stride, column_stride, True, *fold))


def sizes(form: Form, x: Sequence[int], w: Sequence[int]) -> tuple[int, int, int]:
    """M, N and K from the shapes of x and w, which may be symbolic."""
    packed = form.mode == "prequantized"
    checks.rank(form.names[0], x, "(M, K/2)" if packed else "(M, K)", 2, 2)
    checks.rank(form.names[2], w, "(N/16, 8*K)" if form.w == "grouped" else "(N, K/2)", 2, 2)
    return x[0], w[0] * (DATA_GROUP if form.w == "grouped" else 1), x[1] * (2 if packed else 1)


def _weights(form: Form, w: Info, n: int, k: int) -> Operand:
    x_name, _, name, _ = form.names
    checks.dtype(f"{name}'s dtype", w.dtype, checks.DATA)
    shape, grouped = tuple(w.shape), form.w == "grouped"
    if shape[1] != (columns := 8 * k if grouped else k // 2):
        cause = ""
        if shape[1] == k // 2:
            cause = ". These look like plain weights: call preshuffle"
        elif shape[1] == 8 * k:
            cause = ". These look like preshuffled weights: call the _preshuffle function"
        elif shape[0] == k // 2:
            cause = ". The weights look transposed"
        expected = f"({'N/16' if grouped else 'N'}, {columns})"
        raise ValueError(f"{name} has shape {shape}; expected {expected}, as {x_name} has K = {k}{cause}")
    if form.w == "plain":
        return operand("w", w)
    check_shufflable(name, shape, n, k)
    return _shuffled("w", w, 1 if grouped else DATA_GROUP)


def check_shufflable(name: str, shape: Sequence[int], n: int, k: int) -> None:
    if n % DATA_GROUP or k % 64:
        raise ValueError(
            f"{name} has shape {tuple(shape)}, so N is {n} and K is {k}; the shuffled layout needs N to be a "
            "multiple of 16 and K of 64. The plain layout takes any N"
        )


def _scales(key: str, name: str, scales: Info, arrangement: Arrangement, rows: int, k: int) -> Operand:
    checks.dtype(f"{name}'s dtype", scales.dtype, checks.SCALES)
    shape, plain = tuple(scales.shape), (rows, k // BLOCK)
    if arrangement == "plain":
        checks.plain_scales(name, shape, plain)
        return operand(key, scales)
    # aiter pads the rows to 256 and vLLM to 32.
    per_group = 1 if arrangement == "grouped" else SCALE_GROUP
    padded_rows, padded_columns = shuffled_scales_shape(*plain)
    least, most = cdiv(rows, SCALE_GROUP) * per_group, padded_rows // SCALE_GROUP * per_group
    columns = padded_columns * SCALE_GROUP // per_group
    if len(shape) != 2 or shape[0] not in range(least, most + 1, per_group) or shape[1] != columns:
        cause = ""
        if shape == plain:
            cause = ". These look like plain scales: call preshuffle or e8m0_shuffle"
        elif arrangement == "grouped" and shape[1:] == (padded_columns,):
            cause = f". View e8m0_shuffle's result as (-1, {columns})"
        expected = f"{(least, columns)}" + (f", or padded up to {(most, columns)}" if most > least else "")
        raise ValueError(f"{name} has shape {shape}; expected shuffled scales of shape {expected}{cause}")
    return _shuffled(key, scales, per_group)


def epilogue(
    shape: tuple[int, int], dtype: torch.dtype, out_name: str, out: Info | None, bias: Info | None
) -> Epilogue:
    """Checks the output and the bias. The caller has checked the output's shape."""
    y = dense("y", dtype, *shape)
    if out is not None:
        checks.dtype(f"{out_name}'s dtype", out.dtype, checks.FLOATS)
        overlap.check_distinct(out_name, out)
        y = operand("y", out)
    if bias is None:
        return Epilogue(y)
    checks.dtype("bias's dtype", bias.dtype, checks.FLOATS)
    return Epilogue(y, operand("bias", bias, Layout(*checks.broadcast_strides("bias", bias, shape))))


def describe(
    options: Options, x: Info, x_scales: Info | None, w: Info, w_scales: Info, bias: Info | None, y: Info | None
) -> Problem:
    form = FORMS[options.form]
    x_name, x_scales_name, _, w_scales_name = form.names
    named = zip((*form.names, "bias", "y"), (x, x_scales, w, w_scales, bias, y), strict=True)
    checks.same_device({name: view.device for name, view in named if view is not None})
    m, n, k = sizes(form, x.shape, w.shape)
    checks.dtype(f"{x_name}'s dtype", x.dtype, checks.DATA if form.mode == "prequantized" else checks.HALVES)
    checks.whole_blocks(x_name, x.shape, k)
    weights = _weights(form, w, n, k)
    weight_scales = _scales("w_scales", w_scales_name, w_scales, form.scales, n, k)
    input_scales = None
    if x_scales is not None:
        few_rows = form.scales == "grouped" and m < SCALE_GROUP
        input_scales = _scales("x_scales", x_scales_name, x_scales, "plain" if few_rows else form.scales, m, k)

    if y is not None and (len(y.shape) != 2 or y.shape[0] < m or y.shape[1] != n):
        raise ValueError(f"y has shape {tuple(y.shape)}; expected {(m, n)}, or more rows than that")
    finish = epilogue((m, n), options.dtype, "y", y, bias)._replace(alpha=options.alpha, beta=options.beta)
    if options.accumulate:
        finish = finish._replace(bias=finish.y)
    return Problem(
        m, n, k, form.mode, operand("x", x), input_scales, weights, weight_scales, finish, options.hints,
        options.skip_reduce,
    )  # fmt: skip


def describe_matmul(
    options: MatmulOptions, x: Info, data: Info, scales: Info, bias: Info | None, out: Info | None
) -> Problem:
    """x and `out` are matrices whose sizes the caller has checked."""
    named = {"weight": data, "x": x, "bias": bias, "out": out}
    checks.same_device({name: view.device for name, view in named.items() if view is not None})
    checks.dtype("x's dtype", x.dtype, checks.HALVES)
    facts, m = options.facts, x.shape[0]
    arrangement = ARRANGEMENTS[facts.arrangement]
    w, w_scales = (
        operand(name, view, Layout(view.strides[-2], 1, arrangement == "grouped", tiled=arrangement == "tiled"))
        for name, view in (("w", data), ("w_scales", scales))
    )
    finish = epilogue((m, facts.n), options.dtype, "out", out, bias)._replace(activation=options.activation)
    return Problem(
        m, facts.n, facts.k, "w4a4" if options.quantize_input else "weight_only", operand("x", x), None, w, w_scales,
        finish, facts=facts, batch_invariant=options.batch_invariant,
    )  # fmt: skip


def rows_of(shape: Sequence[int]) -> int:
    """How many rows a tensor (..., K) has."""
    return math.prod(shape[:-1])
