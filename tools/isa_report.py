"""Counts what a call executes on an AMD GPU, by running its machine code on the CPU. It needs no GPU.

python tools/isa_report.py                       gfx950, on the six shapes of GPU MODE's amd-mxfp4-mm task
python tools/isa_report.py --large               and (4096, 8192, 8192)
python tools/isa_report.py --arch gfx942         MI300, at (16, 8192, 8192)
python tools/isa_report.py 128,4096,4096 --json  shapes of your own, as M,N,K
python tools/isa_report.py --experts --aiter DIR  layers of experts, beside the Triton kernels of that checkout

On gfx950 the call is `gemm_a16wfp4_preshuffle`, which is W4A4. On gfx942 it is `matmul`, with each product.
"""

import argparse
import importlib
import itertools
import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / folder) for folder in ("torch-ext", "benchmarks", "tests", "tests/backends")]
# The interpreter is test code, without types.
device: Any = importlib.import_module("gfx950.device")

import expert_counts  # noqa: E402
import mxfp4_gemm  # noqa: E402
import offline  # noqa: E402
from mxfp4_gemm.formats.mxfp4 import BLOCK, UNIT_SCALE  # noqa: E402
from mxfp4_gemm.formats.sizes import cdiv, round_up  # noqa: E402
from real_layers import QUANTIZE_INPUT  # noqa: E402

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
# What is reported of each chip.
PRODUCTS = {"gfx950": ["W4A4"], "gfx942": list(QUANTIZE_INPUT)}
SHAPES: dict[str, list[Shape]] = {"gfx950": list(AITER), "gfx942": [(16, 8192, 8192)]}
SIMDS_PER_UNIT = 4
_WHOLE_GRID_PRODUCTS = 2**31  # past this many multiplications, the grid is sampled
_SAMPLE = 8


def busiest_simd(run: Any, units: int) -> int:
    """The instructions of one launch on the SIMD that is dealt the most waves."""
    waves_per_unit = cdiv(run.workgroups, units) * run.compiled.metadata.num_warps
    return run.instructions * cdiv(waves_per_unit, SIMDS_PER_UNIT)


def call_preshuffled(shape: Shape) -> None:
    m, n, k = shape
    w = torch.zeros(n // 16, 8 * k, dtype=torch.uint8)
    w_scales = torch.full((cdiv(n, 32), round_up(k, 256)), UNIT_SCALE, dtype=torch.uint8)
    mxfp4_gemm.gemm_a16wfp4_preshuffle(torch.zeros(m, k, dtype=torch.bfloat16), w, w_scales)


def call_matmul(shape: Shape, product: str) -> None:
    m, n, k = shape
    data, scales = torch.zeros(n, k // 2, dtype=torch.uint8), torch.full((n, k // BLOCK), UNIT_SCALE, dtype=torch.uint8)
    weight = mxfp4_gemm.prepare_weight(data, scales)
    mxfp4_gemm.matmul(torch.zeros(m, k, dtype=torch.bfloat16), weight, quantize_input=QUANTIZE_INPUT[product])


def measure(shape: Shape, arch: str, product: str) -> dict[str, Any]:
    target, sampled = offline.target_named(arch), math.prod(shape) > _WHOLE_GRID_PRODUCTS
    with device.interpreted(target, most_workgroups=_SAMPLE if sampled else None) as runs:
        if arch == "gfx950":
            call_preshuffled(shape)
        else:
            call_matmul(shape, product)
    return {
        "shape": list(shape),
        "arch": arch,
        "product": product,
        "launches": len(runs),
        "workgroups": [run.workgroups for run in runs],
        "registers": [run.registers for run in runs],
        "spills": sum(run.spills for run in runs),
        "lds_bytes": [run.compiled.metadata.shared for run in runs],
        "bytes_loaded": sum(run.bytes_loaded for run in runs),
        "round_trips": sum(run.round_trips for run in runs),
        "busiest_simd": sum(busiest_simd(run, target.units) for run in runs),
        "aiter": AITER.get(shape) if arch == "gfx950" else None,
        "sampled": sampled,
    }


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]


def table(reports: list[dict[str, Any]]) -> str:
    headings = "M, N, K|Product|Launches|Workgroups|Registers|Spills|LDS bytes|MB loaded|Round trips|Busiest SIMD"
    rows, ratios = [[*headings.split("|"), "aiter", "Ratio"]], []
    for report in reports:
        ratio = report["aiter"] and report["busiest_simd"] / report["aiter"]
        ratios += [ratio] if ratio else []
        cells = (
            ", ".join(map(str, report["shape"])),
            *(report[name] for name in ("product", "launches", "workgroups", "registers", "spills", "lds_bytes")),
            f"{report['bytes_loaded'] / 1e6:.1f}",
            *(report[name] for name in ("round_trips", "busiest_simd")),
            *((report["aiter"], f"{ratio:.2f}") if ratio else ("", "")),
        )
        rows.append([" + ".join(map(str, cell)) if isinstance(cell, list) else str(cell) for cell in cells])
    lines = aligned(rows if ratios else [row[:-2] for row in rows])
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
    parser.add_argument("--arch", choices=PRODUCTS, default="gfx950")
    parser.add_argument("--large", action="store_true", help=f"also report {LARGE}")
    parser.add_argument("--json", action="store_true", help="print only a list of objects, one per shape")
    parser.add_argument("--experts", action="store_true", help=f"report {' and '.join(expert_counts.CASES)} instead")
    parser.add_argument("--aiter", type=Path, metavar="DIR", help="a checkout of ROCm/aiter, for --experts")
    arguments = parser.parse_args()
    if arguments.experts:
        cases = itertools.product(expert_counts.CASES, expert_counts.TOKENS)
        reports = [each for case in cases for each in expert_counts.measure(*case, arguments.aiter)]
        print(json.dumps(reports, indent=1) if arguments.json else "\n".join(aligned(expert_counts.rows(reports))))
        return
    arch, shapes = arguments.arch, (arguments.shapes or SHAPES[arguments.arch]) + [LARGE] * arguments.large
    reports = [measure(shape, arch, product) for shape in shapes for product in PRODUCTS[arch]]
    print(json.dumps(reports, indent=1) if arguments.json else table(reports))


if __name__ == "__main__":
    main()
