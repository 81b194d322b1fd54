"""The docs' recipe for tensor parallelism, in two processes, gives the unsharded product."""

import datetime
import os
import re
import socket

import pytest
import torch
import torch.distributed as dist

import oracle
from model_kit import ROOT, M, random_weight

# Each rank's share of K is an odd count of blocks.
N, K, RANKS = 74, 320, 2


def run_rank(rank, folder, x, data, scales, bias):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=datetime.timedelta(minutes=3))
    section = (ROOT / "docs" / "models.md").read_text(encoding="utf-8").partition("## Tensor parallelism")[2]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], recipe := {})
    results = {
        (name, quantize_input): recipe[name](data, scales, bias, quantize_input=quantize_input)(x)
        for name in ("split_n", "split_k")
        for quantize_input in (False, True)
    }
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="this torch has no gloo")
def test_shards_along_n_and_along_k(tmp_path):
    x, (data, scales), bias = torch.randn(M, K).bfloat16(), random_weight(N, K), torch.randn(N).bfloat16()
    torch.multiprocessing.spawn(run_rank, (tmp_path, x, data, scales, bias), nprocs=RANKS)
    for rank in range(RANKS):
        results = torch.load(tmp_path / f"{rank}.pt")
        assert len(results) == 4
        for (_, quantize_input), y in results.items():
            expected, magnitude = oracle.product(x, data, scales, quantize_input)
            assert y.dtype == x.dtype
            oracle.assert_close(y, expected + bias, magnitude + bias.abs())
