"""Layers at the sizes of real models: nothing spills, the matrix unit is busy, and the reports count what they say."""

from functools import partial

import pytest

import layer_report  # which also puts the benchmarks on the path

# isort: split
import expert_counts
import loop_report
import real_layers
from isa_report import LARGE
from layer_report import TOKENS, compiled, spills
from real_layers import NAMED, QUANTIZE_INPUT, Layer

from .cases import pinned_triton

slow = pytest.mark.sweep
DRAWN = dict(layer_report.drawn_calls(seed=14, every=6))


@slow
@pytest.mark.parametrize("arch", ["gfx950", "gfx942"])
@pytest.mark.parametrize("label", DRAWN)
def test_no_drawn_call_spills(label, arch):
    assert spills(compiled(DRAWN[label], arch)) == 0


@pytest.mark.parametrize(
    "name, product",
    [
        pytest.param(name, product, marks=() if (name, product) == ("gpt-oss-120b", "W4A4") else slow)
        for name in NAMED
        for product in QUANTIZE_INPUT
    ],
)
def test_no_named_layer_spills(name, product):
    assert spills(compiled(partial(real_layers.call_experts, NAMED[name], TOKENS, product))) == 0


@slow
@pinned_triton
@pytest.mark.parametrize("product", QUANTIZE_INPUT)
@pytest.mark.parametrize("name, least", [("DeepSeek-R1 TP8", 0.68), ("gpt-oss-120b", 0.70)])
def test_the_model_has_the_matrix_unit_busy_on_rows_that_exist(name, least, product):
    launches = compiled(partial(real_layers.call_experts, NAMED[name], TOKENS, product))
    try:
        assert least <= layer_report.busy(NAMED[name], launches)[-1] < 1
    except loop_report.ModelMissing as error:
        pytest.skip(str(error))


@slow
def test_mi300_keeps_its_matrix_unit_busy():
    layer = NAMED["gpt-oss-120b"]
    launches = compiled(partial(real_layers.call_experts, layer, TOKENS, "weight-only"), "gfx942")
    assert spills(launches) == 0
    try:
        dense = loop_report.measure(LARGE, "weight-only", arch="gfx942")["busy"]
        assert dense >= 0.65 and 0.54 <= layer_report.busy(layer, launches, "gfx942")[-1] < dense < 1
    except loop_report.ModelMissing as error:
        pytest.skip(str(error))


@slow
def test_the_counts_of_a_layer_that_can_be_worked_out_by_hand():
    """Both experts get all 16 tokens. A matrix instruction takes 16 rows, 16 columns and 32 of K."""
    layer = Layer(experts=2, top_k=2, hidden=256, inner=256)
    counts = expert_counts.counted(partial(real_layers.call_experts, layer, 16, "weight-only"))
    weights = layer.experts * 3 * layer.hidden * layer.inner
    assert counts["matrix_instructions"] == weights // (16 * 32)
    hidden_values, fp32_rows, y = 32 * layer.inner * 2, 32 * layer.hidden * 4, 16 * layer.hidden * 2
    assert counts["bytes_stored"] == hidden_values + fp32_rows + y
    assert counts["bytes_loaded"] > weights * 17 / 32
