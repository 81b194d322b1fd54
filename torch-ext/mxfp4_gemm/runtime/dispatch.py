"""Makes a function a torch op, and chooses on each call between that op and calling the function itself."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._ops import add_op_namespace_prefix
from ..formats.prepared import WeightInfo
from ..spec import checks
from ..spec.options import Options
from . import compat, prepare
from .gradients import needs_gradient, refuse_backward

Tensor = torch.Tensor
_PLAIN = (Tensor, torch.nn.Parameter)
# An op takes no tuple.
_FROM_LIST: dict[str, Callable[[Any], Any]] = {
    "facts": WeightInfo._make,
    "down_facts": WeightInfo._make,
    "config": tuple,
}


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether to skip torch's dispatcher. It costs more host time than a launch, but tracers and autograd need it."""
    if compat.is_traced():
        return False
    tracked = compat.in_forward_mode()
    for tensor in tensors:
        if tensor is not None:
            if type(tensor) not in _PLAIN or tensor.is_meta or tensor.is_neg():
                return False
            tracked = tracked or tensor.requires_grad
    return not (tracked and needs_gradient(tensors))


def _parameters(schema: str) -> tuple[str, ...]:
    return tuple(re.findall(r" (\w+)(?:,|\) ->)", schema))


class _TracedInfo(checks.Info):
    @property
    def extent(self) -> int:
        """Where data decides a size this can't be known, and asking would end the checks early."""
        return 0 if any(isinstance(size, torch.SymInt) for size in self.shape) else super().extent


def _example(sizes: Iterable[Any]) -> tuple[int, ...]:
    return tuple(map(compat.example_size, sizes))


def _check_traced(describe: Callable[..., prepare.Call], options: Options, named: dict[str, Tensor | None]) -> None:
    """A real call's checks, for tensors without data. They see the sizes of this one call, so they add no guard."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode  # imports sympy, which is slow

    views: dict[str, checks.Info | None] = dict.fromkeys(list(inspect.signature(describe).parameters)[1:])
    for key, tensor in zip(views, named.values(), strict=False):
        if tensor is not None:
            shape, strides = _example(tensor.shape), _example(tensor.stride())
            views[key] = _TracedInfo(
                shape=shape, strides=strides, dtype=tensor.dtype, device=tensor.device, misalignment=0
            )
    options = options._replace(
        **{name: restore(_example(getattr(options, name))) for name, restore in _FROM_LIST.items()}
    )
    # The checks end at the first that only the data can decide. Devices are compared even then.
    with contextlib.suppress(GuardOnDataDependentSymNode):
        prepare.check(describe, options, views)
    checks.same_device({name: tensor.device for name, tensor in named.items() if tensor is not None})


class Op:
    """One function under two torch ops: `name` returns its result, and `name_out`, if any, writes its first argument.

    A torch op can't do both. A parameter of their schemas is a field of `Options`, or else a tensor. `run` takes the
    options, the tensors in the order of `schema`, and then the output, if there is one. `fake` takes the same without
    the output, and returns an empty result. `describe` is what `run` checks its arguments with, and takes them in the
    same order. Both ops' fakes call it; an op without one checks in `fake`. `absent` names last tensors that those
    three take and this op's schemas don't, so they are None.
    """

    def __init__(
        self,
        name: str,
        *,
        schema: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        describe: Callable[..., prepare.Call] | None = None,
        out_schema: str = "",
        absent: tuple[str, ...] = (),
    ) -> None:
        self._run, self._differentiable = run, False
        self._names, self._out_names = _parameters(schema), _parameters(out_schema)
        self._tensor_names = tuple(name for name in self._names if name not in Options._fields) + absent

        def returning(*values: Any) -> Any:
            return run(*self._unflatten(values))

        def with_output(out: Tensor, *values: Any) -> tuple[Any, ...]:
            return *self._arguments(dict(zip(self._out_names[1:], values, strict=True), dtype=out.dtype)), out

        def writing(*values: Any) -> None:
            run(*with_output(*values))

        def checked(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            if describe:
                names = (*self._tensor_names, *self._out_names[:1])
                _check_traced(describe, arguments[0], dict(zip(names, arguments[1:], strict=False)))
            return arguments

        def fake_writing(*values: Any) -> None:
            checked(with_output(*values))

        self.functional = torch.library.custom_op(
            add_op_namespace_prefix(name), returning, mutates_args=(), schema=schema
        )
        self.functional.register_fake(lambda *values: fake(*checked(self._unflatten(values))))
        if out_schema:
            self.out = torch.library.custom_op(
                add_op_namespace_prefix(f"{name}_out"), writing, mutates_args=self._out_names[:1], schema=out_schema
            )
            self.out.register_fake(fake_writing)

    def register_autograd(self, backward: Callable[..., tuple[Any, ...]], save: Callable[..., None]) -> None:
        """Gives the op that returns its result a gradient. Otherwise backward through it raises.

        `save` takes the context, the options and the tensors. `backward` returns the gradients of the first arguments.
        """

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
            save(ctx, *self._unflatten(inputs))

        def padded(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
            gradients = backward(ctx, gradient)
            return *gradients, *[None] * (len(self._names) - len(gradients))

        self.functional.register_autograd(padded, setup_context=setup_context)
        self._differentiable = True

    def _unflatten(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """The torch op's arguments as the options and then the tensors."""
        return self._arguments(dict(zip(self._names, values, strict=True)))

    def _arguments(self, values: dict[str, Any]) -> tuple[Any, ...]:
        tensors = [values.pop(name, None) for name in self._tensor_names]
        lists = {name: restore(values[name]) for name, restore in _FROM_LIST.items() if name in values}
        return Options(**values | lists), *tensors

    def _flatten(self, names: tuple[str, ...], options: Options, tensors: tuple[Any, ...], detach: bool) -> list[Any]:
        values = []
        for name in names:
            if name in self._tensor_names:
                tensor = tensors[self._tensor_names.index(name)]
                values.append(tensor.detach() if detach and tensor is not None else tensor)
            else:
                values.append(list(getattr(options, name)) if name in _FROM_LIST else getattr(options, name))
        return values

    def __call__(self, options: Options, *tensors: Tensor | None, out: Tensor | None = None) -> Any:
        if is_eager(*tensors, out):
            if out is None:
                return self._run(options, *tensors)
            result = self._run(options, *tensors, out)
            torch.autograd.graph.increment_version(out)
            return result
        for name, tensor in zip(self._tensor_names, tensors, strict=True):
            checks.optional_tensor(name, tensor)  # a module's buffers come here unchecked
        if out is not None:
            refuse_backward(out, *tensors, out)
            self.out(out.detach(), *self._flatten(self._out_names[1:], options, tensors, detach=True))
            return out
        needs_gradient(tensors)  # raises on a forward-mode tangent, which the op would drop
        result = self.functional(*self._flatten(self._names, options, tensors, detach=not self._differentiable))
        # Several results are quantised bytes, which have no gradient to miss.
        return result if self._differentiable or isinstance(result, tuple) else refuse_backward(result, *tensors)
