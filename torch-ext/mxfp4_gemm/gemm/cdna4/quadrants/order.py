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
_FIRST_CAST = 3  # the sums of the strip before are ready by then
# Of the turns:
_READING_SHARE = 5 / 8  # the rest are for the last read to arrive
_FIRST_COPY_SHARE = 3 / 8
_EARLY_READING_SHARE, _FIRST_DECODE_SHARE = 1 / 16, 1 / 4  # where what is read is also decoded
# A wave's instructions in a sweep:
_ROWS_PER_STORE, _BIAS_LOADS = 8, 2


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


@gluon.jit
def end_program() -> None:
    """For the end of a branch. LLVM would chain it to the next one, whose inputs would then hold registers in it."""
    library.order("end")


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
def of_strip(strip: int, strips: int, steps: int, unit: int, x: Any, w: Any) -> str:
    """Of a sweep, with `unit` matrix instructions a step. Loads come first, and the strip before is stored meanwhile.

    Weight-only's decode takes the time of all the strips, so they have one order together.
    """
    products, loads = steps * unit, "load " * (steps * w.reads + _BIAS_LOADS)
    if w.decodes:
        together = _spread(strips * products, ("arithmetic", steps * w.decodes, 0, strips * products))
        return loads + together if strip == strips - 1 else ""
    if strip == 0:
        return loads + "fence"
    stores = x.data.value.rows // _ROWS_PER_STORE
    casts = "arithmetic", 2 * stores, _FIRST_CAST, products
    return _spread(products, casts, ("store", stores, _FIRST_CAST + 1, products))
