"""aiter's `fused_moe`, with its enums. It checks and translates arguments for `ops/shuffled_experts.py`."""

import enum
import math
from typing import Any

import torch

from ..formats import shuffled
from ..formats.mxfp4 import BLOCK
from ..spec import checks
from ..spec.checks import unsupported
from ..spec.options import Options
from .quantize import dequantize
from .shuffled_experts import SHUFFLED_EXPERTS

Tensor = torch.Tensor


class QuantType(enum.Enum):
    """aiter's, with its values. Only `per_1x32` is MXFP4."""

    No = 0
    per_Tensor = 1
    per_Token = 2
    per_1x32 = 3
    per_1x128 = 4
    per_128x128 = 5
    per_256x128 = 6
    per_1024x128 = 7


class ActivationType(enum.Enum):
    """aiter's, with its values."""

    No = -1
    Silu = 0
    Gelu = 1
    Swiglu = 2
    Situv2 = 3


_ACTIVATIONS = {"Silu": "silu", "Gelu": "gelu", "Swiglu": "silu", "Situv2": "situ"}
_ACTIVATION_TYPES = {ActivationType[name].value: name for name in _ACTIVATIONS}
_QUANT_TYPES = {QuantType.per_1x32.value: QuantType.per_1x32.name}
_GATE_MODES = ("separated", "interleave")
_SWIGLU_ALPHA, _SWIGLU_BETA, _SWIGLU_LIMIT = 1.702, 1.0, 7.0
_MANY_TOKENS = 256  # from which aiter quantises x for the layers that it otherwise runs weight-only
_PRODUCTS: dict[torch.dtype, bool | str] = {
    **dict.fromkeys(checks.HALVES, False),
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e4m3fnuz), checks.FP8),
    torch.float4_e2m1fn_x2: True,
}
_IDS = (torch.int32, torch.int64)


def _member(name: str, given: Any, kind: str, allowed: dict[int, str]) -> str:
    """The name of a member of our enum or of aiter's, which is a class of pybind11 and slow to give it."""
    if type(given).__name__ != kind or given.value not in allowed:
        raise ValueError(f"{name} is {given}; expected {' or '.join(f'{kind}.{each}' for each in allowed.values())}")
    return allowed[given.value]


def _limit(name: str, value: object, default: float | None) -> float | None:
    if value is None:
        return default
    if not checks.number(name, value) > 0:
        raise unsupported(name, value, "a positive number, or None")
    return None if value == math.inf else checks.number(name, value)


def _gate(activation: str, gated: bool, swiglu_limit: object, beta: object, linear_beta: object) -> Options:
    options = Options(activation=_ACTIVATIONS[activation], beta=0.0, gated=gated)
    limit = None if swiglu_limit == 0 else swiglu_limit  # which engines pass for none
    if not gated and activation not in ("Silu", "Gelu"):
        raise ValueError(f"activation is {activation}, which needs a gate; expected w1 to have twice w2's K as rows")
    if limit is not None and (activation == "Situv2" or not gated):
        raise unsupported("swiglu_limit", limit, "None or 0, as these experts clamp nothing")
    if activation == "Situv2":
        up_limit = _limit("linear_beta", linear_beta, 1.0) or math.inf
        return options._replace(limit=_limit("beta", beta, 1.0), up_limit=up_limit)
    for name, value in ("beta", beta), ("linear_beta", linear_beta):
        if value is not None:
            raise unsupported(name, value, "None, as only Situv2 has it")
    if activation == "Swiglu":
        limit = _limit("swiglu_limit", limit, _SWIGLU_LIMIT)
        return options._replace(alpha=_SWIGLU_ALPHA, beta=_SWIGLU_BETA, limit=limit)
    return options._replace(limit=_limit("swiglu_limit", limit, None))


def _product(activation: str, interleaved: bool, packed_x: bool, quant_dtype_a: Any) -> tuple[bool | str, int]:
    """`quantize_input`, and the count of tokens from which it applies. By default, aiter's choice on gfx950."""
    if quant_dtype_a is not None:
        checks.dtype("quant_dtype_a", quant_dtype_a, tuple(_PRODUCTS))
        return _PRODUCTS[quant_dtype_a], 0
    if packed_x:
        return True, 0
    if activation == "Situv2":
        return False, 0
    return (checks.FP8, _MANY_TOKENS) if interleaved else (True, _MANY_TOKENS if activation == "Swiglu" else 0)


