"""Inputs on which other MXFP4 libraries have failed. Rounding, errors, ops and graphs have files of their own."""

import pytest
import torch

import calls
import mxfp4_gemm
import oracle
from calls import check, multiply, ones, operands

every_form = pytest.mark.parametrize("mode, layout", calls.FORMS)


def needs_memory(backend, gigabytes):
    if torch.cuda.get_device_properties(backend.device).total_memory < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GB of GPU memory")


@every_form
def test_the_tail_of_k_is_masked(backend, mode, layout):
    assert (multiply(mode, layout, *ones(4, 64, 2880), place=calls.inset, device=backend.device) == 2880).all()


@pytest.mark.parametrize("mode", ["w4a4", "prequantized", "weight_only"])
def test_odd_shapes_leave_out_padding_and_rows_past_the_last(backend, mode):
    check(backend, mode, "shuffled", *operands(33, 2112, 320))


@pytest.mark.parametrize("layout", ["plain", "shuffled"])
def test_every_partial_is_written(backend, layout):
    for m in range(1, 129):
        assert (multiply("w4a4", layout, *ones(m, 256, 512), device=backend.device) == 512).all()


def test_bytes_are_not_elements(backend):
    x, data, scales = backend.put(*ones(32, 8192, 8192))
    assert (mxfp4_gemm.gemm_a16wfp4_preshuffle(x, *mxfp4_gemm.preshuffle(data, scales)) == 8192).all()


def test_quantising_past_32_bit_offsets(backend):
    if backend.name == "cpu":  # the same offsets, with few rows between them
        x = (
            torch.zeros(0, dtype=torch.bfloat16)
            .set_(torch.UntypedStorage(2**32 + 2**17))
            .as_strided((2, 53248), (2**31, 1))
        )
    else:
        needs_memory(backend, 16)
        x = torch.zeros(40960, 53248, dtype=torch.bfloat16, device=backend.device)
    row = operands(1, 1, 53248)[0]
    x[-1:] = row
    data, scales = mxfp4_gemm.quantize(x)
    assert all(map(torch.equal, (data[-1:].cpu(), scales[-1:].cpu()), oracle.quantize(row)))


@pytest.mark.parametrize("layout", ["plain", "prepared"])
def test_weights_past_32_bit_offsets(gpu, layout):
    needs_memory(gpu, 24)
    x, data, scales = operands(3, 64, 8192)
    many = [part.repeat(8200, 1) for part in gpu.put(data, scales)]
    y = multiply("w4a4", layout, x, *many, device=gpu.device)
    oracle.assert_close(y[:, -64:], *oracle.product(x, data, scales, True))


@pytest.mark.parametrize("mode, dtype", [("w4a4", torch.bfloat16), ("weight_only", torch.bfloat16)])
def test_x_and_y_past_32_bit_offsets(gpu, mode, dtype):
    needs_memory(gpu, 24)
    x, data, scales = operands(64, 1024, 1024, dtype)
    y = multiply(mode, "prepared", gpu.put(x).repeat(32800, 1), data, scales, device=gpu.device, dtype=dtype)
    oracle.assert_close(y[-64:], *oracle.product(x, data, scales, mode == "w4a4"))


@pytest.mark.parametrize("mode, layout", [form for form in calls.FORMS if form[1] != "shuffled"])
def test_an_odd_shard_is_taken(backend, mode, layout):
    assert (multiply(mode, layout, *ones(4, 130, 256), device=backend.device) == 256).all()


@every_form
def test_scale_0_is_not_zero(backend, mode, layout):
    x, data, scales = ones(4, 64, 128)
    assert (multiply(mode, layout, x * 2.0**112, data, scales * 0, device=backend.device) == 2**-8).all()


@every_form
def test_scale_255_is_nan_in_its_own_column(backend, mode, layout):
    x, data, scales = ones(4, 64, 128)
    scales[17, 2] = scales[40, 3] = 255
    data[40] = 0
    y = multiply(mode, layout, x, data, scales, device=backend.device).cpu()
    broken = torch.isin(torch.arange(64), torch.tensor([17, 40]))
    assert y[:, broken].isnan().all() and (y[:, ~broken] == 128).all()


@every_form
def test_fp16_does_not_overflow_on_the_way(backend, mode, layout):
    x, data, scales = ones(4, 64, 128, torch.float16)
    y = multiply(mode, layout, x * 65504, data, scales - 20, device=backend.device, dtype=torch.float16)
    assert (y == (65504 if mode == "weight_only" else 65536) * 128 / 2**20).all()
