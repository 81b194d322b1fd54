"""Turns the benchmark's results into a Markdown table and a chart."""

import statistics
from pathlib import Path
from typing import Any

Results = dict[str, Any]


def speedups(results: Results, name: str, peer: str) -> list[float]:
    """On each shape that both ran, the peer's time over `name`'s."""
    times = (row["microseconds"] for row in results["rows"])
    return [time[peer] / time[name] for time in times if name in time and peer in time]


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _label(row: dict[str, Any]) -> str:
    return ", ".join(map(str, row["shape"]))


def table(results: Results) -> str:
    names = [*results["others"], *results["ours"]]
    times = [
        [_label(row), *(f"{row['microseconds'][name]:.1f}" if name in row["microseconds"] else "-" for name in names)]
        for row in results["rows"]
    ]

    def summary(name: str, peer: str) -> str:
        ratios = speedups(results, name, peer)
        return f"{statistics.geometric_mean(ratios):.2f}× ({min(ratios):.2f}×)" if ratios else "-"

    peers = results["others"][1:]
    means = [[name, *(summary(name, peer) for peer in peers)] for name in results["ours"]]
    return "\n".join(
        [_markdown(["M, N, K: µs per call", *names], times), _markdown(["Speed: geometric mean (worst)", *peers], means)]
    )


def chart(results: Results, path: Path) -> None:
    """Each contender's speed relative to the dense bf16 GEMM, by shape."""
    from matplotlib.figure import Figure

    rows, (_, dense, *peers) = results["rows"], results["others"]
    names = [*peers, *results["ours"]]
    colours = [*["#8c8c8c", "#c4c4c4"][: len(peers)], "#0b5394", "#3d9be9", "#e69138", "#b45f06", "#38761d"]
    figure = Figure(figsize=(max(6, 1.1 * len(rows)), 4.2), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(names)
    for place, (name, colour) in enumerate(zip(names, colours, strict=False)):
        times = [row["microseconds"] for row in rows]
        heights = [time[dense] / time[name] if {name, dense} <= time.keys() else 0 for time in times]
        centres = [index - 0.4 + (place + 0.5) * width for index in range(len(rows))]
        axes.bar(centres, heights, width, label=name, color=colour)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(rows)), [_label(row).replace(", ", "\n") for row in rows])
    axes.set(xlabel="M, N, K", ylabel=f"Speed relative to {dense} (higher is better)", title=results["device"])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
