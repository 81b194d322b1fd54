"""Modules that hold MXFP4 weights, and the functions that put them into a model."""
