"""Writes tuning tables, and puts one in force."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from mxfp4_gemm.backends import tuning
from mxfp4_gemm.backends.tuning import Key
from mxfp4_gemm.runtime import routine

Table = dict[Key, Any]


def _key(entry: dict[str, Any]) -> Key:
    return Key(**{name: entry[name] for name in Key._fields if name in entry})


def _entry(key: Key, config: Any) -> dict[str, Any]:
    return {name: value for name, value in key._asdict().items() if value} | {"config": config._asdict()}


def dumps(table: Table, earlier: dict[str, Any] | None = None) -> str:
    """A table as the text that the package reads, one entry to a line.

    Of an `earlier` document, all that the table doesn't replace stays as it is, even what the package passes over.
    """
    head: dict[str, Any] = {"version": tuning.VERSION} | (earlier or {})
    entries = [entry for entry in head.pop("entries", ()) if _key(entry) not in table]
    entries += [_entry(key, config) for key, config in table.items()]
    lines = ",\n".join("  " + json.dumps(entry) for entry in sorted(entries, key=_key))
    return f'{json.dumps(head)[:-1]}, "entries": [\n{lines}\n]}}\n'


def open_for_adding(path: Path) -> dict[str, Any] | None:
    """The document that the file holds, if any. Fails now if it is no table, or if one could not be saved there."""
    if path.exists():
        tuning.read(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"{path.parent} is not writable")
    return json.loads(path.read_bytes()) if path.exists() else None


def save(table: Table, earlier: dict[str, Any] | None, path: Path) -> None:
    """An interrupted run leaves a whole table."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    draft.write_text(dumps(table, earlier), encoding="utf-8")
    draft.replace(path)


@contextlib.contextmanager
def in_force(table: Table) -> Iterator[None]:
    """As a user would put it in force, so that what is measured is what the written table gives."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trial.json")
        path.write_text(dumps(table), encoding="utf-8")
        try:
            with mock.patch.dict(os.environ, {tuning.VARIABLE: str(path)}):
                routine.forget()
                yield
        finally:
            routine.forget()
