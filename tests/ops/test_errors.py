"""Bad arguments get a ValueError or TypeError that names them, before anything is written."""

import importlib.util

import pytest
import torch
import torch.distributed as dist

import calls
import mxfp4_gemm as mx
import oracle
from mxfp4_gemm.ops import weight

X, W, S = calls.operands(4, 64, 64)
SHUFFLED = mx.preshuffle(W, S)
WEIGHT, EXPERTS = mx.prepare_weight(W, S), mx.prepare_weight(W.view(2, 32, 32), S.view(2, 32, 2))
ENDS = torch.tensor([1, 4], dtype=torch.int32)
BATCH = X.view(2, 2, 64), W.view(2, 32, 32), S.view(2, 32, 2)
A4W4 = mx.quantize(X)[0], mx.shuffle_weight(W), mx.e8m0_shuffle(mx.quantize(X)[1]), mx.e8m0_shuffle(S)

# Each takes an output to write, (4, 64).
WRONG_VALUES = {
    r"w_scales has shape \(2, 64\).*look transposed": lambda y: mx.gemm_a16wfp4(X, W, S.T.contiguous(), y=y),
    "plain weights: call preshuffle": lambda y: mx.gemm_a16wfp4_preshuffle(X, W, S, y=y),
    "preshuffled weights": lambda y: mx.gemm_a16wfp4(X, *SHUFFLED, y=y),
    "plain scales": lambda y: mx.gemm_a16wfp4_preshuffle(X, SHUFFLED[0], S, y=y),
    "NVFP4": lambda y: mx.gemm_a16wfp4(X, W, S.repeat(1, 2), y=y),
    "K is 48; expected a multiple of 32": lambda y: mx.gemm_a16wfp4(X[:, :48], W[:, :24], S, y=y),
    r"x has shape \(1, 4, 64\)": lambda y: mx.gemm_a16wfp4(X[None], W, S, y=y),
    r"y has shape \(3, 64\)": lambda y: mx.gemm_a16wfp4(X, W, S, y=y[:3]),
    "y .* overlaps itself": lambda y: mx.gemm_a16wfp4(X, W, S, y=y[:1].expand(4, 64)),
    "y overlaps x": lambda y: mx.gemm_a16wfp4(y, W, S, y=y),
    "BLOCK_SIZE_X": lambda y: mx.gemm_a16wfp4(X, W, S, y=y, config={"BLOCK_SIZE_X": 4}),
    "NUM_KSPLIT'. is 0": lambda y: mx.gemm_a16wfp4(X, W, S, y=y, config={"NUM_KSPLIT": 0}),
    "x_scales has shape": lambda y: mx.gemm_afp4wfp4(A4W4[0], W, S, S, y=y),
    "beta is 0": lambda y: mx.gemm_a4w4(*A4W4, y),
    "rounding is 'up'": lambda y: mx.quantize(X, rounding="up"),
    "K is 36; expected a multiple of 32": lambda y: mx.quantize(X[:, :36]),
    "K is 34; expected a multiple of 4": lambda y: mx.dynamic_mxfp4_quant(X[:, :34]),
    "multiple of 16": lambda y: mx.preshuffle(W[:8], S[:8]),
    "layout is": lambda y: mx.shuffle_weight(W, (32, 16)),
    "activation is 'tanh'": lambda y: mx.matmul(X, WEIGHT, activation="tanh", out=y),
    r"bias has shape \(3,\)": lambda y: mx.matmul(X, WEIGHT, bias=torch.ones(3), out=y),
    r"expected \(\.\.\., 64\)": lambda y: mx.matmul(X[:, :32], WEIGHT, out=y),
    r"out has shape \(4, 64\); expected \(3, 64\)": lambda y: mx.matmul(X[:3], WEIGHT, out=y),
    "out overlaps bias": lambda y: mx.matmul(X, WEIGHT, bias=y[0], out=y),
    "out overlaps partials": lambda y: mx.splitk_reduce(y, out=y),
    "grouped_matmul takes a stack": lambda y: mx.matmul(X, EXPERTS, out=y),
    "matmul takes one matrix": lambda y: mx.grouped_matmul(X, WEIGHT, ENDS, out=y),
    "leading 0": lambda y: mx.grouped_matmul(X, EXPERTS, torch.tensor([0, 1, 4]).int(), out=y[:, :32]),
    "a row for each expert": lambda y: mx.grouped_matmul(X, EXPERTS, ENDS, bias=torch.ones(32), out=y[:, :32]),
    r"expected \(M, 64\)": lambda y: mx.grouped_matmul(X[None], EXPERTS, ENDS, out=y[:, :32]),
    r"w has shape \(2, 32, 32\); expected \(1, N, 32\)": lambda y: mx.batched_gemm_a16wfp4(X[None], *BATCH[1:]),
    "y_scale .* one element": lambda y: mx.batched_gemm_a16wfp4(*BATCH, y=y.view(2, 4, 32), y_scale=torch.ones(2)),
    r"y has shape \(4, 2, 32\)": lambda y: mx.batched_gemm_a16wfp4(*BATCH, y=y.view(4, 2, 32)),
    "max_m is -1": lambda y: mx.warmup(WEIGHT, -1),
    "activation is 'step'": lambda y: mx.warmup(WEIGHT, 4, activation="step"),
}
WRONG_TYPES = {
    "x's dtype is torch.float32": lambda y: mx.gemm_a16wfp4(X.float(), W, S, y=y),
    "looks unquantised": lambda y: mx.gemm_a16wfp4(X, W.bfloat16(), S, y=y),
    "looks quantised already": lambda y: mx.gemm_a16wfp4(A4W4[0], W, S, y=y),
    "w is list": lambda y: mx.gemm_a16wfp4(X, [], S, y=y),
    "atomic_add is dtype": lambda y: mx.gemm_a16wfp4(X, W, S, torch.bfloat16, y=y),
    "dtype is torch.float64": lambda y: mx.gemm_a16wfp4(X, W, S, dtype=torch.float64),
    "config is list": lambda y: mx.gemm_a16wfp4(X, W, S, y=y, config=[]),
    "call prepare_weight": lambda y: mx.matmul(X, W, out=y),
    "NVFP4 scales": lambda y: mx.prepare_weight(W, S.view(torch.float8_e4m3fn)),
    "offsets' dtype is torch.int64": lambda y: mx.grouped_matmul(X, EXPERTS, ENDS.long(), out=y[:, :32]),
    "offsets is list": lambda y: mx.grouped_matmul(X, EXPERTS, [1, 4], out=y[:, :32]),
}


