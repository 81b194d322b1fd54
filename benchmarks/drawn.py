"""Draws the shapes of the headline benchmark from the layers of published models, so that nobody picks them."""

import random
from typing import NamedTuple

from workload import Shape

COUNT = 32
MOST_ROWS = 4096
HEAD = 128


class Model(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    ranks: tuple[int, ...]  # the usual sizes of its tensor-parallel group


MODELS = {
    "Llama-2-7B": Model(4096, 11008, 32, 32, (1, 2)),
    "Qwen2.5-7B": Model(3584, 18944, 28, 4, (1, 2)),
    "Llama-3-8B": Model(4096, 14336, 32, 8, (1, 2)),
    "Qwen3-8B": Model(4096, 12288, 32, 8, (1, 2)),
    "Mistral-Nemo-12B": Model(5120, 14336, 32, 8, (1, 2)),
    "Llama-2-13B": Model(5120, 13824, 40, 40, (1, 2)),
    "Qwen2.5-14B": Model(5120, 13824, 40, 8, (1, 2)),
    "Gemma-2-27B": Model(4608, 36864, 32, 16, (1, 2, 4)),
    "Qwen2.5-32B": Model(5120, 27648, 40, 8, (1, 2, 4)),
    "Qwen3-32B": Model(5120, 25600, 64, 8, (1, 2, 4)),
    "CodeLlama-34B": Model(8192, 22016, 64, 8, (1, 2, 4)),
    "Llama-3-70B": Model(8192, 28672, 64, 8, (2, 4, 8)),
}


def layers(model: Model, ranks: int) -> list[tuple[int, int]]:
    """(N, K) of one rank's share of q, k and v, of the attention output, of gate and up, and of down."""
    return [
        ((model.heads + 2 * model.kv_heads) * HEAD // ranks, model.hidden),
        (model.hidden, model.heads * HEAD // ranks),
        (2 * model.intermediate // ranks, model.hidden),
        (model.hidden, model.intermediate // ranks),
    ]


def shapes(seed: int) -> list[Shape]:
    """One M from each 32nd of 1 to 4096 on a log scale, each with a layer of any model."""
    draw, drawn = random.Random(seed), []
    for index in range(COUNT):
        model = draw.choice(list(MODELS.values()))
        n, k = draw.choice(layers(model, draw.choice(model.ranks)))
        drawn.append(Shape(m=round(MOST_ROWS ** ((index + draw.random()) / COUNT)), n=n, k=k))
    return drawn
