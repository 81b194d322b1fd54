"""Conversions between number formats, the FP4 and FP8 converts among them."""

import numpy as np

from .errors import Unsupported
from .lanes import alu, insert, sources
from .waves import TYPES, Opcode

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP4 = np.concatenate([_MAGNITUDES, -_MAGNITUDES])  # by code


_E4M3 = np.array([(code % 8 + 8 * (code >= 8)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)] + [np.nan])
FP8 = np.concatenate([_E4M3, -_E4M3])


def from_bf16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _to_bf16(value):
    bits = value.view(np.uint32)
    return np.where(np.isnan(value), 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16)


def _to_f16(value):
    return value.astype(np.float16).view(np.uint16).astype(np.uint32)


def _narrowing(signature, function):
    """A convert to fp16, which obeys the mode register."""

    def saturated(*values):
        return function(*(np.where(np.isinf(value), value, value.clip(-65504, 65504)) for value in values))

    ways = alu(signature, function), alu(signature, saturated)
    return ways[0]._replace(run=lambda waves, instruction: ways[waves.saturates].run(waves, instruction))


def _to_integer(dtype):
    return lambda a: np.nan_to_num(a.astype(np.float64)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)


def _nearest(value, magnitudes, sign, limit):
    """Rounds to nearest, ties to even.

    What the hardware makes of NaN, of infinity and of a value that rounds past the largest is unconfirmed. Those come
    out as an arbitrary code here, so that a result which depends on them is wrong.
    """
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    down, up = (np.searchsorted(midpoints, np.abs(value), side) for side in ("left", "right"))
    code = np.where(down % 2 == 0, down, up) + sign * np.signbit(value)
    return np.where(np.abs(value) < limit, code, 0b1011).astype(np.uint32)


def _floats_to_pack(waves, instruction):
    low, high, scale = sources(waves, instruction, instruction.operands[1:], [TYPES["f32"]] * 3)
    if (scale != 1).any():
        raise Unsupported("a convert with a scale other than 1")
    return low, high


def _pack_fp8(waves, instruction):
    low, high = (_nearest(value, _E4M3[:-1], 128, 464) for value in _floats_to_pack(waves, instruction))
    destination, high_half = instruction.operands[0], instruction.modifiers.get("op_sel", (0, 0, 0, 0))[3]
    waves.set_vector(destination, insert(waves, destination, low | high << 8, 16 * high_half, 16))


def _pack_fp4(waves, instruction):
    destination = instruction.operands[0]
    low, high = (_nearest(value, _MAGNITUDES, 8, 7) for value in _floats_to_pack(waves, instruction))
    _, _, odd_byte, high_half = instruction.modifiers.get("op_sel", (0, 0, 0, 0))
    pair = low | high << 4
    waves.set_vector(destination, insert(waves, destination, pair, 8 * odd_byte + 16 * high_half, 8))


def _unpack_fp4_to_bf16(waves, instruction):
    """Only the scale's exponent counts. Where the result might not be a normal bf16, it is arbitrary here."""
    destination, packed, scale = instruction.operands
    odd_byte, high_half, _ = instruction.modifiers.get("op_sel", (0, 0, 0))
    pair = waves.vector(packed) >> 8 * odd_byte + 16 * high_half
    exponent = (waves.vector(scale) >> 23 & 255).astype(np.int32)
    low, high = (_to_bf16(np.ldexp(FP4[code & 15], exponent - 127).astype(np.float32)) for code in (pair, pair >> 4))
    waves.set_vector(destination, np.where((exponent >= 2) & (exponent <= 252), low | high << 16, 0x4321C321))


OPCODES = {
    "set_saturation": Opcode(lambda waves, instruction: setattr(waves, "saturates", True)),
    "v_cvt_f32_f64": alu("f32 f64", lambda a: a),
    "v_cvt_f32_u32": alu("f32 u32", lambda a: a),
    "v_cvt_f32_i32": alu("f32 i32", lambda a: a),
    "v_cvt_f32_ubyte0": alu("f32 u32", lambda a: a & 255),
    "v_cvt_u32_f32": alu("u32 f32", _to_integer(np.uint32)),
    "v_cvt_i32_f32": alu("i32 f32", _to_integer(np.int32)),
    "v_cvt_f32_f16": alu("f32 f16", lambda a: a),
    "v_cvt_f16_f32": _narrowing("f16 f32", lambda a: a),
    "v_cvt_f32_bf16": alu("f32 u16", from_bf16),
    "v_cvt_pk_f16_f32": _narrowing("u32 f32 f32", lambda low, high: _to_f16(low) | _to_f16(high) << 16),
    "v_cvt_pk_bf16_f32": alu("u32 f32 f32", lambda low, high: _to_bf16(low) | _to_bf16(high) << 16),
    "v_pack_b32_f16": alu("u32 u16 u16", lambda low, high: low | high.astype(np.uint32) << 16),
    "v_cvt_scalef32_pk_fp4_f32": Opcode(_pack_fp4, frozenset({"op_sel"})),
    "v_cvt_scalef32_pk_fp8_f32": Opcode(_pack_fp8, frozenset({"op_sel"})),
    "v_cvt_scalef32_pk_bf16_fp4": Opcode(_unpack_fp4_to_bf16, frozenset({"op_sel"})),
}
