"""Stand-ins for the experts of transformers' models, with frozen MXFP4 weights.

Those hold each projection as one stack, and say in attributes how their gate works. A gate that the kernels have runs
as `Experts` does, and any other in torch, between two `grouped_matmul`. Each stand-in's state dict names its stacks as
the published gpt-oss checkpoints do.
"""

import copy
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..formats.mxfp4 import Pair
from ..formats.sizes import cdiv
from ..nn.experts import Experts
from ..nn.linear import ROTATION
from ..nn.packed import PackedModule, Product, Slot, operand
from ..nn.peft_stand_ins import StandIn
from ..nn.sorted_rows import LowRank, SortedRows
from ..ops.matmul import grouped_matmul
from ..runtime import compat
from ..spec import routing
from ..spec.activations import GATES, UNGATED_ACTIVATIONS, Gate

GATED: tuple[str, ...] = "gate_up_proj", "down_proj"
_UNGATED: tuple[str, ...] = "up_proj", "down_proj"
_GATE_TOLERANCE = 1e-5  # the two GELUs differ by 30 times as much


def _slot(matrix: str) -> Slot:
    return Slot(data=f"{matrix}_blocks", scales=f"{matrix}_scales", blocks=True)


_SLOTS = {matrices: tuple(map(_slot, matrices)) for matrices in (GATED, _UNGATED)}
_BIASES = {matrices: tuple(f"{matrix}_bias" for matrix in matrices) for matrices in _SLOTS}


def _apply_gate(module: Any, sums: Tensor) -> Tensor:
    if hasattr(module, "_apply_gate"):
        return module._apply_gate(sums)
    gate, up = sums.chunk(2, -1)  # Llama 4's have no such method
    return module.act_fn(gate) * up


def _while_adapted(matrix: str) -> property:
    def absent(layer: StandIn) -> Tensor:
        is_shown = layer._adapted and matrix in layer._matrices
        return layer._absent(matrix) if is_shown else nn.Module.__getattr__(layer, matrix)  # type: ignore[return-value]

    return property(absent)


class _Stacks(StandIn):
    gate_up_proj, up_proj, down_proj = map(_while_adapted, ("gate_up_proj", *_UNGATED))

    @property
    def _slots(self) -> tuple[Slot, ...]:  # type: ignore[override]
        return _SLOTS[self._matrices]

    @property
    def is_transposed(self) -> bool:
        """What the float module told peft. Llama 4's is transposed and doesn't say so, which swaps its factors."""
        return self._transposed and getattr(self._shell, "is_transposed", False)


class FusedExperts(_Stacks, Experts):  # type: ignore[override]
    """A transformers model's experts, whose gate the kernels have. `quantize_model` and `load_quantized` make it."""

    def __init__(self, original: Any, gate_up: Pair, down: Pair, product: Product, gate: Gate) -> None:
        """Takes over the plain weights, (E, N, K) in elements, and the biases of `original`."""
        super().__init__(gate_up, down, interleaved=is_interleaved(original), **gate._asdict(), **product._asdict())
        for name in self._biases:  # they may still be on the meta device
            self.register_parameter(name, getattr(original, name, None))

    @property
    def _matrices(self) -> tuple[str, ...]:  # type: ignore[override]
        return GATED if self.gated else _UNGATED

    @property
    def _biases(self) -> tuple[str, ...]:  # type: ignore[override]
        return _BIASES[self._matrices]

    def _own(self, slot: Slot, rows: Tensor) -> Tensor:
        return super()._own(slot, rows) if self._is_rearranged(slot) else rows

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        router_indices: Tensor,
        routing_weights: Tensor,
        *,
        low_rank: Sequence[LowRank] = (),
        **options: Any,
    ) -> Tensor:
        """`Experts`' own, under gpt-oss's names for its arguments. Adapters pass `low_rank`."""
        if low_rank:
            return self._with_low_rank(hidden_states, router_indices, routing_weights, low_rank, **options)
        return super().forward(hidden_states, router_indices, routing_weights, **options)


