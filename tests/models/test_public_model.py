"""A trained model, quantised, against the same model holding the dequantised weights; and the scripts that use one."""

import json
import math
import re

import pytest
import torch

import mxfp4_gemm as mx
from model_kit import error, library, llama, quantised_twin, run_script

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The quick brown fox jumps over the lazy dog, and then it runs back home to sleep.\nIt wakes at dawn."


@pytest.fixture(scope="module")
def smol():
    """The model's folder."""
    library("transformers")
    import huggingface_hub as hub

    try:
        if not isinstance(hub.try_to_load_from_cache(NAME, "model.safetensors"), str):
            hub.get_hf_file_metadata(hub.hf_hub_url(NAME, "config.json"))  # offline, this fails without retrying
        files = "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"
        paths = [hub.hf_hub_download(NAME, file) for file in files]
    except Exception as failure:  # each HTTP client that huggingface_hub has used raises errors of its own
        pytest.skip(f"{NAME} can't be downloaded: {type(failure).__name__}")
    return paths[0].removesuffix("config.json")


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_the_logits_are_those_of_the_dequantised_model(smol, place, dtype):
    transformers = library("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(smol, dtype=dtype)
    tokens = transformers.AutoTokenizer.from_pretrained(smol)(TEXT, return_tensors="pt").input_ids
    unquantised, twin = model(tokens).logits, quantised_twin(model)[1]
    rounded = twin(tokens).logits
    exact = twin.float()(tokens).logits
    logits = mx.quantize_model(model.to(place))(tokens.to(place)).logits
    # As close as the dtype lets the dequantised model itself come, and far closer than the unquantised model.
    assert error(logits, exact) < 2 * error(rounded, exact) < error(unquantised, exact) / 4


def test_the_example(smol, tmp_path):
    result = run_script("examples/generate.py", smol, "--output", tmp_path / "model", "--tokens", 10)
    assert "Paris" in result.stdout and "Generating: 100%" in result.stderr
    state = library("safetensors.torch").load_file(tmp_path / "model" / "model.safetensors")
    assert len(mx.read_weights(state)) == 30 * 7
    assert "not an empty folder" in run_script("examples/generate.py", "--output", tmp_path, check=False).stderr


@torch.no_grad()
def test_perplexity(smol, tmp_path):
    tokenizer = library("transformers").AutoTokenizer.from_pretrained(smol)
    model = llama(vocab_size=len(tokenizer), initializer_range=0.1)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "text").write_text(TEXT, encoding="utf-16", newline="\r\n")
    output = run_script("benchmarks/perplexity.py", tmp_path, "--text", tmp_path / "text", "--window", 10).stdout
    printed = {name: float(value) for name, value in re.findall(r"^(\S+|W4A4, \S+) +([\d.]+)$", output, re.MULTILINE)}

    windows = tokenizer(TEXT, return_tensors="pt").input_ids.split(10, dim=1)
    for name, reference in (("bf16", model), ("weight-only", quantised_twin(model)[1])):
        total = sum(reference(window, labels=window).loss * (window.numel() - 1) for window in windows)
        expected = math.exp(total / sum(window.numel() - 1 for window in windows))
        assert printed[name] == pytest.approx(expected, rel=0.01)
    assert len(set(printed.values())) == 5


def test_the_decode_benchmark(tmp_path):
    library("transformers")
    sizes = "--hidden-size 64 --intermediate-size 96 --num-hidden-layers 10 --num-attention-heads 2 --vocab-size 96"
    options = f"{sizes} --num-key-value-heads 1 --tokens 8 --runs 1 --device cpu --backend aot_eager"
    run_script("benchmarks/decode.py", *options.split(), "--output", tmp_path)
    results = json.loads((tmp_path / "cpu-decode.json").read_text())
    assert results["memory_ratio"] == round(4.25 / 16, 4)
    assert [results[variant]["graphs_compiled"] for variant in ("bf16", "mxfp4")] == [3, 3]  # not one a layer
    assert results["mxfp4"]["logit_error"] < 0.02


def test_a_pipeline_on_a_model_that_is_quantised_from_its_name(smol):
    model = pytest.importorskip("mxfp4_transformers", exc_type=ImportError).from_pretrained(NAME)
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.num_parameters() == 134_515_008
    answer = library("transformers").pipeline("text-generation", model=model, tokenizer=smol)
    (result,) = answer(
        [{"role": "user", "content": "What is the capital of France?"}], max_new_tokens=10, do_sample=False
    )
    assert "Paris" in result["generated_text"][-1]["content"]
