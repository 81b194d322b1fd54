"""aiter's `fused_moe` and the shuffles of its stacks."""

import enum

import pytest
import torch

import aiter_calls
import expert_layers as layers
import mxfp4_gemm as mx
import oracle
from aiter_calls import ACT, BF16, FP4, FP8, FP16, assert_layer, both_gate_modes, call, every_product, marked, stacks

LAYER = layers.layer(experts=3, hidden=128, inner=64)
ROUTED = X, IDS, WEIGHTS = layers.routed(LAYER, 7, 2)
GPT_OSS = {"alpha": 1.702, "beta": 1.0, "limit": 7.0}


@both_gate_modes
@every_product
@pytest.mark.parametrize("tokens, dtype, gate", [(1, BF16, "swiglu"), (21, FP16, "situ"), (300, BF16, "silu")])
def test_each_layout_and_product(backend, gate_mode, quant_dtype_a, tokens, dtype, gate):
    aiter_calls.check_layer(backend.device, gate_mode, gate, quant_dtype_a, tokens, dtype)


@both_gate_modes
@pytest.mark.parametrize("tokens, top_k, hidden, inner", [(2, 2, 4096, 64), (9, 4, 1024, 1088), (90, 4, 1024, 512)])
def test_longer_sums(backend, gate_mode, tokens, top_k, hidden, inner):
    sizes = {"experts": 4, "hidden": hidden, "inner": inner, "biases": gate_mode == "interleave"}
    aiter_calls.check_layer(backend.device, gate_mode, "clamped", BF16, tokens, top_k=top_k, **sizes)


def test_gelu(backend):
    aiter_calls.check_layer(backend.device, "separated", "gelu", BF16, 5)


@pytest.mark.parametrize("activation, name", [(ACT.Silu, "silu"), (ACT.Gelu, "gelu")])
def test_experts_without_a_gate(backend, activation, name):
    arguments = LAYER | {"gate_up": [part[:, :64] for part in LAYER["gate_up"]]}
    arguments["gate_up_bias"] = LAYER["gate_up_bias"][:, :64]
    y = call(stacks(arguments, device=backend.device), *ROUTED, activation=activation)
    assert_layer(y, arguments, *ROUTED, True, activation=name, gated=False)


@pytest.mark.parametrize(
    "activation, gate_mode, gate, few, many",
    [
        (ACT.Silu, "separated", {}, True, True),
        (ACT.Silu, "interleave", {}, False, "fp8"),
        (ACT.Swiglu, "separated", GPT_OSS, False, True),
        (ACT.Swiglu, "interleave", GPT_OSS, False, "fp8"),
        (ACT.Situv2, "interleave", {"activation": "situ", "limit": 1.0}, False, False),
    ],
)
def test_the_defaults_are_aiters(activation, gate_mode, gate, few, many):
    """Its product changes at 256 tokens. x is large enough for the limit of 7 to act."""
    for tokens, product in (255, few), (256, many):
        x, ids, weights = layers.routed(LAYER, tokens, 2)
        y = call(stacks(LAYER, gate_mode), 8 * x, ids, weights, activation=activation, swiglu_limit=0.0)
        assert_layer(y, LAYER, 8 * x, ids, weights, product, **gate)


def test_an_expert_mask_and_a_count_of_tokens(backend):
    """The mask ends as vLLM's does, with a shared expert and a zero for ids that are nobody's."""
    x, ids, weights = layers.routed(LAYER, 20, 3, among=9)
    x[13:], mask = torch.nan, torch.tensor([0, 0, 1, 0, 1, 0, 1, 0], dtype=torch.int32)
    options = {"expert_mask": mask, "num_local_tokens": torch.tensor([13], dtype=torch.int32)}
    y = call(stacks(LAYER, device=backend.device), x, ids, weights, **options)
    expert_map = torch.tensor([-1, -1, 0, -1, 1, -1, 2])
    assert_layer(y[:13], LAYER, x[:13], ids[:13], weights[:13], True, expert_map=expert_map)
    assert y[:13].any() and not y[13:].any()


@pytest.mark.parametrize("rounding", ["even", "ceil"])
def test_tokens_that_arrive_quantised_keep_their_values(backend, rounding):
    data, scales = oracle.quantize(X, rounding)
    options = {"a1_scale": scales.view(torch.float8_e8m0fnu), "dtype": torch.float32}
    y = call(stacks(LAYER, device=backend.device), data.view(FP4), IDS, WEIGHTS, **options)
    assert y.dtype == torch.float32
    assert_layer(y, LAYER, oracle.dequantize(data, scales).bfloat16(), IDS, WEIGHTS, True)


