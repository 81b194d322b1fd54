"""PTX's types. Every register is held as 64 bits, and every float is worked on as a float64."""

import numpy as np
import torch

FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_FP8_VALUES = {name: torch.arange(256, dtype=torch.uint8).view(kind).double().numpy() for name, kind in FP8.items()}
FLOAT_BITS = {"f64": 64, "f32": 32, "f16": 16, "bf16": 16, "e4m3": 8, "e5m2": 8}
_INTEGERS = {
    f"{kind}{bits}": np.dtype(f"{code}{bits // 8}") for kind, code in ("bu", "uu", "si") for bits in (8, 16, 32, 64)
}
_INTEGERS["pred"] = np.dtype(bool)


def width(kind):
    if kind.endswith("x2"):
        return 2 * width(kind[:-2])
    return FLOAT_BITS.get(kind) or 8 * _INTEGERS[kind].itemsize


def is_float(kind):
    return kind.removesuffix("x2") in FLOAT_BITS


def is_type(kind):
    return is_float(kind) or kind.removesuffix("x2") in _INTEGERS


def decode(bits, kind):
    """A pair has a first dimension of two, with the low half first."""
    if kind in _INTEGERS:
        return bits.astype(_INTEGERS[kind])
    if kind.endswith("x2"):
        return decode(np.stack([bits, bits >> np.uint64(width(kind) // 2)]), kind[:-2])
    if kind in FP8:
        return _FP8_VALUES[kind][bits.astype(np.uint8)]
    if kind == "bf16":
        return decode(bits.astype(np.uint32) << 16, "f32")
    size = FLOAT_BITS[kind] // 8
    return bits.astype(f"u{size}").view(f"f{size}").astype(np.float64)


def encode(values, kind):
    """Floats round to the nearest even, FP8 saturates, and NaN is the hardware's. Signed integers are extended."""
    if kind in _INTEGERS:
        return values.astype(_INTEGERS[kind]).astype(np.uint64)
    if kind.endswith("x2"):
        half = np.uint64(width(kind) // 2)
        low, high = encode(values, kind[:-2]) & np.uint64(2 ** int(half) - 1)
        return low | high << half
    if kind in FP8:
        most = torch.finfo(FP8[kind]).max
        bits = torch.from_numpy(values.clip(-most, most)).to(FP8[kind]).view(torch.uint8).numpy()
    elif kind == "bf16":
        bits = values.astype(np.float32).view(np.uint32)
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    else:
        size = FLOAT_BITS[kind] // 8
        bits = values.astype(f"f{size}").view(f"u{size}")
    return np.where(np.isnan(values), np.uint64(2 ** (FLOAT_BITS[kind] - 1) - 1), bits.astype(np.uint64))


def literal(text):
    """Its bits."""
    return int(text[2:], 16) if text[:2] in ("0f", "0d", "0F", "0D") else int(text.rstrip("U"), 0) % 2**64
