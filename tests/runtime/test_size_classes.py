"""One plan serves a whole size class, on every path and backend, and lets no bad call through."""

import functools
import itertools
import logging

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import calls
import expert_layers
import mxfp4_gemm as mx
import oracle
from mxfp4_gemm.formats.sizes import size_class
from mxfp4_gemm.runtime import planning, routine
from mxfp4_gemm.spec.plan import Launch
from mxfp4_gemm.spec.rows import Rows

CLASS = range(33, 49)
X, DATA, SCALES = calls.operands(CLASS[-1], 96, 1024)
LAYER = expert_layers.layer(hidden=1024, inner=64)
_, IDS, SHARES = expert_layers.routed(LAYER, len(X), 3)


def paths(device):
    """Each takes M, and returns a result and what is expected of it."""
    x, data, scales, ids, shares = (each.to(device) for each in (X, DATA, SCALES, IDS, SHARES))
    weight, stack = mx.prepare_weight(data, scales), mx.prepare_weight(data[None], scales[None])
    linear, experts = mx.Linear.from_packed(data, scales), mx.Experts(**LAYER).to(device)
    product = functools.partial(mx.matmul, weight=weight)
    compiled, traced = (torch.compile(each, backend="aot_eager", dynamic=True) for each in (product, experts))
    ends = functools.partial(torch.full, (1,), dtype=torch.int32, device=device)
    return {
        "matmul": lambda m: product(x[:m]),
        "out": lambda m: product(x[:m], out=x.new_empty(m, 128)[:, :96]),
        "bias": lambda m: product(x[:m], bias=x.new_zeros(m, 96)),
        "w4a8": lambda m: product(x[:m], quantize_input="fp8"),
        "rotation": lambda m: product(x[:m], rotation=torch.eye(16, device=device)),
        "from_parts": lambda m: mx.matmul(x[:m], mx.Weight.from_parts(*weight.parts())),
        "Linear": lambda m: linear(x[None, :m] if m % 2 else x[:m]).view(m, -1),
        "compiled": lambda m: compiled(x[:m]),
        "grouped": lambda m: mx.grouped_matmul(x[:m], stack, ends(m)),
        "aiter w4a4": lambda m: mx.gemm_a16wfp4(x[:m], data, scales, config={"NUM_KSPLIT": 2}),
        "Experts": lambda m: experts(x[:m], ids[:m], shares[:m], out=torch.empty_like(x[:m]) if m % 2 else None),
        "compiled Experts": lambda m: traced(x[:m], ids[:m], shares[:m]),
    }


every_path = pytest.mark.parametrize("path", paths("cpu"))


@pytest.fixture
def plans(monkeypatch):
    made, plan = [], planning.plan
    monkeypatch.setattr(planning, "plan", lambda *arguments: made.append(plan(*arguments)) or made[-1])
    torch.compiler.reset()
    return made


@every_path
@torch.no_grad()
def test_sixteen_values_of_m_make_one_plan(backend, plans, path):
    call, product = paths(backend.device)[path], {"w4a8": "fp8", "aiter w4a4": True}.get(path, False)
    plans.clear()
    results = {m: call(m) for m in (*CLASS[7:], *CLASS[:7])}
    assert len(plans) == 1
    if "Experts" in path:
        expected = oracle.experts(X, IDS, SHARES, **LAYER)
        for m, y in results.items():
            expert_layers.assert_close(y, expected[:m])
    else:
        expected, magnitude = oracle.allowed(*oracle.product(X, DATA, SCALES, product), product, backend.name)
        for m, y in results.items():
            oracle.assert_close(y, expected[:m], magnitude[:m])


@every_path
@torch.no_grad()
@pytest.mark.parametrize("arch", ["gfx950", "gfx942", "sm_90"])
def test_every_m_of_a_class_has_the_same_plan_and_kernels(plans, arch, path):
    offline = pytest.importorskip("offline", exc_type=ImportError)
    with offline.pretend(offline.target_named(arch), lambda *_: None):
        call = paths("cpu")[path]
        plans.clear()
        for m in CLASS:
            call(m)
    (planned,) = plans
    for step in planned.run.__self__.plan.launches:
        unspecialized = {parameter.name for parameter in step.kernel.params if parameter.do_not_specialize}
        assert type(step) is Launch
        assert {name for name, value in step.arguments.items() if isinstance(value, Rows)} <= unspecialized


def shuffled(m, scale_rows):
    x, scales = oracle.quantize(torch.ones(m, 256))
    data, weight_scales = calls.ones(1, 32, 256)[1:]
    padded = calls.shuffled_scales(scales)[:scale_rows]
    return mx.gemm_a4w4(x, data, padded, calls.shuffled_scales(weight_scales), bpreshuffle=False)


def multiply(m, **options):
    return mx.matmul(X[:m], mx.prepare_weight(DATA, SCALES), **options)


