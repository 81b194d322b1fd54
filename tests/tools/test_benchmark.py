"""The benchmark's checks and arithmetic. Nothing here is timed."""

import json
import sys
from pathlib import Path

import pytest
import torch

import oracle
from mxfp4_gemm.formats import mxfp4

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "benchmarks"))

import drawn  # noqa: E402
import expert_report  # noqa: E402
import expert_workload  # noqa: E402
import report  # noqa: E402
import serving  # noqa: E402
import training  # noqa: E402
from expert_workload import LAYERS, ExpertShape, ExpertWorkload, Layer  # noqa: E402
from workload import Shape, Workload  # noqa: E402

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


def test_the_headline_splits_the_shapes_by_their_rows():
    times = {"Read": 1, "Dense": 6, "A": 8, "B": 3, "Ours": 4, "W4A4": 2, "W4A8": 1.5, "A, raw": 5, "Raw": 10}
    rows = [{"shape": [m, 64, 64], "microseconds": times | {"Ours": ours}} for m, ours in ((32, 2), (33, 4), (128, 8))]
    table = report.by_rows(
        SUITE | {"ours": ["Ours", "W4A4", "W4A8"], "pair": ["A, raw", "Raw"], "rows": rows}
    ).splitlines()
    assert table[2] == "| Ours against A | 2.00× (1.00×) | 4.00× (4.00×) | 2.00× (2.00×) | 1.00× (1.00×) | - |"
    assert table[5].startswith("| W4A8 against B | 2.00× (2.00×) |") and table[6].endswith("| 4.00× (4.00×) | - |")
    assert table[7] == (
        "| Ours against the better of A and Dense | 1.50× (0.75×) | 3.00× (3.00×) | 1.50× (1.50×) | 0.75× (0.75×) | - |"
    )
    assert table[8].endswith("| 1.50× (1.50×) | - |") and table[9].endswith("| 0.50× (0.50×) | - |")


def test_a_rise_is_between_neighbouring_rows_alone():
    times = {16: {"Dense": 4, "Ours": 2}, 17: {"Dense": 4, "Ours": 2.5}, 32: {"Ours": 8}, 33: {"Dense": 9, "Ours": 9}}
    rows = [{"shape": [m, 64, 64], "microseconds": each} for m, each in times.items()]
    table = report.rises({"others": ["Read", "Dense", "Absent"], "ours": ["Ours"], "rows": rows})
    assert table.splitlines()[-1] == "| The largest rise | 0%, after 16 | - | 25%, after 16 |"


def test_a_seed_draws_one_m_from_each_part_of_the_range():
    assert drawn.shapes(5) == drawn.shapes(5) != drawn.shapes(6) and len(drawn.shapes(5)) == 32
    for index, (m, _, k) in enumerate(drawn.shapes(5)):
        assert 4096 ** (index / 32) - 0.5 <= m <= 4096 ** ((index + 1) / 32) + 0.5 and k % 32 == 0


def test_the_drawn_layers_are_a_ranks_shards():
    assert drawn.layers(drawn.MODELS["Llama-3-70B"], 8) == [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)]


