"""`self_check`: shows an owner, with no checkout, whether the kernels are right on their GPU."""

import functools
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, NamedTuple

import torch

from . import backends
from .formats import fp8, mxfp4
from .formats.mxfp4 import Pair
from .formats.prepared import WeightKind
from .models.warmup import compile_together
from .nn.experts import Experts
from .ops.aiter import gemm_a16wfp4, gemm_a16wfp4_preshuffle
from .ops.backward import GATE_GRADIENT, input_gradient
from .ops.matmul import grouped_matmul, matmul
from .ops.quantize import dequantize, quantize
from .ops.shuffle import preshuffle
from .ops.weight import prepare_weight
from .spec.activations import Gate
from .spec.checks import FP8
from .spec.options import Options

Tensor = torch.Tensor
_PRODUCTS: dict[str, Any] = {"weight-only": False, "W4A8": FP8, "W4A4": True}
# Few rows take a low tile and a split K, and many a tall tile. N and K fill no tile.
_ROWS, _N, _K = (3, 150), 160, 1280
_VENDOR_GEMM_ROWS = 2049  # more than any GPU needs to multiply through its vendor's GEMM
_SIDE = 32  # of a rotation
_SMALL_BLOCK = 2.0**-14  # a row with such a block is too wide for e4m3, and still ordinary
_EXPERTS, _INNER, _TOP_K = 5, 96, 8
# Few tokens may have kernels of their own, and the picks of many are counted before they are sorted.
_FEW_TOKENS, _TOKENS, _MANY_TOKENS = 3, 19, 300
_GATE = Gate(activation="silu", alpha=1.0, beta=0.0, limit=None)
# Of a row's norm. Rounding to bf16 costs 0.003. A hidden value near a tie may also be quantised the other way.
_BOUND, _QUANTISED_HIDDEN_BOUND = 0.01, 0.1


class Case(NamedTuple):
    label: str
    run: Callable[[], Tensor]
    expected: Tensor
    bound: float = _BOUND


def _product(x: Tensor, weight: Pair, quantize_input: Any) -> Tensor:
    """By the formats' definitions, in float64."""
    if quantize_input == FP8:
        x = fp8.round_trip(x, fp8.row_scales(x.float().abs().amax(1, keepdim=True)))
    elif quantize_input:
        x = mxfp4.dequantize(*mxfp4.quantize(x, "even"))
    return x.double() @ mxfp4.dequantize(*weight).double().T


