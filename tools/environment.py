"""Prepare the virtual environment that the Makefile's targets run in.

If the interpreter that runs this file has torch, the environment borrows it, with its Triton. Otherwise it gets the
pinned pair. Nothing is ever installed outside the environment.
"""

import argparse
import json
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

TORCH = "torch==2.13.0"
TRITON = "triton==3.9.0"
KERNELS = "kernels>=0.19.3"
GROUPS = {
    "demo": [KERNELS, "numpy", "safetensors"],
    "bench": [KERNELS, "numpy", "matplotlib"],
    "test": [
        KERNELS,
        "accelerate",
        "compressed-tensors",
        "gguf",
        "hypothesis",
        "matplotlib",
        "ml_dtypes",
        "numpy",
        "peft",
        "pytest>=8",
        "pytest-xdist",
        "safetensors",
        "setuptools>=77",
        "tabulate",
        "torchao",
        "transformers>=5.17",
    ],
    "lint": ["mypy==2.5.0", "ruff==0.17.8"],
}

# Packages that work only as the set they were installed as. Triton has other names in some ROCm releases.
PROTECTED = {"torch", "triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm", "numpy"}
LIST_INSTALLED = "import importlib.metadata as m\nfor d in m.distributions(): print(f'{d.name}=={d.version}')"
RECIPE = "recipe.json"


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


def create(folder: Path, pinned: bool) -> None:
    """Make the environment, unless `folder` already holds one that was made the same way."""
    if Path(sys.prefix).resolve() == folder.resolve() and (folder / RECIPE).exists():
        return  # It is the active environment: it can neither borrow from itself nor be remade.
    borrow = not pinned and has_torch()
    recipe = json.dumps([sys.base_prefix, sys.version, site_folders() if borrow else [TORCH, TRITON]])
    record = folder / RECIPE
    if record.exists():
        if record.read_text(encoding="utf-8") == recipe:
            return
    elif folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} holds files that this tool did not put there: remove it, or name another folder")

    print(f"Creating {folder} with " + (f"the torch of {sys.executable}" if borrow else f"{TORCH} and {TRITON}"))
    venv.create(folder, clear=True, symlinks=True)
    record.write_text("unfinished", encoding="utf-8")
    subprocess.run([interpreter(folder), "-m", "ensurepip", "--default-pip"], check=True, stdout=subprocess.DEVNULL)
    if borrow:
        borrow_packages(folder)
    else:
        # In two steps, because a GPU build of torch asks for a Triton of its own, and pip would refuse the pair.
        _pip_install(folder, TORCH)
        _pip_install(folder, "--no-deps", f"{TRITON}; sys_platform == 'linux'")
    record.write_text(recipe, encoding="utf-8")


def install(folder: Path, requirements: list[str]) -> None:
    """Install into the environment. Fail sooner than replace or shadow the torch, Triton or NumPy that it sees."""
    listing = subprocess.run([interpreter(folder), "-c", LIST_INSTALLED], check=True, stdout=subprocess.PIPE, text=True)
    pins: dict[str, str] = {}
    for line in listing.stdout.splitlines():
        name = line.partition("==")[0].lower().replace("_", "-")
        if name in PROTECTED:
            pins.setdefault(name, line)
    constraints = folder / "constraints.txt"
    constraints.write_text("\n".join(pins.values()), encoding="utf-8")
    _pip_install(folder, "--constraint", str(constraints), *requirements)


def _pip_install(folder: Path, *arguments: str) -> None:
    options = ["--quiet", "--disable-pip-version-check"]
    subprocess.run([interpreter(folder), "-m", "pip", "install", *options, *arguments], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Create a virtual environment and install groups of packages in it.")
    parser.add_argument("--pinned", action="store_true", help=f"install {TORCH} and {TRITON} even if torch is there")
    parser.add_argument("folder", type=Path)
    parser.add_argument("groups", nargs="+", choices=GROUPS)
    arguments = parser.parse_args()
    try:
        create(arguments.folder, arguments.pinned)
        install(arguments.folder, sorted({name for group in arguments.groups for name in GROUPS[group]}))
    except ValueError as error:
        sys.exit(str(error))
    except subprocess.CalledProcessError:
        sys.exit(f"Could not set up {arguments.folder}. To use an interpreter as it is, pass PYTHON=... to make.")


if __name__ == "__main__":
    main()
