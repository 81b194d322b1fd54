"""Tuning tables: what opens, what is refused, and which config a call then gets."""

import json
import warnings

import pytest
import torch

import expert_layers
import mxfp4_gemm
import tune_table
from backend_fixtures import plan_of
from mxfp4_gemm import backends
from mxfp4_gemm.backends import tuning

needs_triton = pytest.mark.skipif(not backends.has_triton(), reason="configs belong to backends, which need Triton")

# As users have it on disk. Never edit this text: every later release must open it.
VERSION_1 = """{"version": 1, "entries": [
  {"backend": "cdna4", "arch": "gfx950", "mode": "w4a4", "layout": "shuffled", "n": 2880, "k": 512, "m": 4,
   "config": {"block_m": 8, "block_n": 32, "block_k": 256, "splits": 2, "warps": 2, "stages": 3, "two_pass": false,
              "group": 8, "mfma": 16, "waves_per_eu": 1, "stream_weights": true}},
  {"backend": "cdna4", "arch": "gfx950", "mode": "prequantized", "layout": "plain", "n": 130, "k": 96, "m": 64,
   "config": {"block_m": 32, "block_n": 64, "block_k": 128}},
  {"backend": "portable", "arch": "sm_80", "mode": "weight_only", "layout": "plain", "n": 4096, "k": 4096, "m": 16,
   "config": {"block_m": 16, "block_n": 32, "block_k": 128, "splits": 4, "warps": 8, "stages": 2}}
]}"""
FUSED = tuning.Key("cdna4", "gfx950", "w4a4", "shuffled", 2880, 512, 4)
PACKED = tuning.Key("cdna4", "gfx950", "prequantized", "plain", 130, 96, 64)
PORTABLE = tuning.Key("portable", "sm_80", "weight_only", "plain", 4096, 4096, 16)
MISSING = object()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "mine.json").write_text(VERSION_1)
    return tmp_path / "mine.json"


def refusal(path):
    with pytest.raises(ValueError) as caught:
        tuning.read(path)
    assert str(path) in str(caught.value)
    return str(caught.value)


def change(values, changes):
    return {name: value for name, value in (values | changes).items() if value is not MISSING}


@needs_triton
def test_a_version_1_table_opens(path):
    table = tuning.read(path)
    assert list(table) == [FUSED, PACKED, PORTABLE]
    for config, entry in zip(table.values(), json.loads(VERSION_1)["entries"], strict=True):
        assert entry["config"].items() <= config._asdict().items()
    assert (table[PACKED].splits, table[PACKED].warps) == (1, 4)  # the defaults of absent fields


@needs_triton
@pytest.mark.parametrize("text", [VERSION_1, '{"version": 1, "entries": []}'], ids=["three", "empty"])
def test_a_table_survives_being_written(path, text):
    path.write_text(text)
    table = tuning.read(path)
    path.write_text(tune_table.dumps(table))
    assert tuning.read(path) == table


@pytest.mark.parametrize(
    "content, message",
    [
        (VERSION_1[:-9].encode(), "can't be read"),
        (b"\xff\x00\x81", "can't be read"),
        (b"// for the MI355X\n{}", "can't be read as JSON: Expecting value: line 1 column 1"),
        (b"", "can't be read as JSON"),
        (b"[]", "expected an object with 'version' and a list of 'entries'"),
        (b'{"version": 1, "entries": {}}', "a list of 'entries'"),
        (b'{"entries": []}', "has version None; expected 1"),
        (b'{"version": 2, "entries": []}', "has version 2; expected 1"),
        (b'{"version": 1, "entries": [7]}', "entry 0, 7: expected an object"),
    ],
)
def test_a_broken_file_is_named(path, content, message):
    path.write_bytes(content)
    assert message in refusal(path)


def test_a_path_that_is_no_file_is_named(tmp_path):
    assert "can't be read" in refusal(tmp_path / "absent.json") and "can't be read" in refusal(tmp_path)


def refusal_of_entry_1(path, changes):
    document = json.loads(VERSION_1)
    document["entries"][1] = entry = change(document["entries"][1], changes)
    path.write_text(json.dumps(document))
    message = refusal(path)
    assert f"entry 1, {json.dumps(entry)}: " in message
    return message


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"arch": MISSING}, "'arch' is missing"),
        ({"backend": "os"}, "'backend' is 'os'; expected cdna4 or hopper or portable"),
        ({"mode": "w8a8"}, "'mode' is 'w8a8'"),
        ({"layout": "grouped"}, "'layout' is 'grouped'"),
        ({"n": "130"}, "'n' is '130'; expected int"),
        ({"m": True}, "'m' is True; expected int"),
        ({"m": 48}, "m a power of two"),
        ({"k": 100}, "k a multiple of 32"),
        ({"n": 0}, "expected positive sizes"),
        ({"experts": -1}, "expected positive sizes"),
        ({"experts": "8"}, "'experts' is '8'; expected int"),
        ({"layout": "shuffled"}, "the shuffled layout needs N to be a multiple of 16"),
        pytest.param({"config": [32, 64, 128]}, "expected an object with block_m", marks=needs_triton),
        (json.loads(VERSION_1)["entries"][0], "an earlier entry has the same shape"),
    ],
)
def test_a_broken_entry_is_named(path, changes, message):
    assert message in refusal_of_entry_1(path, changes)


