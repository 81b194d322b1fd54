"""Prepared weights: `Weight`, `matmul`'s options and `warmup`."""

import copy
import importlib
import pickle

import pytest
import torch

import calls
import mxfp4_gemm
import oracle
from mxfp4_gemm import backends
from mxfp4_gemm.formats.prepared import BY_NAME, LAYOUTS

both_modes = pytest.mark.parametrize("quantize_input", [False, True])


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.name)
@pytest.mark.parametrize("shape", [(131, 96), (144, 320), (3, 48, 192), (0, 64), (0, 16, 64)])
def test_unpack_returns_every_bit(monkeypatch, layout, shape):
    monkeypatch.setattr(backends, "layout_for", lambda device: layout)
    generator, (*leading, k) = torch.Generator().manual_seed(0), shape
    parts = [torch.randint(256, (*leading, k // per), dtype=torch.uint8, generator=generator) for per in (2, 32)]
    weight = mxfp4_gemm.prepare_weight(*parts)
    assert weight.shape == shape and all(map(torch.equal, weight.unpack(), parts))


def test_a_weight_is_immutable_and_its_own(backend):
    _, data, scales = calls.ragged("plain")
    given = backend.put(data.clone(), scales.clone())
    weight = mxfp4_gemm.prepare_weight(*given)
    for part in (*given, *weight.unpack()):
        part.zero_()
    with pytest.raises(AttributeError):
        weight.shape = (1, 1)
    assert [name for name in dir(weight) if not name.startswith("_")] == [
        "device",
        "from_parts",
        "parts",
        "shape",
        "to",
        "unpack",
    ]
    assert weight.device == backend.device and weight.to("cpu").device.type == "cpu"
    for twin in weight, weight.to("cpu").to(backend.device), copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)):
        assert all(map(torch.equal, twin.unpack(), backend.put(data, scales)))


@pytest.mark.parametrize(
    "m, quantize_input, activation", [(5, False, "silu"), (300, False, "relu"), (300, True, "gelu")]
)
def test_bias_and_activation(backend, m, quantize_input, activation):
    x, data, scales = calls.ragged("plain", m)
    bias = torch.linspace(-100, 100, len(data)).bfloat16()
    weight = mxfp4_gemm.prepare_weight(*backend.put(data, scales))
    options = {"quantize_input": quantize_input, "bias": backend.put(bias), "activation": activation}
    y = mxfp4_gemm.matmul(backend.put(x), weight, **options)
    assert y.dtype == x.dtype
    oracle.assert_close(y, *oracle.finish(*oracle.product(x, data, scales, quantize_input), bias, activation))


@pytest.mark.parametrize("activation, least", [("silu", -80), ("gelu_tanh", -3)])
def test_an_activation_keeps_its_small_results_and_takes_huge_sums(backend, activation, least):
    x, data, scales = calls.ones(3, 128, 128)
    huge = torch.tensor([200, 1e10, 1e30, 3e38])
    bias = torch.cat([torch.linspace(least, 80, 119), huge, -huge, torch.tensor([float("nan")])])
    weight, options = mxfp4_gemm.prepare_weight(*backend.put(data, scales)), {"bias": backend.put(bias)}
    y = mxfp4_gemm.matmul(backend.put(x * 0), weight, activation=activation, dtype=torch.float32, **options)
    expected = oracle.ACTIVATIONS[activation](bias.double()).expand(3, -1)
    torch.testing.assert_close(y.cpu().double(), expected, rtol=5e-5, atol=1e-38, equal_nan=True)


@pytest.mark.parametrize("place", [calls.inset, calls.column_major])
def test_leading_dimensions_and_out(backend, place):
    x, data, scales = calls.ragged("plain", 36)
    weight = mxfp4_gemm.prepare_weight(*backend.put(data, scales))
    expected, magnitude = (part.view(4, 9, -1) for part in oracle.product(x, data, scales, False))
    out = place(torch.zeros(expected.shape, device=backend.device))
    assert mxfp4_gemm.matmul(place(backend.put(x.view(4, 9, -1))), weight, out=out) is out
    oracle.assert_close(out, expected, magnitude)
    for _ in range(2):  # the second call repeats the first's launches
        oracle.assert_close(mxfp4_gemm.matmul(backend.put(x[0]), weight), expected[0, 0], magnitude[0, 0])
        for rows in backend.put(x.view(4, 9, -1)), place(backend.put(x.view(4, 9, -1))):
            oracle.assert_close(mxfp4_gemm.matmul(rows, weight), expected, magnitude)


def test_a_call_like_an_earlier_one_is_still_checked(backend):
    x, data, scales = backend.put(*calls.ragged("plain"))
    weight = mxfp4_gemm.prepare_weight(data, scales)
    mxfp4_gemm.matmul(x, weight, quantize_input=True)
    for name, value in {"quantize_input": 1.0, "activation": ["relu"], "bias": 1.0}.items():
        with pytest.raises((TypeError, ValueError), match=name):
            mxfp4_gemm.matmul(x, weight, **{"quantize_input": True, name: value})
    assert mxfp4_gemm.matmul(x.requires_grad_(), weight, quantize_input=True).requires_grad


@pytest.mark.parametrize(
    "dtype, quantize_input, shift",
    [(torch.bfloat16, False, -9), (torch.bfloat16, True, -9), *((torch.float16, False, s) for s in (-9, 3, -30))],
)
def test_batch_invariant_rows_keep_their_bits(backend, dtype, quantize_input, shift):
    x, data, scales = calls.operands(257 if backend.name == "cpu" else 4000, 1100, 2080, dtype)
    scales[:, ::3] = scales[:, ::3].int() + shift  # so that sums round, and their order shows. fp16 can't span -30
    weight = mxfp4_gemm.prepare_weight(*backend.put(data, scales))
    options = {"quantize_input": quantize_input, "dtype": torch.float32, "batch_invariant": True}
    alone = mxfp4_gemm.matmul(backend.put(x[-1:]), weight, **options)
    oracle.assert_close(alone, *oracle.product(x[-1:], data, scales, quantize_input))
    for m in (33, 257, 600, 1000, len(x)):
        assert torch.equal(mxfp4_gemm.matmul(backend.put(x[-m:]), weight, **options)[-1:], alone)


@both_modes
def test_the_longest_sum_of_one_sign_keeps_its_accuracy(backend, quantize_input):
    x, data, scales = calls.operands(3, 64, 65536)
    x, data = x.abs(), data & 0x77
    weight = mxfp4_gemm.prepare_weight(*backend.put(data, scales))
    y = mxfp4_gemm.matmul(
        backend.put(x), weight, quantize_input=quantize_input, dtype=torch.float32, batch_invariant=True
    )
    oracle.assert_close(y, *oracle.product(x, data, scales, quantize_input))


@pytest.mark.parametrize("stacked, quantize_input", [(False, False), (False, True), (False, "fp8"), (True, False)])
def test_nothing_compiles_after_warmup(gpu, monkeypatch, stacked, quantize_input):
    knobs = importlib.import_module("triton").knobs.runtime
    x, data, scales = gpu.put(*calls.operands(200, 3 * 67, 1056))
    if stacked:
        data, scales = data.view(3, 67, -1), scales.view(3, 67, -1)
    weight, bias = mxfp4_gemm.prepare_weight(data, scales), x.new_ones(data.shape[:-1])
    compiled, options = [], {"quantize_input": quantize_input, "bias": bias}
    monkeypatch.setattr(knobs, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    mxfp4_gemm.warmup([weight], 200, **options)
    assert compiled
    compiled.clear()
    for m in range(201):
        if stacked:
            mxfp4_gemm.grouped_matmul(x[:m], weight, gpu.put(torch.tensor([0, 1, m]).int()), **options)
        else:
            mxfp4_gemm.matmul(x[:m], weight, **options)
    assert not compiled


def test_a_weight_over_copies_of_its_parts(backend):
    x, data, scales = calls.operands(5, 130, 256)
    x, weight = x.to(backend.device), mxfp4_gemm.prepare_weight(*backend.put(data, scales))
    *tensors, kind = weight.parts()
    held = [torch.nn.Parameter(tensor.clone(), requires_grad=False) for tensor in tensors]

    def product(x):
        return mxfp4_gemm.matmul(x, mxfp4_gemm.Weight.from_parts(*held, kind))

    for call in product, torch.compile(product, fullgraph=True, backend="aot_eager"):
        oracle.assert_close(call(x), *oracle.product(x.cpu(), data, scales, False))
    with pytest.raises(TypeError, match="kind is"):
        mxfp4_gemm.Weight.from_parts(*held, (1, 2))


@pytest.mark.parametrize("layout", BY_NAME)
@pytest.mark.parametrize(
    "spoil",
    [
        lambda data, scales: (data[:-1], scales),
        lambda data, scales: (data, scales[:, :-4].contiguous()),
        lambda data, scales: (data[None], scales),
        lambda data, scales: (data[None, None], scales[None, None]),
        lambda data, scales: (data.flatten(), scales.flatten()),
    ],
)
def test_parts_of_the_wrong_size_are_refused_in_every_layout(monkeypatch, layout, spoil):
    monkeypatch.setattr(backends, "layout_for", lambda device: BY_NAME[layout])
    *tensors, kind = mxfp4_gemm.prepare_weight(*calls.operands(1, 128, 256)[1:]).parts()
    with pytest.raises(ValueError, match="have shapes"):
        mxfp4_gemm.Weight.from_parts(*spoil(*tensors), kind)
