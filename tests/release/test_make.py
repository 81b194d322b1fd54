"""The Makefile's targets, and the environment that they set up."""

import os
import re
import shutil
import socket
import sys
import zipfile
from importlib.metadata import version

import pytest
import torch
from packaging.requirements import Requirement

import build
import environment
from outside import copy_checkout, needs_module, needs_program, run, run_python

PROJECT = build.read_config(build.ROOT, "pyproject.toml")
GROUPS = """
    [dependency-groups]
    borrowed = []
    harmless = ["harmless"]
    greedy = ["greedy"]
    absent = ["absent"]
    at-odds = ["contested==99", "modest"]
    demo = []
    "triton-9.9" = ["triton==99"]
"""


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


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The Makefile and its tool, with the groups above and a wheel for each package."""
    if version("pip") not in Requirement(environment.PIP_WITH_GROUPS).specifier:
        pytest.skip(f"setting up without an index needs {environment.PIP_WITH_GROUPS}")
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(build.ROOT / "tools", folder / "tools")
    shutil.copy(build.ROOT / "Makefile", folder)
    (folder / "pyproject.toml").write_text(GROUPS)
    for name in "torch", "triton", "harmless", "contested":
        write_wheel(folder, name)
    write_wheel(folder, "greedy", "Requires-Dist: torch>=99")
    write_wheel(folder, "modest", "Requires-Dist: contested<99")
    return folder


def set_up(project, *groups, **variables):
    command = sys.executable, "tools/environment.py", "venv", *groups
    return run(*command, cwd=project, check=False, PIP_FIND_LINKS=project, **variables)


def last_words(result):
    assert result.returncode == 1
    return result.stderr.splitlines()[-1]


@needs_module("pip")
@needs_module("ensurepip")
class TestSetUp:
    def test_it_borrows_torch_and_no_install_replaces_it(self, project):
        assert set_up(project, "harmless").returncode == 0
        refusal = last_words(set_up(project, "greedy"))

        assert f"conflicts with torch=={version('torch')}" in refusal and "PINNED=1" in refusal
        python = environment.interpreter(project / "venv")
        assert run_python("import harmless, torch; print(torch.__file__)", cwd=project, python=python) == torch.__file__

    @pytest.mark.parametrize(
        "group, cause",
        [("absent", "pip finds no absent"), ("at-odds", "Correct their groups"), ("misspelt", "misspelt")],
    )
    def test_the_last_line_of_a_failure_names_its_cause(self, project, group, cause):
        assert cause in last_words(set_up(project, group))

    def test_an_index_out_of_reach_is_not_blamed_on_a_package(self, project):
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            index = {"PIP_NO_INDEX": 0, "PIP_INDEX_URL": f"http://127.0.0.1:{deaf.getsockname()[1]}", "PIP_RETRIES": 1}
            assert "can't reach its index" in last_words(set_up(project, "absent", no_proxy="127.0.0.1", **index))

    @needs_program("make")
    def test_another_triton_is_seen_only_when_it_is_asked_for(self, project):
        (project / "examples").mkdir()
        (project / "examples" / "demo.py").write_text(
            "import importlib.util; print(importlib.util.find_spec('triton'))"
        )
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])

        def found(*options):
            command = "make", "--silent", "demo", "VENV=venv", "PYTHON=", "PINNED=", *options
            return run(*command, cwd=project, PATH=path, PIP_FIND_LINKS=project).stdout

        assert str(project / "venv" / "triton-9.9" / "triton") in found("TRITON=9.9")
        assert str(project / "venv" / "triton") not in found()


def test_a_folder_of_the_users_is_never_cleared(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(environment.SetupError, match="did not put there"):
        environment.create(tmp_path, borrow=False)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_borrowed_torch_must_be_one_that_the_package_supports():
    assert PROJECT["dependency-groups"]["borrowed"] == PROJECT["project"]["dependencies"]


@needs_program("make")
def test_a_given_python_refuses_another_triton():
    result = run("make", "--dry-run", "test", "PYTHON=/given/python", "TRITON=3.9", cwd=build.ROOT, check=False)
    assert result.returncode and "can't go with TRITON" in result.stderr


@needs_program("make")
@pytest.mark.parametrize("target", ["demo", "test", "memcheck", "lint", "bench", "tune", "validate"])
def test_a_target_sets_itself_up_unless_it_is_given_a_python(target):
    def commands(python):
        return run("make", "--dry-run", target, f"PYTHON={python}", "PINNED=", cwd=build.ROOT).stdout

    setup, first, *_ = commands("").splitlines()
    _, _, folder, *groups = setup.split()
    assert setup.startswith("python3 tools/environment.py") and set(groups) <= PROJECT["dependency-groups"].keys()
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
