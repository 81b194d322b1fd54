"""How a config points at layers: by a name, a class or a pattern."""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, Generic, TypeVar

Target = str | Callable[[str], Any]
Value = TypeVar("Value")
REGEX = "re:"
# Every layer goes by the first, and an MXFP4 one by the second too. No pattern matches them.
LINEAR, PACKED = "Linear", "<packed>"


def regex(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"the pattern {pattern!r} is no regular expression: {error}") from None


def by_prefix(target: str) -> Target:
    """compressed-tensors' rule."""
    return regex(target.removeprefix(REGEX)).match if target.startswith(REGEX) else target


def by_glob(target: str) -> Target:
    return regex(fnmatch.translate(target)).match if set(target) & set("*?[") else target


class Targets(Generic[Value]):
    """A value for each target. Names are looked up, since a config may list every matrix of a large model."""

    def __init__(self, pairs: Iterable[tuple[Target, Value]] = ()) -> None:
        self.entries: dict[str | None, list[tuple[int, Any, Value]]] = {}  # patterns are under None
        for place, (target, value) in enumerate(pairs):
            self.entries.setdefault(target if isinstance(target, str) else None, []).append((place, target, value))

    def find(self, names: Collection[str]) -> list[Value]:
        """For a layer with these names, in the order that the pairs had."""
        own = set(names) - {LINEAR, PACKED}
        found = {place: value for name in names for place, _, value in self.entries.get(name, ())}
        found |= {place: value for place, matches, value in self.entries.get(None, ()) if any(map(matches, own))}
        return [found[place] for place in sorted(found)]
