"""Runs the Python blocks of README.md and of each page in docs/, in order, with one namespace for each page.

A block right after a line `<!-- not run: reason -->` is left out. Each page runs in a process that sees no GPU.
"""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(
    r"^(?P<left_out> *<!-- not run: \S[^\n]*-->\n+)?"
    r" *(?P<fence>`{3,})(?P<language>\w*)[^\n]*\n(?P<code>.*?)^ *(?P=fence) *$",
    re.MULTILINE | re.DOTALL,
)


def program(text):
    """The blocks to run, each on the lines that it has in the page, so that a traceback points at the page."""
    source = ""
    for block in BLOCK.finditer(text):
        if block["language"] in ("python", "py") and not block["left_out"]:
            source += "\n" * (text.count("\n", 0, block.start("code")) - source.count("\n"))
            source += textwrap.dedent(block["code"])
    return source


def run(source, folder):
    """In a folder of its own, since a page may write files."""
    (folder / "page.py").write_text(source, encoding="utf-8")
    variables = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "-1")
    variables["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(ROOT / "torch-ext"), str(ROOT / "integrations"), os.environ.get("PYTHONPATH")])
    )
    command = [sys.executable, "page.py"]
    return subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)


PROGRAMS = {str(page.relative_to(ROOT)): program(page.read_text(encoding="utf-8")) for page in PAGES}


@pytest.mark.parametrize("page", [page for page, source in PROGRAMS.items() if source])
def test_page(page, tmp_path):
    result = run(PROGRAMS[page], tmp_path)
    assert result.returncode == 0, f"page.py has the line numbers of {page}:\n{result.stderr}"


def test_blocks_share_a_namespace_and_a_failure_names_its_line(tmp_path):
    page = """\
        ```python
        count = 1
        ```
        <!-- not run: it needs a GPU -->

        ```python
        count = 2
        ```
        ```sh
        count=3
        ```
        1. In a list:

           ```python
           raise ValueError(f"count is {count}")
           ```
    """
    result = run(program(textwrap.dedent(page)), tmp_path)
    assert result.returncode == 1 and "line 15" in result.stderr and "ValueError: count is 1" in result.stderr
