"""Multiplies e5m2 by e4m3 on MI300, whatever the compiler makes of two types.

Triton may exchange a matrix instruction's operands. Release 3.6.0 then leaves their types in the opcode as they were,
so each is read as the other's. A vendor's build may have the fix under any version, so the compiler itself is asked.
"""

import triton
import triton.language as tl


@triton.jit
def _probe(left: tl.tensor, right: tl.tensor, out: tl.tensor) -> None:
    """It is only compiled."""
    places = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + places, tl.dot(tl.load(left + places), tl.load(right + places)))


@triton.constexpr_function
def _confuses_types() -> bool:
    # Triton refuses a global function in what it hashes.
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, compile

    source = ASTSource(_probe, {"left": "*fp8e5b16", "right": "*fp8e4b8", "out": "*fp32"})
    options = {"matrix_instr_nonkdim": 16, "enable_fp_fusion": False}
    code = compile(source, target=GPUTarget("hip", "gfx942", 64), options=options).asm
    return ("isTransposed = true" in code["ttgir"]) == ("_bf8_fp8" in code["amdgcn"])


@triton.jit
def mixed_dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`tl.dot`, for operands of one type too."""
    if left.dtype != right.dtype:
        if _confuses_types():
            left, right = left.to(right.dtype, bitcast=True), right.to(left.dtype, bitcast=True)
    return tl.dot(left, right, total)
