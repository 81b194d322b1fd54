"""Prepare the virtual environment that the Makefile's targets run in, from the groups in pyproject.toml.

If the interpreter that runs this file has torch, the environment borrows it, with its Triton. Otherwise it gets the
group `pinned`. Nothing is ever installed outside the environment.
"""

import argparse
import importlib.metadata
import json
import re
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

PYPROJECT = Path(__file__).resolve().parent.parent / "pyproject.toml"
PIP_WITH_GROUPS = "pip>=25.1"
# A group whose name starts so goes into a folder of that name, where only PYTHONPATH finds it.
SET_APART = "triton-"
# Packages that work only as the set they were installed as. Triton has other names in some ROCm releases.
PROTECTED = ("torch", "triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm", "numpy")
RECIPE = "recipe.json"
# The first pattern that a failed step's output holds gives the cause. The last takes its final line.
CAUSES = {
    r"No space left on device": "the disk is full. Free some space, or pass VENV=folder to make and set TMPDIR",
    r"No module named ensurepip": "this Python lacks ensurepip. Install python3-venv",
    r"(?s)Retrying \(.*from versions: none": "pip can't reach its index. Check the network, or pass PYTHON=... to make",
    r"requested \(constraint\) (\S+==\S+)": (
        r"a requirement conflicts with \1, which must stay. Pass PINNED=1 to make, for a torch of its own"
    ),
    r"ResolutionImpossible": "the requirements above conflict. Correct their groups in pyproject.toml",
    r"No matching distribution found for (\S+)": r"pip finds no \1 for this Python. Try another python3 or index",
    r"(.*)\s*\Z": r"\1. Correct that, or pass PYTHON=... to make, to use an interpreter as it is",
}


class SetupError(Exception):
    """Says in one line what went wrong, and what to do."""


def interpreter(folder: Path) -> Path:
    """Return the path of an environment's Python."""
    return folder / "bin" / "python"


def has_torch() -> bool:
    """Tell whether this interpreter imports torch."""
    return subprocess.run([sys.executable, "-c", "import torch"], capture_output=True).returncode == 0


def site_folders() -> list[str]:
    """List the folders that this interpreter's packages are installed in, in the order it searches them."""
    known = {*site.getsitepackages(), site.getusersitepackages()}
    return [entry for entry in sys.path if entry in known]


def borrow_packages(folder: Path) -> None:
    """Let the environment in `folder` see this interpreter's packages, behind its own.

    `--system-site-packages` would show the base installation's, and miss those of a parent environment.
    """
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", vars={"base": str(folder)}))
    # Unlike a bare path, addsitedir also follows the .pth files there, which editable installs rely on.
    lines = [f"import site; site.addsitedir({entry!r})\n" for entry in site_folders()]
    (packages / "borrowed.pth").write_text("".join(lines), encoding="utf-8")


def create(folder: Path, borrow: bool) -> None:
    """Make the environment, unless `folder` already holds one that was made the same way."""
    recipe = json.dumps([sys.base_prefix, sys.version, PIP_WITH_GROUPS, site_folders() if borrow else []])
    record = folder / RECIPE
    if record.exists():
        # The active environment can neither borrow from itself nor be remade.
        if record.read_text(encoding="utf-8") == recipe or Path(sys.prefix).resolve() == folder.resolve():
            return
    elif folder.exists() and any(folder.iterdir()):
        raise SetupError("it holds files that this tool did not put there. Remove it, or pass VENV=folder to make")

    print(f"Creating {folder} with " + (f"the torch of {sys.executable}" if borrow else "the pinned torch"), flush=True)
    venv.create(folder, clear=True, symlinks=True)
    record.write_text("unfinished", encoding="utf-8")
    if borrow:  # first, or ensurepip's old setuptools would hide the one that torch requires
        borrow_packages(folder)
    _run_module(folder, "ensurepip", "--default-pip")
    _pip_install(folder, PIP_WITH_GROUPS)
    record.write_text(recipe, encoding="utf-8")


def install(folder: Path, groups: list[str], borrow: bool) -> None:
    """Install the groups beside a torch. Fail sooner than hide a borrowed torch, Triton or NumPy."""
    lent = (package for name in PROTECTED if borrow for package in _in_use(name))
    constraints = folder / "constraints.txt"
    constraints.write_text("".join(f"{package.name}=={package.version}\n" for package in lent), encoding="utf-8")
    apart = [group for group in groups if group.startswith(SET_APART)]
    together = ["borrowed" if borrow else "pinned", *(group for group in groups if group not in apart)]
    _pip_install(folder, f"--constraint={constraints}", *(f"--group={PYPROJECT}:{group}" for group in together))
    for group in apart:
        if not (folder / group).exists():
            _pip_install(folder, "--no-deps", f"--target={folder / group}", f"--group={PYPROJECT}:{group}")


def _in_use(name: str) -> list[importlib.metadata.Distribution]:
    return list(importlib.metadata.distributions(name=name))[:1]


def _pip_install(folder: Path, *arguments: str) -> None:
    _run_module(folder, "pip", "install", "--disable-pip-version-check", "--progress-bar=off", *arguments)


def _run_module(folder: Path, *command: str) -> None:
    result = subprocess.run([interpreter(folder), "-m", *command], capture_output=True, text=True)
    if result.returncode:
        output = result.stdout + result.stderr  # pip lists what conflicts on one, and gives its verdict on the other
        print(output, file=sys.stderr)
        raise SetupError(cause_of(output))


def cause_of(output: str) -> str:
    """Say what the output of a failed step means, and what to do."""
    return next(found.expand(cause) for pattern, cause in CAUSES.items() if (found := re.search(pattern, output)))


def main() -> None:
    parser = argparse.ArgumentParser(description="Create a virtual environment and install groups of packages in it.")
    parser.add_argument("--pinned", action="store_true", help="install the pinned torch even if this Python has one")
    parser.add_argument("folder", type=Path)
    parser.add_argument("groups", nargs="*", help="names from [dependency-groups] in pyproject.toml")
    arguments = parser.parse_args()
    borrow = not arguments.pinned and has_torch()
    try:
        create(arguments.folder, borrow)
        install(arguments.folder, arguments.groups, borrow)
    except SetupError as error:
        sys.exit(f"Could not set up {arguments.folder}: {error}.")
    except OSError as error:
        sys.exit(f"Could not set up {arguments.folder}: {cause_of(str(error))}.")


if __name__ == "__main__":
    main()