@pytest.mark.parametrize(
    "good, bad",
    [
        (lambda: multiply(40, bias=torch.ones(40, 96)), lambda: multiply(41, bias=torch.ones(40, 96))),
        (lambda: multiply(40, out=torch.ones(40, 96)), lambda: multiply(41, out=torch.ones(40, 96))),
        (
            lambda: multiply(40, out=torch.ones(9999).as_strided((40, 96), (1, 40))),
            lambda: multiply(41, out=torch.ones(9999).as_strided((41, 96), (1, 40))),
        ),
        (
            lambda: mx.Experts(**LAYER)(X[:40], IDS[:40], SHARES[:40]),
            lambda: mx.Experts(**LAYER)(X[:41], IDS[:40], SHARES[:40]),
        ),
        (lambda: shuffled(64, 64), lambda: shuffled(50, 50)),
        (lambda: shuffled(4128, 4128), lambda: shuffled(4129, 4128)),
    ],
)
def test_what_suits_one_m_is_refused_for_another_of_its_class(good, bad):
    good()
    with pytest.raises(ValueError, match="has shape"):
        bad()


@given(st.integers(0, 2**33))
def test_a_size_class_is_narrow_and_ends_at_each_power_of_two(m):
    most = size_class(m)
    assert m <= most == size_class(most) and most - m < max(16, m / 32)
    assert not m or (most - 1).bit_length() == (m - 1).bit_length()


def test_the_cache_is_bounded(monkeypatch, caplog):
    monkeypatch.setattr(routine, "_MOST_PLANS", 2)
    caplog.set_level(logging.DEBUG, "mxfp4_gemm")
    for m in (3, 5, 6, 9, 4):
        multiply(m)
    assert len(caplog.records) == 4


@torch.no_grad()
@pytest.mark.parametrize("ids_dtype, shares_dtype", [(torch.int64, torch.float32), (torch.int32, torch.bfloat16)])
def test_after_warmup_no_count_of_tokens_makes_a_plan(plans, ids_dtype, shares_dtype):
    offline = pytest.importorskip("offline", exc_type=ImportError)
    with offline.pretend(offline.target_named("sm_90"), lambda *_: None):
        mx.warmup(layer := mx.Experts(**LAYER), len(X), top_k=3)
        plans.clear()
        for m in range(1, len(X) + 1):
            layer(X[:m], IDS[:m].to(ids_dtype), SHARES[:m].to(shares_dtype))
    assert not plans


@torch.no_grad()
@pytest.mark.parametrize("arch", ["gfx950", "sm_80", "sm_90"])
@pytest.mark.parametrize("quantize_input", [False, "fp8"])
def test_after_warmup_no_smaller_top_k_needs_another_kernel(arch, quantize_input):
    offline, kernels = pytest.importorskip("offline", exc_type=ImportError), set()
    arguments = expert_layers.layer(experts=16, hidden=96, inner=64, quantize_input=quantize_input)

    def note(step, tensors):
        kernels.add(repr((step.kernel.__name__, step.options, offline.specialize(step, tensors, arch)[2:])))

    with offline.pretend(offline.target_named(arch), note):
        mx.warmup(layer := mx.Experts(**arguments), 40, top_k=10)
        warm = set(kernels)
        for tokens, top_k in itertools.product((1, 2, 3, 8, 9, 17, 40), (1, 6, 8, 10)):
            x, ids, shares = expert_layers.routed(arguments, tokens, top_k)
            layer(x, ids, shares)
            layer(x, ids.int(), shares.bfloat16())
    assert kernels == warm


@torch.no_grad()
def test_warmup_for_one_routing_has_fewer_kernels_and_all_that_it_needs():
    offline, kernels = pytest.importorskip("offline", exc_type=ImportError), set()
    layer = mx.Experts(**(arguments := expert_layers.layer(experts=16, hidden=96, inner=64)))

    def note(step, tensors):
        kernels.add(repr((step.kernel.__name__, step.options, offline.specialize(step, tensors, "sm_90")[2:])))

    with offline.pretend(offline.target_named("sm_90"), note):
        mx.warmup(layer, 40, top_k=4, routing=(torch.int32, torch.float32))
        warm = set(kernels)
        for tokens in range(1, 41):
            x, ids, shares = expert_layers.routed(arguments, tokens, 4)
            layer(x, ids.int(), shares.float())
        assert kernels == warm
        mx.warmup(layer, 40, top_k=4)
    assert len(kernels) > len(warm)


@pytest.mark.parametrize("options", [{"routing": torch.int32}, {"routing": (torch.int32,)}, {"wait": "no"}])
def test_warmup_names_a_wrong_option(options):
    with pytest.raises(TypeError, match=f"{next(iter(options))} is"):
        mx.warmup(mx.Experts(**LAYER), 4, **options)
