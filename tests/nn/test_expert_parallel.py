"""The docs' recipe for expert parallelism, in two processes, gives the whole layer's result."""

import torch

import expert_layers
import oracle
import ranks


def share(recipe, arguments, *given):
    return recipe["split_experts"](**arguments)(*given)


@ranks.needs_gloo
def test_each_rank_holds_half_the_experts(tmp_path):
    arguments = expert_layers.layer(experts=6, biases=False, **expert_layers.GPT_OSS)
    x, ids, weights = expert_layers.routed(arguments, 12, 3)
    ids[0], ids[1], ids[2, 0] = 0, 5, -1
    for y in ranks.results(tmp_path, "Expert parallelism", share, arguments, x, ids, weights):
        assert y.dtype == torch.bfloat16
        expert_layers.assert_close(y, oracle.experts(x, ids, weights, **arguments))
