"""Runs the SGLang engine that each job describes on a CPU, and saves its tokens and log-probabilities."""

import importlib
import json
import time
from pathlib import Path

import forks
import sglang_cpu

sglang_cpu.install()


def generate(engine, prompts, tokens, vocabulary):
    """One prompt at a time: its new tokens, and the log-probabilities that chose each."""
    for prompt in prompts:
        choices = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        result = engine.generate(
            input_ids=prompt, sampling_params=choices, return_logprob=True, token_ids_logprob=list(range(vocabulary))
        )
        steps = result["meta_info"]["output_token_ids_logprobs"]
        yield {"tokens": prompt + result["output_ids"], "logprobs": [[each[0] for each in step] for step in steps]}


def check_classes_after_loading():
    from sglang.srt.model_loader.loader import DefaultModelLoader

    def postprocess(model, device, first=DefaultModelLoader.postprocess_weights):
        import sglang_classes

        first(model, device)
        Path("classes.json").write_text(json.dumps(sglang_classes.check(model)))

    DefaultModelLoader.postprocess_weights = staticmethod(postprocess)


def run(job):
    from sglang.srt.entrypoints.engine import Engine

    if "GptOss" in Path(job["model"], "config.json").read_text():
        sglang_cpu.supply_attention_with_sinks()
    if job["classes"]:
        check_classes_after_loading()
    options = dict(device="cpu", host="127.0.0.1", skip_tokenizer_init=True, log_level="info", disable_radix_cache=True)
    options |= dict(context_length=64, max_total_tokens=256, max_running_requests=4, chunked_prefill_size=64)
    options |= dict(attention_backend="torch_native", disable_overlap_schedule=True)
    engine = Engine(model_path=job["model"], **options | job["options"])
    asked = job["prompts"], job["tokens"], engine.tokenizer_manager.model_config.vocab_size
    try:
        if job["classes"]:
            return json.loads(Path("classes.json").read_text())
        result = {"first": list(generate(engine, *asked))}
        if job["reload"]:
            while not engine.flush_cache().success:  # until the last request has left
                time.sleep(0.1)
            succeeded, message, *_ = engine.update_weights_from_disk(job["reload"])
            assert succeeded, message
            result["reloaded"] = list(generate(engine, *asked))
        return result
    finally:
        engine.shutdown()


if __name__ == "__main__":
    import sglang.srt.entrypoints.engine  # noqa: F401

    for family in "llama", "gpt_oss", "qwen3_moe":
        importlib.import_module(f"sglang.srt.models.{family}")
    sglang_cpu.supply_fp8()
    forks.serve(run)
