"""`load_quantized` takes each writer's names, fills a meta model, and changes nothing when it refuses."""

import copy

import pytest
import torch
from torch import nn

import mxfp4_gemm as mx
import oracle
from model_kit import K, M, N, assert_same_state, error, library, llama, mlp, quantised_twin, random_weight

BYTE, E8M0, E4M3 = torch.uint8, torch.float8_e8m0fnu, torch.float8_e4m3fn
WRITERS = {
    "quark": (".weight", BYTE, ".weight_scale", BYTE),
    "quark's quantizer": (".weight", BYTE, ".weight_quantizer.scale", BYTE),
    "compressed-tensors": (".weight_packed", BYTE, ".weight_scale", BYTE),
    "torchao": ("._weight_qdata", torch.float4_e2m1fn_x2, "._weight_scale", E8M0),
    "deepseek-v4": (".weight", torch.int8, ".scale", E8M0),
}


def zeros(*shape, dtype=BYTE):
    return torch.zeros(shape).to(dtype)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("start", ["cpu", "meta", "quantised"])
def test_each_writers_names(writer, start):
    state, twin = quantised_twin(mlp())
    state["norm.weight"].add_(1), twin.norm.weight.data.add_(1)
    written = copy.deepcopy(state)
    data_suffix, data_dtype, scales_suffix, scales_dtype = WRITERS[writer]
    for name in ("up", "down"):
        written[name + data_suffix] = written.pop(f"{name}.weight").view(data_dtype)
        written[name + scales_suffix] = written.pop(f"{name}.weight_scale").view(scales_dtype)
    weights = mx.read_weights(written)
    assert weights.keys() == {"up", "down"}
    assert all(map(torch.equal, weights["up"], (state["up.weight"], state["up.weight_scale"])))

    model = mx.quantize_model(mlp(), quantize_input=True) if start == "quantised" else mlp().to(start)
    assert mx.load_quantized(model, written) is model
    for tensor in written.values():
        tensor.view(BYTE).zero_()  # the model shares no memory with them
    assert_same_state(model.state_dict(), state)
    x = torch.randn(M, K).bfloat16()
    assert error(model(x), twin.double()(x.double())) < 0.01


def test_tensors_take_the_models_device_and_dtype(place):
    state, _ = quantised_twin(mlp())
    model = mx.load_quantized(mlp().to(place).float(), state, quantize_input=True)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {place}
    assert_same_state(model.state_dict(), {k: v.float() if v.is_floating_point() else v for k, v in state.items()})
    assert model.up.quantize_input


@pytest.mark.parametrize("tie", [False, True])
def test_a_transformers_model_on_the_meta_device(tie):
    state, twin = quantised_twin(llama(tie_word_embeddings=tie))
    if tie:
        del state["lm_head.weight"]
    with torch.device("meta"):
        model = llama(tie_word_embeddings=tie)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        mx.load_quantized(model, state)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 2 * N * N  # its least bf16 matrix
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tie
    assert torch.equal(model.model.rotary_emb.inv_freq, twin.model.rotary_emb.inv_freq)
    tokens = torch.randint(96, (1, M))
    assert error(model(tokens).logits, twin.float()(tokens).logits) < 0.02


def test_a_model_built_under_accelerate():
    state, twin = quantised_twin(llama(tie_word_embeddings=True))
    del state["lm_head.weight"]
    with library("accelerate").init_empty_weights():
        model = llama(tie_word_embeddings=True)
    model.tie_weights()
    tokens = torch.randint(96, (1, M))
    assert error(mx.load_quantized(model, state)(tokens).logits, twin.float()(tokens).logits) < 0.02


def test_a_meta_buffer_that_nothing_can_fill_is_refused():
    model = mlp().to("meta")
    model.norm.register_buffer("table", torch.empty(4, device="meta"), persistent=False)
    with pytest.raises(ValueError, match="norm.table is on the meta device"):
        mx.load_quantized(model, quantised_twin(mlp())[0])
    assert type(model.up) is nn.Linear and model.norm.weight.is_meta


def test_what_cant_be_packed_is_expanded_with_a_warning():
    model = nn.ModuleDict({"table": nn.Embedding(8, 32), "a": nn.Linear(32, 8, False), "b": nn.Linear(32, 8, False)})
    model.b.weight = model.a.weight
    pairs = {"table": random_weight(8, 32), "a": random_weight(8, 32)}
    state = {name + end: pair[index] for name, pair in pairs.items() for index, end in enumerate(WRITERS["quark"][::2])}
    with pytest.warns(UserWarning) as caught:
        mx.load_quantized(model, state)
    assert [str(warning.message).split()[0] for warning in caught] == ["a", "table"]
    assert model.b.weight is model.a.weight
    for name, pair in pairs.items():
        assert torch.equal(model[name].weight.double(), oracle.dequantize(*pair))


def test_tied_tensors_must_agree():
    model = nn.ModuleDict(
        {"table": nn.Embedding(8, 32), "head": nn.Linear(32, 8, False), "up": nn.Linear(32, 8, False)}
    )
    model.head.weight = model.table.weight
    table, (data, scales) = torch.randn(8, 32), random_weight(8, 32)
    state = {"table.weight": table, "up.weight": data, "up.weight_scale": scales}
    for head in ({"head.weight": table * 1.01}, {"head.weight": data, "head.weight_scale": scales}):
        with pytest.raises(ValueError, match="table.weight and head.weight differ"):
            mx.load_quantized(model, state | head)
    with pytest.warns(UserWarning, match="head is left unquantised: its weight is tied"):
        mx.load_quantized(model, state | dict(zip(head, oracle.quantize(table), strict=True)))
    assert torch.equal(model.head.weight, table)


