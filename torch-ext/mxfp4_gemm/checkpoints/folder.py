"""Replaces the checkpoint in a folder, so that wherever that stops, no reader finds parts of two models."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_CONFIG, _WORK_PREFIX = "config.json", "unfinished-save-"
_NOTE = "a save to this folder was interrupted. To get the old checkpoint back, {}move the files in {}/old into it"
# transformers and vLLM refuse a config with a sentence for these, and quote it.
_QUOTED_KEYS = "model_type", "transformers_weights"


def _weight_files(folder: Path, variant: str | None) -> set[str]:
    """Readers prefer a single file to an index, or take every file that they find. So none of these may stay."""
    infix = f".{variant}" if variant else ""
    index = folder / f"model.safetensors.index{infix}.json"
    listed = index.read_bytes() if index.exists() else b""
    usual = re.compile(rf"model{re.escape(infix)}(-\d+-of-\d+)?\.safetensors")
    names = {path.name for path in folder.glob("*.safetensors")}
    own = {name for name in names if usual.fullmatch(name) or os.fsencode(f'"{name}"') in listed}
    if others := sorted(name for name in names - own if name.startswith("model")):
        raise FileExistsError(
            f"{folder} holds {others[0]}, which this save would not replace, and would leave with another model's "
            f"{_CONFIG}; expected a folder with no other variant"
        )
    return own | {index.name}


@contextmanager
def replacing(folder: Path, variant: str | None) -> Iterator[Path]:
    """An empty folder to save to. Its files then move into `folder`, while that one's config is a note."""
    stale = _weight_files(folder, variant)
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=_WORK_PREFIX, dir=folder))
    try:
        yield work / "new"
        names = sorted({path.name for path in (work / "new").iterdir()} - {_CONFIG})
        for stage, first in ("leaving", ""), ("arriving", f"delete any of {', '.join(names)} from it, and "):
            (work / stage).write_text(json.dumps(dict.fromkeys(_QUOTED_KEYS, _NOTE.format(first, work.name))))
        (work / "old").mkdir()
        if (folder / _CONFIG).exists():
            shutil.copyfile(folder / _CONFIG, work / "old" / _CONFIG)
        for path in filter(Path.is_file, work.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file)  # some file systems report a full disk only now
    except BaseException:
        shutil.rmtree(work)
        raise
    (work / "leaving").replace(folder / _CONFIG)
    for path in filter(Path.exists, (folder / name for name in sorted(stale.union(names)))):
        path.replace(work / "old" / path.name)
    (work / "arriving").replace(folder / _CONFIG)
    for name in *names, _CONFIG:
        (work / "new" / name).replace(folder / name)
    for path in folder.glob(f"{_WORK_PREFIX}*"):
        shutil.rmtree(path, ignore_errors=True)  # NFS keeps a file that is still mapped
