"""Which classes are each other's mirror image, so that a left-right flip would confuse them."""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from segpilot.preflight.survey import Survey

_SIDE = re.compile(r"(?<![a-z])(left|right|lt|rt|l|r)(?![a-z])|^(left|right|l|r)")


@dataclass(frozen=True)
class _Place:
    """Where a class usually lies, as shares of the field of view, and how large it is."""

    right: float
    anterior: float
    superior: float
    log_voxels: float


def sided_pairs(survey: Survey) -> list[tuple[int, int]]:
    """The pairs of classes that differ by their side: by their names, or else by where they lie."""
    return _by_name(survey.config.names) or _by_position(survey)


def _by_name(names: list[str]) -> list[tuple[int, int]]:
    """'left kidney' and 'right kidney', 'kidney_L' and 'kidney_R', or 'lkid' and 'rkid'."""
    by_organ: dict[str, dict[str, int]] = defaultdict(dict)
    for number, name in enumerate(map(str.lower, names)):
        for match in _SIDE.finditer(name):
            organ = name[: match.start()] + name[match.end() :]
            side = match.group()[0]
            by_organ[organ][side] = number
    pairs = []
    for by_side in by_organ.values():
        if len(by_side) == 2:
            pairs.append((min(by_side.values()), max(by_side.values())))
    return pairs


def _by_position(survey: Survey) -> list[tuple[int, int]]:
    rows: dict[int, list[list[float]]] = defaultdict(list)
    for _, facts in survey.labelled:
        for number, entries in survey.classes(facts).items():
            if number:
                rows[number].append([*entries[0].centre, np.log(entries[0].voxels)])
    places = {number: _Place(*np.median(rows[number], axis=0)) for number in sorted(rows)}
    pairs = []
    for first, second in itertools.combinations(places, 2):
        if _are_mirror_images(places[first], places[second]):
            pairs.append((first, second))
    return pairs


def _are_mirror_images(first: _Place, second: _Place) -> bool:
    apart = abs(first.right - second.right) > 0.15
    around_the_middle = abs(first.right + second.right - 1) < 0.12
    level = abs(first.anterior - second.anterior) < 0.08 and abs(first.superior - second.superior) < 0.08
    of_one_size = abs(first.log_voxels - second.log_voxels) < 0.5
    return apart and around_the_middle and level and of_one_size
