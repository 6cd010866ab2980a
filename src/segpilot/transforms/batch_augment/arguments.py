"""Checks of the arguments that a config gives to the batch transforms. Each raises a ValueError that names it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, to draw from."""

    low: float
    high: float

    def at(self, share: float) -> float:
        return self.low + share * (self.high - self.low)

    def draw(self, random: np.random.Generator) -> float:
        return self.at(random.random())


def number(name: str, value: Any, lowest: float = -math.inf, highest: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"{name} must be a number, not {value!r}.")
    if value < lowest:
        raise ValueError(f"{name} must be at least {lowest:g}, not {value!r}.")
    if value > highest:
        raise ValueError(f"{name} must be at most {highest:g}, not {value!r}.")
    return float(value)


def pair(name: str, value: Any, lowest: float = -math.inf, highest: float = math.inf) -> Range:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError(f"{name} must be a pair [low, high], not {value!r}.")
    low, high = sorted(number(name, end, lowest, highest) for end in value)
    return Range(low, high)


def around_zero(name: str, value: Any) -> Range:
    """As in MONAI, a single number x stands for [-x, x]."""
    if isinstance(value, list | tuple):
        return pair(name, value)
    size = abs(number(name, value))
    return Range(-size, size)


def for_each_axis(name: str, value: Any) -> list[Range]:
    if value is None:
        return [Range(0, 0)] * 3
    # MONAI takes a single number for the first axis alone, and [-x, x] for the first two. Neither is often meant.
    if not isinstance(value, list | tuple) or len(value) != 3:
        raise ValueError(f"{name} needs three entries, one for each axis, as in [0.2, 0.2, 0]. It is {value!r}.")
    return [around_zero(name, 0 if entry is None else entry) for entry in value]


def axes(name: str, value: Any) -> list[int]:
    given = value if isinstance(value, list | tuple) else [value]
    if not given or not all(type(axis) is int and -3 <= axis < 3 for axis in given):
        raise ValueError(f"{name} must name axes from 0 to 2, not {value!r}.")
    counted_from_zero = [axis % 3 for axis in given]
    if len(set(counted_from_zero)) < len(given):
        raise ValueError(f"{name} names an axis twice: {value!r}.")
    return counted_from_zero


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {value!r}.")
    return value


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return value
