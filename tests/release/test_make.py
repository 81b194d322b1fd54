"""The Makefile's targets, and the environment that they set up."""

import re
import sys
import zipfile

import pytest
import torch

import build
import environment
from outside import copy_checkout, needs_module, needs_program, run, run_python


def write_wheel(folder, name, *metadata):
    """Write a wheel of version 99 that holds one empty module."""
    with zipfile.ZipFile(folder / f"{name}-99-py3-none-any.whl", "w") as wheel:
        info = f"{name}-99.dist-info"
        wheel.writestr(f"{name}/__init__.py", "")
        wheel.writestr(
            f"{info}/METADATA", "\n".join(["Metadata-Version: 2.1", f"Name: {name}", "Version: 99", *metadata])
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


@needs_module("ensurepip")
def test_the_environment_borrows_torch_and_no_install_replaces_it(tmp_path):
    write_wheel(tmp_path, "torch")
    write_wheel(tmp_path, "harmless")
    write_wheel(tmp_path, "greedy", "Requires-Dist: torch>=99")
    script = f"""
        import pathlib, subprocess, sys
        sys.path.insert(0, {str(build.ROOT / "tools")!r})
        import environment

        folder = pathlib.Path("venv").resolve()
        environment.create(folder, pinned=False)
        environment.install(folder, ["harmless"])
        environment.create(folder, pinned=False)
        try:
            environment.install(folder, ["greedy"])
        except subprocess.CalledProcessError:
            print("refused")
    """
    assert run_python(script, cwd=tmp_path, PIP_FIND_LINKS=tmp_path) == "refused"

    python = environment.interpreter(tmp_path / "venv")
    assert run_python("import harmless, torch; print(torch.__file__)", cwd=tmp_path, python=python) == torch.__file__


def test_a_folder_of_the_users_is_never_cleared(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ValueError, match="did not put there"):
        environment.create(tmp_path, pinned=True)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@needs_program("make")
@pytest.mark.parametrize("target", ["demo", "test", "memcheck", "lint", "bench", "tune", "validate"])
def test_a_target_sets_itself_up_unless_it_is_given_a_python(target):
    def commands(python):
        return run("make", "--dry-run", target, f"PYTHON={python}", "PINNED=", cwd=build.ROOT).stdout

    setup, first, *_ = commands("").splitlines()
    _, _, folder, *groups = setup.split()
    assert setup.startswith("python3 tools/environment.py") and set(groups) <= environment.GROUPS.keys()
    assert f"{folder}/bin/python " in first

    given = commands("/given/python")
    assert "/given/python " in given and "environment.py" not in given and folder not in given


@needs_program("make")
@needs_module("kernels")
def test_the_demo_runs_offline_on_a_random_weight(tmp_path):
    output = run("make", "demo", f"PYTHON={sys.executable}", cwd=copy_checkout(tmp_path / "checkout")).stdout

    assert re.search(r"^weight +random", output, re.MULTILINE)
    assert re.search(r"^backend +\w+", output, re.MULTILINE)
    assert "W4A4" in output
    kernel_error, format_error = map(float, re.findall(r"([\d.]+)% against", output))
    assert 0 < kernel_error < 0.4 and 10 < format_error < 20
