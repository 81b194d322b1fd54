"""What the plugins for vLLM and SGLang share. Nothing here imports an engine, and this file imports no torch."""

import contextlib
import os
import pkgutil
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import NamedTuple

# Each value's `quantize_input`. None follows the checkpoint's config.
_MODES: dict[str, bool | str | None] = {
    **dict.fromkeys(("1", "true", "yes", "on")),
    "fp8": "fp8",
    "weight-only": False,
}
_OFF = ("", "0", "false", "no", "off")


class Plugin(NamedTuple):
    engine: str  # in lower case it is the name of the engine's package
    tested: str  # the releases that the tests run

    @property
    def variable(self) -> str:
        return f"MXFP4_GEMM_{self.engine.upper()}"

    @property
    def _value(self) -> str:
        return os.environ.get(self.variable, "").strip().lower()

    @property
    def is_on(self) -> bool:
        return self._value not in _OFF

    def quantize_input(self) -> bool | str | None:
        """The user's choice for every layer, or None to follow the checkpoint's config."""
        if self._value not in _MODES:
            raise ValueError(f"{self.variable} is {os.environ[self.variable]!r}; expected 1, fp8, weight-only or 0")
        return _MODES[self._value]

    def misfit(self, fault: object) -> RuntimeError:
        """For a release of the engine whose internals are not as the plugin knows them."""
        return RuntimeError(
            f"mxfp4-gemm's plugin can't work with {self.engine} {metadata.version(self.engine.lower())}: {fault}. "
            f"It is tested with {self.tested}. Install that or a newer mxfp4-gemm, or unset {self.variable}"
        )

    @contextlib.contextmanager
    def looking_for_names(self) -> Iterator[None]:
        try:
            yield
        except (ImportError, AttributeError) as error:
            raise self.misfit(error) from error


def require(names: Mapping[str, str]) -> None:
    """Raises unless each "module" or "module:Class" has its names, which spaces part.

    It is for names whose loss would show late or never: methods that a plugin overrides, and what only a reload calls.
    """
    for path, attributes in names.items():
        owner = pkgutil.resolve_name(path)
        for name in attributes.split():
            getattr(owner, name)
