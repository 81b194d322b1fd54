"""Operands laid out by the oracle, and the public call that takes them."""

import torch

import mxfp4_gemm
import oracle

QUANTIZE_INPUT = {"weight_only": False, "w4a4": True, "prequantized": True, "w4a8": "fp8"}  # by a tuning table's mode
HALVES = [torch.bfloat16, torch.float16]
# Each mode with each layout of the weights that an aiter function takes, then with prepared weights.
RAW_FORMS = [
    ("w4a4", "plain"),
    ("w4a4", "shuffled"),
    ("prequantized", "plain"),
    ("prequantized", "shuffled"),
    ("weight_only", "shuffled"),
]
FORMS = [*RAW_FORMS, ("w4a4", "prepared"), ("weight_only", "prepared")]


def mode_for(route):
    """The mode that a route of Hopper's is for."""
    return {"fp8": "w4a4", "fp8_fast": "w4a8"}.get(route, "weight_only")


def operands(m, n, k, dtype=torch.bfloat16):
    """x with a different size in each block, and weights with every code and varied scales."""
    generator = torch.Generator().manual_seed(m + n + k)
    sizes = 2.0 ** torch.randint(-2, 3, (m, k // 32), generator=generator).repeat_interleave(32, 1)
    data = torch.randint(0, 256, (n, k // 2), dtype=torch.uint8, generator=generator)
    scales = torch.randint(122, 128, (n, k // 32), dtype=torch.uint8, generator=generator)
    return (torch.randn(m, k, generator=generator) * sizes).to(dtype), data, scales


def ragged(layout, m=37, dtype=torch.bfloat16):
    """Sizes that no tile divides, as odd as the layout allows."""
    return operands(m, *((144, 1344) if layout == "shuffled" else (131, 1312)), dtype)


def ones(m, n, k, dtype=torch.bfloat16):
    """Operands whose product is K everywhere."""
    data, scales = torch.full((n, k // 2), 0x22, dtype=torch.uint8), torch.full((n, k // 32), 127, dtype=torch.uint8)
    return torch.ones(m, k, dtype=dtype), data, scales


def shuffled_scales(scales):
    """With the least padding that is allowed, all of it NaN."""
    return oracle.shuffle_scales(scales, row_padding=32, fill=255)


def bind(mode, layout, x, data, scales, place=lambda tensor: tensor, device="cpu"):
    """The public function and its positional arguments. `place` may move each operand to other storage."""

    def put(*tensors):
        return [place(tensor.to(device)) for tensor in tensors]

    if layout == "prepared":
        weight = mxfp4_gemm.prepare_weight(*put(data, scales))
        return lambda x, **options: mxfp4_gemm.matmul(x, weight, quantize_input=QUANTIZE_INPUT[mode], **options), put(x)
    shuffled = layout == "shuffled"
    if shuffled:
        data, scales = oracle.grouped(oracle.shuffle_weight(data), 16), oracle.grouped(shuffled_scales(scales), 32)
    if mode == "prequantized":
        x, x_scales = oracle.quantize(x)
        if shuffled and len(x) >= 32:
            x_scales = oracle.grouped(shuffled_scales(x_scales), 32)
        function = mxfp4_gemm.gemm_afp4wfp4_preshuffle if shuffled else mxfp4_gemm.gemm_afp4wfp4
        return function, put(x, data, x_scales, scales)
    if shuffled:
        return mxfp4_gemm.gemm_a16wfp4_preshuffle, [*put(x, data, scales), mode == "w4a4"]
    return mxfp4_gemm.gemm_a16wfp4, put(x, data, scales)


def multiply(mode, layout, x, data, scales, place=lambda tensor: tensor, device="cpu", **options):
    function, arguments = bind(mode, layout, x, data, scales, place, device)
    return function(*arguments, **{"dtype": torch.float32} | options)


def check(backend, mode, layout, x, data, scales, dropped=0, **options):
    """Makes the call on a backend, compares it with the oracle and returns the result."""
    y = multiply(mode, layout, x, data, scales, device=backend.device, **options)
    expected, magnitude = oracle.product(x, data, scales, QUANTIZE_INPUT[mode])
    oracle.assert_close(y[: len(x)], *oracle.allowed(expected, magnitude, QUANTIZE_INPUT[mode], backend.name), dropped)
    if y.dtype == torch.float32 and not (backend.name == "hopper" and layout == "prepared" and QUANTIZE_INPUT[mode]):
        # Far inside the contract's bound, so that one wrong product of thousands can't hide. FP8 needs the bound.
        assert ((y[: len(x)].cpu() - expected).abs() <= 2.0**-18 * magnitude + 2.0**-149)[expected.isfinite()].all()
    return y


def inset(tensor, margin=16):
    """The same values as a slice of a larger tensor, with all ones bits (NaN, scale 255) around them."""
    *leading, rows, columns = tensor.shape
    frame = tensor.new_empty(*leading, rows + 2, columns + 2 * margin)
    frame.view(torch.uint8).fill_(255)
    return frame[..., 1:-1, margin:-margin].copy_(tensor)


def misaligned(tensor):
    return inset(tensor, 3)


def column_major(tensor):
    return tensor.mT.contiguous().mT


def stack(m, matrices, n, k, dtype=torch.bfloat16):
    x, data, scales = operands(m, matrices * n, k, dtype)
    return x, data.view(matrices, n, k // 2), scales.view(matrices, n, k // 32)


# Offsets for 70 rows and 5 experts, and the ends that they count as.
ROUTINGS = [
    *(
        (ends, ends)
        for ends in ([1, 18, 18, 53, 70], [0, 0, 70, 70, 70], [1, 2, 3, 4, 70], [0, 33, 33, 40, 40], [0] * 5)
    ),
    ([40, 10, 50, 20, 60], [40, 40, 50, 50, 60]),
    ([-(2**31), 30, 2**31 - 1, 5, 71], [0, 30, 70, 70, 70]),
]


def check_input_gradient(put, m, n, k, dtype, nan_scale=False):
    """`put` takes tensors to the backend."""
    x, data, scales = operands(m, n, k, dtype)
    scales -= 4
    data[7, :16], scales[7, 0] = 0, 136  # a block of zeros, whose scale the tiled layout stores as the NaN scale
    if nan_scale:
        scales[n - 1, 1] = 255
    incoming, leaf = torch.randn(m, n, generator=torch.Generator().manual_seed(0)).to(dtype), put(x).requires_grad_()
    y, weights = mxfp4_gemm.matmul(leaf, mxfp4_gemm.prepare_weight(*put(data, scales))), oracle.dequantize(data, scales)
    for _ in range(2):  # the second call repeats the first's launches
        (found,) = torch.autograd.grad(y, leaf, put(incoming), retain_graph=True)
        oracle.assert_close(found, incoming.double() @ weights, incoming.double().abs() @ weights.abs())
