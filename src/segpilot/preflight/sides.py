"""Which classes are each other's mirror image, so that a left-right flip would confuse them."""

import itertools
import re
from collections import defaultdict

import numpy as np

from segpilot.preflight.survey import Survey

_SIDE = re.compile(r"(?<![a-z])(left|right|lt|rt|l|r)(?![a-z])|^(left|right|l|r)")


def sided_pairs(survey: Survey) -> list[tuple[int, int]]:
    return _by_name(survey.config.names) or _by_position(survey)


def _by_name(names: list[str]) -> list[tuple[int, int]]:
    """'left kidney' and 'right kidney', 'kidney_L' and 'kidney_R', or 'lkid' and 'rkid'."""
    sides: dict[str, dict[str, int]] = defaultdict(dict)
    for number, name in enumerate(names):
        for side in _SIDE.finditer(name.lower()):
            sides[name.lower()[: side.start()] + name.lower()[side.end() :]][side[0][0]] = number
    return [(min(pair.values()), max(pair.values())) for pair in sides.values() if len(pair) == 2]


def _by_position(survey: Survey) -> list[tuple[int, int]]:
    """Classes of about one size, level with each other, on either side of the middle."""
    seen: dict[int, list[list[float]]] = defaultdict(list)
    for _, facts in survey.labelled:
        for number, (entry, *_) in survey.classes(facts).items():
            if number:
                seen[number].append([*entry.centre, np.log(entry.voxels)])
    usual = {number: np.median(rows, axis=0).tolist() for number, rows in sorted(seen.items())}
    return [
        (first, second)
        for (first, a), (second, b) in itertools.combinations(usual.items(), 2)
        if abs(a[0] - b[0]) > 0.15
        and abs(a[0] + b[0] - 1) < 0.12
        and max(abs(a[1] - b[1]), abs(a[2] - b[2])) < 0.08
        and abs(a[3] - b[3]) < 0.5
    ]
