"""The matrix unit. Each instruction sums in float64 and rounds once; the hardware's inner rounding is not modelled.

For a tile of `side` rows, lane l of either operand holds row l % side and the (l // side)-th run of K. An FP8
operand differs: a lane's first 16 bytes are that run of K's first half, and its others the same run of the second.
"""

import numpy as np

from .convert import FP4, FP8, from_bf16
from .errors import Fault, Unsupported
from .waves import TYPES, Opcode

_FP4_PAIRS = np.stack([np.tile(FP4, 16), np.repeat(FP4, 16)], axis=1)  # by byte: the low nibble, then the high
_SCALES = np.append(2.0 ** np.arange(-127, 128), np.nan)
_E4M3_FORMAT, _FP4_FORMAT = 0, 4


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


def _elements(codes, kind, side):
    """(wave, lane, element), where each lane has the block of 32 that its scale belongs to."""
    count, runs = len(codes), 64 // side
    if kind == _FP4_FORMAT:
        return _FP4_PAIRS.take(codes, axis=0).reshape(count, 64, 32)
    if kind != _E4M3_FORMAT:
        raise Unsupported("a scaled MFMA with an operand that is neither FP4 nor e4m3")
    rows = FP8[codes].reshape(count, runs, side, 2, 16).transpose(0, 2, 3, 1, 4)
    return rows.reshape(count, side, runs, 32).transpose(0, 2, 1, 3).reshape(count, 64, 32)


def _scaled(side):
    def run(waves, instruction):
        modifiers = instruction.modifiers
        values = []
        for i, field in enumerate(("cbsz", "blgp")):
            codes, scales = instruction.operands[1 + i], instruction.operands[4 + i]
            byte = modifiers.get("op_sel", (0, 0))[i] + 2 * modifiers.get("op_sel_hi", (0, 0))[i]
            elements = _elements(waves.register_bytes(codes), modifiers.get(field, 0), side)
            values.append(elements * _SCALES[waves.vector(scales) >> 8 * byte & 255][..., None])
        _accumulate(waves, instruction, side, *values)

    return Opcode(run, frozenset({"op_sel", "op_sel_hi", "cbsz", "blgp"}))


def _from_f16(bits):
    return bits.view(np.float16)


def _halves(side, decode=from_bf16):
    def run(waves, instruction):
        values = (decode(waves.register_bytes(each).view(np.uint16)) for each in instruction.operands[1:3])
        _accumulate(waves, instruction, side, *(each.astype(np.float64) for each in values))

    return Opcode(run)


def _bytes(first, second):
    """gfx942's FP8, in which a lane's eight bytes are one run of K."""

    def run(waves, instruction):
        operands = zip((first, second), instruction.operands[1:3], strict=True)
        _accumulate(waves, instruction, 16, *(values[waves.register_bytes(each)] for values, each in operands))

    return Opcode(run)


def _fnuz(mantissa_bits):
    """By code. The bias is one more than IEEE's, nothing is infinite, and the code of -0 is the only NaN."""
    exponents, mantissas = np.divmod(np.arange(128), 2**mantissa_bits)
    bias = 2 ** (6 - mantissa_bits)
    magnitudes = (mantissas / 2**mantissa_bits + (exponents > 0)) * 2.0 ** (np.maximum(exponents, 1) - bias)
    return np.concatenate([magnitudes, [np.nan], -magnitudes[1:]])


E4M3_FNUZ, E5M2_FNUZ = _fnuz(3), _fnuz(2)
OPCODES = {
    "v_mfma_f32_16x16x32_fp8_bf8": _bytes(E4M3_FNUZ, E5M2_FNUZ),
    "v_mfma_f32_16x16x32_bf8_fp8": _bytes(E5M2_FNUZ, E4M3_FNUZ),
    "v_mfma_scale_f32_16x16x128_f8f6f4": _scaled(16),
    "v_mfma_scale_f32_32x32x64_f8f6f4": _scaled(32),
    "v_mfma_f32_16x16x32_bf16": _halves(16),
    "v_mfma_f32_16x16x16_bf16": _halves(16),
    "v_mfma_f32_16x16x32_f16": _halves(16, _from_f16),
    "v_mfma_f32_16x16x16_f16": _halves(16, _from_f16),
    "v_mfma_f32_32x32x8_bf16": _halves(32),
    "v_mfma_f32_32x32x8_f16": _halves(32, _from_f16),
    "v_mfma_f32_32x32x16_bf16": _halves(32),
    "v_mfma_f32_32x32x16_f16": _halves(32, _from_f16),
}
