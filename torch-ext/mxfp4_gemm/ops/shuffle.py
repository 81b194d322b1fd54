"""`preshuffle`, and the two ops that write aiter's shuffled layout."""

import torch

from ..formats import shuffled
from ..formats.mxfp4 import Pair
from ..formats.shuffled import DATA_GROUP, SCALE_GROUP
from ..runtime.dispatch import Op
from ..spec import checks
from ..spec.options import Options

Tensor = torch.Tensor


def preshuffle(data: Tensor, scales: Tensor) -> Pair:
    """Rearranges plain weights (N, K/2) and scales (N, K/32) into the pair that the `_preshuffle` functions take.

    N must be a multiple of 16 and K of 64. Call it once, when the weights are loaded.
    """
    checks.tensor("data", data)
    checks.tensor("scales", scales)
    checks.rank("data", data.shape, "(N, K/2)", 2, 2)
    checks.packed_pair(data, scales)
    data, scales = shuffle_data("data", data), shuffle_scales("scales", scales)
    return (
        data.view(data.shape[0] // DATA_GROUP, data.shape[1] * DATA_GROUP),
        scales.view(scales.shape[0] // SCALE_GROUP, scales.shape[1] * SCALE_GROUP),
    )


def shuffle_data(name: str, data: Tensor) -> Tensor:
    checks.dtype(f"{name}'s dtype", data.dtype, checks.DATA)
    checks.rank(name, data.shape, "(..., N, K/2)", 2)
    shuffled.check_fits(name, data.shape, data.shape[-2], 2 * data.shape[-1])
    return SHUFFLE_DATA(Options(), {"x": data.detach()})


def shuffle_scales(name: str, scales: Tensor) -> Tensor:
    checks.dtype(f"{name}'s dtype", scales.dtype, checks.SCALES)
    checks.rank(name, scales.shape, "(rows, K/32)", 2, 2)
    return SHUFFLE_SCALES(Options(), {"x": scales.detach()})


SHUFFLE_DATA = Op(
    "shuffle_weight",
    schema="(Tensor x) -> Tensor",
    run=lambda options, given: shuffled.shuffle_data(given["x"].view(torch.uint8)).view(given["x"].dtype),
    fake=lambda options, given: given["x"].new_empty(given["x"].shape),
)
SHUFFLE_SCALES = Op(
    "e8m0_shuffle",
    schema="(Tensor x) -> Tensor",
    run=lambda options, given: shuffled.shuffle_scales(given["x"].view(torch.uint8)).view(given["x"].dtype),
    fake=lambda options, given: given["x"].new_empty(shuffled.scales_shape(*given["x"].shape)),
)
