"""The stream-K partition of a GEMM's steps among Hopper's programs. `test_hopper.py` runs such partitions."""

import collections
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxfp4_gemm.backends import tuning

pytest.importorskip("triton")

import offline
from mxfp4_gemm.backends.hopper.config import Config, grid_of

H100 = offline.target_named("sm_90")


@given(*(st.integers(1, most) for most in (40, 300, 70, 64, 4)), st.integers(0, 1))
def test_the_runs_cover_every_step_evenly_and_few_share_a_tile(rows, columns, steps, splits, resident, held_waves):
    config = Config(route="bf16", block_m=16, splits=splits, resident=resident, held_waves=held_waves)
    problem = tuning.example("weight_only", "tiled", 16 * rows, 64 * columns, 128 * steps)
    grid = grid_of(config, problem, H100, rows)
    work = grid.partition
    programs, left = work.stream_k_programs, work.length * work.stream_k_programs + work.longer
    runs = [(program + 1) * left // programs - program * left // programs for program in range(programs)]
    assert work.stream_k_programs <= grid.programs <= H100.units * resident and work.longer < work.stream_k_programs
    assert work.waves * grid.programs * steps + sum(runs) == rows * columns * steps
    ends = [0, *itertools.accumulate(runs)]
    tiles = (tile for begin, end in itertools.pairwise(ends) for tile in range(begin // steps, -(-end // steps)))
    assert max(collections.Counter(tiles).values(), default=0) <= 33  # a warp's lanes wait for all but the last
    if splits == 1:
        assert not any(run % steps for run in runs)
