"""Spilled registers, and how busy LLVM's model has AMD's matrix unit, in real layers. It needs no GPU.

python tools/layer_report.py                   DeepSeek-R1's and gpt-oss's experts, with the Triton on the path
python tools/layer_report.py "Kimi-K3 TP16"    layers that the benchmark of experts names, or `all`
python tools/layer_report.py --arch gfx942     MI300's kernels, in place of gfx950's
python tools/layer_report.py --whole           also whole kernels, not only their loops, by the interpreter
python tools/layer_report.py --seed 1          instead, spills in the dense and expert calls that the benchmarks draw
python tools/layer_report.py --seed 1 --every 4    in a quarter of them: a call compiles for up to 15 seconds

A layer's figure is the matrix unit's cycles on rows that exist, over all cycles of both products' main loops, at 4096
tokens that are routed as in the benchmark. It needs llvm-mca, as `loop_report.py` does.
"""

import argparse
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import isa_report  # which also puts the package and the benchmarks on the path
import loop_report
import offline

# isort: split
import drawn
import expert_counts
import expert_workload
import real_layers
from expert_workload import LAYERS, Layer
from loop_report import ARCH, loop_of
from mxfp4_gemm.formats.sizes import cdiv
from mxfp4_gemm.gemm.cdna4.quadrants.kernel import HEIGHTS, quadrants_kernel
from mxfp4_gemm.gemm.portable.kernel import portable_kernel
from real_layers import NAMED, QUANTIZE_INPUT

TOKENS = 4096


class Product(NamedTuple):
    """Cycles of the matrix unit, in any one unit."""

    useful: float
    all: float


def compiled(call: Callable[[], None], arch: str = ARCH) -> list[tuple[Any, str]]:
    return [(step, kernel.asm["amdgcn"]) for step, kernel in offline.compile_call(offline.target_named(arch), call)]


def spills(launches: list[tuple[Any, str]]) -> int:
    return sum(loop_report.spills(assembly) for _, assembly in launches)


def tiles_by_height(step: Any, rows: list[int]) -> Counter[int]:
    """Of a main launch, for experts with these rows."""
    tallest = unit = operator.index(loop_of(step).block_m)
    if step.kernel is quadrants_kernel:
        unit = tallest // HEIGHTS.value
    elif step.kernel is portable_kernel:
        unit = loop_of(step).subtile_m.value
    tiles = Counter({height: 0 for height in range(tallest, 0, -unit)})
    tiles.update(cdiv(min(count - first, tallest), unit) * unit for count in rows for first in range(0, count, tallest))
    return tiles


def _in_loops(step: Any, assembly: str, rows: list[int], arch: str) -> Product:
    """Each height has its own loop, whose matrix instructions are in proportion to it."""
    tiles, loop = tiles_by_height(step, rows), loop_of(step)
    loops = loop_report.loops(assembly)[: len(tiles)]
    shares = {loop_report.matrix_instructions(lines) / height for height, lines in zip(tiles, loops, strict=False)}
    if len(loops) < len(tiles) or len(shares) > 1 or 0 in shares:
        raise ValueError(f"the kernel for N = {loop.n} and K = {loop.k} has no loop for each height")
    taken = sum(
        tiles[height] * height / loop_report.busy_share(lines, arch) for height, lines in zip(tiles, loops, strict=True)
    )
    weights = operator.index(loop.n * loop.k)
    return Product(useful=sum(rows) * weights, all=taken * weights)


def _in_whole(run: Any, rows: list[int]) -> Product:
    """From the instructions that a sample of its waves executed."""
    cycles = [
        (waves, *loop_report.modelled(list(lines), 1)) for waves, lines in run.paths if "v_mfma" in "".join(lines)
    ]
    full = sum(rows) / sum(height * count for height, count in tiles_by_height(run.launch, rows).items())
    return Product(
        useful=full * sum(waves * busy for waves, busy, _ in cycles),
        all=sum(waves * taken for waves, _, taken in cycles),
    )


def _shares(products: list[Product]) -> list[float]:
    """Each product's, and then the layer's."""
    layer = Product(useful=sum(each.useful for each in products), all=sum(each.all for each in products))
    return [each.useful / each.all for each in (*products, layer)]


def busy(layer: Layer, launches: list[tuple[Any, str]], arch: str = ARCH) -> list[float]:
    rows = real_layers.rows_of_experts(layer, TOKENS)
    return _shares([_in_loops(step, assembly, rows, arch) for step, assembly in launches if loop_of(step)])


def busy_in_whole(layer: Layer, product: str) -> float:
    runs = expert_counts.runs_of(partial(real_layers.call_experts, layer, TOKENS, product))
    rows = real_layers.rows_of_experts(layer, TOKENS)
    return _shares([_in_whole(run, rows) for run in runs if loop_of(run.launch)])[-1]


def drawn_calls(seed: int, every: int) -> Iterator[tuple[str, Callable[[], None]]]:
    """Dense layers and layers of experts, at their own M. Each product takes other ones of those that are skipped."""
    for turn, product in enumerate(QUANTIZE_INPUT):
        for shape in drawn.shapes(seed)[::-1][turn % every :: every]:
            yield f"{shape}, {product}", partial(real_layers.call_dense, *shape, product)
        for name, tokens in expert_workload.shapes(seed)[::-1][turn % every :: every]:
            yield (
                f"{name}, {tokens} tokens, {product}",
                partial(real_layers.call_experts, LAYERS[name], tokens, product),
            )


def _print_layers(layers: dict[str, Layer], whole: bool, arch: str) -> None:
    print(f"{'Layer':24} {'Product':12} Spills  Gate and up    Down   Layer" + "  Whole kernels" * whole)
    for (name, layer), product in itertools.product(layers.items(), QUANTIZE_INPUT):
        launches = compiled(partial(real_layers.call_experts, layer, TOKENS, product), arch)
        first, second, both = busy(layer, launches, arch)
        row = f"{name:24} {product:12} {spills(launches):6} {first:12.1%} {second:7.1%} {both:7.1%}"
        print(row + (f"{busy_in_whole(layer, product):15.1%}" if whole else ""), flush=True)


def _print_draw(seed: int, every: int, arch: str) -> None:
    counts = []
    for label, call in drawn_calls(seed, every):
        counts.append(spills(compiled(call, arch)))
        print(f"{counts[-1]:4}  {label}", flush=True)
    print(f"{sum(counts):4}  spilled registers in {len(counts)} calls")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layers", nargs="*", metavar="LAYER")
    parser.add_argument("--arch", choices=isa_report.PRODUCTS, default=ARCH)
    parser.add_argument("--whole", action="store_true", help=f"run the layers in the interpreter too, on {ARCH}")
    parser.add_argument("--seed", type=int, help="of the benchmarks' draws")
    parser.add_argument("--every", type=int, default=1, choices=range(1, 25), metavar="N", help="take each Nth draw")
    arguments, known = parser.parse_args(), LAYERS | NAMED
    names = list(LAYERS) if arguments.layers == ["all"] else arguments.layers or list(NAMED)
    if unknown := [name for name in names if name not in known]:
        parser.error(f"there is no layer {unknown[0]!r}; expected all, or some of {', '.join(known)}")
    if arguments.whole and arguments.arch != ARCH:
        parser.error(f"--whole is only for {ARCH}")
    try:
        if arguments.seed is None:
            _print_layers({name: known[name] for name in names}, arguments.whole, arguments.arch)
        else:
            _print_draw(arguments.seed, arguments.every, arguments.arch)
    except loop_report.ModelMissing as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
