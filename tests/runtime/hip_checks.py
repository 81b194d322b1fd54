"""What `test_launcher.py` runs on the stub of AMD's runtime. Each result comes from machine code."""

import functools
from unittest import mock

import torch

import calls
import expert_layers as layers
import mxfp4_gemm
import oracle
from mxfp4_gemm.backends import cdna4, portable
from mxfp4_gemm.runtime import planning, routine
from stubbed_gpu import assert_repeats, launches, repeats

_OFFSET_LIMIT = 2**31


def _matmul(m, n, k, quantize_input):
    """By Triton, directly, and directly with fewer rows. Returns the kernels' names."""
    x, data, scales = calls.operands(m, n, k)
    weight, bias = mxfp4_gemm.prepare_weight(data, scales), torch.arange(n) - 30.0
    expected, magnitude = oracle.finish(*oracle.product(x, data, scales, quantize_input), bias)
    call, fewer_rows = (
        functools.partial(mxfp4_gemm.matmul, rows, weight, quantize_input=quantize_input, bias=bias)
        for rows in (x, x[:-1])
    )
    (first, second), shorter = repeats(call), launches(fewer_rows)
    routine.forget()
    assert_repeats(launches(fewer_rows), shorter)
    for y in first.result, second.result, shorter.result:
        oracle.assert_close(y, expected[: len(y)], magnitude[: len(y)])
    return first.dispatched


def each_product():
    kernels = [name for product in (False, "fp8", True) for name in _matmul(4, 48, 4096, product)]
    assert "reduce_kernel" in kernels, kernels  # and so scratch


def floats():
    (x, data, scales), addend = calls.operands(5, 48, 256), torch.arange(48.0)
    x_data, x_scales = oracle.quantize(x)
    operands = x_data, data, oracle.shuffle_scales(x_scales), oracle.shuffle_scales(scales)
    expected, magnitude = oracle.product(x, data, scales, True)
    call = functools.partial(mxfp4_gemm.gemm_a4w4, *operands, addend, x.dtype, 0.5, 2.0, False)
    for each in repeats(call):
        oracle.assert_close(each.result[:5], expected / 2 + 2 * addend, magnitude / 2 + 2 * addend)


@torch.no_grad()
def experts():
    arguments = layers.layer(hidden=128, inner=64, quantize_input=True, **layers.GPT_OSS)
    tensors = layers.routed(arguments, 7, 2)
    for each in repeats(functools.partial(mxfp4_gemm.Experts(**arguments), *tensors)):
        layers.assert_close(each.result, oracle.experts(*tensors, **arguments), quantize_input=True)


def large_route(arch):
    """The heuristic keeps it for sizes that the interpreter is slow at."""
    config, kernel = {
        "gfx950": (cdna4.Config(128, 256, 256, two_pass=True), "quadrants_kernel"),
        "gfx942": (portable.Config(16, 64, 128, 1, 4, 2, library=True), "expand_panel_kernel"),
    }[arch]
    with mock.patch.object(planning, "choose_config", return_value=config):
        assert kernel in _matmul(36, 48, 1024, True)


def past_2_gib():
    """Two values of M share a plan, and only the smaller one's x is within reach of 32-bit offsets."""
    x, data, scales = calls.operands(4, 48, 256)
    weight, expected = mxfp4_gemm.prepare_weight(data, scales), oracle.product(x, data, scales, False)
    stride = _OFFSET_LIMIT * 3 // 8 // x.itemsize

    def multiply(m):
        spread = torch.empty_strided(x[:m].shape, (stride, 1), dtype=x.dtype).copy_(x[:m])  # its gaps take no memory
        made = launches(functools.partial(mxfp4_gemm.matmul, spread, weight))
        oracle.assert_close(made.result, *(each[:m] for each in expected))
        return bool(made.dispatched)

    assert [multiply(m) for m in (3, 3, 4, 4, 3)] == [True, False, True, False, False]


def self_check():
    assert launches(functools.partial(mxfp4_gemm.self_check, "cpu")).seen
