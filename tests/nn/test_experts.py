"""`Experts`, on each backend of this machine."""

import copy
import importlib
import pickle

import pytest
import torch
from torch import nn

import calls
import expert_layers as layers
import mxfp4_gemm as mx
import oracle
from expert_layers import GPT_OSS, KIMI, NEMOTRON, STEP, every_layer, every_product, layer, routed
from model_kit import assert_same_state

few_and_many = pytest.mark.parametrize("tokens", [7, 16, 70])


@pytest.fixture
def run(backend):
    def call(arguments, *tensors, **options):
        module, placed = mx.Experts(**arguments).to(backend.device), {k: backend.put(v) for k, v in options.items()}
        with torch.no_grad():
            first, again = (module(*backend.put(*tensors), **placed).clone() for _ in range(2))
        assert torch.equal(first.nan_to_num(), again.nan_to_num())  # the second call repeats the first's launches
        return first.cpu()

    return call


@every_layer
def test_odd_shapes_of_each_kind_of_layer(run, tokens, top_k, dtype, choices):
    layers.check_layer(run, tokens, top_k, dtype, choices)


@every_product
@few_and_many
def test_odd_routings(run, quantize_input, tokens):
    layers.check_routings(run, quantize_input, tokens)


@few_and_many
def test_odd_weights_of_a_broken_expert_reach_only_its_tokens(run, tokens):
    layers.check_a_broken_expert_reaches_only_its_tokens(run, tokens)


@pytest.mark.parametrize("tokens, experts", [(5, 300), (60, 300), (250, 24), (700, 300), (4200, 100)])
def test_odd_routings_that_are_skewed(run, tokens, experts):
    layers.check_skewed_routing(run, tokens, experts)


@pytest.mark.parametrize("quantize_input", ["fp8", True])
@pytest.mark.parametrize("tokens, dtype", [(8, torch.bfloat16), (8, torch.float16), (40, torch.bfloat16)])
def test_hidden_values_are_quantised_as_x_is(run, tokens, quantize_input, dtype):
    layers.check_hidden_values(run, tokens, quantize_input, dtype)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@few_and_many
def test_odd_ids_through_an_expert_map(run, dtype, tokens):
    layers.check_expert_map(run, dtype, tokens)


@pytest.mark.parametrize("tokens", [129, 2500])
def test_odd_counts_of_picks(run, tokens):
    layers.check_many_picks(run, tokens)


def test_many_tokens_whose_rows_are_kept_as_bf16(run):
    layers.check_layer(run, 1100, 6, torch.bfloat16, GPT_OSS)


def test_soft_caps_at_every_size(run):
    layers.check_soft_caps_at_every_size(run)


def test_fp16_does_not_overflow_on_the_way(run):
    layers.check_fp16_does_not_overflow_on_the_way(run)


@few_and_many
@pytest.mark.parametrize("names", [["gate_up"], ["gate_up", "down"]])
def test_odd_scales_with_fp16(run, tokens, names):
    """Such weights don't fit fp16, so x is gathered from two terms."""
    arguments = layer()
    for name in names:
        arguments[name][1][:, :, 1] = 3
    layers.agrees(run, arguments, *routed(arguments, tokens, 3, torch.float16))


@every_product
def test_batch_invariant_rows_keep_their_bits(run, quantize_input):
    layers.check_batch_invariance(run, 300, quantize_input)


@pytest.mark.parametrize("tokens, top_k, mapped", [(0, 2, None), (4, 0, None), (4, 2, 0)])
def test_no_picks(run, tokens, top_k, mapped):
    options = {} if mapped is None else {"expert_map": torch.zeros(mapped, dtype=torch.int32)}
    y = run(layer(), *routed(layer(), tokens, top_k), **options)
    assert y.shape == (tokens, 352) and not y.any()


@torch.no_grad()
@pytest.mark.parametrize("place", [calls.misaligned, calls.column_major])
def test_odd_strides_leading_dimensions_and_out(backend, place):
    arguments = layer()
    x, ids, weights = routed(arguments, 12, 3)
    module, expected = mx.Experts(**arguments).to(backend.device), oracle.experts(x, ids, weights, **arguments)
    for shape in (12, 352), (3, 4, 352):
        given = [place(tensor) for tensor in backend.put(x.view(shape), ids, weights.double())]
        out = place(torch.zeros(shape, device=backend.device))
        assert module(*given, out=out) is out
        for y in out, module(*given), module(given[0].float(), *given[1:]):
            layers.assert_close(y, expected.view(shape))


