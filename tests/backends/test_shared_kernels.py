"""Which calls share their kernels. Nothing is compiled here: Triton is only asked what it would compile for."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounter

import calls
import mxfp4_gemm
import oracle
from mxfp4_gemm.formats import prepared

pytest.importorskip("triton")

import offline

LEAST, MOST, SPAN = 127 - 30, 127 + 8, 20  # of ordinary scales
every_backend = pytest.mark.parametrize("arch", ["sm_90", "gfx950", "sm_80"])
both_modes = pytest.mark.parametrize("quantize_input", [False, True])


@pytest.fixture
def kernels(arch, monkeypatch):
    """The set of kernels that the test's calls have needed."""
    needed = set()
    monkeypatch.setattr(torch, "_scaled_mm", lambda *arguments, **options: None)

    def note(step, tensors):
        needed.add((step.kernel.__name__, str(offline.specialize(step, tensors, arch))))

    with offline.pretend(offline.target_named(arch), note):
        yield needed


def ordinary(seed, n=128, k=512):
    """Each row has a range of its own. Blocks of zeros have any scale but NaN."""
    generator = torch.Generator().manual_seed(seed)
    _, data, _ = calls.operands(1, n, k)
    tops, span = torch.randint(LEAST, MOST + 1, (n, 1), generator=generator), seed % (SPAN + 1)
    scales = (tops - torch.randint(span + 1, (n, k // 32), generator=generator)).clamp(min=LEAST)
    zeros = torch.rand(n, k // 32, generator=generator) < seed % 3 / 2
    scales = torch.where(zeros, torch.randint(255, scales.shape, generator=generator), scales)
    return torch.where(zeros.repeat_interleave(16, 1), data & 0x88, data), scales.to(torch.uint8)


@pytest.mark.parametrize("layout", prepared.LAYOUTS, ids=lambda layout: layout.name)
@given(st.integers(0, 10**6))
def test_ordinary_weights_are_alike_and_unpack_to_their_bits(layout, seed):
    *tensors, info = prepared.pack(*ordinary(seed), layout)
    assert info == prepared.pack(*calls.ones(1, 128, 512)[1:], layout)[2] == info._replace(**layout.when_ordinary)
    assert all(map(torch.equal, prepared.unpack(*tensors, info), ordinary(seed)))


@pytest.mark.parametrize("layout", prepared.LAYOUTS, ids=lambda layout: layout.name)
@pytest.mark.parametrize("n", [48, 96, 192])
def test_each_matrix_of_a_stack_unpacks_to_its_bits(monkeypatch, layout, n):
    """With or without padding, and in runs of rows that end inside a matrix."""
    monkeypatch.setattr(prepared, "_CHUNK_BYTES", 1)
    stack = [part.view(7, n, -1) for part in ordinary(5, n=7 * n)]
    *tensors, info = prepared.pack(*stack, layout)
    assert tuple(tensor.shape[1:] for tensor in tensors) == layout.shapes(n, 512)
    assert all(map(torch.equal, prepared.unpack(*tensors, info), stack))


@pytest.mark.parametrize("dtype", calls.HALVES)
@both_modes
def test_ordinary_weights_give_the_oracles_product(backend, dtype, quantize_input):
    for seed in (SPAN + 1, SPAN + 1 + SPAN, 3 * (SPAN + 1) + 1):
        data, scales = ordinary(seed)
        x, weight = torch.eye(512, dtype=dtype), mxfp4_gemm.prepare_weight(*backend.put(data, scales))
        y = mxfp4_gemm.matmul(backend.put(x), weight, quantize_input=quantize_input, dtype=torch.float32)
        assert torch.equal(y.cpu().double(), oracle.dequantize(data, scales).T)


@every_backend
@both_modes
def test_layers_of_one_shape_compile_once(kernels, quantize_input):
    torch.compiler.reset()
    counter, counts = CompileCounter(), set()
    for seed in range(12):
        layer = mxfp4_gemm.Linear(512, 128, bias=False, quantize_input=quantize_input, device="meta")
        layer.load_state_dict(dict(zip(("weight", "weight_scale"), ordinary(seed), strict=True)), assign=True)
        for dtype in calls.HALVES:
            torch.compile(layer, backend=counter, fullgraph=True)(torch.ones(300, 512, dtype=dtype))
        counts.add((counter.frame_count, len(kernels)))
    assert len(counts) == 1 and counter.frame_count == 2


@every_backend
@both_modes
def test_warmup_covers_every_m_and_every_stride(kernels, quantize_input):
    weight = mxfp4_gemm.prepare_weight(*calls.ones(1, 1024, 2048)[1:])
    mxfp4_gemm.warmup(weight, 300, quantize_input=quantize_input)
    warm = set(kernels)
    last_tokens = [torch.empty(batch, t, 2048, dtype=torch.bfloat16)[:, -1] for batch in (1, 4) for t in (2, 7, 100)]
    for x in (*last_tokens, *(torch.empty(m, 2048, dtype=torch.bfloat16) for m in range(1, 301, 7))):
        mxfp4_gemm.matmul(x, weight, quantize_input=quantize_input)
        mxfp4_gemm.matmul(x, weight, quantize_input=quantize_input, out=x.new_empty(len(x), 1024))
    assert warm and kernels == warm
