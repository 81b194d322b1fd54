"""Copies of the checkout, and child processes that see the package only as a user would."""

import os
import shutil
import subprocess
import sys
import textwrap
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

from build import ROOT

CHECKOUT = [".gitignore", "LICENSE", "MANIFEST.in", "Makefile", "README.md", "build.toml", "pyproject.toml"]
CHECKOUT += ["benchmarks", "examples", "gemm", "integrations", "tests", "tools", "torch-ext"]


def needs_module(name):
    # Not importlib.util.find_spec: asking it for pip turns off setuptools' distutils, which torch.compile needs.
    return pytest.mark.skipif(PathFinder.find_spec(name) is None, reason=f"{name} is not installed")


def needs_program(name):
    return pytest.mark.skipif(shutil.which(name) is None, reason=f"{name} is not on PATH (.ci/run installs it)")


def copy_checkout(target):
    """Copy the project without its generated files, as a fresh clone has it."""
    generated = shutil.ignore_patterns("_ops.*", "__pycache__", "*.egg-info")
    target.mkdir(parents=True)
    for name in CHECKOUT:
        source = ROOT / name
        if source.is_dir() and not source.is_symlink():
            shutil.copytree(source, target / name, symlinks=True, ignore=generated)
        elif source.exists():
            shutil.copy(source, target / name, follow_symlinks=False)
    return target


def python_path(*first):
    """Extend PYTHONPATH, which may hold libraries that a child needs, and drop any entry that offers the package."""
    inherited = [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return os.pathsep.join(map(str, [*first, *(path for path in inherited if not (path / "mxfp4_gemm").exists())]))


def run(*command, cwd, check=True, **variables):
    """Run a command away from the user's hub account, caches and package indexes."""
    private = ("HF_", "HUGGING", "KERNELS_", "LOCAL_KERNELS", "GIT_", "MAKE", "MFLAGS", "PIP_", "PYTEST_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(private)}
    environment.update(
        HF_HOME=cwd / "hf-home",
        HF_HUB_OFFLINE="1",
        PIP_CONFIG_FILE=os.devnull,
        PIP_DISABLE_PIP_VERSION_CHECK="1",
        PIP_NO_CACHE_DIR="1",
        PIP_NO_INDEX="1",
        PYTHONPATH=python_path(Path(__file__).parent),
    )
    environment = {name: str(value) for name, value in {**environment, **variables}.items()}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 or not check, f"{command} failed:\n{result.stdout}\n{result.stderr}"
    return result


def run_python(*snippets, cwd, python=sys.executable, **variables):
    """Run snippets of code in one fresh interpreter, and return the last line that it printed."""
    code = "\n".join(map(textwrap.dedent, snippets))
    return run(python, "-c", code, cwd=cwd, **variables).stdout.strip().rpartition("\n")[2]


def pose_as(backend):
    """Return a snippet after which torch looks like a build for `backend` on a machine with no GPU."""
    return f"""
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = ""
        import torch
        torch.version.cuda = {"13.0" if backend == "cuda" else None!r}
        torch.version.hip = torch.version.rocm = {"7.2.0" if backend == "rocm" else None!r}
    """
