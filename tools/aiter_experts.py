"""Runs aiter's Triton kernels for a layer of experts where ours run: inside `offline.pretend`. It needs aiter's source.

The calls are those of aiter's own benchmarks of them, from sorted rows to the result, with the router's weights.
"""

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import triton

import real_layers

# isort: split
from expert_workload import Layer
from mxfp4_gemm.formats.mxfp4 import BLOCK
from mxfp4_gemm.formats.sizes import next_power_of_two, round_up
from mxfp4_gemm.runtime import launch
from mxfp4_gemm.spec.plan import Launch

_PACKAGE = "aiter.ops.triton"
_SWIZZLED_K = 256  # the multiple that its swizzled scales need
_LOWEST_TILE, _TALLEST_TILE = 16, 128  # as its routing chooses them
_GEMMS = {"W4A4": "a4w4", "W4A8": "a8w4"}


def _start(kernel: Any, *values: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
    """In place of a Triton kernel's `run`. The interpreter gets each tensor as all of its storage."""
    signature = inspect.signature(kernel.fn)
    options = {name: keywords.pop(name) for name in list(keywords) if name not in signature.parameters}
    bound = signature.bind(*values, **keywords)
    bound.apply_defaults()
    arguments = {
        name: each.as_strided((each.untyped_storage().nbytes() // each.itemsize - each.storage_offset(),), (1,))
        if isinstance(each, torch.Tensor)
        else each
        for name, each in bound.arguments.items()
    }
    x, y, z = (*grid, 1, 1)[:3]
    launch.start(Launch(kernel=kernel, grid=(x, y, z), arguments=arguments, options=options), {})


@contextlib.contextmanager
def _on_mi355x(source: Path) -> Iterator[None]:
    """Its packages' own code would build C++ and ask a GPU for its name, so they are left empty."""
    if not (source / _PACKAGE.replace(".", "/") / "moe").is_dir():
        raise ValueError(f"{source} has no {_PACKAGE}.moe; expected a checkout of ROCm/aiter")
    modules: dict[str, Any] = {name: ModuleType(name) for name in ("aiter", "aiter.ops", _PACKAGE)}
    for name, module in modules.items():
        module.__path__ = [str(source / name.replace(".", "/"))]
    target, empty = real_layers.TARGET, torch.empty
    modules[f"{_PACKAGE}.utils.device_info"] = mock.Mock(get_num_sms=lambda: target.units)
    for name in ("reduce", *(f"moe_op_gemm_{each}" for each in _GEMMS.values())):
        modules[f"{_PACKAGE}._gluon_kernels.gfx1250.moe.{name}"] = mock.Mock()
    with (
        mock.patch.dict(sys.modules, modules),
        mock.patch.object(triton.JITFunction, "run", _start),
        mock.patch.object(triton.runtime, "driver", mock.Mock(active=mock.Mock(get_current_target=lambda: target))),
        mock.patch.object(torch, "empty", lambda *shape, device=None, **options: empty(*shape, **options)),
    ):
        yield


def _module(name: str) -> Any:
    return importlib.import_module(f"{_PACKAGE}.moe.{name}")


def _weights(experts: int, n: int, k: int) -> dict[str, Any]:
    """K-major, as it takes them."""
    group = BLOCK if k % _SWIZZLED_K == 0 else 1
    return {
        "w": real_layers.zeros(experts, n, k // 2).mT,
        "w_scales": real_layers.zeros(experts, n // group, k // BLOCK * group).mT,
        "swizzle_mx_scale": "CDNA4_SCALE" if group > 1 else None,
        "bias": real_layers.zeros(experts, n, dtype=torch.float32),
    }


def forms(layer: Layer) -> set[Layer]:
    """As it is, and padded so that its scales can be swizzled."""
    return {layer, layer._replace(hidden=round_up(layer.hidden, _SWIZZLED_K), inner=round_up(layer.inner, _SWIZZLED_K))}


def call_experts(source: Path, layer: Layer, tokens: int, product: str) -> None:
    """On the routing of `real_layers.call_experts`. W4A8 has one static scale for x, which is its cheapest way."""
    picks, x = (
        real_layers.routed(layer, tokens).flatten(),
        real_layers.zeros(tokens, layer.hidden, dtype=torch.bfloat16),
    )
    counts, order = picks.bincount(minlength=layer.experts).int(), picks.argsort(stable=True)
    block_m = min(max(next_power_of_two(len(picks) // layer.experts), _LOWEST_TILE), _TALLEST_TILE)
    with _on_mi355x(source):
        routing, gemms = _module("moe_routing.routing"), _module(f"moe_op_gemm_{_GEMMS[product]}")
        tiles = routing.compute_expt_data_torch(counts, layer.experts, len(picks), block_m)
        shares = torch.ones(len(picks))
        routed = routing.RoutingData(block_m, shares, counts, layer.experts, layer.top_k, tiles)
        gemm = functools.partial(getattr(gemms, f"moe_gemm_{_GEMMS[product]}"), routing_data=routed)
        first = _weights(layer.experts, 2 * layer.inner, layer.hidden)
        first |= {"gather_indx": order.int(), "apply_swiglu": True}
        second = _weights(layer.experts, layer.hidden, layer.inner)
        second |= {"scatter_indx": order.argsort().int(), "gammas": shares}
        if product == "W4A4":
            for arguments in first, second:
                data, scales = gemms.mxfp4_quant(x)
                x = gemm(data, x_scales=scales, **arguments)
        else:
            scale = torch.ones(())
            x, common = (
                _module("quant_moe").downcast_to_static_fp8(x, scale),
                {"x_scales": None, "x_static_scale": scale},
            )
            gemm(gemm(x, quant_static_scale=scale, out_dtype=x.dtype, **first, **common), **second, **common)
