"""Repeats a plan whose kernels are compiled, without Triton's dispatch and without a tensor for each scratch buffer.

That saves most of a call's host time. `compat.launcher_call` says where it can be done. The plan is written out as one
straight Python function, because filling in its launches' arguments in loops takes as long as a launch.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ..formats.sizes import round_up
from ..spec.plan import RECORDS, Buffer, Pointer
from ..spec.problem import Tensors
from ..spec.rows import Rows
from . import compat

# Beside the addresses, these are known only at the call. They are variables of the function.
STREAM, TENSORS = Pointer("stream"), Pointer("tensors")
_ALIGNMENT = 512  # of torch's own allocations
_SOURCE = """
def repeat(tensors, m, stream):
    scratch = {size} and allocate({size}, stream)
    try:
        {calls}
    finally:
        if scratch:
            free(scratch)
"""

Step = tuple[Callable[..., None], tuple[Any, ...]]  # a function and its arguments, which may hold pointers in tuples
Repeat = Callable[[Tensors, int, int], None]


def repeater(steps: Sequence[Step], scratch: Sequence[Buffer]) -> Repeat:
    """A function that runs the steps on the current device. Its scratch is sized for the largest M of the class."""
    known = {pointer.name: pointer.name for pointer in (STREAM, TENSORS)}
    size = 0
    for buffer in scratch:
        known[buffer.name] = f"scratch + {size}"
        size += round_up(buffer.nbytes, _ALIGNMENT)
    scope: dict[str, Any] = {"allocate": compat.allocate, "free": compat.free}

    def expression(value: Any) -> str:
        if type(value) is Pointer:
            return known.get(value.name, f"tensors[{value.name!r}].data_ptr()")
        if type(value) is Rows:
            return f"{expression(value.at)}(m)"
        if type(value) is compat.Computed:
            return expression(value.function) + expression(value.arguments)
        if type(value) in (tuple, *RECORDS):
            return f"({''.join(expression(item) + ', ' for item in value)})"
        if value is None or type(value) in (bool, int):  # Python folds these, and tuples of them
            return repr(value)
        scope[name := f"constant_{len(scope)}"] = value
        return name

    calls = "; ".join(expression(function) + expression(arguments) for function, arguments in steps)
    exec(_SOURCE.format(size=size, calls=calls), scope)
    return scope.pop("repeat")
