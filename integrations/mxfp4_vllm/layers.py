"""Computes vLLM's layers. Each prepared weight lives in the layer's own parameters, so there is one copy of it.

vLLM reloads by loading plain weights into those parameters, or into stand-ins that it then copies from, and asking for
them to be prepared again. Either way the addresses stay, and so its graphs stay right.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

import mxfp4_gemm as mx

from .session import Options, Session, stale_graphs

Tensor = torch.Tensor
Replace = Callable[[nn.Module, str, Tensor], None]  # gives a parameter new values, and perhaps a new shape


class Dense:
    def __init__(self, session: Session, name: str, options: Options, data: str, replace: Replace) -> None:
        """`data` names the parameter that has the weights."""
        self._session, self.name, self._options, self._data, self._replace = session, name, options, data, replace
        self._kind: Any = None

    def _weight(self, layer: Any) -> mx.Weight:
        return mx.Weight.from_parts(getattr(layer, self._data), layer.weight_scale, self._kind)

    def _prepared_parts(self, layer: Any) -> tuple[Tensor, Tensor, Hashable]:
        return mx.prepare_weight(getattr(layer, self._data).data, layer.weight_scale.data).parts()

    def graphs_follow(self, layer: Any) -> bool:
        """Whether vLLM's graphs could run the plain weights that `layer` holds."""
        return self._session.graphs_follow(self.name, self._prepared_parts(layer)[2])

    def prepare(self, layer: Any) -> None:
        data, scales, kind = self._prepared_parts(layer)
        if not self._session.graphs_follow(self.name, kind):
            raise stale_graphs(self.name)
        self._kind = kind
        self._replace(layer, self._data, data)
        self._replace(layer, "weight_scale", scales)
        del data, scales
        engine, bias = self._session.engine, getattr(layer, "bias", None)
        # Only the first rank adds a row-parallel layer's bias, and some models add a bias themselves.
        may_skip = getattr(layer, "skip_bias_add", False) or getattr(layer, "tp_rank", 0) > 0

        def warm_up() -> None:
            for each in [bias] + [None] * (bias is not None and may_skip):
                mx.warmup(self._weight(layer), engine.max_tokens, dtype=engine.dtype, bias=each, **self._options)

        self._session.loaded(self.name, (kind, bias is None, may_skip, *self._options.values()), warm_up)

    def __call__(self, layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        return mx.matmul(x.contiguous(), self._weight(layer), bias=bias, **self._options)


class Routed:
    def __init__(self, session: Session, name: str, options: Options, data: str, replace: Replace) -> None:
        """`options` are those of `mx.Experts`. `data` ends the names of the parameters that have the weights."""
        self._session, self.name, self._options, self._replace = session, name, options, replace
        # vLLM's name for each of the module's buffers.
        self.names = {
            f"{ours}_{key}": f"{theirs}_{data if key == 'weight' else key}"
            for ours, theirs in (("gate_up", "w13"), ("down", "w2"))
            for key in ("weight", "weight_scale")
        }
        self._experts: Any = None

    def _state(self, layer: Any) -> dict[str, Tensor]:
        """The plain weights that `layer` holds, by the module's names."""
        biases = {"gate_up_bias": layer.w13_bias, "down_bias": layer.w2_bias} if hasattr(layer, "w13_bias") else {}
        return {ours: getattr(layer, theirs).data for ours, theirs in self.names.items()} | biases

    def _module(self, layer: Any) -> mx.Experts:
        state = self._state(layer)
        gate_up, down = ((state[f"{name}_weight"], state[f"{name}_weight_scale"]) for name in ("gate_up", "down"))
        biases: Options = {name: state.get(name) for name in ("gate_up_bias", "down_bias")}
        return mx.Experts(gate_up, down, **biases | self._options)

    def graphs_follow(self, layer: Any) -> bool:
        """Whether vLLM's graphs could run the plain weights that `layer` holds."""
        return self._session.graphs_follow(self.name, self._module(layer).kind)

    def prepare(self, layer: Any, top_k: int, ranks: int) -> None:
        """A step brings each of `ranks`' tokens."""
        if first := self._experts is None:
            self._experts = self._module(layer)
        else:
            self._experts.load_state_dict(self._state(layer))
        if not self._session.graphs_follow(self.name, self._experts.kind):
            raise stale_graphs(self.name)
        for ours, theirs in self.names.items():
            self._replace(layer, theirs, getattr(self._experts, ours))
            if first:
                setattr(self._experts, ours, getattr(layer, theirs).data)
        engine = self._session.engine

        def warm_up() -> None:
            tokens = engine.max_tokens * ranks
            mx.warmup(self._experts, tokens, dtype=engine.dtype, top_k=top_k, expert_map=layer.expert_map)

        self._session.loaded(self.name, (self._experts.kind, top_k), warm_up)

    def __call__(self, out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None) -> None:
        self._experts(x.contiguous(), ids.int(), weights.float(), expert_map=expert_map, out=out)