@pytest.mark.parametrize("n", [64, 128])
def test_a_chart_is_written(tmp_path, n):
    pytest.importorskip("matplotlib")
    suite = json.loads(json.dumps(SUITE).replace("[2, 64", f"[2, {n}"))
    report.chart(suite, "GPU", tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("product", [False, True, "fp8"])
def test_one_wrong_element_fails_the_check(product):
    work = Workload(Shape(5, 48, 256), "cpu")
    y = oracle.product(work.x, work.data, work.scales, product)[0].bfloat16()
    assert work.is_right(y, product) and not work.is_right(y, not product)
    for wrong in (y[4, 47] + 0.02, float("nan")):
        y[4, 47] = wrong
        assert not work.is_right(y, product)


@pytest.mark.parametrize("product", [False, "fp8"])
def test_a_layers_expected_result_and_floor(monkeypatch, product):
    monkeypatch.setitem(LAYERS, "Tiny", Layer(experts=3, top_k=2, hidden=64, inner=32, among=6))
    work = ExpertWorkload(ExpertShape("Tiny", 1), "cpu")
    hit = [len({each for each in ids.flatten().tolist() if each < 3}) for ids, _ in work.routings]
    assert len(set(hit)) > 1 and work.weight_bytes == round(3 * 64 * 32 * 17 / 32 * sum(hit) / 16)
    rows = sum(each < 3 for ids, _ in work.routings for each in ids.flatten().tolist())
    assert work.flops == round(2 * 3 * 64 * 32 * rows / 16) and hit[-1] == 2
    monkeypatch.setattr(expert_workload, "_EXPANDED_WEIGHTS", 5 * 64 * 64)
    work = ExpertWorkload(ExpertShape("Tiny", 200), "cpu")
    ids, weights = work.routings[-1]
    y = oracle.experts(work.x, ids, weights, **work.arguments, quantize_input=product)
    assert work.error(y, product) < 0.001 < 0.05 < work.error(y.roll(1, 0), product)
    y[1, 0] = float("nan")  # a token that has no expected result
    assert not work.is_right(y, product)


def test_a_seed_draws_one_count_of_tokens_from_each_part_of_the_range():
    shapes = expert_workload.shapes(5)
    assert shapes == expert_workload.shapes(5) != expert_workload.shapes(6) and len(shapes) == 24
    for index, (name, tokens) in enumerate(shapes):
        assert 8192 ** (index / 24) - 0.5 <= tokens <= 8192 ** ((index + 1) / 24) + 0.5 and name in LAYERS


def test_the_layers_of_experts_are_a_ranks_shards():
    assert LAYERS["DeepSeek-V3 TP8"] == (256, 8, 7168, 256, 0) and LAYERS["DeepSeek-V3 EP8"] == (32, 8, 7168, 2048, 256)
    assert all(experts * 3 * hidden * inner * 17 / 32 < 2e9 for experts, _, hidden, inner, _ in LAYERS.values())


def test_the_weights_are_gaussian_and_the_routing_is_uneven():
    work = ExpertWorkload(ExpertShape("", 2000), "cpu", Layer(experts=64, top_k=4, hidden=128, inner=64))
    weights = mxfp4.dequantize(*(part.flatten(0, 1) for part in work.arguments["gate_up"]))
    assert weights.std() == pytest.approx(0.02, rel=0.05) and (weights**4).mean() == pytest.approx(4.8e-7, rel=0.15)
    first, last = (work.counts(work.routings[index]).float() for index in (0, -1))
    assert first.std() > 0.4 * first.mean() and torch.corrcoef(torch.stack([first, last]))[0, 1] > 0.9


def _row(tokens, flops, times, failures=()):
    times = {"Read": 10, "Weight-only": 20, "W4A8": 10} | times
    shape = {"shape": ["L", tokens], "sizes": [8, 2, 64, 32], "flops": flops}
    return shape | {"microseconds": times, "failures": dict(failures), "scratch_bytes": dict.fromkeys(times, 4e6)}


LAYER_SUITE = {
    "others": ["Read", "A", "B bf16", "B FP8"],
    "ours": ["Weight-only", "W4A8"],
    "rows": [
        _row(16, 0, {"A": 80, "B bf16": 90, "B FP8": 5}),
        _row(513, 12e9, {"B bf16": 20, "B FP8": 80}, {"A": "ValueError: no\nmore"}),
        _row(20000, 4e9, {}),
    ],
}


def test_the_experts_headline_takes_the_fastest_peer_that_ran_and_the_larger_limit():
    assert expert_report.headline(LAYER_SUITE | {"rows": LAYER_SUITE["rows"][:2]}).splitlines()[2:] == [
        "| Weight-only against the fastest 16-bit peer | 2.00× (1.00×) | 4.00× (4.00×) | - | 1.00× (1.00×) |",
        "| Weight-only, share of the limit | 61% | 50% | - | 75% |",
        "| W4A8 against the fastest peer, FP8 included | 1.00× (0.50×) | 0.50× (0.50×) | - | 2.00× (2.00×) |",
        "| W4A8, share of the limit | 100% | 100% | - | 100% |",
    ]


def test_a_peer_that_fails_is_shown_with_its_reason():
    assert "| L | 8, 2, 64, 32 | 513 | 15.0 | fails | 20.0 | 80.0 | 20.0 | 10.0 |" in expert_report.times(LAYER_SUITE)
    assert expert_report.failures(LAYER_SUITE) == "- A fails on L, 513: ValueError: no\n"


def test_growth_is_for_each_token():
    assert expert_report.growth(LAYER_SUITE).splitlines()[2:] == [
        "| 513 | 39.0 | 19.5 | 7.8 | 7.8 |",
        "| 20000 | 1.0 | 0.5 | 0.2 | 0.2 |",
    ]


def test_the_chart_of_a_layer_is_written(tmp_path):
    pytest.importorskip("matplotlib")
    expert_report.chart(LAYER_SUITE, "GPU", tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_kernels_that_overlap_count_once():
    assert serving.covered([(20, 30), (1, 10), (2, 5), (8, 12), (30, 31)]) == 22


def test_serving_is_compared_with_the_better_stock_engine_at_each_load():
    rates = {"A": {"Stock": 1, "Stock, Humming": 2, "Plugin": 8}, "B": {"Stock": 5, "Stock, Humming": 4, "Plugin": 5}}
    (table,) = serving.tables({"tokens_a_second": rates})
    assert table.splitlines()[2:] == [
        "| A | 1 | 2 | 8 (4.00×) |",
        "| B | 5 | 4 | 5 (1.00×) |",
        "| Geometric mean |  |  | 2.00× |",
    ]


def test_the_performance_page_shows_the_committed_results():
    def read(run, gpu="h100-80gb-hbm3"):
        return json.loads((ROOT / f"benchmarks/results/nvidia-{gpu}{run}.json").read_text())

    results, layers, costs, portable = (read(run) for run in ("", "-experts", "-costs", "-portable"))
    gpt_oss, _, starts = serving.tables(read("-serving-gpt-oss-20b"))
    qwen, *_ = serving.tables(read("-serving-qwen3-30b-a3b", "h200"))
    page = (ROOT / "docs/performance.md").read_text(encoding="utf-8")
    for table in (
        report.by_rows(results["drawn"]),
        report.rises(results["sweep"]),
        report.by_rows(portable["drawn"]),
        *(
            table(layers["experts"])
            for table in (expert_report.headline, expert_report.by_peer, expert_report.preparation)
        ),
        expert_report.growth(layers["tokens"]),
        gpt_oss,
        qwen,
        starts,
        training.summary(read("-training")),
        *report.costs(costs["costs"]).split("\n\n")[:-1],
    ):
        assert table in page
    assert expert_report.headline(layers["experts"]) in (ROOT / "README.md").read_text(encoding="utf-8")
