"""For the plugins' subclasses of an engine's config classes, which offer the `Session` each MXFP4 layer."""

from typing import Any, ClassVar, NamedTuple

from .session import Engine, Session


class Offering:
    quantize_input: ClassVar[bool | str | None] = None  # the user's choice, which a plugin sets
    stated: dict[str, Any] = {}  # the checkpoint's config, of which an engine keeps too little
    own_session: Session | None = None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        made = super().from_config(config)  # type: ignore[misc]
        made.stated = config
        return made

    def _engine(self) -> Engine:
        raise NotImplementedError

    @property
    def session(self) -> Session:
        self.own_session = self.own_session or Session(self._engine(), self.quantize_input)
        return self.own_session

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"own_session": None}


class Entry(NamedTuple):
    """A writer's config, cut down to one layer whose entry the engine has found by its own rules."""

    config: dict[str, Any]
    calibrated: bool = False  # the inputs have a stored scale


def of_compressed_tensors(config: dict[str, Any], found: dict[str, Any], transforms: Any) -> Entry:
    """`found` has the QuantizationArgs of the layer's group. `transforms` are those that the engine won't apply."""
    keys = ("weights", "input_activations", "output_activations")
    group = {key: found[key].model_dump(mode="json") for key in keys if found.get(key)} | {"targets": ["Linear"]}
    own = {"quant_method": "compressed-tensors", "config_groups": {"own": group}, "transform_config": transforms}
    return Entry(config=config | own, calibrated=bool((x := found.get("input_activations")) and not x.dynamic))


def of_quark(found: dict[str, Any], algorithms: Any) -> Entry:
    config = {"quant_method": "quark", "global_quant_config": found, "algo_config": algorithms}
    return Entry(config=config, calibrated=bool((x := found.get("input_tensors")) and not x.get("is_dynamic")))
