"""Maps a checkpoint's files into memory."""

from collections.abc import Iterable
from pathlib import Path

import torch

from .compat import Transformers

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
