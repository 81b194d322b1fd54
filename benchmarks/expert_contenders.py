"""What the benchmark times on a layer of experts. Each is the whole layer: from x, ids and weights to y."""

import copy
import functools
import importlib.util
import itertools
import math
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import triton

import peer_routing
import timing
from contenders import PRODUCTS, READ, Call, Contender, Maker, humming_layer, humming_options, humming_twin, hummings
from expert_workload import GATE, ROUTINGS, TOLERANCE, ExpertWorkload, Layer, Routing
from workload import Product

# Against the weight-only result. Peers round their sums to bf16, and with FP8 both x and the hidden values to e4m3.
_PEER_TOLERANCE, _FP8_TOLERANCE = 0.015, 0.08
_STACKS = ("gate_up", "down")
_LAID_OUT_BYTES = 2**26  # of a stack at a time, as the peers take many times that for it
_FLASHINFER_MULTIPLE, _AITER_MULTIPLE = 128, 256  # of H and I
# `fused_moe`'s products: the type that x is multiplied in, and the tolerance. As MXFP4 it is 20% to 30% off.
_FUSED_MOE_PRODUCTS = {
    "bf16": (torch.bfloat16, _PEER_TOLERANCE),
    "FP8": (torch.float8_e4m3fn, _FP8_TOLERANCE),
    "W4A4": (torch.float4_e2m1fn_x2, 0.4),
}
_FLASHINFER_FP8_FACTOR = 64  # by which its documentation asks to multiply each expert's scale
# In CUDA, of the gate `a` and up `b`, with the fast exponential and division that vLLM asks for.
_HUMMING_GATE = f"""[](float gate, float up) {{
    float decay;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(gate * {-GATE.alpha / math.log(2)}f));
    return __fdividef(gate, 1.f + decay) * (fminf(fmaxf(up, -{GATE.limit}f), {GATE.limit}f) + {GATE.beta}f);
}}(fminf(a, {GATE.limit}f), b)"""


def _in_turn(work: ExpertWorkload, call: Call, weights: Any, clone: Callable[[Any], Any] = copy.deepcopy) -> Maker:
    """Each call has the next routing, and the next of so many copies that no expert is in the cache at its next use."""
    count = min(triton.next_power_of_2(timing.copies_for(work.weight_bytes)), ROUTINGS)
    twin = functools.cache(lambda index: clone(weights) if index else weights)
    turns = itertools.cycle(enumerate(work.routings))
    return (functools.partial(call, twin(index % count), routing) for index, routing in turns).__next__


def _at_once(stack: torch.Tensor) -> int:
    return math.ceil(_LAID_OUT_BYTES / stack[0].nbytes)


def _read(work: ExpertWorkload) -> Maker:
    make = READ.setup(work)
    return _in_turn(work, lambda read, _: read(), make(), lambda _: make())


def _layer(package: ModuleType, product: Product, work: ExpertWorkload) -> Maker:
    layer = package.Experts(**work.arguments, quantize_input=product).requires_grad_(False)
    return _in_turn(work, lambda twin, routing: twin(work.x, *routing, expert_map=work.expert_map), layer)


