"""A plan is data: the buffers that a call allocates and the Triton launches that fill them. It touches no device."""

from typing import Any, NamedTuple

import torch

from .problem import Operand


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


class Stacked(NamedTuple):
    """A kernel argument: how a stack's matrices share x and y. `gemm/stacks.py` reads it."""

    table: Any  # of the experts' tiles
    divisor: Any
    y_stride: int  # from one matrix's result to the next; 0 for experts, whose rows are those of one y
    bias_stride: int
    # Compiled in:
    matrices: Any
    batch: Any  # the matrices have equal runs of rows, and no table
    divides: Any


class Buffer(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int, int]
    arguments: dict[str, Any]  # every parameter of the kernel, by name
    options: dict[str, Any]  # for the compiler: num_warps and the like


class ScaledMatmul(NamedTuple):
    """y = x @ w.T by the vendor's library, from FP8 buffers with fp32 factors: one, or one a row. These are names."""

    x: str
    w: str
    x_factors: str
    w_factors: str


class Plan(NamedTuple):
    launches: tuple[Launch | ScaledMatmul, ...]
    buffers: tuple[Buffer, ...] = ()
    result: str = "y"  # or "partials", which leaves y untouched


def strided(matrix: Operand | None) -> Strided | None:
    if matrix is None:
        return None
    return Strided(Pointer(matrix.name), matrix.layout.row_stride, matrix.layout.column_stride)


def chain(*plans: Plan) -> Plan:
    """One plan after another."""
    launches = tuple(launch for plan in plans for launch in plan.launches)
    return Plan(launches, tuple(buffer for plan in plans for buffer in plan.buffers), plans[-1].result)
