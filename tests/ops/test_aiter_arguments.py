"""Calls that are written for aiter's signatures bind, and mean the same here."""

import inspect

import pytest
import torch

import aiter_calls
import calls
import mxfp4_gemm as mx
import oracle

# aiter's parameters, in its order, with the defaults of those that have one.
BF16 = {"dtype": torch.bfloat16}
OUTPUT = BF16 | {"y": None, "config": None}
SIGNATURES = {
    "gemm_a16wfp4": ("x w w_scales", {"atomic_add": False} | OUTPUT),
    "gemm_a16wfp4_preshuffle": ("x w w_scales", {"prequant": True} | OUTPUT | {"skip_reduce": False}),
    "gemm_afp4wfp4": ("x w x_scales w_scales", OUTPUT | {"skip_reduce": False}),
    "gemm_afp4wfp4_preshuffle": ("x_fp4 w_preshuf x_scales w_scales", OUTPUT | {"skip_reduce": False}),
    "gemm_afp4wfp4_preshuffled_weight_scales": ("x w x_scales w_scales", OUTPUT),
    "gemm_afp4wfp4_pre_quant": ("x w w_scales", OUTPUT),
    "batched_gemm_a16wfp4": ("x w w_scales", OUTPUT | {"transpose_bm": False, "prequant": True, "y_scale": None}),
    "gemm_a4w4": (
        "A B A_scale B_scale",
        dict(bias=None, **BF16, alpha=1.0, beta=0.0, bpreshuffle=True)
        | dict(apreshuffle=False, global_A_scale=None, global_B_scale=None),
    ),
    "dynamic_mxfp4_quant": ("x", {"scaling_mode": "even", "shuffle": False}),
    "batched_gemm_afp4wfp4_pre_quant": ("x w w_scales", OUTPUT),
    "gemm_a8wfp4": ("x w y x_scales w_scales", BF16 | {"config": None}),
    "per_1x32_f4_quant_hip": (
        "x",
        dict(scale=None, quant_dtype=torch.float4_e2m1fn_x2, shuffle=False, num_rows=None, num_rows_factor=1),
    ),
    "fused_moe": (
        "hidden_states w1 w2 topk_weight topk_ids",
        dict(expert_mask=None, activation=mx.ActivationType.Silu, quant_type=mx.QuantType.No, doweight_stage1=False)
        | dict.fromkeys(["w1_scale", "w2_scale", "a1_scale", "a2_scale", "block_size_M", "num_local_tokens"])
        | dict(moe_sorting_dispatch_policy=0, dtype=None, hidden_pad=0, intermediate_pad=0, bias1=None, bias2=None)
        | dict(splitk=0, swiglu_limit=None, beta=None, linear_beta=None, gate_mode="separated")
        | dict.fromkeys(["shared_w1", "shared_w2", "shared_w1_scale", "shared_w2_scale"])
        | dict(shared_expert_id=-1, stage2_scatter=None),
    ),
    "shuffle_weight_a16w4": ("src NLane gate_up", {}),
    "shuffle_scale_a16w4": ("src experts_cnt gate_up", {}),
    "shuffle_scale": ("src", dict(experts_cnt=None, is_guinterleave=False, gate_up=False)),
    "e8m0_shuffle": ("scale", {}),
    "shuffle_weight": (
        "x",
        dict(layout=(16, 16), use_int4=False, is_guinterleave=False, gate_up=False, pad_k_to=0, arch=None),
    ),
}
X, W, S = calls.operands(4, 32, 64)
A, A_SCALES = oracle.quantize(X)
SHUFFLED = oracle.grouped(oracle.shuffle_weight(W), 16), oracle.grouped(oracle.shuffle_scales(S), 32)
A4W4 = A, oracle.shuffle_weight(W), oracle.shuffle_scales(A_SCALES), oracle.shuffle_scales(S)


def assert_product(y):
    oracle.assert_close(y, *oracle.product(X, W, S, True))


@pytest.mark.parametrize("name", SIGNATURES)
def test_aiters_signature_binds(name):
    required, defaults = SIGNATURES[name][0].split(), SIGNATURES[name][1]
    signature = inspect.signature(getattr(mx, name))
    signature.bind(**dict.fromkeys(required), **defaults)
    positional = list(signature.bind(*required, *defaults).arguments.items())
    renamed = 2 if name.endswith("weight_scales") else 0
    assert all(ours == theirs for ours, theirs in positional[renamed:])
    assert {key: signature.parameters[key].default for key in defaults} == defaults


def test_both_spellings_of_the_operands():
    function, scales = mx.gemm_afp4wfp4_preshuffled_weight_scales, {"x_scales": A_SCALES, "w_scales": SHUFFLED[1]}
    assert_product(function(A, SHUFFLED[0], **scales))
    assert_product(function(A, w=SHUFFLED[0], **scales))
    assert_product(function(x=A, w=SHUFFLED[0], **scales))
    assert_product(function(x_fp4=A, w_preshuf=SHUFFLED[0], **scales, skip_reduce=True))
    with pytest.raises(TypeError, match="given twice"):
        function(A, SHUFFLED[0], **scales, x=A)
    with pytest.raises(TypeError, match="^w is NoneType"):
        function(x=A, **scales)
    with pytest.raises(ValueError, match="^w has shape"):
        function(x=A, w=W, **scales)


