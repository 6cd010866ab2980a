"""The keys in which two configs differ."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from segpilot.config.schema import Config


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


def changes(old: Config, new: Config) -> list[Change]:
    return list(_changes(old.plain(), new.plain(), prefix=""))


def _changes(old: dict[Any, Any], new: dict[Any, Any], prefix: str) -> Iterator[Change]:
    for name in old | new:
        key = f"{prefix}{name}"
        if isinstance(old.get(name), dict) and isinstance(new.get(name), dict):
            yield from _changes(old[name], new[name], f"{key}.")
        elif old.get(name) != new.get(name):
            yield Change(key, old.get(name), new.get(name))
