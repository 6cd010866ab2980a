"""From the values of the whole data set to the likeliest way of making them classes."""

import statistics
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from segpilot.config import Config
from segpilot.config.resolver import value_span
from segpilot.preflight.findings import Cure
from segpilot.text import listed
from segpilot.volumes.labels import LabelMap

_NOT_ANNOTATED = (-100, -1, 99, 255, 999, 32767, 65535)  # what people write for it
Voxels = Mapping[int, int]
Moves = Mapping[int, int | str]  # a number, to its class or to "ignore"


def noisy_peak(voxels: Voxels) -> int | None:
    """The foreground's value, if this is a mask of two values that lossy compression has smeared."""
    top = next((top for top in (255, 65535) if 0.85 * top <= max(voxels) <= 1.15 * top), None)
    if top is None or len(voxels) < 6:
        return None
    near_top = sum(count for value, count in voxels.items() if value > 0.85 * top)
    between = sum(count for value, count in voxels.items() if 0.15 * top < value <= 0.85 * top)
    spread = sum(value > 0.85 * top for value in voxels) > 2
    return top if spread and between < near_top / 2 else None


def cures(config: Config, labels: Sequence[Voxels], named: Collection[int] = ()) -> list[Cure]:
    """Likeliest first. `labels` has each file's voxels by source value; `named` are the data set's values."""
    numbers = _Numbers(config, labels)
    files, total, classes = numbers.files, numbers.total, config.num_classes
    if len(total) < 2:
        return []
    if top := noisy_peak(total):
        ranges = {f"{min(0, *total)}..{top // 2}": 0, f"{top // 2 + 1}..{max(top, *total)}": 1}
        fix = ({"num_classes": 2} if classes != 2 else {}) | {"labels": {"map": ranges}}
        return [Cure(f"these are masks of 0 and {top}, smeared by lossy compression", fix)]

    strays = [value for value in _strays(files, total) if value not in named]
    kept = [value for value in _background_first(total) if value not in strays]
    marks = [value for value in _marks(total) if value in kept and value not in named]
    outside = [value for value in kept if value not in range(classes)]
    dropped: Moves = dict.fromkeys(strays, 0)
    slips = f"{listed(strays)} in a few voxels is a slip of the brush" if strays else ""

    found = []
    if len(outside) == 1 and len(kept) == classes + 1 and (twin := _twin(outside[0], files, classes)):
        assumes = _both(f"some masks have {outside[0]} where the others have {twin}", slips)
        found.append(numbers.cure(assumes, classes, {outside[0]: twin, **dropped}))
    if marks and len(kept) - len(marks) > 1:
        assumes = _both(f"{listed(marks)} marks voxels that nobody annotated", slips)
        rest = [value for value in kept if value not in marks]
        found.append(numbers.in_order(assumes, rest, {**dict.fromkeys(marks, "ignore"), **dropped}))
    in_order = numbers.in_order(_both(_numbering(kept, classes), slips), kept, dropped)
    found.insert(0 if len(kept) == classes else len(found), in_order)
    if strays:
        found.append(numbers.in_order(f"{listed(strays)} is a class of its own", _background_first(total), {}))
    elif len(kept) == 2 and marks:
        found.append(Cure(f"{marks[0]} marks voxels that nobody annotated", {"labels": {"ignore": marks[0]}}))
    elif outside and len(kept) - len(outside) == classes and len(found) == 1:
        found.append(numbers.cure(f"you don't want to segment {listed(outside)}", classes, dict.fromkeys(outside, 0)))
    # 256 values are an 8-bit picture, and no list of classes.
    return [cure for cure in found if cure.fix and cure.fix.get("num_classes") not in (1, 256)]


