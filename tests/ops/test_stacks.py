"""`grouped_matmul` and `batched_gemm_a16wfp4` against the oracle, on every backend."""

import pytest
import torch

import calls
import mxfp4_gemm
import oracle
from calls import ROUTINGS, stack

both_modes = pytest.mark.parametrize("quantize_input", [False, True])


def grouped(backend, x, data, scales, offsets, **options):
    weight = mxfp4_gemm.prepare_weight(*backend.put(data, scales))
    offsets = torch.tensor(offsets, dtype=torch.int32, device=backend.device)
    return mxfp4_gemm.grouped_matmul(backend.put(x), weight, offsets, **{"dtype": torch.float32} | options)


@both_modes
def test_odd_shapes_under_any_routing(backend, quantize_input):
    x, data, scales = stack(70, 5, 144, 2880)
    for offsets, ends in ROUTINGS:
        y = grouped(backend, x, data, scales, offsets, quantize_input=quantize_input)
        oracle.assert_close(y, *oracle.grouped_product(x, data, scales, ends, quantize_input))


@both_modes
@pytest.mark.parametrize("dtype, m, experts", [(torch.float16, 4, 37), (torch.bfloat16, 3001, 6)])
def test_odd_shapes_with_bias_activation_and_out(backend, quantize_input, dtype, m, experts):
    x, data, scales = stack(m, experts, 331, 352, dtype)
    generator = torch.Generator().manual_seed(0)
    ends = torch.randint(m, (experts,), generator=generator).sort().values.tolist()
    bias = (30 * torch.randn(331, experts, generator=generator)).to(dtype).T
    out = calls.inset(torch.ones(m, 331, dtype=dtype, device=backend.device))
    options = {"quantize_input": quantize_input, "bias": backend.put(bias), "activation": "silu", "out": out}
    assert grouped(backend, x, data, scales, ends, **options) is out
    oracle.assert_close(out, *oracle.grouped_product(x, data, scales, ends, quantize_input, bias, "silu"))


def test_nan_stays_with_its_expert_and_its_row(backend):
    x, data, scales = stack(70, 5, 144, 2880, torch.float16)
    scales[1], scales[2, 7, 3], x[2, 0], x[69] = 255, 255, float("nan"), float("nan")
    ends = [3, 3, 20, 41, 69]
    oracle.assert_close(grouped(backend, x, data, scales, ends), *oracle.grouped_product(x, data, scales, ends, False))


@pytest.mark.parametrize("m, experts, n, k", [(0, 2, 16, 64), (3, 0, 16, 64), (3, 2, 0, 64), (3, 2, 16, 0)])
def test_empty_stacks(backend, m, experts, n, k):
    x, data, scales = stack(m, experts, n, k)
    ends, bias = [min(m, 1), min(m, 2)][:experts], torch.arange(experts * n).float().view(experts, n) - 20
    y = grouped(backend, x, data, scales, ends, bias=backend.put(bias), activation="relu")
    oracle.assert_close(y, *oracle.grouped_product(x, data, scales, ends, False, bias, "relu"))
    batched = mxfp4_gemm.batched_gemm_a16wfp4(*backend.put(x.expand(experts, m, k), data, scales))
    assert torch.equal(batched.cpu(), torch.zeros(experts, m, n, dtype=torch.bfloat16))


@both_modes
def test_a_graph_follows_the_routing(gpu, quantize_input):
    x, data, scales = stack(70, 5, 144, 2880)
    offsets = torch.zeros(5, dtype=torch.int32, device=gpu.device)
    arguments = gpu.put(x), mxfp4_gemm.prepare_weight(*gpu.put(data, scales)), offsets
    mxfp4_gemm.grouped_matmul(*arguments, quantize_input=quantize_input, dtype=torch.float32)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = mxfp4_gemm.grouped_matmul(*arguments, quantize_input=quantize_input, dtype=torch.float32)
    for routing, ends in ROUTINGS:
        offsets.copy_(torch.tensor(routing))
        graph.replay()
        oracle.assert_close(y, *oracle.grouped_product(x, data, scales, ends, quantize_input))


