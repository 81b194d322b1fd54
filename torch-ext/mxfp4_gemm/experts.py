"""Pickles made with version 1.0 name this module."""

from .nn.gpt_oss import GptOssExperts as GptOssExperts
