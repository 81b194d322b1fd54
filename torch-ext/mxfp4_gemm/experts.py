"""Pickles made with version 1.0 name this module."""

from .nn.experts import GptOssExperts as GptOssExperts
