"""The vector unit's integer and floating-point arithmetic."""

import functools
import operator

import numpy as np

from .errors import Unsupported
from .lanes import alu, compare, half, insert, packed, source
from .scalar import COMPARISONS, bit_field, reverse_bits, shift_count, wide
from .waves import LANE, TYPES, Opcode

_LOWER_LANES = (np.uint64(1) << LANE.astype(np.uint64)) - np.uint64(1)


def _truth_table(a, b, c, bitop3):
    result = np.zeros_like(a)
    for row in range(8):
        if bitop3 >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _permute_bytes(high, low, selector):
    """Selectors 0 to 7 pick a byte, 8 to 11 spread the sign of an odd byte, 12 is zero and the rest are 0xFF."""
    table = np.zeros((*low.shape, 14), np.uint8)
    table[..., :8] = np.stack([low, high], axis=-1).view(np.uint8)
    table[..., 8:12] = (table[..., 1:8:2] >> 7) * 255
    table[..., 13] = 255
    choices = np.minimum(np.ascontiguousarray(selector).view(np.uint8).reshape(-1, 4), 13)
    picked = table.reshape(-1).take(choices + np.arange(0, table.size, 14)[:, None])
    return picked.view(np.uint32).reshape(low.shape)


def _low24(a):
    return a << 8 >> 8


def _saturating(function):
    def run(a, b, clamp):
        exact = function(a.astype(np.int64), b)
        return exact.clip(np.iinfo(a.dtype).min, np.iinfo(a.dtype).max) if clamp else exact

    return run


def _fold(function):
    return lambda *values: functools.reduce(function, values)


def _median(a, b, c):
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))


def _float_median(a, b, c):
    median = _median(a, b, c)
    return np.where(np.isnan(median), np.fmin(np.fmin(a, b), c), median)


def _shift_left(count, a):
    return a << shift_count(a, count)


def _shift_right(count, a):
    return a >> shift_count(a, count)


def _fused_multiply_add(a, b, c):
    return a.astype(np.float64) * b + c


def _in_class(a, classes):
    """Bit 0 is a signalling NaN and bit 1 a quiet one. Bits 2 to 9 run from minus to plus infinity."""
    limits = np.finfo(a.dtype)
    size = (a != 0).astype(int) + (np.abs(a) >= limits.smallest_normal) + np.isinf(a)
    quiet = a.view(f"u{a.itemsize}") >> limits.nmant - 1 & 1
    return classes >> np.where(np.isnan(a), quiet, np.where(np.signbit(a), 5 - size, 6 + size)) & 1 == 1


def _with_carry(function, takes_carry=False):
    def run(waves, instruction):
        destination, carry_out, a, b, *carry_in = instruction.operands
        carry = waves.mask(carry_in[0]) if takes_carry else 0
        exact = function(waves.vector(a).astype(np.int64), waves.vector(b), carry)
        waves.set_vector(destination, exact.astype(np.uint32))
        waves.set_mask(carry_out, exact >> 32 != 0)

    return Opcode(run)


def _multiply_add_64(kind):
    def run(waves, instruction):
        destination, carry_out, a, b, c = instruction.operands
        product = wide(waves.vector(a, TYPES[f"{kind}32"])) * waves.vector(b, TYPES[f"{kind}32"])
        waves.set_vector(destination, product + waves.vector(c, TYPES[f"{kind}64"]))
        # The compiler never reads this carry. Junk in its place makes any use of it show.
        waves.set_mask(carry_out, np.broadcast_to(LANE % 3 == 0, waves.active.shape))

    return Opcode(run)


def _division_scale(waves, instruction):
    destination, was_scaled, operand, _, _ = instruction.operands
    waves.set_vector(destination, source(waves, operand, TYPES["f32"]))
    waves.set_mask(was_scaled, np.zeros_like(waves.active))


def _move_pair(waves, instruction):
    destination, *operands = instruction.operands
    parts = zip(operands, instruction.modifiers.get("op_sel", (0, 0)), strict=True)
    waves.set_register_bytes(destination, np.stack([waves.vector(each.part(high)) for each, high in parts], axis=-1))


def _mixed_multiply_add(half_offset=None):
    """op_sel_hi marks the sources that are fp16, and op_sel picks their halves.

    With `half_offset`, the result is rounded again to fp16, and replaces the half of the destination at that bit.
    """

    def run(waves, instruction):
        (destination, *operands), modifiers = instruction.operands, instruction.modifiers
        choices = zip(operands, modifiers.get("op_sel_hi", (0, 0, 0)), modifiers.get("op_sel", (0, 0, 0)), strict=True)
        values = [
            source(waves, operand, TYPES["f16" if is_half else "f32"], "WORD_1" if high else "DWORD")
            for operand, is_half, high in choices
        ]
        result = _fused_multiply_add(*values).astype(np.float32)
        if half_offset is not None:
            if waves.saturates:
                raise Unsupported("a mixed multiply-add to fp16 while converts saturate")
            result = insert(waves, destination, result.astype(np.float16), half_offset, 16)
        waves.set_vector(destination, result)

    return Opcode(run, frozenset({"op_sel", "op_sel_hi"}))


