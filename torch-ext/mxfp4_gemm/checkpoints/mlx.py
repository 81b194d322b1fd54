"""mlx-lm's config, which names no method. Its layers are weight-only."""

import re

from .findings import UNQUANTISED, Config, Findings, Scheme

METHOD, SECOND_KEY = "mlx", "quantization"  # under which config.json has it again
# For the errors that this may have caused.
MISFIT = re.compile("as in the model|has no place")
REARRANGED = "mlx-lm rearranges some families' tensors, such as convolutions and latent attention, which is not undone"


def is_writer_of(config: Config) -> bool:
    return {"bits", "group_size"} <= config.keys()


def read(config: Config) -> Findings:
    by_layer = {name: scheme for name, scheme in config.items() if isinstance(scheme, dict)}
    for name, scheme in by_layer.items():
        yield Scheme(inputs=UNQUANTISED, target=name, weights=_weights(scheme))
    yield Scheme(inputs=UNQUANTISED, weights=_weights(config))


def _weights(scheme: Config) -> str | None:
    mode = scheme.get("mode", "affine")
    return None if mode == "mxfp4" else f"{scheme.get('bits')}-bit {mode}"