# Each replaces or removes (None) tensors of the last layer, so that a loader that works as it goes is caught.
FOREIGN = {
    "NVFP4": {"down.weight_scale": zeros(64, N // 16, dtype=E4M3), "down.weight_scale_2": torch.ones(())},
    "NVFP4, with one scale per 16": {"down.weight_scale": zeros(64, N // 16)},
    "NVFP4;": {"down.weight_global_scale": torch.ones(())},
    "FP8, and has no scales": {"down.weight": zeros(64, N, dtype=E4M3), "down.weight_scale": None},
    "INT4 or": {"down.weight": zeros(64, N // 8, dtype=torch.int32), "down.weight_scale": torch.ones(64, N // 32)},
    "INT8, INT4": {"down.weight_scale": torch.ones(64, N // 32).half()},
    "an integer format": {"down.weight_zero_point": zeros(64, N // 32)},
    "MXFP8": {"down.weight": zeros(64, N)},
    "MXFP6": {"down.weight": zeros(64, N // 4 * 3)},
    "a bitsandbytes": {"down.weight": zeros(32 * N, 1), "down.weight_scale": None, "down.weight.absmax": torch.ones(4)},
}
DAMAGED = {
    "down.weight has no scales; expected down.weight_scale": {"down.weight_scale": None},
    "down.weight_scale has no data": {"down.weight": None},
    r"down.weight_scale has shape \(4, 64\).*transposed": {"down.weight_scale": zeros(N // 32, 64)},
    r"down.weight has shape \(64, 60\)": {"down.weight": zeros(64, 60)},
    "both down.weight_scale and down.scale": {"down.scale": zeros(64, N // 32)},
    "both down.weight and down.weight_packed": {"down.weight_packed": zeros(64, N // 2)},
}
MISFITS = {
    r"down.weight has shape \(32, 128\).*expected \(64, 128\)": {
        "down.weight": zeros(32, N // 2),
        "down.weight_scale": zeros(32, N // 32),
    },
    "side.weight, for which the model has no place": {"side.weight": zeros(8, 16), "side.weight_scale": zeros(8, 1)},
    r"norm.bias has shape \(3,\)": {"norm.bias": torch.zeros(3)},
    "norm.bias is torch.float8_e4m3fn": {"norm.bias": zeros(N, dtype=E4M3)},
    "both down.weight and down.weight_packed": {
        "down.weight": torch.zeros(64, N),
        "down.weight_packed": zeros(64, N // 2),
    },
    "lacks norm.bias": {"norm.bias": None},
    "lacks down.weight": {"down.weight": None, "down.weight_scale": None},
    "has down.bias, for which": {"down.bias": torch.zeros(64)},
    "has down.weight_scale, for which": {"down.weight": torch.zeros(64, N)},
    "down.k_scale, for which.*a quantised KV cache": {"down.k_scale": torch.ones(())},
    "down.input_scale, for which.*a static scale": {"down.input_scale": torch.ones(())},
    "down.input_rotation holds other values than 1 and -1": {"down.input_rotation": zeros(32, 32, dtype=torch.int8)},
    "a.experts.0.up.weight, for which": {
        "a.experts.0.up.weight": zeros(8, 16),
        "a.experts.0.up.weight_scale": zeros(8, 1),
    },
    "norm.bias on the meta device": {"norm.bias": torch.zeros(N, device="meta")},
    "holds no MXFP4 weight": dict.fromkeys(["up.weight", "up.weight_scale", "down.weight", "down.weight_scale"]),
}


def spoil(changes):
    return {key: value for key, value in (quantised_twin(mlp())[0] | changes).items() if value is not None}


def assert_refused(state, message):
    model = mlp()
    modules, before = list(model.modules()), copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        mx.load_quantized(model, state)
    assert list(model.modules()) == modules
    assert_same_state(model.state_dict(), before)


@pytest.mark.parametrize("looks", FOREIGN)
def test_another_format_is_left_out_and_refused(looks):
    state = spoil(FOREIGN[looks])
    assert mx.read_weights(state).keys() == {"up"}
    assert_refused(state, f"down.weight .* looks like {looks}")


@pytest.mark.parametrize("message", DAMAGED)
def test_a_damaged_weight_is_refused(message):
    state = spoil(DAMAGED[message])
    with pytest.raises(ValueError, match=message):
        mx.read_weights(state)
    assert_refused(state, message)


@pytest.mark.parametrize("message", MISFITS)
def test_a_checkpoint_of_another_model_is_refused(message):
    assert_refused(spoil(MISFITS[message]), message)


def test_floats_for_a_quantised_layer_are_refused():
    state = spoil({"down.weight": torch.zeros(64, N), "down.weight_scale": None})
    with pytest.raises(ValueError, match="lacks MXFP4 weights for down"):
        mx.load_quantized(mx.quantize_model(mlp()), state)


def test_read_weights_passes_over_ordinary_tensors():
    ordinary = {"norm.scale": torch.ones(4), "mask": zeros(4, 4), "num_blocks": torch.tensor(3), "a._extra_state": {}}
    assert mx.read_weights(ordinary | mx.Linear(32, 8).state_dict()).keys() == {""}


@pytest.mark.parametrize(
    ("state", "message"),
    [("model.safetensors", "state_dict is str"), ({"model": {}}, "model is dict"), ({1: 2}, "key 1")],
)
def test_what_is_no_state_dict_is_refused(state, message):
    with pytest.raises(TypeError, match=message):
        mx.load_quantized(mlp(), state)
