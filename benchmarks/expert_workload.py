"""The layers of experts that the benchmark times, with their routings and their expected results."""

import functools
from typing import Any, NamedTuple

import torch

from mxfp4_gemm.formats import mxfp4
from mxfp4_gemm.spec.activations import Gate
from workload import Product, rounded

ROUTINGS = 16  # that a graph cycles through, so that the experts which are hit don't stay in the cache
GATE = Gate(activation="silu", alpha=1.702, beta=1.0, limit=7.0)  # gpt-oss's, which the peer has built in
# A hidden value whose sum lies near a tie may round the other way, which quantising magnifies.
TOLERANCE: dict[Product, float] = {False: 0.004, "fp8": 0.015, True: 0.02}
_TOKEN_SLACK = 8


class Layer(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int
    among: int = 0  # the model's experts, if these are only the first rank's
    skewed: bool = False  # the n-th expert is chosen in proportion to 1/n


_GPT_OSS, _QWEN = Layer(32, 4, 2880, 2880), Layer(128, 8, 2048, 768)
LAYERS = {
    "gpt-oss-20b": _GPT_OSS,
    "Qwen3-30B-A3B": _QWEN,
    "gpt-oss-20b skewed": _GPT_OSS._replace(skewed=True),
    "Qwen3-30B-A3B skewed": _QWEN._replace(skewed=True),
    "DeepSeek-V3 rank": Layer(32, 8, 7168, 2048, among=256),
}


class ExpertShape(NamedTuple):
    layer: str
    tokens: int


_NAMES = list(LAYERS)
SHAPES = [ExpertShape(name, tokens) for name in _NAMES[:2] for tokens in (1, 16, 128, 2048)]
OTHER_ROUTINGS = [ExpertShape(name, tokens) for name in _NAMES[2:] for tokens in (128, 2048)]


class Routing(NamedTuple):
    logits: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


@functools.lru_cache(1)
def _arguments(experts: int, hidden: int, inner: int, device: torch.device | str) -> dict[str, Any]:
    """Those of `Experts`."""
    random = functools.partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(1))
    arguments: dict[str, Any] = {"interleaved": True, **GATE._asdict()}
    for name, n, k in ("gate_up", 2 * inner, hidden), ("down", hidden, inner):
        pairs = [mxfp4.quantize(random(n, k) * 0.02, "even") for _ in range(experts)]
        arguments[name] = tuple(torch.stack(parts) for parts in zip(*pairs, strict=True))
        arguments[f"{name}_bias"] = (random(experts, n) * 0.1).bfloat16()
    return arguments


class ExpertWorkload:
    """Gaussian x and weights. Tokens take the top of random logits. Results are checked on the last routing."""

    def __init__(self, shape: ExpertShape, device: torch.device | str = "cuda", layer: Layer | None = None) -> None:
        """`layer` is for a shape whose name is not in LAYERS."""
        self.shape, self.layer = shape, (layer := layer or LAYERS[shape.layer])
        self.arguments = _arguments(layer.experts, layer.hidden, layer.inner, device)
        generator, among = torch.Generator(device).manual_seed(0), layer.among or layer.experts
        self.x = torch.randn(shape.tokens, layer.hidden, device=device, generator=generator).bfloat16()
        every = torch.arange(among, device=device, dtype=torch.int32)
        self.expert_map = every.masked_fill(every >= layer.experts, -1) if layer.among else None
        self.routings = []
        for _ in range(ROUTINGS):
            waits = torch.empty(shape.tokens, among, device=device).exponential_(generator=generator)
            logits = -(waits * (every + 1) ** layer.skewed).log()
            top = logits.topk(layer.top_k)
            self.routings.append(Routing(logits=logits, ids=top.indices, weights=top.values.softmax(1)))
        self._expected: dict[Product, torch.Tensor] = {}

    def counts(self, routing: Routing) -> torch.Tensor:
        """The rows of each of the layer's experts."""
        return routing.ids.flatten().bincount(minlength=self.layer.experts)[: self.layer.experts]

    @property
    def weight_bytes(self) -> int:
        """Of the experts that have rows, in the mean routing."""
        hit = sum(int(self.counts(routing).count_nonzero()) for routing in self.routings) / ROUTINGS
        return round(hit * sum(part[0].numel() for name in ("gate_up", "down") for part in self.arguments[name]))

    def project(self, x: torch.Tensor, name: str, expert: int, kind: Product = False) -> torch.Tensor:
        """Without the bias."""
        return rounded(x, kind).double() @ mxfp4.dequantize(*(part[expert] for part in self.arguments[name])).double().T

    def expected(self, kind: Product) -> torch.Tensor:
        if kind not in self._expected:
            total, (_, ids, weights) = torch.zeros_like(self.x, dtype=torch.float64), self.routings[-1]
            for expert in self.counts(self.routings[-1]).nonzero()[:, 0].tolist():
                tokens, picks = (ids == expert).nonzero().T
                sums = self.project(self.x[tokens], "gate_up", expert, kind) + self.arguments["gate_up_bias"][expert]
                rows = self.project(GATE.apply(sums).bfloat16(), "down", expert, kind)
                total[tokens] += (rows + self.arguments["down_bias"][expert]) * weights[tokens, picks, None]
            self._expected[kind] = total
        return self._expected[kind]

    def error(self, y: torch.Tensor, kind: Product) -> float:
        """The norm of the error over that of the expected result."""
        return float((y - self.expected(kind)).norm() / self.expected(kind).norm())

    def is_right(self, y: torch.Tensor, kind: Product) -> bool:
        """Whether the whole is within its tolerance, and no token is far outside it. NaN is not."""
        errors, sizes = (y - self.expected(kind)).norm(dim=1), self.expected(kind).norm(dim=1)
        return self.error(y, kind) < TOLERANCE[kind] and bool((errors <= _TOKEN_SLACK * TOLERANCE[kind] * sizes).all())
