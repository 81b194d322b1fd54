"""Fits the constants of Hopper's heuristic to timings, by least squares on the logarithms of the times."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from fit_timings import Drawn, Timing
from mxfp4_gemm import backends
from mxfp4_gemm.backends import tuning
from mxfp4_gemm.backends.hopper import heuristic
from mxfp4_gemm.backends.hopper.heuristic import Tile
from mxfp4_gemm.formats.prepared import TILED
from mxfp4_gemm.spec.plan import Target
from mxfp4_gemm.spec.problem import Problem

Constants = dict[str | tuple[Tile, str], float]  # by their names in `heuristic.COSTS`, or by a tile and its field
_ALONE, _SHARED = "alone", "shared"
SHIPPED: Constants = {
    **{name: value for name, value in vars(heuristic.COSTS).items()},
    **{(tile, _ALONE): tile.alone for tile in heuristic.TILES},
    # A tile that never shares an SM has one time.
    **{(tile, _SHARED): tile.shared for tile in heuristic.TILES if len(tile.stages) > 1},
}
_PULL = 0.02  # towards the shipped value, which a constant keeps if the timings say little of it
_NUDGE = 1e-5  # of a constant's logarithm, for its derivative
_MOST_ROUNDS, _LEAST_GAIN = 30, 1e-3
_DAMPINGS = (0, 1e-2, 1, 1e2, 1e4)  # tried in turn until a step helps
_FOLDS = 4


class Sample(NamedTuple):
    """A timing, with what the heuristic would know of it."""

    timing: Timing
    tile: Tile | None
    problem: Problem
    target: Target


def as_asked(drawn: Drawn) -> tuple[Problem, Target]:
    """What the heuristic is asked about such a product."""
    target = backends.target_of("sm_90", drawn.units)
    return tuning.example(drawn.mode, TILED.name, drawn.m, drawn.n, drawn.k), target


def samples_of(timings: Sequence[Timing]) -> list[Sample]:
    """Without the timings of configs that the heuristic doesn't weigh."""
    asked = {drawn: as_asked(drawn) for drawn in {each.problem for each in timings}}
    tiles = {drawn: heuristic.options(*question) for drawn, question in asked.items()}
    return [
        Sample(each, tiles[each.problem][each.config], *asked[each.problem])
        for each in timings
        if each.config in tiles[each.problem]
    ]


def _retimed(tile: Tile, constants: Constants) -> Tile:
    alone = constants[tile, _ALONE]
    return tile._replace(alone=alone, shared=constants.get((tile, _SHARED), alone))


def predict(samples: Sequence[Sample], constants: Constants) -> np.ndarray:
    costs = SimpleNamespace(**{name: constants[name] for name in vars(heuristic.COSTS)})
    tiles: dict[Tile | None, Tile] = {tile: _retimed(tile, constants) for tile in heuristic.TILES}
    return np.array(
        [
            heuristic.estimate(timing.config, tiles.get(tile), problem, target, costs)
            for timing, tile, problem, target in samples
        ]
    )


def _misses(samples: Sequence[Sample], constants: Constants) -> np.ndarray:
    return np.log(predict(samples, constants) / [sample.timing.microseconds for sample in samples])


def _derivatives(samples: Sequence[Sample], constants: Constants) -> np.ndarray:
    """Of each miss, by each constant's logarithm. A sample has one tile, so all tiles can be nudged at once."""
    together = defaultdict(list)
    for name in constants:
        together[name if isinstance(name, str) else name[1]].append(name)
    misses, columns = _misses(samples, constants), {}
    for names in together.values():
        nudged = constants | {name: constants[name] * np.exp(_NUDGE).item() for name in names}
        slopes = (_misses(samples, nudged) - misses) / _NUDGE
        for name in names:
            columns[name] = slopes if isinstance(name, str) else slopes * [each.tile is name[0] for each in samples]
    return np.stack([columns[name] for name in constants], axis=1)


