"""A small library of LLVM IR, for the intrinsics that Triton can't call because they return no plain number.

Triton links it as it does its maths library. Unlike with inline assembly, the compiler still adds all wait states.
"""

import hashlib
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import core
from triton.runtime.cache import get_cache_manager

_NAME = "mxfp4_intrinsics"  # Triton links a library only if its name is part of a function's that the kernel calls
# LLVM's masks for vector arithmetic, MFMA, any vector memory, its loads and its stores, and reads of LDS.
_KINDS = {"arithmetic": 0x2, "product": 0x8, "copy": 0x10, "load": 0x20, "store": 0x40, "read": 0x100}
# lgkmcnt(0) and vmcnt(0), with the other counters at their largest.
_WAITS = {"await_reads": 0xC07F, "await_loads": 0x0F70}
_ORDERS = (
    {"fence": "sched.barrier(i32 0)", "end": "endpgm()"}
    | {name: f"s.waitcnt(i32 {bits})" for name, bits in _WAITS.items()}
    | {kind: f"sched.group.barrier(i32 {mask}, i32 1, i32 0)" for kind, mask in _KINDS.items()}
)
_DECLARATIONS = """declare void @llvm.amdgcn.sched.barrier(i32)
declare void @llvm.amdgcn.sched.group.barrier(i32, i32, i32)
declare void @llvm.amdgcn.s.waitcnt(i32)
declare void @llvm.amdgcn.endpgm()
declare <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32, float, i32)
"""
_ORDER = """define i32 @{name}(i32 %unused) alwaysinline convergent {{
  call void @llvm.amdgcn.{call}
  ret i32 0
}}
"""
_DECODE = """define i32 @{name}(i32 %word, float %scale) alwaysinline {{
  %pair = call <2 x bfloat> @llvm.amdgcn.cvt.scalef32.pk.bf16.fp4(i32 %word, float %scale, i32 {byte})
  %bits = bitcast <2 x bfloat> %pair to i32
  ret i32 %bits
}}
"""
_SOURCE = (
    _DECLARATIONS
    + "".join(_ORDER.format(name=f"{_NAME}_{name}", call=call) for name, call in _ORDERS.items())
    + "".join(_DECODE.format(name=f"{_NAME}_decode{byte}", byte=byte) for byte in range(4))
)


def options() -> dict[str, Any]:
    """For the compiler. It takes a library by its path, so that is kept in Triton's cache."""
    cache, name = get_cache_manager(hashlib.sha256(_SOURCE.encode()).hexdigest()), f"{_NAME}.ll"
    return {"extern_libs": ((_NAME, cache.get_file(name) or cache.put(_SOURCE, name, binary=False)),)}


@gluon.jit
def opaque(values: gl.tensor) -> gl.tensor:
    """32-bit values, through empty assembly. It ends what LLVM vectorises, which would move code over fences."""
    return gl.inline_asm_elementwise("", "=v,0", [values], values.dtype, is_pure=True, pack=1)


@core.extern
def order(names: gl.constexpr, _semantic: Any = None) -> None:
    """Some of `_ORDERS`, with spaces between them."""
    for name in names.value.split():
        symbols = {(gl.int32,): (f"{_NAME}_{name}", gl.int32)}
        core.extern_elementwise("", "", [0], symbols, is_pure=False, _semantic=_semantic)


@core.extern
def decode_pair(word: gl.tensor, scale: gl.tensor, byte: gl.constexpr, _semantic: Any = None) -> gl.tensor:
    """The two nibbles of that byte times the scale's power of two, as two bf16 in a word."""
    symbols = {(gl.uint32, gl.float32): (f"{_NAME}_decode{byte.value}", gl.uint32)}
    return core.extern_elementwise("", "", [word, scale], symbols, is_pure=True, _semantic=_semantic)
