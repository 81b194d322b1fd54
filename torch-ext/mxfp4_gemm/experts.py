"""Pickles made with version 1.0 name this module."""

from .models.stacks import FusedExperts


class GptOssExperts(FusedExperts):
    interleaved, activation, beta, batch_invariant = True, "silu", 1.0, False  # they lack these
