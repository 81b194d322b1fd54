"""Train LoRA on a packed model, save the adapter, merge it and generate. It needs peft.

By default a tiny random gpt-oss learns one sentence, which takes seconds on a CPU.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / folder) for folder in ("tools", "torch-ext")]

import peft  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

import build  # noqa: E402

build.write_source_ops()

import mxfp4_gemm as mx  # noqa: E402

SENTENCE = "Four bits are enough to learn this."
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPT_TOKENS, MOST_TOKENS, MOST_NEW_TOKENS = 4, 2048, 64
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_local_experts": 8, "vocab_size": 384}


def save_tiny_model(folder: Path) -> str:
    config = transformers.GptOssConfig.from_dict(TINY | {"num_attention_heads": 8, "initializer_range": 0.1})
    mx.quantize_model(transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16")).save_pretrained(folder)
    return str(folder.resolve())


def generate(model: Any, tokenizer: Any, tokens: list[int]) -> str:
    """Continues the start of an example, to its length."""
    prompt = torch.tensor([tokens[:PROMPT_TOKENS]], device=DEVICE)
    count = min(max(len(tokens) - PROMPT_TOKENS, 1), MOST_NEW_TOKENS)
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False)
    return tokenizer.decode(output[0], skip_special_tokens=True)


def train(model: Any, examples: list[list[int]], steps: int, rate: float, output: Path) -> Any:
    # "all-linear" includes the experts of most mixtures, but not gpt-oss's.
    stacks = ["gate_up_proj", "down_proj"] if model.config.model_type == "gpt_oss" else None
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", target_parameters=stacks)
    options = transformers.TrainingArguments(
        str(output),
        max_steps=steps,
        learning_rate=rate,
        per_device_train_batch_size=1,
        gradient_checkpointing=DEVICE == "cuda",
        logging_steps=10,
        save_strategy="no",
    )
    data = [{"input_ids": torch.tensor(tokens), "labels": torch.tensor(tokens)} for tokens in examples]
    trainer = transformers.Trainer(peft.get_peft_model(model, adapters), options, train_dataset=data)
    trainer.train()
    trainer.save_model()
    return trainer.model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a new or empty folder, for the adapter and the merged model")
    parser.add_argument("--model", help="a name or a folder. The merge needs room for its weights in bf16")
    parser.add_argument("--text", type=Path, help="a UTF-8 file with an example on each line")
    parser.add_argument("--steps", type=int, default=60, help="of one example each")
    parser.add_argument("--rate", type=float, help="of learning (default: 2e-4, or 1e-2 for the tiny model)")
    arguments = parser.parse_args()
    if (output := arguments.output).exists() and (not output.is_dir() or any(output.iterdir())):
        parser.error(f"{output} exists and is not an empty folder")

    transformers.set_seed(0)
    try:
        text = arguments.text.read_text(encoding="utf-8-sig") if arguments.text else SENTENCE
        name = arguments.model
        tokenizer = transformers.AutoTokenizer.from_pretrained(name) if name else transformers.ByT5Tokenizer()
        lines = (tokenizer.encode(line)[:MOST_TOKENS] for line in text.splitlines() if line.strip())
        if not (examples := [tokens for tokens in lines if len(tokens) > 1]) or arguments.steps < 1:
            parser.error("--steps must be positive, and --text must have a line of two tokens or more")
        model = mx.from_pretrained(transformers, name or save_tiny_model(output / "base"), device_map=DEVICE)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    print(f"Before: {generate(model, tokenizer, examples[0])!r}")
    model = train(model, examples, arguments.steps, arguments.rate or (2e-4 if name else 1e-2), output / "adapter")
    print(f"With the adapter: {generate(model, tokenizer, examples[0])!r}")
    merged = model.merge_and_unload()
    merged.save_pretrained(output / "merged")
    tokenizer.save_pretrained(output / "merged")
    print(f"Merged: {generate(merged, tokenizer, examples[0])!r}")


if __name__ == "__main__":
    main()
