"""What the portable backend must know of a GPU."""

import math
from typing import Any, NamedTuple

from ...spec.plan import Target


class Tile(NamedTuple):
    """The fields of a `Config` that depend only on the chip and M."""

    block_m: int
    block_n: int = 128
    block_k: int = 128
    warps: int = 4
    stages: int = 2


class Chip(NamedTuple):
    amd: bool
    shared_bytes: int  # that one program may have
    tiles: tuple[Tile, ...]  # by height. They are as large as the registers allow
    decode_rows: float = math.inf  # of x, whose products take as long as a decode. Unknown, the fewest tiles win
    multiplies_bf16: bool = False  # two at a time
    multiplies_fp8: bool = False  # of MI300's types
    row_lanes: int = 4  # threads that share a row of a matrix instruction's operand
    vendor_gemm_rows: int | None = None  # of x, above which expanding the weights for the vendor's GEMM pays
    options: dict[str, Any] = {}  # for the compiler


_NVIDIA_TILES = Tile(block_m=8, stages=4), Tile(block_m=16, stages=4), Tile(block_m=32, stages=3)
_NVIDIA = Chip(
    amd=False,
    shared_bytes=163 << 10,
    tiles=(*_NVIDIA_TILES, Tile(block_m=64, stages=3)),
    multiplies_bf16=True,
    vendor_gemm_rows=320,  # as measured on an H100
)
_HOPPER = _NVIDIA._replace(
    tiles=(*_NVIDIA_TILES, *(Tile(block_m=rows, stages=3) for rows in (48, 64, 96))), decode_rows=32
)
# These two counts of rows are estimates: the vendor's GEMM has no faster instruction than ours, and memory is slower.
_AMPERE = _HOPPER._replace(vendor_gemm_rows=384)
_GEFORCE = _NVIDIA._replace(
    shared_bytes=99 << 10, tiles=(*_NVIDIA_TILES, Tile(block_m=64, warps=8, stages=3)), vendor_gemm_rows=2048
)
# Without a limit to aim for, the assembler spills to stay within a smaller one of its own.
_BLACKWELL = _NVIDIA._replace(options={"maxnreg": 168})
_TURING = Chip(amd=False, shared_bytes=64 << 10, tiles=(Tile(block_m=16, block_n=32),))

_RADEON = Chip(amd=True, shared_bytes=64 << 10, tiles=(Tile(block_m=16, block_n=64), Tile(block_m=32)), row_lanes=2)
_INSTINCT = Chip(
    amd=True,
    shared_bytes=64 << 10,
    # Each SIMD holds two waves or more, so that one multiplies while another decodes.
    tiles=(
        Tile(block_m=16, block_n=64, block_k=256),
        *(Tile(block_m=rows) for rows in (32, 64, 96)),
        *(Tile(block_m=rows, block_n=256, warps=8) for rows in (128, 160)),
    ),
    # With these a thread gives each matrix instruction eight neighbouring columns.
    options={"matrix_instr_nonkdim": 16, "kpack": 2},
)
_BY_ARCH = {
    "sm_80": _AMPERE,
    "sm_90": _HOPPER,
    "gfx942": _INSTINCT._replace(multiplies_fp8=True),
    "gfx950": _INSTINCT._replace(options={"matrix_instr_nonkdim": 16}),
}
_BY_PREFIX = {"gfx9": _INSTINCT, "gfx": _RADEON, "sm_7": _TURING, "sm_10": _BLACKWELL, "sm_": _GEFORCE}


def chip_of(target: Target) -> Chip:
    return _BY_ARCH.get(target.arch) or next(chip for key, chip in _BY_PREFIX.items() if target.arch.startswith(key))
