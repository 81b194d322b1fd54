"""The warpgroup's matrix instruction, in PTX, because Gluon's own takes only a power of two of tokens.

A `wgmma` holds up the decode for a few cycles beside those that its tokens take, so one of 80 tokens is a fifth quicker
than one of 64 and one of 16. Its accumulators are a tuple of fragments, each of 8 tokens.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from . import layouts
from .decode import pick
from .ring import LINE_BYTES, x_address

FRAGMENT = gl.constexpr(8)  # tokens
_REGISTERS = gl.constexpr(4)  # of a thread, in a fragment and in an instruction's weights
_OPERAND_BYTES = 32  # of each token, in one instruction
# The rest of x's descriptor: the swizzle of 128 bytes, and 1,024 bytes from one fragment to the next.
_DESCRIPTOR = gl.constexpr(1 << 62 | 1024 >> 4 << 32 | 1 << 16)


@gluon.constexpr_function
def _tied(fragments: int, adds: bool) -> list[str]:
    count = 4 * fragments
    return ["=f"] * count + [str(index) for index in range(count * adds)]


@gluon.constexpr_function
def _constraints(fragments: int, products: int, adds: bool) -> str:
    return ",".join([*_tied(fragments, adds), *["r"] * (4 * products), *["l"] * (4 * (products > 0)), "~{memory}"])


@gluon.constexpr_function
def _code(fragments: int, products: int, adds: bool, types: str, start: int, first: int, ring: tuple[int, ...]) -> str:
    """For the tokens from `start`, and a step's instructions from `first`. `ring` has its tokens, lines and terms."""
    tokens, lines, terms = ring
    sums, weights = ", ".join(f"${index}" for index in range(4 * fragments)), 4 * fragments * (1 + adds)
    code = ["{ .reg .b64 x;    wgmma.fence.sync.aligned;"]
    for term in range(terms):
        for product in range(products):
            line, byte = divmod((first + product) * _OPERAND_BYTES, LINE_BYTES.value)
            offset = ((term * lines + line) * tokens + start) * LINE_BYTES.value + byte
            left = ", ".join(f"${weights + 4 * product + index}" for index in (0, 2, 1, 3))
            scales = f"{int(adds or term + product > 0)}, 1, 1" + ", 0" * ("16" in types)
            code += [
                f"add.s64 x, ${weights + 4 * products}, {offset >> 4};",
                f"wgmma.mma_async.sync.aligned.m64n{8 * fragments}{types} {{{sums}}}, {{{left}}}, x, {scales};",
            ]
    return "\n".join([*code, "wgmma.commit_group.sync.aligned; }"])


@gluon.constexpr_function
def _floats(count: int) -> tuple[gl.dtype, ...]:
    return (gl.float32,) * count


@gluon.constexpr_function
def _waiting(left: int) -> str:
    return f"wgmma.wait_group.sync.aligned {left}; // $0"


@gluon.jit
def zeros(SPEC: gl.constexpr) -> gl.tuple:
    fragment, fragments = gl.zeros([SPEC.rows, FRAGMENT], gl.float32, layouts.accumulator(FRAGMENT, SPEC.fp8)), ()
    for _ in gl.static_range(SPEC.block_m // FRAGMENT):
        fragments += (fragment,)
    return fragments


@gluon.jit
def describe_x(stage: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    return (x_address(stage, SPEC) >> 4 & 0x3FFF).to(gl.uint32).to(gl.int64) + _DESCRIPTOR


@gluon.jit
def _left_operand(registers: gl.tensor, PRODUCT: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    """One instruction's part of `decode`'s registers, laid out as a fragment."""
    words = pick(registers, PRODUCT, 2).reshape(registers.shape[0], FRAGMENT)
    return gl.convert_layout(
        layouts.to_instruction_rows(words), layouts.accumulator(FRAGMENT, SPEC.fp8), assert_trivial=True
    )


@gluon.jit
def start_part(
    weights: gl.tensor,
    x: gl.tensor,
    fragments: gl.tuple,
    START: gl.constexpr,
    PART: gl.constexpr,
    ADDS: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """Starts to multiply one part of a step's weights by the tokens from START. Only `finish` may read the result."""
    PRODUCTS: gl.constexpr = weights.shape[2] // 2
    operands = fragments if ADDS else ()
    for product in gl.static_range(PRODUCTS):
        operands += (_left_operand(weights, product, SPEC),)
    return gl.inline_asm_elementwise(
        _code(
            len(fragments), PRODUCTS, ADDS, SPEC.types, START, PART * PRODUCTS, (SPEC.ring_m, SPEC.lines, SPEC.terms)
        ),
        _constraints(len(fragments), PRODUCTS, ADDS),
        operands + (x,),
        _floats(len(fragments)),
        is_pure=False,
        pack=_REGISTERS,
    )


@gluon.jit
def wait(LEFT: gl.constexpr) -> None:
    """Until at most LEFT parts are under way."""
    gl.inline_asm_elementwise(_waiting(LEFT), "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def finish(fragments: gl.tuple) -> gl.tuple:
    CONSTRAINTS: gl.constexpr = _constraints(len(fragments), 0, True)
    return gl.inline_asm_elementwise(
        _waiting(0), CONSTRAINTS, fragments, _floats(len(fragments)), is_pure=False, pack=_REGISTERS
    )


@gluon.jit
def _joined(fragments: gl.tuple) -> gl.tensor:
    if len(fragments) == 1:
        return fragments[0]
    else:
        both = gl.join(_joined(fragments[: len(fragments) // 2]), _joined(fragments[len(fragments) // 2 :]))
        return both.permute(0, 2, 1).reshape(both.shape[0], 2 * both.shape[1])


@gluon.jit
def _subtile(fragments: gl.tuple, TOKENS: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    own = fragments[layouts.subtile_start(SPEC.block_m, TOKENS) // FRAGMENT :][: TOKENS // FRAGMENT]
    return gl.convert_layout(_joined(own), layouts.accumulator(TOKENS, SPEC.fp8), assert_trivial=True)


@gluon.jit
def as_subtiles(fragments: gl.tuple, SPEC: gl.constexpr) -> gl.tuple:
    return [_subtile(fragments, tokens, SPEC) for tokens in gl.tuple(layouts.subtile_heights(SPEC.block_m))]
