"""The formats that lie beside MXFP4, and the families that transformers has no class for."""

import pytest
import torch
from torch import nn

import families
import mxfp4_gemm as mx
import oracle
from model_kit import DEVICES, error, random_weight

pytestmark = pytest.mark.filterwarnings("ignore:these weights are FP8")
N, K = 200, 384


def expanded(tensors):
    """The floats that a layer gets from these, beside one that is MXFP4."""
    model = nn.Sequential(nn.Linear(32, 8, bias=False), nn.Linear(K, N, bias=False, device="meta"))
    state = dict(zip(("0.weight", "0.weight_scale"), random_weight(8, 32), strict=True))
    state |= {f"1.{key}": tensor for key, tensor in tensors.items()}
    assert mx.read_weights(state).keys() == {"0"}
    return mx.load_quantized(model, state)[1].weight


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2])
@pytest.mark.parametrize(
    ("shape", "block"),
    [((), (N, K)), ((1,), (N, K)), ((N,), (1, K)), ((N, 1), (1, K)), ((2, 3), (128, 128)), ((2, 1, 3, 1), (128, 128))],
)
def test_fp8_with_each_grid_of_scales(shape, block, dtype):
    data, scales = torch.randn(N, K).to(dtype), torch.rand(shape)
    grid = scales.view(-(-N // block[0]), -1)
    expected = data.float() * grid[torch.arange(N)[:, None] // block[0], torch.arange(K) // block[1]]
    assert torch.equal(expanded({"weight": data, "weight_scale": scales}), expected)


@pytest.mark.parametrize(("container", "key"), [(torch.float8_e4m3fn, "weight_scale_inv"), (torch.uint32, "scales")])
def test_mxfp8(container, key):
    data, scales = torch.randn(N, K).to(torch.float8_e4m3fn), torch.randint(120, 130, (N, K // 32), dtype=torch.uint8)
    expected = data.float() * 2.0 ** (scales.repeat_interleave(32, 1).int() - 127)
    assert torch.equal(expanded({"weight": data.view(container), key: scales}), expected)


@pytest.mark.parametrize(("bits", "group"), [(2, 128), (3, 64), (4, 64), (5, 32), (6, 64), (8, 32)])
def test_mlxs_integers(bits, group):
    codes, (scales, offsets) = torch.randint(2**bits, (N, K)), torch.randn(2, N, K // group)
    stream = (codes[..., None] >> torch.arange(bits) & 1).view(N, -1, 32)
    words = (stream << torch.arange(32)).sum(-1).to(torch.uint32)
    expected = codes * scales.repeat_interleave(group, 1) + offsets.repeat_interleave(group, 1)
    assert torch.equal(expanded({"weight": words, "scales": scales, "biases": offsets}), expected)


def modelopt(**details):
    return {"producer": {"name": "modelopt", "version": "0.49.0"}, "quantization": details}


MIXED = {"a.experts": {"quant_algo": "W4A8_MXFP4_FP8", "group_size": 32}, "a.q_proj": {"quant_algo": "FP8"}}


@pytest.mark.parametrize(
    ("config", "product"),
    [
        *((families.FAMILIES[name].quantization, (False, "even")) for name in ("deepseek-v4", "mimo-v2", "ling")),
        ({"group_size": 32, "bits": 4, "mode": "mxfp4", "a.gate": {"group_size": 64, "bits": 8}}, (False, "even")),
        (modelopt(quant_algo="W4A8_MXFP4_FP8", group_size=32, kv_cache_quant_algo="FP8"), ("fp8", "even")),
        (modelopt(quant_algo="W4A16_MXFP4"), (False, "even")),
        (modelopt(quant_algo="MXFP4"), (True, "rceil")),
        (modelopt(quant_algo="MIXED_PRECISION", quantized_layers=MIXED), ("fp8", "even")),
    ],
)
def test_read_config(config, product):
    assert tuple(mx.read_config(config, "a.experts.7.w1").values()) == product


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (modelopt(quant_algo="NVFP4", group_size=16), "are NVFP4"),
        (modelopt(quant_algo="MIXED_PRECISION", quantized_layers=MIXED), "are FP8"),
        (modelopt(quant_algo="MXFP4", pre_quant_scale=True), "a smoothing scale"),
        (modelopt(group_size=32), "not laid out as its writer's"),
        (families.BLOCK_FP8 | {"moe_quant_algo": "NVFP4"}, r"are NVFP4 \(moe_quant_algo\)"),
        ({"group_size": 64, "bits": 4}, "are 4-bit affine"),
    ],
)
def test_read_config_refuses(config, message):
    with pytest.raises(ValueError, match=message):
        mx.read_config(config, "a.q_proj")


@pytest.mark.parametrize("place", DEVICES)
def test_kimi_k3s_experts(place):
    """All 896, in a latent width, under their published keys."""
    name, count, width = "language_model.model.layers.1.block_sparse_moe.experts", 896, 32
    stacks = {part: oracle.quantize(torch.randn(count, width, width)) for part in ("w1", "w2", "w3")}
    state = {
        f"{name}.{expert}.{part}.{key}": stack[expert]
        for part, pair in stacks.items()
        for key, stack in zip(("weight_packed", "weight_scale"), pair, strict=True)
        for expert in range(count)
    }
    weights = mx.read_weights(state)

    def stacked(*parts):
        rows = ([weights[f"{name}.{expert}.{part}"] for part in parts] for expert in range(count))
        return [
            torch.stack(each) for each in zip(*(map(torch.cat, zip(*row, strict=True)) for row in rows), strict=True)
        ]

    options = mx.read_config(families.COMPRESSED | {"ignore": ["re:.*self_attn.*"]}, f"{name}.0.w1")
    layer = mx.Experts(stacked("w1", "w3"), stacked("w2"), activation="situ", limit=4.0, up_limit=25.0, **options)
    x, (shares, ids) = 2 * torch.randn(4, width).bfloat16(), torch.rand(4, count).topk(16)
    w1, w2, w3 = (oracle.dequantize(*pair)[ids] for pair in stacks.values())
    gate, up = (torch.einsum("tenk,tk->ten", each, x.double()) for each in (w1, w3))
    hidden = 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()
    expected = torch.einsum("tenk,tek,te->tn", w2, hidden, shares.double())
    assert error(layer.to(place)(x.to(place), ids.to(place), shares.to(place)), expected) < 0.01
