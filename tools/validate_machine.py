"""Writes the versions and the GPU's kind to a file, for `validate.py`. It holds no serial number, name or path."""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "benchmarks"))

import torch  # noqa: E402

import run  # noqa: E402  # which also puts the package on the path
from mxfp4_gemm import __version__, backends, self_check  # noqa: E402

__all__ = ["self_check"]


def _commit() -> str | None:
    if not shutil.which("git") or not (ROOT / ".git").exists():
        return None
    command = "git", "describe", "--always", "--dirty", "--exclude=*"
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None


def _gpu() -> dict[str, Any] | None:
    if not torch.cuda.is_available() or not (target := backends.target_for(torch.device("cuda"))):
        return None
    properties = torch.cuda.get_device_properties()
    return {"name": properties.name, "bytes": properties.total_memory, **target._asdict()}


def main(output: Path) -> None:
    versions = {"mxfp4_gemm": __version__, "commit": _commit(), "python": platform.python_version(), **run.versions()}
    found: dict[str, Any] = {"versions": versions | {"hip": torch.version.hip, "cuda": torch.version.cuda}}
    output.write_text(json.dumps(found))  # before the driver is asked anything
    output.write_text(json.dumps(found := found | {"gpu": _gpu()}))
    print(json.dumps(found, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
