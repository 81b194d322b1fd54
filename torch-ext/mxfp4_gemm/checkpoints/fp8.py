"""The config of DeepSeek-V4, MiMo-V2 and Ling, whose experts are MXFP4 and whose other layers are block-scaled FP8.

DeepSeek-V4's doesn't say which its experts are. So only a config that names another format for them is refused.
"""

from ..formats.mxfp4 import BLOCK
from .findings import UNQUANTISED, Config, Findings, Remark, Scheme, calibrated, odd_blocks
from .targets import PACKED

METHOD = "fp8"
_FORMAT_KEYS = "store_dtype", "expert_dtype", "routed_experts_quant_method", "moe_quant_algo"
_BLOCK_KEYS = "mxfp4_block_size", "routed_experts_group_size"
_MXFP4 = "fp4", "mxfp4"


def read(config: Config) -> Findings:
    others = [f"{config[key]} ({key})" for key in _FORMAT_KEYS if str(config.get(key) or "fp4").lower() not in _MXFP4]
    others += [f"in blocks of {config[key]!r} ({key})" for key in _BLOCK_KEYS if config.get(key) not in (None, BLOCK)]
    # `activation_scheme` is that of the FP8 layers. Each engine chooses the experts' by its GPU.
    yield Scheme(inputs=UNQUANTISED, target=PACKED, weights=next(iter(others), None))
    yield Scheme(inputs="fp8", weights="fp8")
    yield Remark(spare=calibrated("activation"))
    yield from odd_blocks("weight_block_size", config.get("weight_block_size"))
