"""Pickles made with version 1.0 name this module."""

from .nn.linear import Linear as Linear
