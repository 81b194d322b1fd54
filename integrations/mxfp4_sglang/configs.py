"""A subclass of each writer's config class, which offers the `Session` each layer that has MXFP4 weights.

It finds a layer's entry in the checkpoint's config by SGLang's own rules. Every other layer, such as a mixed
checkpoint's FP8 ones, gets SGLang's own method.
"""

import math
from typing import Any, ClassVar

import torch
from sglang.srt.distributed.utils import get_group_rank_size
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.layers.quantization.quark.quark import QuarkConfig, should_ignore_layer
from sglang.srt.layers.quantization.utils import is_layer_skipped
from sglang.srt.runtime_context import (
    get_exec,
    get_lora,
    get_model,
    get_parallel,
    get_schedule,
    get_server_args,
    max_prefill_buffer_tokens,
)
from sglang.srt.utils.aiter import use_aiter
from sglang.srt.utils.device import is_cuda, is_hip

from mxfp4_engines.configs import Entry, Offering, of_compressed_tensors, of_quark
from mxfp4_engines.layers import BLOCK, Dense, Routed, Routing, Storage
from mxfp4_engines.session import Engine, Options, first, refuse_garbage

from . import PLUGIN
from .methods import ExpertsMethod, Scheme

# The load formats that read a checkpoint's own tensors. The others copy what another process has prepared.
_FROM_CHECKPOINT = "auto", "safetensors", "pt", "npcache", "mistral", "fastsafetensors", "runai_streamer", "dummy"
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_QUARK_MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": BLOCK, "scale_format": "e8m0"}
_SITU_LIMIT = 4.0  # SGLang's default


def _gate(runner: Any) -> Options | None:
    """`mx.Experts`' arguments for the activation, as SGLang's Triton runner reads these fields."""
    name, alpha, limit = runner.activation, runner.gemm1_alpha, runner.gemm1_clamp_limit
    if not runner.is_gated:
        return {"activation": name, "gated": False} if name in ("silu", "gelu", "relu2") and limit is None else None
    if name == "situ":
        return {"activation": name, "limit": alpha or _SITU_LIMIT, "up_limit": limit or math.inf}
    if name != "silu":
        return {"activation": name} if name in ("gelu", "gelu_tanh") else None
    if alpha is not None:
        beta = 1.0 if runner.gemm1_beta is None else runner.gemm1_beta
        return {"interleaved": runner.gate_up_interleaved, "alpha": alpha, "beta": beta, "limit": limit}
    return {"limit": runner.swiglu_limit} if limit is None else {"activation": "swiglu_step", "limit": limit}


class _Offering(Offering):
    _scales: ClassVar[str] = "weight_scale"  # how the names of the experts' scales end
    _reads_gpt_oss: ClassVar[bool] = False

    def _engine(self) -> Engine:
        settings, dtype = get_exec(), torch.get_default_dtype()  # which is the model's while it is built
        graphs, load_format = settings.graph.cuda_graph_config, get_model().load_format
        objections = {
            f"the model's dtype is {dtype}": dtype not in (torch.bfloat16, torch.float16),
            f"the load format is {load_format!r}": load_format not in _FROM_CHECKPOINT,
            "weights come from a cache of prepared ones": get_model().weight_cache_mode != "off",
            "weights are offloaded": settings.offload.cpu_offload_gb or settings.offload.offload_group_size > 0,
        }
        step = max(max_prefill_buffer_tokens() or get_schedule().max_prefill_tokens, graphs.decode.max_bs or 0)
        return Engine(
            plugin=PLUGIN,
            dtype=dtype,
            max_tokens=step * get_parallel().attn_dp_size,  # the ranks of attention gather their tokens for the MLP
            batch_invariant=settings.deterministic.enable_deterministic_inference,
            keeps_graphs=any(phase.backend != "disabled" for phase in (graphs.decode, graphs.prefill)),
            compile_factors={},
            objection=first(objections),
        )

    def _scheme(self, name: str, entry: Entry, data: str, objection: str | None = None) -> Scheme | None:
        owner, _, own = name.rpartition(".")
        for part in _FUSED.get(own, ()):
            refuse_garbage(entry.config, f"{owner}.{part}")  # a rotation goes by the names of a fused layer's parts
        if own == "kv_b_proj":
            objection = "SGLang reads its weights itself"
        if (options := self.session.take(name, entry.config, objection)) is None:
            return None
        scheme = Scheme()
        storage = Storage(replace=scheme.replace, data=data, calibrated=entry.calibrated)
        scheme.served = Dense(self.session, name, options, storage, lambda layer: get_group_rank_size(layer.tp_group))
        return scheme

    def _experts(self, layer: Any, name: str, entry: Entry) -> ExpertsMethod | None:
        runner, settings = layer.moe_runner_config, get_exec().moe
        gate, factor = _gate(runner), runner.routed_scaling_factor or 1.0
        backend = get_server_args().moe_runner_backend  # the user's, and not what SGLang has chosen for the model
        objections = {
            f"moe_runner_backend is {backend!r}": backend != "auto",
            "an all-to-all backend is on": not get_moe_a2a_backend().is_none(),
            f"the kernels don't have the activation {runner.activation!r}": gate is None,
            "SGLang lays out this writer's gpt-oss for aiter": layer.with_bias and not self._reads_gpt_oss,
            f"a rank's share of an expert is no multiple of {BLOCK} wide": (
                layer.intermediate_size_per_partition % BLOCK and not layer.with_bias
            ),
            "LoRA is on": get_lora().enable_lora,
            "experts are placed by their load": (
                settings.enable_eplb or settings.ep_num_redundant_experts or settings.init_expert_location != "trivial"
            ),
            "shared experts are fused in": layer.num_fused_shared_experts,
            "experts are offloaded or fetched": (
                settings.kt_weight_path or settings.enable_paged_experts or get_parallel().dwdp_size > 1
            ),
            "the model has its own way to compute them": (
                runner.no_combine or runner.apply_router_weight_on_input or not layer.serves_fused_mxfp4
            ),
            # There SGLang's runner applies it, and so do some models.
            "they have a scaling factor, on ROCm without aiter": factor != 1 and is_hip() and not use_aiter(),
        }
        options = self.session.take(name, entry.config, first(objections), part=".0.down_proj")
        if options is None or gate is None:
            return None
        method = ExpertsMethod(factor if is_cuda() else 1.0)  # elsewhere the model or the router applies it
        storage = Storage(replace=method.replace, scales=self._scales, bias="weight_bias", calibrated=entry.calibrated)
        routing = Routing(
            max_tokens=self.session.engine.max_tokens,
            top_k=layer.top_k,
            first_expert=layer.moe_ep_rank * layer.num_local_experts,
            share=layer.intermediate_size_per_partition,
            is_first_share=layer.moe_tp_rank == 0,
        )
        method.served = Routed(self.session, name, options | gate, storage, routing)
        return method


