"""The shipped table and the heuristic: their kernels are right, and as short as the docs say."""

import itertools
import json
import statistics
import subprocess
import sys

import pytest

import isa_report
from calls import RAW_FORMS, operands
from mxfp4_gemm.backends import cdna4, tuning

from .cases import check, pinned_triton
from .device import TARGET

TABLE = tuning.read(tuning.shipped_path("cdna4"))
# One shape for each config of each mode and layout.
DISTINCT = {(key.mode, key.layout, config): (key.m, key.n, key.k) for key, config in TABLE.items()}


def _name(mode, layout, config):
    return f"{mode}-{layout}-" + "_".join(str(int(field)) for field in config)


@pytest.mark.parametrize("mode, layout, config", DISTINCT, ids=[_name(*each) for each in DISTINCT])
def test_each_config_of_the_table(force, mode, layout, config):
    """Cut down to a tile and a bit each way. K stays, since it decides how the loop is pipelined and unrolled."""
    m, _, k = DISTINCT[mode, layout, config]
    m, n = min(m - 1, config.block_m + 3), config.block_n + 16
    force(mode, layout, m, n, k, config)
    (run,) = (run for run in check(mode, layout, *operands(m, n, k)) if "LOOP" in run.launch.arguments)
    loop = run.launch.arguments["LOOP"]
    assert (loop.block_m, loop.block_n, loop.block_k, run.launch.grid[1]) == config[:4]


@pytest.mark.parametrize("shape", isa_report.AITER, ids=str)
def test_the_six_shapes_in_full(shape):
    run = check("w4a4", "shuffled", *operands(*shape))[0]
    assert "v_cvt_scalef32_pk_fp4" in run.assembly and "v_mfma_scale_f32_16x16x128_f8f6f4" in run.assembly
    assert run.spills == 0


@pytest.mark.parametrize("m", [16, 32, 64, 512, 4096])
def test_the_tiles_that_weight_only_uses(force, m):
    """The table has none of them."""
    config = cdna4.default_config(tuning.example("weight_only", "shuffled", m, 8192, 8192), TARGET)
    m, n, k = config.block_m + 3, config.block_n + 16, 1024
    force("weight_only", "shuffled", m, n, k, config)
    check("weight_only", "shuffled", *operands(m, n, k))


@pinned_triton
def test_the_report_meets_its_targets():
    command = [sys.executable, isa_report.__file__, "--large", "--json"]
    *reports, large = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    ratios = [report["busiest_simd"] / isa_report.AITER[tuple(report["shape"])] for report in reports]
    assert len(ratios) == 6 and max(ratios) <= 1 / 2 and statistics.geometric_mean(ratios) <= 1 / 3
    assert [report["launches"] for report in reports] == [1, 2, 1, 1, 1, 1]  # as many as aiter's preshuffled kernel
    assert large["shape"] == [4096, 8192, 8192]
    assert not any(report["spills"] for report in (*reports, large))


@pytest.mark.parametrize("mode, layout", RAW_FORMS)
def test_the_heuristic_is_legal_for_any_shape(mode, layout):
    for m, n, k in itertools.product((1, 5, 33, 300, 70000), (16, 2112, 131072), (64, 2880, 53248)):
        problem = tuning.example(mode, layout, m, n, k)
        assert cdna4.why_illegal(cdna4.default_config(problem, TARGET), problem, TARGET) is None


def _default(m, n, k, target=TARGET):
    return cdna4.default_config(tuning.example("w4a4", "shuffled", m, n, k), target)


def test_k_is_split_only_to_fill_idle_compute_units():
    assert _default(16, 2048, 8192).splits > _default(16, 2048, 8192, TARGET._replace(units=32)).splits
    assert _default(16, 65536, 8192).splits == _default(4096, 8192, 8192).splits == 1


def test_x_is_quantised_once_when_it_has_many_rows():
    assert _default(2048, 5120, 5120).two_pass and not _default(16, 5120, 5120).two_pass
