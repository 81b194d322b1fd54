"""`Experts` and the stacks' gradient, through the machine code. The interpreter refuses any access outside a tensor."""

import pytest
import torch

import calls
import expert_layers as layers
import mxfp4_gemm
import offline
from expert_layers import every_layer, every_product, layer, routed

from .cases import kernels, pinned_triton
from .device import TARGET, mi355x


class Layer:
    """Keeps the runs of its last call."""

    @torch.no_grad()
    def __call__(self, arguments, *tensors, **options):
        with mi355x() as self.runs:
            return mxfp4_gemm.Experts(**arguments)(*tensors, **options)


@pytest.fixture
def run():
    return Layer()


@every_layer
def test_each_kind_of_layer(run, tokens, top_k, dtype, choices):
    layers.check_layer(run, tokens, top_k, dtype, choices)
    # Few tokens leave the chip empty, so a long K is split.
    assert ("reduce" in kernels(run.runs)) == (8192 in choices.values())


@every_product
def test_routings(run, quantize_input):
    layers.check_routings(run, quantize_input, 70)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_expert_map(run, dtype):
    layers.check_expert_map(run, dtype, 33)


def test_many_picks(run):
    layers.check_many_picks(run, 1100)


@pytest.mark.parametrize("tokens, experts", [(60, 70), (300, 70)])
def test_a_skewed_routing(run, tokens, experts):
    layers.check_skewed_routing(run, tokens, experts)
    assert ("count" in kernels(run.runs)) == (tokens == 300)


def test_soft_caps_at_every_size(run):
    layers.check_soft_caps_at_every_size(run)


def test_fp16_does_not_overflow_on_the_way(run):
    layers.check_fp16_does_not_overflow_on_the_way(run)


def test_batch_invariant_rows_keep_their_bits(run):
    layers.check_batch_invariance(run, 40, False)


@pytest.mark.parametrize("dtype, hidden", [(torch.bfloat16, 128), (torch.float16, 96)], ids=["shuffled", "plain"])
def test_gradients(dtype, hidden):
    arguments = layer(hidden=hidden, inner=64)
    with mi355x() as runs:
        module = mxfp4_gemm.Experts(**arguments)
        layers.assert_gradients(module, module, arguments, *routed(arguments, 30, 2, dtype, among=6))
    assert kernels(runs).count("transposed") == 2 and "gate_gradient" in kernels(runs)


@pytest.mark.parametrize(
    "gate", [layers.KIMI, layers.STEP, layers.NEMOTRON, {"activation": "gelu", "limit": 1.0}], ids=str
)
def test_gradients_through_each_gate(gate):
    arguments = layer(hidden=128, inner=64, **gate)
    with mi355x():
        module = mxfp4_gemm.Experts(**arguments)
        layers.assert_gradients(module, module, arguments, *routed(arguments, 30, 2, among=6))


@pytest.mark.parametrize("m, n, k", [(40, 131, 352), (140, 64, 256)])
def test_a_dense_layers_gradient(m, n, k):
    with mi355x() as runs:
        calls.check_input_gradient(
            lambda *tensors: tensors if len(tensors) > 1 else tensors[0], m, n, k, torch.bfloat16
        )
    assert kernels(runs)[-1] == ("transposed" if m == 40 else "expand_columns")


@pinned_triton
@every_product
@pytest.mark.parametrize("tokens", [1, 512])
def test_a_real_size_has_no_spills(tokens, quantize_input):
    arguments = layer(experts=8, hidden=2880, inner=2880, quantize_input=quantize_input, **layers.GPT_OSS)
    launches = offline.compile_call(TARGET, lambda: mxfp4_gemm.Experts(**arguments)(*routed(arguments, tokens, 4)))
    assert launches and all(".vgpr_spill_count: 0" in compiled.asm["amdgcn"] for _, compiled in launches)
