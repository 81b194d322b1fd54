"""Drives transformers' `from_pretrained`. A hub kernel may not import transformers, so the caller hands it over."""
