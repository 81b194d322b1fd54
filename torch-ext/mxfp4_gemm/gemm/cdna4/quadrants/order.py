"""Tells LLVM's scheduler in which order to issue the loop's instructions.

Left alone, it issues all the loads and then all the matrix instructions, so nothing overlaps. The intrinsics that steer
it return nothing, and Triton can call only functions that return a value. So a small library of LLVM IR wraps them, and
Triton links it as it does its maths library. Unlike with inline assembly, the compiler still adds all wait states.
"""

import hashlib
from typing import Any

import triton
from triton.backends.amd.compiler import HIPOptions
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import core
from triton.runtime.cache import get_cache_manager

_LIBRARY = "mxfp4_order"  # Triton links a library only if its name is part of a function's that the kernel calls
_KINDS = {"product": 0x8, "copy": 0x10, "read": 0x100}  # LLVM's masks for MFMA, vector memory and reads of LDS
_NO_READ_IN_FLIGHT = 0xC07F  # s_waitcnt's lgkmcnt(0), with the other counters at their largest
_CALLS = {"fence": "sched.barrier(i32 0)", "await_reads": f"s.waitcnt(i32 {_NO_READ_IN_FLIGHT})"} | {
    kind: f"sched.group.barrier(i32 {mask}, i32 1, i32 0)" for kind, mask in _KINDS.items()
}
_DECLARATIONS = """declare void @llvm.amdgcn.sched.barrier(i32)
declare void @llvm.amdgcn.sched.group.barrier(i32, i32, i32)
declare void @llvm.amdgcn.s.waitcnt(i32)
"""
_SOURCE = _DECLARATIONS + "".join(
    f"define i32 @{_LIBRARY}_{name}(i32 %unused) alwaysinline convergent {{\n"
    f"  call void @llvm.amdgcn.{call}\n"
    "  ret i32 0\n"
    "}\n"
    for name, call in _CALLS.items()
)
# From Triton 3.7 the sums start out in vector registers, so LLVM's usual scheduler sees too few of those, and undoes
# any order that frees none. Its iterative schedulers don't. In 3.7 only a hint meant for attention selects one.
_BY_HINT = {"schedule_hint": "memory-bound-attention"}
_BY_ATTRIBUTE = {"llvm_fn_attrs": "amdgpu-sched-strategy=iterative-minreg"}
# Turns, of one matrix instruction each. The first ones have the address arithmetic beside them.
_FIRST_READ, _FIRST_COPY = gl.constexpr(1), gl.constexpr(6)
_READING_SHARE = gl.constexpr(5 / 8)  # of the turns: the rest are for the last read to arrive
_WAVE_TILE, _PRODUCT_BLOCKS = 32, 4  # two waves' matrix instructions side by side, and the blocks that one takes


def _scheduler() -> dict[str, str]:
    """By the options that the compiler has: a vendor's build may bear the number of a release that it predates."""
    if triton.__version__.startswith("3.6."):
        return {}
    return _BY_ATTRIBUTE if hasattr(HIPOptions, "llvm_fn_attrs") else _BY_HINT


def options() -> dict[str, Any]:
    """For the compiler. It takes a library by its path, so that is kept in Triton's cache."""
    cache, name = get_cache_manager(hashlib.sha256(_SOURCE.encode()).hexdigest()), f"{_LIBRARY}.ll"
    path = cache.get_file(name) or cache.put(_SOURCE, name, binary=False)
    return {"extern_libs": ((_LIBRARY, path),), **_scheduler()}


@core.extern
def _call(name: gl.constexpr, _semantic: Any = None) -> gl.tensor:
    symbols = {(gl.int32,): (f"{_LIBRARY}_{name.value}", gl.int32)}
    return core.extern_elementwise("", "", [0], symbols, is_pure=False, _semantic=_semantic)


@gluon.jit
def fence() -> None:
    """No instruction is moved across this point."""
    _call("fence")


@gluon.jit
def await_reads() -> None:
    """Of LDS. A barrier has this wait too, but LLVM may drop that one from the top of a loop."""
    _call("await_reads")


@gluon.constexpr_function
def products(rows: int, columns: int, blocks: int) -> int:
    """The matrix instructions that each wave takes for a quadrant."""
    return (rows // _WAVE_TILE) * (columns // _WAVE_TILE) * (blocks // _PRODUCT_BLOCKS)


@gluon.constexpr_function
def _due(turn: int, count: int, first: int, turns: float) -> int:
    """How many of `count` instructions, spread evenly over that many turns from `first` on, fall to this one."""
    return sum(first + each * turns // count == turn for each in range(count))


@gluon.jit
def interleave(PRODUCTS: gl.constexpr, READS: gl.constexpr, COPIES: gl.constexpr) -> None:
    """Ends a run of code with that many matrix instructions, and puts its reads and its copies between them."""
    for turn in gl.static_range(PRODUCTS):
        _call("product")
        for _ in gl.static_range(_due(turn, READS, _FIRST_READ, PRODUCTS * _READING_SHARE)):
            _call("read")
        for _ in gl.static_range(_due(turn, COPIES, _FIRST_COPY, PRODUCTS - _FIRST_COPY)):
            _call("copy")
    fence()
