"""Computes an engine's layers. Each prepared weight lives in the layer's own parameters, so there is one copy of it.

An engine reloads by loading plain weights into those parameters, or into stand-ins that it then copies from, and asking
for them to be prepared again. Either way the addresses stay, and so its graphs stay right.
"""

import abc
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import nn

import mxfp4_gemm as mx
from mxfp4_gemm.nn.sorted_rows import Addends

from .session import Options, Session, stale_graphs
from .spot_check import Pair, SpotCheck
from .tensors import BYTES_PER_SCALE, Tensors, loading_bytes

Tensor = torch.Tensor
RankOf = Callable[[Any], tuple[int, int]]  # this rank among those that share a linear layer, and their count
BLOCK = 32
_IDS, _WEIGHTS = torch.int32, torch.float32  # of every call's routing, so that no other kernels are needed


class Storage(NamedTuple):
    """Where an engine's loader puts a layer's tensors. The names of experts' parameters end so."""

    replace: Callable[[nn.Module, str, Tensor], None]  # gives a parameter new values, and perhaps a new shape
    data: str = "weight"
    scales: str = "weight_scale"
    bias: str = "bias"
    calibrated: bool = False  # the checkpoint has a scale for the inputs, which is loaded and not used


class Routing(NamedTuple):
    """What a step may bring a layer of experts, and this rank's part of the layer."""

    max_tokens: int
    top_k: int
    first_expert: int  # as the checkpoint counts them
    share: int  # of an expert's width, without padding
    is_first_share: bool
    expert_map: Callable[[Any], Tensor | None] = lambda layer: None  # which the calls bring
    has_adapters: bool = False  # then the calls bring `Addends`, and the two products run apart


