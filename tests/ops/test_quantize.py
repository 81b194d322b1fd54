"""The quantisers, the dequantiser and the shuffles, byte for byte."""

import pytest
import torch

import calls
import mxfp4_gemm
import oracle

ROUNDINGS = ["even", "floor", "rceil", "ceil"]
INF, NAN, LARGEST = float("inf"), float("nan"), torch.finfo(torch.bfloat16).max
# A block, then its scale and data under each of ROUNDINGS.
CORNERS = [
    ([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], ["127:07224466"] * 3 + ["128:05112244"]),
    ([-6, -0.25, -0.0, -0.125, 0.5, -5], ["127:8f88e1"] * 3 + ["128:8d88c0"]),
    ([6.96875, 1], ["127:27", "127:27", "128:15", "128:15"]),
    ([7, 1], ["128:16", "127:27", "128:16", "128:16"]),
    ([], ["0:"] * 4),
    ([2**-125, 2**-127], ["0:26"] * 4),
    ([LARGEST, 1], ["253:06", "252:07", "253:06", "253:06"]),
    ([NAN, 1], ["255:"] * 4),
    ([INF, 1], ["255:"] * 4),
    ([-INF, 1], ["255:"] * 4),
    ([2, -0.625], ["126:a6"] * 4),  # a tie goes to the even code
    ([0.5, 6], ["127:71"] * 3 + ["128:50"]),  # the even element is the low nibble
]


def every_value(dtype):
    """Each 16-bit pattern as a block's largest, and among blocks that are led by values a few binades above it."""
    values = torch.arange(65536).to(torch.int16).view(dtype)
    alone = torch.zeros(65536, 32, dtype=dtype)
    alone[:, 5] = values
    runs = values.view(-1, 16).repeat(5, 1)
    leaders = runs[:, :1].float().abs() * torch.tensor([1.5, 3, 5, 12, 29]).repeat_interleave(4096)[:, None]
    return torch.cat([alone, torch.cat([leaders.to(dtype).expand(-1, 16), runs], 1)]).view(-1, 1024)


def assert_same_values(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.to(actual.dtype), rtol=0, atol=0, equal_nan=True)


def assert_same_bytes(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == torch.uint8 and ours.is_contiguous() and torch.equal(ours.cpu(), theirs)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_corner_blocks(backend, rounding):
    x = torch.tensor([block + [0] * (32 - len(block)) for block, _ in CORNERS], dtype=torch.bfloat16)
    for data, scales in mxfp4_gemm.quantize(backend.put(x), rounding=rounding), oracle.quantize(x, rounding):
        found = [
            f"{scale.item()}:" + bytes(row.tolist()).rstrip(b"\0").hex()
            for row, scale in zip(data, scales, strict=True)
        ]
        assert found == [expected[ROUNDINGS.index(rounding)] for _, expected in CORNERS]


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("dtype", calls.HALVES)
def test_every_value(backend, dtype, rounding):
    x = every_value(dtype)
    assert_same_bytes(mxfp4_gemm.quantize(backend.put(x), rounding=rounding), oracle.quantize(x, rounding))


@pytest.mark.parametrize("layout", ["plain", "prepared"])
@pytest.mark.parametrize("dtype", calls.HALVES)
def test_every_value_through_the_quantiser_inside_a_gemm(backend, layout, dtype):
    x = every_value(dtype).view(-1, 32)
    expected = oracle.dequantize(*oracle.quantize(x))
    # The contract ends where a value leaves bf16's range, or a product fp32's normal range.
    covered = ~((expected.abs() > LARGEST) | ((expected != 0) & (expected.abs() < 2**-126))).any(1)
    y = calls.multiply("w4a4", layout, x, *oracle.quantize(torch.eye(32)), device=backend.device)
    assert_same_values(y.cpu()[covered], expected[covered])


def test_fp32_is_rounded_once(backend):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    x = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), -ties])[None]
    x = x * 2.0 ** torch.arange(-140, 125)[:, None]
    assert_same_bytes(mxfp4_gemm.quantize(backend.put(x)), oracle.quantize(x))


