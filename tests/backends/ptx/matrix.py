"""The tensor cores' instructions."""

import re

import numpy as np

from gfx950.errors import Fault, Unsupported

from . import values
from .state import WARP, WARPGROUP
from .transfer import VECTOR, swizzled

_WARPS, _ROW_BYTES = WARPGROUP // WARP, 32  # of either operand, in one instruction
_SWIZZLE_BYTES = {1: 128, 2: 64, 3: 32}


def _elements(group, registers, kind):
    """(register, warp, row of eight, thread of four, element)."""
    words = np.stack([group.read(each, "u32") for each in registers])
    return values.decode(words.view(f"u{values.width(kind) // 8}"), kind).reshape(len(registers), _WARPS, 8, 4, -1)


def _left(group, registers, kind):
    """(warp, 16, K)."""
    elements = _elements(group, registers, kind)
    return elements.reshape(-1, 2, *elements.shape[1:]).transpose(2, 1, 3, 0, 4, 5).reshape(_WARPS, 16, -1)


def _accumulate(group, results, product, addends):
    """`product` is (warp, 16, N)."""
    by_register = product.reshape(_WARPS, 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(-1, WARPGROUP)
    if addends:
        by_register = by_register + values.decode(np.stack([*map(group.bits, addends)]), "f32")
    for result, each in zip(results, values.encode(by_register, "f32"), strict=True):
        group.set_bits(result, each)


def mma(group, modifiers, results, left, right, addends):
    *_, sums, left_kind, right_kind, _ = modifiers
    if sums != "f32" or not modifiers[2].startswith("m16n8"):
        raise Unsupported("a shape or a type")
    columns = _elements(group, right, right_kind).transpose(1, 2, 0, 3, 4).reshape(_WARPS, 8, -1)
    _accumulate(group, results, _left(group, left, left_kind) @ columns.transpose(0, 2, 1), addends)


def _described(descriptor, rows):
    """The addresses of the vectors of an operand in shared memory, whose K is contiguous."""
    start, stride, width = (
        (descriptor & 0x3FFF) << 4,
        (descriptor >> 32 & 0x3FFF) << 4,
        _SWIZZLE_BYTES[descriptor >> 62],
    )
    rows = np.arange(rows)[:, None]
    return swizzled(start + rows // 8 * stride + rows % 8 * width + np.arange(0, _ROW_BYTES, VECTOR), width)


def _multiply(group, modifiers, results, left, descriptor, adds, *signs_and_transposes):
    *_, shape, sums, left_kind, right_kind = modifiers
    if sums != "f32" or not isinstance(left, list) or signs_and_transposes not in [("1", "1"), ("1", "1", "0")]:
        raise Unsupported("a form")
    columns = int(re.search(r"n(\d+)", shape)[1])
    data = group.block.shared.load(addresses := _described(group.uniform(descriptor, "u64"), columns), VECTOR)
    group.products[-1].append((addresses, data))
    right = values.decode(data.reshape(columns, -1).view(f"u{values.width(right_kind) // 8}"), right_kind)
    _accumulate(group, results, _left(group, left, left_kind) @ right.T, group.uniform(adds, "pred") and results)


def wgmma(group, modifiers, *operands):
    """A product is made at once, but what it read must stay until it is waited for."""
    if modifiers[0] == "mma_async":
        _multiply(group, modifiers, *operands)
    elif modifiers[0] == "commit_group":
        group.products.append([])
    elif modifiers[0] == "wait_group":
        while len(group.products) > group.uniform(operands[0]) + 1:
            if any(
                (group.block.shared.load(addresses, VECTOR) != data).any() for addresses, data in group.products.pop(0)
            ):
                raise Fault("shared memory changed under a wgmma")


INSTRUCTIONS = {"mma": mma, "wgmma": wgmma}