def test_none_means_the_default():
    y = torch.ones(4, 32)
    assert_product(mx.gemm_a4w4(*A4W4, alpha=None, beta=None, bpreshuffle=None, apreshuffle=None))
    assert_product(mx.gemm_a16wfp4(X, W, S, atomic_add=None, dtype=None, y=y))
    assert_product(mx.gemm_a16wfp4_preshuffle(X, *SHUFFLED, skip_reduce=None))
    assert_product(mx.gemm_afp4wfp4(A, W, A_SCALES, S, None, y.fill_(1), skip_reduce=None))
    assert_product(mx.batched_gemm_a16wfp4(X[None], W[None], S[None], None, y.fill_(1)[None], transpose_bm=None)[0])
    with pytest.raises(TypeError, match="dtype is None"):
        mx.gemm_a16wfp4(X, W, S, dtype=None)
    with pytest.raises(ValueError, match="beta is 0"):
        mx.gemm_a4w4(*A4W4, y, beta=None)


@pytest.mark.parametrize("name, value", [("apreshuffle", True), ("global_A_scale", S), ("global_B_scale", S)])
def test_gemm_a4w4_refuses_another_product(name, value):
    with pytest.raises(ValueError, match=f"^{name} is"):
        mx.gemm_a4w4(*A4W4, **{name: value})


@pytest.mark.parametrize(
    "name, value", [("use_int4", False), ("gate_up", True), ("pad_k_to", None), ("pad_k_to", 16), ("arch", "gfx950")]
)
def test_shuffle_weight_takes_what_gives_its_layout(name, value):
    assert torch.equal(mx.shuffle_weight(W, **{name: value}), oracle.shuffle_weight(W))


@pytest.mark.parametrize(
    "name, value",
    [("use_int4", True), ("pad_k_to", 64), ("pad_k_to", -16), ("arch", "gfx1250")],
)
def test_shuffle_weight_refuses_another_layout(name, value):
    with pytest.raises(ValueError, match=f"^{name} is {value!r}"):
        mx.shuffle_weight(W, **{name: value})


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=str)
@pytest.mark.parametrize("m, config", [(1, None), (37, {"NUM_KSPLIT": 2}), (300, None), (2100, None)])
def test_gemm_a8wfp4(backend, dtype, m, config):
    aiter_calls.check_a8wfp4(backend.device, m, 131, 1056, dtype, calls.inset, config=config)


def test_gemm_a8wfp4_compiles_with_one_factor_for_all_rows(backend):
    """As vLLM calls it."""
    torch.compiler.reset()
    x, factors = X.to(torch.float8_e4m3fn), backend.put(torch.tensor(0.3)).expand(4, 1)
    compiled = torch.compile(mx.gemm_a8wfp4, backend="aot_eager", fullgraph=True, dynamic=True)
    y = compiled(aiter_calls.moved(x, backend.device), backend.put(W), None, factors, backend.put(S), torch.float16)
    assert y.dtype == torch.float16
    oracle.assert_close(y, *(0.3 * each for each in oracle.product(x.float(), W, S, False)))


@pytest.mark.parametrize(
    "name, value", [("x", X), ("x_scales", None), ("x_scales", torch.ones(1, 1)), ("x_scales", A_SCALES[:, :1])]
)
def test_gemm_a8wfp4_names_a_bad_argument(name, value):
    good = {"x": X.to(torch.float8_e4m3fn), "w": W, "y": None, "x_scales": torch.ones(4, 1), "w_scales": S}
    with pytest.raises((TypeError, ValueError), match=f"^{name}\\b"):
        mx.gemm_a8wfp4(**good | {name: value})


def test_the_batched_pre_quant_overwrites_y(backend):
    """Unlike `gemm_afp4wfp4_pre_quant`."""
    y = backend.put(torch.ones(1, 4, 32))
    assert mx.batched_gemm_afp4wfp4_pre_quant(*backend.put(X[None], W[None], S[None]), y=y) is y
    assert_product(y[0])


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_hip_quantiser_rounds_up(backend, shuffle):
    x = calls.operands(37, 1, 320)[0]
    data, scales = mx.per_1x32_f4_quant_hip(backend.put(x), shuffle=shuffle, num_rows=backend.put(torch.tensor([9])))
    assert (data.dtype, scales.dtype) == (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
    expected = oracle.quantize(x, "rceil")
    assert torch.equal(data.view(torch.uint8).cpu(), expected[0])
    assert torch.equal(scales.view(torch.uint8).cpu(), oracle.shuffle_scales(expected[1]) if shuffle else expected[1])


@pytest.mark.parametrize("name, value", [("scale", S), ("quant_dtype", torch.float8_e4m3fn), ("num_rows", 3)])
def test_the_hip_quantiser_refuses_another_format(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} is"):
        mx.per_1x32_f4_quant_hip(X, **{name: value})
