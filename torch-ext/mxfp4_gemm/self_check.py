"""`self_check`: shows an owner, with no checkout, whether the kernels are right on their GPU."""

import functools
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, NamedTuple

import torch

from . import backends
from .formats import fp8, mxfp4
from .formats.mxfp4 import Pair
from .models.warmup import compile_together
from .nn.experts import Experts
from .ops.aiter import gemm_a16wfp4, gemm_a16wfp4_preshuffle
from .ops.matmul import matmul
from .ops.shuffle import preshuffle
from .ops.weight import prepare_weight
from .spec.activations import Gate
from .spec.checks import FP8

Tensor = torch.Tensor
_PRODUCTS: dict[str, Any] = {"weight-only": False, "W4A8": FP8, "W4A4": True}
# Few rows take a low tile and a split K, and many a tall tile. N and K fill no tile.
_ROWS, _N, _K = (3, 150), 160, 1280
_VENDOR_GEMM_ROWS = 2049  # more than any GPU needs to multiply through its vendor's GEMM
_EXPERTS, _INNER, _TOKENS, _TOP_K = 5, 96, 19, 2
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


def _dense_cases(device: torch.device, generator: torch.Generator) -> Iterator[Case]:
    weight = mxfp4.quantize(_draw(generator, _N, _K), "even")
    plain = weight[0].to(device), weight[1].to(device)
    for m in _ROWS:
        x = _draw(generator, m, _K)
        for name, product in _PRODUCTS.items():
            run = functools.partial(matmul, x.to(device), prepare_weight(*plain), quantize_input=product)
            yield Case(f"{name} on prepared weights, with {m} rows", run, _product(x, weight, product))
        for name, gemm, raw in (
            ("plain", gemm_a16wfp4, plain),
            ("shuffled", gemm_a16wfp4_preshuffle, preshuffle(*plain)),
        ):
            run = functools.partial(gemm, x.to(device), *raw)
            yield Case(f"W4A4 on {name} weights, with {m} rows", run, _product(x, weight, True))
    x = _draw(generator, _VENDOR_GEMM_ROWS, _K)
    run = functools.partial(matmul, x.to(device), prepare_weight(*plain))
    yield Case(f"weight-only on prepared weights, with {len(x)} rows", run, _product(x, weight, False))


def _expert_cases(device: torch.device, generator: torch.Generator) -> Iterator[Case]:
    gate_up, down = (
        [mxfp4.quantize(_draw(generator, n, k) / k**0.5, "even") for _ in range(_EXPERTS)]
        for n, k in ((2 * _INNER, _N), (_N, _INNER))
    )
    stacks: list[Any] = [
        [torch.stack(parts).to(device) for parts in zip(*each, strict=True)] for each in (gate_up, down)
    ]
    x, ids = _draw(generator, _TOKENS, _N), torch.randint(_EXPERTS, (_TOKENS, _TOP_K), generator=generator)
    shares = torch.rand(_TOKENS, _TOP_K, generator=generator) + 0.5
    for name, product in _PRODUCTS.items():
        expected = torch.zeros(x.shape, dtype=torch.float64)
        for expert in range(_EXPERTS):
            hidden = _GATE.apply(_product(x, gate_up[expert], product)).to(x.dtype)
            expected += (shares * (ids == expert)).sum(1, keepdim=True) * _product(hidden, down[expert], product)
        layer = Experts(stacks[0], stacks[1], interleaved=True, quantize_input=product)
        for tokens in _ROWS[0], _TOKENS:  # few may have kernels of their own
            run = functools.partial(layer, *(each[:tokens].to(device) for each in (x, ids, shares)))
            bound = _QUANTISED_HIDDEN_BOUND if product else _BOUND
            yield Case(f"{name} experts with {tokens} tokens", run, expected[:tokens], bound)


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
    """Runs each product, each layout and the experts on small inputs, against the formats' plain-torch definitions.

    `device` defaults to the current GPU, if there is one. A wrong result, or a kernel that doesn't run, is a
    RuntimeError that names the GPU, the versions, the case and the way out.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device, generator = torch.empty(0, device=device).device, torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        cases = [*_dense_cases(device, generator), *_expert_cases(device, generator)]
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
