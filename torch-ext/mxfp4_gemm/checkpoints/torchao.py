"""torchao's config, as transformers saves it."""

from .findings import UNQUANTISED, Config, Findings, Scheme, w4a4
from .targets import LINEAR, REGEX, Target, regex

METHOD, _DEFAULT = "torchao", "_default"


def _target(target: str) -> Target:
    """It names a module or a parameter, and a pattern matches the whole name."""
    if not target.startswith(REGEX):
        return LINEAR if target == _DEFAULT else target.removesuffix(".weight")
    pattern = regex(target.removeprefix(REGEX))
    return lambda name: pattern.fullmatch(name) or pattern.fullmatch(f"{name}.weight")


def read(config: Config) -> Findings:
    whole = config["quant_type"]["default"]
    by_name = whole["_data"].get("fqn_to_config") or whole["_data"].get("module_fqn_to_config") or {_DEFAULT: whole}
    for target in sorted(filter(by_name.get, by_name), key=lambda name: (name == _DEFAULT, name.startswith(REGEX))):
        scheme = by_name[target]["_data"]
        dtype, mode = ((scheme.get(key) or {}).get("_data") for key in ("activation_dtype", "scaling_mode"))
        inputs = w4a4(mode or "floor") if dtype == "float4_e2m1fn_x2" else dtype or UNQUANTISED
        yield Scheme(inputs=inputs, target=_target(target))
