"""tools/tune.py without a GPU: its choices, with made-up times, and the calls and kernels that it makes."""

import itertools
import os
import pickle
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton", reason="the tuner plans for a GPU, which needs Triton")

import mxfp4_gemm
import offline
import oracle
import tune
import tune_candidates
import tune_cases
import tune_compile
import tune_search
import tune_table
from calls import QUANTIZE_INPUT
from mxfp4_gemm import backends
from mxfp4_gemm.backends import portable, tuning
from mxfp4_gemm.backends.portable import Config
from mxfp4_gemm.formats.prepared import TILED_128, WeightKind
from workload import Shape, Workload

CPU = torch.device("cpu")
AMPERE = offline.target_named("sm_80")
KEY = tuning.Key("portable", "sm_80", "weight_only", "plain", 40, 256, 4)
DEFAULT = Config(16, 64, 128, 1, 4, 3)
SLOW, FAST, FASTEST = (Config(16, block_n, 128, 1, 4, 2) for block_n in (16, 32, 64))
SPLIT = Config(16, 16, 128, 2, 4, 2)
ILLEGAL = Config(16, 48, 128, 1, 4, 2)


class StandIn:
    """A GPU on which each config takes a set time, and may have a fault. The oracle computes its products."""

    def __init__(self, output):
        self.output = output
        self.times = {DEFAULT: 9.0, SLOW: 8.0, FAST: 5.0, FASTEST: 2.0}
        self.final_times, self.faults, self.ran, self.timed = {}, {}, [], []

    def launch(self, step, tensors):
        if "partials" in step.arguments:
            tensors["y"].copy_(tensors["partials"].sum(0))
            return
        spec = step.arguments["SPEC"]
        tile = spec.block_m.value, spec.block_n.value, spec.block_k.value
        config = Config(*tile, step.grid[1], step.options["num_warps"], step.options["num_stages"])
        self.ran.append(config)
        fault = self.faults.get(config)
        if fault == "raises":
            raise RuntimeError("out of shared memory")
        weights = TILED_128.unpack(tensors["w"], tensors["w_scales"], WeightKind(n=spec.n.value, k=spec.k.value))
        product, _ = oracle.product(tensors["x"], *weights, False)
        if fault == "one element" or (fault == "when repeated" and self.ran.count(config) > 1):
            product[-1, -1] += 0.1
        if config.splits > 1:
            tensors["partials"][0] = product
            if fault != "unwritten":
                tensors["partials"][1:] = 0
        elif fault != "unwritten":
            tensors["y"].copy_(product)

    def time(self, calls, budget_ms):
        calls[0]()
        config = self.ran[-1]
        times = self.times | (self.final_times if config in self.timed else {})
        self.timed.append(config)
        return times[config]

    def map(self, function, configs):
        return ["no such instruction" if self.faults.get(config) == "compile" else None for config in configs]

    def close(self):
        pass

    def tune(self, *arguments):
        options = ["--mode", "weight_only", "--layout", "plain", "--output", str(self.output)]
        with offline.pretend(AMPERE, self.launch):
            tune.main([*(arguments or ["3,40,256"]), *options], "cpu", self.time)
        return tuning.read(self.output)


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    stand_in = StandIn(tmp_path / "new" / "table.json")
    monkeypatch.setattr(portable, "default_config", lambda *_: DEFAULT)
    monkeypatch.setitem(tune_candidates.BY_BACKEND, "portable", lambda *_: list(stand_in.times))
    monkeypatch.setattr(tune, "Workers", lambda count: stand_in)
    return stand_in


def test_the_fastest_is_written_and_the_package_then_uses_it(gpu, monkeypatch, capsys):
    assert gpu.tune() == {KEY: FASTEST}
    printed = capsys.readouterr()
    assert "[1/1] (3, 40, 256) weight_only plain" in printed.err
    assert "2.00 µs, untuned 9.00 µs (4 configs, 0 rejected)" in printed.out

    monkeypatch.setenv(tuning.VARIABLE, str(gpu.output))
    with offline.pretend(AMPERE, gpu.launch):
        weight = mxfp4_gemm.prepare_weight(*oracle.quantize(torch.ones(40, 256)))
        for m in (4, 5):
            mxfp4_gemm.matmul(torch.ones(m, 256, dtype=torch.bfloat16), weight)
    assert gpu.ran[-2:] == [FASTEST, DEFAULT]


@pytest.mark.parametrize(
    "fault, reason",
    [
        ("one element", "wrong result on the first call"),
        ("unwritten", "wrong result on the first call"),
        ("when repeated", "wrong result after repeated calls"),
        ("raises", "RuntimeError: out of shared memory"),
        ("compile", "it does not compile: no such instruction"),
    ],
)
def test_a_faulty_config_loses_however_fast(gpu, capsys, fault, reason):
    gpu.faults[FASTEST] = fault
    assert gpu.tune() == {KEY: FAST}
    printed = capsys.readouterr()
    (line,) = (line for line in printed.err.splitlines() if "rejected" in line)
    assert "block_n=64 block_k=128" in line and reason in line and "1 rejected" in printed.out


