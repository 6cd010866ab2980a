"""Which cases are scans of one patient: by `data.group`, by what the data set declares, or by their names' structure.

A guess from the names keeps cases together in a drawn split, which does no harm as long as enough groups remain.
So the guess looks at how the names are built, and never at what their words mean. Where the names fit two
readings, preflight/rules/patients.py looks at the scans, and asks unless they confirm the guess.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from string import digits

from segpilot.config.schema import Data
from segpilot.datasets.cases import Case
from segpilot.datasets.discovery.names import folded, shown, words_of
from segpilot.errors import ConfigError, DataError
from segpilot.formats.readers import open_volume

Grouping = dict[str, str]  # the patient, by the case's name

ENOUGH_GROUPS = 5  # one for each fold of the usual cross-validation
MOST_PIECES = 8  # only so many words of a name are tried as its patient
MOST_SCANS = 30  # the most that one of a few patients is taken to have. A heart beat may have so many phases
LEAST_KEPT = 0.75  # the share of a grouping's groups that must stay apart when it is joined with an earlier one
_DATE = re.compile(r"(?<![^\W_])((?:19|20)\d\d)([-_.]?)([01]\d)\2([0-3]\d)")  # ISO 8601. No part of it is a patient
_NUMBERED = re.compile(r"[^\W\d_]++\d++")
_BIDS_SUBJECT = re.compile(r"sub-[a-z0-9]+(?=_|$)")


def patient_of(case: Case, data: Data) -> str | None:
    """What `data.group` finds in the case's name or else in its path. Without that key, the case's own patient."""
    if data.group is None:
        return folded(case.patient) if case.patient else None
    paths = [shown(image, Path(data.root)) for image in case.images[:1]]
    for text in (case.name, *paths):
        if found := re.search(data.group, text):
            return folded((found[1] if found.lastindex else found[0]) or case.name)
    raise ConfigError(
        f"data.group: {data.group} finds no patient in the case name {case.name}. It is a regular "
        "expression, such as '^(patient\\d+)_'."
    )


def with_patients(cases: Sequence[Case], data: Data) -> list[Case]:
    """The cases with their patients. One that rests on the names alone is marked as `patient_is_guessed`."""
    known = []
    for case in cases:
        subject = _BIDS_SUBJECT.match(folded(case.name))
        try:
            known.append(replace(case, patient=patient_of(case, data) or (subject[0] if subject else None)))
        except ConfigError:
            if case.is_used_with_label:  # test cases and unlabelled scans may be named otherwise
                raise
            known.append(case)
    if data.group:
        return known
    guessed = _guess([case for case in known if not case.patient], Path(data.root))
    return [
        replace(case, patient=guessed[case.name], patient_is_guessed=True) if case.name in guessed else case
        for case in known
    ]


def other_readings(cases: Sequence[Case], root: Path) -> dict[str, Grouping]:
    """Each folder and each word of the names that could stand for the patient, under the data.group that chooses it."""
    names = {case.name: case.name for case in cases}
    paths = {case.name: shown(case.images[0], root) for case in cases}
    marks = re.escape("".join(sorted({mark for name in names for mark in name if not mark.isalnum()})))
    letters = Counter(word.rstrip(digits) for name in names for word in set(_NUMBERED.findall(name)))
    patterns = [(rf"({word}\d+)", names) for word, _ in letters.most_common(MOST_PIECES)]  # pat7
    for place in range(MOST_PIECES if marks else 0):
        patterns.append((f"^(?:[^{marks}]+[{marks}]+){{{place}}}([^{marks}]+)", names))
    depth = min(path.count("/") for path in paths.values())
    patterns += [(f"^((?:[^/]*/){{{count}}})", paths) for count in range(1, depth + 1)]

    readings = {}
    for pattern, texts in patterns:
        found = {name: re.search(pattern, text) for name, text in texts.items()}
        patients = {name: match[1] for name, match in found.items() if match and not _is_in_a_date(match)}
        if 2 * len(patients) > len(cases) and 1 < _group_count(patients) < len(patients):
            readings[pattern if all(found.values()) else f".*?{pattern}|.+"] = patients
    return readings


def _is_in_a_date(word: re.Match[str]) -> bool:
    return any(date.start() <= word.start(1) < date.end() for date in _DATE.finditer(word.string))


def _guess(cases: Sequence[Case], root: Path) -> Grouping:
    """The widest grouping that leaves enough groups: a patient's slices of two days stay together, too."""
    if not cases:
        return {}
    words = {case.name: _words(case.name) for case in cases}
    are_slices = _is_flat(cases[0])
    by_start = [grouping for grouping in _by_start(cases, words, root) if may_be_patients(grouping, are_slices)]
    groupings = sorted(by_start, key=_group_count, reverse=True)
    held_out = {case.name for case in cases if case.part in ("validation", "test")}  # val_7 isn't train_7's patient
    for found in _by_later_word({name: own for name, own in words.items() if name not in held_out}):
        groupings.append({name: found.get(name, folded(name)) for name in words})
    if not are_slices:  # a start that makes only a few groups, as 2019 and 2020 do, gives way to a later word
        groupings.sort(key=lambda grouping: _with_several_cases(grouping) < ENOUGH_GROUPS)

    chosen: Grouping = {}
    for grouping in groupings:
        joined = _joined(chosen, grouping)
        if _with_several_cases(chosen) >= ENOUGH_GROUPS:  # visits cut across these patients, and would join them all
            fits = _with_several_cases(joined) >= max(2, LEAST_KEPT * _with_several_cases(grouping))
        else:  # it is open which of the two are the patients, so both stay together if enough groups remain
            fits = _group_count(joined) >= min(ENOUGH_GROUPS, _group_count(grouping))
        if fits and _group_count(joined) != _group_count(chosen):
            chosen = joined
    return chosen


