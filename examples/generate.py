"""Open an MXFP4 checkpoint, or quantise a float one as it loads, and generate text. It needs transformers."""

import argparse
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / folder) for folder in ("tools", "torch-ext", "integrations")]

import torch  # noqa: E402

import build  # noqa: E402

build.write_source_ops()

try:
    import mxfp4_transformers
except ImportError as error:
    sys.exit(str(error))
from tqdm import tqdm  # noqa: E402
from transformers import AutoTokenizer  # noqa: E402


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

    try:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = mxfp4_transformers.from_pretrained(
            arguments.model,
            quantize_input=arguments.w4a4 or None,
            dtype=torch.bfloat16,
            device_map="cuda" if torch.cuda.is_available() else "cpu",
        )
        print(f"Loaded {arguments.model} on {model.device}: {megabytes(model)}", flush=True)
        if output:
            model.save_pretrained(output)
            tokenizer.save_pretrained(output)
            print(f"Saved it to {output}", flush=True)
    except (OSError, ValueError) as error:
        sys.exit(f"{arguments.model}: {error}")
    text = generate(model, tokenizer, arguments.prompt, arguments.tokens)
    print(f"\n{arguments.prompt}\n{text}")


if __name__ == "__main__":
    main()