@needs_triton
@pytest.mark.parametrize(
    "changes, message",
    [
        ({"block_k": MISSING}, "'block_k' is missing"),
        ({"BLOCK_SIZE_M": 32}, "'BLOCK_SIZE_M' is unknown; expected only block_m"),
        ({"splits": 2.0}, "'splits' is 2.0; expected int"),
        ({"block_m": 48}, "not legal: block_m must be one of"),
        ({"splits": 65}, "not legal: splits must be 1 to 64"),
        ({"tail": True}, "'tail' is unknown"),
        ({"two_pass": True}, "not legal: two_pass is only for w4a4"),
        ({"block_m": 256, "block_n": 256, "block_k": 1024}, "not legal: the tiles do not fit in LDS"),
    ],
)
def test_a_broken_config_is_named(path, changes, message):
    config = change(json.loads(VERSION_1)["entries"][1]["config"], changes)
    assert message in refusal_of_entry_1(path, {"config": config})


def with_entry_1(path, changes):
    document = json.loads(VERSION_1)
    document["entries"][1] |= changes
    path.write_text(json.dumps(document))
    return document["entries"][1]


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"arch": "sm90"}, "'arch' is 'sm90'; expected a name such as sm_90"),
        ({"arch": "gfx950:xnack-"}, "'arch' is 'gfx950:xnack-'"),
        ({"arch": "gfx942"}, "backend cdna4 doesn't serve gfx942; expected portable"),
        ({"arch": "sm_90"}, "backend cdna4 doesn't serve sm_90; expected hopper"),
        ({"layout": "tiled"}, "no function multiplies prequantized x by experts or by tiled weights"),
        ({"experts": 8}, "no function multiplies prequantized x by experts"),
        *(
            pytest.param({"mode": "w4a4"} | changes, message, marks=needs_triton)
            for changes, message in [
                ({"layout": "tiled", "backend": "portable"}, "'layout' is 'tiled'; expected plain"),
                ({"layout": "tiled", "n": 128, "k": 128}, "'layout' is 'tiled'; expected shuffled"),
                ({"experts": 8, "backend": "hopper", "arch": "sm_90"}, "'layout' is 'plain'; expected tiled"),
            ]
        ),
    ],
)
def test_an_entry_that_can_never_apply_is_named_and_the_others_serve(path, changes, message):
    entry = with_entry_1(path, changes)
    with pytest.warns(UserWarning) as caught:
        assert list(tuning.read(path)) == [FUSED, PORTABLE]
    (text,) = (str(warning.message) for warning in caught)
    assert f"{path}, entry 1, {json.dumps(entry)}: it can never apply" in text and message in text


def test_a_key_outside_config_is_named(path):
    clean = tuning.read(path)
    with_entry_1(path, {"splits": 4})
    with pytest.warns(UserWarning, match="entry 1, .*: 'splits' is unknown"):
        assert tuning.read(path) == clean
    path.write_text(json.dumps(json.loads(VERSION_1) | {"splits": 4}))
    with pytest.warns(UserWarning, match="mine.json: 'splits' is unknown"):
        assert tuning.read(path) == clean


@pytest.mark.parametrize("arch", ["sm_90", "sm_120", "gfx950", "gfx90a", "gfx1201"])
def test_portable_entries_are_sound_for_any_gpu(path, arch):
    path.write_text(VERSION_1.replace("sm_80", arch))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert PORTABLE._replace(arch=arch) in tuning.read(path)
        assert tuning.read(tuning.shipped_path("cdna4"))


@needs_triton
def test_adding_to_a_table_keeps_what_reading_passes_over(path):
    config = tuning.read(path)[FUSED]._replace(splits=1)
    dead = with_entry_1(path, {"arch": "sm90", "note": "mine"})
    earlier = json.loads(path.read_text()) | {"machine": "ours"}
    written = json.loads(tune_table.dumps({FUSED: config}, earlier))
    assert written == earlier | {
        "entries": [earlier["entries"][0] | {"config": config._asdict()}, dead, earlier["entries"][2]]
    }


def test_a_home_directory_that_does_not_exist_is_named(monkeypatch):
    monkeypatch.setenv(tuning.VARIABLE, "~no-such-user/t.json")
    with pytest.raises(ValueError, match="tuning table ~no-such-user/t.json can't be read.*home directory"):
        mxfp4_gemm.gemm_a16wfp4(torch.ones(2, 32, dtype=torch.bfloat16), *mxfp4_gemm.quantize(torch.ones(3, 32)))


