"""What a plugin does for one model: which layers it takes, in which mode, and their warm-up."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from typing import Any, ClassVar, NamedTuple

import torch

import mxfp4_gemm as mx

from . import Plugin

Options = dict[str, Any]  # `matmul`'s
_HAS_RUN_ON = (9, 0)  # the one kind of GPU on which the kernels have been tested
_LABELS = {False: "weight-only", "fp8": "W4A8", True: "W4A4"}
_OTHER_ARITHMETIC = "the config asks for arithmetic that the kernels don't have"


class Engine(NamedTuple):
    """What matters of an engine's settings."""

    plugin: Plugin
    dtype: torch.dtype
    max_tokens: int  # in one step
    batch_invariant: bool
    keeps_graphs: bool  # compiled or captured ones, in which a weight's kind is a constant
    compile_factors: dict[str, Any]  # its cache of compiled graphs is keyed by these too
    objection: str | None  # to taking any layer


def _log(plugin: Plugin) -> logging.Logger:
    """Under the engine's logger, which has the handlers."""
    return logging.getLogger(f"{plugin.engine.lower()}.mxfp4_gemm")


def first(objections: dict[str, Any]) -> str | None:
    return next((text for text, holds in objections.items() if holds), None)


def _families(names: list[str]) -> str:
    """Without the numbers of the layers."""
    return ", ".join(dict.fromkeys(re.sub(r"^.*\.\d+\.", "", name) for name in names))


def refuse_garbage(config: dict[str, Any], name: str) -> None:
    """Raises for what no product makes right, such as a rotation or faulty scales. The engine would fail too."""
    mx.read_config(config, name, quantize_input=False)


class Session:
    # While this is a list, warm-ups join it. An engine that compiles its model after loading then does so beside us.
    postponed: ClassVar[list[Callable[[], None]] | None] = None

    def __init__(self, engine: Engine, quantize_input: bool | str | None) -> None:
        """`quantize_input` is the user's choice for every layer, or None to follow the checkpoint's config."""
        self.engine, self._quantize_input = engine, quantize_input
        self._warm, self._announced = set[Hashable](), False
        self.log = _log(engine.plugin)
        self._first_kinds: dict[str, Hashable] = {}
        self._taken: dict[str, list[str]] = defaultdict(list)
        self._declined: dict[str, set[str]] = defaultdict(set)  # the families of layers, by reason
        self._factors = engine.compile_factors.setdefault("mxfp4_gemm", {"version": mx.__version__})

    @property
    def reasons(self) -> list[str]:
        """Why layers have stayed with the engine."""
        return list(self._declined)

    def _decline(self, name: str, reason: str, detail: str = "") -> None:
        if (family := _families([name])) not in self._declined[reason]:
            self._declined[reason].add(family)
            engine = self.engine.plugin.engine
            self.log.warning("mxfp4-gemm leaves %s, and layers like it, to %s: %s%s", name, engine, reason, detail)

    def take(self, name: str, config: dict[str, Any], objection: str | None, part: str = "") -> Options | None:
        """The options for a layer, or None if it stays with the engine.

        `config` is a writer's, cut down to that layer, and without the steps that the engine applies around it.
        """
        refuse_garbage(config, name + part)
        if reason := objection or self.engine.objection:
            self._decline(name, reason)
            return None
        try:
            options = mx.read_config(config, name + part, quantize_input=self._quantize_input)
        except ValueError as error:
            self._decline(
                name, _OTHER_ARITHMETIC, f" ({error}: set {self.engine.plugin.variable} to fp8 or weight-only)"
            )
            return None
        rounding = options["input_rounding"]
        self._taken[_LABELS[options["quantize_input"]] + f" ({rounding})" * (rounding != "even")].append(name)
        return options | {"batch_invariant": self.engine.batch_invariant}

    def loaded(self, name: str, kind: Hashable, warm_up: Callable[[], None]) -> None:
        """A layer has its weights. By then the whole model is built. Layers of one `kind` share their kernels."""
        if not self._announced:
            self._announced = True
            if torch.cuda.is_available() and (torch.version.hip or torch.cuda.get_device_capability() != _HAS_RUN_ON):
                mx.self_check()
            modes = (f"{len(names)} layers as {mode} ({_families(names)})" for mode, names in self._taken.items())
            self.log.info("mxfp4-gemm %s serves %s", mx.__version__, "; ".join(modes))
        self._factors[name] = str(kind)
        if kind not in self._warm:
            self._warm.add(kind)
            if Session.postponed is None:
                warm_up()
            else:
                Session.postponed.append(warm_up)

    @staticmethod
    def stop_postponing() -> None:
        warm_ups, Session.postponed = Session.postponed or [], None
        for warm_up in warm_ups:
            warm_up()

    def graphs_follow(self, name: str, kind: Hashable) -> bool:
        """Whether the engine's graphs, which have the kernels of a layer's first weights, can run weights of `kind`."""
        return self._first_kinds.setdefault(name, kind) == kind or not self.engine.keeps_graphs


def stale_graphs(name: str) -> RuntimeError:
    return RuntimeError(
        f"the new weights of {name} have unusual scales, or the old ones had, so they need other kernels than "
        "those in the engine's graphs. Start a new engine with them, or reload in one that keeps no graphs"
    )


def warn_of_no_layers(plugin: Plugin, model: str, method: str | None, read: Collection[str], config: Any) -> None:
    """`method` is the checkpoint's quant_method, `read` are the plugin's, and `config` is the engine's object."""
    declined = getattr(config, "own_session", None)
    reason = first(
        {
            "its config has no quantization_config": method is None,
            f"its quant_method is {method!r}, and the plugin reads only {', '.join(read)}": method not in read,
            "; ".join(declined.reasons if declined else ()): declined and declined.reasons,
            "its config gives no linear layer or experts MXFP4 weights": True,
        }
    )
    _log(plugin).warning("%s is set, but mxfp4-gemm serves no layer of %s: %s", plugin.variable, model, reason)
