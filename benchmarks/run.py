"""Times the package beside the read floor, the dense bf16 GEMM and the installed peers. Results are checked first."""

import argparse
import datetime
import importlib.metadata
import importlib.util
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "tools"), str(ROOT / "torch-ext")]

import torch  # noqa: E402

import build  # noqa: E402

build.write_source_ops()

import report  # noqa: E402
import timing  # noqa: E402
from workload import SHAPES, Shape, Workload, parse_shape  # noqa: E402


class WrongResult(Exception):
    pass


def measure(contender: Any, work: Workload) -> float:
    make = contender.setup(work)
    # Copies are counted by the packed size, so the dense GEMM cycles through more memory than it needs to.
    calls = [make() for _ in range(timing.copies_for(work.weight_bytes))]
    if contender.w4a4 is not None:
        y = calls[-1]()
        error = work.error(y, contender.w4a4)
        if not (work.is_right(y, contender.w4a4) if contender.tolerance is None else error < contender.tolerance):
            raise WrongResult(f"relative error {error:.1e}")
    return timing.microseconds(calls)


def measure_shape(shape: Shape, ours: list[Any], others: list[Any]) -> dict[str, Any]:
    """A peer that fails is left out, with the reason. A failure of ours ends the run."""
    work = Workload(shape)
    row: dict[str, Any] = {"shape": shape, "microseconds": {}, "failures": {}}
    for contender in (*others, *ours):
        if contender.needs_shuffle and (shape.n % 16 or shape.k % 64):
            continue
        try:
            row["microseconds"][contender.name] = time = round(measure(contender, work), 2)
            outcome = f"{time:.1f} µs"
        except Exception as error:
            if contender in ours:
                raise
            row["failures"][contender.name] = outcome = f"{type(error).__name__}: {error}"
        print(f"  {contender.name}: {outcome}", file=sys.stderr, flush=True)
    return row


def versions() -> dict[str, str]:
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    wanted = ("triton", "triton-rocm", "kernels", "humming-kernels", "amd-aiter")
    return {"torch": str(torch.__version__)} | {name: installed[name] for name in wanted if name in installed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", type=parse_shape, metavar="M,N,K", help="default: eleven standard shapes")
    parser.add_argument("--output", type=Path, default=ROOT / "benchmarks" / "results", help="the folder to write to")
    parser.add_argument("--name", help="the files' name (default: the GPU's, with -custom for given shapes)")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "The benchmark needs a GPU, and torch sees none.\n")
    import contenders  # needs Triton

    through_kernels = importlib.util.find_spec("kernels") is not None
    package = build.load() if through_kernels else importlib.import_module("mxfp4_gemm")
    ours, others = contenders.ours(package), contenders.others()
    results: dict[str, Any] = {
        "device": torch.cuda.get_device_name(),
        "date": datetime.date.today().isoformat(),
        "versions": versions(),
        "loaded_through_kernels": through_kernels,
        "own_tuning_table": bool(os.environ.get("MXFP4_GEMM_TUNING")),
        "ours": [contender.name for contender in ours],
        "others": [contender.name for contender in others],
        "rows": [],
    }
    shapes = arguments.shapes or SHAPES
    for index, shape in enumerate(shapes, 1):
        print(f"[{index}/{len(shapes)}] {shape}", file=sys.stderr, flush=True)
        results["rows"].append(measure_shape(shape, ours, others))

    name = re.sub(r"\W+", "-", results["device"].lower()) + ("-custom" if arguments.shapes else "")
    stem = arguments.output / (arguments.name or name)
    arguments.output.mkdir(parents=True, exist_ok=True)
    Path(f"{stem}.json").write_text(json.dumps(results, indent=1) + "\n")
    print(report.table(results))
    if importlib.util.find_spec("matplotlib"):
        report.chart(results, Path(f"{stem}.png"))
        print(f"Wrote {stem}.json and {stem}.png")
    else:
        print(f"Wrote {stem}.json; a chart needs matplotlib")


if __name__ == "__main__":
    main()
