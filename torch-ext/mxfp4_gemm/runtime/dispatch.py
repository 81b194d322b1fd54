"""Makes a function a torch op, and chooses on each call between that op and calling the function itself."""

import contextlib
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._ops import add_op_namespace_prefix
from ..formats.prepared import WeightKind
from ..spec import checks
from ..spec.options import Options
from ..spec.problem import Tensors
from . import compat
from .gradients import refuse_backward, refuse_tangents
from .routine import Routine

Tensor = torch.Tensor
_PLAIN = (Tensor, torch.nn.Parameter)
# A schema has no tuples and no unions. So these options go to it by the first function, and come back by the second.
_CONVERTED: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "kind": (list, WeightKind._make),
    "down_kind": (list, WeightKind._make),
    "config": (list, tuple),
    "quantize_input": (str, lambda name: {"False": False, "True": True}.get(name, name)),
}


def eager_keys(tensors: Tensors, out: Tensor | None) -> tuple[str, ...] | None:
    """The keys of the tensors that autograd follows, if the call may skip torch's dispatcher. Otherwise None.

    The dispatcher costs more host time than a launch, but tracers need it.
    """
    if compat.is_traced():
        return None
    keys: tuple[str, ...] = ()
    recording = torch.is_grad_enabled()
    for key, tensor in tensors.items() if out is None else (*tensors.items(), ("out", out)):
        if tensor is not None:
            if type(tensor) not in _PLAIN or tensor.is_neg():
                return None
            if recording and tensor.requires_grad:
                keys += (key,)
    return None if tensors["x"].is_meta else keys


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to` takes microseconds to do nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _example(sizes: Iterable[Any]) -> tuple[int, ...]:
    return tuple(map(compat.example_size, sizes))


def check_traced(routine: Routine, options: Options, tensors: Tensors) -> None:
    """A real call's checks, for tensors without data. They see the sizes of this one call, so they add no guard."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode  # imports sympy, which is slow

    views = {
        key: checks.Info(
            shape=_example(each.shape), strides=_example(each.stride()), dtype=each.dtype, device=each.device
        )
        for key, each in tensors.items()
        if each is not None
    }
    lists = {name: back(_example(getattr(options, name))) for name, (to, back) in _CONVERTED.items() if to is list}
    # The checks end at the first that only the data can decide.
    with contextlib.suppress(GuardOnDataDependentSymNode):
        shape = routine.shape(options := options._replace(**lists), views)
        routine.check(options, 1, routine.as_matrices(views))
        checks.exact_shape(routine.names.get("y", "y"), views.get("y"), shape)


class Op:
    """A function as a torch op. A parameter of `schema` is a field of `Options`, or else the key of a tensor.

    `run` takes the options and the tensors. `fake` takes the same, and returns an empty result. A torch op can't both
    return its result and write it, so with `writes` a twin, `name_out`, takes an output first, which both get last.
    """

    def __init__(
        self, name: str, *, schema: str, run: Callable[..., Any], fake: Callable[..., Any], writes: bool = False
    ) -> None:
        self._run = run
        self._recorded: Any = None  # an eager call that autograd follows
        self._parameters = re.findall(r" (\w+)(?:,|\) ->)", schema)
        self._returning = torch.library.custom_op(
            add_op_namespace_prefix(name), lambda *values: run(*self._unflatten(values)), mutates_args=(), schema=schema
        )
        self._returning.register_fake(lambda *values: fake(*self._unflatten(values)))

        def into_output(function: Callable[..., Any]) -> Callable[..., None]:
            def write(out: Tensor, *values: Any) -> None:
                options, tensors = self._unflatten(values)
                function(options._replace(dtype=out.dtype), tensors, out)

            return write

        if writes:
            self._writing = torch.library.custom_op(
                add_op_namespace_prefix(f"{name}_out"),
                into_output(run),
                mutates_args=["out"],
                schema=f"(Tensor(a0!) out, {schema[1:].partition(' -> ')[0]} -> ()",
            )
            self._writing.register_fake(into_output(fake))

    @classmethod
    def of(cls, name: str, schema: str, routine: Routine, run: Callable[..., Any] | None = None) -> "Op":
        """`run` may stand before the routine's own."""

        def fake(options: Options, tensors: Tensors, out: Tensor | None = None) -> Tensor:
            shape = routine.shape(options, tensors)
            check_traced(routine, options, tensors | {"y": out})
            return tensors["x"].new_empty(shape, dtype=options.dtype)

        return cls(name, schema=schema, run=run or routine.run, fake=fake, writes=True)

    def register_autograd(self, backward: Callable[..., Tensors], saved: Callable[[Options, Tensors], Tensors]) -> None:
        """Gives the op that returns its result a gradient. Otherwise backward through it raises.

        `saved` picks the tensors that `backward` needs. That takes the options, those tensors, the dtype of each that
        wants a gradient, and the result's gradient. It returns theirs, by key.
        """

        run = self._run

        def save(ctx: Any, options: Options, tensors: Tensors, keys: Iterable[str]) -> None:
            """`keys` names the function's arguments."""
            ctx.options, ctx.arguments, ctx.keys = options, keys, list(kept := saved(options, tensors))
            ctx.dtypes = {key: tensor.dtype for key, tensor in tensors.items() if tensor is not None}
            ctx.save_for_backward(*kept.values())

        def by_argument(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
            wanted = {key for key, wants in zip(ctx.arguments, ctx.needs_input_grad, strict=True) if wants is True}
            found = backward(
                ctx.options, dict(zip(ctx.keys, ctx.saved_tensors, strict=True)), ctx.dtypes, wanted, gradient
            )
            return tuple([as_dtype(found[key], ctx.dtypes[key]) if key in wanted else None for key in ctx.arguments])

        class Recorded(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, call: tuple[Options, Tensors, tuple[str, ...]], *_: Tensor) -> Tensor:
                options, tensors, keys = call
                save(ctx, options, tensors, ("call", *keys))
                return run(options, tensors)

            backward = staticmethod(by_argument)  # type: ignore[assignment]

        self._returning.register_autograd(
            by_argument,
            setup_context=lambda ctx, inputs, output: save(ctx, *self._unflatten(inputs), self._parameters),
        )
        self._recorded = Recorded.apply

    def _unflatten(self, values: tuple[Any, ...]) -> tuple[Options, Tensors]:
        tensors = dict(zip(self._parameters, values, strict=True))
        options = {name: tensors.pop(name) for name in self._parameters if name in Options._fields}
        lists = {name: back(options[name]) for name, (_, back) in _CONVERTED.items() if name in options}
        return Options(**options | lists), tensors

    def __call__(self, options: Options, tensors: Tensors, out: Tensor | None = None) -> Any:
        """`tensors` is in the schema's order."""
        if (keys := eager_keys(tensors, out)) == ():
            if out is None:
                return self._run(options, tensors)
            result = self._run(options, tensors, out)
            torch.autograd.graph.increment_version(out)
            return result
        values, keeps_history = [], self._recorded is not None and out is None
        if keys and keeps_history:
            return self._recorded((options, tensors, keys), *map(tensors.get, keys))
        for name in self._parameters:
            if name not in tensors:
                values.append(
                    _CONVERTED[name][0](getattr(options, name)) if name in _CONVERTED else getattr(options, name)
                )
            else:
                checks.optional_tensor(name, tensor := tensors[name])  # a module's buffers come here unchecked
                values.append(tensor if keeps_history or tensor is None else tensor.detach())
        refuse_tangents((*tensors.values(), out))
        if out is not None:
            self._writing(refuse_backward(out, *tensors.values(), out).detach(), *values)
            return out
        result = self._returning(*values)
        # Several results are quantised bytes, which have no gradient to miss.
        return result if keeps_history or isinstance(result, tuple) else refuse_backward(result, *tensors.values())
