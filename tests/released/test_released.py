"""What version 1.0.0 promised: its signatures and the files that users saved with it.

The files beside this one were made with that version. Never edit them: every later release must open them.
"""

import copy
import inspect
import itertools
import json
import pkgutil
from pathlib import Path

import pytest
import torch
from torch import nn

import mxfp4_gemm as mx
import oracle
from mxfp4_gemm import backends
from mxfp4_gemm.backends import tuning

HERE = Path(__file__).parent
SIGNATURES = (HERE / "signatures.txt").read_text().splitlines()
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
GATHERING = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


# Defaults that have changed since. CHANGELOG.md has the upgrade steps.
NEW_DEFAULTS = {"quantize_model": ["skip"], "load_quantized": ["quantize_input"]}


def name_of(line):
    return line.partition("(")[0]


def breaks(line, function):
    """The parameters by which a call written for the signature on `line` could fail, or change its meaning."""
    released = inspect.signature(eval(f"lambda {line.partition('(')[2][:-1]}: None", {"torch": torch})).parameters
    today = inspect.signature(function).parameters
    found = [name for name, new in today.items() if name not in released and new.default is new.empty]
    found = [name for name in found if today[name].kind not in GATHERING]
    for place, (name, old) in enumerate(released.items()):
        new = today.get(name)
        moved = old.kind is old.POSITIONAL_OR_KEYWORD and new and list(today).index(name) != place
        if new is None or moved or new.kind != old.kind or old.default not in (old.empty, new.default):
            found.append(name)
    return found


@pytest.mark.parametrize("line", SIGNATURES, ids=name_of)
def test_a_released_call_still_binds(line):
    function = pkgutil.resolve_name(f"mxfp4_gemm.{name_of(line)}")
    assert breaks(line, function) == NEW_DEFAULTS.get(name_of(line), [])
    assert "." in name_of(line) or name_of(line) in mx.__all__


@pytest.mark.parametrize(
    "function, broken",
    [
        (lambda a, b=1, extra=0, *, c=2: None, []),
        (lambda a, extra=0, b=1, *, c=2: None, ["b"]),
        (lambda a, b=3, *, c=2: None, ["b"]),
        (lambda a, *, b=1, c=2: None, ["b"]),
        (lambda a, b=1, *, d: None, ["d", "c"]),
    ],
)
def test_the_comparison_sees_a_break(function, broken):
    assert breaks("f(a, b=1, *, c=2)", function) == broken


@pytest.fixture(params=itertools.product(DEVICES, ["pickles.pt", "1.1.0/pickles-of-1.0.pt"]), ids="-".join)
def saved(request):
    """Modules and a Weight, with their state dicts, some inputs and the results that they gave on a CPU."""
    device, name = request.param
    return torch.load(HERE / name, map_location=device, weights_only=False)


def assert_same_result(actual, expected):
    """Another device may sum in another order, which moves a bf16 by a rounding."""
    assert actual.dtype == expected.dtype and (actual - expected).float().norm() <= 2**-7 * expected.float().norm()


def assert_same_state(module, expected):
    actual = module.state_dict()
    assert list(actual) == list(expected) and all(map(torch.equal, actual.values(), expected.values()))


def test_pickled_layers_open(saved):
    assert_same_result(saved["net"](saved["x"]), saved["net_y"])
    assert_same_state(saved["net"], saved["net_state"])
    assert [(type(layer), layer.quantize_input) for layer in saved["net"][::2]] == [
        (mx.Linear, False),
        (mx.Linear, True),
    ]


def test_a_pickled_weight_opens(saved):
    x, weight = saved["x"], saved["weight"]
    assert type(weight) is mx.Weight and (weight.shape, weight.device) == ((24, 64), x.device)
    assert_same_result(mx.matmul(x, weight), saved["weight_y"])
    oracle.assert_close(saved["weight_y"], *oracle.product(x.cpu(), *weight.to("cpu").unpack(), False))


def test_pickled_experts_open_and_load_their_state(saved):
    experts, state = saved["experts"], copy.deepcopy(saved["experts_state"])  # the file ties the two
    for _ in range(2):
        assert_same_result(experts(saved["x"], saved["ids"], saved["shares"]), saved["experts_y"])
        assert_same_state(experts, state)
        experts.load_state_dict({key: torch.zeros_like(value) for key, value in state.items()})
        experts.load_state_dict(state)


@pytest.mark.parametrize("packed", [False, True])
def test_a_state_dict_loads(saved, packed):
    linear = mx.Linear if packed else nn.Linear
    net = nn.Sequential(linear(64, 96), nn.GELU(), linear(96, 40)).to(saved["x"].device, torch.bfloat16)
    if packed:
        net.load_state_dict(saved["net_state"])
    else:
        mx.load_quantized(net, saved["net_state"])
    net[2].quantize_input = True
    assert_same_result(net(saved["x"]), saved["net_y"])
    assert_same_state(net, saved["net_state"])


@pytest.mark.parametrize("entry", json.loads((HERE / "tuning.json").read_text())["entries"], ids=range(5))
def test_each_entry_of_a_tuning_table_serves(entry):
    pytest.importorskip("triton")
    problem = tuning.example(*(entry[name] for name in ("mode", "layout", "m", "n", "k")))
    target = backends.target_of(entry["arch"], 132)
    config = tuning.find(tuning.read(HERE / "tuning.json"), problem, target)
    stored = dict(entry["config"])
    if stored.pop("tail", False):  # the last wave's tiles are still halved, now along K
        stored["splits"] = 2
    assert stored.items() <= config._asdict().items()
    assert backends.module_of(target).why_illegal(config, problem, target) is None


@pytest.mark.parametrize("block_m, block_k, resident", [(256, 128, 2), (128, 512, 1), (64, 512, 2)])
def test_a_hopper_entry_with_room_for_one_stage_serves(tmp_path, block_m, block_k, resident):
    """Version 1.0 took these where K was one step. The loop now needs two stages."""
    pytest.importorskip("triton")
    config = {"route": "bf16", "block_m": block_m, "block_k": block_k, "stages": 1, "resident": resident}
    key = {"backend": "hopper", "arch": "sm_90", "mode": "weight_only", "layout": "tiled", "n": 128, "k": block_k}
    (path := tmp_path / "table.json").write_text(
        json.dumps({"version": 1, "entries": [key | {"m": 256, "config": config}]})
    )
    problem, target = tuning.example("weight_only", "tiled", 256, 128, block_k), backends.target_of("sm_90", 132)
    plan = backends.module_of(target).plan(problem, target, tuning.find(tuning.read(path), problem, target))
    spec = plan.launches[-1].arguments["SPEC"]
    assert spec.block_m == block_m and spec.stages >= 2
