"""Turns the benchmark's results into Markdown tables and charts."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Suite = dict[str, Any]  # the names in "others" and "ours", and "rows" with a "shape" and "microseconds" by name
_ROWS = {
    "All": (1, math.inf),
    "M ≤ 32": (1, 32),
    "33 to 127": (33, 127),
    "M ≥ 128": (128, math.inf),
    "M ≥ 512": (512, math.inf),
}
_PORTABLE_ROWS = {"All": (1, math.inf), "M ≤ 64": (1, 64), "65 to 384": (65, 384), "M > 384": (385, math.inf)}
_GREYS = ("#000000", "#595959", "#8c8c8c", "#bfbfbf")
COLOURS = ("#0b5394", "#e69138", "#38761d", "#6fa8dc", "#f9cb9c", "#6aa84f", "#8e7cc3", "#d5a6bd")


def speedups(suite: Suite, name: str, peers: Sequence[str]) -> list[float]:
    """On each shape that all of them ran, the best peer's time over `name`'s."""
    times = (row["microseconds"] for row in suite["rows"])
    return [min(time[peer] for peer in peers) / time[name] for time in times if {name, *peers} <= time.keys()]


def markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _label(row: dict[str, Any]) -> str:
    return ", ".join(map(str, row["shape"]))


def _cells(values: dict[str, float], names: Sequence[str], unit: float = 1) -> list[str]:
    return [f"{values[name] / unit:.1f}" if name in values else "-" for name in names]


def times(suite: Suite) -> str:
    names = [*suite["others"], *suite["ours"], *suite.get("pair", ())]
    rows = [[_label(row), *_cells(row["microseconds"], names)] for row in suite["rows"]]
    return markdown(["M, N, K: µs per call", *names], rows)


def _mean_and_worst(suite: Suite, name: str, peers: Sequence[str]) -> str:
    ratios = speedups(suite, name, peers)
    return f"{statistics.geometric_mean(ratios):.2f}× ({min(ratios):.2f}×)" if ratios else "-"


def by_rows(suite: Suite) -> str:
    """The comparisons that matter most, over all shapes, over those of decoding and over those of prefill."""
    (read, dense, *peers), (weight_only, w4a4, w4a8, *_) = suite["others"], suite["ours"]
    comparisons = {f"{weight_only} against {name}": (weight_only, [name]) for name in (*peers[:1], dense, read)}
    comparisons |= {f"{w4a8} against {name}": (w4a8, [name]) for name in (*peers[1:], dense)}
    if peers:
        comparisons[f"{weight_only} against the better of {peers[0]} and {dense}"] = weight_only, [peers[0], dense]
        comparisons[f"{w4a4} against the better of {' and '.join(peers)}"] = w4a4, peers
        comparisons["{1}, against {0}".format(*suite["pair"])] = suite["pair"][1], suite["pair"][:1]
    bands = _PORTABLE_ROWS if suite.get("backend") == "portable" else _ROWS
    parts = [
        suite | {"rows": [row for row in suite["rows"] if low <= row["shape"][0] <= high]}
        for low, high in bands.values()
    ]
    rows = [[label, *(_mean_and_worst(part, *pair) for part in parts)] for label, pair in comparisons.items()]
    return markdown(["Speed: geometric mean (worst)", *bands], rows)


def rises(suite: Suite) -> str:
    """The most that one more row costs each contender, among the suite's neighbouring values of M."""
    by_m = {row["shape"][0]: row["microseconds"] for row in suite["rows"]}
    names, cells = [*suite["others"][1:], *suite["ours"]], []
    for name in names:
        pairs = ((m, by_m[m], by_m.get(m + 1, {})) for m in by_m)
        found = [(after[name] / before[name] - 1, m) for m, before, after in pairs if name in before and name in after]
        cells.append("{:.0%}, after {}".format(*max(found)) if found else "-")
    return markdown(["One more row", *names], [["The largest rise", *cells]])