@pytest.mark.parametrize("fault, winner", [(None, SPLIT), ("unwritten", FASTEST)])
def test_a_config_that_relies_on_clean_scratch_is_rejected(gpu, monkeypatch, fault, winner):
    monkeypatch.setattr(torch, "empty", torch.zeros)
    gpu.times[SPLIT], gpu.faults[SPLIT] = 1.0, fault
    assert gpu.tune() == {KEY: winner}


def test_the_longer_timing_decides(gpu):
    gpu.final_times[FASTEST] = 6.0
    assert gpu.tune() == {KEY: FAST}


def test_the_heuristic_competes_and_an_illegal_candidate_does_not(gpu, capsys):
    gpu.times |= {DEFAULT: 1.0, ILLEGAL: 0.5}
    assert gpu.tune() == {KEY: DEFAULT}
    assert "4 configs, 0 rejected" in capsys.readouterr().out


def test_the_shipped_config_competes(gpu, monkeypatch, tmp_path):
    (shipped := tmp_path / "shipped.json").write_text(tune_table.dumps({KEY: FAST}))
    monkeypatch.setattr(tuning, "shipped_path", lambda backend: shipped)
    assert gpu.tune("3,40,256", "--limit", "2") == {KEY: FAST}
    assert set(gpu.ran) == {FAST, DEFAULT}


def test_other_entries_are_kept(gpu):
    other = KEY._replace(arch="gfx942")
    gpu.output.parent.mkdir()
    gpu.output.write_text(tune_table.dumps({KEY: SLOW, KEY._replace(m=64): SLOW, other: SLOW}))
    assert gpu.tune("3,40,256", "16,40,256") == {
        KEY: FASTEST,
        KEY._replace(m=16): FASTEST,
        KEY._replace(m=64): SLOW,
        other: SLOW,
    }
    assert list(gpu.output.parent.iterdir()) == [gpu.output]


def test_shapes_that_share_an_entry_are_tuned_once(gpu, capsys):
    assert gpu.tune("5,40,256", "7,40,256", "6,40,256") == {KEY._replace(m=8): FASTEST}
    assert "[1/1] (7, 40, 256)" in capsys.readouterr().err


def test_an_interrupted_run_keeps_its_finished_cases(gpu, monkeypatch):
    def interrupt(function, configs):
        if gpu.ran:
            raise KeyboardInterrupt
        return [None] * len(configs)

    monkeypatch.setattr(gpu, "map", interrupt)
    with pytest.raises(KeyboardInterrupt):
        gpu.tune("3,40,256", "16,40,256")
    assert tuning.read(gpu.output) == {KEY: FASTEST}


def test_with_no_right_config_it_fails_and_writes_nothing(gpu):
    gpu.faults = dict.fromkeys(gpu.times, "one element")
    with pytest.raises(SystemExit, match="No config gave the right result in 1 of 1"):
        gpu.tune()
    assert not gpu.output.exists()


def test_a_file_that_is_no_table_is_left_alone(gpu, capsys):
    gpu.output.parent.mkdir()
    gpu.output.write_text("my notes")
    with pytest.raises(SystemExit):
        gpu.tune()
    assert str(gpu.output) in capsys.readouterr().err and gpu.output.read_text() == "my notes" and not gpu.ran


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("4,64,100", "K a multiple of 32"),
        ("0,64,64", "positive sizes"),
        ("--experts 4,8,2,64", "is not TOKENS,E,TOP_K,H,I"),
        ("--experts 4,8,2,64,48", "H and I multiples of 32"),
        ("--experts 4,8,9,64,64", "no more than the router chooses among"),
        ("--experts 4,8,2,64,64 --mode prequantized", "on sm_80, no function takes"),
        ("--mode w8a8", "invalid choice"),
        ("--jobs 0", "not a positive integer"),
        ("--layout tiled", "on sm_80, no function takes"),
        ("4,40,64 --layout shuffled", "on sm_80, no function takes"),
    ],
)
def test_bad_arguments(gpu, capsys, arguments, message):
    with pytest.raises(SystemExit), offline.pretend(AMPERE, gpu.launch):
        tune.main([*arguments.split(), "--output", str(gpu.output)], "cpu", gpu.time)
    assert message in capsys.readouterr().err and not gpu.output.parent.exists()


def test_without_a_gpu_the_command_says_so(tmp_path):
    hidden = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "-1")
    command = [sys.executable, tune.__file__, "--output", tmp_path / "table.json"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | hidden)
    assert result.returncode == 1 and "needs a GPU" in result.stderr and not any(tmp_path.iterdir())


