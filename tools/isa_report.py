"""Counts what `gemm_a16wfp4_preshuffle` executes on gfx950, by running its machine code on the CPU. It needs no GPU.

python tools/isa_report.py                       the six shapes of GPU MODE's amd-mxfp4-mm task
python tools/isa_report.py --large               and (4096, 8192, 8192)
python tools/isa_report.py 128,4096,4096 --json  shapes of your own, as M,N,K
"""

import argparse
import importlib
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "torch-ext"), str(ROOT / "tests"), str(ROOT / "tests" / "backends")]
# The interpreter is test code, without types.
device: Any = importlib.import_module("gfx950.device")

import mxfp4_gemm  # noqa: E402
from mxfp4_gemm.formats.sizes import cdiv, round_up  # noqa: E402

Shape = tuple[int, ...]
# aiter e4048607 with its own tables, on Triton 3.9: the lower count of its plain and its preshuffled kernel.
AITER: dict[Shape, int] = {
    (4, 2880, 512): 594,
    (16, 2112, 7168): 1272,
    (32, 4096, 512): 984,
    (32, 2880, 512): 984,
    (64, 7168, 2048): 3686,
    (256, 3072, 1536): 5754,
}
LARGE = (4096, 8192, 8192)
SIMDS_PER_UNIT = 4
_WHOLE_GRID_PRODUCTS = 2**31  # past this many multiplications, the grid is sampled
_SAMPLE = 8


def busiest_simd(run: Any) -> int:
    """The instructions of one launch on the SIMD that is dealt the most waves."""
    waves_per_unit = cdiv(run.workgroups, device.TARGET.units) * run.compiled.metadata.num_warps
    return run.instructions * cdiv(waves_per_unit, SIMDS_PER_UNIT)


def measure(shape: Shape) -> dict[str, Any]:
    m, n, k = shape
    x = torch.zeros(m, k, dtype=torch.bfloat16)
    w = torch.zeros(n // 16, 8 * k, dtype=torch.uint8)
    w_scales = torch.full((cdiv(n, 32), round_up(k, 256)), 127, dtype=torch.uint8)
    sampled = m * n * k > _WHOLE_GRID_PRODUCTS
    with device.mi355x(most_workgroups=_SAMPLE if sampled else None) as runs:
        mxfp4_gemm.gemm_a16wfp4_preshuffle(x, w, w_scales)
    return {
        "shape": list(shape),
        "launches": len(runs),
        "workgroups": [run.workgroups for run in runs],
        "registers": [run.registers for run in runs],
        "spills": sum(run.spills for run in runs),
        "lds_bytes": [run.compiled.metadata.shared for run in runs],
        "bytes_loaded": sum(run.bytes_loaded for run in runs),
        "round_trips": sum(run.round_trips for run in runs),
        "busiest_simd": sum(map(busiest_simd, runs)),
        "aiter": AITER.get(shape),
        "sampled": sampled,
    }


def table(reports: list[dict[str, Any]]) -> str:
    headings = "M, N, K|Launches|Workgroups|Registers|Spills|LDS bytes|MB loaded|Round trips|Busiest SIMD|aiter|Ratio"
    rows, ratios = [headings.split("|")], []
    for report in reports:
        ratio = report["aiter"] and report["busiest_simd"] / report["aiter"]
        ratios += [ratio] if ratio else []
        cells = (
            ", ".join(map(str, report["shape"])),
            *(report[name] for name in ("launches", "workgroups", "registers", "spills", "lds_bytes")),
            f"{report['bytes_loaded'] / 1e6:.1f}",
            *(report[name] for name in ("round_trips", "busiest_simd")),
            *((report["aiter"], f"{ratio:.2f}") if ratio else ("", "")),
        )
        rows.append([" + ".join(map(str, cell)) if isinstance(cell, list) else str(cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]
    if len(ratios) > 1:
        lines.append(f"Geometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}")
    if any(report["sampled"] for report in reports):
        lines.append(f"For shapes of over {_WHOLE_GRID_PRODUCTS} products, {_SAMPLE} workgroups stand for each launch.")
    return "\n".join(lines)


def parse_shape(text: str) -> Shape:
    parts = text.split(",")
    shape = tuple(int(part) for part in parts if part.strip().isdecimal())
    if len(parts) != 3 or len(shape) != 3 or 0 in shape or shape[1] % 16 or shape[2] % 64:
        raise argparse.ArgumentTypeError(f"{text!r} is not M,N,K: positive, with N a multiple of 16 and K of 64")
    return shape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", type=parse_shape, metavar="M,N,K")
    parser.add_argument("--large", action="store_true", help=f"also report {LARGE}")
    parser.add_argument("--json", action="store_true", help="print only a list of objects, one per shape")
    arguments = parser.parse_args()
    reports = [measure(shape) for shape in (arguments.shapes or list(AITER)) + [LARGE] * arguments.large]
    print(json.dumps(reports, indent=1) if arguments.json else table(reports))


if __name__ == "__main__":
    main()
