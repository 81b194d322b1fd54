"""Pickles made with version 1.0 name this module."""

from .models.stacks import GptOssExperts as GptOssExperts
