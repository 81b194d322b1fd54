"""Expected values in float64, from the format's definition. Nothing here shares code with the package.

Every function takes and returns CPU tensors.
"""

import math

import torch

GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
E4M3 = torch.tensor([(code % 8 + 8 * (code >= 8)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)]).double()
STEPS_UP = {
    "even": lambda m: m >= 1.75,
    "floor": lambda m: m >= 2,
    "rceil": lambda m: m > 1.5,
    "ceil": lambda m: m > 1,
}
UNIT_ROUNDOFF = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11, torch.float32: 2.0**-24}
POWERS = torch.tensor([2.0 ** (byte - 127) for byte in range(255)] + [float("nan")], dtype=torch.float64)


def quantize(x, rounding="even"):
    """Searches the grid for each element's nearest value."""
    blocks = x.double().unflatten(-1, (x.shape[-1] // 32, 32))
    broken = ~blocks.isfinite().all(-1)
    blocks = blocks.masked_fill(broken[..., None], 0)
    largest = blocks.abs().amax(-1)
    half_mantissa, exponent = torch.frexp(largest)
    exponent = exponent - 1 - 2 + STEPS_UP[rounding](2 * half_mantissa)
    scales = torch.where(largest == 0, -127, exponent).clamp(-127, 127) + 127
    magnitude = (blocks.abs() / POWERS[scales][..., None]).contiguous()
    midpoints = (GRID[1:] + GRID[:-1]) / 2
    down, up = torch.bucketize(magnitude, midpoints), torch.bucketize(magnitude, midpoints, right=True)
    codes = (torch.where(down % 2 == 0, down, up) + 8 * blocks.signbit()).flatten(-2)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8), scales.masked_fill(broken, 255).to(torch.uint8)


def dequantize(data, scales):
    data, scales = data.view(torch.uint8).long(), scales.view(torch.uint8).long()
    codes = torch.stack([data % 16, data // 16], -1).flatten(-2)
    return torch.cat([GRID, -GRID])[codes] * POWERS[scales].repeat_interleave(32, -1)


def shuffle_weight(data):
    """By the layout's offset formula. Keeps the shape (N, K/2)."""
    rows, columns = data.shape
    n, k = torch.arange(rows)[:, None], torch.arange(columns)
    flat = torch.empty(rows * columns, dtype=torch.uint8)
    flat[n // 16 * 16 * columns + k // 16 * 256 + n % 16 * 16 + k % 16] = data
    return flat.view(rows, columns)


def shuffle_scales(scales, row_padding=256, fill=127):
    """By the layout's offset formula. The shape is (padded rows, padded columns)."""
    rows, columns = -(-scales.shape[0] // row_padding) * row_padding, -(-scales.shape[1] // 8) * 8
    r, c = torch.arange(scales.shape[0])[:, None], torch.arange(scales.shape[1])
    flat = torch.full((rows * columns,), fill, dtype=torch.uint8)
    flat[r // 32 * 32 * columns + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c % 8 // 4 * 2 + r % 32 // 16] = scales
    return flat.view(rows, columns)


def grouped(matrix, rows):
    """A shuffled matrix as the `_preshuffle` functions take it."""
    return matrix.view(matrix.shape[0] // rows, matrix.shape[1] * rows)


def to_fp8(x):
    """W4A8's values of x. Searches e4m3's grid for each element's nearest value."""
    x = x.double()
    broken = ~x.isfinite().all(-1, keepdim=True)
    x = x.masked_fill(broken, 0)
    half_mantissa, exponent = torch.frexp(x.abs().amax(-1, keepdim=True))
    factor = 2.0 ** (exponent - 9 + (512 * half_mantissa > 448)).double()
    magnitude, midpoints = (x.abs() / factor).contiguous(), (E4M3[1:] + E4M3[:-1]) / 2
    down, up = torch.bucketize(magnitude, midpoints), torch.bucketize(magnitude, midpoints, right=True)
    return (E4M3[torch.where(down % 2 == 0, down, up)] * factor).copysign(x).masked_fill(broken, float("nan"))


def rotate(x, rotation):
    return (x.double().unflatten(-1, (-1, len(rotation))) @ rotation.double()).flatten(-2).to(x.dtype)


def product(x, data, scales, quantize_input, input_rounding="even", rotation=None):
    """x @ W.T, and the sum of the products' magnitudes, by which the error is bounded."""
    x = x if rotation is None else rotate(x, rotation)
    if quantize_input == "fp8":
        left = to_fp8(x)
    else:
        left = dequantize(*quantize(x, input_rounding)) if quantize_input else x.double()
    right = dequantize(data, scales)
    return left @ right.T, left.abs() @ right.abs().T


def allowed(expected, magnitude, quantize_input, backend):
    """`product`'s pair, loosened where W4A8's sums stay in Hopper's FP8 tensor cores."""
    return expected, magnitude * (16 if (quantize_input, backend) == ("fp8", "hopper") else 1)


def small_products(x, data, scales):
    """For W4A4, the summed magnitudes of the products that are over 2^13 below the largest in their run of 128."""
    runs = zip(dequantize(*quantize(x)).split(128, 1), dequantize(data, scales).split(128, 1), strict=True)
    products = ((left[:, None] * right).abs() for left, right in runs)
    return sum((run * (run < 2.0**-13 * run.amax(2, keepdim=True))).sum(2) for run in products)


def assert_close(actual, expected, magnitude, dropped=0):
    """Each element is within a rounding, 2^-12 of `magnitude` and `dropped`. It is NaN only where that is expected."""
    assert actual.shape == expected.shape
    limits = torch.finfo(actual.dtype)
    slack = 2.0**-12 * magnitude + dropped
    bound = UNIT_ROUNDOFF[actual.dtype] * (expected.abs() + slack).clamp(min=limits.smallest_normal) + slack
    actual = actual.cpu().double()
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    wrong = ~(same | (((actual - expected).abs() <= bound) & expected.isfinite()))
    first = wrong.nonzero()[:4].tolist()
    assert not first, f"{wrong.sum()} wrong, first at {first}: {actual[wrong][:4]} for {expected[wrong][:4]}"


ACTIVATIONS = {
    "relu": lambda v: v * (v > 0),
    "relu2": lambda v: v * v * (v > 0),
    "relu6": lambda v: v.clamp(0, 6),
    "gelu": lambda v: v / 2 * (1 + torch.erf(v / math.sqrt(2))),
    "gelu_tanh": lambda v: v / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3))),
    "silu": lambda v: v / (1 + torch.exp(-v)),
}


def finish(expected, magnitude, bias=None, activation=None):
    """`product`'s pair after a bias and an activation. No activation but the square is steeper than 1.2."""
    if bias is not None:
        expected, magnitude = expected + bias.double(), magnitude + bias.double().abs()
    slope = 2 * magnitude if activation == "relu2" else 1.2
    return (ACTIVATIONS[activation](expected), slope * magnitude) if activation else (expected, magnitude)


def through_gate(gate, up, activation="silu", alpha=1.0, beta=0.0, limit=None, up_limit=None):
    limit = limit or math.inf
    up_limit = up_limit or limit
    if activation == "situ":
        capped = [v if cap == math.inf else cap * (v / cap).tanh() for v, cap in ((gate, limit), (up, up_limit))]
        return capped[0] / (1 + torch.exp(-gate)) * (capped[1] + beta)
    up = up.clamp(-up_limit, up_limit) + beta
    if activation == "swiglu_step":
        return ACTIVATIONS["silu"](gate).clamp(max=limit) * up
    gate = gate.clamp(max=limit)
    return (gate * torch.sigmoid(alpha * gate) if activation == "silu" else ACTIVATIONS[activation](gate)) * up


def experts(
    x, ids, weights, gate_up, down, gate_up_bias=None, down_bias=None, interleaved=False, expert_map=None,
    quantize_input=False, input_rounding="even", batch_invariant=False, dtype=None, gated=True, **gate,
):  # fmt: skip
    """A layer of experts, one expert at a time. Autograd gives its gradients, straight through each rounding.

    With float64 leaves, `dtype` is the one that x has in the layer.
    """
    dtype, total = dtype or x.dtype, torch.zeros(x.shape, dtype=torch.float64)
    mapping = None if expert_map is None else dict(enumerate(expert_map.tolist()))
    chosen = torch.tensor([each if mapping is None else mapping.get(each, -1) for each in ids.flatten().tolist()])

    def project(rows, weight, bias, expert):
        rounded = rows.detach().to(dtype)
        if quantize_input:
            rounded = to_fp8(rounded) if quantize_input == "fp8" else dequantize(*quantize(rounded, input_rounding))
        sums = (rounded.double() + (rows - rows.detach())) @ dequantize(weight[0][expert], weight[1][expert]).T
        return sums if bias is None else sums + bias[expert].double()

    for expert in set(chosen.tolist()) & set(range(len(down[0]))):
        tokens, picks = (chosen.view(ids.shape) == expert).nonzero().T
        both = project(x.double()[tokens], gate_up, gate_up_bias, expert)
        if gated:
            hidden = through_gate(*((both[:, 0::2], both[:, 1::2]) if interleaved else both.chunk(2, 1)), **gate)
        else:
            hidden = ACTIVATIONS[gate.get("activation", "silu")](both)
        total = total.index_add(
            0, tokens, project(hidden, down, down_bias, expert) * weights.double()[tokens, picks, None]
        )
    return total


def grouped_product(x, data, scales, ends, quantize_input, bias=None, activation=None, input_rounding="even"):
    """`product` of each expert's rows, finished, with zeros past the last of `ends`."""
    expected, magnitude = (torch.zeros(len(x), data.shape[1], dtype=torch.float64) for _ in range(2))
    for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        pair = product(x[start:end], data[expert], scales[expert], quantize_input, input_rounding)
        expected[start:end], magnitude[start:end] = finish(*pair, None if bias is None else bias[expert], activation)
    return expected, magnitude
