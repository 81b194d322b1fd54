"""The arguments of a call that are not tensors."""

from typing import NamedTuple

import torch

from ..formats.prepared import WeightKind
from .activations import Gate


class Options(NamedTuple):
    """Each op reads the fields that its schema names, and leaves the others at their defaults."""

    dtype: torch.dtype = torch.uint8  # of the result
    activation: str | None = None
    # Prepared weights:
    kind: WeightKind = WeightKind()
    quantize_input: bool | str = False
    rounding: str = "even"  # of whatever is quantised to MXFP4
    batch_invariant: bool = False
    # A layer of experts, which has `alpha` and `beta` too:
    down_kind: WeightKind = WeightKind()
    interleaved: bool = False
    limit: float | None = None
    up_limit: float | None = None
    gated: bool = True
    # `fused_moe`:
    gate_mode: str = ""
    quantize_from: int = 0  # fewer tokens are weight-only
    # aiter's GEMMs:
    form: str = ""  # a key of `ops.gemm.FORMS`
    config: tuple[int, ...] = ()  # as `hints.encode` gives it
    skip_reduce: bool = False
    accumulate: bool = False
    alpha: float = 1.0
    beta: float = 1.0
    transpose_bm: bool = False
    shuffle: bool = False  # `quantize`'s scales

    @property
    def gate(self) -> Gate:
        return Gate(**{name: getattr(self, name) for name in Gate._fields})
