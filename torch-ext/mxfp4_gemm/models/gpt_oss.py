"""The module that transformers' `KernelConfig` builds in place of gpt-oss's experts, for `layers.MXFP4Experts`."""

from typing import Any

import torch
from torch import nn

from ..formats.mxfp4 import BLOCK, BLOCK_BYTES


class MXFP4ExpertsLayout(nn.Module):
    """Its tensors are those of the published checkpoints, so transformers loads them as they are."""

    alpha, beta = 1.702, 1.0

    def __init__(self, config: Any) -> None:
        super().__init__()
        # transformers' own quantiser would take the tensors, and a float checkpoint, whose config has no such entry,
        # would leave them empty.
        if config.model_type != "gpt_oss" or getattr(config, "quantization_config", True) is not None:
            raise ValueError(
                "MXFP4Experts takes gpt-oss's MXFP4 checkpoints, with config=AutoConfig.from_pretrained(name, "
                "quantization_config=None). This package's from_pretrained opens any other"
            )
        experts, hidden, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
        self.limit = getattr(config, "swiglu_limit", 7.0)
        for name, n, k in ("gate_up_proj", 2 * inner, hidden), ("down_proj", hidden, inner):
            self.register_buffer(f"{name}_blocks", torch.empty(experts, n, k // BLOCK, BLOCK_BYTES, dtype=torch.uint8))
            self.register_buffer(f"{name}_scales", torch.empty(experts, n, k // BLOCK, dtype=torch.uint8))
            self.register_parameter(f"{name}_bias", nn.Parameter(torch.zeros(experts, n)))

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        raise RuntimeError("MXFP4Experts has not been swapped in; expected use_kernels=True, or a call of kernelize")
