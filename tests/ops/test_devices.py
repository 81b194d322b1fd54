"""Every op compares its operands' devices, and its fake refuses what the real call refuses."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import calls
import mxfp4_gemm as mx
import oracle
from mxfp4_gemm._ops import add_op_namespace_prefix, ops

X, W, S = calls.operands(4, 32, 64)
A, A_SCALES = oracle.quantize(X)
WEIGHT = mx.prepare_weight(W, S)
Y, BIAS, KIND = torch.full((4, 32), 7.0), torch.ones(32), list(WEIGHT._kind)
PACKED = {"x": A, "x_scales": A_SCALES, "w": W, "w_scales": S}
PREPARED = {"x": X, "weight": W, "the weight's scales": S, "bias": BIAS, "rotation": torch.eye(32)}
EXPERTS = {
    "x": X,
    "weight": W[None],
    "the weight's scales": S[None],
    "bias": Y[:1].clone(),
    "offsets": torch.tensor([4]).int(),
}
BATCH = {"x": X[None], "w": W[None], "w_scales": S[None], "y_scale": torch.ones(1)}
PARTIALS = {"partials": torch.ones(2, 4, 32), "bias": BIAS}
PRODUCT = KIND, X.dtype, "False", "even", None, False
# Each op's tensors, by the names that their public function has for them, and then its other arguments.
WRITING = {
    "batched_gemm": ({"y": Y[None]} | BATCH, X.dtype, [], False, "True"),
    "gemm": ({"y": Y} | PACKED | {"bias": BIAS}, "afp4wfp4", X.dtype, [], False, False, 1.0, 1.0),
    "grouped_matmul": ({"out": Y} | EXPERTS, *PRODUCT),
    "input_gradient": ({"out": X, "gradient": Y, "weight": W, "the weight's scales": S}, None, KIND, X.dtype),
    "matmul": ({"out": Y} | PREPARED, *PRODUCT),
    "splitk_reduce": ({"out": Y} | PARTIALS, None, X.dtype),
}
OPS = {
    "dequantize": ({"data": W, "scales": S}, X.dtype),
    "e8m0_shuffle": ({"scales": S},),
    "quantize": ({"x": X}, "even", False),
    "shuffle_weight": ({"data": W},),
    "tripwire": ({"source": Y}, False),
    **{op: (dict(list(tensors.items())[1:]), *others) for op, (tensors, *others) in WRITING.items()},
    **{f"{op}_out": arguments for op, arguments in WRITING.items()},
}
OPERANDS = [(op, name) for op, (tensors, *_) in OPS.items() if len(tensors) > 1 for name in tensors]


def call(op, change=lambda name, tensor: tensor):
    tensors, *others = OPS[op]
    return getattr(ops, op)(*(change(name, tensor.clone()) for name, tensor in tensors.items()), *others)


def test_each_op_has_one_schema_and_is_listed():
    prefix = add_op_namespace_prefix("")
    names = {name.removeprefix(prefix) for name in torch._C._dispatch_get_all_op_names() if name.startswith(prefix)}
    # The tests of `Experts` and of `fused_moe` have the others.
    others = {"experts", "shuffled_experts", "gate_gradient"}
    assert {name.removesuffix("_out") for name in names - OPS.keys()} == others
    for name in names & {f"{name}_out" for name in names}:
        returning, writing = (getattr(ops, each).default._schema for each in (name.removesuffix("_out"), name))
        assert [each.name for each in writing.arguments[1:]] == [each.name for each in returning.arguments]


@pytest.mark.parametrize("op", OPS)
def test_a_call_that_is_all_on_meta_gives_meta(op):
    result = call(op, lambda name, tensor: tensor.to("meta"))
    assert result is None if op.endswith("_out") else (result[0] if op == "quantize" else result).is_meta


@pytest.mark.parametrize("op, moved", OPERANDS)
@pytest.mark.parametrize("odd, rest", [("meta", "cpu"), ("cpu", "meta")])
def test_one_operand_on_another_device(op, moved, odd, rest):
    with pytest.raises(ValueError, match=f"^{moved} is on {odd}; expected {rest}|expected {odd}, where {moved} is"):
        call(op, lambda name, tensor: tensor.to(odd if name == moved else rest))


@pytest.mark.parametrize("op, moved", OPERANDS)
def test_one_fake_operand_on_another_device(op, moved):
    def fake(name, tensor):
        with mode:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta" if name == moved else "cpu")

    mode = FakeTensorMode()
    with pytest.raises(ValueError, match=f"^{moved} is on meta|where {moved} is"):
        call(op, fake)


def outcome(op, changed, change, device):
    try:
        call(op, lambda name, tensor: (change(tensor) if name == changed else tensor).to(device))
    except (TypeError, ValueError) as error:
        return type(error), str(error)
    return None


# A prepared weight's tensors are the package's own, and nothing checks them.
@pytest.mark.parametrize("op, name", [pair for pair in [*OPERANDS, ("quantize", "x")] if "weight" not in pair[1]])
def test_a_fake_refuses_what_the_real_call_does(op, name):
    changes = (lambda tensor: torch.cat([tensor, tensor[..., :1]], -1), torch.Tensor.double)
    real, fake = ([outcome(op, name, change, device) for change in changes] for device in ("cpu", "meta"))
    assert any(real) and fake == real


def test_public_calls_name_the_callers_arguments():
    y, hollow = Y.clone(), mx.prepare_weight(W.to("meta"), S.to("meta"))
    with pytest.raises(ValueError, match="^weight is on meta; expected cpu, where x is"):
        mx.matmul(X.view(2, 2, 64), hollow)
    with pytest.raises(ValueError, match="^bias is on meta"):
        mx.matmul(X, WEIGHT, bias=BIAS.to("meta").requires_grad_(), out=y)
    with pytest.raises(ValueError, match="^B_scale is on meta; expected cpu, where A is"):
        mx.gemm_a4w4(A, W, oracle.shuffle_scales(A_SCALES), oracle.shuffle_scales(S).to("meta"))
    assert torch.equal(y, Y) and not y.requires_grad


def test_the_checks_add_no_guard_on_m():
    def run(x, bias, out):
        mx.matmul(x, WEIGHT, bias=bias, out=out[0])
        mx.gemm_a16wfp4_preshuffle(x, *shuffled, prequant=False, y=out[1])
        return mx.splitk_reduce(mx.matmul(x, WEIGHT, dtype=torch.float32), dtype=torch.float32)

    torch.compiler.reset()
    counter, shuffled = CompileCounter(), mx.preshuffle(W, S)
    compiled = torch.compile(run, backend=counter, fullgraph=True, dynamic=True)
    for m in (5, 3, 32, 64, 300):
        x, out = calls.operands(m, 32, 64)[0], [torch.empty(m, 32), torch.empty(m, 32)]
        for y in compiled(x, torch.zeros(m, 32), out), *out:
            oracle.assert_close(y, *oracle.product(x, W, S, False))
    assert counter.frame_count == 1


def test_rows_that_data_decides_leave_the_other_checks():
    with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True) as mode:
        m = mode.shape_env.create_unbacked_symint()
        torch._check(m >= 0)
        x = torch.empty(m, 64, dtype=X.dtype)
        assert mx.matmul(x, WEIGHT, bias=BIAS).shape[1] == mx.gemm_a16wfp4(x, W, S).shape[1] == 32
        mx.matmul(x, WEIGHT, out=torch.empty(4, 32))  # m may well be 4
        with pytest.raises(ValueError, match=r"expected \(\.\.\., 64\)"):
            mx.matmul(torch.empty(m, 96, dtype=X.dtype), WEIGHT)
        with pytest.raises(TypeError, match="bias's dtype"):
            mx.matmul(x, WEIGHT, bias=torch.empty(32, dtype=torch.int32))
        with pytest.raises(ValueError, match="out is on meta"):
            mx.matmul(x, WEIGHT, out=torch.empty(4, 32, device="meta"))
