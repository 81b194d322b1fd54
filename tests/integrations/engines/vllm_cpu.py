"""Plain torch for the CPU operations that vLLM's wheel, which is built for GPUs, lacks. It only decodes greedily."""

import itertools
from types import SimpleNamespace

import torch
import torch.nn.functional as F


def _runs(requests, starts):
    """Each request of a step, and the rows of its tokens."""
    return zip(requests.tolist(), itertools.starmap(range, itertools.pairwise(starts.tolist())), strict=False)


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    for row, slot in enumerate(slots[: len(key)].tolist()):
        if slot >= 0:
            page, place = divmod(slot, key_cache.shape[2])
            key_cache[page, :, place], value_cache[page, :, place] = key[row], value[row]


def cpu_attention_with_kv_cache(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **options):
    """One token at a time. A sink is a key with a score and no value."""
    window, sinks = options["sliding_window"], options["s_aux"]
    for request, rows in _runs(torch.arange(len(seq_lens)), query_start_loc):
        pages = options["block_table"][request, : -(-int(seq_lens[request]) // key_cache.shape[2])].long()
        keys, values = (torch.cat(cache[pages].unbind(), dim=1).float() for cache in (key_cache, value_cache))
        for end, row in enumerate(rows, start=int(seq_lens[request]) - len(rows) + 1):
            seen = slice(max(end - window, 0) if window > 0 else 0, end)
            scores = query[row].float().unflatten(0, (len(keys), -1)) @ keys[:, seen].mT * options["scale"]
            scores = F.pad(scores, (0, 1), value=-torch.inf)
            if sinks is not None:
                scores[..., -1] = sinks.view(scores.shape[:2])
            output[row] = (scores.softmax(-1)[..., :-1] @ values[:, seen]).flatten(0, 1)


def cpu_attn_get_scheduler_metadata(**_):
    return None


def prepare_prefill_inputs_cpu(input_ids, next_ids, requests, starts, all_ids, prompt_lengths, computed):
    for request, rows in _runs(requests, starts):
        if (first := int(computed[request])) < prompt_lengths[request]:
            input_ids[rows] = all_ids[request, first:][: len(rows)].to(input_ids.dtype)


def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths[len(requests) :] = 0
    for index, (request, rows) in enumerate(_runs(requests, starts)):
        first = int(computed[request])
        positions[rows], lengths[index] = torch.arange(first, first + len(rows)), first + len(rows)


def combine_sampled_and_draft_tokens_cpu(input_ids, requests, sampled, starts, lengths, prompt_lengths, *_):
    runs = list(_runs(requests, starts))
    for length, (request, rows) in zip(lengths.tolist(), runs, strict=False):
        if length > prompt_lengths[request]:
            input_ids[rows[-1]] = int(sampled[request])
    return torch.tensor([rows[-1] for _, rows in runs])


def post_update_cpu(requests, computed, last, counts, sampled, how_many, rejected, starts, all_ids, lengths):
    for index, (request, rows) in enumerate(_runs(requests, starts)):
        computed[request] += len(rows)
        for token in sampled[index, : how_many[index]].tolist():
            all_ids[request, lengths[request]] = last[request] = token
            lengths[request] += 1


def gather_block_table_cpu(table, out, requests, counts, height):
    out[:height] = F.pad(table[requests.long()], (0, 0, 0, height - len(requests)))


def compute_slot_mapping_cpu(table, slots, requests, starts, positions, page_size, enabled, padding):
    slots[:] = padding
    for request, rows in _runs(requests, starts):
        for row in rows if enabled else ():
            page, place = divmod(int(positions[row]), page_size)
            slots[row] = table[request, page] * page_size + place


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


def supply_fp8():
    import cases
    from vllm.model_executor.layers.quantization import fp8

    fp8.init_fp8_linear_kernel = lambda **_: SimpleNamespace(input_quant_key=lambda: None)
    fp8.Fp8LinearMethod.process_weights_after_loading = lambda method, layer: None
    fp8.Fp8LinearMethod.apply = cases.fp8_linear


def supply_experts_lora():
    """vLLM's wrapper for GPUs chooses the arguments. These two stand in for its kernels that sort and that multiply."""
    from vllm.lora.layers import utils
    from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
    from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU

    def sort(wrapper, ids, tokens, block, experts, slots, enabled, expert_map, **_):
        return wrapper.token_lora_indices[:tokens], None, ids if expert_map is None else expert_map[ids], None

    def multiply(wrapper, y, x, a, b, weights, _, ids, padded, rank, top_k, shrink, expand, on, is_down=False, **named):
        assert y.shape[:2] == weights.shape == ids.shape and len(x) == (ids.numel() if is_down else len(ids))
        for token, pick in itertools.product(range(len(ids)), range(top_k)):
            slot, expert = named["token_lora_mapping"][token], ids[token, pick]
            if slot >= 0 and expert >= 0 and on[slot]:
                row = x[token * top_k + pick] * weights[token, pick] if is_down else x[token]
                parts = [up[slot, expert] @ (down[slot, expert] @ row) for down, up in zip(a, b, strict=True)]
                y[token, pick] += torch.cat(parts)

    utils.try_get_optimal_moe_lora_config = lambda **_: {}  # which asks the GPU
    PunicaWrapperCPU.add_lora_w13 = PunicaWrapperGPU.add_lora_w13
    PunicaWrapperCPU.add_lora_w2 = PunicaWrapperGPU.add_lora_w2
    PunicaWrapperCPU.moe_lora_align_block_size, PunicaWrapperCPU.add_lora_fused_moe = sort, multiply


def install():
    torch.cpu._is_amx_tile_supported = lambda: False  # with AMX, vLLM packs float weights by an op that the wheel lacks
    from vllm import _cpu_ops
    from vllm.platforms import CpuArchEnum, current_platform

    # For x86 vLLM wants Triton's CPU backend too.
    type(current_platform).get_cpu_architecture = staticmethod(lambda: CpuArchEnum.OTHER)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    vars(_cpu_ops).update({name: value for name, value in globals().items() if "cpu" in name})
