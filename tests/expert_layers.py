"""Layers of experts and routings, and what every backend must make of them.

A check takes `run(arguments, x, ids, weights, **options)`, which builds `Experts(**arguments)` on a backend, calls it
and returns the result on the CPU.
"""

import math

import pytest
import torch

import oracle

BF16, FP16 = torch.bfloat16, torch.float16
GPT_OSS = {"interleaved": True, "alpha": 1.702, "beta": 1.0, "limit": 1.5}
KIMI, STEP = {"activation": "situ", "limit": 1.0, "up_limit": 2.5}, {"activation": "swiglu_step", "limit": 0.75}
NEMOTRON = {"activation": "relu2", "gated": False}
# Of a row's norm, and of the whole result's. A hidden value whose sum lies near a tie may round the other way, which
# quantising magnifies: a step of e4m3 is up to an eighth, and one value may be most of its row. Leaving out the
# quantising would cost the whole 0.045 with FP8, and 0.2 with MXFP4.
TOLERANCE = {False: (0.004, 0.003), "fp8": (0.08, 0.012), True: (0.05, 0.015)}


def layer(experts=5, hidden=352, inner=160, biases=True, **choices):
    """The arguments of `Experts`. Sums are about one, where the activations bend and the limit acts."""
    generator = torch.Generator().manual_seed(experts + hidden)

    def weight(n, k):
        data = torch.randint(256, (experts, n, k // 2), dtype=torch.uint8, generator=generator)
        least = 125 - k.bit_length() // 2
        return data, torch.randint(least, least + 2, (experts, n, k // 32), dtype=torch.uint8, generator=generator)

    first = 2 * inner if choices.get("gated", True) else inner
    arguments = {"gate_up": weight(first, hidden), "down": weight(hidden, inner)}
    for name, n in (("gate_up_bias", first), ("down_bias", hidden)) if biases else ():
        arguments[name] = (torch.randn(experts, n, generator=generator) / 2).bfloat16()
    return arguments | choices


def routed(arguments, tokens, top_k, dtype=BF16, among=None, seed=0):
    """x, ids and weights. A token may name an expert twice."""
    generator, (experts, hidden, _) = torch.Generator().manual_seed(tokens + seed), arguments["down"][0].shape
    ids = torch.randint(among or experts, (tokens, top_k), generator=generator)
    weights = torch.randn(tokens, top_k, generator=generator).softmax(1)
    return torch.randn(tokens, hidden, generator=generator).to(dtype), ids, weights


def assert_close(y, expected, quantize_input=False):
    y, expected = y.detach().cpu().double(), expected.detach()
    assert y.shape == expected.shape and torch.equal(y.isnan(), expected.isnan())
    errors, sizes = (y - expected).nan_to_num().norm(dim=-1), expected.nan_to_num().norm(dim=-1)
    assert (errors <= TOLERANCE[quantize_input][0] * sizes).all(), (errors / sizes).nan_to_num().max()
    assert errors.norm() <= TOLERANCE[quantize_input][1] * sizes.norm()


def agrees(run, arguments, x, ids, weights, **options):
    y = run(arguments, x, ids, weights, **options)
    assert y.dtype == x.dtype
    assert_close(y, oracle.experts(x, ids, weights, **arguments, **options), arguments.get("quantize_input", False))
    return y


def check_layer(run, tokens, top_k, dtype, choices):
    arguments = layer(**choices)
    agrees(run, arguments, *routed(arguments, tokens, top_k, dtype))


def check_routings(run, quantize_input, tokens):
    """Every token on one expert, and so empty experts; a repeated id; and ids that are nobody's, with any weight."""
    arguments = layer(quantize_input=quantize_input)
    x, ids, weights = routed(arguments, tokens, 2)
    agrees(run, arguments, x, torch.full_like(ids, 3), weights)
    assert not agrees(run, arguments, x, torch.full_like(ids, -1), weights).any()
    ids[:6, 0] = torch.tensor([-1, 5, -(2**63), 2**63 - 1, 2**32 + 1, -5])
    ids[0, 1], x[0], x[6], weights[:6, 0] = 64, torch.nan, torch.nan, torch.tensor([torch.nan, torch.inf] * 3)
    y = agrees(run, arguments, x, ids, weights)
    assert not y[0].any() and y.isnan().any(1).nonzero().tolist() == [[6]]


def check_a_broken_expert_reaches_only_its_tokens(run, tokens):
    """Even those that give it no weight, or two weights that cancel."""
    for name in "gate_up", "down":
        arguments = layer()
        arguments[name][1][4, :, 0] = 255
        x, ids, weights = routed(arguments, tokens, 2, among=4)
        ids[1, 0] = ids[2, 1] = ids[3, 0] = ids[4, :] = 4
        weights[2, 1], weights[3, 0], weights[4] = 0.0, -0.0, torch.tensor([1.0, -1.0])
        assert agrees(run, arguments, x, ids, weights).isnan().any(1).nonzero().flatten().tolist() == [1, 2, 3, 4]


def check_skewed_routing(run, tokens, experts):
    """The n-th expert is picked in proportion to 1/n, so last tiles have every height."""
    arguments = layer(experts=experts, hidden=64, inner=32)
    x, _, weights = routed(arguments, tokens, 8)
    odds, generator = 1 / torch.arange(1.0, experts + 1), torch.Generator().manual_seed(0)
    ids = torch.multinomial(odds, tokens * 8, replacement=True, generator=generator).view(tokens, 8) * 7 % experts
    y, expected = run(arguments, x, ids, weights), oracle.experts(x, ids, weights, **arguments)
    assert ((y - expected).norm(dim=1) < 0.01 * expected.norm(dim=1)).all()


def check_hidden_values(run, tokens, quantize_input, dtype):
    """Up copies x, the gate is 32, and down copies the hidden values, so the result shows how they were quantised."""
    ones, generator = torch.eye(64), torch.Generator().manual_seed(0)
    pairs = oracle.quantize(torch.cat([0 * ones, ones])), oracle.quantize(ones)
    gate_up, down = ([part[None] for part in pair] for pair in pairs)
    bias = torch.cat([torch.full((64,), 32.0), torch.randint(-64, 64, (64,), generator=generator) / 16])[None]
    arguments = dict(gate_up=gate_up, down=down, gate_up_bias=bias, quantize_input=quantize_input)
    x = (torch.randint(-64, 64, (tokens, 64), generator=generator) / 16).to(dtype)
    given = x, torch.zeros(tokens, 1, dtype=torch.int32), torch.ones(tokens, 1)
    assert torch.equal(run(arguments, *given), oracle.experts(*given, **arguments).to(dtype))


def check_soft_caps_at_every_size(run):
    """The sums are the bias, and down copies the hidden values. Small values must keep their relative precision."""
    sizes = torch.logspace(-16, 20, 31, base=2)
    values = torch.cat([sizes, -sizes, torch.tensor([0.0, 3e38])])
    gate_up, down = (
        [part.expand(64, -1, -1) for part in oracle.quantize(w)] for w in (torch.zeros(128, 64), torch.eye(64))
    )
    bias = torch.cat([values.expand(64, -1), values[:, None].expand(-1, 64)], 1)
    arguments = dict(gate_up=gate_up, down=down, gate_up_bias=bias, activation="situ", limit=4.0, up_limit=25.0)
    given = torch.zeros(64, 64, dtype=BF16), torch.arange(64)[:, None], torch.ones(64, 1)
    expected = oracle.experts(*given, **arguments)
    assert ((run(arguments, *given) - expected).abs() <= expected.abs() / 128 + 1e-18).all()


def check_expert_map(run, dtype, tokens):
    arguments = layer()
    x, ids, weights = routed(arguments, tokens, 6, among=18)
    expert_map = torch.tensor([-1, 4, -1, 0, 1, -1, 5, 2, -7, 3, 3, -1, 100, -1, -1, 0], dtype=dtype)
    ids[0, :2] = torch.tensor([-1, 2**31 - 1])
    agrees(run, arguments, x, ids.to(dtype), weights.bfloat16(), expert_map=expert_map)


def check_many_picks(run, tokens):
    """More than the routing kernel takes at a time, with most on one expert."""
    arguments = layer(experts=3, hidden=32, inner=32)
    x, ids, weights = routed(arguments, tokens, 8, among=200)
    ids[:, 1] = 1
    y, expected = run(arguments, x, ids, weights), oracle.experts(x, ids, weights, **arguments)
    assert ((y - expected).norm(dim=1) < 0.01 * expected.norm(dim=1)).all()


def check_fp16_does_not_overflow_on_the_way(run):
    arguments = layer(biases=False)
    arguments["down"] = arguments["down"][0], arguments["down"][1] + 20
    x, ids, weights = routed(arguments, 9, 2, FP16)
    assert oracle.experts(x, ids, torch.ones_like(weights), **arguments).abs().max() > 4 * 65504
    assert agrees(run, arguments, x, ids, weights / 4096).isfinite().all()


def check_batch_invariance(run, tokens, quantize_input):
    arguments = layer(hidden=1056, quantize_input=quantize_input, batch_invariant=True)
    arguments["gate_up"][1][:, :, ::3] -= 9  # so that sums round, and their order shows
    x, ids, weights = routed(arguments, tokens, 3)
    first = agrees(run, arguments, x[-1:], ids[-1:], weights[-1:])
    wide = [run(arguments, x[-m:], ids[-m:], weights[-m:], out=torch.empty(m, 1056))[-1:] for m in (1, 9, tokens)]
    assert all(torch.equal(row, wide[0]) for row in wide) and torch.equal(wide[0].bfloat16(), first)


def assert_gradients(call, module, arguments, x, ids, weights, **options):
    """Of x, the weights and both biases. `call` is `module`, perhaps compiled."""
    device, upstream = module.down_bias.device, torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    leaves = [tensor.to(device, copy=True).requires_grad_() for tensor in (x, weights)]
    placed = {name: value.to(device) for name, value in options.items()}
    y = call(leaves[0], ids.to(device), leaves[1], **placed)
    found = torch.autograd.grad(y, [*leaves, module.gate_up_bias, module.down_bias], upstream.to(y))
    exact = [each.double().requires_grad_() for each in (x, weights, arguments["gate_up_bias"], arguments["down_bias"])]
    changed = arguments | {"gate_up_bias": exact[2], "down_bias": exact[3], "dtype": x.dtype}
    expected = oracle.experts(exact[0], ids, exact[1], **changed, **options)
    for ours, theirs in zip(found, torch.autograd.grad(expected, exact, upstream.to(y.dtype).double()), strict=True):
        assert (ours.cpu() - theirs).norm() < (0.02 if arguments.get("quantize_input") else 0.01) * theirs.norm()


every_layer = pytest.mark.parametrize(
    "tokens, top_k, dtype, choices",
    [
        *((1, 4, BF16, {"quantize_input": product, **GPT_OSS}) for product in TOLERANCE),
        *((150, 6, BF16, {"quantize_input": product}) for product in TOLERANCE),
        *((21, 8, FP16, {"quantize_input": product, "biases": False}) for product in TOLERANCE),
        (40, 1, BF16, {"activation": "gelu", "limit": 1.0}),
        (40, 3, FP16, {"activation": "gelu_tanh", "beta": 0.5, "interleaved": True}),
        (40, 3, BF16, KIMI),
        (5, 3, FP16, {**KIMI, "up_limit": math.inf, "beta": 0.5}),
        (40, 3, BF16, STEP),
        (150, 6, BF16, {"quantize_input": "fp8", **NEMOTRON}),
        (40, 3, BF16, {"quantize_input": True, **NEMOTRON}),
        (5, 3, BF16, {"hidden": 8192, "inner": 96, **NEMOTRON}),
        (3, 2, BF16, {"hidden": 8192, "inner": 32, "experts": 2}),
        (1, 1, BF16, {"hidden": 64, "inner": 8192, "experts": 2, "quantize_input": True, "input_rounding": "floor"}),
        (9, 8, BF16, {"experts": 512, "hidden": 64, "inner": 32}),
        (7, 11, BF16, {"experts": 1}),
        (16, 16, FP16, {"experts": 1024, "hidden": 64, "inner": 32}),
        (2, 17, BF16, {"experts": 1025, "hidden": 64, "inner": 32}),
        (13, 4, BF16, {"experts": 40, "hidden": 1056, "inner": 800, **GPT_OSS}),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else str(value).split(".")[-1],
)
every_product = pytest.mark.parametrize("quantize_input", TOLERANCE)
