"""For what no engine can run on a CPU: checks of a plugin's layers through its classes, and FP8 layers."""

import traceback

import torch

import oracle

EXPERTS, HIDDEN, INNER, TOKENS, TOP_K = 4, 64, 96, 6, 2


def faults(cases):
    """Each case's traceback, or None."""
    found = dict.fromkeys(cases)
    for name, case in cases.items():
        try:
            torch.manual_seed(0)
            with torch.no_grad():
                case()
        except Exception:
            found[name] = traceback.format_exc()
    return {"faults": found}


def load_experts(layer, gated=True):
    """Random weights, large enough to reach any limit, by the engine's own loader. Returns both stacks as floats."""
    shards = {"w1": ("w13", INNER, HIDDEN), "w3": ("w13", INNER, HIDDEN), "w2": ("w2", HIDDEN, INNER)}
    floats = {}
    for shard, (prefix, n, k) in shards.items():
        if gated or shard != "w3":
            data, exponents = oracle.quantize(torch.randn(EXPERTS, n, k, dtype=torch.float32))
            floats[shard] = oracle.dequantize(data, exponents).float()
            packed = f"{prefix}_weight" + "_packed" * hasattr(layer, "w2_weight_packed")
            for name, stack in (packed, data), (f"{prefix}_weight_scale", exponents.view(torch.float8_e8m0fnu)):
                for expert, matrix in enumerate(stack):
                    getattr(layer, name).weight_loader(getattr(layer, name), matrix, name, shard, expert)
    layer.quant_method.process_weights_after_loading(layer)
    down = floats.pop("w2")
    return torch.cat(list(floats.values()), dim=1), down


def fp8_linear(method, layer, x, bias=None):
    """In place of an engine's own kernel for block-scaled FP8 weights, which needs a GPU or AMX."""
    rows, columns = layer.weight.shape
    factors = layer.weight_scale_inv.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    return torch.nn.functional.linear(x, (layer.weight.float() * factors).to(x.dtype), bias)


def routed():
    weights, ids = torch.rand(TOKENS, EXPERTS, dtype=torch.float32).topk(TOP_K)
    return torch.randn(TOKENS, HIDDEN).bfloat16(), ids, weights


def assert_experts(y, stacks, activation, x, ids, weights):
    """`activation` is the engine's own, in plain torch."""
    hidden = activation(torch.einsum("th,tpnh->tpn", x.float(), stacks[0][ids]))
    expected = torch.einsum("tpn,tphn,tp->th", hidden, stacks[1][ids], weights)
    assert (y - expected).norm() < 0.01 * expected.norm()