@pytest.mark.parametrize("prequant", [False, True])
@pytest.mark.parametrize(
    "m, dtype, place",
    [(1, torch.float16, torch.clone), (37, torch.bfloat16, calls.inset), (150, torch.bfloat16, calls.misaligned)],
)
def test_odd_shapes_in_a_batch(backend, prequant, m, dtype, place):
    x, data, scales = stack(3 * m, 3, 131, 2880, dtype)
    arguments = map(place, backend.put(x.view(3, m, -1), data, scales))
    y = mxfp4_gemm.batched_gemm_a16wfp4(*arguments, torch.float32, prequant=prequant)
    assert y.shape == (3, m, 131)
    oracle.assert_close(y.flatten(0, 1), *oracle.grouped_product(x, data, scales, [m, 2 * m, 3 * m], prequant))


def test_a_batch_as_latent_attention_calls_it(backend):
    """x and y are (tokens, heads, features) in memory, y has spare rows, and a scale divides it."""
    x, data, scales = stack(4 * 21, 4, 512, 128)
    by_token = backend.put(x.view(4, 21, 128).transpose(0, 1).contiguous())
    y, y_scale = torch.full((24, 4, 512), 7.0, device=backend.device), backend.put(torch.tensor([3.0]))
    arguments = by_token.transpose(0, 1), *backend.put(data, scales)
    assert mxfp4_gemm.batched_gemm_a16wfp4(*arguments, y=y, transpose_bm=True, y_scale=y_scale) is y
    expected, magnitude = oracle.grouped_product(x, data, scales, [21, 42, 63, 84], True)
    oracle.assert_close(y[:21].transpose(0, 1).flatten(0, 1), expected / 3, magnitude / 3)
    assert (y[21:] == 7).all()


@pytest.mark.parametrize("dtype, activation, zero_scale", [(torch.bfloat16, None, 136), (torch.float16, "silu", 3)])
@pytest.mark.parametrize("offsets, ends", [calls.ROUTINGS[3], calls.ROUTINGS[5]])
def test_odd_shapes_of_the_experts_gradients(backend, offsets, ends, dtype, activation, zero_scale):
    x, data, scales = calls.stack(70, 5, 131, 352, dtype)
    scales -= 4
    data[:, 7, :16], scales[:, 7, 0] = 0, zero_scale  # the tiled layout stores the first of these as the NaN scale
    bias, upstream = torch.linspace(-1, 1, 5 * 131).view(5, 131), calls.operands(70, 1, 160)[0][:, :131].float()
    weight = mxfp4_gemm.prepare_weight(*backend.put(data, scales))
    leaves = [tensor.clone().requires_grad_() for tensor in backend.put(x, bias)]
    options = {"bias": leaves[1], "activation": activation, "dtype": torch.float32}
    y = mxfp4_gemm.grouped_matmul(leaves[0], weight, backend.put(torch.tensor(offsets, dtype=torch.int32)), **options)
    exact = [tensor.double().requires_grad_() for tensor in (x, bias)]
    expected = oracle.grouped_product(exact[0], data, scales, ends, False, exact[1], activation)[0]
    found = torch.autograd.grad(y, leaves, backend.put(upstream))
    for ours, theirs in zip(found, torch.autograd.grad(expected, exact, upstream.double()), strict=True):
        assert ((ours.cpu() - theirs).norm(dim=1) <= oracle.UNIT_ROUNDOFF[dtype] * theirs.norm(dim=1)).all()


def test_an_experts_batch_invariant_row_keeps_its_bits(backend):
    x, data, scales = calls.stack(600, 3, 131, 2080)
    scales[:, :, ::3] -= 9  # so that sums round, and their order shows
    weight = mxfp4_gemm.prepare_weight(*backend.put(data, scales))

    def last_row(m):
        offsets = backend.put(torch.tensor([m // 3, m // 2, m], dtype=torch.int32))
        return mxfp4_gemm.grouped_matmul(
            backend.put(x[-m:]), weight, offsets, dtype=torch.float32, batch_invariant=True
        )[-1:]

    oracle.assert_close(last_row(1), *oracle.product(x[-1:], data[2], scales[2], False))
    assert all(torch.equal(last_row(m), last_row(1)) for m in (20, 150, 600))
