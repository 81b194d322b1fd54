"""tools/fit_hopper.py without a GPU: the fit on synthetic timings, and the calls that the timing step makes."""

import itertools
import random
import re

import pytest

pytest.importorskip("triton", reason="the heuristic belongs to a backend, which needs Triton")

import fit_hopper  # isort: skip (it puts benchmarks/ on the path)
import drawn
import fit_costs
import fit_timings
import offline
from fit_costs import SHIPPED
from fit_timings import Drawn, Timing
from mxfp4_gemm.backends import hopper
from mxfp4_gemm.backends.hopper import heuristic

H100 = offline.target_named("sm_90")


def synthetic(constants, layers, configs, noise):
    """Timings from a GPU whose costs are `constants`."""
    chance, timings = random.Random(0), []
    for product in itertools.chain.from_iterable(itertools.islice(fit_timings.draw(0, 132), layers)):
        options = list(heuristic.options(*fit_costs.as_asked(product)))
        timings += [Timing(product, config, 1.0) for config in chance.sample(options, min(configs, len(options)))]
    times = fit_costs.predict(fit_costs.samples_of(timings), constants)
    pairs = zip(timings, times.tolist(), strict=True)
    return [each._replace(microseconds=time * chance.lognormvariate(0, noise)) for each, time in pairs]


def another_gpu():
    chance = random.Random(1)
    return {name: value * chance.uniform(0.7, 1.4) for name, value in SHIPPED.items()}


def test_known_constants_are_recovered():
    truth = another_gpu()
    fitted = fit_costs.fit(fit_costs.samples_of(synthetic(truth, 18, 30, noise=0.002)))
    # A tile that shares an SM shows only the longer of its two times, and some costs are a sliver of any call.
    tiles = [(tile, "alone") for tile in heuristic.TILES if len(tile.stages) == 1 and tile.block_m > 16]
    names = [*tiles, "launch", "looping", "store", "weights_per_microsecond", "fixup", "partner", "pass_element"]
    assert {name: fitted[name] for name in names} == pytest.approx({name: truth[name] for name in names}, rel=0.04)
    assert fitted["second_term"] == pytest.approx(SHIPPED["second_term"])  # no timing has fp16


def test_the_shipped_constants_predict_as_the_heuristic_does():
    for drawn_product in next(fit_timings.draw(0, 132)) + next(fit_timings.draw(1, 132)):
        asked = fit_costs.as_asked(drawn_product)
        chosen = hopper.default_config(*asked)
        times = [
            Timing(drawn_product, config, 3.0 if config == chosen else 2.0) for config in heuristic.options(*asked)
        ]
        assert fit_costs.regrets(fit_costs.samples_of(times), SHIPPED) == {drawn_product: 0.5}


def test_a_layer_is_judged_by_constants_that_never_saw_it(monkeypatch):
    samples, seen, judged = fit_costs.samples_of(synthetic(SHIPPED, 6, 2, noise=0)), [], []
    layers = lambda some: {sample.timing.problem[2:] for sample in some}  # noqa: E731
    monkeypatch.setattr(fit_costs, "fit", lambda some: seen.append(layers(some)))
    monkeypatch.setattr(fit_costs, "regrets", lambda some, constants: judged.append(layers(some)) or {})
    fit_costs.held_out_regrets(samples)
    assert [layers(samples) - each for each in seen] == judged and set().union(*judged) == layers(samples)


def test_the_report_compares_regrets(tmp_path, capsys):
    timings = synthetic(another_gpu(), 12, 12, noise=0)
    (tmp_path / "timings").write_text("".join(each.as_json() + "\n" for each in timings))
    fit_hopper.main(["fit", str(tmp_path / "timings")])
    printed = capsys.readouterr().out
    shipped, fitted = (
        [float(mean) for mean in re.findall(rf"{label} +mean +([\d.]+)%", printed)] for label in ("shipped", "held out")
    )
    assert len(shipped) == len(fitted) == 1 and sum(fitted) < sum(shipped) / 2


ONE = Timing(Drawn("w4a4", 4, 128, 256, 132), hopper.Config("library"), 5.0).as_json()


@pytest.mark.parametrize(
    "step, text, message",
    [
        ("fit", ONE, "expected at least 2"),
        ("fit", ONE + "\n" + ONE.replace("5.0", "-1"), "line 2 is no timing"),
        ("time", "my notes", "line 1 is no timing"),
    ],
)
def test_a_bad_file_is_named_and_left_alone(tmp_path, capsys, step, text, message):
    (path := tmp_path / "timings").write_text(text)
    with pytest.raises(SystemExit):
        fit_hopper.main([step, str(path)])
    assert re.search(f"{path}: .*{message}", capsys.readouterr().err) and path.read_text() == text


class Compiled:
    def map(self, function, jobs):
        return [None for _ in jobs]

    def close(self):
        pass


@pytest.fixture
def time_step(tmp_path, monkeypatch):
    """Runs it on small layers. A call's time tells the tile that it launched."""
    monkeypatch.setattr(drawn, "MODELS", {"small": drawn.Model(512, 1024, 4, 2, (1,))})
    monkeypatch.setattr(fit_timings.timing, "copies_for", lambda size: 2)
    monkeypatch.setattr(fit_hopper, "Workers", lambda count: Compiled())
    launches = []

    def timer(calls, x, budget_ms):
        calls[-1]()
        return 1000 * launches[-1].arguments["SPEC"].warpgroups.value + launches[-1].arguments["SPEC"].block_m.value

    def run(*options):
        with offline.pretend(H100, lambda step, tensors: launches.append(step)):
            fit_hopper.main(["time", str(tmp_path / "new" / "timings"), *options], "cpu", timer)
        return fit_timings.read(tmp_path / "new" / "timings")

    return run


def test_each_timing_is_of_its_own_config_and_the_fit_can_use_it(time_step):
    timings = time_step("--layers", "2", "--configs", "6", "--seed", "2")
    assert len(timings) > 8 * 4
    assert all(each.microseconds == 1000 * each.config.groups + each.config.block_m for each in timings)
    assert len(fit_costs.samples_of(timings)) == len(timings)


def test_the_time_limit_stops_it_and_a_later_run_adds_to_the_file(time_step, monkeypatch):
    monkeypatch.setattr(fit_hopper.time, "monotonic", itertools.count().__next__)
    first = time_step("--seconds", "3")
    assert 0 < len(first) <= 4
    both = time_step("--seconds", "3", "--seed", "3")
    assert both[: len(first)] == first and len(both) > len(first)
