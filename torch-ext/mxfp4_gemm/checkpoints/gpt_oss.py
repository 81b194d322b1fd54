"""The config of the published gpt-oss models, which are weight-only."""

from .findings import UNQUANTISED, Config, Findings, Scheme

METHOD = "mxfp4"


def read(config: Config) -> Findings:
    yield Scheme(inputs=UNQUANTISED)
