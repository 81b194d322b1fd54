"""How a config points at layers: by a name, a class or a pattern."""

import re
from collections import defaultdict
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


class Targets(Generic[Value]):
    """A value for each target. Names are looked up, since a config may list every matrix of a large model."""

    def __init__(self, pairs: Iterable[tuple[Target, Value]] = ()) -> None:
        self._entries: dict[str | None, list[tuple[int, Any, Value]]] = defaultdict(list)  # patterns are under None
        for place, (target, value) in enumerate(pairs):
            self._entries[target if isinstance(target, str) else None].append((place, target, value))

    def find(self, names: Collection[str]) -> list[Value]:
        """For a layer with these names, in the order that the pairs had."""
        own = set(names) - {LINEAR, PACKED}
        found = {place: value for name in names for place, _, value in self._entries.get(name, ())}
        found |= {place: value for place, matches, value in self._entries[None] if any(map(matches, own))}
        return [found[place] for place in sorted(found)]
