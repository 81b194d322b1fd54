"""Calls that are written for aiter's signatures bind, and mean the same here."""

import inspect

import pytest
import torch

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
    [("use_int4", True), ("is_guinterleave", True), ("pad_k_to", 64), ("pad_k_to", -16), ("arch", "gfx1250")],
)
def test_shuffle_weight_refuses_another_layout(name, value):
    with pytest.raises(ValueError, match=f"^{name} is {value!r}"):
        mx.shuffle_weight(W, **{name: value})
