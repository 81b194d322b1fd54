"""The loop for large tiles: its results, the waits on its asynchronous copies, and the order of its instructions."""

import re

import pytest
import torch

import calls
import loop_report
import mxfp4_gemm
import offline
import oracle
from isa_report import LARGE
from mxfp4_gemm.backends import cdna4, tuning
from mxfp4_gemm.backends.cdna4 import Config

from .cases import check, far_apart, kernels, pinned_triton
from .device import TARGET, mi355x
from .errors import MissingWait, Race

TILES = {
    "w4a4": Config(256, 256, 256, two_pass=True),
    "prequantized": Config(256, 256, 256),
    "w4a8": Config(128, 256, 256),
    "weight_only": Config(128, 256, 128),
}


@pytest.fixture
def large_tiles(monkeypatch):
    """Gives every call its mode's large tile, which the heuristic keeps for sizes that the interpreter is slow at."""

    def choose(**changes):
        def config(problem, target):
            return TILES[tuning.mode_of(problem.x)]._replace(**changes)

        monkeypatch.setattr(cdna4, "default_config", config)

    choose()
    return choose


@pytest.mark.parametrize(
    "mode, layout, shape, changes",
    [
        ("w4a4", "shuffled", (259, 272, 1280), {}),
        ("w4a4", "shuffled", (131, 144, 1344), {"stream_weights": True}),  # K ends within a step
        ("w4a4", "shuffled", (131, 48, 1344), {"block_m": 128}),
        ("prequantized", "plain", (131, 35, 1152), {"block_m": 128}),
        ("w4a4", "plain", (300, 131, 1152), {}),
        ("prequantized", "shuffled", (113, 48, 2048), {"splits": 2}),
        ("prequantized", "plain", (257, 259, 1024), {}),
        ("w4a8", "prepared", (131, 272, 1344), {}),
        ("w4a8", "prepared", (70, 131, 2560), {"splits": 2}),  # plain weights, and an odd count of steps
    ],
    ids=str,
)
def test_results(large_tiles, mode, layout, shape, changes):
    large_tiles(**changes)
    x, data, scales = calls.operands(*shape)
    x *= 2.0 ** (torch.arange(len(x))[:, None] % 23 - 11)
    x[-1, 40], scales[5, -1], scales[-1, 0] = float("nan"), 255, 0
    (run,) = (run for run in check(mode, layout, x, data, scales) if kernels([run]) == ["quadrants"])
    assert run.launch.grid[1] == changes.get("splits", 1)


@pytest.mark.parametrize(
    "k, changes",
    [
        (448, {}),
        pytest.param(576, {}, marks=pytest.mark.sweep),
        pytest.param(768, {"splits": 2}, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_weight_only(large_tiles, k, changes):
    """Two steps share a word of scales, so K may end in either, and a split start in either."""
    large_tiles(**changes)
    x, data, scales = calls.operands(131, 288, k)

    def instructions():
        run = check("weight_only", "shuffled", x, data, scales)[0]
        assert kernels([run]) == ["quadrants"]
        return run.instructions

    ordinary = instructions()
    data[3, :16], scales[3, 0] = 0, 0
    assert instructions() == ordinary
    x[:, -32:] *= 2.0**-20
    for row, block, scale in (200, 5, 1), (130, -1, 253), (5, 0, 255):
        usual, scales[row, block] = scales[row, block].item(), scale
        data[row] &= 0x99  # so that no weight overflows bf16
        assert instructions() > 2 * ordinary  # its tile is done again
        scales[row, block] = usual


@pytest.mark.parametrize(
    "k, place, changes",
    [
        (1024, calls.misaligned, {}),
        (1024, calls.column_major, {}),
        (1024, far_apart, {}),
        (1056, calls.inset, {}),  # a row's scales end within a word
        (256, torch.clone, {}),
        (2304, torch.clone, {"splits": 2}),
        (1024, torch.clone, {"warps": 8}),
    ],
    ids=["misaligned", "column_major", "far_apart", "odd_scales", "short", "uneven_splits", "eight_waves"],
)
def test_what_it_cannot_take_goes_to_the_general_loop(large_tiles, k, place, changes):
    large_tiles(**changes)
    names = []
    with offline.pretend(TARGET, lambda step, tensors: names.append(step.kernel.__name__)):
        calls.multiply("prequantized", "plain", *calls.operands(40, 48, k), place=place)
    assert names[0] == "cdna4_kernel"


@pytest.mark.parametrize("m, kernel", [(40, "cdna4"), (600, "quadrants")])
def test_views_and_a_result_past_32_bit_offsets(large_tiles, m, kernel):
    """Within one tile they must do."""
    x, data, scales = calls.operands(m, 48, 1024)
    y = far_apart(torch.zeros(m, 48, dtype=torch.bfloat16))
    (run,) = check("prequantized", "plain", x, data, scales, place=calls.inset, dtype=y.dtype, y=y)
    assert kernels([run]) == [kernel]


def test_a_batch(large_tiles):
    x, data, scales = calls.stack(2 * 21, 2, 35, 1024)
    with mi355x() as runs:
        y = mxfp4_gemm.batched_gemm_a16wfp4(x.view(2, 21, -1), data, scales)
    oracle.assert_close(y.flatten(0, 1), *oracle.grouped_product(x, data, scales, [21, 42], True))
    assert "quadrants" in kernels(runs)


def _in_the_loop(pattern, which, replace):
    """An edit of one match in the main loop."""

    def edit(text):
        if "quadrants_kernel" not in text:
            return text
        start = text.index(f"\n{loop_report.main_loop(text)[0]}")
        match = list(re.compile(pattern).finditer(text, start))[which]
        return text[: match.start()] + replace(match) + text[match.end() :]

    return edit


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize(
    "pattern, replace, fault",
    [
        (r"vmcnt\((\d+)\)", lambda match: f"vmcnt({int(match[1]) + 1})", MissingWait),
        ("s_barrier", lambda match: "s_nop 0", Race),
    ],
    ids=["a wait for one copy too few", "no barrier"],
)
def test_each_wait_and_barrier_is_needed_and_checked(large_tiles, pattern, replace, fault, which):
    with pytest.raises(fault), mi355x(_in_the_loop(pattern, which, replace)):
        calls.multiply("w4a4", "shuffled", *calls.operands(259, 272, 1280))


@pytest.mark.parametrize("product", loop_report.PRODUCTS)
def test_loads_stand_between_the_matrix_instructions(product):
    assembly = loop_report.compile_main(LARGE, product).asm["amdgcn"]
    loop = loop_report.main_loop(assembly)
    gaps = "\n".join(loop).split("v_mfma")
    assert max(len(re.findall("ds_read|buffer_load", gap)) for gap in gaps) <= 8  # the general loop has 50
    assert all(line.endswith(" lds") for line in loop if "_load" in line) and "vmcnt(0)" not in "".join(loop)
    assert set(re.findall(r"gpr_spill_count: +(\d+)", assembly)) == {"0"}


@pinned_triton
@pytest.mark.parametrize("product", loop_report.PRODUCTS)
def test_the_model_has_the_matrix_unit_busy(product):
    try:
        report = loop_report.measure(LARGE, product)
    except loop_report.ModelMissing as error:
        pytest.skip(str(error))
    assert report["loop"] == "quadrants" and 0.85 <= report["busy"] < 1
