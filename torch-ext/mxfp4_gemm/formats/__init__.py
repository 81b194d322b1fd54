"""MXFP4 and the layouts of its bytes, in plain torch."""
