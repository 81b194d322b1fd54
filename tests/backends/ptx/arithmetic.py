"""The instructions that touch only registers. Each takes the warpgroup, the modifiers and the operands."""

import numpy as np

from gfx950.errors import Unsupported

from . import values
from .state import LANES, WARP, WARPGROUP

_SMALLEST_NORMAL = 2.0**-126
_ORDERS = {"eq": np.equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_ORDERS |= {"ne": lambda a, b: (a < b) | (a > b), "nan": lambda a, b: (a != a) | (b != b)}


def _quotient(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_PLAIN = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a * b + c,
    "div": _quotient,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "ex2": np.exp2,
    "rsqrt": lambda a: a**-0.5,
}
_PLAIN_MODIFIERS = {"rn", "approx", "full", "ftz", "lo", "hi", "wide", "NaN", "xorsign", "abs"}
_KEEPING_NAN = {"min": np.minimum, "max": np.maximum}


def _flushed(value):
    return np.where(abs(value) < _SMALLEST_NORMAL, value * 0, value)


def _plain(name):
    def run(group, modifiers, result, *sources):
        kind, *narrow = filter(values.is_type, modifiers)  # Blackwell adds a half, or a product of halves, to a float
        if {*modifiers} - {kind, *narrow, *_PLAIN_MODIFIERS}:
            raise Unsupported("a modifier")
        function = (_KEEPING_NAN if "NaN" in modifiers else _PLAIN)[name]
        operands = [*(group.read(each, modifiers[-1]) for each in sources[:-1]), group.read(sources[-1], kind)]
        if "hi" in modifiers:
            value = operands[0].astype(object) * operands[1].astype(object) >> values.width(kind)
            value = sum(operands[2:], value.astype(operands[0].dtype))
        elif "wide" in modifiers:
            kind = f"{kind[0]}{2 * values.width(kind)}"
            addends = (group.read(each, kind).astype(np.int64) for each in sources[2:])
            value = sum(addends, operands[0].astype(np.int64) * operands[1].astype(np.int64))
        elif "ftz" in modifiers:
            value = _flushed(function(*map(_flushed, operands)))
        elif "xorsign" in modifiers:
            value = function(*map(abs, operands)) * np.copysign(1, operands[0]) * np.copysign(1, operands[1])
        else:
            value = function(*operands)
        group.write(result, kind, value)

    return run


def halves(register):
    """Of a register of 128 bits."""
    return [f"{register}.low", f"{register}.high"]


def mov(group, modifiers, result, source):
    if modifiers[-1] == "b128":
        for pair in zip(*(each if isinstance(each, list) else halves(each) for each in (result, source)), strict=True):
            group.set_bits(pair[0], group.bits(pair[1]))
    elif isinstance(source, list):
        bits = values.width(modifiers[-1]) // len(source)
        parts = (group.read(each, f"u{bits}").astype(np.uint64) << np.uint64(bits * n) for n, each in enumerate(source))
        group.set_bits(result, sum(parts))
    elif isinstance(result, list):
        bits, whole = values.width(modifiers[-1]) // len(result), group.bits(source)
        for n, each in enumerate(result):
            group.write(each, f"u{bits}", whole >> np.uint64(bits * n))
    else:
        group.set_bits(result, group.bits(source))


def cvt(group, modifiers, result, *sources):
    to, kind = filter(values.is_type, modifiers)
    if {*modifiers} - {to, kind, "rn", "satfinite"}:
        raise Unsupported("a modifier")
    value = (
        group.read(sources[0], kind) if len(sources) == 1 else np.stack([group.read(s, kind) for s in sources[::-1]])
    )
    group.write(result, to, value.astype(np.float64) if values.is_float(to) else value)


def setp(group, modifiers, results, first, second, other=None):
    order, a, b = modifiers[0], group.read(first, modifiers[-1]), group.read(second, modifiers[-1])
    holds = _ORDERS[order](a, b) if order in _ORDERS else _ORDERS[order[:2]](a, b) | _ORDERS["nan"](a, b)
    if other:
        holds = _PLAIN[modifiers[1]](holds, group.read(other, "pred"))
    for result, each in zip(results.split("|"), np.atleast_2d(holds), strict=True):
        group.write(result, "pred", each)


def selp(group, modifiers, result, first, second, condition):
    group.set_bits(result, np.where(group.read(condition, "pred"), group.bits(first), group.bits(second)))


def _shift(function):
    def run(group, modifiers, result, source, distance):
        value = group.read(source, modifiers[-1])
        group.write(result, modifiers[-1], function(value, group.read(distance, "u32").clip(0, 64).astype(value.dtype)))

    return run


def bfe(group, modifiers, result, source, start, length):
    value, bits = group.read(source, modifiers[-1]), values.width(modifiers[-1])
    start, length = (group.read(each, "u8").astype(value.dtype) for each in (start, length))
    group.write(result, modifiers[-1], value >> start << (bits - length) >> (bits - length))


def popc(group, modifiers, result, source):
    group.write(result, "u32", np.array([each.bit_count() for each in group.read(source, modifiers[-1]).tolist()]))


def lop3(group, modifiers, result, *sources):
    a, b, c = map(group.bits, sources[:3])
    rows = (row for row in range(8) if values.literal(sources[3]) >> row & 1)
    terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
    group.set_bits(result, sum(terms, group.bits("0")))


def prmt(group, modifiers, result, low, high, selector):
    if len(modifiers) > 1:
        raise Unsupported("a mode")
    places = np.arange(4, dtype=np.uint64)[:, None]
    choices = group.bits(selector) >> 4 * places
    words = group.read(low, "u32").astype(np.uint64) | group.bits(high) << np.uint64(32)
    picked = words >> 8 * (choices & 7) & 255
    group.set_bits(result, (np.where(choices & 8, (picked >> 7) * 255, picked) << 8 * places).sum(0))


def shfl(group, modifiers, results, source, lane, clamp, members):
    own, other, clamp = LANES % WARP, group.read(lane, "s32") % WARP, group.read(clamp, "s32")
    segment, mode = clamp >> 8 & 31, modifiers[1]
    bound = own & segment | clamp & 31 & ~segment
    wanted = {"idx": own & segment | other & ~segment, "bfly": own ^ other, "up": own - other, "down": own + other}[
        mode
    ]
    exists = wanted >= bound if mode == "up" else wanted <= bound
    found = group.bits(source)[LANES - own + np.where(exists, wanted, own)], exists.astype(np.uint64)
    for result, each in zip(results.split("|"), found, strict=False):
        group.set_bits(result, each)


def _over_warp(function, value):
    return function.reduce(value.reshape(-1, WARP), 1).repeat(WARP)


def vote(group, modifiers, result, source, members):
    votes = group.read(source, "pred")
    if modifiers[1] == "ballot":
        group.write(result, "u32", _over_warp(np.add, votes.astype(np.int64) << LANES % WARP))
    else:
        group.write(result, "pred", _over_warp({"any": np.logical_or, "all": np.logical_and}[modifiers[1]], votes))


def redux(group, modifiers, result, source, members):
    if group.uniform(members, "s32") != -1:
        raise Unsupported("a part of a warp")
    group.write(result, modifiers[-1], _over_warp(_PLAIN[modifiers[1]], group.read(source, modifiers[-1])))


def elect(group, modifiers, results, members):
    lane, chosen = results.split("|")
    group.set_bits(lane, np.zeros(WARPGROUP, np.uint64))
    group.write(chosen, "pred", LANES % WARP == 0)


INSTRUCTIONS = {name: _plain(name) for name in _PLAIN}
_NAMED = mov, cvt, setp, selp, bfe, popc, lop3, prmt, shfl, vote, redux, elect
INSTRUCTIONS |= {each.__name__: each for each in _NAMED}
INSTRUCTIONS |= {"cvta": mov, "shl": _shift(np.left_shift), "shr": _shift(np.right_shift)}
