"""Maps a checkpoint's shards into memory, and reads the configs beside them."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..checkpoints import modelopt
from .compat import Transformers

CONFIG = "config.json"
_CONFIGS = CONFIG, modelopt.FILE
_LFS_POINTER = b"version https://git-lfs"


def read(library: Transformers, paths: Iterable[str]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for path in map(Path, paths):
        if not path.is_file():
            raise FileNotFoundError(f"the shard {path} is missing, though the checkpoint's index names it")
        try:
            tensors |= library.read_file(path)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # safetensors' own class can't be imported
            with path.open("rb") as file:
                is_pointer = file.read(len(_LFS_POINTER)) == _LFS_POINTER
            cause = "is only Git LFS's pointer: run git lfs pull" if is_pointer else "is truncated or damaged"
            raise OSError(f"{path} {cause} ({error})") from None
    return tensors


def configs_beside(paths: Sequence[str]) -> dict[str, Any]:
    """The contents of config.json, and of ModelOpt's own file, where the shards' folder has them."""
    found = {}
    for path in filter(Path.is_file, (Path(shard).with_name(name) for shard in paths[:1] for name in _CONFIGS)):
        try:
            found[path.name] = json.loads(path.read_bytes())
        except ValueError as error:
            raise OSError(f"{path} is not valid JSON ({error})") from None
    return found