def _draw(generator: torch.Generator, *shape: int) -> Tensor:
    """Its blocks differ in size, so that a scale in the wrong place shows."""
    sizes = 2.0 ** torch.randint(-2, 2, (*shape[:-1], shape[-1] // mxfp4.BLOCK), generator=generator)
    return (torch.randn(shape, generator=generator) * sizes.repeat_interleave(mxfp4.BLOCK, -1)).bfloat16()


def _draw_stack(generator: torch.Generator, n: int, k: int) -> Pair:
    data, scales = mxfp4.quantize(_draw(generator, _EXPERTS * n, k) / k**0.5, "even")
    return data.view(_EXPERTS, n, -1), scales.view(_EXPERTS, n, -1)


def _moved(weight: Pair, device: torch.device) -> Pair:
    return weight[0].to(device), weight[1].to(device)


def _dense_cases(device: torch.device, generator: torch.Generator, weight: Pair) -> Iterator[Case]:
    plain = _moved(weight, device)
    x, prepared, rotation = _draw(generator, _ROWS[0], _K), prepare_weight(*plain), _draw(generator, _SIDE, _SIDE)
    for name, product in _PRODUCTS.items():
        run = functools.partial(matmul, x.to(device), prepared, quantize_input=product)
        yield Case(f"{name} on prepared weights, with {len(x)} rows", run, _product(x, weight, product))
    rotated = (x.double().view(-1, _SIDE) @ rotation.double()).view(x.shape).to(x.dtype)
    run = functools.partial(matmul, x.to(device), prepared, rotation=rotation.to(device))
    yield Case("weight-only with a rotation", run, _product(rotated, weight, False))
    for name, gemm, raw in ("plain", gemm_a16wfp4, plain), ("shuffled", gemm_a16wfp4_preshuffle, preshuffle(*plain)):
        for m in _ROWS:
            x = _draw(generator, m, _K)
            run = functools.partial(gemm, x.to(device), *raw)
            yield Case(f"W4A4 on {name} weights, with {m} rows", run, _product(x, weight, True))


def _real_layer_cases(device: torch.device, generator: torch.Generator, weight: Pair) -> Iterator[Case]:
    """With the configs that a real layer gets, which these sizes would not."""
    if (target := backends.target_for(device)) is None:
        return
    from .runtime.samples import Product, Sample, samples  # needs Triton

    def run(sample: Sample, x: Tensor, data: Tensor, scales: Tensor) -> Tensor:
        y = torch.empty(len(x), _N, dtype=x.dtype, device=device)
        sample.program.run({"x": x, "w": data, "w_scales": scales, "y": y}, len(x))
        return y

    data, scales = _moved(weight, device)
    unaligned = data.new_zeros(data.numel() + 1)[1:].view_as(data).copy_(data), scales
    prepared = prepare_weight(data, scales).parts()[:2]
    names = {Product(quantize_input=each, rows=_ROWS[-1], aligned=True): name for name, each in _PRODUCTS.items()}
    names |= {Product(quantize_input=True, rows=m, aligned=False): "W4A4" for m in (_ROWS[0], _VENDOR_GEMM_ROWS)}
    for sample in samples(list(names), _N, _K, target, device):
        product, rows, aligned = sample.product
        x, parts = _draw(generator, rows, _K), prepared if aligned else unaligned
        label = f"{names[sample.product]} on {'prepared' if aligned else 'unaligned'} weights, with {rows} rows"
        call = functools.partial(run, sample, x.to(device), *parts)
        yield Case(f"{label} and {sample.config}", call, _product(x, weight, product))


def _format_cases(device: torch.device, generator: torch.Generator) -> Iterator[Case]:
    x = _draw(generator, _ROWS[-1], _K)
    pair, given = mxfp4.quantize(x, "even"), x.to(device)
    yield Case("quantize", lambda: torch.cat(quantize(given), 1), torch.cat(pair, 1).double(), bound=0)
    yield Case("dequantize", functools.partial(dequantize, *_moved(pair, device)), mxfp4.dequantize(*pair), bound=0)


def _grouped_cases(device: torch.device, generator: torch.Generator) -> Iterator[Case]:
    stack, m = _draw_stack(generator, _N, _INNER), _ROWS[-1]
    owners = torch.randint(_EXPERTS, (m,), generator=generator).sort().values
    offsets = owners.bincount(minlength=_EXPERTS).cumsum(0).int().to(device)
    weight = prepare_weight(*_moved(stack, device))
    matrices = torch.stack([mxfp4.dequantize(*each) for each in zip(*stack, strict=True)]).double()
    x, gradient, (data, scales, kind) = _draw(generator, m, _INNER), _draw(generator, m, _N), weight.parts()
    run = functools.partial(grouped_matmul, x.to(device), weight, offsets)
    yield Case("grouped_matmul", run, (x.double() @ matrices.mT)[owners, range(m)])
    saved = {"w": data, "w_scales": scales, "offsets": offsets}
    run = functools.partial(input_gradient, WeightKind(*kind), gradient.to(device), x.dtype, x.dtype, saved)
    yield Case("grouped_matmul's gradient", run, (gradient.double() @ matrices)[owners, range(m)])


def _gradient_cases(device: torch.device, generator: torch.Generator, weight: Pair) -> Iterator[Case]:
    gradient, prepared = _draw(generator, _ROWS[-1], _N), prepare_weight(*_moved(weight, device)).parts()
    plain = *_moved(weight, device), WeightKind(n=_N, k=_K)
    for name, (data, scales, kind), m in (("prepared", prepared, _ROWS[-1]), *(("plain", plain, m) for m in _ROWS)):
        saved = {"w": data, "w_scales": scales}
        run = functools.partial(
            input_gradient, WeightKind(*kind), gradient[:m].to(device), gradient.dtype, gradient.dtype, saved
        )
        expected = gradient[:m].double() @ mxfp4.dequantize(*weight).double()
        yield Case(f"the gradient of {m} rows, on {name} weights", run, expected)
    sums, upstream = _draw(generator, _TOKENS, 2 * _INNER).float(), _draw(generator, _TOKENS, _INNER)
    shares, options = (
        torch.rand(_TOKENS, 1, generator=generator) + 0.5,
        Options(dtype=upstream.dtype, **_GATE._asdict()),
    )
    given = {"x": sums.to(device), "upstream": upstream.to(device), "shares": shares.to(device)}
    (expected,) = torch.func.vjp(_GATE.apply, sums.double())[1](upstream.double() * shares)
    yield Case("a gate's gradient", lambda: GATE_GRADIENT(options, given)[0], expected)


def _expert_cases(device: torch.device, generator: torch.Generator) -> Iterator[Case]:
    gate_up, down = _draw_stack(generator, 2 * _INNER, _N), _draw_stack(generator, _N, _INNER)
    x, ids = _draw(generator, _MANY_TOKENS, _N), torch.randint(_EXPERTS, (_MANY_TOKENS, _TOP_K), generator=generator)
    shares = torch.rand(ids.shape, generator=generator) + 0.5
    for name, product in _PRODUCTS.items():
        expected = torch.zeros(x.shape, dtype=torch.float64)
        for expert in range(_EXPERTS):
            first, second = ((data[expert], scales[expert]) for data, scales in (gate_up, down))
            hidden = _GATE.apply(_product(x, first, product)).to(x.dtype)
            expected += (shares * (ids == expert)).sum(1, keepdim=True) * _product(hidden, second, product)
        layer = Experts(_moved(gate_up, device), _moved(down, device), interleaved=True, quantize_input=product)
        for tokens in _FEW_TOKENS, _TOKENS if product else _MANY_TOKENS:
            run = functools.partial(layer, *(each[:tokens].to(device) for each in (x, ids, shares)))
            bound = _QUANTISED_HIDDEN_BOUND if product else _BOUND
            yield Case(f"{name} experts with {tokens} tokens", run, expected[:tokens], bound)


def _cases(device: torch.device) -> Iterator[Case]:
    generator = torch.Generator().manual_seed(0)
    values = _draw(generator, _N, _K)
    values[0, : mxfp4.BLOCK] *= _SMALL_BLOCK
    weight = mxfp4.quantize(values, "even")
    yield from _dense_cases(device, generator, weight)
    yield from _real_layer_cases(device, generator, weight)
    yield from _format_cases(device, generator)
    yield from _grouped_cases(device, generator)
    yield from _expert_cases(device, generator)
    yield from _gradient_cases(device, generator, weight)


def _failure(device: torch.device, case: str, fault: str) -> RuntimeError:
    target, version = backends.target_for(device), import_module(".", __package__).__version__
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    where = f"{gpu} ({target.arch}, backend {target.backend})" if target else gpu
    triton = f", Triton {import_module('triton').__version__}" if target else ""
    way_out = (
        f"Set {backends.VARIABLE}={backends.FALLBACK} to use the portable kernels, and check again"
        if target and target.backend != backends.FALLBACK
        else f"{backends.VARIABLE}={backends.FALLBACK} can't help, as these are not a GPU's own kernels. Don't use them"
    )
    return RuntimeError(
        f"mxfp4_gemm {version} failed its self-check on {where}, with torch {torch.__version__}{triton}: "
        f"{case} {fault}. {way_out}. Please report this message"
    )


@torch.no_grad()
def self_check(device: torch.device | str | int | None = None) -> None:
    """Runs every kernel that the GPU can be given on small inputs, against the formats' plain-torch definitions.

    `device` defaults to the current GPU, if there is one. A wrong result, or a kernel that doesn't run, is a
    RuntimeError that names the GPU, the versions, the case and the way out.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.empty(0, device=device).device
    with torch.device("cpu"):
        cases = list(_cases(device))
    label = "a case"
    try:
        compile_together(lambda: [case.run() for case in cases], [device])
        errors = {}
        for label, run, expected, _ in cases:
            # A repeated call may be launched in another way than the first.
            differences = ((run().cpu() - expected).norm(dim=1) / expected.norm(dim=1) for _ in range(2))
            errors[label] = float(torch.stack(list(differences)).max())
    except Exception as error:
        raise _failure(device, label, f"raised {error!r}") from error
    for case in cases:
        if not errors[case.label] <= case.bound:
            raise _failure(device, case.label, f"is off by {errors[case.label]:.2g} of a row's norm")
