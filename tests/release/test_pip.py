"""Each pip route, installed outside the checkout. They run offline, on this interpreter's torch and setuptools."""

import re
import shutil
import sys
import venv
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

import build
import environment
from outside import copy_checkout, needs_module, needs_program, run, run_python

pytestmark = [needs_module("pip"), needs_module("setuptools")]

MAIN_JOB = """
    import main_job, mxfp4_gemm
    main_job.check_gemm(mxfp4_gemm)
    print(mxfp4_gemm.__path__[0])
"""


@pytest.fixture
def checkout(tmp_path):
    if Version(version("setuptools")) < Version("77"):
        pytest.skip("building without an index needs setuptools 77 or later")
    return copy_checkout(tmp_path / "checkout")


def pip_install(tmp_path, *what):
    """Install into a new environment, and return its Python."""
    folder = tmp_path / "venv"
    venv.create(folder, symlinks=True)
    environment.borrow_packages(folder)
    python = environment.interpreter(folder)
    run(python, "-m", "pip", "install", "--no-build-isolation", "--no-deps", "--ignore-installed", *what, cwd=tmp_path)
    return python


def from_checkout(checkout):
    stale = checkout / "build" / "lib" / "mxfp4_gemm" / "deleted_since.py"
    stale.parent.mkdir(parents=True)
    stale.touch()
    return checkout


def from_sdist(checkout):
    dist = checkout.parent / "dist"
    make_sdist = f"import sys; sys.path.insert(0, 'tools'); import pip_backend; pip_backend.build_sdist({str(dist)!r})"
    run_python(make_sdist, cwd=checkout)
    shutil.rmtree(checkout)
    run(sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", *dist.glob("*.tar.gz"), cwd=dist)
    (wheel,) = dist.glob("*-py3-none-any.whl")
    return wheel


def from_git(checkout):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Release"]):
        run("git", *identity, *command, cwd=checkout)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("route", [from_checkout, from_sdist, pytest.param(from_git, marks=needs_program("git"))])
def test_an_installed_package_is_complete_and_runs_the_main_job(route, checkout, tmp_path):
    sources = build.read_folder(build.package_dir(checkout))
    python = pip_install(tmp_path, route(checkout))
    shutil.rmtree(checkout, ignore_errors=True)

    installed = Path(run_python(MAIN_JOB, cwd=tmp_path, python=python))

    assert installed.is_relative_to(tmp_path / "venv")
    files = build.read_folder(installed)
    assert files.keys() == {*sources, "_ops.py", "py.typed"}
    assert sources.items() <= files.items()
    (metadata,) = installed.parent.glob("mxfp4_gemm-*.dist-info/METADATA")
    required = [line for line in metadata.read_text().splitlines() if line.startswith("Requires-Dist:")]
    assert [line for line in required if "extra ==" not in line] == ["Requires-Dist: torch>=2.11"]
    # An engine pins its torch, so an extra that named one would replace the torch that is installed.
    assert not [line for line in required if "extra ==" in line and re.search(r": (vllm|sglang|torch)", line)]


@needs_module("transformers")
def test_the_transformers_extra_runs_outside_the_checkout(checkout, tmp_path):
    shutil.copytree(checkout / "tests" / "checkpoints" / "quark-qwen3moe", tmp_path / "model")
    python = pip_install(tmp_path, f"{checkout}[transformers]")
    shutil.rmtree(checkout)
    program = """
        import mxfp4_transformers, torch
        expected = torch.load("model/expected.pt")
        logits = mxfp4_transformers.from_pretrained("model")(expected["input_ids"]).logits
        assert (logits - expected["logits"]).norm() < 0.04 * expected["logits"].norm()
        print(mxfp4_transformers.__path__[0])
    """
    installed = Path(run_python(program, cwd=tmp_path, python=python))
    assert installed.is_relative_to(tmp_path / "venv")
    (metadata,) = installed.parent.glob("mxfp4_gemm-*.dist-info/METADATA")
    assert re.search(r'Requires-Dist: transformers.*extra == "transformers"', metadata.read_text())

    hidden = "import sys; sys.modules['transformers'] = None; import mxfp4_transformers"
    assert "Install mxfp4-gemm[transformers]" in run(python, "-c", hidden, cwd=tmp_path, check=False).stderr


def test_an_editable_install_runs_from_the_checkout(checkout, tmp_path):
    python = pip_install(tmp_path, "--editable", checkout)
    assert Path(run_python(MAIN_JOB, cwd=tmp_path, python=python)) == build.package_dir(checkout)


@needs_module("mypy")
def test_a_type_checker_sees_the_installed_signatures(checkout, tmp_path):
    python = pip_install(tmp_path, checkout)
    # Reading torch's own types is slow, and not needed to see a wrong `str`.
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-torch.*,triton.*]\nfollow_imports = skip\n")
    (tmp_path / "user.py").write_text("import mxfp4_gemm, torch\nmxfp4_gemm.quantize(torch.ones(32), rounding=1)\n")

    report = run(python, "-m", "mypy", "user.py", cwd=tmp_path, check=False).stdout

    assert 'user.py:2: error: Argument "rounding" to "quantize" has incompatible type "int"' in report
    assert "Found 1 error" in report
