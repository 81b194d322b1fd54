"""The layers of experts that the benchmark times, with their routings and their expected results."""

import functools
import math
import random
from typing import Any, NamedTuple

import torch

from mxfp4_gemm.formats import mxfp4
from mxfp4_gemm.spec.activations import Gate
from workload import Product, rounded

COUNT = 24
MOST_TOKENS = 8192
ROUTINGS = 16  # that a graph cycles through
UNEVENNESS = 0.3  # the deviation of the experts' own offsets, over that of the noise in the logits
GATE = Gate(activation="silu", alpha=1.702, beta=1.0, limit=7.0)  # gpt-oss's, which every peer has
# A hidden value whose sum lies near a tie may round the other way, which quantising magnifies.
TOLERANCE: dict[Product, float] = {False: 0.004, "fp8": 0.015, True: 0.02}
CHECKED_TOKENS = 64
_TOKEN_SLACK = 8
_POOL_BLOCKS = 2**16
_EXPANDED_WEIGHTS = 2**26  # at a time, in float64


class Layer(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int
    among: int = 0  # the model's experts, if these are only the first rank's


class Model(NamedTuple):
    layer: Layer
    tensor_ranks: tuple[int, ...]  # the usual sizes of a group that splits each expert
    expert_ranks: tuple[int, ...] = ()  # and of one that deals the experts out


# A rank's share of a layer is at most 2 GB.
MODELS = {
    "gpt-oss-20b": Model(Layer(32, 4, 2880, 2880), (1,)),
    "gpt-oss-120b": Model(Layer(128, 4, 2880, 2880), (1,), (2,)),
    "Qwen3-30B-A3B": Model(Layer(128, 8, 2048, 768), (1, 2)),
    "Qwen3-235B-A22B": Model(Layer(128, 8, 4096, 1536), (2, 4), (4,)),
    "Qwen3-Next-80B-A3B": Model(Layer(512, 10, 2048, 512), (1, 2)),
    "Qwen3.5-35B-A3B": Model(Layer(256, 8, 2048, 512), (1, 2)),
    "DeepSeek-V3": Model(Layer(256, 8, 7168, 2048), (4, 8), (8,)),
    "DeepSeek-V4-Flash": Model(Layer(256, 6, 4096, 2048), (4, 8), (4,)),
    "Kimi-K2": Model(Layer(384, 8, 7168, 2048), (8,), (8,)),
    "Kimi-K3": Model(Layer(896, 16, 3584, 3072), (8, 16), (16,)),
    "GLM-4.5-Air": Model(Layer(128, 8, 4096, 1408), (1, 2), (2,)),
    "GLM-5": Model(Layer(256, 8, 6144, 2048), (4, 8), (8,)),
    "MiniMax-M2": Model(Layer(256, 8, 3072, 1536), (2, 4), (4,)),
    "MiniMax-M3": Model(Layer(128, 4, 6144, 3072), (4, 8), (4,)),
}


def shards(name: str) -> dict[str, Layer]:
    """One rank's share of the model's layer, for each of its usual groups."""
    layer, tensor_ranks, expert_ranks = MODELS[name]
    split = {name + f" TP{ranks}" * (ranks > 1): layer._replace(inner=layer.inner // ranks) for ranks in tensor_ranks}
    dealt = layer._replace(among=layer.experts)
    return split | {f"{name} EP{ranks}": dealt._replace(experts=layer.experts // ranks) for ranks in expert_ranks}


LAYERS = {shard: layer for name in MODELS for shard, layer in shards(name).items()}


class ExpertShape(NamedTuple):
    layer: str
    tokens: int


SWEEP = [ExpertShape("Qwen3-235B-A22B TP4", tokens) for tokens in (1, 4, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192)]
LONG_SWEEP = [SWEEP[0]._replace(tokens=tokens) for tokens in (20480, 81920)]


def shapes(seed: int) -> list[ExpertShape]:
    """One count of tokens from each 24th of 1 to 8192 on a log scale, each with a shard of any model."""
    draw, drawn = random.Random(seed), []
    for index in range(COUNT):
        layer = draw.choice(list(shards(draw.choice(list(MODELS)))))
        drawn.append(ExpertShape(layer=layer, tokens=round(MOST_TOKENS ** ((index + draw.random()) / COUNT))))
    return drawn


class Routing(NamedTuple):
    ids: torch.Tensor
    weights: torch.Tensor


def stack(experts: int, n: int, k: int, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Gaussian weights. Each block is drawn from a pool of quantised ones, as quantising billions takes long."""
    options: dict[str, Any] = {"device": generator.device, "generator": generator}
    data, scales = mxfp4.quantize(torch.randn(_POOL_BLOCKS, mxfp4.BLOCK, **options) * 0.02, "even")
    blocks = torch.randint(_POOL_BLOCKS, (experts, n, k // mxfp4.BLOCK), **options)
    return data.view(torch.complex128).take(blocks).view(torch.uint8), scales.take(blocks)  # a block is 16 bytes


@functools.lru_cache(1)
def _arguments(experts: int, hidden: int, inner: int, device: torch.device | str) -> dict[str, Any]:
    """Those of `Experts`."""
    generator = torch.Generator(device).manual_seed(1)
    arguments: dict[str, Any] = {"interleaved": True, **GATE._asdict()}
    for name, n, k in ("gate_up", 2 * inner, hidden), ("down", hidden, inner):
        arguments[name] = stack(experts, n, k, generator)
        arguments[f"{name}_bias"] = (torch.randn(experts, n, device=device, generator=generator) * 0.1).bfloat16()
    return arguments


class ExpertWorkload:
    """Gaussian x, weights and logits. Results are checked on the last routing, for tokens spread over the batch."""

    def __init__(self, shape: ExpertShape, device: torch.device | str = "cuda", layer: Layer | None = None) -> None:
        """`layer` is for a shape whose name is not in LAYERS."""
        self.shape, self.layer = shape, (layer := layer or LAYERS[shape.layer])
        self.arguments = _arguments(layer.experts, layer.hidden, layer.inner, device)
        normal = functools.partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
        self.x, among = normal(shape.tokens, layer.hidden).bfloat16(), layer.among or layer.experts
        every = torch.arange(among, device=device, dtype=torch.int32)
        self.expert_map = every.masked_fill(every >= layer.experts, -1) if layer.among else None
        offsets = UNEVENNESS * normal(among)
        tops = ((normal(shape.tokens, among) + offsets).topk(layer.top_k) for _ in range(ROUTINGS))
        routings = [Routing(ids=top.indices.int(), weights=top.values.softmax(1)) for top in tops]
        # With few tokens, a routing may leave a rank nothing to check. The busiest comes last.
        self.routings = sorted(routings, key=lambda routing: int(self.counts(routing).sum()))
        self._checked = torch.linspace(0, shape.tokens - 1, min(shape.tokens, CHECKED_TOKENS)).round().long().to(device)
        self._expected: dict[Product, torch.Tensor] = {}

    def counts(self, routing: Routing) -> torch.Tensor:
        """The rows of each of the layer's experts."""
        return routing.ids.flatten().bincount(minlength=self.layer.experts)[: self.layer.experts]

    @functools.cached_property
    def weight_bytes(self) -> int:
        """Of the experts that have rows, in the mean routing."""
        hit = sum(int(self.counts(routing).count_nonzero()) for routing in self.routings) / ROUTINGS
        return round(hit * sum(part[0].numel() for name in ("gate_up", "down") for part in self.arguments[name]))

    @functools.cached_property
    def rows(self) -> float:
        """That the layer's experts have together, in the mean routing."""
        return sum(int(self.counts(routing).sum()) for routing in self.routings) / ROUTINGS

    @property
    def flops(self) -> int:
        return round(self.rows * 6 * self.layer.hidden * self.layer.inner)

    def _project(self, x: torch.Tensor, name: str, experts: torch.Tensor, kind: Product) -> torch.Tensor:
        """Each row of x by its own expert."""
        weights = mxfp4.dequantize(*(part[experts].flatten(0, 1) for part in self.arguments[name]))
        sums = weights.double().unflatten(0, (len(x), -1)) @ rounded(x, kind).double()[..., None]
        return sums[..., 0] + self.arguments[f"{name}_bias"][experts]

    def _errors(self, y: torch.Tensor, kind: Product) -> tuple[torch.Tensor, torch.Tensor]:
        """For each token that is checked, the norms of its error and of its expected result."""
        if kind not in self._expected:
            x, ids, weights = (each[self._checked] for each in (self.x, *self.routings[-1]))
            total = self._expected[kind] = torch.zeros_like(x, dtype=torch.float64)
            at_once = math.ceil(_EXPANDED_WEIGHTS / (2 * self.layer.inner * self.layer.hidden))
            for tokens, picks in (part.T for part in (ids < self.layer.experts).nonzero().split(at_once)):
                hidden = GATE.apply(self._project(x[tokens], "gate_up", ids[tokens, picks], kind)).bfloat16()
                rows = self._project(hidden, "down", ids[tokens, picks], kind)
                total.index_add_(0, tokens, rows * weights[tokens, picks, None])
        return (y[self._checked] - self._expected[kind]).norm(dim=1), self._expected[kind].norm(dim=1)

    def error(self, y: torch.Tensor, kind: Product) -> float:
        """The norm of the error over that of the expected result. NaN if any token at all is not finite."""
        errors, sizes = self._errors(y, kind)
        return float(errors.norm() / sizes.norm()) if y.isfinite().all() else math.nan

    def is_right(self, y: torch.Tensor, kind: Product) -> bool:
        """Whether the whole is within its tolerance, and no token is far outside it. NaN is not."""
        errors, sizes = self._errors(y, kind)
        return self.error(y, kind) < TOLERANCE[kind] and bool((errors <= _TOKEN_SLACK * TOLERANCE[kind] * sizes).all())
