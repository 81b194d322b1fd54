"""What the plugin does for one model: which layers it takes, in which mode, and their warm-up."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

import mxfp4_gemm as mx

from . import VARIABLE

Options = dict[str, Any]  # `matmul`'s
_log = logging.getLogger("vllm.mxfp4_gemm")  # under vLLM's logger, which has the handlers
_HAS_RUN_ON = (9, 0)  # the one kind of GPU on which the kernels have been tested
_LABELS = {False: "weight-only", "fp8": "W4A8", True: "W4A4"}
_OTHER_ARITHMETIC = "the config asks for arithmetic that the kernels don't have"


class Engine(NamedTuple):
    """What matters of vLLM's settings."""

    dtype: torch.dtype
    max_tokens: int  # in one step
    batch_invariant: bool
    keeps_graphs: bool  # compiled or captured ones, in which a weight's kind is a constant
    compile_factors: dict[str, Any]  # its cache of compiled graphs is keyed by these too
    objection: str | None  # to taking any layer


def _families(names: list[str]) -> str:
    """Without the numbers of the layers."""
    return ", ".join(dict.fromkeys(re.sub(r"^.*\.\d+\.", "", name) for name in names))


def refuse_garbage(config: dict[str, Any], name: str) -> None:
    """Raises for what no product makes right, such as a rotation or faulty scales. vLLM's kernels would fail too."""
    mx.read_config(config, name, quantize_input=False)


class Session:
    def __init__(self, engine: Engine, quantize_input: bool | str | None) -> None:
        """`quantize_input` is the user's choice for every layer, or None to follow the checkpoint's config."""
        self.engine, self._quantize_input = engine, quantize_input
        self._warm, self._announced = set[Hashable](), False
        self._first_kinds: dict[str, Hashable] = {}
        self._taken: dict[str, list[str]] = defaultdict(list)
        self._declined: dict[str, set[str]] = defaultdict(set)  # the families of layers, by reason
        self._factors = engine.compile_factors.setdefault("mxfp4_gemm", {"version": mx.__version__})

    @property
    def reasons(self) -> list[str]:
        """Why layers have stayed with vLLM."""
        return list(self._declined)

    def _decline(self, name: str, reason: str, detail: str = "") -> None:
        if (family := _families([name])) not in self._declined[reason]:
            self._declined[reason].add(family)
            _log.warning("mxfp4-gemm leaves %s, and layers like it, to vLLM: %s%s", name, reason, detail)

    def take(self, name: str, config: dict[str, Any], objection: str | None, part: str = "") -> Options | None:
        """The options for a layer, or None if it stays with vLLM.

        `config` is a writer's, cut down to that layer, and without the steps that vLLM applies around it.
        """
        refuse_garbage(config, name + part)
        if reason := objection or self.engine.objection:
            self._decline(name, reason)
            return None
        try:
            options = mx.read_config(config, name + part, quantize_input=self._quantize_input)
        except ValueError as error:
            self._decline(name, _OTHER_ARITHMETIC, f" ({error}: set {VARIABLE} to fp8 or weight-only)")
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
            _log.info("mxfp4-gemm %s serves %s", mx.__version__, "; ".join(modes))
        self._factors[name] = str(kind)
        if kind not in self._warm:
            self._warm.add(kind)
            warm_up()

    def graphs_follow(self, name: str, kind: Hashable) -> bool:
        """Whether vLLM's graphs, which have the kernels of a layer's first weights, can run weights of `kind`."""
        return self._first_kinds.setdefault(name, kind) == kind or not self.engine.keeps_graphs


def stale_graphs(name: str) -> RuntimeError:
    return RuntimeError(
        f"the new weights of {name} have unusual scales, or the old ones had, so they need other kernels than "
        "those in vLLM's graphs. Start a new engine with them, or reload under enforce_eager"
    )


def warn_of_no_layers(model: str, reason: str) -> None:
    _log.warning("%s is set, but mxfp4-gemm serves no layer of %s: %s", VARIABLE, model, reason)
