"""The serving benchmark's checkpoints: published models' sizes, with random weights and MXFP4 experts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

# Each one's differences from transformers' default config.
MODELS: dict[str, dict[str, Any]] = {
    "gpt-oss-20b": dict(model_type="gpt_oss", num_hidden_layers=24, num_local_experts=32),
    "qwen3-30b-a3b": dict(
        model_type="qwen3_moe", num_hidden_layers=48, head_dim=128, rope_theta=1e6, norm_topk_prob=True
    ),
}
# Of two engines' first tokens. Random weights leave near ties in every router, so rounding alone changes many. In
# narrow models of these depths it left 0.3 and 0.8 of them, and wrong experts left none and 0.15.
LEAST_AGREEMENT = {"gpt-oss-20b": 0.1, "qwen3-30b-a3b": 0.4}
_BLOCK, _BLOCK_BYTES = 32, 16
_SCALES = 119, 121  # bytes, which give the weights a standard deviation near 0.02


def _packed(*shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = *shape[:-1], shape[-1] // _BLOCK
    data = torch.randint(256, (*blocks, _BLOCK_BYTES), dtype=torch.uint8)
    return data.cpu(), torch.randint(*_SCALES, blocks, dtype=torch.uint8).cpu()


def _experts(key: str, shape: torch.Size, is_gpt_oss: bool) -> Iterator[tuple[str, torch.Tensor]]:
    """gpt-oss keeps its stacks, which transformers has transposed. Other models store each matrix by itself."""
    if is_gpt_oss:
        yield from zip((f"{key}_blocks", f"{key}_scales"), _packed(shape[0], shape[2], shape[1]), strict=True)
        return
    owner, _, stack = key.rpartition(".")
    for name in (names := stack.removesuffix("_proj").split("_")):
        for expert, (data, scales) in enumerate(zip(*_packed(shape[0], shape[1] // len(names), shape[2]), strict=True)):
            yield f"{owner}.{expert}.{name}_proj.weight", data.flatten(1).clone()
            yield f"{owner}.{expert}.{name}_proj.weight_scale", scales.clone()


def write_model(sizes: dict[str, Any], folder: Path, device: str) -> None:
    """The embedding is large enough for each token to take its own route. The config is written last."""
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**sizes, dtype=torch.bfloat16)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    state: dict[str, torch.Tensor] = {}
    with torch.device(device):
        for key, tensor in model.state_dict().items():
            if key.endswith("_proj"):
                state.update(_experts(key, tensor.shape, config.model_type == "gpt_oss"))
            else:
                spread = 1 if "embed" in key else 0.01
                values = torch.ones(tensor.shape) if "norm" in key else torch.randn(tensor.shape) * spread
                state[key] = values.bfloat16().cpu()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(state, folder / "model.safetensors")
    # With this method, stock vLLM may choose any of its backends for the experts.
    config.architectures, config.quantization_config = [type(model).__name__], {"quant_method": "mxfp4"}
    config.save_pretrained(folder)