class GroupedExperts(_Stacks):
    """As `FusedExperts`, for any activation, a norm after each expert, and a rotation before each projection."""

    def __init__(
        self, original: Any, weights: Sequence[Pair], product: Product, rotations: Sequence[Tensor | None]
    ) -> None:
        super().__init__(*product)
        self._matrices, self.interleaved = matrices_of(original), is_interleaved(original)
        self._rotations = tuple(f"{matrix}_{ROTATION}" for matrix in self._matrices)
        self.num_experts, self.hidden_size = weights[1][0].shape[:2]
        # The model's own code runs on a copy of its module that has no weights, and this one's children.
        shell = vars(self)["_shell"] = copy.copy(getattr(original, "_shell", original))
        vars(self)["_modules"] = dict(original.named_children())
        compat.share_members(self, shell)
        for matrix, slot, pair, name, rotation in zip(
            self._matrices, self._slots, weights, self._rotations, rotations, strict=True
        ):
            self._hold_plain(slot, *pair)
            self.register_parameter(f"{matrix}_bias", getattr(original, f"{matrix}_bias", None))
            self.register_buffer(name, rotation)

    def _project(self, index: int, x: Tensor, offsets: Tensor, dtype: torch.dtype) -> Tensor:
        x, rotation = operand(x)[0], self._buffers[self._rotations[index]]
        if rotation is not None:
            with torch.autocast(x.device.type, enabled=False):
                x = (x.float().unflatten(1, (-1, len(rotation))) @ rotation.float()).flatten(1).to(x.dtype)
        bias, weight = getattr(self, f"{self._matrices[index]}_bias"), self._weight(self._slots[index])
        return grouped_matmul(x, weight, offsets, bias=bias, dtype=dtype, **self._product._asdict())

    def forward(
        self,
        hidden_states: Tensor,
        ids: Tensor,
        weights: Tensor,
        expert_map: Tensor | None = None,
        *,
        low_rank: Sequence[LowRank] = (),
    ) -> Tensor:
        dtype, shell = operand(hidden_states)[1], self._shell
        rows = SortedRows(ids, weights, expert_map, self.num_experts, in_tiles=bool(low_rank))
        x = rows.spread(hidden_states.to(dtype))
        sums = rows.add(self._project(0, x, rows.offsets, dtype), x, low_rank, 0)
        hidden = _apply_gate(shell, sums) if self._matrices == GATED else shell.act_fn(sums)
        results = rows.add(self._project(1, hidden, rows.offsets, torch.float32), hidden, low_rank, 1)
        if getattr(shell, "has_post_expert_norm", False):
            results = shell._apply_post_expert_norm(results.to(dtype), rows.owners())
        return rows.combine(results).to(dtype).view(hidden_states.shape)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, weights=MXFP4, {self._product}"


def matrices_of(module: nn.Module) -> tuple[str, ...]:
    """The names of a module's stacks, float or packed. Empty if it is no layer of experts."""
    own = compat.own_tensors(module)
    for matrices in GATED, _UNGATED:
        if all(getattr(own.get(name, own.get(_slot(name).data)), "ndim", 0) >= 3 for name in matrices):
            return matrices
    return ()


def is_interleaved(module: Any) -> bool:
    """Whether the gate's rows and up's alternate."""
    return bool(
        module.interleaved if isinstance(module, PackedModule) else not getattr(module, "is_concatenated", True)
    )


def _candidates(module: nn.Module) -> Iterator[Gate]:
    """The kernels' gates, with the numbers that the module and its children hold. The simplest come first."""

    def numbers(names: str) -> set[float]:
        held = (item for part in module.modules() for item in vars(part).items() if re.search(names, item[0]))
        return {float(value) for _, value in held if type(value) in (int, float) and 0 < value < math.inf}

    if matrices_of(module) == _UNGATED:
        yield from (Gate(activation=activation, gated=False) for activation in UNGATED_ACTIVATIONS)
        return
    limits = [None, *sorted(numbers("limit|cap|beta"))]
    for up_limit, limit, activation, beta in itertools.product([*limits, math.inf], limits, GATES, (0.0, 1.0)):
        for alpha in [1.0, *numbers("alpha")] if activation == "silu" else [1.0]:
            yield Gate(activation=activation, alpha=alpha, beta=beta, limit=limit, up_limit=up_limit)


@torch.no_grad()
def _known_gate(module: Any, width: int) -> Gate | None:
    """The kernels' gate that gives what the module's own does, near zero and far beyond any limit."""
    if isinstance(module, Experts):
        return Gate(**{name: getattr(module, name) for name in Gate._fields})
    if any(child.state_dict() for child in module.children()) or getattr(module, "has_post_expert_norm", False):
        return None
    large = 2.0 ** torch.arange(3, 18, 2, dtype=torch.float32, device="cpu")
    values = torch.cat([torch.linspace(-4, 4, 17, dtype=torch.float32, device="cpu"), large, -large])
    pairs = torch.cartesian_prod(values, values)
    sums = pairs[torch.arange(cdiv(len(pairs), width) * width, device="cpu") % len(pairs)].view(-1, 2 * width)
    if matrices_of(module) == _UNGATED:
        expected, factors = module.act_fn(sums.clone()), sums.new_zeros(())
    else:
        expected = _apply_gate(module, sums.clone() if is_interleaved(module) else routing.separate(sums))
        factors = sums[:, 1::2].abs()
    tolerance = _GATE_TOLERANCE * (expected.abs() + factors + 1)
    return next(
        (gate for gate in _candidates(module) if ((gate.apply(sums) - expected).abs() <= tolerance).all()), None
    )


def pack(original: Any, weights: Sequence[Pair], product: Product, rotations: Sequence[Tensor | None]) -> StandIn:
    """What stands in for a float or packed layer of experts."""
    rotates = any(rotation is not None for rotation in rotations)
    if rotates and isinstance(original, Experts):
        raise ValueError(
            "the checkpoint rotates the experts' inputs; expected a model whose experts are not packed yet"
        )
    width = 2 * weights[1][0].shape[2]
    if rotates or isinstance(original, GroupedExperts) or not (gate := _known_gate(original, width)):
        return GroupedExperts(original, weights, product, rotations)
    return FusedExperts(original, weights[0], weights[1], product, gate)
