"""W4A8's long sums are right whatever way the signs lean, though FP8 tensor cores drop each product's low bits."""

import pytest
import torch

import calls
import expert_layers
import mxfp4_gemm as mx
import oracle

LENGTHS = pytest.mark.parametrize("k", [1024, 4096, 14336, 65536])
SIGNS = {
    "positive": lambda noise, pattern: noise.abs(),
    "negative": lambda noise, pattern: -noise.abs(),
    "leaning": lambda noise, pattern: noise + 1,
    "one row": lambda noise, pattern: torch.cat([noise[:1].abs(), noise[1:]]),
    "by halves": lambda noise, pattern: noise.abs() * torch.tensor([2, -1]).repeat_interleave(len(pattern) // 2),
    "shared": lambda noise, pattern: noise.abs() * pattern,
    "shared or opposite": lambda noise, pattern: noise.abs() * pattern * noise[:, :1].sign(),
}


def operands(m, n, k, signs):
    generator = torch.Generator().manual_seed(k)
    x, noise, pattern = (torch.randn(shape, generator=generator) for shape in ((m, k), (n, k), (k,)))
    x = x.abs() * (pattern.sign() if "shared" in signs else 1)
    return x.bfloat16(), *oracle.quantize(SIGNS[signs](noise, pattern.sign()))


def error(y, expected):
    return float((y.cpu() - expected).norm() / expected.norm())


@LENGTHS
@pytest.mark.parametrize("signs", SIGNS)
def test_dense(gpu, k, signs):
    """The rows repeat, so that tiles fill the chip and none has its K split."""
    x, data, scales = operands(16, 64, k, signs)
    y = calls.multiply("w4a8", "prepared", x.repeat(64, 1), data.repeat(33, 1), scales.repeat(33, 1), device=gpu.device)
    assert error(y, oracle.product(x, data, scales, "fp8")[0].repeat(64, 33)) < 0.01


@LENGTHS
@torch.no_grad()
def test_experts(gpu, k):
    x, data, scales = operands(16, 64, k, "positive")
    gate_up = data.repeat(2, 1, 1), scales.repeat(2, 1, 1) - k.bit_length() + 2
    down = oracle.quantize(torch.rand(2, k, 32, generator=torch.Generator().manual_seed(0)))
    ids, weights = torch.arange(16)[:, None] % 2, torch.ones(16, 1)
    layer = mx.Experts(gate_up, down, quantize_input="fp8").to(gpu.device)
    y = layer(*(each.repeat(64, 1) for each in gpu.put(x, ids, weights)))
    assert error(y[-16:], oracle.experts(x, ids, weights, gate_up, down, quantize_input="fp8")) < 0.01


@pytest.mark.parametrize("k", [16384, 16416, 32800])
@pytest.mark.parametrize("rows", [3, 100, 1500])
def test_each_row_of_an_experts_product_is_right_where_sums_are_put_aside(gpu, k, rows):
    """Before the hidden values are rounded, which can move one near a tie, and so a narrow layer's row, a step."""
    arguments = expert_layers.layer(experts=2, hidden=k, inner=32)
    x, ends = expert_layers.routed(arguments, rows, 1)[0], [rows // 3, rows]
    weight, offsets = mx.prepare_weight(*gpu.put(*arguments["gate_up"])), gpu.put(torch.tensor(ends).int())
    y = mx.grouped_matmul(gpu.put(x), weight, offsets, quantize_input="fp8", dtype=torch.float32).cpu()
    expected, _ = oracle.grouped_product(x, *arguments["gate_up"], ends, "fp8")
    assert ((y - expected).norm(dim=1) < 0.005 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("k", [4096, 14336, 65536])
@pytest.mark.parametrize("signs", [*SIGNS, "random"])
def test_only_mixed_signs_take_hoppers_fp8_route(k, signs):
    offline, launches = pytest.importorskip("offline", exc_type=ImportError), []
    _, data, scales = calls.operands(1, 64, k) if signs == "random" else operands(1, 64, k, signs)
    with offline.pretend(offline.target_named("sm_90"), lambda step, tensors: launches.append(step)):
        mx.matmul(torch.empty(256, k, dtype=torch.bfloat16), mx.prepare_weight(data, scales), quantize_input="fp8")
    assert bool(launches[-1].arguments["SPEC"].fp8) == (signs == "random")
