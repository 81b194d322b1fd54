"""Llama 4's block of experts. Its own `forward` gives every token to every expert, as zeros where it was not picked."""

from typing import Any

import torch
from torch import Tensor, nn

from ..nn.packed import PackedModule

EXPERTS = "Llama4TextExperts"
_BLOCK = "Llama4TextMoe"


class Llama4Moe(nn.Module):
    """What Llama 4's block becomes once its experts are packed. They take only the tokens that picked them."""

    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        all_scores, logits = self.router(x)
        scores, ids = all_scores.topk(self.top_k)
        # A score scales its expert's input, and not its result. So each pick is a token of its own.
        picks, ids = (x[:, None] * scores[..., None]).flatten(0, 1), ids.reshape(-1, 1)
        rows = self.experts(picks, ids, torch.ones_like(ids, dtype=torch.float32))
        routed = rows if self.top_k == 1 else rows.view(*scores.shape, self.hidden_dim).sum(1)
        return self.shared_expert(x) + routed, logits


def _is_packed(block: Any) -> bool:
    return any(isinstance(module, PackedModule) for module in block.experts.modules())


def adapt_blocks(model: nn.Module) -> None:
    for block in model.modules():
        if isinstance(block, Llama4Moe) and not _is_packed(block):
            block.__class__ = vars(block).pop("_float_class")
        elif type(block).__name__ == _BLOCK and _is_packed(block):
            vars(block)["_float_class"] = type(block)
            block.__class__ = Llama4Moe