ON_TENSORS = {("w4a4", "plain"), ("prequantized", "plain")}
SHUFFLED = {(mode, "shuffled") for mode in ("w4a4", "weight_only", "prequantized")}
PREPARED_PLAIN = {("weight_only", "plain"), ("w4a8", "plain")}
TILED = {(mode, "tiled") for mode in ("w4a4", "w4a8", "weight_only")}


@pytest.mark.parametrize(
    "arch, shape, forms",
    [
        ("gfx950", Shape(5, 48, 320), ON_TENSORS | SHUFFLED | {("w4a8", "shuffled")}),
        ("gfx950", Shape(33, 41, 96), ON_TENSORS | PREPARED_PLAIN),
        ("sm_90", Shape(33, 48, 320), ON_TENSORS | SHUFFLED | TILED),
        ("sm_90", Shape(5, 41, 96), ON_TENSORS | TILED),
        ("gfx942", Shape(33, 48, 320), ON_TENSORS | SHUFFLED | PREPARED_PLAIN),
    ],
)
def test_each_case_makes_the_problem_that_it_is_tuned_as(monkeypatch, arch, shape, forms):
    monkeypatch.setattr(tune_cases.timing, "copies_for", lambda size: 1)
    target, work = offline.target_named(arch), Workload(shape, CPU)
    plan, planned = backends.module_of(target).plan, []

    def record(problem, target, config):
        planned.append((problem, config))
        return plan(problem, target, config)._replace(launches=())

    monkeypatch.setattr(backends.module_of(target), "plan", record)
    with offline.pretend(target, None):
        cases = [tune_cases.Case(shape, *form) for form in itertools.product(tune.MODES, tune.LAYOUTS)]
        cases = [case for case in cases if case.is_reachable(target)]
        assert {case[1:] for case in cases} == forms
        for case in cases:
            _, (call,) = case.calls(work)
            ((key, problem),) = tune_cases.products_of(call, target).items()
            assert key[2:6] == (case.mode, case.layout, shape.n, shape.k)
            config = tune_candidates.legal_configs(problem, target)[-1]
            with tune_table.in_force({key: config}):
                call()
            assert planned.pop() == (problem, config)


@pytest.mark.parametrize("mode, layout", sorted(ON_TENSORS | SHUFFLED | PREPARED_PLAIN))
def test_each_copy_of_the_weights_gives_the_product(mode, layout, monkeypatch):
    monkeypatch.setattr(tune_cases.timing, "copies_for", lambda size: 2)
    work = Workload(Shape(33, 48, 320), CPU)
    y, calls = tune_cases.Case(work.shape, mode, layout).calls(work)
    assert calls[0].args[-1] is not calls[1].args[-1]
    for call in calls:
        y.fill_(torch.nan)
        call()
        oracle.assert_close(y, *oracle.product(work.x, work.data, work.scales, QUANTIZE_INPUT[mode]))


@pytest.mark.parametrize("arch", ["sm_90", "gfx950", "sm_80"])
def test_the_workers_compile_the_kernels_that_a_layer_then_launches(arch, monkeypatch):
    monkeypatch.setattr(offline, "compile_launch", lambda *arguments: repr(offline.specialize(*arguments)[2:]))
    target, case = offline.target_named(arch), tune_cases.ExpertCase(tune_cases.parse_layer("9,4,2,256,128"), "w4a8")
    with offline.pretend(target, None):
        call = case.calls(case.workload("cpu"))[1][-1]
    products = tune_cases.products_of(call, target)
    table = {key: tune_candidates.legal_configs(problem, target)[-1] for key, problem in products.items()}
    assert [(key.n, key.k, key.m, key.experts) for key in table] == [(256, 256, 32, 4), (256, 128, 32, 4)]
    with tune_table.in_force(table):
        launched = [kernel for _, kernel in offline.compile_call(target, call)]

    compiled, describe = [], offline.compile_launch
    monkeypatch.setattr(offline, "compile_launch", lambda *arguments: compiled.append(describe(*arguments)))
    for key, problem in products.items():
        others = {other: config for other, config in table.items() if other != key}
        function, (job,) = tune_search.compile_jobs(call, others, problem, target, [table[key]])
        assert pickle.loads(pickle.dumps(function))(job) is None
    assert compiled == 2 * launched


def test_a_worker_that_dies_fails_only_its_own_job():
    workers = tune_compile.Workers(1)
    try:
        outcomes = workers.map(exec, ["pass", "import os; os._exit(1)", "pass"])
    finally:
        workers.close()
    assert outcomes == [None, "the compiler's process died", None]


def test_a_compiler_error_comes_back_as_one_line():
    failure = tune_compile.compile_config(tuning.example("weight_only", "plain", 3, 40, 256), AMPERE, ILLEGAL)
    assert "power of 2" in failure and "\n" not in failure
