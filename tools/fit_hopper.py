"""Fits the constants of Hopper's heuristic for dense layers to timings.

python tools/fit_hopper.py time build/timings.jsonl --seconds 600    on a Hopper GPU: adds timings to the file
python tools/fit_hopper.py fit build/timings.jsonl                   anywhere: prints the constants and their regret
"""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / folder) for folder in ("tools", "benchmarks", "torch-ext")]

import torch  # noqa: E402

import build  # noqa: E402

build.write_source_ops()

import fit_costs  # noqa: E402
import fit_timings  # noqa: E402
import timing  # noqa: E402
from mxfp4_gemm import backends  # noqa: E402
from tune import positive  # noqa: E402
from tune_compile import MOST_JOBS, Workers  # noqa: E402


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    steps = parser.add_subparsers(dest="step", required=True)
    add = steps.add_parser("time", help="time drawn problems under many configs").add_argument
    add("file", type=Path, help="to create or to add to")
    add("--layers", type=positive, default=24, metavar="COUNT", help="of published models (default: 24)")
    add("--configs", type=positive, default=32, metavar="COUNT", help="for each problem (default: 32)")
    add("--seconds", type=positive, help="stop after this long, once any compilation under way has ended")
    add("--seed", type=int, default=0, help="another draws other layers")
    add("--jobs", type=positive, metavar="COUNT", help=f"compiler processes (default: one a core, up to {MOST_JOBS})")
    steps.add_parser("fit", help="fit the constants, without a GPU").add_argument("file", type=Path)
    return parser


def main(
    argv: Sequence[str] | None = None, device: str = "cuda", timer: fit_timings.Timer = timing.after_plain_kernel
) -> None:
    parser, started = _parser(), time.monotonic()
    arguments = parser.parse_args(argv)
    try:
        timings = fit_timings.read(arguments.file) if arguments.step == "fit" or arguments.file.exists() else []
        if arguments.step == "fit":
            print(fit_costs.report(timings))
            return
    except (OSError, ValueError) as error:
        parser.error(f"{arguments.file}: {error}")

    target = backends.target_for(torch.device(device)) if device != "cuda" or torch.cuda.is_available() else None
    if target is None or target.backend != "hopper":
        sys.exit(f"Timing needs a Hopper GPU, with {backends.VARIABLE} unset.")
    deadline = started + (arguments.seconds or torch.inf)
    os.makedirs(arguments.file.parent, exist_ok=True)
    with arguments.file.open("a", buffering=1) as file, contextlib.closing(Workers(arguments.jobs)) as workers:
        bench = fit_timings.Bench(target=target, device=device, workers=workers, timer=timer, deadline=deadline)
        for each in fit_timings.measure(bench, arguments.layers, arguments.configs, arguments.seed):
            print(each.as_json(), file=file)
            timings.append(each)
    print(f"{arguments.file} has {len(timings)} timings of {len({each.problem for each in timings})} problems")


if __name__ == "__main__":
    main()
