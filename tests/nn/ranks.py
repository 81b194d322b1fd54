"""Runs a recipe from docs/models.md in two processes, which talk over the loopback interface."""

import datetime
import os
import re
import socket

import pytest
import torch
import torch.distributed as dist

from model_kit import ROOT

RANKS = 2
needs_gloo = pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="this torch has no gloo")


def _run_rank(rank, folder, heading, use, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=datetime.timedelta(minutes=3))
    section = (ROOT / "docs" / "models.md").read_text(encoding="utf-8").partition(f"## {heading}")[2]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], recipe := {})
    torch.save(use(recipe, *arguments), folder / f"{rank}.pt")
    dist.destroy_process_group()


def results(folder, heading, use, *arguments):
    """Each rank's `use(recipe, *arguments)`, where the recipe is what the code under that heading defines."""
    torch.multiprocessing.spawn(_run_rank, (folder, heading, use, arguments), nprocs=RANKS)
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]
