"""`Linear` multiplies as the oracle does, and behaves as a torch module should."""

import copy
import io
import pickle
import shutil

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import mxfp4_gemm as mx
import oracle
from model_kit import K, M, N, assert_linear, assert_same_state, loaded_linear, needs_gpu, random_weight

# What the first release wrote. Every later one must open it.
STORED = {
    "weight": torch.tensor(
        [[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2, [0x27] + [0] * 15], dtype=torch.uint8
    ),
    "weight_scale": torch.tensor([[127], [129]], dtype=torch.uint8),
    "bias": torch.tensor([0.0, 1.0], dtype=torch.bfloat16),
}
STORED_VALUES = [[0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6] * 2, [25, 5] + [1] * 30]


def rows(device="cpu", dtype=torch.bfloat16):
    return torch.randn(2, M // 2, K).to(device, dtype)


def test_the_stored_format():
    layer = mx.Linear(32, 2, dtype=torch.bfloat16)
    layer.load_state_dict(STORED)
    assert layer(torch.eye(32).bfloat16()).T.tolist() == STORED_VALUES
    assert_same_state(layer.state_dict(), STORED)
    model = mx.load_quantized(nn.Sequential(nn.Linear(32, 2)), {f"0.{key}": value for key, value in STORED.items()})
    assert model(torch.eye(32)).T.tolist() == STORED_VALUES


@pytest.mark.parametrize("quantize_input", [False, True])
def test_forward(place, quantize_input):
    layer, state = loaded_linear(place, quantize_input)
    x = rows(place)
    assert_linear(layer(x), x, state, quantize_input)
    assert_same_state(layer.state_dict(), state)


@torch.no_grad()
def test_a_bias_that_is_swapped_or_computed(place):
    (layer, state), x = loaded_linear(place), rows(place)
    doubled = 2 * state["bias"]
    y = torch.func.functional_call(layer, {"bias": doubled.to(place)}, x)
    assert_linear(y, x, state | {"bias": doubled})
    parametrize.register_parametrization(layer, "bias", nn.ReLU())
    assert_linear(layer(x), x, state | {"bias": state["bias"].relu()})


@torch.no_grad()
def test_buffers_that_are_swapped_between_calls(place):
    (layer, state), other, x = loaded_linear(place), mx.Linear(K, N, device=place), rows(place)
    assert_linear(layer(x), x, state)
    y = torch.func.functional_call(layer, dict(other.named_buffers()), x)
    assert_linear(y, x, {name: value.cpu() for name, value in other.state_dict().items()} | {"bias": state["bias"]})
    assert_linear(layer(x), x, state)
    layer.weight_scale = layer.weight_scale[:-1]  # at the same address
    with pytest.raises(ValueError, match="scales"):
        layer(x)


@pytest.mark.parametrize("rounding", oracle.STEPS_UP)
def test_from_float(rounding):
    source = nn.Linear(K, N).eval()
    source.bias.requires_grad_(False)
    layer = mx.Linear.from_float(source, rounding=rounding)
    data, scales = oracle.quantize(source.weight.detach(), rounding)
    assert_same_state(layer.state_dict(), {"weight": data, "weight_scale": scales, "bias": source.bias})
    assert not layer.training and not layer.bias.requires_grad and layer.bias.data_ptr() != source.bias.data_ptr()


def test_a_new_layer_is_drawn_as_torchs_is():
    layer = mx.Linear(K, N, bias=False)
    first = oracle.dequantize(*layer.state_dict().values())
    assert float(first.std()) == pytest.approx(float(nn.Linear(K, N).weight.detach().std()), rel=0.05)
    layer.reset_parameters()
    assert not torch.equal(oracle.dequantize(*layer.state_dict().values()), first)
    assert repr(layer) == f"Linear(in_features={K}, out_features={N}, bias=False, weights=MXFP4, quantize_input=False)"


def test_it_holds_one_copy_of_the_weights(place):
    layer, _ = loaded_linear(place)
    layer(rows(place))
    assert sum(buffer.untyped_storage().nbytes() for buffer in layer.buffers()) < 0.28 * 2 * N * K
    assert not [name for name, value in vars(layer).items() if isinstance(value, torch.Tensor | mx.Weight)]


@needs_gpu
def test_moving_to_cuda_and_back_lays_the_weights_out_anew():
    layer, state = loaded_linear()
    for device in ("cuda", "cpu", "cuda"):
        x = rows(device)
        assert_linear(layer.to(device)(x), x, state)
        assert_same_state(layer.state_dict(), state)
        prepared = mx.prepare_weight(state["weight"].to(device), state["weight_scale"].to(device))
        assert torch.equal(layer.weight, prepared._data)


def test_the_meta_device(layout):
    layer = loaded_linear()[0].to("meta")
    assert layer.state_dict()["weight"].shape == (N, K // 2)
    assert layer(rows("meta")).shape == (2, M // 2, N)
    with pytest.raises(NotImplementedError, match="meta"):
        layer.to("cpu")
    other, state = loaded_linear()
    layer.load_state_dict(state, assign=True)
    assert_same_state(layer.state_dict(), state)
    assert torch.equal(layer.weight, other.weight)


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (nn.Module.half, torch.float16),
        (nn.Module.float, torch.float32),
        (lambda layer: layer.to("cpu", torch.float16), torch.float16),
        (lambda layer: layer.type(torch.float32), torch.float32),
    ],
)
def test_a_cast_leaves_the_packed_bytes_alone(layout, cast, dtype):
    layer, state = loaded_linear()
    address = layer.weight.data_ptr()
    assert_same_state(cast(layer).state_dict(), state | {"bias": state["bias"].to(dtype)})
    assert layer.weight.data_ptr() == address


def test_share_memory():
    assert all(buffer.is_shared() for buffer in loaded_linear()[0].share_memory().buffers())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_result_has_the_inputs_dtype(dtype):
    layer, state = loaded_linear()
    x = rows(dtype=dtype)
    y = layer(x)
    assert y.dtype == dtype
    assert_linear(y, x.bfloat16() if dtype == torch.float32 else x, state)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(place, dtype):
    layer, state = loaded_linear(place)
    x = rows(place, torch.float32).requires_grad_()
    with torch.autocast(place, dtype):
        y = layer(x)
    assert y.dtype == dtype
    assert_linear(y, x.to(dtype), state)
    assert torch.autograd.grad(y.sum(), x)[0].dtype == torch.float32


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_is_equal_and_independent(layout, duplicate):
    layer, state = loaded_linear(quantize_input=True)
    twin = duplicate(layer)
    assert torch.equal(twin.weight, layer.weight) and twin.quantize_input
    layer.load_state_dict(loaded_linear()[1])
    assert_same_state(twin.state_dict(), state)


def test_a_pickle_opens_where_the_layout_is_another(layout, monkeypatch):
    layer, state = loaded_linear()
    assert (layer.weight.shape == (N, K // 2)) == (layout == "plain")
    pickled = pickle.dumps(layer)
    monkeypatch.undo()
    x = rows()
    assert_linear(pickle.loads(pickled)(x), x, state)


def test_a_saved_module_opens_on_any_device(place):
    layer, state = loaded_linear(place)
    torch.save(layer, file := io.BytesIO())
    for device in {"cpu", place}:
        file.seek(0)
        x = rows(device)
        assert_linear(torch.load(file, map_location=device, weights_only=False)(x), x, state)


def test_loading_takes_each_dtype_and_one_shard_at_a_time(layout):
    layer, _ = loaded_linear()
    data, scales = random_weight(N, K)
    first = layer.load_state_dict({"weight": data.view(torch.int8), "stray": data}, strict=False)
    assert (sorted(first.missing_keys), first.unexpected_keys) == (["bias", "weight_scale"], ["stray"])
    layer.load_state_dict({"weight_scale": scales.view(torch.float8_e8m0fnu)}, strict=False)
    assert_same_state(layer.state_dict(), {"weight": data, "weight_scale": scales, "bias": layer.bias})


@pytest.mark.filterwarnings("ignore:the new weights")
def test_loading_inspects_the_new_scales(place):
    layer, state = loaded_linear(place)
    state["weight_scale"] += 40
    layer.load_state_dict(state)
    x = rows(place)
    assert_linear(layer(x), x, state)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("weight", torch.zeros(N, K), "weight's dtype.*unquantised"),
        ("weight", torch.zeros(N, K // 2), "weight's dtype"),
        ("weight_scale", torch.zeros(N, K // 32).to(torch.float8_e4m3fn), "weight_scale's dtype.*NVFP4"),
        ("weight_scale", torch.zeros(N, K // 16, dtype=torch.uint8), "size mismatch for weight_scale"),
    ],
)
def test_a_bad_state_leaves_the_weights(layout, key, value, message):
    layer, state = loaded_linear()
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(loaded_linear()[1] | {"bias": state["bias"], key: value})
    assert_same_state(layer.state_dict(), state)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: mx.Linear(48, 8), ValueError, "in_features is 48; expected a multiple of 32"),
        (lambda: mx.Linear(32, -1), ValueError, "out_features is -1"),
        (lambda: mx.Linear(32.0, 8), TypeError, "in_features is float"),
        (lambda: mx.Linear(32, 8, dtype=torch.uint8), TypeError, "dtype is torch.uint8"),
        (lambda: mx.Linear(32, 8)(torch.zeros(2, 64)), ValueError, r"\(2, 64\); expected \(..., 32\)"),
        (lambda: mx.Linear(32, 8)(torch.zeros(2, 32).double()), TypeError, "float64"),
        (lambda: mx.Linear.from_float(nn.Linear(48, 8)), ValueError, "linear.weight.*multiple of 32"),
        (lambda: mx.Linear.from_float(nn.Conv1d(32, 32, 1)), TypeError, "linear is Conv1d"),
        (lambda: mx.Linear.from_float(mx.Linear(32, 8)), TypeError, "quantised already"),
        (lambda: mx.Linear.from_float(nn.Linear(32, 8), rounding="up"), ValueError, "rounding is 'up'"),
    ],
)
def test_bad_arguments(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
def test_it_compiles_whole_with_dynamic_rows(place):
    layer, state = loaded_linear(place)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for count in (M, M - 1):
            x = torch.randn(count, K).to(place, torch.bfloat16)
            with torch.compiler.set_stance("default" if count == M else "fail_on_recompile"):
                assert_linear(compiled(x), x, state)


def test_the_weights_are_static_inputs_and_layers_share_their_code(layout):
    """CUDA graphs copy every other input on each replay."""
    traces = []

    def backend(graph, inputs):
        marks = [node.meta.get("tensor_dict", {}) for node in graph.graph.find_nodes(op="placeholder")]
        static = [bool(mark.get("_dynamo_static_input_type")) for mark in marks]
        traces.append([flag for flag, tensor in zip(static, inputs, strict=True) if tensor.dtype == torch.uint8])
        return lambda *arguments: (torch.zeros(2, M // 2, N),)

    call = torch.compile(lambda layer, x: layer(x), backend=backend, fullgraph=True)
    for shift in (0, 4):
        layer, state = loaded_linear()
        layer.load_state_dict(state | {"weight_scale": state["weight_scale"] - shift})
        call(layer, rows())
    assert traces == [[True, True]]


@needs_gpu
def test_reduce_overheads_cuda_graph_replays_without_copying_the_weights():
    from torch._inductor.cudagraph_trees import get_manager

    layer, state = loaded_linear("cuda")
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):
            x = rows("cuda")
            assert_linear(compiled(x), x, state)
    (graph,) = get_manager(torch.cuda.current_device(), create_if_none_exists=False).get_roots()
    assert {buffer.data_ptr() for buffer in layer.buffers()} <= set(graph.static_input_data_ptrs)


def test_export():
    layer, state = loaded_linear()
    x = rows()
    assert_linear(torch.export.export(layer, (x,)).module()(x), x, state)
