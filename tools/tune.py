"""Finds the fastest right config for each shape on this GPU, and writes a table for MXFP4_GEMM_TUNING.

python tools/tune.py                                            the benchmark's shapes, in every mode and layout
python tools/tune.py 16,4096,4096 64,4096,4096 --mode w4a4 --layout shuffled
python tools/tune.py --experts 16,32,4,2880,2880 --mode weight_only
"""

import argparse
import contextlib
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / folder) for folder in ("tools", "benchmarks", "torch-ext")]

import torch  # noqa: E402

import build  # noqa: E402

build.write_source_ops()

import timing  # noqa: E402
import tune_table  # noqa: E402
from mxfp4_gemm import backends  # noqa: E402
from mxfp4_gemm.backends import tuning  # noqa: E402
from mxfp4_gemm.formats.sizes import next_power_of_two  # noqa: E402
from mxfp4_gemm.spec.plan import Target  # noqa: E402
from tune_cases import Case, ExpertCase, parse_layer  # noqa: E402
from tune_compile import MOST_JOBS, Workers  # noqa: E402
from tune_search import Outcome, Timer, say, search  # noqa: E402
from workload import SHAPES, Shape, parse_shape  # noqa: E402

MODES, LAYOUTS = tuning.CHOICES["mode"], tuning.CHOICES["layout"]


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("shapes", nargs="*", type=parse_shape, metavar="M,N,K", help="default: the benchmark's eleven")
    layer = "TOKENS,E,TOP_K,H,I[,AMONG]"
    add("--experts", action="append", default=[], type=parse_layer, metavar=layer, help="a layer; may be repeated")
    add("--mode", action="append", choices=MODES, help="may be repeated (default: all)")
    add("--layout", action="append", choices=LAYOUTS, help="may be repeated (default: all that this GPU uses)")
    add("--output", type=Path, default=ROOT / "build" / "tuning.json", help="a table to create or to add to")
    add("--limit", type=positive, metavar="COUNT", help="try only this many configs for each product")
    add("--jobs", type=positive, metavar="COUNT", help=f"compiler processes (default: one a core, up to {MOST_JOBS})")
    return parser


def _cases(arguments: argparse.Namespace, target: Target) -> list[Any]:
    """Shapes that share an entry of the table are tuned once, at the largest of their Ms."""
    distinct: dict[tuple[int, int, int], Shape] = {}
    for shape in arguments.shapes or (() if arguments.experts else SHAPES):
        entry = next_power_of_two(shape.m), shape.n, shape.k
        distinct[entry] = max(shape, distinct.get(entry, shape))
    modes, layouts = dict.fromkeys(arguments.mode or MODES), dict.fromkeys(arguments.layout or LAYOUTS)
    cases: list[Any] = [
        *itertools.starmap(Case, itertools.product(distinct.values(), modes, layouts)),
        *itertools.starmap(ExpertCase, itertools.product(dict.fromkeys(arguments.experts), modes)),
    ]
    return [case for case in cases if case.is_reachable(target)]


def _result_line(case: Case | ExpertCase, outcome: Outcome) -> str:
    counts = f"{outcome.tried} configs, {outcome.rejected} rejected"
    if not outcome.table:
        return f"{case}: no config is right ({counts})"
    untuned = "rejected" if outcome.untuned_microseconds is None else f"{outcome.untuned_microseconds:.2f} µs"
    return f"{case}: {outcome.microseconds:.2f} µs, untuned {untuned} ({counts})"


def main(argv: Sequence[str] | None = None, device: str = "cuda", timer: Timer = timing.microseconds) -> None:
    parser = _parser()
    arguments = parser.parse_args(argv)
    target = backends.target_for(torch.device(device)) if device != "cuda" or torch.cuda.is_available() else None
    if target is None:
        sys.exit("The tuner needs a GPU, and torch sees none.")
    if not (cases := _cases(arguments, target)):
        parser.error(f"on {target.arch}, no function takes these shapes in that mode and layout: see docs/tuning.md")
    try:
        output = arguments.output.expanduser().resolve()
        earlier = tune_table.open_for_adding(output)
    except (OSError, RuntimeError, ValueError) as error:
        parser.error(f"--output: {error}")

    table: tune_table.Table = {}
    outcomes: dict[Case | ExpertCase, Outcome] = {}
    with contextlib.closing(Workers(arguments.jobs)) as workers:
        for _, (first, *others) in itertools.groupby(cases, lambda case: case.shape):
            work = first.workload(device)
            for case in (first, *others):
                say(f"[{len(outcomes) + 1}/{len(cases)}] {case} on {target.arch}")
                outcomes[case] = outcome = search(case, work, target, workers, timer, arguments.limit)
                if outcome.table:
                    table |= outcome.table
                    tune_table.save(table, earlier, output)

    print("\n".join(itertools.starmap(_result_line, outcomes.items())))
    failed = sum(not outcome.table for outcome in outcomes.values())
    if failed < len(cases):
        print(f"To use the table: export {tuning.VARIABLE}={output}")
    if failed:
        sys.exit(f"No config gave the right result in {failed} of {len(cases)} cases.")


if __name__ == "__main__":
    main()
