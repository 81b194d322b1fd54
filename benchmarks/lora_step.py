"""Times a LoRA step of gpt-oss-20b with random weights, packed and then in bf16, and takes its peak memory.

Attention and every expert have adapters, and activations are checkpointed. A step is forward, backward and AdamW.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import run  # which makes the package importable

# isort: split
import peft
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

import expert_workload
import mxfp4_gemm as mx
import report

Tensor = torch.Tensor
GPT_OSS_20B = {"num_hidden_layers": 24, "num_local_experts": 32}  # the rest is the config's default
_STACKS = "gate_up_proj", "down_proj"
_CHUNK = 512  # tokens


def packed_model(sizes: dict[str, int], device: torch.device) -> Any:
    """As the published checkpoint is: the experts in MXFP4, and the rest in bf16."""
    with torch.device("meta"):
        config = transformers.GptOssConfig.from_dict(sizes)
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="grouped_mm"
        )
    generator = torch.Generator(device).manual_seed(0)
    state: dict[str, Tensor] = {}
    for key, like in model.state_dict().items():
        if key.endswith(_STACKS):
            experts, k, n = like.shape
            data, scales = expert_workload.stack(experts, n, k, generator)
            state |= {f"{key}_blocks": data.view(*scales.shape, -1), f"{key}_scales": scales}
        else:
            mean = float(key.endswith("norm.weight"))
            state[key] = torch.empty_like(like, device=device).normal_(mean, 0.02, generator=generator)
    return mx.load_quantized(model, state)


def loss_in_chunks(model: Any, tokens: Tensor) -> Tensor:
    """The model's own loss holds three fp32 tensors of all the logits, which is 4.9 GB at 2,048 tokens."""
    base = model.get_base_model()

    def total(hidden: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(base.lm_head(hidden).float(), labels, reduction="sum")

    hidden, labels = base.model(tokens, use_cache=False).last_hidden_state[0, :-1], tokens[0, 1:]
    chunks = zip(hidden.split(_CHUNK), labels.split(_CHUNK), strict=True)
    return torch.stack([checkpoint(total, *chunk, use_reentrant=False) for chunk in chunks]).sum() / len(labels)


def own_loss(model: Any, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens, use_cache=False).loss


def measure(model: Any, loss_of: Callable[..., Tensor], tokens: Tensor, steps: int) -> tuple[dict[str, Any], Tensor]:
    """The figures, and the adapters' gradient. The learning rate is zero, so that every run has the same adapters."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, seconds = torch.optim.AdamW(trained, lr=0, fused=True), []
    if tokens.is_cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    for _ in range(1 + steps):  # the first compiles
        start = time.perf_counter()
        optimizer.zero_grad()
        (loss := loss_of(model, tokens)).backward()
        optimizer.step()
        value = loss.item()  # waits for the device
        seconds.append(time.perf_counter() - start)
    row = {"milliseconds": round(1e3 * statistics.median(seconds[-steps:]), 1), "loss": value}
    if tokens.is_cuda:
        row["peak_gb"] = round(torch.cuda.max_memory_allocated() / 1e9, 2)
        row["reserved_gb"] = round(torch.cuda.max_memory_reserved() / 1e9, 2)
    return row, torch.cat([parameter.grad.flatten() for parameter in trained]).cpu()


def table(results: dict[str, Any]) -> str:
    losses = {loss_in_chunks.__name__: f"in chunks of {_CHUNK} tokens", own_loss.__name__: "transformers' own"}
    lines = [
        [
            f"{row['weights']}, {losses[row['loss_by']]}",
            f"{row['milliseconds']:.0f}",
            f"{row.get('peak_gb', math.nan):.1f}",
        ]
        for row in results["rows"]
    ]
    return report.markdown(["Weights, loss", "A step, ms", "Peak, GB"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048, help="in the one sequence of a step")
    parser.add_argument("--rank", type=int, default=8, help="of the adapters")
    parser.add_argument("--steps", type=int, default=3, help="that are timed")
    parser.add_argument("--config", type=json.loads, default={}, help="JSON that changes the model's sizes")
    parser.add_argument("--output", type=Path, default=run.ROOT / "build" / "lora_step.json", help="the file to write")
    arguments = parser.parse_args()
    if min(arguments.tokens - 1, arguments.rank, arguments.steps) < 1:
        parser.error("--tokens must be at least 2, and --rank and --steps positive")
    if not (torch.cuda.is_available() or arguments.config):
        parser.exit(1, "The whole model needs a GPU, and torch sees none. Give --config a small one.\n")
    device, sizes = torch.device("cuda" if torch.cuda.is_available() else "cpu"), GPT_OSS_20B | arguments.config
    torch.manual_seed(0)
    base = packed_model(sizes, device)
    base.gradient_checkpointing_enable()
    adapters = peft.LoraConfig(r=arguments.rank, target_modules="all-linear", target_parameters=list(_STACKS))
    with device:
        model, tokens = peft.get_peft_model(base, adapters), torch.randint(base.vocab_size, (1, arguments.tokens))
    model.train()

    rows, gradients = [], {}
    for weights in "packed", "bf16":
        if weights == "bf16":
            mx.dequantize_model(base)
        for loss_of in loss_in_chunks, own_loss:
            row, gradients[weights] = measure(model, loss_of, tokens, arguments.steps)
            rows.append({"weights": weights, "loss_by": loss_of.__name__} | row)
            print(rows[-1], flush=True)
    # With random weights, one rounding sends tokens to other experts. This shows how far that alone moves a gradient.
    base.set_experts_implementation("eager")
    _, gradients["bf16, eager experts"] = measure(model, own_loss, tokens, steps=0)
    reference = gradients.pop("bf16").double()
    cosines = {
        name: round(F.cosine_similarity(each.double(), reference, 0).item(), 4) for name, each in gradients.items()
    }
    results = {
        "device": torch.cuda.get_device_name() if tokens.is_cuda else "CPU",
        "versions": run.versions() | {library.__name__: library.__version__ for library in (transformers, peft)},
        "config": sizes,
        "attention": base.config._attn_implementation,
        "tokens": arguments.tokens,
        "rank": arguments.rank,
        "parameters": base.num_parameters(),
        "trained": base.num_parameters(only_trainable=True),
        "rows": rows,
        "cosine_with_the_bf16_gradient": cosines,
    }
    print(table(results), f"The cosine with bf16's gradient: {cosines}", sep="\n")
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
