"""Pickles made with version 1.0 name this module."""

from .nn.stacks import GptOssExperts as GptOssExperts
