"""The docs' recipe for tensor parallelism, in two processes, gives the unsharded product."""

import torch

import oracle
import ranks
from model_kit import M, random_weight

# Each rank's share of K is an odd count of blocks.
N, K = 74, 320


def shares(recipe, x, data, scales, bias):
    return {
        (name, quantize_input): recipe[name](data, scales, bias, quantize_input=quantize_input)(x)
        for name in ("split_n", "split_k")
        for quantize_input in (False, True)
    }


@ranks.needs_gloo
def test_shards_along_n_and_along_k(tmp_path):
    x, (data, scales), bias = torch.randn(M, K).bfloat16(), random_weight(N, K), torch.randn(N).bfloat16()
    for results in ranks.results(tmp_path, "Tensor parallelism", shares, x, data, scales, bias):
        assert len(results) == 4
        for (_, quantize_input), y in results.items():
            expected, magnitude = oracle.product(x, data, scales, quantize_input)
            assert y.dtype == x.dtype
            oracle.assert_close(y, expected + bias, magnitude + bias.abs())
