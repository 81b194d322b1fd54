"""`make validate`: its one file, whatever becomes of a step, and the contenders that it times on ROCm."""

import getpass
import json
import os
import platform
import sys
import types

import pytest
import torch

import mxfp4_gemm as mx
import oracle
import validate
from validate import Step
from validate_privacy import redact

sys.path.append(str(validate.ROOT / "benchmarks"))

SECRET = "correct horse"


def validated(tmp_path, *options):
    with pytest.raises(SystemExit) as ended:
        validate.main(["--output", str(tmp_path / "report.json"), *options])
    assert ended.value.code == 1
    return json.loads((tmp_path / "report.json").read_text())


def python(code, **fields):
    return Step(arguments=("-c", code), **fields)


def test_the_real_steps_without_a_gpu(tmp_path, monkeypatch):
    """With tests of its own, one of which shows a secret. Timing then fails, for want of a GPU."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ""), monkeypatch.setenv("SOME_TOKEN", SECRET)
    (tmp_path / "test_it.py").write_text(
        "import os, pytest\n"
        "def test_good(): pass\n"
        "def test_absent(): pytest.skip()\n"
        "def test_bad(): raise OSError(os.environ['SOME_TOKEN'], __file__)\n"
    )
    report = validated(
        tmp_path, "--skip=dense", "--skip=tuning", str(tmp_path / "test_it.py"), "--rootdir", str(tmp_path)
    )

    assert report["machine"]["result"]["versions"]["torch"] == torch.__version__
    assert report["machine"]["result"]["gpu"] is None and report["self_check"]["status"] == "passed"
    tests = report["tests"]["result"]
    assert tests["counts"] == {"passed": 1, "skipped": 1, "failure": 1} and [*tests["failures"]] == [
        "test_it::test_bad"
    ]
    assert report["dense"] == {"status": "skipped"}
    assert "needs a GPU" in report["experts"]["output"][-1]
    assert not [private for private in (SECRET, str(tmp_path), str(validate.ROOT)) if private in json.dumps(report)]


def test_a_step_that_crashes_or_hangs_is_recorded_and_the_next_runs(tmp_path, monkeypatch):
    """The crash leaves a worker that holds the pipe, and a broken file. The last step has the table, and the report."""
    table, broken, timings = (tmp_path / name for name in ("tuning.json", "broken.json", "timings.json"))
    crash = f"open({str(broken)!r}, 'w').write('{{'); os.fork() or time.sleep(600); os.kill(os.getpid(), 9)"
    rows = (
        "[{'failures': {'aiter': os.environ['MXFP4_GEMM_TUNING']}, "
        f"'seen': json.load(open({str(tmp_path / 'report.json')!r}))['experts']}}]"
    )
    steps = {
        "self_check": python(f"import os, time; {crash}", product=broken),
        "tuning": python(f"import time; open({str(table)!r}, 'w').write('[1]'); time.sleep(600)", product=table),
        "experts": validate.steps(tmp_path, table, [])["experts"]._replace(
            arguments=("-c", f"import json, os; json.dump({rows}, open({str(timings)!r}, 'w'))"), product=timings
        ),
    }
    monkeypatch.setattr(validate, "steps", lambda *_: steps)
    monkeypatch.setattr(
        validate, "run", lambda step, _, run=validate.run: run(step, 3 if step.product == table else 300)
    )
    report = validated(tmp_path)

    assert report["self_check"]["status"] == "failed with status -9" and "unreadable" in report["self_check"]
    assert (report["tuning"]["status"], report["tuning"]["result"]) == ("timed out", [1])
    (row,) = report["experts"]["result"]
    assert row["seen"] == {"status": "did not end"} and row["failures"]["aiter"].endswith(">/tuning.json")


def test_an_interrupt_ends_the_run_and_keeps_the_file(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    steps = {"tests": python("import time; time.sleep(600)"), "tuning": python("")}
    monkeypatch.setattr(validate, "steps", lambda *_: steps)
    monkeypatch.setattr(validate, "os", types.SimpleNamespace(**vars(os) | {"read": interrupt}))
    report = validated(tmp_path)
    assert (report["tests"]["status"], report["tuning"]["status"]) == ("interrupted", "not run")


@pytest.mark.parametrize(
    "text, kept",
    [
        (f'File "{validate.ROOT}/tools/tune.py", line 3', 'File "tools/tune.py", line 3'),
        ("/srv/team/env/lib/site-packages/aiter/jit/core.py:9", "<packages>/aiter/jit/core.py:9"),
        ("../../srv/team/notes.txt and /data/acme/model.bin", "<folder>/notes.txt and <folder>/model.bin"),
        ("Alice on node-7.corp.example (node-7)", "<name> on <name> (<name>)"),
        ("pin a1b, place somewhere far", "pin <variable>, place <variable>"),
        ("x\nwhere environ({'A': 'somewh...far'})\ny", "x\n<environment>\ny"),
        ("https://u:p@index.example/simple bob@corp.example 192.0.2.7", "<url> <address> <address>"),
        ("hf_" + "aB3" * 11, "hf_<token>"),
        ("malice: test_each_layout[1-w4a4] of (N, K/32) is 1 on gfx950, torch 2.11.0", None),
    ],
)
def test_what_is_redacted(monkeypatch, text, kept):
    monkeypatch.setattr(os, "environ", {"MY_PASSWORD": "a1b", "PLACE": "somewhere far", "FLAG": "1", "HOME": "/"})
    monkeypatch.setattr(getpass, "getuser", lambda: "alice")
    monkeypatch.setattr(platform, "node", lambda: "node-7.corp.example")
    assert redact(text) == (kept or text)


@pytest.fixture
def on_rocm(monkeypatch):
    """The contenders there by name, and a layer of one rank that needs padding."""
    pytest.importorskip("triton")
    import expert_contenders
    from expert_workload import ExpertShape, ExpertWorkload, Layer

    work = ExpertWorkload(ExpertShape("", 20), "cpu", Layer(experts=2, top_k=2, hidden=448, inner=96, among=4))
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "hip", "7.1")
        return {each.name: each for each in expert_contenders.others(work.layer) + expert_contenders.ours(mx)}, work


@pytest.mark.parametrize("name, product", [("bf16", False), ("FP8", "fp8"), ("W4A4", True)])
def test_the_call_that_aiter_is_given_computes_the_layer(on_rocm, name, product):
    """With this package's `fused_moe`, on a copy of the weights. aiter's own needs its hardware."""
    contenders, work = on_rocm
    make = contenders[f"fused_moe {name}"].setup(work)
    y = [make() for _ in work.routings][-1]()
    choices = {"expert_map": work.expert_map, "quantize_input": product, "input_rounding": "rceil"}
    expected = oracle.experts(work.x, *work.routings[-1], **work.arguments, **choices)
    assert (y - expected).norm() < 0.015 * expected.norm()
    assert work.error(y, False) < contenders[f"aiter {name}"].tolerance < work.error(y.roll(1, 0), False)


def test_aiter_is_listed_on_rocm_even_where_it_is_missing(on_rocm, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiter", None)
    with pytest.raises(ImportError, match="aiter"):
        on_rocm[0]["aiter FP8"].setup(on_rocm[1])
