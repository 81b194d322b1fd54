"""`preshuffle`, aiter's functions that write its shuffled layout, and their two ops.

Shuffled bytes look like any others. So a result says what was done to it, in attributes that `fused_moe` reads.
"""

import torch

from ..formats import shuffled
from ..formats.mxfp4 import Pair
from ..formats.shuffled import DATA_GROUP, SCALE_GROUP
from ..runtime.dispatch import Op
from ..spec import checks, routing
from ..spec.checks import unsupported
from ..spec.options import Options

Tensor = torch.Tensor
_ARCH_WITH_OWN_LAYOUT = "gfx1250"
_ONLY_LAYOUT = "for the layout that the GEMM functions read"


def preshuffle(data: Tensor, scales: Tensor) -> Pair:
    """Rearranges plain weights (N, K/2) and scales (N, K/32) into the pair that the `_preshuffle` functions take.

    N must be a multiple of 16 and K of 64. Call it once, when the weights are loaded.
    """
    checks.tensor("data", data)
    checks.tensor("scales", scales)
    checks.rank("data", data.shape, "(N, K/2)", 2, 2)
    checks.packed_pair(data, scales)
    _check_data("data", data)
    data, scales = SHUFFLE_DATA(Options(), {"x": data.detach()}), SHUFFLE_SCALES(Options(), {"x": scales.detach()})
    return (
        data.view(data.shape[0] // DATA_GROUP, data.shape[1] * DATA_GROUP),
        scales.view(scales.shape[0] // SCALE_GROUP, scales.shape[1] * SCALE_GROUP),
    )


def _check_data(name: str, data: Tensor) -> None:
    checks.tensor(name, data)
    checks.dtype(f"{name}'s dtype", data.dtype, checks.DATA)
    checks.rank(name, data.shape, "(..., N, K/2)", 2)
    shuffled.check_fits(name, data.shape, data.shape[-2], 2 * data.shape[-1])


def _check_scales(name: str, scales: Tensor) -> None:
    checks.tensor(name, scales)
    checks.dtype(f"{name}'s dtype", scales.dtype, checks.SCALES)
    checks.rank(name, scales.shape, "(rows, K/32)", 2, 2)


def _shuffle(op: Op, rows: Tensor, interleaved_experts: int | None) -> Tensor:
    """With a count of experts, each one's groups of the gate's rows first come to alternate with those of up's."""
    if not interleaved_experts or not rows.numel():
        return op(Options(), {"x": rows.detach()})
    groups = rows.detach().view(torch.uint8).reshape(interleaved_experts, -1, DATA_GROUP * rows.shape[-1])
    return op(Options(), {"x": routing.alternate(groups).view(rows.shape)}).view(rows.dtype)


def _marked(result: Tensor, interleaves: bool) -> Tensor:
    result.is_shuffled, result.is_gate_up_interleaved = True, interleaves  # type: ignore[attr-defined]
    return result


def _shuffle_data(name: str, data: Tensor, interleaves: bool) -> Tensor:
    _check_data(name, data)
    if interleaves and (data.dim() != 3 or data.shape[1] % (2 * DATA_GROUP)):
        raise ValueError(
            f"{name} has shape {tuple(data.shape)}; expected (E, 2I, K/2) for gate_up, with I a multiple of 16"
        )
    return _marked(_shuffle(SHUFFLE_DATA, data, data.shape[0] if interleaves else None), interleaves)


def shuffle_weight(
    x: Tensor,
    layout: tuple[int, int] = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
    pad_k_to: int | None = 0,
    arch: str | None = None,
) -> Tensor:
    """Shuffles MXFP4 data (..., N, K/2), keeping its shape and dtype. N must be a multiple of 16 and K of 64.

    With both `is_guinterleave` and `gate_up`, x is (E, 2I, K/2) with the gate's rows first, and the result is for
    `fused_moe` with `gate_mode="interleave"`. Of aiter's other options it takes the values that change nothing.
    """
    _check_data("x", x)
    if not isinstance(layout, tuple | list) or tuple(layout) != (16, 16):
        raise unsupported("layout", layout, f"(16, 16), {_ONLY_LAYOUT}")
    if use_int4 is not None and checks.flag("use_int4", use_int4):
        raise unsupported("use_int4", use_int4, f"False, {_ONLY_LAYOUT}")
    if pad_k_to is not None and (not isinstance(pad_k_to, int) or pad_k_to < 0 or x.shape[-1] % (pad_k_to or 1)):
        raise unsupported("pad_k_to", pad_k_to, f"0 or a divisor of K/2 = {x.shape[-1]}: pad x and its scales first")
    if arch is not None and (not isinstance(arch, str) or arch.startswith(_ARCH_WITH_OWN_LAYOUT)):
        raise unsupported("arch", arch, f"None or a name other than {_ARCH_WITH_OWN_LAYOUT}, {_ONLY_LAYOUT}")
    for_experts = is_guinterleave is not None and checks.flag("is_guinterleave", is_guinterleave)
    return _shuffle_data("x", x, for_experts and checks.flag("gate_up", gate_up))


def shuffle_weight_a16w4(src: Tensor, NLane: int, gate_up: bool) -> Tensor:
    """`shuffle_weight` with `is_guinterleave=True`. `NLane` must be 16."""
    if not isinstance(NLane, int) or NLane != DATA_GROUP:
        raise unsupported("NLane", NLane, f"{DATA_GROUP}, {_ONLY_LAYOUT}")
    return _shuffle_data("src", src, checks.flag("gate_up", gate_up))


def e8m0_shuffle(scale: Tensor) -> Tensor:
    """Shuffles scales (rows, K/32), padding the rows to a multiple of 256 and the columns to one of 8 with 127."""
    _check_scales("scale", scale)
    return _marked(_shuffle(SHUFFLE_SCALES, scale, None), False)


def shuffle_scale_a16w4(src: Tensor, experts_cnt: int, gate_up: bool) -> Tensor:
    """Shuffles a stack's scales (E·N, K/32) to go with `shuffle_weight_a16w4`'s result. It pads only the columns."""
    _check_scales("src", src)
    if not isinstance(experts_cnt, int) or experts_cnt < 1 or src.shape[0] % (experts_cnt * SCALE_GROUP):
        expected = f"a count that leaves each expert a multiple of {SCALE_GROUP} of src's {src.shape[0]} rows"
        raise unsupported("experts_cnt", experts_cnt, expected)
    interleaves = checks.flag("gate_up", gate_up)
    return _marked(_shuffle(SHUFFLE_SCALES, src, experts_cnt if interleaves else None)[: src.shape[0]], interleaves)


def shuffle_scale(
    src: Tensor, experts_cnt: int | None = None, is_guinterleave: bool = False, gate_up: bool = False
) -> Tensor:
    """`shuffle_scale_a16w4` with `is_guinterleave`, and otherwise `e8m0_shuffle`."""
    if checks.flag("is_guinterleave", is_guinterleave):
        return shuffle_scale_a16w4(src, experts_cnt, gate_up)  # type: ignore[arg-type]
    _check_scales("src", src)
    return e8m0_shuffle(src)


SHUFFLE_DATA = Op(
    "shuffle_weight",
    schema="(Tensor x) -> Tensor",
    run=lambda options, given: shuffled.shuffle_data(given["x"].view(torch.uint8)).view(given["x"].dtype),
    fake=lambda options, given: given["x"].new_empty(given["x"].shape),
)
SHUFFLE_SCALES = Op(
    "e8m0_shuffle",
    schema="(Tensor x) -> Tensor",
    run=lambda options, given: shuffled.shuffle_scales(given["x"].view(torch.uint8)).view(given["x"].dtype),
    fake=lambda options, given: given["x"].new_empty(shuffled.scales_shape(*given["x"].shape)),
)
