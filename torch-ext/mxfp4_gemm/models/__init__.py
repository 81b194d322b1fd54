"""Converts, loads and warms up whole models, by the conventions of transformers and peft."""
