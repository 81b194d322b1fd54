"""Programmatic dependent launch, on Hopper: a kernel is scheduled while the one before it still runs.

Such a kernel may touch memory only after `wait`, which returns once the kernel before it has finished.
"""

import triton
import triton.language as tl


@triton.jit
def release() -> None:
    """Lets the next kernel be scheduled, once every program of this one has called it or ended."""
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def wait() -> None:
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r,~{memory}", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def begin_pass(DEPENDENT: tl.constexpr) -> None:
    if DEPENDENT:
        release()
        wait()
