"""What the benchmark times. Each contender prepares one copy of the weights and returns the call to time."""

import copy
import functools
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from mxfp4_gemm.formats import mxfp4
from workload import Product, Workload

Call = Callable[..., Any]
Maker = Callable[[], Call]
PRODUCTS: dict[str, Product] = {"Weight-only": False, "W4A4": True, "W4A8": "fp8"}


class Contender(NamedTuple):
    name: str
    setup: Callable[[Any], Maker]
    product: Product | None  # None when it computes none
    tolerance: float | None = None  # on the relative error; None holds every element to the package's accuracy
    needs_shuffle: bool = False
    variants: tuple[dict[str, Any], ...] = ({},)  # keywords for its call. It gets the best time of them
    back_to_back: bool = False  # even in a suite that puts a plain kernel before each call
    rotation: torch.Tensor | None = None
    tunes: bool = False  # its setup times kernels, so it must have the GPU to itself


@triton.jit
def _read_kernel(words: tl.tensor, sink: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sink + tl.program_id(0), tl.max(tl.load(words + places, mask=places < count, other=0)))


def _read(work: Workload) -> Maker:
    count = triton.cdiv(work.weight_bytes, 16) * 4
    block = 2048 if count < 1 << 21 else 4096
    sink = work.x.new_empty(triton.cdiv(count, block), dtype=torch.int32)

    def make() -> Call:
        words = torch.randint(1 << 30, (count,), dtype=torch.int32, device=sink.device)
        return lambda: _read_kernel[sink.shape](words, sink, count, block)

    return make


def _dense(work: Workload) -> Maker:
    weight = mxfp4.dequantize(work.data, work.scales).bfloat16()
    return lambda: functools.partial(F.linear, work.x, weight.clone())


def _prepared(package: ModuleType, work: Workload, **options: Any) -> Maker:
    return lambda: functools.partial(package.matmul, work.x, package.prepare_weight(work.data, work.scales), **options)


def _on_tensors(function: Callable[..., Any], arrange: Callable[..., Any] | None = None) -> Callable[[Workload], Maker]:
    def setup(work: Workload) -> Maker:
        weights = arrange(work.data, work.scales) if arrange else (work.data, work.scales)
        return lambda: functools.partial(function, work.x, *(tensor.clone() for tensor in weights))

    return setup


def humming_layer(input_config: dict[str, str], pair: mxfp4.Pair, bias: torch.Tensor | None = None) -> Any:
    """Humming's layer for a matrix or a stack."""
    from humming.layer import HummingLayer

    data, scales = pair
    with data.device:
        layer = HummingLayer(
            data.shape[-2],
            2 * data.shape[-1],
            weight_config={"quant_method": "mxfp4"},
            input_config=dict(input_config),
            torch_dtype=torch.bfloat16,
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            num_experts=len(data) if data.dim() == 3 else None,
            has_bias=bias is not None,
        )
    layer.load_from_tensors({"weight": data, "weight_scale": scales} | ({} if bias is None else {"bias": bias}))
    layer.transform()
    return layer


def humming_options(layer: Any, m: int, kind: str) -> dict[str, Any]:
    """Left alone, it compiles a kernel for every range of M. These keywords give it its own choice for this M."""
    from humming.tune import get_heuristics_config

    tuning = get_heuristics_config(layer.humming_config, m, gemm_type=kind)
    return {"compute_config": {"gemm_type": kind}, "tuning_config": tuning}


def humming_twin(layer: Any) -> Any:
    twin = copy.copy(layer)
    twin._parameters = copy.deepcopy(layer._parameters)
    return twin


def _humming(input_config: dict[str, str], work: Workload) -> Maker:
    layer = humming_layer(input_config, (work.data, work.scales))
    return lambda: functools.partial(humming_twin(layer), work.x, **humming_options(layer, work.shape.m, "dense"))


def hummings(setup: Callable[..., Maker], tolerance: float, fp8_tolerance: float) -> list[Contender]:
    """In both its modes, where it is installed."""
    if not importlib.util.find_spec("humming") or torch.version.hip:
        return []
    humming = functools.partial(Contender, product=False, variants=({"use_pdl": None}, {"use_pdl": True}))
    return [
        humming("Humming bf16", functools.partial(setup, {}), tolerance=tolerance),
        # It rounds x to e4m3, so it approximates the weight-only product.
        humming("Humming FP8", functools.partial(setup, {"dtype": "float8e4m3"}), tolerance=fp8_tolerance),
    ]


def _aiter(work: Workload) -> Maker:
    from aiter.ops.triton.gemm.basic.gemm_a16wfp4 import gemm_a16wfp4

    return _on_tensors(gemm_a16wfp4)(work)


def ours(package: ModuleType, every_function: bool) -> list[Contender]:
    """Prepared weights with each product. If wanted, also `batch_invariant` and the functions that take raw tensors."""
    prepared = functools.partial(functools.partial, _prepared, package)
    found = [Contender(name, prepared(quantize_input=product), product) for name, product in PRODUCTS.items()]
    if every_function:
        shuffled = _on_tensors(package.gemm_a16wfp4_preshuffle, package.preshuffle)
        found += [
            Contender("Weight-only, invariant", prepared(batch_invariant=True), False),
            Contender("W4A4, invariant", prepared(quantize_input=True, batch_invariant=True), True),
            Contender("gemm_a16wfp4", _on_tensors(package.gemm_a16wfp4), True),
            Contender("gemm_a16wfp4_preshuffle", shuffled, True, needs_shuffle=True),
        ]
    return found


def rotations(package: ModuleType) -> list[Contender]:
    """Each product after the fp32 matrix that `quantize_model(rotation=32)` gives a layer."""
    layer = torch.nn.Linear(32, 1, device="cuda")
    rotation = package.quantize_model(torch.nn.Sequential(layer), rotation=32)[0].input_rotation
    found = []
    for name, product in PRODUCTS.items():
        setup = functools.partial(_prepared, package, quantize_input=product, rotation=rotation)
        # Where the rotation's sum lies near a tie, x may be quantised to the next value.
        found.append(Contender(f"{name}, rotated", setup, product, tolerance=0.005, rotation=rotation))
    return found


def raw_pair(package: ModuleType) -> list[Contender]:
    """`gemm_a16wfp4` and the first peer, each called back to back, as aiter's users time them."""
    pair = [*others()[2:3], *(each for each in ours(package, True) if each.name == "gemm_a16wfp4")]
    return [each._replace(name=f"{each.name}, back to back", back_to_back=True) for each in pair]


READ = Contender("Read", _read, None)


def others() -> list[Contender]:
    """The floor, the vendor's bf16 GEMM, and the peers that are installed."""
    found = [READ, Contender("hipBLAS bf16" if torch.version.hip else "cuBLAS bf16", _dense, False, 0.01)]
    found += hummings(_humming, tolerance=0.01, fp8_tolerance=0.05)
    if importlib.util.find_spec("aiter") and torch.version.hip:
        found.append(Contender("aiter", _aiter, True, 0.01))
    return found
