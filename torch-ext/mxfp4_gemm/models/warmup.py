"""`warmup`: compiles ahead what later calls will need."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from .. import backends
from ..formats.sizes import size_class
from ..nn.linear import Linear
from ..nn.packed import PackedModule
from ..ops.matmul import grouped_matmul, matmul
from ..ops.weight import Weight, check_weight
from ..spec import checks

_USUAL_TOP_K = 8  # the most that today's models pick
_FEW_TOKENS = 8  # which may have kernels of their own, that read the routing
_IDS = (torch.int32, torch.int64)
_LAYER_OPTIONS = ("top_k", "expert_map", "routing")


def compile_together(calls: Callable[[], object], devices: Iterable[torch.device], wait: bool = True) -> None:
    """Goes through `calls` without launching what is new in them, so that their kernels compile side by side."""
    if any(map(backends.target_for, devices)):
        from ..runtime.launch import rehearsal  # needs Triton

        with rehearsal(wait):
            calls()


def _row_counts(max_m: int, device: torch.device) -> list[int]:
    """An M of each size class.

    The largest comes first, so that torch's allocator serves the others from its blocks. In rising order it would keep
    a block for each. With nothing to compile, an empty call still checks the options.
    """
    counts = [0]
    while counts[-1] < max_m and backends.target_for(device):
        counts.append(min(size_class(counts[-1] + 1), max_m))
    return counts[::-1]


def _warm_weight(weight: Weight, max_m: int, dtype: torch.dtype, options: dict[str, Any]) -> None:
    (*experts, n, k), options = weight.shape, dict(options)
    bias, out = options.pop("bias", None), options.pop("out", None)
    checks.optional_tensor("bias", bias)
    if out is not None:
        checks.tensor("out", out)
        options["dtype"] = out.dtype
    zeros = functools.partial(torch.zeros, device=weight.device)
    addend = None if bias is None else zeros((*experts, n), dtype=bias.dtype)
    call: Any = functools.partial(grouped_matmul, offsets=zeros(experts, dtype=torch.int32)) if experts else matmul
    for m in _row_counts(max_m, weight.device):
        call(zeros((m, k), dtype=dtype), weight, bias=addend, **options)


def _routings(counts: list[int], top_k: int, dtype: torch.dtype) -> Iterable[tuple[tuple[int, int], Any]]:
    """The shapes and dtypes of ids and weights that reach every kernel of up to `top_k` picks.

    The kernels of a smaller top_k follow only the size class of its picks, or few tokens.
    """
    smaller = list(itertools.product(counts, range(1, top_k)))
    few = [(m, k) for m, k in smaller if m <= _FEW_TOKENS]
    many = {size_class(size_class(m) * k): (m, k) for m, k in smaller if m > _FEW_TOKENS}
    shapes = [*((m, top_k) for m in counts), *few, *many.values()]
    return itertools.product(shapes, itertools.product(_IDS, (torch.float32, dtype)))


def _warm_experts(layer: Any, max_m: int, dtype: torch.dtype, top_k: int, expert_map: Any, routing: Any) -> None:
    device = layer._weight(layer._slots[0]).device
    counts = _row_counts(max_m, device)
    for shape, types in [((m, top_k), routing) for m in counts] if routing else _routings(counts, top_k, dtype):
        x = torch.zeros((shape[0], layer.hidden_size), dtype=dtype, device=device)
        ids, weights = (torch.full(shape, -1, dtype=kind, device=device) for kind in types)
        layer.forward(x, ids, weights, expert_map=expert_map)


@torch.no_grad()
def warmup(
    weights: Weight | nn.Module | Iterable[Weight | nn.Module],
    max_m: int,
    *,
    dtype: torch.dtype = torch.bfloat16,
    wait: bool = True,
    **matmul_options: Any,
) -> None:
    """Compiles every kernel that these weights or layers need for contiguous x of `dtype` with up to `max_m` rows.

    For a weight, `matmul_options` are those of the later calls of `matmul`, or of `grouped_matmul` for a stack. Of
    `bias` and `out` only the dtype matters, so one serves all weights. A module stands for each `Linear` and `Experts`
    in it, which know their own options. `Experts` takes three: the largest `top_k` (default: 8), the `expert_map`, and
    `routing`, the dtypes of ids and weights, for a caller who always has those and that very `top_k`.

    Without `wait` it only starts the compiling, and a later call finishes the work. Ordinary weights have the kernels
    of zeros of their shape, so the first call can come before they are loaded.
    """
    several = isinstance(weights, Iterable) and not isinstance(weights, nn.Module | torch.Tensor)
    items: list[Any] = list(weights) if several else [weights]  # type: ignore[arg-type]
    prepared = [item for item in items if not isinstance(item, nn.Module)]
    for weight in prepared:
        check_weight("an item of weights" if several else "weights", weight)
    modules = [module for item in items if isinstance(item, nn.Module) for module in item.modules()]
    layers = {module.kind: module for module in modules if isinstance(module, PackedModule)}
    if modules and not layers:
        raise ValueError("weights holds no packed layer; expected a model after quantize_model or load_quantized")
    if not isinstance(max_m, int) or max_m < 0:
        raise ValueError(f"max_m is {max_m!r}; expected a count of rows")
    checks.dtype("dtype", dtype, checks.HALVES)
    own = {name: matmul_options.pop(name) for name in _LAYER_OPTIONS if layers and name in matmul_options}
    if not isinstance(top_k := own.get("top_k", _USUAL_TOP_K), int) or top_k < 1:
        raise ValueError(f"top_k is {top_k!r}; expected a count of experts")
    routing = own.get("routing")
    if routing is not None and not (isinstance(routing, tuple) and [*map(type, routing)] == [torch.dtype] * 2):
        raise TypeError(f"routing is {routing!r}; expected a pair of dtypes: that of the ids, and that of the weights")
    checks.flag("wait", wait)
    if layers and matmul_options and not prepared:
        raise TypeError(f"{', '.join(matmul_options)} is for weights; expected only top_k, expert_map and routing")

    kinds = {(weight.device, weight.shape, weight._kind): weight for weight in prepared}.values()

    def call_each() -> None:
        for weight in kinds:
            _warm_weight(weight, max_m, dtype, matmul_options)
        for layer in layers.values():
            if isinstance(layer, Linear):
                for m in _row_counts(max_m, layer.weight.device):
                    layer.forward(torch.zeros((m, layer.in_features), dtype=dtype, device=layer.weight.device))
            else:
                _warm_experts(layer, max_m, dtype, top_k, own.get("expert_map"), routing)

    held = (*kinds, *(layer._weight(layer._slots[0]) for layer in layers.values()))
    compile_together(call_each, [weight.device for weight in held], wait)
    if wait:
        call_each()
