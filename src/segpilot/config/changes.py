"""The keys in which two configs differ, and those that a stored run keeps."""

import logging
from dataclasses import dataclass
from typing import Any

from segpilot.config.schema import Config
from segpilot.migrations import OLD_DEFAULTS

log = logging.getLogger(__name__)

_WHOLE_KEYS = ("model", "loss", "optimizer", "regions")  # mappings that are one value, and no section


@dataclass(frozen=True)
class Change:
    key: str  # with dots, as in "train.steps"
    old: Any
    new: Any

    def is_under(self, *keys: str) -> bool:
        """Whether this is one of `keys`, or lies below one."""
        return any(f"{self.key}.".startswith(f"{key}.") for key in keys)

    def __str__(self) -> str:
        return f"{self.key}: was {self.old}, and is now {self.new}"


def flattened(content: dict[Any, Any], fully: bool = False) -> dict[str, Any]:
    """A config by the keys of the manual: {"labels": {"map": m}} as {"labels.map": m}. `fully` flattens m too."""
    flat: dict[str, Any] = {}
    for key, value in content.items():
        if isinstance(value, dict) and (fully or key not in _WHOLE_KEYS):
            inner = flattened(value, fully) if fully else value
            flat |= {f"{key}.{name}": item for name, item in inner.items()}
        else:
            flat[str(key)] = value
    return flat


def changes(old: Config, new: Config) -> list[Change]:
    before, after = flattened(old.plain(), fully=True), flattened(new.plain(), fully=True)
    return [Change(key, before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)]


def as_begun(config: Config, before: Config) -> Config:
    """Where `config` leaves a key to a default that the run's config `before` didn't have, the run's value holds."""
    keys = [key for key in OLD_DEFAULTS if key[0] != "loss"]
    if before.train.weights:  # these may have come from the weights
        keys += [("preprocess", "window"), ("model", "downsample")]
    if before.inference.choose_postprocessing and config.inference.choose_postprocessing:
        keys += [("inference", "keep_pieces"), ("inference", "min_component_ml")]
    for name, key in keys:
        section, stored = getattr(config, name), getattr(before, name)
        if hasattr(stored, key) and key not in _given_keys(config, name):
            config = config.model_copy(update={name: section.model_copy(update={key: getattr(stored, key)})})
    if config.loss != before.loss and "loss" not in config.model_fields_set:
        log.info("The run keeps the loss that it began with, %s.", before.loss.name)
        config = config.model_copy(update={"loss": before.loss})
    return config


def _given_keys(config: Config, section: str) -> set[str]:
    return getattr(config, section).model_fields_set if section in config.model_fields_set else set()
