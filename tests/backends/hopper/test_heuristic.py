"""Hopper's heuristic passes over most tiles without estimating them."""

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
