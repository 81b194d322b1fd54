"""A whole mixture-of-experts layer with frozen MXFP4 weights."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ..formats.mxfp4 import Pair
from ..ops.matmul import grouped_matmul
from ..ops.moe import EXPERTS
from ..ops.weight import Weight
from ..spec import checks, routing
from ..spec.activations import GATES, UNGATED_ACTIVATIONS, Gate
from ..spec.options import Options
from .packed import PackedModule, Slot, operand
from .sorted_rows import Addends, LowRank, SortedRows

Tensor = torch.Tensor


def _checked_pair(name: str, pair: Any, expected: str) -> Pair:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} is {type(pair).__name__}; expected the pair (data, scales) that quantize returns")
    data, scales = pair
    checks.tensor(f"{name}'s data", data)
    checks.tensor(f"{name}'s scales", scales)
    checks.rank(f"{name}'s data", data.shape, expected, 3, 3)
    try:
        checks.packed_pair(data, scales)
    except (TypeError, ValueError) as error:
        raise type(error)(f"in {name}, {error}") from None
    return data.detach().view(torch.uint8), scales.detach().view(torch.uint8)


def _checked_bias(name: str, bias: Any, weight: Tensor) -> nn.Parameter | None:
    if bias is None:
        return None
    checks.tensor(name, bias)
    checks.dtype(f"{name}'s dtype", bias.dtype, checks.FLOATS)
    checks.exact_shape(name, bias, tuple(weight.shape[:2]), ", a row for each expert")
    checks.same_device({"the weight": weight.device, name: bias.device})
    return bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias.detach().clone())


def _finite(name: str, value: object) -> float:
    if not math.isfinite(number := checks.number(name, value)):
        raise ValueError(f"{name} is {value}; expected a finite number")
    return number


def _limit(name: str, value: object) -> float | None:
    if value is not None and not checks.number(name, value) > 0:
        raise ValueError(f"{name} is {value}; expected a positive number, or None")
    return None if value is None else checks.number(name, value)


def checked_gate(given: Gate) -> Gate:
    checks.choice("activation", given.activation, GATES if checks.flag("gated", given.gated) else UNGATED_ACTIVATIONS)
    limit = _limit("limit", given.limit)
    gate = given._replace(
        alpha=_finite("alpha", given.alpha),
        beta=_finite("beta", given.beta),
        limit=None if limit == math.inf else limit,
        up_limit=_limit("up_limit", given.up_limit),
    )
    if gate.activation != "silu" and gate.alpha != 1:
        raise ValueError(f"alpha is {given.alpha}; expected 1, as only 'silu' has an alpha")
    if not gate.gated and (gate.beta or any(gate.limits)):
        raise ValueError("beta, limit and up_limit belong to a gate; expected their defaults with gated=False")
    return gate


class Experts(PackedModule):
    """Each token's sum over its chosen experts of `weight * down(activation(gate(x)) * (up(x) + beta))`.

    `gate_up` and `down` are plain `(data, scales)` of (E, 2I, H) and (E, H, I) elements, which it copies. The gate's
    rows come first, or alternate with up's if `interleaved`. The biases are (E, 2I) and (E, H). The gate is capped at
    `limit`, and up clamped to `up_limit`, or else to `limit`. "silu" is `g * sigmoid(alpha * g)`; "gelu", "gelu_tanh"
    and "relu2" are as `matmul`'s. "swiglu_step" caps the gate after SiLU, and "situ" caps both by tanh. Without
    `gated`, `gate_up` has only I rows, and an expert is `down(activation(up(x)))`. x and the hidden values are
    quantised as `matmul`'s x is. It moves, casts, copies, saves and reloads as `Linear` does.
    """

    _slots: tuple[Slot, ...] = (
        Slot(data="gate_up_weight", scales="gate_up_weight_scale"),
        Slot(data="down_weight", scales="down_weight_scale"),
    )
    _biases: tuple[str, ...] = ("gate_up_bias", "down_bias")

    def __init__(
        self,
        gate_up: Pair,
        down: Pair,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        interleaved: bool = False,
        activation: str = "silu",
        alpha: float = 1.0,
        beta: float = 0.0,
        limit: float | None = None,
        up_limit: float | None = None,
        gated: bool = True,
        quantize_input: bool | str = False,
        input_rounding: str = "even",
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(quantize_input, input_rounding)
        gate = checked_gate(
            Gate(activation=activation, alpha=alpha, beta=beta, limit=limit, up_limit=up_limit, gated=gated)
        )
        self.activation, self.alpha, self.beta, self.limit, self.up_limit, self.gated = gate
        self.interleaved = checks.flag("interleaved", interleaved)
        self.batch_invariant = checks.flag("batch_invariant", batch_invariant)

        pairs = _checked_pair("gate_up", gate_up, "(E, 2I, H/2)"), _checked_pair("down", down, "(E, H, I/2)")
        first, second = (data for data, _ in pairs)
        checks.same_device({"gate_up": first.device, "down": second.device})
        self.num_experts, self.hidden_size, self.intermediate_size = *second.shape[:2], 2 * second.shape[2]
        if not second.numel():
            raise ValueError(f"down's data has shape {tuple(second.shape)}; expected sizes of at least one")
        held, expected = (
            (*first.shape[:2], 2 * first.shape[2]),
            (len(second), gate.columns * self.intermediate_size, second.shape[1]),
        )
        if held != expected:
            hint = ". Experts with no gate need gated=False" * (gated and held[1] == self.intermediate_size)
            form = f"(E, {'2I' if gated else 'I'}, H)"
            raise ValueError(
                f"gate_up holds weights of shape {held}; expected {form}, which by down is {expected}{hint}"
            )
        biases = _checked_bias("gate_up_bias", gate_up_bias, first), _checked_bias("down_bias", down_bias, second)
        for name, bias in zip(self._biases, biases, strict=True):
            self.register_parameter(name, bias)
        for slot, pair in zip(self._slots, pairs, strict=True):
            self._hold_plain(slot, *(self._own(slot, part) for part in pair))

    def _is_rearranged(self, slot: Slot) -> bool:
        """The kernels take the gate's rows and up's in turn. Whatever is stored has the caller's order."""
        return slot == self._slots[0] and self.gated and not self.interleaved

    def _own(self, slot: Slot, rows: Tensor) -> Tensor:
        return routing.alternate(rows) if self._is_rearranged(slot) else rows.clone()

    def _stored(self, slot: Slot) -> dict[str, Tensor]:
        stored = super()._stored(slot)
        return {name: routing.separate(rows) for name, rows in stored.items()} if self._is_rearranged(slot) else stored

    def _restored(self, slot: Slot, stored: dict[str, Any]) -> Weight:
        if self._is_rearranged(slot):
            stored = {name: routing.alternate(stored[name]) for name in (slot.data, slot.scales)}
        return super()._restored(slot, stored)

    def forward(
        self, x: Tensor, ids: Tensor, weights: Tensor, *, expert_map: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """x is (..., H). `ids` and `weights` are (tokens, top_k): each token's experts, and their shares of its result.

        `expert_map` turns the ids into this module's first. An id that is then no expert's adds nothing. A given `out`
        is written and returned. Without one, x, `weights` and the biases get gradients.
        """
        x, dtype = operand(x)
        checks.tensor("ids", ids)
        checks.tensor("weights", weights)
        checks.optional_tensor("expert_map", expert_map)
        checks.optional_tensor("out", out)
        gate_up, down = self._slots
        options = Options(
            dtype=dtype if out is None else out.dtype,
            kind=self._kinds[gate_up.data],
            down_kind=self._kinds[down.data],
            quantize_input=self.quantize_input,
            rounding=self.input_rounding,
            batch_invariant=self.batch_invariant,
            interleaved=self.interleaved,
            activation=self.activation,
            alpha=self.alpha,
            beta=self.beta,
            limit=self.limit,
            up_limit=self.up_limit,
            gated=self.gated,
        )
        held, (gate_up_bias, down_bias) = self._buffers, self._biases
        tensors = {
            "x": x,
            "w": held[gate_up.data],
            "w_scales": held[gate_up.scales],
            "bias": getattr(self, gate_up_bias),
            "down_w": held[down.data],
            "down_w_scales": held[down.scales],
            "down_bias": getattr(self, down_bias),
            "ids": ids,
            "weights": weights,
            "expert_map": expert_map,
        }
        return EXPERTS(options, tensors, out)

    def _products(self) -> list[tuple[Weight, dict[str, Any]]]:
        """Each stack, with its options for `grouped_matmul`."""
        options: dict[str, Any] = self._product._asdict() | {"batch_invariant": self.batch_invariant}
        biases = [getattr(self, name) for name in self._biases]
        if self._is_rearranged(self._slots[0]) and biases[0] is not None:
            biases[0] = routing.alternate(biases[0])
        return [(self._weight(slot), options | {"bias": bias}) for slot, bias in zip(self._slots, biases, strict=True)]

    def _in_steps(self, x: Tensor, rows: SortedRows, adapt: Callable[[Tensor, Tensor, int], Tensor]) -> Tensor:
        """`forward`, where `adapt` may change a product's sums. It gets them, the unquantised inputs, and 0 or 1."""
        dtype, gate = operand(x)[1], Gate(**{name: getattr(self, name) for name in Gate._fields})
        products = self._products()

        def project(index: int, values: Tensor) -> Tensor:
            weight, options = products[index]
            sums = grouped_matmul(operand(values)[0], weight, rows.offsets, dtype=dtype, **options)
            return adapt(sums, values, index)

        return rows.combine(project(1, gate.apply(project(0, rows.spread(x.to(dtype)))))).to(dtype).view(x.shape)

    def _with_low_rank(
        self, x: Tensor, ids: Tensor, weights: Tensor, terms: Sequence[LowRank], expert_map: Tensor | None = None
    ) -> Tensor:
        """`forward`, with `terms` added to its products."""
        rows = SortedRows(ids, weights, expert_map, self.num_experts, in_tiles=True)
        if self._is_rearranged(self._slots[0]):
            terms = [term if term.product else term._replace(b=routing.alternate(term.b.mT).mT) for term in terms]
        return self._in_steps(x, rows, lambda sums, values, index: rows.add(sums, values, terms, index))

    def _with_addends(
        self, x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None, addends: Addends
    ) -> Tensor:
        """`forward`, with an adapter that the caller computes."""
        rows = SortedRows(ids, weights, expert_map, self.num_experts, in_tiles=False)

        def adapt(sums: Tensor, values: Tensor, index: int) -> Tensor:
            if index:
                return rows.add_by_pick(sums, addends.down(rows.by_pick(values)))
            is_rearranged = self._is_rearranged(self._slots[0])
            return rows.add_by_pick(sums, routing.alternate(addends.gate_up) if is_rearranged else addends.gate_up)

        return self._in_steps(x, rows, adapt)

    def extra_repr(self) -> str:
        sizes = (f"{name}={getattr(self, name)}" for name in ("num_experts", "hidden_size", "intermediate_size"))
        return f"{', '.join(sizes)}, weights=MXFP4, {self._product}"
