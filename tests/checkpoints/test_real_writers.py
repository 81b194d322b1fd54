"""Files that the real libraries write decode, bit for bit, as those libraries decode them."""

import pytest
import torch
from torch import nn

import mxfp4_gemm as mx
from model_kit import K, N, library


def source():
    """Blocks of many magnitudes."""
    return (torch.randn(N, K) * 2.0 ** torch.randint(-20, 20, (N, K // 32)).repeat_interleave(32, 1)).bfloat16()


def through_a_file(tensors, folder, metadata=None):
    safetensors = library("safetensors.torch")
    safetensors.save_file(tensors, folder / "model.safetensors", metadata)
    return safetensors.load_file(folder / "model.safetensors")


def empty_model():
    return nn.Sequential(nn.Linear(K, N, bias=False, device="meta"))


def assert_decodes_to(state, expected):
    decoded = mx.dequantize(*mx.read_weights(state)["0"])
    assert torch.equal(decoded.view(torch.int16), expected.view(torch.int16))
    assert torch.equal(mx.load_quantized(empty_model(), state)(torch.eye(K).bfloat16()).T, expected)


def assert_left_out_and_refused(state, message):
    assert mx.read_weights(state) == {}
    with pytest.raises(ValueError, match=message):
        mx.load_quantized(empty_model(), state)


def compressed(preset, folder):
    """The file's tensors, and a function that decodes them with the library."""
    quantization = library("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model = nn.Sequential(nn.Linear(K, N, bias=False, dtype=torch.bfloat16)).requires_grad_(False)
    layer = model[0]
    layer.weight.copy_(source())
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]})
    quantization.apply_quantization_config(model, config)
    groups = layer.weight.view(*layer.weight_scale.shape, -1)
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.fill_(1)
    scales, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), layer.quantization_scheme.weights)
    layer.weight_scale.copy_(scales)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    state = through_a_file(dict(model.state_dict()), folder)
    compressor.decompress_model(model)
    return state, layer.weight


@pytest.mark.parametrize("preset", ["MXFP4A16", "MXFP4"])
def test_compressed_tensors(preset, tmp_path):
    assert_decodes_to(*compressed(preset, tmp_path))


@pytest.mark.parametrize(("preset", "looks"), [("NVFP4A16", "NVFP4"), ("FP8_DYNAMIC", "FP8"), ("W4A16", "INT4")])
def test_compressed_tensors_other_formats(preset, looks, tmp_path):
    assert_left_out_and_refused(compressed(preset, tmp_path)[0], f"0.weight.* looks like {looks}")


def torchao_file(tensor, folder):
    support = library("torchao.prototype.safetensors.safetensors_support")
    tensors, metadata = support.flatten_tensor_state_dict({"0.weight": tensor})
    return through_a_file(tensors, folder, metadata)


def to_mx(values, dtype=torch.float4_e2m1fn_x2, **options):
    return library("torchao.prototype.mx_formats.mx_tensor").MXTensor.to_mx(values, dtype, **options)


def test_torchao(tmp_path):
    tensor = to_mx(source())
    assert_decodes_to(torchao_file(tensor, tmp_path), tensor.dequantize(torch.bfloat16))
    with pytest.raises(TypeError, match="0.weight is torchao's MXTensor"):
        mx.read_weights({"0.weight": tensor})


@pytest.mark.parametrize("shape", [(N, K), (32, 512), (32, 128), (300, 160), (3, 128, 96)])
def test_torchaos_swizzled_scales(shape, tmp_path):
    values = torch.randn(shape) * 2.0 ** torch.randint(-9, 9, shape)
    state = torchao_file(to_mx(values, is_swizzled_scales=True), tmp_path)
    assert torch.equal(mx.read_weights(state)["0"][1], to_mx(values).scale.view(torch.uint8).view(*shape[:-1], -1))
    with pytest.raises(ValueError, match="0._weight_scale has shape"):
        mx.read_weights(state | {"0._weight_scale": state["0._weight_scale"][..., :-1]})


def test_torchaos_other_formats(tmp_path):
    assert_left_out_and_refused(torchao_file(to_mx(source(), torch.float8_e4m3fn), tmp_path), "0._weight_qdata.* FP8")
    nvfp4 = library("torchao.prototype.mx_formats.nvfp4_tensor").NVFP4Tensor.to_nvfp4(source())
    assert_left_out_and_refused(torchao_file(nvfp4, tmp_path), "0._weight_qdata.* NVFP4")


def test_gguf(tmp_path):
    gguf = library("gguf")
    kind = gguf.GGMLQuantizationType.MXFP4
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_tensor("experts", gguf.quantize(source().float().view(4, N // 4, K).numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    (tensor,) = gguf.GGUFReader(tmp_path / "model.gguf").tensors
    decoded = mx.dequantize(*mx.from_gguf_blocks(torch.tensor(tensor.data)), torch.float32)
    expected = torch.from_numpy(gguf.dequantize(tensor.data, kind))
    assert torch.equal(decoded.view(torch.int32), expected.view(torch.int32))


def test_a_gguf_block_by_hand():
    block = torch.tensor([130, 0x91, 0xA2] + [0] * 13 + [0x87], dtype=torch.uint8)
    data, scales = mx.from_gguf_blocks(block)
    assert (data.tolist(), scales.tolist()) == ([0x21, *[0] * 6, 0x70, 0xA9, *[0] * 6, 0x80], [130])
    assert [part.shape for part in mx.from_gguf_blocks(torch.empty(0, 34, dtype=torch.uint8))] == [(0, 32), (0, 2)]
    with pytest.raises(ValueError, match=r"blocks has shape \(16,\).*17 bytes"):
        mx.from_gguf_blocks(block[:16])
    with pytest.raises(TypeError, match="blocks' dtype is torch.float32"):
        mx.from_gguf_blocks(block.float())
