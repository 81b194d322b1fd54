"""Plans and compiles for a GPU that isn't there."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import create_function_from_signature

import build

build.write_source_ops()

from mxfp4_gemm import backends  # noqa: E402
from mxfp4_gemm.runtime import compat, launch, routine  # noqa: E402
from mxfp4_gemm.runtime.compiler_process import settle_cache_key  # noqa: E402
from mxfp4_gemm.spec.plan import Launch, Target  # noqa: E402

Tensors = dict[str, torch.Tensor]
UNITS = {"gfx90a": 104, "gfx942": 304, "gfx950": 256, "gfx1100": 48, "gfx1201": 32}
UNITS |= {"sm_75": 40, "sm_80": 108, "sm_86": 82, "sm_89": 142, "sm_90": 132, "sm_100": 148, "sm_120": 188}


def target_named(arch: str) -> Target:
    return backends.target_of(arch, UNITS[arch])


@contextlib.contextmanager
def pretend(
    target: Target, run: Callable[[Launch, Tensors], Any], vendor_gemm: Callable[..., Any] = lambda x, w, sums: None
) -> Iterator[None]:
    """Inside, a public call on CPU tensors is planned for `target`, and `run` gets each launch instead of a GPU.

    `vendor_gemm` gets the operands of each 16-bit product that the vendor's GEMM would compute.
    """
    with (
        mock.patch.object(backends, "target_for", lambda device: target),
        mock.patch.object(launch, "start", run),
        mock.patch.object(compat, "mm_in_fp32", vendor_gemm),
    ):
        routine.forget()
        try:
            yield
        finally:
            routine.forget()


def specialize(step: Launch, tensors: Tensors, arch: str) -> tuple[GPUTarget, Any, Any, Any, Any]:
    """All that Triton would compile this launch for: the target, options, signature, constants and attributes."""
    if arch.startswith("gfx"):
        target = GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
    else:
        target = GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)
    kernel, backend = step.kernel, triton.compiler.make_backend(target)
    binder = create_function_from_signature(kernel.signature, kernel.params, backend)
    return target, *compat.specialization(kernel, launch.bind(step.sized(), tensors) | step.options, backend, binder)


def compile_launch(step: Launch, tensors: Tensors, arch: str) -> Any:
    """The kernel that Triton would compile for this launch."""
    settle_cache_key(kernel := step.kernel)
    target, options, signature, constants, attributes = specialize(step, tensors, arch)
    source = triton.compiler.ASTSource
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as source  # type: ignore[no-redef]
    return triton.compile(source(kernel, signature, constants, attributes), target=target, options=options.__dict__)


def compile_call(target: Target, call: Callable[[], Any]) -> list[tuple[Launch, Any]]:
    """Each launch of `call`, with its compiled kernel. Nothing runs, so what `call` returns is uninitialised."""
    compiled: list[tuple[Launch, Any]] = []
    with pretend(target, lambda step, tensors: compiled.append((step, compile_launch(step, tensors, target.arch)))):
        call()
    return compiled