_WORD_OPERATIONS = {
    "v_mov_b32": lambda a: a,
    "v_accvgpr_read_b32": lambda a: a,
    "v_accvgpr_write_b32": lambda a: a,
    "v_accvgpr_mov_b32": lambda a: a,
    "v_not_b32": lambda a: ~a,
    "v_bfrev_b32": reverse_bits,
    "v_and_b32": lambda a, b: a & b,
    "v_or_b32": lambda a, b: a | b,
    "v_xor_b32": lambda a, b: a ^ b,
    "v_xnor_b32": lambda a, b: ~(a ^ b),
    "v_or3_b32": lambda a, b, c: a | b | c,
    "v_and_or_b32": lambda a, b, c: a & b | c,
    "v_bfi_b32": lambda mask, a, b: mask & a | ~mask & b,
    "v_add3_u32": lambda a, b, c: a + b + c,
    "v_xad_u32": lambda a, b, c: (a ^ b) + c,
    "v_add_lshl_u32": lambda a, b, count: a + b << count % 32,
    "v_lshl_add_u32": lambda a, count, b: (a << count % 32) + b,
    "v_lshl_or_b32": lambda a, count, b: a << count % 32 | b,
    "v_alignbit_b32": lambda high, low, count: (wide(high) << 32 | low) >> count % 32,
    "v_mul_lo_u32": lambda a, b: a * b,
    "v_perm_b32": _permute_bytes,
    "v_bcnt_u32_b32": lambda a, b: np.bitwise_count(a) + b,
    "v_mbcnt_lo_u32_b32": lambda a, b: np.bitwise_count(a & _LOWER_LANES) + b,
    "v_mbcnt_hi_u32_b32": lambda a, b: np.bitwise_count(a & _LOWER_LANES >> 32) + b,
}
OPCODES = {name: alu("u32 " * (1 + f.__code__.co_argcount), f) for name, f in _WORD_OPERATIONS.items()}
OPCODES |= {
    "v_mov_b64": alu("u64 u64", lambda a: a),
    "v_pk_mov_b32": Opcode(_move_pair, frozenset({"op_sel"})),
    "v_lshl_add_u64": alu("u64 u64 u32 u64", lambda a, count, b: (a << count % 8) + b),
    "v_mad_u64_u32": _multiply_add_64("u"),
    "v_mad_i64_i32": _multiply_add_64("i"),
    "v_add_co_u32": _with_carry(lambda a, b, carry: a + b),
    "v_sub_co_u32": _with_carry(lambda a, b, carry: a - b),
    "v_subrev_co_u32": _with_carry(lambda a, b, carry: b - a),
    "v_addc_co_u32": _with_carry(lambda a, b, carry: a + b + carry, takes_carry=True),
    "v_subb_co_u32": _with_carry(lambda a, b, carry: a - b - carry, takes_carry=True),
    "v_subbrev_co_u32": _with_carry(lambda a, b, carry: b - a - carry, takes_carry=True),
    "v_bitop3_b32": alu("u32 u32 u32 u32", _truth_table, flags=["bitop3"]),
    "v_bitop3_b16": half("u16 u16 u16 u16", _truth_table, flags=["bitop3"]),
    "v_mul_lo_u16": alu("u16 u16 u16", operator.mul),
    "v_mad_legacy_u16": alu("u16 u16 u16 u16", lambda a, b, c: a * b + c),
    "v_pk_add_u16": packed("u16", operator.add),
    "v_pk_mul_lo_u16": packed("u16", operator.mul),
    "v_pk_sub_i16": packed("i16", operator.sub),
    "v_pk_lshlrev_b16": packed("u16", _shift_left),
    "v_pk_lshrrev_b16": packed("u16", _shift_right),
    "v_add_f32": alu("f32 f32 f32", operator.add),
    "v_sub_f32": alu("f32 f32 f32", operator.sub),
    "v_subrev_f32": alu("f32 f32 f32", lambda a, b: b - a),
    "v_mul_f32": alu("f32 f32 f32", operator.mul),
    "v_fma_f32": alu("f32 f32 f32 f32", _fused_multiply_add),
    "v_fmaak_f32": alu("f32 f32 f32 f32", _fused_multiply_add),
    "v_fmamk_f32": alu("f32 f32 f32 f32", _fused_multiply_add),
    "v_fmac_f32": alu("f32 f32 f32 f32", _fused_multiply_add, in_place=True),
    "v_fma_mix_f32": _mixed_multiply_add(),
    "v_fma_mixlo_f16": _mixed_multiply_add(half_offset=0),
    "v_fma_mixhi_f16": _mixed_multiply_add(half_offset=16),
    "v_pk_add_f32": packed("f32", operator.add),
    "v_pk_mul_f32": packed("f32", operator.mul),
    "v_pk_fma_f32": packed("f32", _fused_multiply_add),
    "v_min_f32": alu("f32 f32 f32", np.fmin),
    "v_max_f32": alu("f32 f32 f32", np.fmax),
    "v_max3_f32": alu("f32 f32 f32 f32", _fold(np.fmax)),
    "v_med3_f32": alu("f32 f32 f32 f32", _float_median),
    "v_minimum3_f32": alu("f32 f32 f32 f32", _fold(np.minimum)),
    "v_maximum3_f32": alu("f32 f32 f32 f32", _fold(np.maximum)),
    "v_ldexp_f32": alu("f32 f32 i32", np.ldexp),
    "v_rndne_f32": alu("f32 f32", np.rint),
    "v_floor_f32": alu("f32 f32", np.floor),
    "v_trunc_f32": alu("f32 f32", np.trunc),
    # These three occur only in the compiler's sequence for a correctly rounded division, and are modelled as a whole.
    "v_div_scale_f32": Opcode(_division_scale),
    "v_div_fmas_f32": alu("f32 f32 f32 f32", _fused_multiply_add),
    "v_div_fixup_f32": alu("f32 f32 f32 f32", lambda estimate, divisor, dividend: dividend / divisor),
    # The hardware's are within one unit in the last place.
    "v_rcp_f32": alu("f32 f32", np.reciprocal),
    "v_rcp_iflag_f32": alu("f32 f32", np.reciprocal),
    "v_exp_f32": alu("f32 f32", np.exp2),
    "v_log_f32": alu("f32 f32", np.log2),
    "v_rsq_f32": alu("f32 f32", lambda value: np.reciprocal(np.sqrt(value))),
}
for bits in (16, 32, 64):
    OPCODES |= {
        f"v_lshlrev_b{bits}": alu(f"u{bits} u32 u{bits}", _shift_left),
        f"v_lshrrev_b{bits}": alu(f"u{bits} u32 u{bits}", _shift_right),
        f"v_ashrrev_i{bits}": alu(f"i{bits} u32 i{bits}", _shift_right),
    }
    for t in (f"u{bits}", f"i{bits}"):
        OPCODES |= {f"v_cmp_{name}_{t}": compare(f"{t} {t}", function) for name, function in COMPARISONS.items()}
