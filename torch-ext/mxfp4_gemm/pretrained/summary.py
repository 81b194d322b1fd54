"""The line that ends a load: what is packed, what is not, and the memory that this saves."""

import itertools
from collections import Counter
from typing import Any

from ..models import record
from ..nn.linear import Linear

_LISTED = 6  # kinds of float layer


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"


def _float_layers(model: Any) -> str:
    """By the last part of their names, from the kind that takes the most memory."""
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    packed = record.packed_layers(model)
    owners = ((key.rpartition(".")[0] or key, each.nbytes) for key, each in model.named_parameters() if each.dim() > 1)
    for name, tensors in itertools.groupby(owners, key=lambda owner: owner[0]):
        if name not in packed:  # experts' biases are matrices too
            kind = next(part for part in reversed(name.split(".")) if not part.isdigit())
            counts[kind] += 1
            sizes[kind] += sum(size for _, size in tensors)
    kinds = [kind + f" ({counts[kind]})" * (counts[kind] > 1) for kind, _ in sizes.most_common(_LISTED)]
    return ", ".join(kinds or ["none"]) + f" and {len(sizes) - _LISTED} more" * (len(sizes) > _LISTED)


def summary(model: Any) -> str:
    layers = record.packed_layers(model).values()
    linear = sum(isinstance(layer, Linear) for layer in layers)
    weights = [layer._weight(slot) for layer in layers for slot in layer._slots]
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    saved = sum(each.shape.numel() * model.dtype.itemsize - each._data.nbytes - each._scales.nbytes for each in weights)
    return (
        f"MXFP4: packed {linear} linear and {len(layers) - linear} expert layers; left float: {_float_layers(model)}; "
        f"{_size(held)} in memory, {_size(saved)} less than in {str(model.dtype).removeprefix('torch.')}"
    )
