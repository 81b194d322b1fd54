"""What the portable backend must know of a GPU."""

from typing import Any, NamedTuple

from ...spec.plan import Target


class Chip(NamedTuple):
    amd: bool
    shared_bytes: int  # that one program may have
    multiplies_bf16: bool = False  # two at a time
    row_lanes: int = 4  # threads that share a row of a matrix instruction's operand
    library_rows: int | None = None  # with more rows of x than this, expanding the weights for the vendor's GEMM pays
    options: dict[str, Any] = {}  # for the compiler


_TURING = Chip(amd=False, shared_bytes=64 << 10)
# The data centre's rows were measured on an H100. A GeForce's library has no faster instruction than ours, and its
# memory is slower, so there they are an estimate.
_GEFORCE = Chip(amd=False, shared_bytes=99 << 10, multiplies_bf16=True, library_rows=2048)
_DATA_CENTRE = _GEFORCE._replace(shared_bytes=163 << 10, library_rows=384)
_RADEON = Chip(amd=True, shared_bytes=64 << 10, row_lanes=2)
# With these options a thread gives each matrix instruction eight neighbouring columns.
_INSTINCT = _RADEON._replace(row_lanes=4, options={"matrix_instr_nonkdim": 16, "kpack": 2})
_BY_ARCH = dict.fromkeys(("sm_80", "sm_90", "sm_100", "sm_103"), _DATA_CENTRE) | {
    "gfx950": _INSTINCT._replace(options={"matrix_instr_nonkdim": 16})
}
_BY_PREFIX = {"gfx9": _INSTINCT, "gfx": _RADEON, "sm_7": _TURING, "sm_": _GEFORCE}


def chip_of(target: Target) -> Chip:
    return _BY_ARCH.get(target.arch) or next(chip for key, chip in _BY_PREFIX.items() if target.arch.startswith(key))