def fit(samples: Sequence[Sample]) -> Constants:
    """By Levenberg and Marquardt's method, from the shipped constants. As logarithms, they all stay positive."""
    shipped, identity = np.array(list(SHIPPED.values())), np.eye(len(SHIPPED))

    def constants(shifts: np.ndarray) -> Constants:
        return dict(zip(SHIPPED, (shipped * np.exp(shifts)).tolist(), strict=True))

    def residuals(shifts: np.ndarray) -> np.ndarray:
        return np.concatenate([_misses(samples, constants(shifts)), _PULL * shifts])

    shifts = np.zeros(len(SHIPPED))
    for _ in range(_MOST_ROUNDS):
        now, slopes = residuals(shifts), np.vstack([_derivatives(samples, constants(shifts)), _PULL * identity])
        steps = (np.linalg.solve(slopes.T @ slopes + damping * identity, -slopes.T @ now) for damping in _DAMPINGS)
        tries = (shifts + step.clip(-1, 1) for step in steps)
        enough = (1 - _LEAST_GAIN) * np.sum(now**2)
        if (better := next((each for each in tries if np.sum(residuals(each) ** 2) < enough), None)) is None:
            break
        shifts = better
    return constants(shifts)


def regrets(samples: Sequence[Sample], constants: Constants) -> dict[Drawn, float]:
    """For each problem, how much slower than its fastest timed config is the one of those that these constants pick."""
    pairs = defaultdict(list)
    for sample, estimate in zip(samples, predict(samples, constants), strict=True):
        pairs[sample.timing.problem].append((estimate, sample.timing.microseconds))
    return {
        problem: min(timed, key=lambda pair: pair[0])[1] / min(time for _, time in timed) - 1
        for problem, timed in pairs.items()
    }


def _layer(sample: Sample) -> tuple[int, int]:
    return sample.timing.problem.n, sample.timing.problem.k


def held_out_regrets(samples: Sequence[Sample]) -> dict[Drawn, float]:
    """Each layer's, under constants that were fitted to other layers alone."""
    layers, found = list(dict.fromkeys(map(_layer, samples))), dict[Drawn, float]()
    if len(layers) < 2:
        raise ValueError(f"it has timings of {len(layers)} layers; expected at least 2, so that one can be held out")
    for fold in range(min(_FOLDS, len(layers))):
        held = layers[fold::_FOLDS]
        constants = fit([sample for sample in samples if _layer(sample) not in held])
        found |= regrets([sample for sample in samples if _layer(sample) in held], constants)
    return found


def _regret_line(label: str, found: dict[Drawn, float]) -> str:
    return (
        f"  {label:16}  mean {statistics.mean(found.values()):6.1%}  worst {max(found.values()):6.1%}  of {len(found)}"
    )


def _constant_lines(samples: Sequence[Sample], fitted: Constants) -> list[str]:
    def spelt(name: str | tuple[Tile, str]) -> str:
        return name if isinstance(name, str) else f"Tile{name[0][:4]}.{name[1]}"

    borne_on = [column.any() for column in _derivatives(samples, fitted).T]
    return [
        f"  {spelt(name):40}  {SHIPPED[name]:9.3g}  {value:9.3g}" + ("" if bears else "  (no timing bears on it)")
        for (name, value), bears in zip(fitted.items(), borne_on, strict=True)
    ]


def report(timings: Sequence[Timing]) -> str:
    samples = samples_of(timings)
    held_out, fitted = held_out_regrets(samples), fit(samples)
    shipped_miss, fitted_miss = (np.sqrt(np.mean(_misses(samples, each) ** 2)) for each in (SHIPPED, fitted))
    lines = [
        f"{'Constant':42}  {'shipped':>9}  {'fitted':>9}",
        *_constant_lines(samples, fitted),
        f"{len(samples)} of {len(timings)} timings are of configs that the heuristic weighs.",
        f"Root-mean-square error of their estimates: shipped {shipped_miss:.1%}, fitted {fitted_miss:.1%}",
        "Regret of each problem's chosen config, against its fastest timed one:",
        _regret_line("shipped", regrets(samples, SHIPPED)),
        _regret_line("fitted, held out", held_out),
    ]
    return "\n".join(lines)
