"""engine.py JOB RESULT: runs the vLLM engine that a JSON file describes, and saves its tokens and logits."""

import gc
import json
import os
import sys
from pathlib import Path

import torch

ON_CPU = os.environ.get("VLLM_TARGET_DEVICE") == "cpu"
if ON_CPU:  # here, so that it happens in each worker too
    import cpu_ops

    cpu_ops.install()

if ON_CPU and os.environ.get("MXFP4_TEST_KINDS"):
    # On a CPU all weights of one shape are of one kind. This gives them Hopper's kinds, over plain bytes.
    from mxfp4_gemm import backends
    from mxfp4_gemm.formats import prepared

    def pack_with_hoppers_kind(data, scales, layout, pack=prepared.pack):
        *parts, plain = pack(data, scales, prepared.PLAIN)
        return *parts, pack(data, scales, layout)[2]._replace(layout=plain.layout)

    backends.layout_for, prepared.pack = lambda device: prepared.TILED, pack_with_hoppers_kind


class Probe:
    """vLLM mixes this into each worker."""

    def watch(self):
        self.logits, self.compiled = [], []
        self.get_model().logits_processor.register_forward_hook(lambda *seen: self.logits.append(seen[2]))
        if not ON_CPU:
            from triton import knobs

            knobs.runtime.jit_cache_hook = lambda **seen: self.compiled.append(seen["fn"].module + seen["repr"])

    def refusal(self, path):
        """The message with which this rank refuses to reload."""
        try:
            self.reload_weights(weights_path=path)
        except (RuntimeError, ValueError) as error:
            return str(error)

    def take_logits(self):
        logits, self.logits = [each.float().tolist() for each in self.logits if each is not None], []
        return logits

    def report(self):
        """Our kernels that were compiled after start-up. Then the shapes of packed weights that are no parameter."""
        ours = [each for each in self.compiled if each.startswith("mxfp4_gemm")]
        gc.collect()
        held = [each for each in gc.get_objects() if type(each) is torch.Tensor or type(each) is torch.nn.Parameter]
        parameters = {each.untyped_storage().data_ptr() for each in self.get_model().parameters()}
        packed = [each for each in held if each.dtype == torch.uint8 and each.dim() > 1 and not each.is_meta]
        return ours, [tuple(each.shape) for each in packed if each.untyped_storage().data_ptr() not in parameters]


def generate(engine, prompts, tokens):
    """One prompt at a time: its new tokens, and the logits that chose each."""
    from vllm import SamplingParams

    for prompt in prompts:
        choices = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        (result,) = engine.generate({"prompt_token_ids": prompt}, choices, use_tqdm=False)
        logits = [step[-1] for step in engine.collective_rpc("take_logits")[0]]
        yield {"tokens": prompt + list(result.outputs[0].token_ids), "logits": logits[-tokens:]}


def first_logits_of_a_batch(engine, prompts):
    from vllm import SamplingParams

    choices = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
    engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], choices, use_tqdm=False)
    return [row for step in engine.collective_rpc("take_logits")[0] for row in step]


def run(job):
    from vllm import LLM

    options = dict(skip_tokenizer_init=True, enable_prefix_caching=False, worker_extension_cls="engine.Probe")
    options |= dict(max_model_len=job["max_tokens"], max_num_batched_tokens=job["max_tokens"], max_num_seqs=8)
    options |= dict(kv_cache_memory_bytes=1 << 26, gpu_memory_utilization=0.02, enforce_eager=True)
    if ON_CPU:
        options |= dict(compilation_config={"custom_ops": ["none"]})
    else:  # these need no library beyond torch and Triton
        warmups = ("enable_jit_warmup", "enable_cutedsl_warmup", "enable_flashinfer_autotune")
        options |= dict(attention_backend="TRITON_ATTN", kernel_config=dict.fromkeys(warmups, False))
    engine = LLM(job["model"], **options | job["options"])
    engine.collective_rpc("watch")
    result = {"first": list(generate(engine, job["prompts"], job["tokens"]))}
    result["batch"] = first_logits_of_a_batch(engine, job["prompts"])
    for length in job["lengths"]:
        list(generate(engine, [[3] * length], 1))
    if job["refused"]:
        result["refusals"] = [engine.collective_rpc("refusal", args=(path,)) for path in job["refused"]]
        result["kept"] = list(generate(engine, job["prompts"], job["tokens"]))
    if job["reload"]:
        engine.collective_rpc("reload_weights", kwargs={"weights_path": job["reload"]})
        result["reloaded"] = list(generate(engine, job["prompts"], job["tokens"]))
    result["compiled"], result["strays"] = engine.collective_rpc("report")[0]
    return result


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(run(json.loads(Path(sys.argv[1]).read_text()))))
