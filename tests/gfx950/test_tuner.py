"""The tuner from end to end on gfx950 machine code: real workers, real kernels and made-up times."""

import re

import tune
from mxfp4_gemm.backends import cdna4, tuning
from mxfp4_gemm.backends.cdna4 import Config

from .cases import check, kernels, operands
from .device import mi355x

SLOW, FAST, BROKEN = Config(4, 32, 256, warps=2), Config(8, 32, 256, 2, warps=2), Config(4, 64, 256, warps=8)


def test_the_fastest_right_kernel_is_chosen_and_only_the_workers_compile(tmp_path, monkeypatch, capsys):
    cache, output, compiled_by_workers = tmp_path / "cache", tmp_path / "table.json", set()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache))
    monkeypatch.setattr(cdna4, "default_config", lambda *_: SLOW)
    monkeypatch.setattr(cdna4, "candidates", lambda *_: [FAST, BROKEN])

    class Workers(tune.Workers):
        def map(self, function, items):
            failures = super().map(function, items)
            compiled_by_workers.update(cache.glob("*/*.hsaco"))
            return failures

    def drop_the_stores_of_eight_waves(text):
        return re.sub(r"buffer_store.*", "s_nop 0", text) if re.search(r"workgroup_size: +512", text) else text

    def timer(calls, budget_ms):
        calls[0]()
        return 4.0 if kernels(runs)[-1] == "reduce" else {2: 7.0, 8: 1.0}[runs[-1].compiled.metadata.num_warps]

    monkeypatch.setattr(tune, "Workers", Workers)
    with mi355x(drop_the_stores_of_eight_waves) as runs:
        tune.main(f"3,48,512 --mode w4a4 --layout shuffled --jobs 1 --output {output}".split(), "cpu", timer)

    assert "4.00 µs, untuned 7.00 µs (3 configs, 1 rejected)" in capsys.readouterr().out
    assert len(compiled_by_workers) == 4 and set(cache.glob("*/*.hsaco")) == compiled_by_workers
    monkeypatch.setenv(tuning.VARIABLE, str(output))
    main, _ = check("w4a4", "shuffled", *operands(3, 48, 512))
    assert main.launch.arguments["LOOP"].block_m == 8 and main.launch.grid == (2, 2, 1)
