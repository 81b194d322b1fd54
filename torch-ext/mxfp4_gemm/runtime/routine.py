"""The one way to run a call: from its signature to a plan, which is cached by size class.

Checking and planning depend on no address. So a call's signature is its options and its tensors' shapes, strides,
types, devices and alignment. Its plan is known by the same, with the size class in place of M, the count of x's rows.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..formats import sizes
from ..spec import aliasing, checks
from ..spec.checks import VECTOR_BYTES, Info
from ..spec.options import Options
from ..spec.problem import Tensors
from . import compat, planning
from .planning import Planned, Work

_MOST_PLANS, _MOST_SIGNATURES = 16384, 4096
_plans: dict[tuple[Any, ...], Planned] = {}


class Call(NamedTuple):
    """What follows from a signature."""

    planned: Planned
    m: int
    new_result: Callable[[], torch.Tensor]


def forget() -> None:
    """Empties the caches, for tools that change what a device is taken for, or the variables that planning reads."""
    _plans.clear()
    for function in _call, planning.heuristic, planning.read_table:
        function.cache_clear()


@dataclass(frozen=True, eq=False, kw_only=True)
class Routine:
    """An op that fills one result, y, by a plan. Its tensors are known by keys, and the first is "x"."""

    # The result's shape, from the options and the tensors or their `Info`.
    shape: Callable[[Options, Tensors], tuple[int, ...]]
    # Checks the options and each tensor's `Info`, by its key, and describes the work. Its second argument is the
    # largest M of the size class. An absent tensor is left out, and so is a y that lies as a new one would.
    describe: Callable[..., Work]
    # The tensors that may have a row for each of x's. If x is among them, it and y count as matrices.
    by_row: tuple[str, ...] = ()
    names: Mapping[str, str] = field(default_factory=dict)  # what the caller calls a tensor, where that is not its key
    size_class: Callable[[int], int] = sizes.size_class

    def as_matrices(self, views: dict[str, Info]) -> dict[str, Info]:
        return views | {key: views[key].as_matrix() for key in ("x", "y") if self.by_row and key in views}

    def check(self, options: Options, most: int, views: dict[str, Info]) -> Work:
        checks.same_device({self.names.get(key, key): view.device for key, view in views.items()})
        return self.describe(options, most, **views)

    def run(self, options: Options, tensors: Tensors, out: torch.Tensor | None = None) -> torch.Tensor:
        """Returns `out`, a new result, or the plan's partials. It takes over `tensors`."""
        given, tensors["y"] = tensors, out
        if self.by_row and not (tensors["x"].is_contiguous() and (out is None or out.is_contiguous())):
            # Strides may allow no view as a matrix. Then `as_rows` copies.
            stacked = [key for key in ("x", "y") if given[key] is not None and given[key].dim() > 2]
            tensors = given | {key: as_rows(given[key]).view(given[key].shape) for key in stacked}
        signature = [
            (key, each.shape, each.stride(), each.dtype, each.device, each.data_ptr() % VECTOR_BYTES)
            for key, each in tensors.items()
            if each is not None
        ]
        (run, result, row_limit), m, new_result = _call(self, options, *signature)
        if out is None:
            tensors["y"] = new_result()
        else:
            aliasing.check_output(out, given, self.names)
        if row_limit:
            self._run_in_chunks(options, tensors, m, row_limit)
        else:
            run(tensors, m)
        if out is None or result != "y":
            return tensors[result]
        return out if tensors["y"].data_ptr() == out.data_ptr() else out.copy_(tensors["y"])

    def _run_in_chunks(self, options: Options, tensors: Tensors, m: int, rows: int) -> None:
        tall = {key: as_rows(tensors[key]) for key in self.by_row if tensors.get(key) is not None}
        for start in range(0, m, rows):
            chunk = tensors | {key: each[start : start + rows] for key, each in tall.items() if len(each) == m}
            self.run(options._replace(skip_reduce=False), chunk, chunk["y"])


@functools.lru_cache(_MOST_SIGNATURES)
def _call(routine: Routine, options: Options, *signature: tuple[Any, ...]) -> Call:
    given = {fields[0]: Info(*fields[1:]) for fields in signature}
    shape, x = routine.shape(options, given), given["x"]
    m, views = sizes.rows_of(x.shape), routine.as_matrices(given)
    if "y" in views and views["y"] == Info(
        shape=(m, shape[-1]), strides=(shape[-1], 1), dtype=options.dtype, device=x.device
    ):
        del views["y"]
    most = routine.size_class(m)
    # The shapes that follow M, for the largest M of its class.
    tall = {
        key: (most, views[key].shape[1]) for key in routine.by_row if key in views and views[key].shape[:-1] == (m,)
    }
    known = routine, options, most, *tall, *[(key, tall.get(key, view.shape), view[1:]) for key, view in views.items()]
    if not (planned := _plans.get(known)):
        reaching = {
            key: view._replace(extent=checks.extent(tall.get(key, view.shape), view.strides))
            for key, view in views.items()
        }
        planned = planning.plan(routine.check(options, most, reaching), x.device)
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        _plans[known] = planned
    checks.exact_shape(routine.names.get("y", "y"), given.get("y"), shape)
    return Call(planned=planned, m=m, new_result=compat.tensor_maker(shape, options.dtype, x.device))


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """(..., K) as a matrix: a view, unless the leading dimensions' strides forbid one."""
    if tensor.dtype in (*checks.DATA, *checks.SCALES):
        tensor = tensor.view(torch.uint8)
    return tensor.reshape(sizes.rows_of(tensor.shape), tensor.shape[-1])