def test_the_routers_weight_may_go_before_the_first_product(backend):
    ids, weights = IDS[:, :1], 2.0 ** -torch.arange(7.0)[:, None]
    y = call(stacks(LAYER, device=backend.device), X, ids, weights, doweight_stage1=True)
    assert_layer(y, LAYER, X * weights.bfloat16(), ids, torch.ones(7, 1), True)


def test_no_tokens(backend):
    assert call(stacks(LAYER, device=backend.device), X[:0], IDS[:0], WEIGHTS[:0]).shape == (0, 128)


def test_hints_and_other_enums_change_nothing():
    """aiter's are classes of pybind11, and no kind of `Enum`. vLLM doubles the padding of some layers."""
    expected = call(stacks(LAYER), *ROUTED, activation=ACT.Gelu)
    theirs = {
        "activation": type("ActivationType", (), {"value": 1})(),
        "quant_type": type("QuantType", (), {"value": 3})(),
        "gate_mode": enum.Enum("GateMode", {"SEPARATED": "separated"}, type=str).SEPARATED,
    }
    hints = dict(hidden_pad=64, intermediate_pad=128, block_size_M=32, splitk=2, moe_sorting_dispatch_policy=1)
    assert torch.equal(call(stacks(LAYER), *ROUTED, **theirs, **hints), expected)
    assert (mx.QuantType(3), ACT(2)) == (mx.QuantType.per_1x32, ACT.Swiglu)


@both_gate_modes
def test_the_shuffles_write_aiters_bytes(backend, gate_mode):
    arguments, interleaves = layers.layer(experts=3, hidden=320, inner=192), gate_mode == "interleave"
    for name, gate_up in ("gate_up", interleaves), ("down", False):
        data, scales = (aiter_calls.in_runs(part) if gate_up else part for part in arguments[name])
        expected = oracle.shuffle_weight(data.flatten(0, 1)), oracle.shuffle_scales(scales.flatten(0, 1), 32)
        data, scales = backend.put(*arguments[name])
        data, scales = data.view(FP4), scales.flatten(0, 1).view(torch.float8_e8m0fnu)
        flags = {"is_guinterleave": True, "gate_up": gate_up}
        for pair in (
            (mx.shuffle_weight_a16w4(data, 16, gate_up), mx.shuffle_scale_a16w4(scales, 3, gate_up)),
            (mx.shuffle_weight(data, **flags), mx.shuffle_scale(scales, 3, **flags)),
        ):
            assert (pair[0].shape, pair[0].dtype, pair[1].dtype) == (data.shape, data.dtype, scales.dtype)
            found = pair[0].view(torch.uint8).flatten(0, 1), pair[1].view(torch.uint8)
            assert all(torch.equal(ours.cpu(), theirs) for ours, theirs in zip(found, expected, strict=True))
    plain = mx.shuffle_scale(scales, 3, False, True).view(torch.uint8).cpu()
    assert torch.equal(plain, oracle.shuffle_scales(arguments["down"][1].flatten(0, 1)))


def shuffled_here(gate_up, down, interleaves):
    return {
        "w1": mx.shuffle_weight_a16w4(gate_up[0], 16, interleaves),
        "w1_scale": mx.shuffle_scale_a16w4(gate_up[1].flatten(0, 1), 3, interleaves),
        "w2": mx.shuffle_weight(down[0]),
        "w2_scale": mx.e8m0_shuffle(down[1].flatten(0, 1)).view(2, 256, -1),
    }


@both_gate_modes
def test_the_shuffles_marks_say_which_gate_mode_is_right(gate_mode):
    keywords = stacks(LAYER, gate_mode)
    right, wrong = (
        shuffled_here(LAYER["gate_up"], LAYER["down"], gate_mode == each) for each in ("interleave", "separated")
    )
    assert torch.equal(call(keywords | right, *ROUTED), call(keywords, *ROUTED))
    for name in "w1", "w1_scale":
        with pytest.raises(ValueError, match=f"^{name} was shuffled with"):
            call(keywords | {name: wrong[name]}, *ROUTED)