@pytest.mark.parametrize("message", [*WRONG_VALUES, *WRONG_TYPES])
def test_the_error_names_the_argument(message):
    y = torch.full((4, 64), 7.0, dtype=torch.bfloat16)
    with pytest.raises(ValueError if message in WRONG_VALUES else TypeError, match=message):
        (WRONG_VALUES | WRONG_TYPES)[message](y)
    assert (y == 7).all()


def test_operands_on_two_devices(gpu):
    with pytest.raises(ValueError, match="w is on cpu; expected cuda:0"):
        mx.gemm_a16wfp4(gpu.put(X), W, S)
    with pytest.raises(ValueError, match="offsets is on cpu"):
        mx.grouped_matmul(gpu.put(X), EXPERTS.to(gpu.device), ENDS)


@pytest.fixture
def distribute():
    if not dist.is_available():
        pytest.skip("this torch has no DTensor")
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield lambda tensor: DTensor.from_local(tensor, DeviceMesh("cpu", [0]), [Replicate()])
    dist.destroy_process_group()


def test_a_dtensor_is_named(distribute):
    y = torch.zeros(4, 64)
    for name, call in [
        ("x", lambda: mx.matmul(distribute(X), WEIGHT)),
        ("bias", lambda: mx.matmul(X, WEIGHT, bias=torch.nn.Parameter(distribute(y[0])))),
        ("out", lambda: mx.matmul(X, WEIGHT, out=distribute(y))),
        ("w", lambda: mx.matmul(X, weight.assemble(distribute(W), S, WEIGHT._kind))),
        ("offsets", lambda: mx.grouped_matmul(X, EXPERTS, distribute(ENDS))),
        ("scales", lambda: mx.prepare_weight(W, distribute(S))),
        ("x", lambda: mx.quantize(distribute(X))),
        ("w", lambda: mx.gemm_a16wfp4(X, distribute(W), S)),
        ("y", lambda: mx.gemm_a16wfp4(X, W, S, y=distribute(y))),
        ("partials", lambda: mx.splitk_reduce(distribute(y))),
    ]:
        with pytest.raises(TypeError, match=f"^{name} is a DTensor.*to_local"):
            call()


def test_a_weight_from_another_copy_is_named_with_its_remedy():
    spec = importlib.util.spec_from_file_location("mxfp4_gemm.ops.other_weight", weight.__file__)
    spec.loader.exec_module(other := importlib.util.module_from_spec(spec))
    foreign = other.prepare_weight(W, S)
    with pytest.raises(TypeError, match=r"another loaded copy.*other_weight.*prepare_weight\(\*weight.unpack\(\)\)"):
        mx.matmul(X, foreign)
    oracle.assert_close(mx.matmul(X, mx.prepare_weight(*foreign.unpack())), *oracle.product(X, W, S, False))


def test_columns_of_one_buffer_do_not_overlap():
    buffer = torch.cat([X, X], 1)
    assert torch.equal(mx.matmul(buffer[:, :64], WEIGHT, out=buffer[:, 64:]), mx.matmul(X, WEIGHT))
