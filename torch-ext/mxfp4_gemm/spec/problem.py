"""A checked GEMM call, described by sizes, strides and types. It holds no address, so it can be cached."""

import enum
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ..formats.prepared import LAYOUTS, PLAIN, WeightKind
from . import checks, hints
from .activations import Gate
from .checks import Info
from .options import Options
from .rows import Rows

Tensors = dict[str, Any]  # a call's tensors and buffers by name, with None for those that it lacks


class Addressing(NamedTuple):
    """Where a matrix's elements lie. `gemm/addresses.py` turns this into offsets."""

    row_stride: int  # in a layout other than the plain one, from one group of rows to the next
    column_stride: int = 1
    layout: str = PLAIN.name
    # A shuffled group that is spread over tensor rows with gaps between them: those rows' length and stride.
    fold: int = 0
    fold_stride: int = 0
    matrix_stride: int = 0  # in a stack
    # In aiter's stacks, runs of so many of the gate's rows alternate with up's. Kernels count single rows in turn.
    gate_run: int = 0


class Operand(NamedTuple):
    name: str  # the tensor's key when a plan is run
    dtype: torch.dtype
    addressing: Addressing
    misalignment: int  # bytes from a 16-byte boundary to its start
    extent: int  # elements from its first to its last

    @property
    def in_vectors(self) -> bool:
        """Whether a matrix of bytes lies in aligned runs of 16."""
        where = self.addressing
        aligned = (self.misalignment | where.row_stride | where.matrix_stride) % checks.VECTOR_BYTES == 0
        return aligned and where.column_stride == 1 and not where.fold

    def view(self, tensors: Tensors, *shape: int) -> torch.Tensor:
        """The elements that a kernel would reach, as a matrix or a stack, whatever shape their tensor has."""
        strides = self.addressing.matrix_stride, self.addressing.row_stride, self.addressing.column_stride
        return tensors[self.name].as_strided(shape, strides[-len(shape) :])


class Format(enum.Enum):
    FLOAT = enum.auto()  # bf16 or fp16
    MXFP4 = enum.auto()
    FP8 = enum.auto()  # e4m3, with a power of two for each row


QUANTIZED_TO = {False: None, checks.FP8: Format.FP8, True: Format.MXFP4}  # by `quantize_input`


class Rotation(NamedTuple):
    """Each run of `side` columns of x is multiplied by this square matrix."""

    matrix: Operand
    side: int
    one_tile: bool = False  # for every M, because the tile may decide the order of its sums


class Input(NamedTuple):
    """x, and what becomes of it before it is multiplied."""

    values: Operand  # (M, K) floats or e4m3, or (M, K/2) bytes of MXFP4
    scales: Operand | None = None  # of its blocks, unless it is floats
    quantize_to: Format | None = None
    rounding: str = "even"  # of quantising to MXFP4
    rotation: Rotation | None = None  # which comes before any quantising
    gather: bool = False  # after that, row r of the product takes the row that the buffer "sources" names
    live: Operand | None = None  # one element: how many of the first rows are used. A pass may skip the others

    @property
    def given(self) -> Format:
        if self.scales is None:
            return Format.FLOAT
        return Format.FP8 if self.values.dtype == torch.float8_e4m3fn else Format.MXFP4

    @property
    def multiplied_as(self) -> Format:
        return self.quantize_to or self.given


class Epilogue(NamedTuple):
    """y = activation(alpha * sum / divisor + beta * bias). Accumulating into y is y as its own bias."""

    y: Operand
    bias: Operand | None = None
    alpha: float = 1.0
    beta: float = 1.0
    divisor: Operand | None = None  # one element
    row_factors: Operand | None = None  # (M, 1), which multiply the sum as alpha does
    activation: str | None = None
    gate: Gate | None = None  # in place of an activation, in a layer's first product. y may then have N/2 columns
    bias_in_halves: bool = False  # the even columns' bias comes first, and then the odd ones'
    quantize_as: Input | None = None  # a gate's results are rounded as this x of the next product would be, to a bf16 y
    y_scales: Operand | None = None  # or to a y of MXFP4 or e4m3 bytes, with these scales for its blocks
    read_next: bool = False  # the next launch reads y, so the cache should keep it


class Stack(NamedTuple):
    """Several weight matrices, each with a run of x's rows: experts with `offsets`, else a batch of equal runs."""

    matrices: int
    offsets: Operand | None = None
    # In a layer of experts, how many the router chose among. It lists the tiles itself, and `offsets` is not read.
    routed_among: int = 0