class Mxfp4(_Offering, Mxfp4Config):
    _reads_gpt_oss = True

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """SGLang's own refuses every AMD GPU but MI355X."""
        made = cls(is_checkpoint_mxfp4_serialized="mxfp4" in config["quant_method"])
        made.stated = config
        return made

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        are_mxfp4 = isinstance(layer, FusedMoE) and self.is_checkpoint_mxfp4_serialized
        ours = are_mxfp4 and self._experts(layer, prefix, Entry(config=self.stated))
        return ours or super().get_quant_method(layer, prefix)


class Fp8(_Offering, Fp8Config):
    _scales = "weight_scale_inv"

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, FusedMoE) and self.is_fp4_experts and not self.dequant_fp4_to_fp8:
            skipped = is_layer_skipped(prefix, self.ignored_layers, fused_mapping=self.packed_modules_mapping)
            if not skipped and (ours := self._experts(layer, prefix, Entry(config=self.stated))):
                return ours
        return super().get_quant_method(layer, prefix)


class CompressedTensors(_Offering, CompressedTensorsConfig):
    def _entry(self, found: dict[str, Any] | None) -> Entry | None:
        if not found or not self._is_mxfp4_linear(found.get("weights")):
            return None
        return of_compressed_tensors(self.stated, found, self.stated.get("transform_config"))  # SGLang applies none

    def get_linear_scheme(self, layer: Any, layer_name: str, **others: Any) -> Any:
        entry = isinstance(layer, LinearBase) and self._entry(self.get_scheme_dict(layer, layer_name))
        ours = entry and self._scheme(layer_name, entry, "weight_packed")
        return ours or super().get_linear_scheme(layer, layer_name, **others)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        entry = isinstance(layer, FusedMoE) and self._entry(self._get_moe_scheme_dict(layer, prefix))
        return (entry and self._experts(layer, prefix, entry)) or super().get_quant_method(layer, prefix)


class Quark(_Offering, QuarkConfig):
    def _entry(self, layer: Any, name: str) -> Entry | None:
        if not self.is_prequantized or should_ignore_layer(name, self.exclude_layers, self.packed_modules_mapping):
            return None
        weights = (found := self._find_matched_config(name, layer)).get("weight")
        is_mxfp4 = isinstance(weights, dict) and weights | _QUARK_MXFP4 == weights
        return of_quark(found, self.stated.get("algo_config")) if is_mxfp4 else None

    def get_linear_scheme(self, layer: Any, layer_name: str) -> Any:
        objection = first({"with SGLANG_USE_AITER, models quantise the inputs of Quark's layers": use_aiter()})
        ours = (entry := self._entry(layer, layer_name)) and self._scheme(layer_name, entry, "weight", objection)
        return ours or super().get_linear_scheme(layer, layer_name)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        entry = isinstance(layer, FusedMoE) and self._entry(layer, prefix)
        return (entry and self._experts(layer, prefix, entry)) or super().get_quant_method(layer, prefix)


CONFIGS = {"compressed-tensors": CompressedTensors, "quark": Quark, "mxfp4": Mxfp4, "fp8": Fp8}
