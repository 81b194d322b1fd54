"""Stands in for an NVIDIA GPU: plans and compiles a public call on CPU tensors, and runs the PTX."""

import contextlib

import numpy as np
import torch

import offline
from interpreters import deterministic, run_time_arguments, vendor_gemm
from mxfp4_gemm.runtime import launch

from . import machine
from .state import WARP, Memory
from .transfer import TensorMap


def _parameters(kind, value, forms):
    if isinstance(value, torch.Tensor):
        return [value.data_ptr()]
    if not kind.startswith("tensordesc"):
        return [np.float32(value).view(np.uint32) if kind == "fp32" else value]
    form, item_bytes = next(forms), value.base.itemsize
    (rows, columns), (box_rows, box_columns) = value.shape, form["block_size"]
    box = TensorMap(
        address=value.base.data_ptr(),
        rows=rows,
        row_bytes=columns * item_bytes,
        row_stride=value.strides[0] * item_bytes,
        box_rows=box_rows,
        box_bytes=box_columns * item_bytes,
        item_bytes=item_bytes,
    )
    return [box, *value.shape, *value.strides]


@contextlib.contextmanager
def interpreted(target, edit=lambda ptx: ptx):
    """Yields a list that gains each launch, with its compiled kernel. `edit` may rewrite the PTX."""
    runs = []

    def start(step, tensors):
        compiled = offline.compile_launch(step, tensors, target.arch)
        forms = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
        given = run_time_arguments(compiled, launch.bind(step, tensors))
        arguments = [each for _, kind, value in given for each in _parameters(kind, value, forms)]
        memory = Memory.of_tensors(tensor for tensor in tensors.values() if tensor is not None)
        threads = WARP * compiled.metadata.num_warps
        machine.run(edit(compiled.asm["ptx"]), step.grid, arguments, memory, threads, compiled.metadata.shared)
        runs.append((step, compiled))

    with offline.pretend(target, start, vendor_gemm), deterministic():
        yield runs