def summary(suite: Suite) -> str:
    _, dense, *peers = suite["others"]
    columns = {name: [name] for name in (dense, *peers)} | ({"The better peer": peers} if len(peers) > 1 else {})
    rows = [[name, *(_mean_and_worst(suite, name, peers) for peers in columns.values())] for name in suite["ours"]]
    return markdown(["Speed: geometric mean (worst)", *columns], rows)


def costs(results: dict[str, Any]) -> str:
    seconds, warmup = results["first_call_seconds"], results["warmup"]
    modes, host_names = list(seconds), list(results["host"][0]["microseconds"])
    host = [[_label(row), *_cells(row["microseconds"], host_names)] for row in results["host"]]
    growth = [
        [_label(row), *_cells(row["microseconds"], modes), *_cells(row["scratch_bytes"], modes, 1e6)]
        for row in results["growth"]
    ]
    tables = [
        markdown(["M, N, K: µs on the host", *host_names], host),
        markdown(
            ["Compiling", *modes, "`self_check`"],
            [["First call, s", *_cells(seconds, modes), *_cells(results, ["self_check_seconds"])]],
        ),
        markdown(
            ["`warmup`", "Seconds", "Then a call at a new M, µs on the host"],
            [[name, *_cells(figures, list(figures))] for name, figures in warmup.items()],
        ),
        markdown(["M, N, K", *(f"{mode}, {unit}" for unit in ("µs", "scratch MB") for mode in modes)], growth),
    ]
    return "\n".join(tables)


def _bars(axes: Any, suite: Suite, colours: dict[str, str]) -> None:
    rows, (_, dense, *peers) = suite["rows"], suite["others"]
    names = [*peers, *suite["ours"]]
    width = 0.8 / len(names)
    for place, name in enumerate(names):
        measured = (row["microseconds"] for row in rows)
        heights = [time[dense] / time[name] if {name, dense} <= time.keys() else 0 for time in measured]
        centres = [index - 0.4 + (place + 0.5) * width for index in range(len(rows))]
        axes.bar(centres, heights, width, label=name, color=colours[name])
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(rows)), [_label(row).replace(", ", "\n") for row in rows], fontsize="x-small")
    axes.set(xlabel="Shape", ylabel=f"Speed relative to {dense} (higher is better)")


def _lines(axes: Any, suite: Suite, colours: dict[str, str]) -> None:
    for name, colour in colours.items():
        points = [(row["shape"][0], row["microseconds"][name]) for row in suite["rows"] if name in row["microseconds"]]
        style = {"linestyle": ":"} if name == suite["others"][0] else {"marker": "o", "markersize": 3}
        axes.loglog([m for m, _ in points], [time for _, time in points], label=name, color=colour, **style)
    counts = [m for row in suite["rows"] if (m := row["shape"][0]).bit_count() == 1]
    _, n, k = suite["rows"][0]["shape"]
    axes.set_xticks(counts, list(map(str, counts)))
    axes.set_xticks([], minor=True)
    axes.set(xlabel=f"M, with N = {n} and K = {k}", ylabel="µs per call (lower is better)")


def chart(suite: Suite, title: str, path: Path) -> None:
    """Time against M where only M varies. Otherwise each contender's speed relative to the bf16 GEMM, by shape."""
    from matplotlib.figure import Figure

    rows = suite["rows"]
    sweep = len(rows) > 1 and len({tuple(row["shape"][1:]) for row in rows}) == 1
    figure = Figure(figsize=(7.5 if sweep else min(max(6, 1.1 * len(rows)), 18), 4.4), layout="constrained")
    axes = figure.subplots()
    colours = dict([*zip(suite["others"], _GREYS, strict=False), *zip(suite["ours"], COLOURS, strict=False)])
    (_lines if sweep else _bars)(axes, suite, colours)
    axes.set_title(title)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)