def _check_stack(name: str, data: Any, scales: Any, interleaved: bool) -> None:
    """Whatever would need a copy of the weights, or a guess at their layout, is refused."""
    scales_name = f"{name}_scale"
    checks.tensor(name, data)
    checks.tensor(scales_name, scales)
    checks.dtype(f"{name}'s dtype", data.dtype, checks.DATA)
    checks.dtype(f"{scales_name}'s dtype", scales.dtype, checks.SCALES)
    checks.rank(name, data.shape, "(E, N, K/2)", 3, 3)
    experts, n, k = data.shape[0], data.shape[1], 2 * data.shape[2]
    if not data.numel() or n % shuffled.K_MULTIPLE or k % shuffled.K_MULTIPLE:
        raise ValueError(
            f"{name} has shape {tuple(data.shape)}; expected (E, N, K/2), with N and K multiples of "
            f"{shuffled.K_MULTIPLE}, and none of them 0. Experts takes multiples of {BLOCK}"
        )
    if not getattr(data, "is_shuffled", False):
        raise ValueError(
            f"{name} is not marked as shuffled; expected a result of shuffle_weight or shuffle_weight_a16w4. A view, a "
            f"copy or a Parameter of one loses the mark: set {name}.is_shuffled = True. Experts takes plain weights"
        )
    padded_rows, columns = shuffled.scales_shape(experts * n, k // BLOCK)
    if scales.numel() != experts * n * columns and scales.numel() != padded_rows * columns:
        raise ValueError(
            f"{scales_name} has shape {tuple(scales.shape)}; expected shuffled scales of {experts * n} rows, or "
            f"{padded_rows} with padding, and {columns} columns, in any view"
        )
    for label, tensor in (name, data), (scales_name, scales):
        if not tensor.is_contiguous():
            raise ValueError(f"{label} has strides {tensor.stride()}; expected it contiguous, as it was shuffled")
        if getattr(tensor, "is_gate_up_interleaved", interleaved) != interleaved:
            raise ValueError(
                f"{label} was shuffled with{'out' * interleaved} interleaving the gate and up. Only w1 and w1_scale "
                'take gate_up=True, and they go with gate_mode="interleave"'
            )


def _check_sizes(x: Tensor, packed_x: bool, w1: Tensor, w2: Tensor, weights: Any, ids: Any, biases: Any) -> None:
    (experts, hidden, _), inner = w2.shape, 2 * w2.shape[2]
    rows = inner if w1.shape[1] == inner else 2 * inner
    checks.exact_shape("w1", w1, (experts, rows, hidden // 2), ", which is (E, 2I, H/2) where w2 is (E, H, I/2)")
    checks.rank("hidden_states", x.shape, "(tokens, H)", 2, 2)
    checks.exact_shape("hidden_states", x, (x.shape[0], hidden // (1 + packed_x)), ", as wide as w1")
    checks.tensor("topk_ids", ids)
    checks.tensor("topk_weight", weights)
    checks.dtype("topk_ids' dtype", ids.dtype, _IDS)
    checks.dtype("topk_weight's dtype", weights.dtype, checks.FLOATS)
    checks.rank("topk_ids", ids.shape, "(tokens, top_k)", 2, 2)
    checks.exact_shape("topk_ids", ids, (x.shape[0], ids.shape[1]), ", a row for each token")
    checks.exact_shape("topk_weight", weights, tuple(ids.shape), ", as topk_ids has")
    for name, bias, w in zip(("bias1", "bias2"), biases, (w1, w2), strict=True):
        if bias is not None:
            checks.tensor(name, bias)
            checks.dtype(f"{name}'s dtype", bias.dtype, checks.FLOATS)
            checks.exact_shape(name, bias, (experts, w.shape[1]), ", a row for each expert")


def _expert_map(mask: Any, x: Tensor) -> Tensor:
    """This rank's experts are the mask's ones, in their order."""
    checks.tensor("expert_mask", mask)
    checks.dtype("expert_mask's dtype", mask.dtype, (*_IDS, torch.bool))
    checks.rank("expert_mask", mask.shape, "a 0 or a 1 for each of the model's experts", 1, 1)
    checks.same_device({"hidden_states": x.device, "expert_mask": mask.device})
    return mask.cumsum(0, dtype=torch.int32).mul_(mask).sub_(1)


def _first_tokens(ids: Tensor, count: Any) -> Tensor:
    """With no expert for the others."""
    checks.tensor("num_local_tokens", count)
    checks.dtype("num_local_tokens' dtype", count.dtype, _IDS)
    checks.same_device({"topk_ids": ids.device, "num_local_tokens": count.device})
    if count.numel() != 1:
        raise ValueError(f"num_local_tokens has shape {tuple(count.shape)}; expected one element")
    return ids.masked_fill(torch.arange(ids.shape[0], device=ids.device)[:, None] >= count.reshape(()), -1)


def _floats(x: Tensor, scales: Any, hidden: int) -> Tensor:
    """Exact in bf16, and quantised again they are the same values."""
    checks.tensor("a1_scale", scales)
    checks.dtype("a1_scale's dtype", scales.dtype, checks.SCALES)
    checks.plain_scales("a1_scale", scales.shape, (x.shape[0], hidden // BLOCK))
    return dequantize(x, scales)


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    expert_mask: Tensor | None = None,
    activation: Any = ActivationType.Silu,
    quant_type: Any = QuantType.No,
    doweight_stage1: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: None = None,
    block_size_M: int | None = None,
    num_local_tokens: Tensor | None = None,
    moe_sorting_dispatch_policy: int = 0,
    dtype: torch.dtype | None = None,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    splitk: int = 0,
    swiglu_limit: float | None = None,
    beta: float | None = None,
    linear_beta: float | None = None,
    gate_mode: str | None = "separated",
    shared_w1: None = None,
    shared_w2: None = None,
    shared_w1_scale: None = None,
    shared_w2_scale: None = None,
    shared_expert_id: int = -1,
    stage2_scatter: None = None,
    *,
    quant_dtype_a: torch.dtype | None = None,
) -> Tensor:
    """A whole layer of experts on shuffled stacks w1 (E, 2I, H/2) and w2 (E, H, I/2), which are read where they lie.

    `quant_type` must be `QuantType.per_1x32`. The enums may be aiter's own. `gate_mode` is "interleave" if w1 and its
    scales were shuffled with `gate_up=True`. `quant_dtype_a` picks the product; by default that is aiter's choice.
    The paddings, `block_size_M`, `splitk` and `moe_sorting_dispatch_policy` are hints, and change nothing.
    """
    _member("quant_type", quant_type, "QuantType", _QUANT_TYPES)
    activation = _member("activation", activation, "ActivationType", _ACTIVATION_TYPES)
    gate_mode = "separated" if gate_mode is None else getattr(gate_mode, "value", gate_mode)
    checks.choice("gate_mode", gate_mode, _GATE_MODES)
    shared = "a shared expert must be MXFP4, in w1 and w2, and among each token's topk_ids"
    for name, value, reason in (
        ("a2_scale", a2_scale, "the hidden values' scales are found in the call"),
        ("shared_w1", shared_w1, shared),
        ("shared_w2", shared_w2, shared),
        ("shared_w1_scale", shared_w1_scale, shared),
        ("shared_w2_scale", shared_w2_scale, shared),
        ("shared_expert_id", None if shared_expert_id == -1 else shared_expert_id, shared),
        ("stage2_scatter", stage2_scatter, "the result is only returned, and not sent to other ranks"),
    ):
        if value is not None:
            raise ValueError(f"{name} is given; expected its default, as {reason}")
    for name, hint in (
        ("block_size_M", block_size_M),
        ("moe_sorting_dispatch_policy", moe_sorting_dispatch_policy),
        ("hidden_pad", hidden_pad),
        ("intermediate_pad", intermediate_pad),
        ("splitk", splitk),
    ):
        if hint is not None and not isinstance(hint, int):
            raise TypeError(f"{name} is {type(hint).__name__}; expected an int. Are the arguments in order?")

    checks.tensor("hidden_states", x := hidden_states)
    packed_x, interleaved = x.dtype in checks.DATA, gate_mode == "interleave"
    if not packed_x:
        checks.dtype("hidden_states' dtype", x.dtype, checks.HALVES)
        if a1_scale is not None:
            raise ValueError("a1_scale is given; expected None, unless hidden_states is MXFP4")
    checks.dtype("dtype", dtype if packed_x else dtype or x.dtype, checks.FLOATS)
    _check_stack("w1", w1, w1_scale, interleaved)
    _check_stack("w2", w2, w2_scale, False)
    _check_sizes(x, packed_x, w1, w2, topk_weight, topk_ids, (bias1, bias2))
    gated = bool(w1.shape[1] != 2 * w2.shape[2])
    if interleaved and not gated:
        raise unsupported("gate_mode", gate_mode, "'separated', as w1 has no gate")
    quantize_input, quantize_from = _product(activation, interleaved, packed_x, quant_dtype_a)
    options = _gate(activation, gated, swiglu_limit, beta, linear_beta)._replace(
        dtype=dtype or x.dtype, gate_mode=gate_mode, quantize_input=quantize_input, quantize_from=quantize_from
    )

    x = _floats(x, a1_scale, w2.shape[1]) if packed_x else x
    if checks.flag("doweight_stage1", doweight_stage1):
        if topk_ids.shape[1] != 1:
            raise unsupported("doweight_stage1", doweight_stage1, "False, unless each token has one expert")
        checks.same_device({"hidden_states": x.device, "topk_weight": topk_weight.device})
        x, topk_weight = (x * topk_weight).to(x.dtype), torch.ones_like(topk_weight)
    tensors = {
        "x": x,
        "w": w1,
        "w_scales": w1_scale,
        "bias": bias1,
        "down_w": w2,
        "down_w_scales": w2_scale,
        "down_bias": bias2,
        "ids": topk_ids if num_local_tokens is None else _first_tokens(topk_ids, num_local_tokens),
        "weights": topk_weight,
        "expert_map": None if expert_mask is None else _expert_map(expert_mask, x),
    }
    return SHUFFLED_EXPERTS(options, tensors)
