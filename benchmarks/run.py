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

import drawn  # noqa: E402
import expert_report  # noqa: E402
import expert_workload  # noqa: E402
import report  # noqa: E402
import workload  # noqa: E402
from mxfp4_gemm import backends  # noqa: E402

SUITES = ("drawn", "standard", "sweep", "rotation", "experts", "tokens", "costs")


def suite_jobs(name: str, arguments: argparse.Namespace) -> list[Any]:
    from measure import Job  # needs Triton

    layers = sorted(shape for seed in arguments.seed for shape in drawn.shapes(seed))
    shapes, options = {
        "drawn": (layers, {"in_model": True, "raw_pair": True}),
        "standard": (workload.SHAPES, {"every_function": True}),
        "custom": (arguments.shapes, {"every_function": True}),
        "models": (workload.MODEL_SHAPES, {}),
        "sweep": (workload.SWEEP, {"in_model": True}),
        "rotation": (workload.ROTATION_SHAPES, {"in_model": True, "rotations": True}),
        "experts": (expert_workload.shapes(arguments.seed[0]), {}),
        "tokens": (expert_workload.SWEEP, {"scratch": True}),
    }[name]
    alone = expert_workload.LONG_SWEEP if name == "tokens" else []
    return [Job(shape, **options) for shape in shapes] + [Job(shape, peers=False, **options) for shape in alone]


def show(name: str, suite: report.Suite, device: str, picture: Path) -> None:
    """Prints a suite's tables, and draws its chart if it has one."""
    layers = expert_report
    tables = {
        "drawn": [report.times, report.by_rows],
        "sweep": [report.times, report.rises],
        "experts": [layers.times, layers.failures, layers.by_peer, layers.headline, layers.preparation],
        "tokens": [layers.times, layers.failures, layers.growth],
    }.get(name, [report.times, report.summary])
    print(*(table(suite) for table in tables), sep="\n", flush=True)
    if importlib.util.find_spec("matplotlib") and name not in ("rotation", "experts"):
        (layers.chart if name == "tokens" else report.chart)(suite, device, picture)


def versions() -> dict[str, str]:
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    wanted = ("triton", "triton-rocm", "kernels", "humming-kernels", "flashinfer-python", "amd-aiter")
    return {"torch": str(torch.__version__)} | {name: installed[name] for name in wanted if name in installed}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("shapes", nargs="*", type=workload.parse_shape, metavar="M,N,K", help="default: the suite `standard`")
    add("--suite", action="append", choices=[*SUITES, "models", "all"], default=[], help="may be repeated")
    add("--seed", type=int, action="append", help="draws the shapes of `experts` and, if repeated, more for `drawn`")
    add("--output", type=Path, default=ROOT / "benchmarks" / "results", help="the folder to write to")
    add("--name", help="the files' name (default: the GPU's, then the suites' unless they are all)")
    add("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="compiler processes; each takes GPU memory")
    arguments = parser.parse_args()
    arguments.seed = arguments.seed or [0]
    if not torch.cuda.is_available():
        parser.exit(1, "The benchmark needs a GPU, and torch sees none.\n")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    import costs  # these two need Triton
    import measure

    everything = "all" in arguments.suite
    names = list(SUITES) if everything else arguments.suite or ([] if arguments.shapes else ["standard"])
    timed = [name for name in names if name != "costs"] + ["custom"] * bool(arguments.shapes)
    suites = {name: suite_jobs(name, arguments) for name in timed}
    device, backend = torch.cuda.get_device_name(), backends.name_for(torch.device("cuda"))
    parts = [] if everything and not arguments.shapes else sorted({*suites, *names})
    stem = arguments.output / (arguments.name or re.sub(r"\W+", "-", " ".join([device.lower(), *parts])))
    arguments.output.mkdir(parents=True, exist_ok=True)

    built = build.build() if importlib.util.find_spec("kernels") else None
    package = measure.load(built)
    results: dict[str, Any] = {
        "device": device,
        "date": datetime.date.today().isoformat(),
        "seed": arguments.seed,
        "versions": versions(),
        "loaded_through_kernels": built is not None,
        "own_tuning_table": bool(os.environ.get("MXFP4_GEMM_TUNING")),
    }
    jobs = list(dict.fromkeys(job for own in suites.values() for job in own))  # one that is in two suites is timed once
    if arguments.jobs > 1 and len(jobs) > 1:
        measure.compile_ahead(built, jobs, arguments.jobs)
    rows: dict[Any, dict[str, Any]] = {}
    for name, own in suites.items():
        for job in own:
            if job not in rows:
                print(f"[{len(rows) + 1}/{len(jobs)}] {job.shape}", end=" ", file=sys.stderr, flush=True)
                rows[job] = measure.row(package, job)
                print(*rows[job]["microseconds"].values(), file=sys.stderr, flush=True)
        groups = zip(("others", "ours", "pair"), measure.line_up(package, own[0]), strict=True)
        suite: dict[str, Any] = {group: [each.name for each in members] for group, members in groups}
        results[name] = suite = suite | {"backend": backend, "rows": [rows[job] for job in own]}
        if name == "experts":
            suite["preparation"] = costs.preparation(package)
        Path(f"{stem}.json").write_text(json.dumps(results, indent=1) + "\n")
        show(name, suite, device, Path(f"{stem}.{name}.png"))
    if "costs" in names:
        results["costs"] = costs.measure(package)
        Path(f"{stem}.json").write_text(json.dumps(results, indent=1) + "\n")
        print(report.costs(results["costs"]))
    print(f"Wrote {stem}.json" + (" and its charts" if importlib.util.find_spec("matplotlib") else ""))


if __name__ == "__main__":
    main()
