"""A plan is data: the buffers that a call allocates and the Triton launches that fill them. It touches no device.

A size in a grid, a buffer or a kernel's arguments may be `Rows`. The kernel must not specialise on such an argument.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .problem import Operand
from .rows import Rows, sized


class Target(NamedTuple):
    backend: str  # a module of `backends`
    arch: str  # "sm_90", "gfx950"
    units: int  # streaming multiprocessors or compute units


class Pointer(NamedTuple):
    """Stands for the call's tensor, or the plan's buffer, of this name."""

    name: str


class Strided(NamedTuple):
    """A kernel argument: a matrix whose strides are not compiled in, because they may follow M."""

    pointer: Any
    row_stride: int
    column_stride: int


class TensorMap(NamedTuple):
    """A kernel argument: a matrix with contiguous rows, of which NVIDIA's copy engine (TMA) takes a box at a time.

    Whatever a box has outside the matrix arrives as zeros.
    """

    pointer: Pointer
    rows: Any
    columns: int
    row_stride: int
    box: tuple[int, int]
    layout: Any  # of a box in shared memory


class Output(NamedTuple):
    """A kernel argument: the values of an `Epilogue`. What a call lacks is compiled in, as a constant 0."""

    y: Any
    y_scales: Any
    bias: Any
    alpha: Any
    beta: Any
    divisor: Any
    row_factors: Any
    # From one matrix of a stack to the next. Experts share one y.
    y_stride: Any
    bias_stride: Any


class EpilogueSpec(NamedTuple):
    """A kernel constant: which steps of an `Epilogue` there are."""

    divides: bool
    scales_sum: bool
    scales_rows: bool
    adds_bias: bool
    scales_bias: bool
    activation: str | None
    bias_columns: int  # N, if every row has the same bias, and otherwise 0
    bias_in_halves: bool
    eviction: str  # of y from the cache, as Triton names it
    # A `Gate`, whose activation is the one above:
    gates: bool  # y has half the columns
    gate_alpha: float
    gate_beta: float
    limit: float | None
    up_limit: float | None
    # Its results may be quantised, after they are rounded to 16 bits:
    via_fp16: bool
    to_fp8: bool
    carry: int | None  # to MXFP4: see `ROUNDING_CARRY`
    in_blocks: bool  # and stored in that format, with a scale for each block


class Stacked(NamedTuple):
    """A kernel argument: how a stack's matrices share x's rows. `gemm/schedule.py` reads it."""

    table: Any  # of the experts' tiles
    # Compiled in:
    matrices: Any
    batch: Any  # the matrices have equal runs of rows, and no table


class Buffer(NamedTuple):
    name: str
    shape: tuple[int | Rows, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(sized(self.shape)) * self.dtype.itemsize


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[Any, int, int]
    arguments: dict[str, Any]  # every parameter of the kernel, by name
    options: dict[str, Any]  # for the compiler: num_warps and the like

    def sized(self, m: int | None = None) -> "Launch":
        """For a call with `m` rows, or else the most that it serves."""
        maps = {
            name: each._replace(rows=sized(each.rows, m))
            for name, each in self.arguments.items()
            if type(each) is TensorMap
        }
        return self._replace(grid=sized(self.grid, m), arguments=sized(self.arguments, m) | maps)


class ScaledMatmul(NamedTuple):
    """y = x @ w.T by the vendor's GEMM, from FP8 buffers with fp32 factors: one, or one a row. These are names."""

    x: str
    w: str
    x_factors: str
    w_factors: str


class Matmul(NamedTuple):
    """sums = x @ w[:, :columns].T by the vendor's GEMM, from 16-bit operands into fp32. The last two are buffers."""

    x: Operand
    columns: int
    w: str
    sums: str


class PanelMatmul(NamedTuple):
    """y[:, first_column:] = x @ panel by the vendor's GEMM, for as many columns as both have. The panel is a buffer."""

    x: Operand
    panel: str
    first_column: int


class Plan(NamedTuple):
    launches: tuple[Launch | ScaledMatmul | Matmul | PanelMatmul, ...] = ()
    buffers: tuple[Buffer, ...] = ()
    result: str = "y"  # or "partials", which leaves y untouched


# The kernel arguments that may hold a `Pointer`.
RECORDS = (Strided, Output, Stacked)


def strided(matrix: Operand | None) -> Strided | None:
    if matrix is None:
        return None
    row_stride, column_stride = matrix.addressing.row_stride, matrix.addressing.column_stride
    return Strided(pointer=Pointer(matrix.name), row_stride=row_stride, column_stride=column_stride)


def renamed(plan: Plan, names: Mapping[str, str]) -> Plan:
    """With other names for some of its tensors and buffers. All its steps are launches."""

    def rename(value: Any) -> Any:
        if isinstance(value, Pointer):
            return Pointer(names.get(value.name, value.name))
        return type(value)(*map(rename, value)) if isinstance(value, (*RECORDS, TensorMap)) else value

    launches: Any = plan.launches
    return plan._replace(
        launches=tuple(
            step._replace(arguments={name: rename(value) for name, value in step.arguments.items()})
            for step in launches
        ),
        buffers=tuple(buffer._replace(name=names.get(buffer.name, buffer.name)) for buffer in plan.buffers),
    )


def chain(*plans: Plan) -> Plan:
    """One plan after another."""
    return Plan(
        launches=tuple(launch for plan in plans for launch in plan.launches),
        buffers=tuple(buffer for plan in plans for buffer in plan.buffers),
        result=plans[-1].result,
    )