for t in ("u16", "u32"):
    for name, function in (("add", operator.add), ("sub", operator.sub), ("subrev", lambda a, b: b - a)):
        OPCODES[f"v_{name}_{t}"] = alu(f"{t} {t} {t}", _saturating(function), flags=["clamp"])
for t in ("u32", "i32"):
    OPCODES |= {
        f"v_bfe_{t}": alu(f"{t} {t} u32 u32", lambda a, offset, width: bit_field(a, offset % 32, width % 32)),
        f"v_mul_hi_{t}": alu(f"{t} {t} {t}", lambda a, b: wide(a) * b >> 32),
        f"v_mul_{t}_{t[0]}24": alu(f"{t} {t} {t}", lambda a, b: _low24(a) * _low24(b)),
        f"v_mul_hi_{t}_{t[0]}24": alu(f"{t} {t} {t}", lambda a, b: wide(_low24(a)) * _low24(b) >> 32),
        f"v_mad_{t}_{t[0]}24": alu(f"{t} {t} {t} {t}", lambda a, b, c: _low24(a) * _low24(b) + c),
        f"v_med3_{t}": alu(f"{t} {t} {t} {t}", _median),
    }
for name, function in (("min", np.minimum), ("max", np.maximum)):
    for t, short in (("u32", "u16"), ("i32", "i16")):
        OPCODES |= {
            f"v_{name}_{t}": alu(f"{t} {t} {t}", function),
            f"v_{name}3_{t}": alu(f"{t} {t} {t} {t}", _fold(function)),
            f"v_{name}_{short}": alu(f"{short} {short} {short}", function),
            f"v_{name}3_{short}": half(f"{short} {short} {short} {short}", _fold(function)),
            f"v_pk_{name}_{short}": packed(short, function),
        }

_ORDERED = {name: COMPARISONS[name] for name in ("eq", "lt", "le", "gt", "ge")} | {"lg": lambda a, b: (a < b) | (a > b)}
for t in ("f16", "f32"):
    OPCODES[f"v_cmp_class_{t}"] = compare(f"{t} u32", _in_class)
    OPCODES[f"v_cmp_u_{t}"] = compare(f"{t} {t}", lambda a, b: np.isnan(a) | np.isnan(b))
    OPCODES[f"v_cmp_o_{t}"] = compare(f"{t} {t}", lambda a, b: ~np.isnan(a) & ~np.isnan(b))
    for name, function in _ORDERED.items():
        OPCODES[f"v_cmp_{name}_{t}"] = compare(f"{t} {t}", function)
        OPCODES[f"v_cmp_n{name}_{t}"] = compare(f"{t} {t}", lambda a, b, function=function: ~function(a, b))
