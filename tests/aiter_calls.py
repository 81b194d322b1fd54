"""Operands that the oracle lays out as aiter does, and what every backend must make of them."""

import pytest
import torch

import calls
import expert_layers as layers
import mxfp4_gemm as mx
import oracle

BF16, FP16, FP8, FP4 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float4_e2m1fn_x2
PRODUCTS = {BF16: False, FP8: "fp8", FP4: True}
ACT = mx.ActivationType
# aiter's arguments for each gate, and the oracle's.
GATES = {
    "silu": ({}, {}),
    "clamped": ({"swiglu_limit": 1.5}, {"limit": 1.5}),
    "gelu": ({"activation": ACT.Gelu, "swiglu_limit": 0.0}, {"activation": "gelu"}),
    "swiglu": ({"activation": ACT.Swiglu, "swiglu_limit": 1.5}, {"alpha": 1.702, "beta": 1.0, "limit": 1.5}),
    "situ": (
        {"activation": ACT.Situv2, "beta": 0.75, "linear_beta": 2.0},
        {"activation": "situ", "limit": 0.75, "up_limit": 2.0},
    ),
}


def in_runs(stack):
    """(E, 2I, ...) with 16 of the gate's rows, then the same 16 of up's, and so on."""
    row = torch.arange(stack.shape[1])
    return stack[:, row // 32 * 16 + row % 16 + row // 16 % 2 * (len(row) // 2)]


def marked(tensor):
    tensor.is_shuffled = True
    return tensor


def stacks(arguments, gate_mode="separated", device="cpu"):
    """`fused_moe`'s keywords for a layer of `expert_layers`. The scales' padding is NaN."""
    keywords = {"quant_type": mx.QuantType.per_1x32, "gate_mode": gate_mode}
    for index, name in enumerate(("gate_up", "down"), 1):
        interleaves = (name, gate_mode) == ("gate_up", "interleave")
        data, scales = (in_runs(part) if interleaves else part for part in arguments[name])
        keywords[f"w{index}"] = marked(oracle.shuffle_weight(data.flatten(0, 1)).view(data.shape).to(device).view(FP4))
        scales = oracle.shuffle_scales(scales.flatten(0, 1), 32 if gate_mode == "interleave" else 256, fill=255)
        keywords[f"w{index}_scale"] = scales.to(device)
        if f"{name}_bias" in arguments:
            keywords[f"bias{index}"] = arguments[f"{name}_bias"].float().to(device)
    return keywords


def moved(value, device):
    """As bytes, since the tests have torch fill new tensors, which it can't do for FP4."""
    if not torch.is_tensor(value) or value.device == torch.device(device):
        return value
    return value.view(torch.uint8).to(device).view(value.dtype) if value.itemsize == 1 else value.to(device)


def call(keywords, x, ids, weights, function=mx.fused_moe, **options):
    given = {"hidden_states": x, "topk_ids": ids.int(), "topk_weight": weights} | options
    device = keywords["w1"].device
    return function(**keywords | {key: moved(value, device) for key, value in given.items()})


def assert_layer(y, arguments, x, ids, weights, product, **options):
    expected = oracle.experts(x, ids, weights, **arguments, quantize_input=product, input_rounding="rceil", **options)
    layers.assert_close(y, expected, product)


def check_layer(device, gate_mode, gate, quant_dtype_a, tokens, dtype=BF16, top_k=2, **sizes):
    """By default K is no multiple of 256 in either product, and I is no power of two."""
    arguments = layers.layer(**{"experts": 3, "hidden": 320, "inner": 192} | sizes)
    routed, (theirs, ours) = layers.routed(arguments, tokens, top_k, dtype), GATES[gate]
    y = call(stacks(arguments, gate_mode, device), *routed, quant_dtype_a=quant_dtype_a, **theirs)
    assert y.dtype == dtype
    assert_layer(y, arguments, *routed, PRODUCTS[quant_dtype_a], **ours)


def check_a8wfp4(device, m, n, k, dtype=FP8, place=lambda tensor: tensor, **options):
    """x has every finite value, and rows whose largest is small. One row's factor is 0, and one's is negative."""
    (_, data, scales), generator = calls.operands(m, n, k), torch.Generator().manual_seed(m)
    codes = torch.randint(256, (m, k), dtype=torch.uint8, generator=generator)
    codes[1::2] &= 0x8F
    x = codes.masked_fill(codes.view(dtype).float().isnan(), 1).view(dtype)
    factors = torch.rand(m, 1, generator=generator) + 0.5
    factors[2:4] *= torch.tensor([[0.0], [-1.0]])[: len(factors[2:4])]
    y = place(torch.full((m, n), torch.nan, device=device))
    x_there, data_there, *rest = (moved(tensor, device) for tensor in (x, data, factors, scales))
    assert mx.gemm_a8wfp4(x_there, data_there, y, *map(place, rest), **options) is y
    expected, magnitude = oracle.product(x.float(), data, scales, False)
    oracle.assert_close(y, expected * factors, magnitude * factors.abs())


both_gate_modes = pytest.mark.parametrize("gate_mode", ["separated", "interleave"])
every_product = pytest.mark.parametrize("quant_dtype_a", PRODUCTS, ids=["weight-only", "w4a8", "w4a4"])
