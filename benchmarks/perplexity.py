"""Measures a language model's perplexity in bf16, and with MXFP4 layers for each product.

The text is cut into windows that don't overlap, and every token but a window's first is scored.
"""

import argparse
import codecs
import hashlib
import math
import platform
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "tools"), str(ROOT / "torch-ext")]

import torch  # noqa: E402

import build  # noqa: E402

build.write_source_ops()

import mxfp4_gemm as mx  # noqa: E402
from mxfp4_gemm.formats.mxfp4 import ROUNDING_CARRY  # noqa: E402

# The options of `quantize_model`.
VARIANTS: dict[str, dict[str, Any] | None] = {
    "bf16": None,
    "weight-only": {},
    "W4A8": {"quantize_input": "fp8"},
    "W4A4": {"quantize_input": True},
    "W4A4, rotated": {"quantize_input": True, "rotation": 32},
}


def read_text(path: Path | None) -> tuple[str, str]:
    """A description of the text, and the text."""
    if path is None:
        return f"Python {platform.python_version()}'s help topics", "\n".join(topics[name] for name in sorted(topics))
    wide = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = path.read_text(encoding="utf-16" if wide else "utf-8-sig")
    if "\0" in text:
        raise UnicodeError("it holds NUL characters")
    return str(path), text


@torch.no_grad()
def perplexity(model: Any, windows: list[torch.Tensor], label: str) -> float:
    from tqdm import tqdm

    total = 0.0
    for window in tqdm(windows, desc=label, unit="window", leave=False):
        logits = model(window[None], use_cache=False).logits[0, :-1].float()
        total += float(torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum"))
    return math.exp(total / sum(len(window) - 1 for window in windows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file, in place of the help topics that ship with Python")
    parser.add_argument("--tokens", type=int, default=8192, help="how many to take from the text's start")
    parser.add_argument("--window", type=int, default=512, help="tokens in a window")
    parser.add_argument("--rounding", choices=ROUNDING_CARRY, default="even", help="of the weights' scales")
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.window) < 2:
        parser.error("--tokens and --window must be at least 2")
    try:
        source, text = read_text(arguments.text)
    except (OSError, UnicodeError) as error:
        parser.error(f"can't read {arguments.text} as UTF-8 text: {error}")
    try:
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        config, tokenizer = AutoConfig.from_pretrained(arguments.model), AutoTokenizer.from_pretrained(arguments.model)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"Could not load {arguments.model}: {error}")
    if arguments.window > (context := getattr(config, "max_position_embeddings", math.inf)):
        parser.error(f"--window is {arguments.window}; the model takes at most {context}")
    tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids[: arguments.tokens]
    if len(tokens) < 2:
        parser.error(f"{source} holds {len(tokens)} tokens; expected at least 2")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    windows = [window for window in torch.tensor(tokens, device=device).split(arguments.window) if len(window) > 1]
    digest = hashlib.sha256(tokenizer.decode(tokens).encode()).hexdigest()[:12]
    print(f"{arguments.model} on {device}")
    print(f"{len(tokens)} tokens of {source} (SHA-256 {digest}), in windows of {arguments.window}", flush=True)
    for label, options in VARIANTS.items():
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(device)
        if options is not None:
            mx.quantize_model(model, rounding=arguments.rounding, **options)
        print(f"{label:14}{perplexity(model, windows, label):8.2f}", flush=True)
        del model


if __name__ == "__main__":
    main()
