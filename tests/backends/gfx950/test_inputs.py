"""W4A8, W4A4's roundings and rotations, through the machine code."""

import pytest
import torch

import calls
import inputs
import mxfp4_gemm
import oracle
from inputs import PRODUCTS, both_halves, every_rotation, every_rounding
from mxfp4_gemm.backends import cdna4

from .cases import check, far_apart, kernels, pinned_triton
from .device import mi355x


class Matmul:
    """Keeps the runs of its last call."""

    backend = "cdna4"

    def __call__(self, x, data, scales, **options):
        with mi355x() as self.runs:
            return mxfp4_gemm.matmul(x, mxfp4_gemm.prepare_weight(data, scales), **options)


@pytest.fixture
def run():
    return Matmul()


@both_halves
def test_every_value_is_rounded_to_fp8_bit_for_bit(run, dtype):
    inputs.check_every_value(run, dtype)
    assert kernels(run.runs) == ["quantize_fp8", "cdna4"]
    multiplies = [line for line in run.runs[1].assembly.splitlines() if "v_mfma" in line]
    assert multiplies and all("f8f6f4" in line and ("cbsz:4" in line) != ("blgp:4" in line) for line in multiplies)


@pytest.mark.parametrize(
    "m, k, dtype",
    [(7, 96, torch.float16), (7, 8288, torch.bfloat16), (300, 1312, torch.bfloat16), (6, 40032, torch.float16)],
)
def test_w4a8_with_special_rows(run, m, k, dtype):
    inputs.check_special_rows(run, m, k, dtype)


@pytest.mark.parametrize("tile", cdna4.heuristic.TILES["fp8"], ids=str)
def test_each_tile_of_w4a8(force, tile):
    m, n, k = tile[0] + 3, tile[1] + 16, 1344
    x, data, scales = calls.operands(m, n, k)
    x *= 2.0 ** (torch.arange(m)[:, None] % 23 * 7 - 70)
    scales[5, 3], scales[n - 1, 0] = 255, 0
    force("w4a8", "shuffled", m, n, k, cdna4.Config(*tile, splits=2, mfma=32 if tile == (64, 64, 512) else 16))
    loop = check("w4a8", "prepared", x, data, scales)[1].launch.arguments["LOOP"]
    assert (loop.block_m, loop.block_n, loop.block_k) == tile


@pinned_triton
@pytest.mark.parametrize("m", [16, 128, 4096])
@pytest.mark.parametrize("options", [{"quantize_input": "fp8"}, {"quantize_input": True, "rotation": torch.eye(32)}])
def test_real_sizes_have_no_spills(m, options):
    x, data, scales = calls.ones(m, 8192, 8192)
    with mi355x(most_workgroups=1) as runs:
        mxfp4_gemm.matmul(x, mxfp4_gemm.prepare_weight(data, scales), **options)
    assert runs and not any(run.spills for run in runs)


def test_w4a8_reads_rows_that_lie_far_apart(run):
    x, data, scales = calls.ragged("plain", 3)
    inputs.agrees(run, far_apart(x), data, scales, "fp8")


@every_rounding
@pytest.mark.parametrize("two_pass", [False, True])
def test_each_rounding(run, force, input_rounding, two_pass):
    force("w4a4", "shuffled", 21, 144, 1344, cdna4.Config(16, 128, 512, two_pass=two_pass))
    inputs.check_rounding(run, 21, input_rounding)
    assert len(run.runs) == 1 + two_pass


@every_rotation
def test_each_rotation(run, m, k, side, quantize_input, dtype, rotation_dtype):
    inputs.check_rotation(run, m, k, side, quantize_input, dtype, rotation_dtype)
    assert ("rotate" in kernels(run.runs)) == (not quantize_input or side not in (32, 64, 128))


@pytest.mark.parametrize("tile", cdna4.heuristic.TILES["fused"], ids=str)
def test_a_rotation_in_each_tile_that_quantises_x_itself(run, force, tile):
    m, side = tile[0] + 1, 128 if tile[1] < 256 and tile[0] < 32 else 64
    force("w4a4", "shuffled", m, 80, 1408, cdna4.Config(*tile))
    inputs.check_rotation(run, m, 1408, side, True, torch.bfloat16, torch.float32)
    (only,) = run.runs
    assert only.launch.arguments["LOOP"].block_m == tile[0] and only.compiled.metadata.shared <= 160 << 10


@pytest.mark.parametrize("quantize_input", PRODUCTS)
def test_all_bits_of_an_fp32_rotation_count(run, quantize_input):
    inputs.check_all_bits_of_a_rotation_count(run, torch.bfloat16, quantize_input)


@pytest.mark.parametrize("quantize_input", [True, "fp8"])
def test_a_rotation_that_overflows_fp16_gives_nan(run, quantize_input):
    inputs.check_overflow_in_a_rotation(run, quantize_input)


@pytest.mark.parametrize("options", [{"quantize_input": "fp8"}, {"quantize_input": True, "input_rounding": "floor"}])
def test_experts(options):
    x, data, scales = calls.stack(70, 5, 144, 320)
    x[2], ends = float("nan"), [1, 18, 18, 53, 66]
    with mi355x():
        weight = mxfp4_gemm.prepare_weight(data, scales)
        y = mxfp4_gemm.grouped_matmul(x, weight, torch.tensor(ends, dtype=torch.int32), **options)
    oracle.assert_close(y, *oracle.grouped_product(x, data, scales, ends, **options))
