"""Turns the results on layers of experts into Markdown tables and a chart."""

import math
import statistics
from pathlib import Path
from typing import Any

from expert_workload import MOST_TOKENS
from report import COLOURS, Suite, markdown

BF16_FLOPS_PER_MICROSECOND, FP8_FLOPS_PER_MICROSECOND = 800e6, 1600e6  # what dense products reach on an H100
_BANDS = {"All": (1, math.inf), "Up to 16 tokens": (1, 16), "17 to 512": (17, 512), "Over 512": (513, math.inf)}
_PEER_COLOURS = {"triton_kernels": "#8e7cc3", "Humming": "#cc4125", "FlashInfer": "#e69138"}

Row = dict[str, Any]


def _is_fp8(name: str) -> bool:
    return name.endswith(("FP8", "W4A8"))


def limit(row: Row, fp8: bool = False) -> float:
    """In µs: that of reading the experts which are hit, or of the arithmetic on the rows which exist."""
    rate = FP8_FLOPS_PER_MICROSECOND if fp8 else BF16_FLOPS_PER_MICROSECOND
    return max(row["microseconds"]["Read"], row["flops"] / rate)


def _ratios(rows: list[Row], name: str, peers: list[str]) -> list[float]:
    """The time of the fastest of the peers that ran over `name`'s, wherever any did."""
    times = [row["microseconds"] for row in rows if row["microseconds"].keys() & peers]
    return [min(time[peer] for peer in peers if peer in time) / time[name] for time in times]


def _speed(rows: list[Row], name: str, peers: list[str]) -> str:
    ratios = _ratios(rows, name, peers)
    return f"{statistics.geometric_mean(ratios):.2f}× ({min(ratios):.2f}×)" if ratios else "-"


def _share(rows: list[Row], name: str) -> str:
    shares = [limit(row, _is_fp8(name)) / row["microseconds"][name] for row in rows]
    return f"{statistics.geometric_mean(shares):.0%}" if shares else "-"


def headline(suite: Suite) -> str:
    peers = [name for name in suite["others"][1:] if not name.endswith("W4A4")]  # which `by_peer` compares
    bands = [[row for row in suite["rows"] if low <= row["shape"][1] <= high] for low, high in _BANDS.values()]
    lines = []
    for name, label, rivals in (
        ("Weight-only", "the fastest 16-bit peer", [peer for peer in peers if not _is_fp8(peer)]),
        ("W4A8", "the fastest peer, FP8 included", peers),
    ):
        lines.append([f"{name} against {label}", *(_speed(rows, name, rivals) for rows in bands)])
        lines.append([f"{name}, share of the limit", *(_share(rows, name) for rows in bands)])
    return markdown(["Geometric mean (worst)", *_BANDS], lines)


def by_peer(suite: Suite) -> str:
    _, *peers = suite["others"]
    lines = [[name, *(_speed(suite["rows"], name, [peer]) for peer in peers)] for name in suite["ours"]]
    return markdown(["Speed: geometric mean (worst)", *peers], lines)


def times(suite: Suite) -> str:
    names, lines = [*suite["others"][1:], *suite["ours"]], []
    for row in suite["rows"]:
        (layer, tokens), time = row["shape"], row["microseconds"]
        cells = [f"{time[name]:.1f}" if name in time else "fails" if name in row["failures"] else "-" for name in names]
        lines.append([layer, ", ".join(map(str, row["sizes"])), str(tokens), f"{limit(row):.1f}", *cells])
    return markdown(["Layer: µs per call", "E, top_k, H, I", "Tokens", "Limit", *names], lines)


def failures(suite: Suite) -> str:
    """A line for each peer and reason. Empty if every peer ran."""
    cases: dict[tuple[str, str], list[str]] = {}
    for row in suite["rows"]:
        for name, reason in row["failures"].items():
            cases.setdefault((name, reason.strip().splitlines()[0]), []).append("{}, {}".format(*row["shape"]))
    return "".join(f"- {name} fails on {'; '.join(where)}: {reason}\n" for (name, reason), where in cases.items())


def growth(suite: Suite) -> str:
    """Time and scratch memory for each token, from the last count that the peers ran."""
    last = max(index for index, row in enumerate(suite["rows"]) if row["shape"][1] <= MOST_TOKENS)
    units = {"microseconds": ("ns", 1e-3), "scratch_bytes": ("scratch kB", 1e3)}
    columns = [(name, key, *unit) for key, unit in units.items() for name in suite["ours"]]
    lines = [
        [str(tokens := row["shape"][1]), *(f"{row[key][name] / size / tokens:.1f}" for name, key, _, size in columns)]
        for row in suite["rows"][last:]
    ]
    return markdown(["Tokens: for each", *(f"{name}, {unit}" for name, _, unit, _ in columns)], lines)


def preparation(suite: Suite) -> str:
    figures = suite["preparation"]
    return "Preparing {} experts of {} × {} takes {:.3f} s.\n".format(*figures["shape"], figures["seconds"])


def chart(suite: Suite, title: str, path: Path) -> None:
    """Time against tokens for one layer, and beside it the share of the limit. 16-bit x is solid, and FP8 dashed."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

    _, *peers = suite["others"]
    rows = [row for row in suite["rows"] if row["microseconds"].keys() & peers] or suite["rows"]
    counts = [row["shape"][1] for row in rows]
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    time_axes, speed_axes = figure.subplots(1, 2)
    time_axes.loglog(counts, [limit(row) for row in rows], ":", color="black", label="The 16-bit limit")
    speed_axes.axhline(1, color="black", linestyle=":")
    for name in *peers, "W4A8", "Weight-only":
        colour = _PEER_COLOURS.get(name.split()[0], COLOURS[0])
        style = {
            "color": colour,
            "linestyle": "--" if _is_fp8(name) else "-",
            "linewidth": 1.2 if name in peers else 2.4,
        }
        measured = [row["microseconds"].get(name, math.nan) for row in rows]
        time_axes.loglog(counts, measured, label=name if name in peers else f"mxfp4-gemm, {name}", **style)
        speed_axes.semilogx(counts, [limit(row) / time for row, time in zip(rows, measured, strict=True)], **style)
    time_axes.set_ylabel("µs per layer (lower is better)")
    time_axes.yaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=NullFormatter()
    )
    speed_axes.set(ylabel="Speed, of the 16-bit limit (higher is better)", ylim=(0, None))
    speed_axes.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in time_axes, speed_axes:
        axes.set_xticks(counts, list(map(str, counts)), fontsize="x-small")
        axes.set_xticks([], minor=True)
        axes.set_xlabel("Tokens")
        axes.spines[["top", "right"]].set_visible(False)
    time_axes.legend(frameon=False, fontsize="small")
    sizes = "{} experts, top {}, H = {}, I = {}".format(*rows[0]["sizes"])
    figure.suptitle(f"{rows[0]['shape'][0]} ({sizes}) on an {title}")
    figure.savefig(path, dpi=110)
