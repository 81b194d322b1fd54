"""Finds the fastest right config for each shape on this GPU, and writes a table for MXFP4_GEMM_TUNING.

python tools/tune.py                                            the benchmark's shapes, in every mode and layout
python tools/tune.py 16,4096,4096 64,4096,4096 --mode w4a4 --layout shuffled
"""

import argparse
import contextlib
import itertools
import os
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
from mxfp4_gemm import backends  # noqa: E402
from mxfp4_gemm.backends import tuning  # noqa: E402
from mxfp4_gemm.spec.plan import Target  # noqa: E402
from tune_cases import Case  # noqa: E402
from tune_compile import Workers  # noqa: E402
from tune_search import Outcome, Timer, say, search  # noqa: E402
from workload import SHAPES, Shape, Workload, parse_shape  # noqa: E402

MODES, LAYOUTS = tuple(tuning.MODES), tuning.LAYOUT_NAMES
_MOST_JOBS = 16  # by default: each is a process with its own torch


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("shapes", nargs="*", type=parse_shape, metavar="M,N,K", help="default: the benchmark's eleven")
    add("--mode", action="append", choices=MODES, help="may be repeated (default: all)")
    add("--layout", action="append", choices=LAYOUTS, help="may be repeated (default: all that this GPU uses)")
    add("--output", type=Path, default=ROOT / "build" / "tuning.json", help="a table to create or to add to")
    add("--limit", type=_positive, metavar="COUNT", help="try only this many configs for each case")
    add("--jobs", type=_positive, metavar="COUNT", help=f"compiler processes (default: one a core, up to {_MOST_JOBS})")
    return parser


def _cases(shapes: Sequence[Shape], modes: Sequence[str], layouts: Sequence[str], target: Target) -> list[Case]:
    """Shapes that share an entry of the table are tuned once, at the largest of their Ms."""
    distinct: dict[tuple[int, int, int], Shape] = {}
    for shape in shapes:
        entry = tuning.bucket(shape.m), shape.n, shape.k
        distinct[entry] = max(shape, distinct.get(entry, shape))
    cases = itertools.starmap(Case, itertools.product(distinct.values(), dict.fromkeys(modes), dict.fromkeys(layouts)))
    return [case for case in cases if case.is_reachable(target)]


def _open_table(path: Path) -> dict[str, Any] | None:
    """What the file holds, which is kept. Fails now if the result could not be saved."""
    if path.exists():
        tuning.read(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"{path.parent} is not writable")
    return tuning.document_of(path) if path.exists() else None


def _save(table: tuning.Table, earlier: dict[str, Any] | None, path: Path) -> None:
    """An interrupted run leaves a whole table."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    draft.write_text(tuning.dumps(table, earlier), encoding="utf-8")
    draft.replace(path)


def _result_line(case: Case, outcome: Outcome) -> str:
    counts = f"{outcome.tried} configs, {outcome.rejected} rejected"
    if outcome.config is None:
        return f"{case}: no config is right ({counts})"
    untuned = "rejected" if outcome.untuned_microseconds is None else f"{outcome.untuned_microseconds:.2f} µs"
    return f"{case}: {outcome.microseconds:.2f} µs, untuned {untuned} ({counts})"


def main(argv: Sequence[str] | None = None, device: str = "cuda", timer: Timer = timing.microseconds) -> None:
    parser = _parser()
    arguments = parser.parse_args(argv)
    target = backends.target_for(torch.device(device)) if device != "cuda" or torch.cuda.is_available() else None
    if target is None:
        sys.exit("The tuner needs a GPU, and torch sees none.")
    shapes, modes, layouts = arguments.shapes or SHAPES, arguments.mode or MODES, arguments.layout or LAYOUTS
    if not (cases := _cases(shapes, modes, layouts, target)):
        parser.error(f"on {target.arch}, no function takes these shapes in that mode and layout: see docs/tuning.md")
    try:
        output = tuning.expand_home(arguments.output).resolve()
        earlier = _open_table(output)
    except (OSError, ValueError) as error:
        parser.error(f"--output: {error}")

    table: tuning.Table = {}
    outcomes: dict[Case, Outcome] = {}
    with contextlib.closing(Workers(arguments.jobs or min(len(os.sched_getaffinity(0)), _MOST_JOBS))) as workers:
        for shape, group in itertools.groupby(cases, lambda case: case.shape):
            work = Workload(shape, device)
            for case in group:
                say(f"[{len(outcomes) + 1}/{len(cases)}] {case} on {target.arch}")
                outcomes[case] = outcome = search(case, work, target, workers, timer, arguments.limit)
                if outcome.config is not None:
                    key = tuning.Key(target.backend, target.arch, case.mode, case.layout, shape.n, shape.k)
                    table.setdefault(key, {})[tuning.bucket(shape.m)] = outcome.config
                    _save(table, earlier, output)

    print("\n".join(itertools.starmap(_result_line, outcomes.items())))
    failed = sum(outcome.config is None for outcome in outcomes.values())
    if failed < len(cases):
        print(f"To use the table: export {tuning.VARIABLE}={output}")
    if failed:
        sys.exit(f"No config gave the right result in {failed} of {len(cases)} cases.")


if __name__ == "__main__":
    main()
