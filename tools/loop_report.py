"""How busy LLVM's model of gfx950 or gfx942 has the matrix unit, in each product's main loop. It needs no GPU.

python tools/loop_report.py                         at (4096, 8192, 8192)
python tools/loop_report.py 8192,2880,2880 --json   shapes of your own, as M,N,K

It needs an llvm-mca that knows gfx950, on PATH or in $LLVM_MCA. LLVM 22's gave the figures in docs/gfx950.md.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
from collections import defaultdict
from typing import Any
from unittest import mock

import isa_report  # which also puts the package on the path
import offline

# isort: split
from mxfp4_gemm.backends import cdna4
from mxfp4_gemm.gemm.portable.kernel import portable_kernel

ARCH = "gfx950"
PRODUCTS = "W4A4", "W4A8", "weight-only"
_TRIPS = 100
_MATRIX_UNIT = "HWXDL"


class ModelMissing(Exception):
    """There is no llvm-mca, or it is too old."""


def matrix_instructions(lines: list[str]) -> int:
    return sum(line.startswith("v_mfma") for line in lines)


def loops(assembly: str) -> list[list[str]]:
    """The innermost loops, as LLVM's comments name them, those with the most matrix instructions first."""
    found: dict[str, list[str]] = defaultdict(list)
    innermost = []
    for block in re.split(r"\n(?=\.LBB|; %bb)", assembly[: assembly.index(".Lfunc_end0:")]):
        if header := re.search(r"in Loop: Header=(\w+)", block) or re.match(r"\.L(\w+):", block):
            lines = (line.partition(";")[0].strip() for line in block.splitlines())
            found[header[1]] += [line for line in lines if re.match(r"\.LBB|[a-z]", line)]
            innermost += [header[1]] * ("Inner Loop Header" in block)
    return sorted((found[header] for header in innermost), key=matrix_instructions, reverse=True)


def main_loop(assembly: str) -> list[str]:
    if not (found := loops(assembly)) or not matrix_instructions(found[0]):
        raise ValueError("the main kernel has no loop: K is too short")
    return found[0]


def modelled(lines: list[str], trips: int, arch: str = ARCH) -> tuple[float, int]:
    """The matrix unit's busy cycles and all cycles, when one wave repeats these instructions."""
    program = os.environ.get("LLVM_MCA", "llvm-mca")
    command = [program, "-mtriple=amdgcn-amd-amdhsa", f"-mcpu={arch}", f"-iterations={trips}", "-json"]
    try:
        done = subprocess.run(command, input="\n".join(lines) + "\n", capture_output=True, text=True)
    except OSError as error:
        raise ModelMissing(
            f"{program} can't be run ({error.strerror}): put LLVM 22's on PATH or in $LLVM_MCA"
        ) from None
    if "not a recognized processor" in done.stderr:
        raise ModelMissing(f"{program} doesn't know {arch}: put LLVM 22's on PATH or in $LLVM_MCA")
    if done.returncode or "error:" in done.stderr:
        raise RuntimeError(f"{program} failed: {done.stderr}")
    report = json.loads(done.stdout)
    (region,), unit = report["CodeRegions"], report["TargetInfo"]["Resources"].index(_MATRIX_UNIT)
    # The entries past the last instruction hold each unit's cycles in a whole trip.
    (cycles,) = (
        entry["ResourceUsage"]
        for entry in region["ResourcePressureView"]["ResourcePressureInfo"]
        if (entry["InstructionIndex"], entry["ResourceIndex"]) == (len(region["Instructions"]), unit)
    )
    return cycles * trips, region["SummaryView"]["TotalCycles"]


def busy_share(loop: list[str], arch: str = ARCH) -> float:
    busy, cycles = modelled(loop, _TRIPS, arch)
    return busy / cycles


def spills(assembly: str) -> int:
    return sum(map(int, re.findall(r"\.[sv]gpr_spill_count: +(\d+)", assembly)))


def loop_of(step: Any) -> Any:
    """A main launch's sizes and tile, on either chip. None for a pass."""
    return step.arguments["SPEC"] if step.kernel is portable_kernel else step.arguments.get("LOOP")


def compile_main(shape: isa_report.Shape, product: str, general: bool = False, arch: str = ARCH) -> Any:
    """`matmul`'s main kernel. With `general`, the one that it takes for operands that the quadrant loop can't."""
    with mock.patch.object(cdna4.quadrants, "takes", return_value=False) if general else contextlib.nullcontext():
        launches = offline.compile_call(offline.target_named(arch), lambda: isa_report.call_matmul(shape, product))
    (kernel,) = (compiled for step, compiled in launches if loop_of(step))
    return kernel


def measure(shape: isa_report.Shape, product: str, general: bool = False, arch: str = ARCH) -> dict[str, Any]:
    kernel = compile_main(shape, product, general, arch)
    assembly = kernel.asm["amdgcn"]
    loop, counts = main_loop(assembly), dict(re.findall(r"\.(\w+)_count: +(\d+)", assembly))
    matrix = matrix_instructions(loop)
    return {
        "shape": list(shape),
        "product": product,
        "loop": "quadrants" if kernel.name == "quadrants_kernel" else "general",
        "matrix_instructions": matrix,
        "other_instructions": sum(not line.endswith(":") for line in loop) - matrix,
        "registers": int(counts["vgpr"]),
        "spills": spills(assembly),
        "busy": busy_share(loop, arch),
    }


def table(reports: list[dict[str, Any]]) -> str:
    headings = "M, N, K|Product|Loop|Matrix instructions|Others|Registers|Spills|Matrix unit busy"
    names = "product", "loop", "matrix_instructions", "other_instructions", "registers", "spills"
    rows = [
        [", ".join(map(str, report["shape"])), *(str(report[name]) for name in names), f"{report['busy']:.1%}"]
        for report in reports
    ]
    return "\n".join(isa_report.aligned([headings.split("|"), *rows]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", type=isa_report.parse_shape, metavar="M,N,K")
    parser.add_argument("--arch", choices=isa_report.PRODUCTS, default=ARCH)
    parser.add_argument("--json", action="store_true", help="print only a list of objects, one per row")
    arguments, reports = parser.parse_args(), []
    try:
        for shape in arguments.shapes or [isa_report.LARGE]:
            for product in PRODUCTS:
                reports.append(measure(shape, product, arch=arguments.arch))
                if reports[-1]["loop"] != "general":
                    reports.append(measure(shape, product, general=True))
    except (ModelMissing, ValueError) as error:
        parser.error(str(error))
    print(json.dumps(reports, indent=1) if arguments.json else table(reports))


if __name__ == "__main__":
    main()
