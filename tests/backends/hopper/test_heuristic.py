"""Hopper's heuristic: the tiles that it passes over, and choices that timings on an H100 have settled."""

import dataclasses

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mxfp4_gemm.backends import tuning

pytest.importorskip("triton")

import offline
from mxfp4_gemm.backends.hopper import heuristic

H100 = offline.target_named("sm_90")


def log_scale(bits):
    return st.integers(0, 16 * bits).map(lambda sixteenths: round(2 ** (sixteenths / 16)))


@settings(max_examples=200)
@given(st.sampled_from(["weight_only", "w4a4", "w4a8"]), log_scale(14), log_scale(13), log_scale(11), st.booleans())
@example("weight_only", 518, 39, 10, False)  # K is one step, so two tiles of 48 rows could give the same config
def test_it_chooses_as_if_it_had_estimated_every_option(mode, m, columns, blocks, batch_invariant):
    problem = tuning.example(mode, "tiled", m, 16 * columns, 32 * blocks)
    problem = dataclasses.replace(problem, batch_invariant=batch_invariant)
    options = heuristic.options(problem, H100)
    times = {config: heuristic.estimate(config, tile, problem, H100) for config, tile in options.items()}
    assert times[heuristic.default_config(problem, H100)] == min(times.values())


@pytest.mark.parametrize("mode", ["weight_only", "w4a4", "w4a8"])
@pytest.mark.parametrize("m", [4, 16, 32, 48])
@pytest.mark.parametrize("n, k", [(2880, 512), (4096, 384), (7168, 512)])
def test_few_rows_take_a_short_k_in_one_step(mode, m, n, k):
    assert heuristic.default_config(tuning.example(mode, "tiled", m, n, k), H100).block_k >= k


@pytest.mark.parametrize("m", range(64, 257, 16))
@pytest.mark.parametrize("n, k", [(8192, 8192), (7168, 2048), (6144, 4096)])
def test_w4a8_has_a_tile_that_its_rows_fill(m, n, k):
    """A tile that x leaves partly empty has more to multiply, and may lose TMA."""
    assert heuristic.default_config(tuning.example("w4a8", "tiled", m, n, k), H100).block_m == m
