"""The package inside torch: ops, torch.compile, autograd, CUDA graphs, streams and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx

import calls
import mxfp4_gemm
import oracle
from mxfp4_gemm._ops import ops

every_form = pytest.mark.parametrize("mode, layout", calls.FORMS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_ops_declare_what_they_do(backend):
    x, data, scales = backend.put(*calls.operands(4, 64, 128))
    y, ends = x.new_zeros(4, 64), backend.put(torch.tensor([3], dtype=torch.int32))
    one, stack = mxfp4_gemm.prepare_weight(data, scales), mxfp4_gemm.prepare_weight(data[None], scales[None])
    choices = x.dtype, "False", "even", None, False
    functional = {
        ops.quantize: (x, "even", True),
        ops.dequantize: (data, scales, x.dtype),
        ops.shuffle_weight: (data,),
        ops.e8m0_shuffle: (scales,),
    }
    for name, out, *arguments in [
        ("gemm", y, x, None, data, scales, None, "a16wfp4", x.dtype, [], False, False, 1.0, 1.0),
        ("splitk_reduce", y, x[None, :, :64], None, "relu", x.dtype),
        ("matmul", y, x, one._data, one._scales, None, None, list(one._kind), *choices),
        ("grouped_matmul", y, x, stack._data, stack._scales, None, ends, list(stack._kind), *choices),
        ("batched_gemm", y[None], x[None], data[None], scales[None], None, x.dtype, [], False, "True"),
    ]:
        functional |= {getattr(ops, name): tuple(arguments), getattr(ops, f"{name}_out"): (out, *arguments)}
    for op, arguments in functional.items():
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@every_form
def test_one_graph_serves_every_m(backend, mode, layout):
    counter, (_, data, scales) = CompileCounter(), calls.ragged(layout)
    function, _ = calls.bind(mode, layout, *calls.ragged(layout), device=backend.device)
    compiled = torch.compile(lambda *arguments: function(*arguments), backend=counter, fullgraph=True, dynamic=True)
    for m in (37, 40, 61):
        x = calls.ragged(layout, m)[0]
        y = compiled(*calls.bind(mode, layout, x, data, scales, device=backend.device)[1])
        oracle.assert_close(y, *oracle.product(x, data, scales, mode != "weight_only"))
    assert counter.frame_count == 1


def test_inductor_keeps_outputs_partials_and_stacks(backend):
    x, data, scales = calls.ragged("shuffled")
    on_device = backend.put(data, scales)
    shuffled, experts = (
        mxfp4_gemm.preshuffle(*on_device),
        mxfp4_gemm.prepare_weight(*(part[None] for part in on_device)),
    )

    @torch.compile(fullgraph=True, dynamic=True)
    def run(x, y, ends):
        mxfp4_gemm.gemm_a16wfp4_preshuffle(x, *shuffled, y=y)
        partials = mxfp4_gemm.gemm_a16wfp4_preshuffle(x, *shuffled, config={"NUM_KSPLIT": 3}, skip_reduce=True)
        batched = mxfp4_gemm.batched_gemm_a16wfp4(x[None], *(part[None] for part in on_device))
        grouped = mxfp4_gemm.grouped_matmul(x, experts, ends, quantize_input=True)
        return partials, -mxfp4_gemm.splitk_reduce(partials), batched[0], grouped

    y = torch.zeros(37, 144, device=backend.device)
    partials, negated, *others = run(backend.put(x), y, backend.put(torch.tensor([37], dtype=torch.int32)))
    assert partials.shape == (3, 37, 144)
    for result in (y, -negated, *others):
        oracle.assert_close(result, *oracle.product(x, data, scales, True))


def test_make_fx_records_the_op():
    x, data, scales = calls.operands(4, 64, 128)
    traced = make_fx(lambda x: mxfp4_gemm.gemm_a16wfp4(x, data, scales))(torch.zeros_like(x))
    oracle.assert_close(traced(x), *oracle.product(x, data, scales, True))


@pytest.mark.parametrize("name", ["gemm", "y", "reduce", "out", "grouped", "batched"])
def test_a_missing_gradient_raises(name):
    x, data, scales = calls.operands(4, 64, 128)
    y, stack, ends = torch.zeros(4, 64), (data[None], scales[None]), torch.tensor([4]).int()
    result = {
        "gemm": lambda x: mxfp4_gemm.gemm_a16wfp4(x, data, scales),
        "y": lambda x: mxfp4_gemm.gemm_a16wfp4(x, data, scales, y=y),
        "reduce": mxfp4_gemm.splitk_reduce,
        "out": lambda x: mxfp4_gemm.matmul(x, mxfp4_gemm.prepare_weight(data, scales), out=y),
        "grouped": lambda x: mxfp4_gemm.grouped_matmul(x, mxfp4_gemm.prepare_weight(*stack), ends, out=y),
        "batched": lambda x: mxfp4_gemm.batched_gemm_a16wfp4(x[None], *stack),
    }[name](x.requires_grad_())
    with pytest.raises(NotImplementedError, match="no gradient"):
        (result.sum() + x.sum()).backward()


def test_autocast_and_matmul_precision_change_nothing():
    x, data, scales = calls.ragged("shuffled", dtype=torch.float16)
    expected = calls.multiply("weight_only", "shuffled", x, data, scales)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(calls.multiply("weight_only", "shuffled", x, data, scales), expected)


@every_form
def test_a_graph_replays_beside_eager_calls_on_another_stream(gpu, mode, layout):
    x, data, scales = calls.operands(64, 128, 8192)  # every backend splits this K
    function, arguments = calls.bind(mode, layout, x, data, scales, device=gpu.device)
    expected = function(*arguments, dtype=torch.float32)
    oracle.assert_close(expected, *oracle.product(x, data, scales, mode != "weight_only"))
    graph, other = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        captured = function(*arguments, dtype=torch.float32)
    results = []
    for _ in range(100):
        captured.zero_()
        graph.replay()
        results.append(captured.clone())
        with torch.cuda.stream(other):
            results.append(function(*arguments, dtype=torch.float32))
    torch.cuda.synchronize()
    assert (torch.stack(results) == expected).all()


@pytest.mark.parametrize("quantize_input", [False, True])
def test_each_call_sees_what_the_one_before_it_wrote(gpu, quantize_input):
    """On Hopper the launches overlap, and the allocator hands a call's scratch to the next."""
    torch.use_deterministic_algorithms(False)  # its fills would separate the launches
    shift = mxfp4_gemm.prepare_weight(*gpu.put(*oracle.quantize(torch.eye(2048).roll(1, 0))))
    x = gpu.put(torch.randint(-4, 5, (16, 2048), generator=torch.Generator().manual_seed(0)).bfloat16())
    mxfp4_gemm.matmul(x, shift, quantize_input=quantize_input)
    graph, y = torch.cuda.CUDAGraph(), x
    with torch.cuda.graph(graph):
        for _ in range(200):
            y = mxfp4_gemm.matmul(y, shift, quantize_input=quantize_input)
    for _ in range(5):
        graph.replay()
        assert torch.equal(y, x.roll(200, 1))


