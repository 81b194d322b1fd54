"""Takes what may be private out of the text that `validate.py` keeps: errors, and the output of steps that failed."""

import contextlib
import getpass
import os
import platform
import re
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent
_SECRET_NAME = re.compile(r"TOKEN|KEY|SECRET|PASS|CREDENTIAL|AUTH|USER|LOGNAME|HOST|ACCOUNT")
_SHORTEST_VALUE, _SHORTEST_SECRET = 8, 3  # shorter ones, such as 1 and true, are everywhere in any text
_PATH_PART = r"""[^\s/'"():,]+"""
_PATTERNS = (
    (r".*environ\(.*", "<environment>"),  # which pytest prints with each value cut short
    (r"\w+://\S+", "<url>"),
    (r"[\w.+-]+@[\w-]+(\.[\w-]+)*", "<address>"),
    (r"\b\d{1,3}(\.\d{1,3}){3}\b", "<address>"),
    (rf"(?<![\w>])(\.\.)?(/{_PATH_PART})*/(site|dist)-packages/", "<packages>/"),
    (rf"(?<![\w>])(\.\.)?(/{_PATH_PART})+/(?={_PATH_PART})", "<folder>/"),
    (r"(?<![A-Za-z0-9])(?=[A-Za-z]*\d)[A-Za-z0-9]{24,}", "<token>"),
)


def _names() -> set[str]:
    """Of the user and the machine."""
    names = {platform.node(), platform.node().partition(".")[0], os.path.basename(os.path.expanduser("~"))}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have none
        names.add(getpass.getuser())
    return names - {""}


def redact(text: str) -> str:
    text = text.replace(f"{_ROOT}/", "")
    values = {
        value
        for name, value in os.environ.items()
        if len(value) >= (_SHORTEST_SECRET if _SECRET_NAME.search(name.upper()) else _SHORTEST_VALUE)
    }
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, "<variable>")
    for pattern, replacement in _PATTERNS:
        text = re.sub(pattern, replacement, text)
    for name in sorted(_names(), key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", "<name>", text, flags=re.IGNORECASE)
    return text
