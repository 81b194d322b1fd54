"""Opens MXFP4 checkpoints in transformers, quantises float ones as they load, and saves what others can open.

Importing it registers `Mxfp4GemmConfig` with transformers.
"""

try:
    from .pretrained import from_pretrained
    from .quantizer import Mxfp4GemmConfig, Mxfp4GemmQuantizer
except ImportError as error:
    raise ImportError(
        f"mxfp4_transformers needs transformers 5.17 or later ({error}). Install mxfp4-gemm[transformers]: "
        'in a checkout, that is pip install ".[transformers]"'
    ) from error

__all__ = ["Mxfp4GemmConfig", "Mxfp4GemmQuantizer", "from_pretrained"]

Mxfp4GemmConfig.__module__ = Mxfp4GemmQuantizer.__module__ = __name__  # a model's pickle names them
