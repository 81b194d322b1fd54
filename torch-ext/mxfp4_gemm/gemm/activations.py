"""The activations and gates of `spec/activations.py`, on fp32 tiles. EPILOGUE is an `EpilogueSpec`.

Each gives its slopes beside its values. Only a backward pass uses those, and elsewhere the compiler drops them.
"""

import math

import triton
import triton.language as tl

_SQRT_HALF, _LOG2_E = tl.constexpr(0.5**0.5), tl.constexpr(math.log2(math.e))
_GAUSSIAN_PEAK = tl.constexpr((2 * math.pi) ** -0.5)
_GELU_SLOPE, _GELU_CUBIC = tl.constexpr(2 * (2 / math.pi) ** 0.5), tl.constexpr(0.044715)
_LINEAR_TANH = tl.constexpr(2.0**-7)  # below it, x is nearer to tanh(x) than the exponentials come: within 2^-15
_SATURATED_TANH = tl.constexpr(26.0)  # an exponent of two, beyond which one is lost in an fp32 sum


@triton.jit
def _times_sigmoid(
    value: tl.tensor, argument: tl.tensor, argument_slope: tl.tensor, FACTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`exp2` and `rsqrt` are one instruction each, where `exp` and a division also guard against subnormals."""
    root = tl.rsqrt(1 + tl.exp2(argument * (-FACTOR * _LOG2_E)))
    result, sigmoid = value * root * root, root * root
    return result, sigmoid + result * (1 - sigmoid) * FACTOR * argument_slope


@triton.jit
def activate(value: tl.tensor, EPILOGUE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    NAME: tl.constexpr = EPILOGUE.activation
    # Comparisons rather than maximum and minimum, which would turn NaN into a number.
    if NAME == "relu":
        return tl.where(value < 0, 0.0, value), value > 0
    elif NAME == "relu2":
        return tl.where(value < 0, 0.0, value * value), tl.where(value < 0, 0.0, 2 * value)
    elif NAME == "relu6":
        return tl.where(value < 0, 0.0, tl.where(value > 6, 6.0, value)), (value > 0) & (value < 6)
    elif NAME == "gelu":
        twice = 1 + tl.erf(value * _SQRT_HALF)
        return 0.5 * value * twice, 0.5 * twice + value * _GAUSSIAN_PEAK * tl.exp2(value * value * (-_LOG2_E / 2))
    elif NAME == "gelu_tanh":  # (1 + tanh(u)) / 2 is the sigmoid of 2u
        bend = _GELU_CUBIC * value * value
        return _times_sigmoid(value, value * (1 + bend), 1 + 3 * bend, _GELU_SLOPE)
    elif NAME == "silu":
        return _times_sigmoid(value, value, 1.0, EPILOGUE.gate_alpha)
    else:
        return value, 1.0


@triton.jit
def in_pairs(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even columns, and the odd ones."""
    return tl.split(tile.reshape(tile.shape[0], tile.shape[1] // 2, 2))


@triton.jit
def _capped(value: tl.tensor, LIMIT: tl.constexpr, BOTH_WAYS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if LIMIT is None:
        return value, 1.0
    elif BOTH_WAYS:
        return tl.clamp(value, -LIMIT, LIMIT, tl.PropagateNan.ALL), tl.abs(value) <= LIMIT
    else:
        return tl.minimum(value, LIMIT, tl.PropagateNan.ALL), value <= LIMIT


@triton.jit
def _soft_capped(value: tl.tensor, LIMIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """LIMIT * tanh(value / LIMIT) as a numerator and a divisor, so that one division serves a whole gate."""
    if LIMIT is None:
        return value, 1.0, 1.0
    else:
        decay = tl.exp2(tl.minimum(value * (-2 * _LOG2_E / LIMIT), _SATURATED_TANH))
        divisor = 1 + decay
        numerator = tl.where(tl.abs(value) >= LIMIT * _LINEAR_TANH, LIMIT - LIMIT * decay, value * divisor)
        return numerator, divisor, 4 * decay / (divisor * divisor)


@triton.jit
def through_gate(total: tl.tensor, EPILOGUE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The hidden values, and their slopes by the gate's column and by up's."""
    gate, up = in_pairs(total)
    if EPILOGUE.activation == "situ":
        top, gate_divisor, gate_slope = _soft_capped(gate, EPILOGUE.limit)
        factor, up_divisor, up_slope = _soft_capped(up, EPILOGUE.up_limit)
        if EPILOGUE.gate_beta != 0:
            factor += EPILOGUE.gate_beta * up_divisor
        inverse_sigmoid = 1 + tl.exp2(gate * -_LOG2_E)
        root = tl.rsqrt(gate_divisor * up_divisor * inverse_sigmoid)
        sigmoid, capped = 1 / inverse_sigmoid, top / gate_divisor
        by_gate = sigmoid * (gate_slope + capped * (1 - sigmoid)) * factor / up_divisor
        return top * root * (factor * root), by_gate, capped * sigmoid * up_slope
    else:
        if EPILOGUE.activation == "swiglu_step":
            inner, inner_slope = _times_sigmoid(gate, gate, 1.0, 1.0)
            outer, outer_slope = _capped(inner, EPILOGUE.limit, False)
        else:
            inner, inner_slope = _capped(gate, EPILOGUE.limit, False)
            outer, outer_slope = activate(inner, EPILOGUE)
        factor, up_slope = _capped(up, EPILOGUE.up_limit, True)
        factor += EPILOGUE.gate_beta
        return outer * factor, factor * outer_slope * inner_slope, outer * up_slope
