"""Runs each job in a copy of this process, so that an engine's modules are imported once for all tests."""

import json
import os
import sys
import traceback
from pathlib import Path


def serve(run):
    """Each line of input names a folder with a job.json. It gets a log, perhaps a result.json, and then done."""
    for line in sys.stdin:
        folder = Path(line.strip())
        if not (child := os.fork()):
            os.chdir(folder)
            for stream in sys.stdout, sys.stderr:
                os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream.fileno())
            job = json.loads(Path("job.json").read_text())
            os.environ.update(job["variables"])
            try:
                Path("result.json").write_text(json.dumps(run(job)))
            except BaseException:
                traceback.print_exc()
            sys.exit()
        os.waitpid(child, 0)
        (folder / "done").touch()
