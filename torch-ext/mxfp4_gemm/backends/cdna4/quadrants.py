"""Which calls `gemm/cdna4/quadrants` takes over: the loop that overlaps its loads with its matrix instructions."""

from ...formats.prepared import SHUFFLED
from ...formats.sizes import cdiv
from ...gemm.cdna4.quadrants.kernel import HEIGHTS
from ...gemm.cdna4.quadrants.layouts import DATA_RUN, SCALE_RUN, WAVES
from ...gemm.cdna4.quadrants.loop import LEAST_STEPS
from ...spec.problem import Format, Operand, Problem
from .. import passes
from .config import Config, source_of

# By how x reaches the loop. The first of each is the one that experts take.
TILES = {"packed": ((128, 256, 256), (256, 256, 256)), "fp8": ((128, 256, 256),), "floats": ((128, 256, 128),)}
# The tiles that an expert may sweep, each with the longest K at which x and the weights fit the registers.
SWEPT_TILES = {
    "packed": {(128, 256, 256): 512, (64, 256, 256): 768},
    "fp8": {(128, 256, 256): 256, (64, 256, 256): 512},
    "floats": {(64, 256, 128): 256},
}
_SWEEPS_IN_A_ROW = 4  # of tiles. With eight XCDs, only two then read any one weight
OFFSET_LIMIT = 2**31  # of 32-bit offsets


def _in_runs(operand: Operand, run: int, matrices: int = 1) -> bool:
    """Whether each matrix is made of whole, aligned runs of that many bytes, which 32-bit offsets can reach."""
    addressing, size = operand.addressing, operand.dtype.itemsize
    contiguous = addressing.column_stride == 1 and not addressing.fold
    extent = (operand.extent - (matrices - 1) * addressing.matrix_stride) * size
    whole = ((addressing.row_stride | addressing.matrix_stride) * size | extent) % run == 0
    return contiguous and whole and not operand.misalignment and extent + run < OFFSET_LIMIT


def _tile(config: Config) -> tuple[int, int, int]:
    return config.block_m, config.block_n, config.block_k


def sweep(config: Config, problem: Problem) -> int:
    """How many tiles each program takes in turn, if this loop takes the call."""
    longest = SWEPT_TILES.get(source_of(config, problem), {}).get(_tile(config), 0)
    if problem.k > longest or config.splits > 1 or problem.n % config.block_n:
        return 1
    stack, epilogue = problem.stack, problem.epilogue
    # Such a stack's bias has one row for each matrix, and nothing scales the sums before it is added.
    if (
        not (stack and stack.offsets)
        or epilogue.gate
        or (epilogue.bias and epilogue.bias.addressing.column_stride != 1)
    ):
        return 1
    return max(cdiv(problem.n // config.block_n, _SWEEPS_IN_A_ROW), 2)


def _reads_operands(problem: Problem) -> bool:
    x, matrices = problem.x, problem.stack.matrices if problem.stack else 1
    shuffled = problem.w_scales.addressing.layout == SHUFFLED.name  # then padded to the runs that two steps share
    if x.multiplied_as is Format.FLOAT and (passes.terms(problem) > 1 or not shuffled):
        return False
    if x.quantize_to:  # a pass writes it densely, in a byte or half of one for each element
        fits = problem.ungathered.m * problem.k // (2 if x.quantize_to is Format.MXFP4 else 1) + DATA_RUN < OFFSET_LIMIT
    else:
        fits = _in_runs(x.values, DATA_RUN) and (x.scales is None or _in_runs(x.scales, SCALE_RUN))
    return fits and _in_runs(problem.w, DATA_RUN, matrices) and _in_runs(problem.w_scales, SCALE_RUN, matrices)


def _reaches_results(config: Config, problem: Problem) -> bool:
    """By 32-bit offsets: y from a tile's corner, and a row of the bias from its start."""
    y, bias = problem.epilogue.y, problem.epilogue.bias
    tile = config.block_m * y.addressing.row_stride + config.block_n * y.addressing.column_stride
    row_bytes = problem.n * bias.addressing.column_stride * bias.dtype.itemsize if bias else 0
    return max(tile * y.dtype.itemsize, row_bytes) < OFFSET_LIMIT


def takes(config: Config, problem: Problem) -> bool:
    k, span = problem.k, passes.span_of(problem, config.splits, config.block_k)
    listed = _tile(config) in TILES.get(source_of(config, problem), ())
    return (
        (sweep(config, problem) > 1 or (listed and cdiv(min(span, k), config.block_k) >= LEAST_STEPS))
        and (config.warps, config.stages, config.mfma) == (WAVES, 2, 16)
        and (span >= k or k % span == 0)  # splits must be of one length
        and _reads_operands(problem)
        and _reaches_results(config, problem)
    )


def height_step(config: Config) -> int:
    """It only orders the table of tiles, so it does no harm where the general loop runs such a tile after all."""
    fitted = any(_tile(config) in (*TILES[source], *SWEPT_TILES[source]) for source in TILES)
    return config.block_m // HEIGHTS.value if fitted else config.block_m