@pytest.mark.parametrize(
    "dtype, choices",
    [
        (torch.bfloat16, GPT_OSS),
        (torch.float16, {"activation": "gelu"}),
        (torch.bfloat16, {"activation": "gelu_tanh", "inner": 1056}),
        (torch.bfloat16, KIMI),
        (torch.bfloat16, STEP),
        (torch.bfloat16, NEMOTRON),
        (torch.bfloat16, {"quantize_input": "fp8"}),
        (torch.bfloat16, {"quantize_input": True}),
    ],
)
def test_gradients(backend, dtype, choices):
    arguments = layer(**choices)
    module, (x, ids, weights) = mx.Experts(**arguments).to(backend.device), routed(arguments, 40, 3, dtype, among=8)
    weights[ids == 7] = torch.nan
    layers.assert_gradients(module, module, arguments, x, ids, weights, expert_map=torch.tensor([4, -1, 0, 1, 3, 3]))


def test_odd_gradients_under_a_skewed_routing(backend):
    """The n-th expert is picked in proportion to 1/n, so last tiles have many heights."""
    arguments, generator = layer(experts=16, hidden=1056, inner=96), torch.Generator().manual_seed(0)
    x, _, weights = routed(arguments, 500, 4)
    ids = torch.multinomial(1 / torch.arange(1.0, 17), 2000, replacement=True, generator=generator).view(500, 4)
    module = mx.Experts(**arguments).to(backend.device)
    layers.assert_gradients(module, module, arguments, x, ids, weights)


@pytest.mark.parametrize("tokens, top_k", [(0, 2), (4, 0)])
def test_no_picks_give_gradients_of_zero(backend, tokens, top_k):
    module, (x, ids, weights) = mx.Experts(**layer()).to(backend.device), backend.put(*routed(layer(), tokens, top_k))
    leaves = x.requires_grad_(), weights.requires_grad_(), *module.parameters()
    for leaf, found in zip(leaves, torch.autograd.grad(module(x, ids, weights).sum(), leaves), strict=True):
        assert found.shape == leaf.shape and not found.any()


def test_it_compiles_whole_with_dynamic_tokens(backend):
    arguments, graphs = layer(**GPT_OSS), []
    module = mx.Experts(**arguments).to(backend.device)

    def compiler(graph, example):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example)

    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=compiler)
    for tokens in 7, 40, 9:
        graphs.clear()
        layers.assert_gradients(compiled, module, arguments, *routed(arguments, tokens, 3))
        assert bool(graphs) == (tokens == 7)


def test_nothing_dequantised_or_sorted_is_kept_for_backward():
    module, given, kept = mx.Experts(**layer()), routed(layer(), 40, 3), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.data_ptr()), lambda _: None):
        module(*given)
    assert kept and set(kept) <= {tensor.data_ptr() for tensor in (*given, *module.buffers(), *module.parameters())}


def test_backward_through_out_raises():
    x, ids, weights = routed(layer(), 4, 2)
    with pytest.raises(NotImplementedError, match="no gradient"):
        mx.Experts(**layer())(x, ids, weights, out=torch.empty_like(x)).sum().backward()