def test_weights_that_are_rewritten_in_place_are_followed(backend):
    """Through `data`, which no version counter sees."""
    keywords = stacks(LAYER, device=backend.device)
    other = {name: [part.flip(0) for part in LAYER[name]] for name in ("gate_up", "down")}
    call(keywords, *ROUTED)
    for name, tensor in stacks(other, device=backend.device).items():
        if name.startswith("w"):
            keywords[name].data.view(torch.uint8).copy_(tensor.view(torch.uint8))
    assert_layer(call(keywords, *ROUTED), LAYER | other, *ROUTED, True)


def test_a_captured_graph_follows_the_routing_and_the_weights(gpu):
    keywords, (x, ids, weights) = stacks(LAYER, "interleave", gpu.device), gpu.put(X, IDS.int(), WEIGHTS)
    mask, count = gpu.put(torch.ones(3, dtype=torch.int32), torch.tensor([7], dtype=torch.int32))
    options, graph = {"expert_mask": mask, "num_local_tokens": count}, torch.cuda.CUDAGraph()
    call(keywords, x, ids, weights, **options)
    with torch.cuda.graph(graph):
        y = call(keywords, x, ids, weights, **options)
    ids.copy_(2 - ids), mask[:1].zero_(), count.fill_(5), keywords["w2"].view(torch.uint8).bitwise_xor_(0x88)
    graph.replay()
    changed = LAYER | {"down": (LAYER["down"][0] ^ 0x88, LAYER["down"][1])}
    expected_ids = torch.cat([2 - IDS[:5], torch.full((2, 2), -1)])
    assert_layer(y, changed, X, expected_ids, WEIGHTS, False, expert_map=torch.tensor([-1, 0, 1]))


