"""The matrix unit. Each instruction sums in float64 and rounds once; the hardware's inner rounding is not modelled.

For a tile of `side` rows, lane l of either operand holds row l % side and the (l // side)-th run of K.
"""

import numpy as np

from .convert import FP4, from_bf16
from .errors import Fault, Unsupported
from .waves import TYPES, Opcode

_FP4_PAIRS = np.stack([np.tile(FP4, 16), np.repeat(FP4, 16)], axis=1)  # by byte: the low nibble, then the high
_SCALES = np.append(2.0 ** np.arange(-127, 128), np.nan)
_FP4_FORMAT = 4


def _accumulate(waves, instruction, side, a, b):
    """`a` and `b` are (wave, lane, element)."""
    if not waves.active.all():
        raise Fault("a matrix instruction reads all lanes, but some are inactive")
    destination, _, _, addend = instruction.operands[:4]
    count, runs = len(waves), 64 // side
    a, b = (each.reshape(count, runs, side, -1).transpose(0, 2, 1, 3).reshape(count, side, -1) for each in (a, b))
    product = a @ b.transpose(0, 2, 1)
    # A lane holds one column, and its registers hold groups of four rows. The groups rotate over the runs of lanes.
    by_register = product.reshape(count, -1, runs, 4, side).transpose(1, 3, 0, 2, 4).reshape(-1, count, 64)
    addends = np.stack([waves.vector(addend.part(i), TYPES["f32"]) for i in range(destination.size)])
    total = (by_register + addends).astype(np.float32)
    waves.v[destination.value : destination.value + destination.size] = total.view(np.uint32)


def _scaled(side):
    def run(waves, instruction):
        modifiers = instruction.modifiers
        if (modifiers.get("cbsz"), modifiers.get("blgp")) != (_FP4_FORMAT, _FP4_FORMAT):
            raise Unsupported("a scaled MFMA whose operands are not both FP4")
        values = []
        for i in (0, 1):
            codes, scales = instruction.operands[1 + i], instruction.operands[4 + i]
            byte = modifiers.get("op_sel", (0, 0))[i] + 2 * modifiers.get("op_sel_hi", (0, 0))[i]
            elements = _FP4_PAIRS.take(waves.register_bytes(codes), axis=0).reshape(len(waves), 64, 32)
            values.append(elements * _SCALES[waves.vector(scales) >> 8 * byte & 255][..., None])
        _accumulate(waves, instruction, side, *values)

    return Opcode(run, frozenset({"op_sel", "op_sel_hi", "cbsz", "blgp"}))


def _bf16(side):
    def run(waves, instruction):
        values = (from_bf16(waves.register_bytes(each).view(np.uint16)) for each in instruction.operands[1:3])
        _accumulate(waves, instruction, side, *(each.astype(np.float64) for each in values))

    return Opcode(run)


OPCODES = {
    "v_mfma_scale_f32_16x16x128_f8f6f4": _scaled(16),
    "v_mfma_scale_f32_32x32x64_f8f6f4": _scaled(32),
    "v_mfma_f32_16x16x32_bf16": _bf16(16),
    "v_mfma_f32_32x32x16_bf16": _bf16(32),
}
