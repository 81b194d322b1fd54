"""The benchmark's checks and arithmetic. Nothing here is timed."""

import json
import sys
from pathlib import Path

import pytest
import torch

import mxfp4_gemm
import oracle

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "benchmarks"))

import report  # noqa: E402
from workload import ExpertShape, ExpertWorkload, Shape, Workload  # noqa: E402

SUITE = {
    "others": ["Read", "Dense", "A", "B"],
    "ours": ["Ours"],
    "rows": [
        {"shape": [1, 64, 64], "microseconds": {"Read": 1, "Dense": 8, "A": 4, "B": 6, "Ours": 2}},
        {"shape": [2, 64, 64], "microseconds": {"Read": 1, "Dense": 4, "A": 9, "B": 2, "Ours": 4}},
    ],
}


def test_the_summary_takes_the_better_peer_on_each_shape():
    assert report.summary(SUITE).splitlines()[-1] == (
        "| Ours | 2.00× (1.00×) | 2.12× (2.00×) | 1.22× (0.50×) | 1.00× (0.50×) |"
    )


@pytest.mark.parametrize("n", [64, 128])
def test_a_chart_is_written(tmp_path, n):
    pytest.importorskip("matplotlib")
    suite = json.loads(json.dumps(SUITE).replace("[2, 64", f"[2, {n}"))
    report.chart(suite, "GPU", tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("w4a4", [False, True])
def test_one_wrong_element_fails_the_check(w4a4):
    work = Workload(Shape(5, 48, 256), "cpu")
    y = oracle.product(work.x, work.data, work.scales, w4a4)[0].bfloat16()
    assert work.is_right(y, w4a4) and not work.is_right(y, not w4a4)
    for wrong in (y[4, 47] + 0.02, float("nan")):
        y[4, 47] = wrong
        assert not work.is_right(y, w4a4)


def test_the_experts_floor_counts_only_those_with_rows():
    work = ExpertWorkload(ExpertShape(1, 48, 256, experts=8, top=3), "cpu")
    assert work.weight_bytes == 3 * 48 * 256 * 17 // 32 and work.offsets[-1] == len(work.x) == 3
    expected, _ = oracle.grouped_product(work.x, work.data, work.scales, work.offsets.tolist(), False)
    torch.testing.assert_close(work.expected(False)[0], expected)
    assert work.is_right(
        mxfp4_gemm.grouped_matmul(work.x, mxfp4_gemm.prepare_weight(work.data, work.scales), work.offsets), False
    )


def test_the_performance_page_shows_the_committed_results():
    results = json.loads((ROOT / "benchmarks/results/nvidia-h100-80gb-hbm3.json").read_text())
    page = (ROOT / "docs/performance.md").read_text(encoding="utf-8")
    suites = [results[name] for name in ("standard", "models", "experts")]
    for table in (
        *map(report.times, suites),
        *map(report.summary, suites),
        *report.costs(results["costs"]).split("\n\n"),
    ):
        assert table in page