class _Numbers:
    """What the present map makes of the source values, and configs that move those numbers on."""

    def __init__(self, config: Config, labels: Sequence[Voxels]) -> None:
        self._config, label_map = config, LabelMap.of(config)
        self._number_of = {value: label_map.number_of(value) for value in sorted(set().union(*labels))}
        self.files: list[Counter[int]] = [Counter() for _ in labels]
        for label, file in zip(labels, self.files, strict=True):
            for value, count in label.items():
                if (number := self._number_of[value]) is not None:
                    file[number] += count
        self.total = sum(self.files, Counter[int]())

    def in_order(self, assumes: str, kept: list[int], others: Moves) -> Cure:
        cure = self.cure(assumes, len(kept), {**{number: rank for rank, number in enumerate(kept)}, **others})
        names = self._config.class_names
        if names and kept[0] == 0 and len(kept) < len(names) and all(0 <= number < len(names) for number in kept):
            cure.fix["class_names"] = [names[number] for number in kept]
        return cure

    def cure(self, assumes: str, classes: int, moves: Moves) -> Cure:
        labels = self._config.labels
        entries = {
            key: moves.get(to, to) if isinstance(to, int) else to
            for key, to in labels.map.items()
            if to == "ignore" or to in self.total  # else it names a class that is going
        }
        spans = [span for key in entries if (span := value_span(key))]
        for value, number in self._number_of.items():
            moved = number if number is None else moves.get(number, number)
            needed = moved != number if labels.others is not None else moved != value
            if moved is not None and needed and not any(low <= value <= high for low, high in spans):
                entries[value] = moved
        ignored = [key for key, to in entries.items() if to == "ignore" and key not in labels.map]
        section: dict[str, Any] = {}
        if len(ignored) == 1 and labels.ignore is None:
            section["ignore"] = ignored[0]
            del entries[ignored[0]]
        section |= {"map": entries} if entries != labels.map else {}
        fix: dict[str, Any] = {"num_classes": classes} if classes != self._config.num_classes else {}
        return Cure(assumes, fix | ({"labels": section} if section else {}))


def likely_class_count(labels: Sequence[Voxels]) -> int:
    """Without the strays, and without what probably means "not annotated"."""
    files = [Counter(label) for label in labels]
    total = sum(files, Counter[int]())
    if not total or len(total) == 256 or noisy_peak(total):
        return 2
    return max(2, len(total.keys() - _strays(files, total) - {*_marks(total)}))


def _background_first(total: Counter[int]) -> list[int]:
    """Ascending, unless there is no 0 and another value than the lowest fills most of the volumes."""
    commonest, voxels = total.most_common(1)[0]
    return sorted(total, key=lambda value: (0 in total or value != commonest or 2 * voxels < total.total(), value))


def _marks(total: Counter[int]) -> list[int]:
    """The values that probably mean "not annotated"."""
    background = _background_first(total)[0]
    if background < 0 and background != total.most_common(1)[0][0]:
        background = 0
    marks = [v for v in sorted(total) if v in _NOT_ANNOTATED and v != background and not {0, v - 1} <= total.keys()]
    rest = total.keys() - marks
    grey_levels = max(rest, default=0) > 10 * len(rest)  # as in 0, 128, 255
    return [value for value in marks if value < 0 or not grey_levels]


def _strays(files: Sequence[Counter[int]], total: Counter[int]) -> list[int]:
    """Values that hardly any file has, and those hardly at all."""
    background = total.most_common(1)[0][0]
    tiny = min(500, 0.05 * statistics.median(file.total() - file[background] for file in files))
    holders = Counter(value for file in files for value in file)
    seldom = [v for v in sorted(total) if holders[v] <= max(1, len(files) // (2 if total[v] < 20 else 20))]
    return [value for value in seldom if len(files) > 2 and total[value] < tiny]


def _twin(value: int, files: Sequence[Counter[int]], classes: int) -> int | None:
    """The class that `value` stands in for: no file has both, and nearly all have one of them."""
    for number in range(1, classes):
        held = [bool(file[value]) + bool(file[number]) for file in files]
        if 2 not in held and sum(held) >= 0.8 * len(files):
            return number
    return None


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