def _words(name: str) -> list[str]:
    """The words of a name. A date is one word, and V1P07 is two."""
    words: list[str] = []
    for word in words_of(_DATE.sub(r"\1\3\4", name)):
        words += _NUMBERED.findall(word) if re.fullmatch(f"({_NUMBERED.pattern}){{2,3}}", word) else [word]
    return words


def _is_flat(case: Case) -> bool:
    with suppress(DataError):  # the preflight's scan reports it
        return open_volume(case.images[0]).grid.is_flat
    return False


def _by_start(cases: Sequence[Case], words: Mapping[str, list[str]], root: Path) -> Iterator[Grouping]:
    """Each start of the paths and names, where the patient usually stands."""
    folders = {case.name: Path(shown(case.images[0], root)).parts[:-1] for case in cases}
    for depth in range(min(map(len, folders.values()))):
        yield {name: folded("/".join(parts[: depth + 1])) for name, parts in folders.items()}
    for count in range(1, MOST_PIECES):
        yield {name: "_".join(own[:count]) for name, own in words.items()}  # anna, of anna_before
    for count in range(1, MOST_PIECES):
        up_to_a_number = re.compile(rf"(?:\D*+\d++){{{count}}}|.*")  # p07, of P07_followup and of P07b
        yield {name: up_to_a_number.findall("_".join(own))[0] for name, own in words.items()}


def _by_later_word(words: Mapping[str, list[str]]) -> Iterator[Grouping]:
    """Each other word that takes many values, with few cases for each: p07, of visit2_P07 and of MR_P07_left."""
    whole_names = set(map(tuple, words.values()))  # where there is a P07, the rest of P07_followup is no patient
    for place in (-1, *range(1, MOST_PIECES)):
        found = {
            name: own[place]
            for name, own in words.items()
            if len(own) > max(place, 0) and tuple(own[:place]) not in whole_names and not _DATE.fullmatch(own[place])
        }
        sizes = Counter(found.values())
        if 2 * len(found) > len(words) and len(sizes) >= ENOUGH_GROUPS and 1 < max(sizes.values()) <= len(sizes):
            yield found


def _joined(first: Grouping, second: Grouping) -> Grouping:
    """The groups of `second`, with those joined that one group of `first` reaches into."""
    joined_to: dict[str, str] = {}

    def final(group: str) -> str:
        while group in joined_to:
            group = joined_to[group]
        return group

    reached: dict[str, str] = {}
    for name, group in first.items():
        kept, other = sorted([final(reached.setdefault(group, second[name])), final(second[name])])
        if other != kept:
            joined_to[other] = kept
    return {name: final(group) for name, group in second.items()}


def _group_count(grouping: Grouping) -> int:
    return len(set(grouping.values()))


def _with_several_cases(grouping: Grouping) -> int:
    return sum(size > 1 for size in Counter(grouping.values()).values())


def may_be_patients(grouping: Grouping, are_slices: bool) -> bool:
    """Patients are many, with few scans each. A few large groups are more likely sites, unless the cases are slices."""
    sizes = Counter(grouping.values())
    count, largest = len(sizes), max(sizes.values())
    if largest < 2 or count < 2:
        return False
    if count >= ENOUGH_GROUPS and (are_slices or count >= largest):
        return True
    is_numbered = 2 * sum(any(map(str.isdigit, patient)) for patient in sizes) > count
    if not is_numbered or (largest > 2 and _are_numbered_on(grouping)):  # liver_7 and lung_7, or site3_case60
        return False
    if are_slices and count > 2:
        return True
    return largest <= (MOST_SCANS if count >= ENOUGH_GROUPS else max(count, 3))


def _are_numbered_on(names: Collection[str]) -> bool:
    """Whether the names end in one running number with few gaps. A patient's scans are numbered as the next one's."""
    numbers = {int(found[-1]) for name in names if (found := re.findall(r"\d{1,9}", name))}
    return len(numbers) == len(names) > (max(numbers) - min(numbers)) / 2
