"""From the values of the whole data set to the likeliest way of making them classes."""

import statistics
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from segpilot.config import Config
from segpilot.config.resolver import value_span
from segpilot.data.labels import LabelMap
from segpilot.errors import listed
from segpilot.preflight.findings import Cure

_NOT_ANNOTATED = (-100, -1, 99, 255, 999, 32767, 65535)  # what people write for it
Voxels = Mapping[int, int]


def noisy_peak(voxels: Voxels) -> int | None:
    """The foreground's value, if this is a mask of two values that lossy compression has smeared."""
    top = next((top for top in (255, 65535) if 0.85 * top <= max(voxels) <= 1.15 * top), None)
    if top is None or len(voxels) < 6:
        return None
    near_top = sum(count for value, count in voxels.items() if value > 0.85 * top)
    between = sum(count for value, count in voxels.items() if 0.15 * top < value <= 0.85 * top)
    spread = sum(value > 0.85 * top for value in voxels) > 2
    return top if spread and between < near_top / 2 else None


def cures(config: Config, labels: Sequence[Voxels], named: Sequence[int] = ()) -> list[Cure]:
    """Likeliest first. `labels` has each file's voxels by source value; `named` are the data set's values."""
    label_map = LabelMap.of(config)
    number_of = {value: label_map.number_of(value) for value in set().union(*labels)}
    files: list[Counter[int]] = []  # by what the present map makes of the values
    for label in labels:
        files.append(Counter())
        for value, count in label.items():
            if (number := number_of[value]) is not None:
                files[-1][number] += count
    total = sum(files, Counter())
    values = sorted(total)

    def cure(assumes: str, classes: int, moves: Mapping[int, int | str]) -> Cure:
        entries = {key: moves.get(to, to) if isinstance(to, int) else to for key, to in config.labels.map.items()}
        spans = [span for key in entries if (span := value_span(key))]
        for value, number in sorted(number_of.items()):
            moved = value if number is None else moves.get(number, value)
            if moved != value and not any(low <= value <= high for low, high in spans):
                entries[value] = moved
        ignored = [key for key, to in entries.items() if to == "ignore" and isinstance(key, int)]
        section: dict[str, Any] = {}
        if len(ignored) == 1 and config.labels.ignore is None and ignored[0] not in config.labels.map:
            section["ignore"] = ignored[0]
            del entries[ignored[0]]
        section |= {"map": entries} if entries != config.labels.map else {}
        fix: dict[str, Any] = {"num_classes": classes} if classes != config.num_classes else {}
        return Cure(assumes, fix | ({"labels": section} if section else {}))

    def ascending(kept: list[int], others: Mapping[int, int | str], assumes: str) -> Cure:
        return cure(assumes, len(kept), {value: rank for rank, value in enumerate(kept)} | dict(others))

    if len(values) < 2:
        return []
    if top := noisy_peak(total):
        ranges = {f"{min(0, values[0])}..{top // 2}": 0, f"{top // 2 + 1}..{max(top, values[-1])}": 1}
        fix = ({"num_classes": 2} if config.num_classes != 2 else {}) | {"labels": {"map": ranges}}
        return [Cure(f"these are masks of 0 and {top}, smeared by lossy compression", fix)]
    found = []
    odd = [value for value in values if value not in range(config.num_classes) or not named]
    strays = [value for value in _strays(files, total) if value in odd and value not in named]
    kept = [value for value in values if value not in strays]
    dropped: dict[int, int | str] = dict.fromkeys(strays, 0)
    slips = f"{listed(strays)} in a few voxels is a slip of the brush" if strays else ""
    marks = [value for value in _marks(kept) if value not in named]
    rest = [value for value in kept if value not in marks]
    if len(kept) == 3 and rest == [0, 1] and marks[0] > 1 and not any(f[1] and f[marks[0]] for f in files):
        assumes = _both(f"some masks were saved as 0/1 and others as 0/{marks[0]}", slips)
        found.append(cure(assumes, 2, {marks[0]: 1} | dropped))
    if marks and len(rest) > 1:
        assumes = _both(f"{listed(marks)} marks voxels that nobody annotated", slips)
        found.append(ascending(rest, dict.fromkeys(marks, "ignore") | dropped, assumes))
    in_order = ascending(kept, dropped, _both(_numbering(kept, config.num_classes), slips))
    starts_low = kept[0] < 0 and total[kept[0]] == max(total.values())  # then that is the background
    found.insert(0 if starts_low or (len(kept) == config.num_classes > 2) else len(found), in_order)
    outside = [value for value in kept if value not in range(config.num_classes)]
    if strays:
        found.append(ascending(values, {}, f"{listed(strays)} is a class of its own"))
    elif len(kept) == 2 and marks and marks[0] > 0:
        found.append(Cure(f"{marks[0]} marks voxels that nobody annotated", {"labels": {"ignore": marks[0]}}))
    elif outside and len(kept) - len(outside) == config.num_classes and len(found) == 1:
        assumes = f"you don't want to segment {listed(outside)}"
        found.append(cure(assumes, config.num_classes, dict.fromkeys(outside, 0)))
    # 256 values are an 8-bit picture, and no list of classes.
    return [cure for cure in found if cure.fix and cure.fix.get("num_classes") not in (1, 256)]


def likely_class_count(labels: Sequence[Voxels]) -> int:
    """Without the strays, and without what probably means "not annotated"."""
    files = [Counter(label) for label in labels]
    total = sum(files, Counter())
    if not total or len(total) == 256 or noisy_peak(total):
        return 2
    kept = total.keys() - _strays(files, total)
    background = max(total, key=lambda value: total[value])
    return max(2, len(kept - ({*_marks(kept)} - {background})))


def _marks(values: Collection[int]) -> list[int]:
    return [value for value in sorted(values) if value in _NOT_ANNOTATED and not {0, value - 1} <= {*values}]


def _strays(files: Sequence[Counter[int]], total: Counter[int]) -> list[int]:
    """Values that hardly any file has, and those hardly at all."""
    background = max(total, key=lambda value: total[value])
    foreground = statistics.median(file.total() - file[background] for file in files)
    rare = [value for value in sorted(total) if sum(value in file for file in files) <= max(1, len(files) // 20)]
    return [value for value in rare if len(files) > 2 and total[value] < min(500, 0.05 * foreground)]


def _numbering(values: list[int], num_classes: int) -> str:
    if values == list(range(len(values))):
        if len(values) == num_classes + 1:
            return "background was not counted"
        return "" if len(values) == num_classes else f"the task has the {len(values)} classes that the masks hold"
    if len(values) == 2:
        return f"these are masks saved as {values[0]}/{values[1]}"
    if values == list(range(values[0], values[-1] + 1)):
        return f"the labels start at {values[0]}, which is the background"
    return f"each of the values {listed(values)} is a class, with {values[0]} as the background"


def _both(first: str, second: str) -> str:
    return ", and ".join(filter(None, (first, second)))
