"""This package's own config, as `models/record.py` writes it."""

from .findings import Config, Findings, Product, Remark, Scheme

METHOD = "mxfp4-gemm"
UNUSED = "unused_tensors"  # an entry under any method: patterns for keys that came with an earlier config


def read(config: Config) -> Findings:
    for name, product in (config.get("layers") or {}).items():
        yield Scheme(inputs=Product(**product), target=name)
    common: Config = {
        "quantize_input": config.get("quantize_input"),
        "input_rounding": config.get("input_rounding", "even"),
    }
    yield Scheme(inputs="not the same in all layers" if None in common.values() else Product(**common))
    for step in config.get("steps") or ():
        yield Remark(step=step)