def test_a_call_does_not_copy_the_weights(gpu):
    arguments = layers.layer(experts=64, hidden=1024, inner=512)
    keywords, routed = stacks(arguments, device=gpu.device), layers.routed(arguments, 4, 2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(keywords, *routed)
    assert torch.cuda.max_memory_allocated() - before < keywords["w2"].nbytes


def test_one_compiled_graph_serves_every_count_of_tokens_and_both_products(backend):
    torch.compiler.reset()
    keywords = stacks(LAYER, "interleave", backend.device)
    options = {"activation": ACT.Swiglu, "expert_mask": torch.tensor([1, 0, 1, 1, 0])}
    compiler = "aot_eager" if backend.name == "cpu" else "inductor"
    compiled = torch.compile(mx.fused_moe, backend=compiler, fullgraph=True, dynamic=True)
    torch.use_deterministic_algorithms(False)  # under which Inductor can't make an empty FP4 tensor
    for tokens, product in (9, False), (40, False), (300, "fp8"):
        routed = layers.routed(LAYER, tokens, 2, among=5)
        with torch.compiler.set_stance("default" if tokens == 9 else "fail_on_recompile"):
            y = call(keywords, *routed, compiled, **options)
        assert_layer(y, LAYER, *routed, product, expert_map=torch.tensor([0, -1, 1, 2]), **GPT_OSS)
    with pytest.raises(Exception, match="w2 is not marked"):
        call(keywords | {"w2": keywords["w2"].detach()}, *routed, compiled, **options)


def test_the_shuffles_compile_with_their_marks():
    torch.compiler.reset()
    shuffled = torch.compile(shuffled_here, backend="aot_eager", fullgraph=True)(LAYER["gate_up"], LAYER["down"], True)
    keywords = stacks(LAYER, "interleave")
    assert torch.equal(call(keywords | shuffled, *ROUTED), call(keywords, *ROUTED))


def test_backward_raises():
    y = call(stacks(LAYER), X.clone().requires_grad_(), IDS, WEIGHTS)
    with pytest.raises(NotImplementedError, match="no gradient"):
        y.sum().backward()


GOOD = stacks(LAYER)
W1, W2 = (GOOD[name].view(torch.uint8) for name in ("w1", "w2"))
UNGATED = {"w1": marked(W1[:, :64].contiguous()), "w1_scale": GOOD["w1_scale"][:256], "bias1": None}
REFUSED = [
    *(
        (name, {name: X})
        for name in ["a1_scale", "a2_scale", "shared_w1", "shared_w2", "shared_w1_scale", "shared_w2_scale"]
    ),
    *((name, {name: "1"}) for name in ["hidden_pad", "intermediate_pad", "block_size_M", "splitk", "swiglu_limit"]),
    ("stage2_scatter", {"stage2_scatter": object()}),
    ("shared_expert_id", {"shared_expert_id": 2}),
    ("quant_type is QuantType.No", {"quant_type": mx.QuantType.No}),
    ("quant_type is 3", {"quant_type": 3}),
    ("activation is QuantType.per_1x32", {"activation": mx.QuantType.per_1x32}),
    ("activation is ActivationType.No", {"activation": ACT.No}),
    ("activation is Swiglu", UNGATED | {"activation": ACT.Swiglu}),
    ("gate_mode", {"gate_mode": "mock_gate_only"}),
    ("gate_mode", UNGATED | {"gate_mode": "interleave"}),
    ("doweight_stage1", {"doweight_stage1": True}),
    ("swiglu_limit", {"swiglu_limit": -1.0}),
    ("swiglu_limit", {"swiglu_limit": torch.nan}),
    ("swiglu_limit", {"swiglu_limit": 7.0, "activation": ACT.Situv2}),
    ("beta", {"beta": 4.0}),
    ("linear_beta", {"linear_beta": 0.0, "activation": ACT.Situv2}),
    ("quant_dtype_a", {"quant_dtype_a": torch.int8}),
    ("dtype", {"dtype": FP8}),
    ("dtype", {"hidden_states": W1[0, :7], "a1_scale": W1[0, :7, :4]}),
    ("a1_scale", {"hidden_states": W1[0, :7], "dtype": BF16}),
    ("a1_scale", {"hidden_states": W1[0, :7], "a1_scale": W1[0, :7, :8], "dtype": BF16}),
    ("hidden_states' dtype", {"hidden_states": X.to(FP8)}),
    ("hidden_states has", {"hidden_states": X[:, :64]}),
    ("hidden_states has", {"hidden_states": X[None]}),
    ("w1 is not marked", {"w1": W1}),
    ("w2 is not marked", {"w2": torch.nn.Parameter(GOOD["w2"], requires_grad=False)}),
    ("w1's dtype", {"w1": marked(W1.view(FP8))}),
    ("w1 has shape", {"w1": marked(W1[:2]), "w1_scale": GOOD["w1_scale"][:256]}),
    ("w2 has shape", {"w2": marked(W2[..., :16].contiguous())}),
    ("w1 has strides", {"w1": marked(W1.mT.contiguous().mT)}),
    ("w1_scale is NoneType", {"w1_scale": None}),
    ("w1_scale's dtype", {"w1_scale": GOOD["w1_scale"].float()}),
    ("w2_scale has shape", {"w2_scale": LAYER["down"][1]}),
    ("w2_scale is on meta", {"w2_scale": GOOD["w2_scale"].to("meta")}),
    ("bias1 has", {"bias1": GOOD["bias1"][:, :64]}),
    ("bias2's dtype", {"bias2": GOOD["bias2"].int()}),
    ("topk_ids has", {"topk_ids": IDS[:6]}),
    ("topk_ids' dtype", {"topk_ids": WEIGHTS, "topk_weight": IDS}),
    ("topk_weight has", {"topk_weight": WEIGHTS[:, :1]}),
    ("expert_mask's dtype", {"expert_mask": torch.ones(3)}),
    ("expert_mask is on meta", {"expert_mask": torch.ones(3, dtype=torch.int32, device="meta")}),
    ("num_local_tokens has", {"num_local_tokens": IDS[0]}),
]


@pytest.mark.parametrize("start, changes", REFUSED, ids=[start for start, _ in REFUSED])
def test_an_error_names_its_argument(start, changes):
    with pytest.raises((TypeError, ValueError), match=f"^{start}"):
        mx.fused_moe(**GOOD | {"hidden_states": X, "topk_ids": IDS, "topk_weight": WEIGHTS} | changes)


@pytest.mark.parametrize(
    "start, shuffle",
    [
        ("NLane", lambda: mx.shuffle_weight_a16w4(W1, 32, True)),
        ("src has", lambda: mx.shuffle_weight_a16w4(W1[0], 16, True)),
        ("src has", lambda: mx.shuffle_weight_a16w4(W1[:, :48], 16, True)),
        ("src has", lambda: mx.shuffle_scale_a16w4(LAYER["down"][1], 3, False)),
        ("experts_cnt", lambda: mx.shuffle_scale_a16w4(W1[0], 8, True)),
        ("experts_cnt", lambda: mx.shuffle_scale(W1[0], is_guinterleave=True)),
    ],
)
def test_a_shuffles_error_names_its_argument(start, shuffle):
    with pytest.raises(ValueError, match=f"^{start}"):
        shuffle()
