"""The scalar unit's arithmetic, and s_waitcnt."""

import operator

import numpy as np

from .waves import EXEC_MASK, TYPES, Opcode

COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")} | {"lg": operator.ne}
_LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}


def wide(a):
    return a.astype(np.int64 if a.dtype.kind == "i" else np.uint64)


def shift_count(value, count):
    return (count % (8 * value.itemsize)).astype(value.dtype)


def bit_field(value, offset, width):
    """Sign-extends the field if `value` is signed."""
    field = (wide(value) >> offset.astype(wide(value).dtype)).astype(np.int64) & (1 << width.astype(np.int64)) - 1
    if value.dtype.kind == "i":
        sign = 1 << width.astype(np.int64) >> 1
        field = (field ^ sign) - sign
    return field


def reverse_bits(a):
    octets = np.ascontiguousarray(a).view(np.uint8).reshape(*a.shape, 4)[..., ::-1]
    return np.packbits(np.unpackbits(octets, axis=-1), axis=-1, bitorder="little").view(np.uint32)[..., 0]


def _nonzero(result, *_):
    return result != 0


def _overflows(result, exact, *_):
    return result != exact


def _alu(signature, function, scc=None, takes_scc=False, in_place=False):
    """`signature` lists the result's type, then the sources'. `scc` maps (result, uncut result, *sources) to SCC."""
    result_type, *source_types = (TYPES[name] for name in signature.split())

    def run(waves, instruction):
        operands = instruction.operands[0 if in_place else 1 :]
        sources = [waves.scalar(*pair) for pair in zip(operands, source_types, strict=True)]
        exact = function(*sources, waves.scc) if takes_scc else function(*sources)
        result = exact.astype(result_type)
        if scc:
            waves.scc = scc(result, exact, *sources)
        waves.set_scalar(instruction.operands[0], result)

    return Opcode(run)


def _test(signature, function):
    types = [TYPES[name] for name in signature.split()]

    def run(waves, instruction):
        waves.scc = function(*(waves.scalar(*pair) for pair in zip(instruction.operands, types, strict=True)))

    return Opcode(run)


def _save_exec(function):
    def run(waves, instruction):
        saved, source = instruction.operands
        before = waves.scalar(EXEC_MASK, TYPES["u64"])
        after = function(waves.scalar(source, TYPES["u64"]), before)
        waves.set_scalar(saved, before)
        waves.set_scalar(EXEC_MASK, after)
        waves.scc = after != 0

    return Opcode(run)


def _wait(waves, instruction):
    counts = instruction.modifiers
    if "vmcnt" in counts:
        waves.retire("vector memory", counts["vmcnt"])
    if "lgkmcnt" in counts:
        waves.retire("lds", counts["lgkmcnt"])
        if counts["lgkmcnt"] == 0:  # scalar loads return in any order, so no other count covers one
            waves.retire("scalar memory", 0)


OPCODES = {
    "s_nop": Opcode(lambda waves, instruction: None),
    "s_setprio": Opcode(lambda waves, instruction: None),
    "s_waitcnt": Opcode(_wait, frozenset({"vmcnt", "lgkmcnt", "expcnt"})),  # no compute kernel exports
    "s_movk_i32": _alu("i32 i16", lambda a: a),
    "s_brev_b32": _alu("u32 u32", reverse_bits),
    "s_abs_i32": _alu("i32 i32", np.abs, _nonzero),
    "s_sext_i32_i8": _alu("i32 i32", lambda a: a.astype(np.int8)),
    "s_sext_i32_i16": _alu("i32 i16", lambda a: a),
    "s_pack_ll_b32_b16": _alu("u32 u16 u32", lambda a, b: a | b << 16),
    "s_pack_lh_b32_b16": _alu("u32 u16 u32", lambda a, b: a | b & 0xFFFF0000),
    "s_addk_i32": _alu("i32 i32 i16", lambda a, b: wide(a) + b, _overflows, in_place=True),
    "s_addc_u32": _alu("u32 u32 u32", lambda a, b, carry: wide(a) + b + carry, _overflows, takes_scc=True),
    "s_subb_u32": _alu("u32 u32 u32", lambda a, b, borrow: wide(a) - b - borrow, _overflows, takes_scc=True),
    "s_mul_i32": _alu("i32 i32 i32", operator.mul),
    "s_mulk_i32": _alu("i32 i32 i16", operator.mul, in_place=True),
    "s_bitcmp0_b32": _test("u32 u32", lambda a, b: a >> b % 32 & 1 == 0),
    "s_bitcmp1_b32": _test("u32 u32", lambda a, b: a >> b % 32 & 1 == 1),
    "s_bitset0_b32": _alu("u32 u32 u32", lambda a, b: a & ~(1 << b % 32), in_place=True),
    "s_bitset1_b32": _alu("u32 u32 u32", lambda a, b: a | 1 << b % 32, in_place=True),
    "s_bfe_i64": _alu("i64 i64 u32", lambda a, b: bit_field(a, b % 64, b >> 16 & 127), _nonzero),
    "s_cmp_eq_u64": _test("u64 u64", operator.eq),
    "s_cmp_lg_u64": _test("u64 u64", operator.ne),
}
for n in (1, 2, 3, 4):
    OPCODES[f"s_lshl{n}_add_u32"] = _alu("u32 u32 u32", lambda a, b, n=n: (wide(a) << n) + b, _overflows)
for t in ("i32", "u32"):
    OPCODES |= {
        f"s_add_{t}": _alu(f"{t} {t} {t}", lambda a, b: wide(a) + b, _overflows),
        f"s_sub_{t}": _alu(f"{t} {t} {t}", lambda a, b: wide(a) - b, _overflows),
        f"s_mul_hi_{t}": _alu(f"{t} {t} {t}", lambda a, b: wide(a) * b >> 32),
        f"s_min_{t}": _alu(f"{t} {t} {t}", np.minimum, lambda _, __, a, b: a < b),
        f"s_max_{t}": _alu(f"{t} {t} {t}", np.maximum, lambda _, __, a, b: a >= b),
        f"s_bfe_{t}": _alu(f"{t} {t} u32", lambda a, b: bit_field(a, b % 32, b >> 16 & 127), _nonzero),
    }
    for name, compare in COMPARISONS.items():
        OPCODES[f"s_cmp_{name}_{t}"] = _test(f"{t} {t}", compare)
        OPCODES[f"s_cmpk_{name}_{t}"] = _test(f"{t} {t[0]}16", compare)
for t, signed in (("b32", "i32"), ("b64", "i64")):
    OPCODES |= {
        f"s_mov_{t}": _alu(f"{t} {t}", lambda a: a),
        f"s_not_{t}": _alu(f"{t} {t}", operator.invert, _nonzero),
        f"s_cselect_{t}": _alu(f"{t} {t} {t}", lambda a, b, scc: np.where(scc, a, b), takes_scc=True),
        f"s_lshl_{t}": _alu(f"{t} {t} u32", lambda a, b: a << shift_count(a, b), _nonzero),
        f"s_lshr_{t}": _alu(f"{t} {t} u32", lambda a, b: a >> shift_count(a, b), _nonzero),
        f"s_ashr_{signed}": _alu(f"{signed} {signed} u32", lambda a, b: a >> shift_count(a, b), _nonzero),
    }
    OPCODES |= {f"s_{name}_{t}": _alu(f"{t} {t} {t}", function, _nonzero) for name, function in _LOGIC.items()}
OPCODES |= {f"s_{name}_saveexec_b64": _save_exec(function) for name, function in _LOGIC.items()}
