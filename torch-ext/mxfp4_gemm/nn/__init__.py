"""Modules that hold MXFP4 weights."""
