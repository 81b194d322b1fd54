"""Experts with many rows: tiles at four heights, sweeps of a short K, and hidden values that are stored quantised."""

import functools
import itertools

import pytest
import torch

import calls
import expert_layers as layers
import mxfp4_gemm
import oracle
from expert_layers import BF16, FP16, every_product

from .cases import kernels
from .device import TARGET, interpreted

# A few experts fill a chip this small, so the heuristic gives them the tiles of a real layer.
small_chip = functools.partial(interpreted, TARGET._replace(units=2))
ROWS = 1, 0, 33, 96, 128 + 113, 24  # the last tiles have each quarter of 128 rows, and of 64
ENDS = list(itertools.accumulate(ROWS))
slow = pytest.mark.sweep


def main_runs(runs):
    return [run for run in runs if "LOOP" in run.launch.arguments]


def sweeps(runs):
    """For each product: whether it sweeps, or None if it takes the general loop."""
    return [
        run.launch.arguments["LOOP"].sweep > 1 if kernels([run]) == ["quadrants"] else None for run in main_runs(runs)
    ]


class Layer:
    """Keeps the runs of its last call."""

    def __init__(self, chip=small_chip):
        self.chip = chip

    @torch.no_grad()
    def __call__(self, arguments, *tensors, **options):
        with self.chip() as self.runs:
            return mxfp4_gemm.Experts(**arguments)(*tensors, **options)


def unevenly_routed(arguments, dtype=BF16):
    x, _, weights = layers.routed(arguments, ENDS[-1], 1, dtype)
    ids = torch.arange(len(ROWS)).repeat_interleave(torch.tensor(ROWS))
    return x, ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))][:, None], weights


@pytest.mark.parametrize(
    "quantize_input, hidden, inner, dtype, expected",
    [
        (True, 768, 192, BF16, [False, True]),
        *(
            pytest.param(*case, marks=slow)
            for case in (
                ("fp8", 768, 192, BF16, [False, True]),
                (False, 768, 192, BF16, [False, True]),
                (True, 576, 832, FP16, [False, False]),  # both end within a step, and within a word of scales
                ("fp8", 576, 832, FP16, [False, False]),
                (False, 576, 320, BF16, [False, False]),
                (False, 576, 320, FP16, [None, None]),
            )
        ),
    ],
)
def test_a_layer(quantize_input, hidden, inner, dtype, expected):
    """It gathers x, and has spare tiles, biases and a gate. One token's NaN reaches no other."""
    arguments, run = layers.layer(len(ROWS), hidden, inner, quantize_input=quantize_input, **layers.GPT_OSS), Layer()
    x, ids, weights = unevenly_routed(arguments, dtype)
    x[7, 3] = torch.nan
    layers.agrees(run, arguments, x, ids, weights)
    assert sweeps(run.runs) == expected
    assert not any(name.startswith("quantize") for name in kernels(run.runs[run.runs.index(main_runs(run.runs)[0]) :]))


@pytest.mark.parametrize(
    "quantize_input, n, k, swept",
    [
        (False, 2304, 192, True),  # the last sweep is shorter
        ("fp8", 512, 256, True),
        *(
            pytest.param(*case, marks=slow)
            for case in (
                (True, 1280, 256, True),
                (True, 512, 448, True),
                (True, 256, 704, True),
                (True, 256, 128, True),
                ("fp8", 512, 320, True),
                (False, 256, 64, True),
                (False, 272, 704, False),
                (True, 272, 1088, False),
                ("fp8", 131, 640, False),
            )
        ),
    ],
)
def test_a_stack_within_the_bound_on_each_element(quantize_input, n, k, swept):
    """Weight-only redoes the tiles of the two extreme scales."""
    x, data, scales = calls.stack(ENDS[-1] + 3, len(ROWS), n, k)
    scales[2, -1, -1], scales[4, 130, 0] = 255, 0
    bias = torch.randn(len(ROWS), n, generator=torch.Generator().manual_seed(0))
    options = {"quantize_input": quantize_input, "bias": bias, "activation": "relu", "dtype": torch.float32}
    with small_chip() as runs:
        weight = mxfp4_gemm.prepare_weight(data, scales)
        y = mxfp4_gemm.grouped_matmul(x, weight, torch.tensor(ENDS, dtype=torch.int32), **options)
    oracle.assert_close(y, *oracle.grouped_product(x, data, scales, ENDS, quantize_input, bias, "relu"))
    assert sweeps(runs) == [swept]


@pytest.mark.parametrize("quantize_input, dtype", [(True, BF16), ("fp8", FP16)])
def test_hidden_values_are_stored_as_the_oracle_rounds_them(quantize_input, dtype):
    layers.check_hidden_values(Layer(), 5, quantize_input, dtype)


def test_hidden_values_that_overflow_fp16_are_not_clamped():
    arguments = layers.layer(quantize_input="fp8")
    arguments["gate_up_bias"][2] = 300
    x, ids, weights = layers.routed(arguments, 9, 1, FP16)
    y = layers.agrees(Layer(), arguments, x, ids, weights)
    assert torch.equal(y.isnan().all(1), ids[:, 0] == 2) and y.isnan().any()


@every_product
def test_the_sum_of_a_split_gate_is_quantised_too(quantize_input):
    arguments, run = (
        layers.layer(2, 8192, 32, quantize_input=quantize_input),
        Layer(functools.partial(interpreted, TARGET)),
    )
    layers.agrees(run, arguments, *layers.routed(arguments, 3, 2))
    assert kernels(run.runs)[-4:] == ["cdna4", "reduce", "cdna4", "combine"]