def test_the_oracle_rounds_elements_as_ml_dtypes_does():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    x = torch.linspace(-6, 6, 31 * 193).bfloat16().view(-1, 31)
    data, scales = oracle.quantize(torch.cat([x, torch.full((193, 1), 6.0)], 1))
    expected = x.float().numpy().astype(ml_dtypes.float4_e2m1fn).astype("float64")
    assert torch.equal(oracle.dequantize(data, scales)[:, :31], torch.from_numpy(expected))


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_blocks_agree_with_torchao(rounding):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = calls.operands(64, 1, 1024)[0]
    scales, data = mx.to_mx(x, torch.float4_e2m1fn_x2, 32, mx.ScaleCalculationMode[rounding.upper()])
    assert_same_bytes(mxfp4_gemm.quantize(x, rounding=rounding), (data.view(torch.uint8), scales.view(torch.uint8)))


@pytest.mark.parametrize("place", [calls.misaligned, calls.column_major])
def test_odd_strides_and_leading_dimensions(backend, place):
    x = calls.operands(15, 1, 96)[0].view(3, 5, 96)
    data, scales = oracle.quantize(x)
    assert_same_bytes(mxfp4_gemm.quantize(place(backend.put(x))), (data, scales))
    y = mxfp4_gemm.dequantize(*map(place, backend.put(data, scales)))
    assert_same_values(y, oracle.dequantize(data, scales))


@pytest.mark.parametrize("m, k", [(1, 32), (37, 1312), (257, 256), (0, 64)])
def test_odd_shapes_with_shuffled_scales(backend, m, k):
    x = calls.operands(m, 1, k)[0]
    data, scales = oracle.quantize(x)
    assert_same_bytes(mxfp4_gemm.dynamic_mxfp4_quant(backend.put(x)), (data, scales))
    shuffled = oracle.shuffle_scales(scales)
    assert_same_bytes(mxfp4_gemm.dynamic_mxfp4_quant(backend.put(x), shuffle=True), (data, shuffled))
    assert torch.equal(mxfp4_gemm.e8m0_shuffle(backend.put(scales)).cpu(), shuffled)


def quantized_as_if_padded(x):
    data, scales = oracle.quantize(torch.cat([x, x.new_zeros(len(x), -x.shape[1] % 32)], 1))
    return data[:, : x.shape[1] // 2], scales


@pytest.mark.parametrize("m, k", [(1, 4), (37, 1284), (0, 36)])
def test_aiters_quantiser_takes_a_partial_block(backend, m, k):
    x = calls.operands(m, 1, 1312)[0][:, :k]
    data, scales = quantized_as_if_padded(x)
    assert_same_bytes(mxfp4_gemm.dynamic_mxfp4_quant(backend.put(x)), (data, scales))
    shuffled = mxfp4_gemm.dynamic_mxfp4_quant(backend.put(x), shuffle=True)
    assert_same_bytes(shuffled, (data, oracle.shuffle_scales(scales)))


def test_a_partial_block_under_torch_compile():
    torch.compiler.reset()
    compiled = torch.compile(mxfp4_gemm.dynamic_mxfp4_quant, backend="aot_eager", fullgraph=True, dynamic=True)
    for m, k in (5, 100), (9, 100), (9, 64), (3, 36):
        x = calls.operands(m, 1, 128)[0][:, :k].contiguous()
        data, scales = quantized_as_if_padded(x)
        assert_same_bytes(compiled(x, shuffle=True), (data, oracle.shuffle_scales(scales)))


def test_every_code_dequantises_at_every_scale(backend):
    data = torch.arange(256, dtype=torch.uint8).repeat(256, 1)
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 16)
    typed = backend.put(data).view(torch.float4_e2m1fn_x2), backend.put(scales).view(torch.float8_e8m0fnu)
    for dtype in 2 * [*calls.HALVES, torch.float32]:  # no call may reuse the kernel of another type
        assert_same_values(mxfp4_gemm.dequantize(*typed, dtype), oracle.dequantize(data, scales))


def test_shuffles_follow_the_offset_formulas(backend):
    _, data, scales = calls.operands(1, 48, 320)
    expected = oracle.grouped(oracle.shuffle_weight(data), 16), oracle.grouped(oracle.shuffle_scales(scales), 32)
    assert_same_bytes(mxfp4_gemm.preshuffle(*backend.put(data, scales)), expected)
    typed = mxfp4_gemm.shuffle_weight(backend.put(data).view(torch.float4_e2m1fn_x2))
    assert typed.dtype == torch.float4_e2m1fn_x2
    assert torch.equal(typed.view(torch.uint8).cpu(), oracle.shuffle_weight(data))
