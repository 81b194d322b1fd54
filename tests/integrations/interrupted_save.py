"""interrupted_save.py ROUTE FAULT OLD FLOAT SHARD_SIZE OUT: saves over copies of OLD, and stops each at a later step.

A step is the writing, moving or removal of a file. OUT/0, OUT/1 and so on are what is left, and the last is finished.
"""

import errno
import itertools
import os
import resource
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

from transformers import AutoModelForCausalLM, modeling_utils

import mxfp4_gemm as mx
import mxfp4_transformers

ROOM = 50  # bytes that still fit in a file
FINISHED = 42


def save(model, folder, fault, last, shard_size):
    steps, write_shard = itertools.count(), modeling_utils.safe_save_file

    def step(writes):
        if next(steps) != last:
            return
        if writes:  # the system cuts the file short, and then fails the write or kills the process
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fault == "kill" else signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM, ROOM))
        elif fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        else:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def watch(event, arguments):
        if event in ("os.rename", "os.remove") or (event == "open" and "w" in str(arguments[1])):
            step(writes=event == "open")

    def watched_shard(*arguments, **options):
        step(writes=True)
        write_shard(*arguments, **options)

    modeling_utils.safe_save_file = watched_shard
    sys.addaudithook(watch)
    with suppress(Exception):
        model.save_pretrained(folder, max_shard_size=shard_size)
    return FINISHED if next(steps) <= last else 0


def main(route, fault, old, source, shard_size, out):
    if route == "plain":
        model = mx.quantize_model(AutoModelForCausalLM.from_pretrained(source), quantize_input="fp8")
    else:
        model = mxfp4_transformers.from_pretrained(source, quantize_input="fp8")
    for last in itertools.count():
        folder = shutil.copytree(old, Path(out, str(last)))
        if not (child := os.fork()):
            os._exit(save(model, folder, fault, last, shard_size))
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == FINISHED:
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