def test_a_call_refuses_a_broken_table_before_it_writes(path, monkeypatch):
    x, y = torch.ones(2, 32, dtype=torch.bfloat16), torch.full((2, 3), 7.0)
    w, w_scales = mxfp4_gemm.quantize(torch.ones(3, 32))
    path.write_text(VERSION_1.replace('"m": 64', '"m": 63'))
    monkeypatch.setenv(tuning.VARIABLE, str(path))
    with pytest.raises(ValueError, match="mine.json, entry 1"):
        mxfp4_gemm.gemm_a16wfp4(x, w, w_scales, y=y)
    assert (y == 7).all()


@needs_triton
@pytest.mark.parametrize(
    "layout, m, n, applies",
    [
        ("shuffled", 3, 2880, True),
        ("shuffled", 4, 2880, True),
        ("shuffled", 2, 2880, False),
        ("shuffled", 5, 2880, False),
        ("shuffled", 4, 2896, False),
        ("plain", 4, 2880, False),
    ],
)
def test_an_entry_overrides_the_shipped_one_for_its_own_shapes_only(path, monkeypatch, layout, m, n, applies):
    problem, target = tuning.example("w4a4", layout, m, n, 512), backends.target_of("gfx950", 256)
    untuned = plan_of(problem, target)
    monkeypatch.setenv(tuning.VARIABLE, str(path))
    tuned = plan_of(problem, target)
    assert FUSED in tuning.read(tuning.shipped_path("cdna4"))
    assert (tuned != untuned) == applies == (tuned.launches[0].sized().grid == (90, 2, 1))


@needs_triton
@pytest.mark.parametrize("arch, applies", [("sm_80", True), ("sm_89", False)])
def test_an_entry_serves_one_architecture(path, monkeypatch, arch, applies):
    problem = tuning.example("weight_only", "tiled128", 16, 4096, 4096)
    monkeypatch.setenv(tuning.VARIABLE, str(path))
    plan = plan_of(problem, backends.target_of(arch, 108))
    assert (plan.launches[0].sized().grid == (128, 4, 1)) == applies


# For each backend: its layout of prepared weights, and a config for each product that its heuristic would not choose.
EXPERT_CONFIGS = {
    "gfx950": ("shuffled", [{"block_m": m, "block_n": 32, "block_k": 128} for m in (64, 128)]),
    "sm_90": ("tiled", [{"route": "bf16", "block_m": m} for m in (64, 128)]),
    "gfx942": ("plain", [dict(block_m=m, block_n=32, block_k=128, splits=1, warps=4, stages=2) for m in (64, 128)]),
}


@pytest.fixture(params=EXPERT_CONFIGS)
def heights(request, path, monkeypatch):
    """The heights of a call's tiles, with entries for 9 to 16 rows on 4 experts of 256 by 64."""
    offline = pytest.importorskip("offline", exc_type=ImportError)
    target, (layout, configs) = offline.target_named(request.param), EXPERT_CONFIGS[request.param]
    common = {"backend": target.backend, "arch": target.arch, "mode": "weight_only", "layout": layout}
    shapes = {"n": 128, "k": 256, "m": 16, "experts": 4}, {"n": 256, "k": 64, "m": 16, "experts": 4}
    entries = [common | shape | {"config": config} for shape, config in zip(shapes, configs, strict=True)]
    path.write_text(json.dumps({"version": 1, "entries": entries}))
    monkeypatch.setenv(tuning.VARIABLE, str(path))

    def of(call):
        launches = []
        with offline.pretend(target, lambda step, tensors: launches.append(step.arguments)):
            call()
        specs = [spec for arguments in launches if (spec := arguments.get("SPEC") or arguments.get("LOOP"))]
        return [getattr(spec.block_m, "value", spec.block_m) for spec in specs]

    return of


@pytest.mark.parametrize(
    "experts, tokens, among, choices, applies",
    [
        (4, 5, 4, {}, True),
        (4, 8, 4, {}, True),
        (4, 4, 4, {}, False),
        (4, 9, 4, {}, False),
        (5, 8, 5, {}, False),
        (4, 32, 16, {}, True),  # a quarter of the picks are this rank's
        (4, 8, 16, {}, False),
        (4, 8, 4, {"batch_invariant": True}, False),
    ],
)
def test_entries_for_experts_serve_both_products_of_a_layer(heights, experts, tokens, among, choices, applies):
    arguments = expert_layers.layer(experts, hidden=256, inner=64, **choices)
    expert_map = torch.arange(among) if among > experts else None
    operands = expert_layers.routed(arguments, tokens, 2)
    found = heights(lambda: mxfp4_gemm.Experts(**arguments)(*operands, expert_map=expert_map))
    assert found == [64, 128] if applies else len(found) == 2 and max(found) < 64


def test_they_serve_grouped_matmul_and_not_matmul(heights):
    data, scales = expert_layers.layer(4, hidden=256, inner=64)["down"]
    x, offsets = torch.ones(12, 64, dtype=torch.bfloat16), torch.tensor([3, 6, 9, 12], dtype=torch.int32)
    assert heights(lambda: mxfp4_gemm.grouped_matmul(x, mxfp4_gemm.prepare_weight(data, scales), offsets)) == [128]
    assert heights(lambda: mxfp4_gemm.matmul(x, mxfp4_gemm.prepare_weight(data[0], scales[0]))) == [16]
