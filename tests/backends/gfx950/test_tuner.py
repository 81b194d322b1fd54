"""The tuner from end to end on gfx950 machine code: real workers, real kernels and made-up times."""

import functools
import re

import pytest
import torch

import expert_layers
import mxfp4_gemm
import tune
import tune_candidates
import tune_compile
from calls import operands
from mxfp4_gemm.backends import cdna4, portable, tuning
from mxfp4_gemm.backends.cdna4 import Config

from .cases import check, kernels
from .device import MI300, TARGET, interpreted, mi355x

SLOW, FAST, BROKEN = Config(4, 32, 256, warps=2), Config(8, 32, 256, 2, warps=2), Config(4, 64, 256, warps=8)


def test_the_fastest_right_kernel_is_chosen_and_then_used(tmp_path, monkeypatch, capsys):
    output = tmp_path / "table.json"
    monkeypatch.setattr(cdna4, "default_config", lambda *_: SLOW)
    monkeypatch.setitem(tune_candidates.BY_BACKEND, "cdna4", lambda *_: [FAST, BROKEN])

    def drop_the_stores_of_eight_waves(text):
        return re.sub(r"buffer_store.*", "s_nop 0", text) if re.search(r"workgroup_size: +512", text) else text

    def timer(calls, budget_ms):
        calls[0]()
        return 4.0 if kernels(runs)[-1] == "reduce" else {2: 7.0, 8: 1.0}[runs[-1].compiled.metadata.num_warps]

    with mi355x(drop_the_stores_of_eight_waves) as runs:
        tune.main(f"3,48,512 --mode w4a4 --layout shuffled --jobs 1 --output {output}".split(), "cpu", timer)

    assert "4.00 µs, untuned 7.00 µs (3 configs, 1 rejected)" in capsys.readouterr().out
    monkeypatch.setenv(tuning.VARIABLE, str(output))
    main, _ = check("w4a4", "shuffled", *operands(3, 48, 512))
    assert main.launch.arguments["LOOP"].block_m == 8 and main.launch.grid == (2, 2, 1)


def _heights(runs):
    specs = [spec for run in runs if (spec := run.launch.arguments.get("LOOP") or run.launch.arguments.get("SPEC"))]
    return [getattr(spec.block_m, "value", spec.block_m) for spec in specs]


@pytest.mark.parametrize(
    "target, mode, configs",
    [
        (TARGET, "w4a4", [Config(32, 32, 128, 2, mfma=32, two_pass=True), Config(64, 16, 256, warps=2)]),
        (MI300, "weight_only", [portable.Config(32, 32, 128, 2, 2, 2), portable.Config(64, 16, 128, 1, 4, 3)]),
    ],
    ids=["gfx950", "gfx942"],
)
def test_each_product_of_a_layer_gets_its_own_fastest(tmp_path, monkeypatch, capsys, target, mode, configs):
    output = tmp_path / "table.json"
    monkeypatch.setitem(tune_candidates.BY_BACKEND, target.backend, lambda *_: configs)

    def timer(calls, budget_ms):
        gate_up, down = _heights(runs)[-2:]
        return 9.0 - 2 * (gate_up == 32) - (down == 64)

    with interpreted(target) as runs:
        tune.main(f"--experts 3,2,2,256,64 --mode {mode} --jobs 1 --output {output}".split(), "cpu", timer)
    assert re.search(r"6.00 µs, untuned 9.00 µs .\d+ configs, 0 rejected", capsys.readouterr().out)

    monkeypatch.setenv(tuning.VARIABLE, str(output))
    arguments = expert_layers.layer(2, hidden=256, inner=64, quantize_input=mode == "w4a4")
    with interpreted(target) as runs, torch.no_grad():
        run = lambda arguments, *tensors: mxfp4_gemm.Experts(**arguments)(*tensors)  # noqa: E731
        expert_layers.agrees(run, arguments, *expert_layers.routed(arguments, 4, 2))
    assert _heights(runs) == [32, 64]


def test_a_kernel_is_found_in_the_cache_whatever_was_compiled_before_it(tmp_path, monkeypatch):
    """Each worker gets its own share of the configs, and the tuner then asks for all of them."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    function = functools.partial(tune_compile.compile_config, tuning.example("w4a4", "shuffled", 3, 48, 512), TARGET)
    configs = [FAST, SLOW._replace(two_pass=True)]
    for order in (configs, configs[::-1]):
        workers = tune_compile.Workers(1)
        try:
            assert workers.map(function, order) == [None, None]
        finally:
            workers.close()
        assert len(list(tmp_path.glob("*/*.hsaco"))) == 4  # two launches each
