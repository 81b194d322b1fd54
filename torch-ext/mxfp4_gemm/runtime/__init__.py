"""Runs what an op describes: torch's dispatcher, the caches and the launches."""
