"""Checks, tests, tunes and times the package on this GPU, and writes one file to send back.

python tools/validate.py                              every step
python tools/validate.py --skip tests --skip tuning   the quick ones. Options that it doesn't know go to pytest

Each step is a process of its own, so one that fails, crashes or hangs is recorded, and the next still runs.
"""

import argparse
import contextlib
import datetime
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from validate_privacy import redact

ROOT = Path(__file__).resolve().parent.parent
STEPS = ("machine", "self_check", "tests", "tuning", "dense", "experts")
_TABLE_VARIABLE = "MXFP4_GEMM_TUNING"
_KEPT_BYTES, _KEPT_LINES = 1 << 16, 60  # of the end of a failed step's output
_MOST_FAILURES, _MESSAGE_LINES = 200, 3


def _json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def _timings(path: Path) -> Any:
    """A peer's reason for failing is its own text."""
    return json.loads(path.read_text(encoding="utf-8"), object_hook=_with_reasons_redacted)


def _with_reasons_redacted(row: dict[str, Any]) -> dict[str, Any]:
    return (
        row | {"failures": {peer: redact(why) for peer, why in row["failures"].items()}} if "failures" in row else row
    )


def _test_results(path: Path) -> dict[str, Any]:
    counts, failures = Counter[str](), dict[str, list[str]]()
    for case in ElementTree.parse(path).iter("testcase"):
        outcome = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
        counts["passed" if outcome is None else outcome.tag] += 1
        if outcome is not None and outcome.tag != "skipped" and len(failures) < _MOST_FAILURES:
            lines = redact(outcome.get("message", "")).splitlines()[:_MESSAGE_LINES]
            failures[redact(f"{case.get('classname')}::{case.get('name')}")] = lines
    return {"counts": counts, "failures": failures}


class Step(NamedTuple):
    arguments: Sequence[str | Path]  # of Python
    product: Path | None = None  # the file that it writes, perhaps even if it fails
    read: Callable[[Path], Any] = _json
    table: Path | None = None  # the tuning table that it runs with, if that exists by then


def steps(scratch: Path, table: Path, pytest_options: Sequence[str]) -> dict[str, Step]:
    machine, tests = scratch / "machine.json", scratch / "tests.xml"

    def benchmark(suite: str) -> Step:
        arguments = "benchmarks/run.py", "--suite", suite, "--output", scratch, "--name", suite
        return Step(arguments=arguments, product=scratch / f"{suite}.json", read=_timings, table=table)

    return {
        "machine": Step(arguments=("tools/validate_machine.py", machine), product=machine),
        "self_check": Step(arguments=("-c", "import tools.validate_machine as machine; machine.self_check()")),
        "tests": Step(
            arguments=("-m", "pytest", f"--junitxml={tests}", *pytest_options), product=tests, read=_test_results
        ),
        "tuning": Step(arguments=("tools/tune.py", "--output", table), product=table),
        "dense": benchmark("standard"),
        "experts": benchmark("experts"),
    }


def _execute(step: Step, seconds: float) -> tuple[str, bytes]:
    """Shows the step's output as it comes. Returns how it ended, and the end of that output."""
    environment = {name: value for name, value in os.environ.items() if name != _TABLE_VARIABLE}
    if step.table and step.table.exists():
        environment[_TABLE_VARIABLE] = str(step.table)
    command, tail, late = [sys.executable, "-u", *map(str, step.arguments)], b"", threading.Event()
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **pipes) as process:

        def end_with_its_workers() -> None:
            try:
                process.wait(seconds)
            except subprocess.TimeoutExpired:
                late.set()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        (watcher := threading.Thread(target=end_with_its_workers)).start()
        try:
            while process.stdout and (chunk := os.read(process.stdout.fileno(), _KEPT_BYTES)):
                print(chunk.decode(errors="replace"), end="", flush=True)
                tail = (tail + chunk)[-_KEPT_BYTES:]
            process.wait()
        except KeyboardInterrupt:
            return "interrupted", tail
        finally:
            process.kill()
            watcher.join()
    if late.is_set():
        return "timed out", tail
    return f"failed with status {process.returncode}" if process.returncode else "passed", tail


def run(step: Step, seconds: float) -> dict[str, Any]:
    start = time.monotonic()
    status, tail = _execute(step, seconds)
    record: dict[str, Any] = {"status": status, "seconds": round(time.monotonic() - start)}
    if status != "passed":
        # A line that was cut may start within something private, which could then not be recognised.
        whole_lines = tail.partition(b"\n")[2] if len(tail) == _KEPT_BYTES else tail
        record["output"] = redact(whole_lines.decode(errors="replace")).splitlines()[-_KEPT_LINES:]
    if step.product and step.product.exists():
        try:
            record["result"] = step.read(step.product)
        except (ValueError, ElementTree.ParseError) as error:
            record["unreadable"] = redact(str(error))
    return record


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("--skip", action="append", choices=STEPS[1:], default=[], help="may be repeated")
    add("--minutes", type=float, default=240, help="after which a step is ended (default: %(default)s)")
    add("--output", type=Path, default=ROOT / "build" / "validation.json", help="the tuning table goes beside it")
    arguments, pytest_options = parser.parse_known_args(argv)
    output = arguments.output.expanduser().resolve()
    output.parent.mkdir(parents=True, exist_ok=True)
    records: dict[str, Any] = {name: {"status": "skipped" if name in arguments.skip else "not run"} for name in STEPS}

    def save() -> None:
        partial = output.with_name(f"{output.name}.partial")
        partial.write_text(json.dumps({"date": datetime.date.today().isoformat(), **records}, indent=1) + "\n")
        partial.replace(output)

    with tempfile.TemporaryDirectory() as scratch:
        for name, step in steps(Path(scratch), output.with_name("tuning.json"), pytest_options).items():
            if name not in arguments.skip:
                print(f"\n=== {name} ===", flush=True)
                records[name] = {"status": "did not end"}  # which stays if it takes the machine down
                save()
                records[name] = run(step, 60 * arguments.minutes)
                save()
                if records[name]["status"] == "interrupted":
                    break
    print("", *(f"{name}: {record['status']}" for name, record in records.items()), sep="\n")
    print(f"Please read {output}, and send it to the maintainers.")
    if any(record["status"] not in ("passed", "skipped") for record in records.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
