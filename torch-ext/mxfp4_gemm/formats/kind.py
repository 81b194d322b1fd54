"""What is known of a prepared weight besides its two tensors."""

from typing import NamedTuple


class WeightKind(NamedTuple):
    """Integers, so that a torch op can take them. They choose the kernels, and `torch.compile` specialises on them.

    So they are the same for all weights of one shape that are ordinary: with mixed signs, and with scales from 2^-30 to
    2^8 that span at most 20 binades in a row, blocks of zeros aside. Such weights have every flag of their layout.
    """

    layout: int = 0  # an index into `prepared.LAYOUTS`
    n: int = 0
    k: int = 0
    # What the scales allow, where the layout inspects them:
    moderate_scales: int = 0  # one multiplication decodes a weight to bf16
    fits_fp16: int = 0  # every row is exact in this type, once divided by its row scale
    fits_e5m2: int = 0
    fits_cublas: int = 0  # the scales suit cuBLAS's factors
    mixed_signs: int = 0  # see `signs.py`