def _triton_kernels(work: ExpertWorkload) -> Maker:
    """With the layouts and the constraint that vLLM gives it on Hopper. It is spared its top-k."""
    from triton_kernels import matmul_ogs, routing, swiglu, tensor
    from triton_kernels.matmul_ogs_details.opt_flags import update_opt_flags_constraints
    from triton_kernels.tensor_details import layout

    def laid_out(values: torch.Tensor, choice: Any, **options: Any) -> Any:
        whole, order = tensor.wrap_torch_tensor(values.mT, **options), choice[0](values.mT.shape, **choice[1])
        parts = [order.swizzle_data(part.mT).mT for part in values.split(_at_once(values))]
        whole.storage = tensor.Storage(torch.cat(parts).mT, order)
        return whole

    def operands(name: str) -> dict[str, Any]:
        data, scales = work.arguments[name]
        scales = F.pad(scales, (0, -scales.shape[-1] % 4))
        scales = laid_out(scales, layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8))
        return {
            "w": laid_out(data, layout.make_default_matmul_mxfp4_w_layout(mx_axis=1), dtype=tensor.FP4),
            "bias": work.arguments[f"{name}_bias"].float(),
            "precision_config": matmul_ogs.PrecisionConfig(weight_scale=scales),
        }

    update_opt_flags_constraints({"split_k": 1})
    function = matmul_ogs.FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit"))
    gate, experts = matmul_ogs.FusedActivation(function, (GATE.alpha, GATE.limit), 2), work.layer.experts
    expected_rows = max(int(work.rows) // experts, 1)

    def call(stacks: list[dict[str, Any]], picks: Routing) -> torch.Tensor:
        (ids, weights), bits, zeros = peer_routing.bitmatrix(picks, experts, work.expert_map)
        matrix = tensor.Bitmatrix(bits, shape=[len(bits), 32 * bits.shape[1]], scratchpad=zeros)
        data, gather, scatter = routing.routing_from_bitmatrix(matrix, weights, ids, experts, ids.shape[1])
        data.expected_tokens_per_expt = expected_rows  # or it would count the padding, and choose too tall a tile
        multiply = functools.partial(matmul_ogs.matmul_ogs, routing_data=data)
        hidden = multiply(work.x, **stacks[0], gather_indx=gather, fused_activation=gate)
        return multiply(hidden, **stacks[1], scatter_indx=scatter, gammas=data.gate_scal)

    return _in_turn(work, call, [operands(name) for name in _STACKS])


def _humming(input_config: dict[str, str], work: ExpertWorkload) -> Maker:
    """The steps of vLLM 0.36's `HummingIndexedExperts`, or with `grouped` those of its `HummingGroupedExperts`."""
    from humming.forward import may_process_input

    layers = [humming_layer(input_config, work.arguments[name], work.arguments[f"{name}_bias"]) for name in _STACKS]
    sorter = peer_routing.Sorter(work.layer.experts, work.expert_map, work.x.device)
    top_k, among = work.layer.top_k, work.layer.among or work.layer.experts
    m = math.ceil(len(work.x) * top_k * work.layer.experts / among)

    def call(twins: list[Any], routing: Routing, use_pdl: bool | None, grouped: bool = False) -> torch.Tensor:
        options = [humming_options(layer, m, "grouped_contiguous" if grouped else "indexed") for layer in twins]
        heights = [each["tuning_config"]["block_shape"][0] for each in options]
        rows, tiles = sorter.sort(routing.ids, set() if grouped else set(heights))
        gate: dict[str, Any] = {"activation_type": "binary_interleaved", "activation_impl": _HUMMING_GATE}
        if grouped:
            inputs = [{"layout": "scatter", "scatter_idx": rows}, gate | {"num_valid_tokens": sorter.offsets[-1:]}]
            places: list[dict[str, Any]] = [{"expert_layout": sorter.offsets}] * 2
        else:
            inputs = [{}, gate | ({"layout": "scatter", "scatter_idx": rows.view(-1, 1)} if work.layer.among else {})]
            places = [tiles[height]._asdict() | {"top_k": k} for height, k in zip(heights, (top_k, 1), strict=True)]
        values = work.x
        for layer, before, where, tuned in zip(twins, inputs, places, options, strict=True):
            values, _, scales = may_process_input(layer.humming_config, values, use_pdl=use_pdl, **before)
            values = layer(values, input_scale=scales, valid_shape_m=m, **where, **tuned)
        return sorter.weighted_sum(values, rows, routing.weights)

    return _in_turn(work, call, layers, lambda pair: [humming_twin(layer) for layer in pair])


def _padded_stack(work: ExpertWorkload, name: str, multiple: int, gate_first: bool) -> list[torch.Tensor]:
    """Data, scales and bias, padded as vLLM pads them, with the gate's rows apart from up's."""
    starts = (0, 1) if gate_first else (1, 0)

    def arranged(values: torch.Tensor, per_element: int, fill: int = 0) -> torch.Tensor:
        halves = [values[:, start::2] for start in starts] if name == "gate_up" else [values]
        columns = -values.shape[2] % (multiple // per_element)
        padding = (0, columns, 0, -halves[0].shape[1] % multiple)
        return torch.cat([F.pad(half, padding, value=fill) for half in halves], 1)

    (data, scales), bias = work.arguments[name], work.arguments[f"{name}_bias"][..., None]
    return [arranged(data, 2), arranged(scales, 32, int(scales.max())), arranged(bias, multiple)[..., 0]]


def _flashinfer(fp8: bool, work: ExpertWorkload) -> Maker:
    """`cutlass_fused_moe`, with the kernels that its autotuner picks for these tokens. It is spared padding x."""
    from flashinfer import autotune, fused_moe  # type: ignore[import-not-found]

    operands: dict[str, Any] = {"quant_scales": []}
    for prefix, name in zip(("fc1", "fc2"), _STACKS, strict=True):
        data, scales, operands[f"{prefix}_expert_biases"] = _padded_stack(
            work, name, _FLASHINFER_MULTIPLE, gate_first=False
        )
        if fp8:
            prepare, count = fused_moe.preprocess_moe_weights_for_sm90_mixed_gemm_humming, _at_once(data)
            parts = map(prepare, data.split(count), scales.split(count))
            data, scales, of_experts = map(torch.cat, zip(*parts, strict=True))
            operands["quant_scales"] += [scales.view(torch.int32), of_experts * _FLASHINFER_FP8_FACTOR]
        else:
            data = fused_moe.interleave_moe_weights_for_sm90_mixed_gemm(data, "fp4")
            operands["quant_scales"].append(fused_moe.interleave_moe_scales_for_sm90_mixed_gemm(scales))
        operands[f"{prefix}_expert_weights"] = data
    ones = torch.ones(work.layer.experts, device=work.x.device)
    if fp8:
        operands["quant_scales"].insert(2, ones)  # reserved
    layer = functools.partial(
        fused_moe.cutlass_fused_moe,
        F.pad(work.x, (0, -work.layer.hidden % _FLASHINFER_MULTIPLE)),
        output_dtype=work.x.dtype,
        swiglu_alpha=ones * GATE.alpha,
        swiglu_beta=ones * GATE.beta,
        swiglu_limit=ones * work.arguments["limit"],
        ep_size=max(work.layer.among // work.layer.experts, 1),
        use_w4_group_scaling=True,
        use_wfp4afp8_humming=fp8,
    )
    with autotune(tuning_buckets=(len(work.x),)):
        layer(*work.routings[-1], **operands)
    return _in_turn(work, lambda twin, routing: layer(*routing, **twin)[0][:, : work.layer.hidden], operands)


def _fused_moe(names: Any, shuffles: Any, function: Call, x_dtype: torch.dtype, work: ExpertWorkload) -> Maker:
    """As vLLM calls it for gpt-oss, with the enums of `names`. It is spared padding x."""
    layer, interleaves = work.layer, x_dtype != torch.float4_e2m1fn_x2
    operands: dict[str, Any] = {}
    for index, name in enumerate(_STACKS, 1):
        data, scales, bias = _padded_stack(work, name, _AITER_MULTIPLE, gate_first=True)
        data, scales = data.view(torch.float4_e2m1fn_x2), scales.flatten(0, 1).view(torch.float8_e8m0fnu)
        order = {"is_guinterleave": interleaves, "gate_up": name == "gate_up"}
        operands[f"w{index}"] = shuffles.shuffle_weight(data, **order)
        operands[f"w{index}_scale"] = shuffles.shuffle_scale(scales, layer.experts, **order)
        operands[f"bias{index}"] = bias.float()
    hidden_pad, intermediate_pad = -layer.hidden % _AITER_MULTIPLE, -layer.inner % _AITER_MULTIPLE
    whole = functools.partial(
        function,
        F.pad(work.x, (0, hidden_pad)),
        expert_mask=None if work.expert_map is None else F.pad(work.expert_map >= 0, (0, 1)).int(),
        activation=names.ActivationType.Swiglu,
        quant_type=names.QuantType.per_1x32,
        hidden_pad=hidden_pad // 128 * 128,
        intermediate_pad=intermediate_pad // 64 * 64,
        swiglu_limit=GATE.limit,
        gate_mode="interleave" if interleaves else "separated",
    )

    def call(twin: dict[str, Any], routing: Routing) -> torch.Tensor:
        return whole(topk_weight=routing.weights, topk_ids=routing.ids, **twin)[:, : layer.hidden]

    return _in_turn(work, call, operands)


def _aiter(x_dtype: torch.dtype, work: ExpertWorkload) -> Maker:
    """It quantises x from a count of tokens on. Moving those bounds makes it take each product at every count."""
    aiter, moe, shuffles = map(importlib.import_module, ("aiter", "aiter.fused_moe", "aiter.ops.shuffle"))
    bound = len(work.x) + 1 if x_dtype == torch.bfloat16 else 0

    def function(*arguments: Any, **keywords: Any) -> torch.Tensor:
        with (
            mock.patch.dict(os.environ, AITER_BF16_FP8_MOE_BOUND=str(bound)),
            mock.patch.object(moe, "_SWIGLU_MXFP4_BF16_BOUND", bound, create=True),
        ):
            return moe.fused_moe(*arguments, **keywords)

    return _fused_moe(aiter, shuffles, function, x_dtype, work)


def _our_fused_moe(package: ModuleType, x_dtype: torch.dtype, work: ExpertWorkload) -> Maker:
    return _fused_moe(package, package, functools.partial(package.fused_moe, quant_dtype_a=x_dtype), x_dtype, work)


def _on_rocm(label: str, setup: Callable[..., Maker]) -> list[Contender]:
    """A `fused_moe` with each product. aiter's is listed even if it is not installed, which is then its failure."""
    products = _FUSED_MOE_PRODUCTS.items() if torch.version.hip else ()
    return [
        Contender(f"{label} {name}", functools.partial(setup, x_dtype), False, tolerance)
        for name, (x_dtype, tolerance) in products
    ]


def ours(package: ModuleType) -> list[Contender]:
    layers = [
        Contender(name, functools.partial(_layer, package, product), product, TOLERANCE[product])
        for name, product in PRODUCTS.items()
    ]
    return layers + _on_rocm("fused_moe", functools.partial(_our_fused_moe, package))


def others(layer: Layer) -> list[Contender]:
    """The floor and the peers."""
    found = [READ._replace(setup=_read), Contender("triton_kernels", _triton_kernels, False, _PEER_TOLERANCE)]
    for humming in hummings(_humming, _PEER_TOLERANCE, _FP8_TOLERANCE):
        # On an expert-parallel rank, vLLM prefers the grouped product.
        grouped = tuple(variant | {"grouped": True} for variant in humming.variants if layer.among)
        found.append(humming._replace(variants=humming.variants + grouped))
    if importlib.util.find_spec("flashinfer") and not torch.version.hip:
        flashinfer = functools.partial(Contender, product=False, tunes=True)
        found += [
            flashinfer("FlashInfer bf16", functools.partial(_flashinfer, False), tolerance=_PEER_TOLERANCE),
            flashinfer("FlashInfer FP8", functools.partial(_flashinfer, True), tolerance=_FP8_TOLERANCE),
        ]
    return found + _on_rocm("aiter", _aiter)