def _blank(*shape: int) -> Pair:
    """Zeros, so that padding adds nothing and dummy weights take the usual kernels."""
    data, scales = (torch.zeros(*shape[:-1], shape[-1] // each, dtype=torch.uint8) for each in (2, BLOCK))
    return data, scales


class Served(abc.ABC):
    spot_check: SpotCheck | None = None  # of the one layer of its sort that has one

    def __init__(self, session: Session, name: str, options: Options, storage: Storage) -> None:
        """`options` are those of `mx.matmul` or `mx.Experts`."""
        self._session, self.name, self._options, self.storage = session, name, options, storage

    @abc.abstractmethod
    def plain(self, layer: Any) -> dict[str, Tensor]:
        """The prepared weights as they were loaded, by the names of their parameters."""

    @abc.abstractmethod
    def new_spot_check(self, layer: Any) -> SpotCheck | None: ...

    @abc.abstractmethod
    def _matrices(self, layer: Any) -> dict[str, Pair]:
        """For the spot check."""

    @abc.abstractmethod
    def _kind_of_plain(self, layer: Any) -> Hashable: ...

    @abc.abstractmethod
    def start_compiling(self, layer: Any) -> None:
        """For the zeros that `layer` is built with, which have the kernels of ordinary weights."""

    @abc.abstractmethod
    def likeness(self, layer: Any) -> Hashable:
        """The same for layers whose ordinary weights share their kernels."""

    def graphs_follow(self, layer: Any) -> bool:
        """Whether the engine's graphs could run the plain weights that `layer` holds."""
        return self._session.graphs_follow(self.name, self._kind_of_plain(layer))

    def _check_bytes(self, layer: Any) -> None:
        check, self.spot_check = self.spot_check, None
        if check and (agrees := check.agrees(self._matrices(layer))) is not None:
            if not agrees:
                raise self._session.engine.plugin.misfit(f"{self.name} has other bytes than the checkpoint")
            self._session.log.info("mxfp4-gemm has checked %s against the checkpoint's bytes", self.name)


class Dense(Served):
    def __init__(
        self, session: Session, name: str, options: Options, storage: Storage, rank_of: RankOf, max_rows: int = 0
    ) -> None:
        """`max_rows` is for a layer that may get more than a step's tokens."""
        super().__init__(session, name, options, storage)
        self._rank_of, self._max_rows = rank_of, max(max_rows, session.engine.max_tokens)
        self._kind: Any = None

    def create(self, layer: Any, widths: list[int], k: int, load: Any, classes: Any) -> None:
        """Gives `layer` its parameters. `classes` is the engine's module of those that know how they are sharded."""
        if k % BLOCK:
            raise ValueError(
                f"a rank's share of an MXFP4 layer has K = {k}; expected a multiple of {BLOCK}: use fewer ranks"
            )
        layer.logical_widths, layer.input_size_per_partition = widths, k
        (data, scales), sharding = _blank(sum(widths), k), {"input_dim": 1, "output_dim": 0}
        parameters = {
            self.storage.data: classes.ModelWeightParameter(data=data, weight_loader=load, **sharding),
            self.storage.scales: classes.GroupQuantScaleParameter(
                data=scales, weight_loader=loading_bytes(load), **sharding
            ),
        }
        if self.storage.calibrated:
            ones = torch.ones(len(widths), dtype=torch.float32)
            parameters["input_scale"] = classes.PerTensorScaleParameter(data=ones, weight_loader=load)
        for name, parameter in parameters.items():
            layer.register_parameter(name, parameter)

    def _pair(self, layer: Any) -> Pair:
        return getattr(layer, self.storage.data), getattr(layer, self.storage.scales)

    def _weight(self, layer: Any) -> mx.Weight:
        return mx.Weight.from_parts(*self._pair(layer), self._kind)

    def _from_plain(self, layer: Any) -> mx.Weight:
        return mx.prepare_weight(*(part.data for part in self._pair(layer)))

    def _kind_of_plain(self, layer: Any) -> Hashable:
        return self._from_plain(layer).parts()[2]

    def plain(self, layer: Any) -> dict[str, Tensor]:
        return dict(zip((self.storage.data, self.storage.scales), self._weight(layer).unpack(), strict=True))

    def new_spot_check(self, layer: Any) -> SpotCheck | None:
        return None if self._rank_of(layer)[0] else SpotCheck.of(self.name)

    def _matrices(self, layer: Any) -> dict[str, Pair]:
        return {self.name.rpartition(".")[2]: self._weight(layer).unpack()}

    def _biases(self, layer: Any) -> list[Tensor | None]:
        """Only the first rank adds a row-parallel layer's bias, and an engine or a model may add a bias itself."""
        bias = getattr(layer, "bias", None)
        may_skip = getattr(layer, "skip_bias_add", False) or self._rank_of(layer)[1] > 1
        return [bias] + [None] * (bias is not None and may_skip)

    def _warm_up(self, layer: Any, weight: mx.Weight, wait: bool = True) -> None:
        for bias in self._biases(layer):
            mx.warmup(weight, self._max_rows, dtype=self._session.engine.dtype, wait=wait, bias=bias, **self._options)

    def start_compiling(self, layer: Any) -> None:
        self._warm_up(layer, self._from_plain(layer), wait=False)

    def likeness(self, layer: Any) -> Hashable:
        biases = (bias is None for bias in self._biases(layer))
        return self._pair(layer)[0].shape, self._max_rows, *biases, *self._options.values()

    def prepare(self, layer: Any) -> None:
        data, scales, kind = self._from_plain(layer).parts()
        if not self._session.graphs_follow(self.name, kind):
            raise stale_graphs(self.name)
        self._kind = kind
        self.storage.replace(layer, self.storage.data, data)
        self.storage.replace(layer, self.storage.scales, scales)
        # Not the parameters themselves, which an engine may move off the GPU before the warm-up.
        data, scales = (part.data for part in self._pair(layer))
        self._check_bytes(layer)
        weight = mx.Weight.from_parts(data, scales, kind)
        self._session.loaded(self.name, (kind, self.likeness(layer)), lambda: self._warm_up(layer, weight))

    def __call__(self, layer: Any, x: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
        return mx.matmul(x.contiguous(), self._weight(layer), bias=bias, out=out, **self._options)


class Routed(Served):
    def __init__(self, session: Session, name: str, options: Options, storage: Storage, routing: Routing) -> None:
        super().__init__(session, name, options, storage)
        self._routing = routing
        # The engine's name for each of the module's buffers, and for its biases.
        self.names, self._bias_names = (
            {
                f"{ours}_{key}": f"{theirs}_{ending}"
                for ours, theirs in (("gate_up", "w13"), ("down", "w2"))
                for key, ending in endings.items()
            }
            for endings in ({"weight": storage.data, "weight_scale": storage.scales}, {"bias": storage.bias})
        )
        self._experts: Any = None

    def create(self, layer: Any, experts: int, hidden: int, inner: int, has_bias: bool, **attributes: Any) -> None:
        """Gives `layer` its parameters, each with the `attributes`. They have its `weight_loader`."""
        tensors, first_rows = {}, inner * (2 if self._options.get("gated", True) else 1)
        for prefix, n, k in ("w13", first_rows, hidden), ("w2", hidden, inner):
            tensors[f"{prefix}_{self.storage.data}"], tensors[f"{prefix}_{self.storage.scales}"] = _blank(experts, n, k)
            if has_bias:
                tensors[f"{prefix}_{self.storage.bias}"] = torch.zeros(experts, n, dtype=self._session.engine.dtype)
            if self.storage.calibrated:
                tensors[f"{prefix}_input_scale"] = torch.ones(experts, dtype=torch.float32)
        for name, tensor in tensors.items():
            layer.register_parameter(name, parameter := nn.Parameter(tensor, requires_grad=False))
            vars(parameter).update(attributes, quant_method="block")
            if name.endswith(self.storage.scales):
                vars(parameter)["weight_loader"] = loading_bytes(attributes["weight_loader"])

    def _state(self, layer: Any) -> dict[str, Tensor]:
        """The plain weights that `layer` holds, by the module's names."""
        biases = {ours: getattr(layer, theirs) for ours, theirs in self._bias_names.items() if hasattr(layer, theirs)}
        return {ours: getattr(layer, theirs).data for ours, theirs in self.names.items()} | biases

    def _from_plain(self, layer: Any) -> mx.Experts:
        state = self._state(layer)
        gate_up, down = ((state[f"{name}_weight"], state[f"{name}_weight_scale"]) for name in ("gate_up", "down"))
        biases: Options = {name: state.get(name) for name in self._bias_names}
        return mx.Experts(gate_up, down, **biases | self._options)

    def _kind_of_plain(self, layer: Any) -> Hashable:
        return self._from_plain(layer).kind

    def plain(self, layer: Any) -> dict[str, Tensor]:
        state = self._experts.state_dict()
        return {theirs: state[ours] for ours, theirs in self.names.items()}

    def new_spot_check(self, layer: Any) -> SpotCheck | None:
        return SpotCheck.of(self.name, self._routing.first_expert) if self._routing.is_first_share else None

    def _matrices(self, layer: Any) -> dict[str, Pair]:
        data, scales, down_data, down_scales = (stack[0] for stack in self.plain(layer).values())
        blocks, half = self._routing.share // BLOCK, len(data) // 2
        rows = {"up": slice(None)}
        if self._experts.gated:
            halves = (
                (slice(0, None, 2), slice(1, None, 2))
                if self._experts.interleaved
                else (slice(half), slice(half, None))
            )
            rows = dict(zip(("gate", "up"), halves, strict=True))
        first = {role: (data[each][: blocks * BLOCK], scales[each][: blocks * BLOCK]) for role, each in rows.items()}
        return first | {"down": (down_data[:, : blocks * BYTES_PER_SCALE], down_scales[:, :blocks])}

    def _warm_up(self, layer: Any, experts: mx.Experts, wait: bool = True) -> None:
        routing, dtype = self._routing, self._session.engine.dtype
        if routing.has_adapters:
            for stack, options in experts._products():
                mx.warmup(stack, routing.max_tokens * routing.top_k, dtype=dtype, wait=wait, **options)
            return
        picks: Options = {"top_k": routing.top_k, "routing": (_IDS, _WEIGHTS), "expert_map": routing.expert_map(layer)}
        mx.warmup(experts, routing.max_tokens, dtype=dtype, wait=wait, **picks)

    def start_compiling(self, layer: Any) -> None:
        self._warm_up(layer, self._from_plain(layer), wait=False)

    def likeness(self, layer: Any) -> Hashable:
        shapes = (tensor.shape for tensor in self._state(layer).values())
        routing = self._routing
        return *shapes, routing.max_tokens, routing.top_k, routing.has_adapters, *self._options.values()

    def prepare(self, layer: Any) -> None:
        if first := self._experts is None:
            self._experts = self._from_plain(layer)
        else:
            self._experts.load_state_dict(self._state(layer))
        if not self._session.graphs_follow(self.name, self._experts.kind):
            raise stale_graphs(self.name)
        for ours, theirs in self.names.items():
            self.storage.replace(layer, theirs, getattr(self._experts, ours))
            if first:
                setattr(self._experts, ours, getattr(layer, theirs).data)
        self._check_bytes(layer)
        kind = self._experts.kind, self.likeness(layer)
        self._session.loaded(self.name, kind, lambda: self._warm_up(layer, self._experts))

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        ids, weights = ids.to(_IDS).contiguous(), weights.to(_WEIGHTS).contiguous()
        return self._experts(x.contiguous(), ids, weights, expert_map=expert_map, out=out)

    def adapted(self, x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None, addends: Addends) -> Tensor:
        return self._experts._with_addends(x, ids, weights, expert_map, addends)


def watch_loading(served: dict[nn.Module, Any]) -> Callable[[Tensors], Tensors]:
    """For a model that has just been built. The checkpoint's tensors must then pass through the result.

    It starts to compile each sort of layer, and gives the first linear layer and the first experts a spot check.
    """
    for layer, ours in {ours.likeness(layer): (layer, ours) for layer, ours in served.items()}.values():
        if not next(layer.parameters()).is_meta:
            ours.start_compiling(layer)
    chosen: list[Served] = []
    for sort in Dense, Routed:
        checks = ((ours, ours.new_spot_check(layer)) for layer, ours in served.items() if isinstance(ours, sort))
        for ours, check in itertools.islice((each for each in checks if each[1]), 1):
            ours.spot_check = check
            chosen.append(ours)

    def watched(tensors: Tensors) -> Tensors:
        for ours in chosen:
            tensors = ours.spot_check.watch(tensors) if ours.spot_check else tensors
        return tensors

    return watched
