"""Tells LLVM's scheduler in which order to issue the loop's instructions.

Left alone, it issues all the loads and then all the matrix instructions, so nothing overlaps. The orders here
are for `library.order`, and each ends a run of code.
"""

from typing import Any

import triton
from triton.backends.amd.compiler import HIPOptions
from triton.experimental import gluon

from . import library

# From Triton 3.7 the sums start out in vector registers, so LLVM's usual scheduler sees too few of those, and undoes
# any order that frees none. Its iterative schedulers don't. In 3.7 only a hint meant for attention selects one.
_BY_HINT = {"schedule_hint": "memory-bound-attention"}
_BY_ATTRIBUTE = {"llvm_fn_attrs": "amdgpu-sched-strategy=iterative-minreg"}
_FIRST_READ, _LATEST_FIRST_COPY = 1, 6  # turns. Address arithmetic comes before them
# Of the turns:
_READING_SHARE = 5 / 8  # the rest are for the last read to arrive
_FIRST_COPY_SHARE = 3 / 8
_EARLY_READING_SHARE, _FIRST_DECODE_SHARE = 1 / 16, 1 / 4  # where what is read is also decoded
# A wave's instructions for half a tile of a sweep:
_ROWS_PER_STORE, _BIAS_LOADS, _BIAS_ARITHMETIC = 8, 2, 8


def _scheduler() -> dict[str, str]:
    """By the options that the compiler has: a vendor's build may bear the number of a release that it predates."""
    if triton.__version__.startswith("3.6."):
        return {}
    return _BY_ATTRIBUTE if hasattr(HIPOptions, "llvm_fn_attrs") else _BY_HINT


def options() -> dict[str, Any]:
    """For the compiler."""
    return library.options() | _scheduler()


@gluon.jit
def fence() -> None:
    """No instruction is moved across this point."""
    library.order("fence")


@gluon.jit
def await_reads() -> None:
    """Of LDS. A barrier has this wait too, but LLVM may drop that one from the top of a loop."""
    library.order("await_reads")


@gluon.jit
def await_loads() -> None:
    library.order("fence await_loads")


@gluon.constexpr_function
def _spread(products: int, *work: tuple[str, int, float, float]) -> str:
    """A turn for each matrix instruction. Other work has its kind, its count, and the turns that it spans."""
    turns = [["product"] for _ in range(products)]
    for kind, count, first, end in work:
        for each in range(count):
            turns[int(first + each * (end - first) / count)].append(kind)
    return " ".join(kind for turn in turns for kind in turn) + " fence"


@gluon.constexpr_function
def of_quadrant(products: int, read: Any, copied: Any) -> str:
    """While one `halves.Side` is read, and another copied."""
    reading = products * (_EARLY_READING_SHARE if read.decodes else _READING_SHARE)
    return _spread(
        products,
        ("read", read.reads, _FIRST_READ, _FIRST_READ + reading),
        ("arithmetic", read.decodes, products * _FIRST_DECODE_SHARE, products),
        ("copy", copied.copies, min(products * _FIRST_COPY_SHARE, _LATEST_FIRST_COPY), products),
    )


@gluon.constexpr_function
def of_half(strips: int, steps: int, unit: int, x: Any, w: Any) -> str:
    """Of a sweep, with `unit` matrix instructions a strip and step. Loads come first, so none waits for a store."""
    products, stores = strips * steps * unit, strips * x.data.value.rows // _ROWS_PER_STORE
    first_sums = min(steps * unit, products / 2)
    return "arithmetic " * (0 if w.decodes else _BIAS_ARITHMETIC + steps) + _spread(
        products,
        ("load", steps * w.reads + _BIAS_LOADS, 0, first_sums),
        ("arithmetic", steps * w.decodes + _BIAS_ARITHMETIC if w.decodes else 0, 0, products),
        ("arithmetic", 2 * stores, first_sums, products),
        ("store", stores, first_sums + 1, products),
    )