@dataclass(frozen=True, kw_only=True)
class Problem:
    m: int  # for the largest M of the size class
    n: int
    k: int
    x: Input
    w: Operand
    w_scales: Operand
    epilogue: Epilogue
    weight_kind: WeightKind = WeightKind()  # of a prepared weight; the default promises nothing
    stack: Stack | None = None
    hints: tuple[int, ...] = ()
    skip_reduce: bool = False
    batch_invariant: bool = False
    transposed: bool = False  # for an input's gradient: the weights are (K, N)
    top_k: int = 1

    @property
    def rows(self) -> Rows:
        """`m` for the call's own M. A layer of experts has a row for each of a token's picks."""
        return Rows.of(self.m // self.top_k) * self.top_k

    @property
    def forced_span(self) -> int | None:
        """How much of K each split must cover, or None when the backend chooses."""
        unsplit = self.batch_invariant or (self.stack and not self.stack.routed_among)
        return self.k if unsplit else hints.forced_span(self.k, self.hints)

    @property
    def ungathered(self) -> "Problem":
        """For the passes over x, which take its own rows."""
        return (
            replace(self, m=self.m // self.top_k, top_k=1, x=self.x._replace(gather=False)) if self.x.gather else self
        )


class ExpertLayer(NamedTuple):
    """Two products on the router's picks, sorted by expert, and each token's weighted sum of the second's rows."""

    gate_up: Problem
    down: Problem  # its tensors' keys are those in DOWN_KEYS
    experts: int
    ids: Operand
    weights: Operand
    expert_map: Operand | None
    mapped: int  # that map's length
    y: Operand


DOWN_KEYS = {name: f"down_{name}" for name in ("w", "w_scales", "bias")}


def dense(name: str, dtype: torch.dtype, rows: int, columns: int, layout: str = PLAIN.name) -> Operand:
    """A row-major matrix that the call allocates."""
    addressing = Addressing(row_stride=columns, layout=layout)
    return Operand(name=name, dtype=dtype, addressing=addressing, misalignment=0, extent=rows * columns)


def operand(name: str, view: Info, **changes: Any) -> Operand:
    """A caller's matrix, or stack. `changes` are fields of `Addressing` that its strides don't give."""
    matrix_stride, row_stride, column_stride = (0, 0, 0, *view.strides)[-3:]
    addressing = Addressing(row_stride=row_stride, column_stride=column_stride, matrix_stride=matrix_stride)
    return Operand(
        name=name,
        dtype=torch.uint8 if view.dtype.itemsize == 1 else view.dtype,
        addressing=addressing._replace(**changes),
        misalignment=view.misalignment,
        extent=view.extent,
    )


def float_input(x: Info, quantize_to: Format | None, **changes: Any) -> Input:
    checks.dtype("x's dtype", x.dtype, checks.HALVES)
    return Input(values=operand("x", x, **changes), quantize_to=quantize_to)


def chosen_input(x: Info, k: int, rotation: Info | None, options: Options) -> Input:
    """x as `matmul` and `grouped_matmul` take it."""
    given = float_input(x, QUANTIZED_TO[checks.product(options.quantize_input, options.rounding)])._replace(
        rounding=options.rounding
    )
    if rotation is None:
        return given
    checks.rotation(rotation, k)
    matrix, side = operand("rotation", rotation), rotation.shape[0]
    return given._replace(rotation=Rotation(matrix=matrix, side=side, one_tile=options.batch_invariant))


def check_parts(kind: WeightKind, data: Info | torch.Tensor, scales: Info | torch.Tensor) -> None:
    shapes, stack = LAYOUTS[kind.layout].shapes(kind.n, kind.k), data.shape[:-2][:1]
    if (data.shape, scales.shape) != ((*stack, *shapes[0]), (*stack, *shapes[1])):
        raise ValueError(
            f"the weight's data and scales have shapes {tuple(data.shape)} and {tuple(scales.shape)}; expected "
            f"{shapes[0]} and {shapes[1]} for each matrix. Give a layer new weights with load_state_dict"
        )


def prepared_weight(kind: WeightKind, data: Info, scales: Info) -> dict[str, Any]:
    """The fields of a `Problem` that a prepared weight decides. A layer's buffers come here unchecked."""
    check_parts(kind, data, scales)
    for part in data, scales:
        if part.dtype.itemsize != 1 or (part.shape[-1] > 1 and part.strides[-1] != 1):
            raise ValueError("the weight's rows are not runs of bytes. Give a layer new weights with load_state_dict")
    layout = LAYOUTS[kind.layout].name
    w, w_scales = (operand(*pair, column_stride=1, layout=layout) for pair in (("w", data), ("w_scales", scales)))
    return {"n": kind.n, "k": kind.k, "w": w, "w_scales": w_scales, "weight_kind": kind}


def output(name: str, out: Info | None, dtype: torch.dtype, m: int, n: int) -> Operand:
    """The result: a contiguous matrix, or an `out` with strides of its own."""
    checks.dtype(f"{name}'s dtype", dtype, checks.FLOATS)
    return operand("y", out) if out else dense("y", dtype, m, n)


def experts(offsets: Info, data: Info) -> Stack:
    checks.dtype("offsets' dtype", offsets.dtype, (torch.int32,))
    cause = ". Leave out the leading 0" * (tuple(offsets.shape) == (data.shape[0] + 1,))
    checks.exact_shape("offsets", offsets, (data.shape[0],), f", each expert's end{cause}")
    return Stack(matrices=data.shape[0], offsets=operand("offsets", offsets))


def stacked_bias(name: str, bias: Info | None, experts: int, n: int) -> Operand | None:
    if bias is None:
        return None
    checks.exact_shape(name, bias, (experts, n), ", a row for each expert")
    checks.dtype(f"{name}'s dtype", bias.dtype, checks.FLOATS)
    return operand("bias", bias, row_stride=0, matrix_stride=bias.strides[0])


def broadcast_bias(bias: Info | None, x: Info, n: int) -> Operand | None:
    if bias is None:
        return None
    checks.dtype("bias's dtype", bias.dtype, checks.FLOATS)
    row_stride, column_stride = checks.broadcast_strides("bias", bias, (x.shape[-2], n))
    return operand("bias", bias, row_stride=row_stride, column_stride=column_stride)