def test_threads_with_streams_of_their_own(backend):
    x, data, scales = calls.ragged("plain")
    on_device = backend.put(x, data, scales)

    def work(power):
        with torch.cuda.stream(None if backend.name == "cpu" else torch.cuda.Stream()):
            scaled = on_device[0] * 2**power
            return [mxfp4_gemm.gemm_a16wfp4(scaled, *on_device[1:]) / 2**power for _ in range(10)][-1].cpu()

    on_device[0].cpu()  # waits for the copies
    with ThreadPoolExecutor(4) as pool:
        for y in pool.map(work, range(8)):
            oracle.assert_close(y, *oracle.product(x, data, scales, True))


def test_a_new_thread_may_begin_with_any_call(gpu):
    """Tall tiles need a tensor map, and encoding one a context. `out` leaves torch no cause to make that current."""
    x, data, scales = calls.operands(3 * 512, 256, 1024)
    weight, out = mxfp4_gemm.prepare_weight(*gpu.put(data, scales)), torch.empty(512, 256, device=gpu.device)
    expected = (each.split(512) for each in oracle.product(x, data, scales, False))
    for rows, *bounds in zip(gpu.put(x).split(512), *expected, strict=True):
        with ThreadPoolExecutor(1) as thread:
            oracle.assert_close(thread.submit(mxfp4_gemm.matmul, rows, weight, out=out).result(), *bounds)


@every_form
def test_no_call_waits_for_the_device(gpu, mode, layout):
    x, data, scales = calls.ragged(layout)
    function, arguments = calls.bind(mode, layout, x, data, scales, device=gpu.device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = function(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    oracle.assert_close(y, *oracle.product(x, data, scales, mode != "weight_only"))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    x, data, scales = calls.ragged("plain")
    y = calls.multiply("w4a4", "plain", x, data, scales, device="cuda:1")
    assert y.device.index == 1 and torch.cuda.current_device() == 0
    oracle.assert_close(y, *oracle.product(x, data, scales, True))
