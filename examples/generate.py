"""Quantise a Hugging Face language model to MXFP4, save it, load it again with no bf16 weights, and generate text.

It needs transformers. By default the layers are weight-only.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "tools"), str(ROOT / "torch-ext")]

import torch  # noqa: E402

import build  # noqa: E402

build.write_source_ops()

import mxfp4_gemm as mx  # noqa: E402

try:
    from safetensors.torch import load_file, save_model
    from tqdm import tqdm
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
except ImportError as error:
    sys.exit(f"This example needs {error.name}: pip install transformers")

WEIGHTS = "model.safetensors"


class Progress:
    """A streamer for `generate`, which hands it the prompt and then each new token."""

    def __init__(self, tokens: int) -> None:
        self.bar, self.started = tqdm(total=tokens, desc="Generating", unit="token"), False

    def put(self, tokens: torch.Tensor) -> None:
        self.bar.update(int(self.started))
        self.started = True

    def end(self) -> None:
        self.bar.total = self.bar.n  # the model may stop early
        self.bar.close()


def megabytes(model: Any) -> str:
    return f"{sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6:,.1f} MB"


def quantize_and_save(name: str, folder: Path, quantize_input: bool) -> None:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    except (OSError, ValueError) as error:
        sys.exit(f"Could not load {name}: {error}")
    print(f"Quantising {name}: {megabytes(model)} in bf16", flush=True)
    mx.quantize_model(model, quantize_input=quantize_input)

    folder.mkdir(parents=True, exist_ok=True)
    save_model(model, str(folder / WEIGHTS))  # which writes tied tensors once
    for part in (model.config, model.generation_config, tokenizer):
        part.save_pretrained(folder)
    print(f"Saved {megabytes(model)} to {folder}", flush=True)


def load(folder: Path, quantize_input: bool) -> Any:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    model.generation_config = GenerationConfig.from_pretrained(folder)
    state = load_file(folder / WEIGHTS, device="cuda" if torch.cuda.is_available() else "cpu")
    return mx.load_quantized(model, state, quantize_input=quantize_input).eval()


def generate(model: Any, tokenizer: Any, prompt: str, tokens: int) -> str:
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    output = model.generate(
        **inputs.to(model.device), max_new_tokens=tokens, do_sample=False, streamer=Progress(tokens)
    )
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--prompt", default="What is the capital of France?", help="what to answer or continue")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    parser.add_argument("--w4a4", action="store_true", help="quantise the layers' inputs too")
    parser.add_argument("--output", type=Path, help="a new or empty folder in which to keep the quantised model")
    arguments = parser.parse_args()
    if arguments.tokens < 1 or not arguments.prompt:
        parser.error("--tokens must be positive, and --prompt must not be empty")
    if (output := arguments.output) and output.exists() and (not output.is_dir() or any(output.iterdir())):
        parser.error(f"{output} exists and is not an empty folder")

    with tempfile.TemporaryDirectory() as scratch:
        folder = output or Path(scratch)
        quantize_and_save(arguments.model, folder, arguments.w4a4)
        model = load(folder, arguments.w4a4)
        print(f"Loaded it on {model.device}, {'W4A4' if arguments.w4a4 else 'weight-only'}", flush=True)
        text = generate(model, AutoTokenizer.from_pretrained(folder), arguments.prompt, arguments.tokens)
    print(f"\n{arguments.prompt}\n{text}")


if __name__ == "__main__":
    main()