@torch.no_grad()
@every_product
@few_and_many
def test_a_captured_graph_follows_the_routing_and_a_reload(gpu, quantize_input, tokens):
    arguments = layer(quantize_input=quantize_input)
    module, given = mx.Experts(**arguments).to(gpu.device), gpu.put(*routed(arguments, tokens, 8))
    module(*given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = module(*given)
    for seed, among in enumerate((5, 1, 40)):
        arguments["down"] = arguments["down"][0].roll(1, 0), arguments["down"][1]
        module.load_state_dict(mx.Experts(**arguments).state_dict())
        fresh = routed(arguments, tokens, 8, among=among, seed=seed)
        for static, values in zip(given, fresh, strict=True):
            static.copy_(values)
        graph.replay()
        layers.assert_close(y, oracle.experts(*fresh, **arguments), quantize_input)


@torch.no_grad()
@every_product
@pytest.mark.parametrize("tokens, count", [(8, 2), (150, 4)])
def test_quantising_adds_only_a_pass_over_x(hopper, launches, quantize_input, tokens, count):
    mx.Experts(**layer(quantize_input=quantize_input)).to(hopper.device)(*hopper.put(*routed(layer(), tokens, 6)))
    assert len(launches) == count + bool(quantize_input)


@torch.no_grad()
@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize("hidden, inner", [(2048, 768), (4096, 384), (1088, 1312)])
def test_odd_runs_of_steps_across_the_hits_of_few_tokens(run, gpu, tokens, hidden, inner):
    """Programs begin and end in the middle of an expert's K."""
    arguments = layer(experts=24, hidden=hidden, inner=inner)
    layers.agrees(run, arguments, *routed(arguments, tokens, 6))


@torch.no_grad()
@every_product
def test_many_tokens_of_which_most_picks_are_other_ranks(gpu, quantize_input):
    """81,920 tokens, which repeat after 61. Scratch is within the bound that docs/api.md gives."""
    arguments, rows = layer(4, hidden=128, inner=1088, quantize_input=quantize_input), torch.arange(81920) % 61
    given, expert_map = routed(arguments, 61, 8, among=12), torch.tensor([-1, 3, 0, -1, 1, 1, 2])
    module, placed = mx.Experts(**arguments).to(gpu.device), gpu.put(*(each[rows] for each in given), expert_map)
    torch.cuda.reset_peak_memory_stats()
    held, y = torch.cuda.memory_allocated(), module(*placed[:3], expert_map=placed[3])
    picks = len(rows) * 8
    bound = 2 * picks * (1088 + 128) + 50e6 + 2 * (len(rows) * 128 + picks * 1088) * bool(quantize_input)
    assert torch.cuda.max_memory_allocated() - held - y.nbytes < bound
    layers.assert_close(y, oracle.experts(*given, **arguments, expert_map=expert_map)[rows], quantize_input)


@torch.no_grad()
def test_nothing_compiles_after_warmup_of_a_model(gpu, monkeypatch):
    experts = mx.Experts(**layer(experts=16, hidden=96, inner=64, quantize_input="fp8"))
    model = nn.ModuleList([experts, mx.Linear(96, 72, dtype=torch.bfloat16)]).to(gpu.device)
    compiled, knobs = [], importlib.import_module("triton").knobs.runtime
    monkeypatch.setattr(knobs, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    mx.warmup(model, 24)
    assert compiled
    compiled.clear()
    for tokens in range(25):
        x, ids, weights = gpu.put(*routed(layer(experts=16, hidden=96), tokens, (1, 6, 8)[tokens % 3]))
        model[1](experts(x, ids.int() if tokens % 2 else ids, weights))
    assert not compiled


@pytest.mark.parametrize(
    "weights, options, kind, message",
    [
        (nn.Linear(32, 32), {}, ValueError, "no packed layer"),
        (mx.Linear(32, 32), {"activation": "relu"}, TypeError, "activation is for weights"),
        ([mx.Linear(32, 32)], {"top_k": 0}, ValueError, "top_k is 0"),
    ],
)
def test_warmup_refuses_what_it_could_not_warm(weights, options, kind, message):
    with pytest.raises(kind, match=message):
        mx.warmup(weights, 4, **options)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_state_is_the_callers_own_in_every_layout(layout, interleaved):
    arguments = layer(hidden=128, inner=64, interleaved=interleaved)
    state = {name: arguments[name] for name in ("gate_up_bias", "down_bias")}
    for name in "gate_up", "down":
        state[f"{name}_weight"], state[f"{name}_weight_scale"] = arguments[name]
    given = copy.deepcopy(arguments)
    module = mx.Experts(**given)
    for tensor in (*given["gate_up"], *given["down"], given["down_bias"]):
        tensor.zero_()
    blank = mx.Experts(**given).to("meta").to_empty(device="cpu")
    blank.load_state_dict(state)
    for twin in module, blank, copy.deepcopy(module), pickle.loads(pickle.dumps(module)), module.float().bfloat16():
        assert_same_state(twin.state_dict(), state)


def test_a_moved_copied_or_reloaded_layer_gives_the_same(place):
    arguments, given = layer(), routed(layer(), 7, 2)
    module, fresh = mx.Experts(**arguments).to(place), mx.Experts(**layer()).to("meta")
    fresh.load_state_dict(module.state_dict(), assign=True)
    for twin in fresh, pickle.loads(pickle.dumps(module)), copy.deepcopy(module).cpu().half().to(place):
        layers.assert_close(twin(*(each.to(place) for each in given)), oracle.experts(*given, **arguments))


PAIR = layer()["gate_up"]


@pytest.mark.parametrize(
    "changes, kind, message",
    [
        ({"gate_up": PAIR[0]}, TypeError, "gate_up is Tensor; expected the pair"),
        ({"gate_up": (PAIR[0][0], PAIR[1][0])}, ValueError, r"expected \(E, 2I, H/2\)"),
        ({"gate_up": (PAIR[0].float(), PAIR[1])}, TypeError, "in gate_up, .*looks unquantised"),
        ({"gate_up": (PAIR[0], PAIR[1][:4])}, ValueError, "in gate_up, scales has shape"),
        (
            {"gate_up": (PAIR[0][:, :160], PAIR[1][:, :160])},
            ValueError,
            r"\(5, 160, 352\).*\(5, 320, 352\).*gated=False",
        ),
        ({"down": tuple(part[:0] for part in PAIR)}, ValueError, "sizes of at least one"),
        ({"down_bias": torch.zeros(352)}, ValueError, "down_bias has shape.*a row for each expert"),
        ({"activation": "relu"}, ValueError, "activation is 'relu'"),
        ({"activation": "gelu", "alpha": 2}, ValueError, "only 'silu'"),
        ({"up_limit": float("nan")}, ValueError, "up_limit is nan"),
        ({"gated": False}, ValueError, r"expected \(E, I, H\)"),
        ({"gated": False, "activation": "situ"}, ValueError, "activation is 'situ'"),
        ({"gated": False, "limit": 7}, ValueError, "belong to a gate"),
        ({"limit": -1}, ValueError, "limit is -1"),
        ({"beta": float("nan")}, ValueError, "beta is nan"),
        ({"input_rounding": "floor"}, ValueError, "only quantize_input=True"),
    ],
)
def test_a_bad_layer_is_refused(changes, kind, message):
    with pytest.raises(kind, match=message):
        mx.Experts(**layer() | changes)


X, IDS, WEIGHTS = routed(layer(), 4, 2)


@torch.no_grad()
@pytest.mark.parametrize(
    "changes, kind, message",
    [
        ({"x": X[:, :320]}, ValueError, r"expected \(..., 352\)"),
        ({"ids": IDS[:3]}, ValueError, r"expected \(4, top_k\)"),
        ({"ids": IDS.flatten()}, ValueError, r"expected \(4, top_k\)"),
        ({"ids": WEIGHTS, "weights": IDS}, TypeError, "ids' dtype is torch.float32"),
        ({"ids": IDS.tolist()}, TypeError, "ids is list"),
        ({"weights": torch.ones(4, 5)}, ValueError, r"weights has shape \(4, 5\); expected \(4, 2\)"),
        ({"weights": WEIGHTS.to("meta")}, ValueError, "weights is on meta"),
        ({"expert_map": torch.zeros(5)}, TypeError, "expert_map's dtype"),
        ({"expert_map": IDS}, ValueError, "expert_map has shape"),
        ({"out": torch.zeros(5, 352)}, ValueError, "out has shape"),
        ({"out": X}, ValueError, "out overlaps x"),
    ],
)
def test_a_bad_call_is_refused_before_anything_is_written(changes, kind, message):
    given = {"x": X, "ids": IDS, "weights": WEIGHTS, "out": torch.zeros(4, 352)} | changes
    before = given["out"].clone()
    with pytest.raises(kind, match=message):
        mx.Experts(**layer())(**given)
    assert torch.equal(given["out"], before)
