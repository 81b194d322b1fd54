"""The ways to run a GEMM on gfx950, and which of them are legal."""

from typing import NamedTuple

from ...formats.sizes import cdiv
from ...spec import hints
from ...spec.plan import Target
from ...spec.problem import Format, Operand, Problem
from .. import passes, why_unlisted


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    splits: int = 1
    warps: int = 4
    stages: int = 2
    two_pass: bool = False  # W4A4: quantise x in a launch of its own, not in every tile's loop
    group: int = 4  # rows of tiles that are walked together
    mfma: int = 16  # the side of the matrix instruction
    waves_per_eu: int = 0  # the occupancy that the compiler allocates registers for; 0 lets it choose
    stream_weights: bool = False  # tell the caches that each weight is read once


_LDS_BYTES = 160 * 1024
_MXFP4_BYTES = 17 / 32  # per element, with its share of a scale
_CHOICES = {
    "block_m": (4, 8, 16, 32, 64, 128, 256),
    "block_n": (16, 32, 64, 128, 256),
    "block_k": (128, 256, 512, 1024),
    "splits": range(1, 65),
    "warps": (2, 4, 8),
    "stages": (1, 2, 3),
    "group": range(1, 65),
    "mfma": (16, 32),
    "waves_per_eu": range(9),
}
_HINTS = {
    "BLOCK_SIZE_M": "block_m",
    "BLOCK_SIZE_N": "block_n",
    "BLOCK_SIZE_K": "block_k",
    "GROUP_SIZE_M": "group",
    "num_warps": "warps",
    "NUM_BUFFERS": "stages",
    "num_stages": "stages",
    "waves_per_eu": "waves_per_eu",
    "matrix_instr_nonkdim": "mfma",
}


def source_of(config: Config, problem: Problem) -> str:
    """How x reaches the loop."""
    if problem.x.multiplied_as is Format.FLOAT:
        return "floats"
    if problem.x.multiplied_as is Format.FP8:
        return "fp8"
    return "packed" if config.two_pass or problem.x.given is Format.MXFP4 else "fused"


def step_bytes(config: Config, problem: Problem) -> tuple[float, float]:
    """What one step of one tile loads: of x, and of the weights."""
    x_bytes = {"packed": _MXFP4_BYTES, "fp8": 1}.get(source_of(config, problem), 2 * passes.terms(problem))
    return config.block_m * config.block_k * x_bytes, config.block_n * config.block_k * _MXFP4_BYTES


def _single_loads(config: Config, problem: Problem) -> int:
    """How many elements each lane loads one by one in a step, because their operand has no aligned 16-byte runs."""

    def scattered(operand: Operand) -> bool:
        addressing = operand.addressing
        strides = addressing.row_stride | addressing.fold_stride | addressing.matrix_stride
        return addressing.column_stride != 1 or (operand.misalignment | strides) % 16 != 0

    x_is_given = not config.two_pass and passes.terms(problem) == 1 and problem.x.quantize_to is not Format.FP8
    x_rows = (
        config.block_m // (2 if problem.x.given is Format.MXFP4 else 1) * (x_is_given and scattered(problem.x.values))
    )
    return (x_rows + config.block_n // 2 * scattered(problem.w)) * config.block_k // (64 * config.warps)


def why_illegal(config: Config, problem: Problem, target: Target) -> str | None:
    if reason := why_unlisted(config, _CHOICES):
        return reason
    if config.two_pass and problem.x.quantize_to is not Format.MXFP4:
        return "two_pass is only for w4a4"
    if config.mfma == 32 and min(config.block_m, config.block_n) < 32:
        return "mfma 32 needs block_m and block_n of 32 or more"
    if (span := problem.forced_span) and span < problem.k and span % config.block_k:
        return "block_k does not divide the split that NUM_KSPLIT forces"
    source, (x_bytes, w_bytes) = source_of(config, problem), step_bytes(config, problem)
    # Triton may keep every stage of a tile in LDS, with padding. x that the loop quantises is not staged, unless it is
    # rotated first; the rotation passes through LDS too.
    rotation = problem.x.rotation if source == "fused" else None
    x_copies, others = (
        1 if source == "fused" and not rotation else config.stages,
        2 * rotation.side**2 if rotation else 0,
    )
    if (config.stages * w_bytes + x_copies * x_bytes + others) * 17 / 16 > _LDS_BYTES:
        return "the tiles do not fit in LDS"
    # A lane has 512 registers, shared by the waves of its SIMD. The sums, and x while it is quantised, may take half.
    floats = config.block_m * (config.block_n + (config.block_k if source == "fused" else 0)) // (64 * config.warps)
    sharing = max(config.warps // 4, config.waves_per_eu, 1)
    if floats > (256 if sharing == 1 else 192 // sharing):
        return "the tile does not fit in the registers"
    if _single_loads(config, problem) > 64:
        return "the tile is too large for operands that are not contiguous and aligned"
    return None


def follow_hints(config: Config, problem: Problem, target: Target) -> Config:
    """All the hints if they are legal together, else each in turn that is. `kpack` means nothing on gfx950."""
    given = hints.decode(problem.hints)
    wishes = {field: given[key] for key, field in _HINTS.items() if key in given}
    if "cache_modifier" in given:
        wishes["stream_weights"] = given["cache_modifier"] in (".cg", ".cs")
    if given.get("SPLITK_BLOCK_SIZE"):
        wishes["splits"] = cdiv(problem.k, given["SPLITK_BLOCK_SIZE"])
    for changes in (wishes, *({field: value} for field, value in wishes.items())):
        if why_illegal(wished := config._replace(**changes), problem, target) is None:
            config = wished
    return config
