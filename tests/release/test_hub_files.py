"""The files that the builder takes besides the package: the card, the benchmark and the quick tests."""

import json
import re
import shutil
import sys

import pytest
import torch

import build
from hub_rules import exports
from outside import copy_checkout, needs_module, pose_as, python_path, run, run_python

pytestmark = needs_module("kernels")


@pytest.mark.parametrize("layers", [None, ["SomeLayer"]])
def test_the_card_lists_the_api(layers):
    card = render_card(layers)
    header = pytest.importorskip("yaml").safe_load(card.split("---")[1])

    assert header["library_name"] == "kernels"
    assert header["license"] == build.read_config()["general"]["license"].lower()
    assert "- `gemm_a16wfp4`\n" in card
    assert ("## Layers\n\n- `SomeLayer`\n" in card) if layers else ("## Layers" not in card)


def test_the_cards_example_runs(tmp_path):
    _, example = re.findall(r"```python\n(.*?)```", render_card(None), re.DOTALL)  # test_hub_route.py runs the first
    local = f"owner/name={build.build(tmp_path / 'build')}"
    assert run_python(example, "print(*y.shape)", cwd=tmp_path, LOCAL_KERNELS=local) == "16 512"


def render_card(layers):
    jinja2 = pytest.importorskip("jinja2")
    environment = jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string((build.ROOT / "CARD.md").read_text())
    return template.render(repo_id="owner/name", version=1, functions=exports(build.package_dir()), layers=layers)


@needs_module("tabulate")
def test_kernels_benchmark_verifies_every_workload(tmp_path):
    # Lay out what is uploaded, and nothing else.
    build.build(tmp_path / "build")
    (tmp_path / "benchmarks").mkdir()
    for script in (build.ROOT / "benchmarks").glob("benchmark*.py"):
        shutil.copy(script, tmp_path / "benchmarks")

    # The command takes its device from torch's build, whether or not there is a GPU.
    command = """
        import sys
        from importlib.metadata import entry_points
        sys.argv = "kernels benchmark . --iterations 4 --warmup 0 --output results.json".split()
        entry_points(group="console_scripts")["kernels"].load()()
    """
    run_python("" if torch.cuda.is_available() else pose_as("cpu"), command, cwd=tmp_path)

    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert {result["workload"]: result["verified"] for result in results} == {
        f"{size}.{layout}": True for size in ("Decode", "Batch") for layout in ("plain", "preshuffle")
    }


def test_the_quick_subset_passes_as_the_builder_runs_it(tmp_path):
    output = build.build(tmp_path / "build")
    tests = (copy_checkout(tmp_path / "checkout") / "tests").rename(tmp_path / "tests")
    shutil.rmtree(tmp_path / "checkout")
    absent = ["hypothesis", "ml_dtypes", "mxfp4_gemm", "numpy", "safetensors", "torchao"]
    main = f"import sys; sys.modules.update(dict.fromkeys({absent})); import pytest; sys.exit(pytest.main())"

    result = run(
        *(sys.executable, "-c", main, tests, "-m", "kernels_ci", "-p", "no:cacheprovider"),
        cwd=tmp_path,
        LOCAL_KERNELS=f"owner/name={output}",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        PYTHONPATH=python_path(output / "torch-cpu"),
    )

    summary = result.stdout.splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary
