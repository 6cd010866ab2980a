"""The one engine that pairs files: scans with their labels, and predictions with the true masks.

Each file's name is read as a pattern: a piece that names its case, and a rest that says what kind of file it is, such
as t1 or liver. The engine tries each place where the case may stand, and keeps the one under which most cases pair.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from segpilot.datasets.cases import Part
from segpilot.datasets.discovery.channels import is_sequence
from segpilot.datasets.discovery.names import RARER_LABEL_WORDS, Name, Words

_BIDS_DATA_TYPES = {"anat", "dwi", "func", "perf"}  # BIDS spreads one case's files over these folders
_CHANNEL_NUMBER = re.compile(r"00\d\d")  # nnU-Net's

CaseKey = tuple[Part | None, Words]


@dataclass
class Group:
    """The files of one case, each under the words that tell its kind."""

    case: Words
    images: dict[Words, Name] = field(default_factory=dict)
    labels: dict[Words, Name] = field(default_factory=dict)
    further_masks: list[Name] = field(default_factory=list)  # beside a label that is named exactly like the case
    rivals: list[tuple[Name, Name]] = field(default_factory=list)  # two files of one kind. The first was taken

    @property
    def names(self) -> list[Name]:
        return [*self.images.values(), *self.labels.values()]


class _File(NamedTuple):
    """A name as the engine sees it. A folder that both sides have tells the case, and any other the file's kind."""

    name: Name
    is_label: bool
    case_folders: Words
    kind_folders: Words
    words: Words  # of the case's folders, and of the file


class _Match(NamedTuple):
    file: _File
    rest: Words  # the words around its case's


def pair(images: Sequence[Name], labels: Sequence[Name], loosely: bool = False) -> list[Group]:
    """The cases that have an image and a label. The time that it takes is linear in the number of files.

    Args:
        images: The scans, or the predictions.
        labels: The masks.
        loosely: Also pairs names that share no more than a number. That is for proposing patterns to the user.
    """
    scans, masks = _files(images, labels, False, loosely), _files(labels, images, True, loosely)
    best: dict[CaseKey, list[_Match]] = {}
    for keys in _places_of_the_case(scans, masks, loosely):
        cases = _read([*scans, *masks], keys, loosely)
        best = max(best, cases, key=_merit)
        if len(best) == len(masks):
            break
    return _as_groups(best)


def _merit(cases: dict[CaseKey, list[_Match]]) -> tuple[int, int, int]:
    """The most cases, then the longest names for them, then the most files."""
    return len(cases), sum(len(words) for _, words in cases), sum(map(len, cases.values()))


def _files(names: Sequence[Name], others: Sequence[Name], is_label: bool, loosely: bool) -> list[_File]:
    def split(words: Words) -> Words:
        return tuple(re.findall(r"\d+|[^\W\d_]+", " ".join(words))) if loosely else words

    shared = {word for name in others for word in split(name.folder)} - _BIDS_DATA_TYPES
    shared |= {word for name in others for word in split(name.file) if not is_sequence(word)}
    files = []
    for name in names:
        own = tuple(word for word in split(name.file) if word not in RARER_LABEL_WORDS)
        case_folders: Words = ()
        kind_folders: Words = ()
        for folder in map(split, name.folders):
            if set(folder) <= set(own):  # as in case7/case7_t1
                continue
            if set(folder) <= shared:
                case_folders += folder
            else:
                kind_folders += folder
        files.append(_File(name, is_label, case_folders, kind_folders, case_folders + own))
    return files


def _places_of_the_case(scans: list[_File], masks: list[_File], loosely: bool) -> Iterator[set[CaseKey]]:
    """The cases that there would be, for each place where the names may have their case. The most usual comes first."""
    yield {(file.name.part, file.words) for file in masks}  # c7_t1 and t1/c7 go with the label c7
    places: list[Callable[[_File], Words]] = [
        lambda file: file.words,  # c7_liver goes with the image c7
        lambda file: file.words[:-1],  # c7_ct goes with c7_liver
        lambda file: _up_to_last_identifier(file.words),  # c7_t1_post and c7_flair go with c7_liver
        lambda file: file.case_folders,  # c7/ct goes with c7/masks/liver
    ]
    if loosely:
        places.append(lambda file: file.words[-1:])
        places.append(lambda file: tuple(filter(str.isdigit, file.words))[-1:])
        places.append(lambda file: tuple(filter(str.isdigit, file.words))[:1])
    for place in places:
        yield {(file.name.part, place(file)) for file in scans}


def _up_to_last_identifier(words: Words) -> Words:
    if words and _CHANNEL_NUMBER.fullmatch(words[-1]):
        return words[:-1]
    while words and not _is_identifier(words[-1]):
        words = words[:-1]
    return words


def _is_identifier(word: str) -> bool:
    return any(map(str.isdigit, word)) and not is_sequence(word)


def _read(files: list[_File], keys: set[CaseKey], loosely: bool) -> dict[CaseKey, list[_Match]]:
    """Each file goes to the longest of the cases that its words contain. Returns the cases that pair plausibly."""
    lengths = sorted({len(words) for _, words in keys} - {0}, reverse=True)
    cases: dict[CaseKey, list[_Match]] = defaultdict(list)
    for file in files:
        # The case's folders are part of its name, so only words of the file itself can come before that.
        starts = range(1 if file.case_folders and not loosely else len(file.words))
        for start, stop in ((start, start + length) for length in lengths for start in starts):
            key = file.name.part, file.words[start:stop]
            if stop <= len(file.words) and key in keys:
                rest = file.words[:start] + file.words[stop:]
                cases[key].append(_Match(file, tuple(word for word in rest if not (loosely and _is_serial(word)))))
                break

    cases = {key: matches for key, matches in cases.items() if _has_both_sides(matches)}
    if not loosely and 2 * sum(map(_stops_short, cases.values())) > len(cases):
        return {}
    pattern = _Pattern(cases, loosely)
    plausible = {}
    for key, matches in cases.items():
        usual = pattern.usual_among(matches, key[1])
        if _has_both_sides(usual):
            plausible[key] = [match for match in matches if match in usual or _may_join(match)]
    return plausible


def _is_serial(word: str) -> bool:
    return word.isdigit() and len(word) > 4


def _has_both_sides(matches: Iterable[_Match]) -> bool:
    return len({match.file.is_label for match in matches}) == 2


def _stops_short(matches: list[_Match]) -> bool:
    """Whether an image's name and a label's go on alike, as c7_left and c7_left_seg do after c7."""
    following = {(match.file.is_label, match.rest[0]) for match in matches if match.rest}
    return any((not is_label, word) in following for is_label, word in following)


class _Pattern:
    """What the cases' files have in common. A rest that no other case has is rather a piece of another case's name."""

    def __init__(self, cases: dict[CaseKey, list[_Match]], loosely: bool) -> None:
        self.is_one_case = len(cases) == 1
        self.loosely = loosely
        self.cases_with_rest: Counter[tuple[bool, Words]] = Counter()
        self.cases_with_folders: Counter[tuple[bool, Words]] = Counter()
        for matches in cases.values():
            self.cases_with_rest.update({(file.is_label, rest) for file, rest in matches})
            self.cases_with_folders.update({(file.is_label, file.kind_folders) for file, _ in matches})

    def usual_among(self, matches: list[_Match], case: Words) -> set[_Match]:
        """Those of a case's files that fit the pattern well enough to make it a case."""
        files_on_side = Counter(match.file.is_label for match in matches)
        return {match for match in matches if self._fits(match, case, files_on_side[match.file.is_label] == 1)}

    def _fits(self, match: _Match, case: Words, is_alone: bool) -> bool:
        file, rest = match
        folders_recur = self.cases_with_folders[file.is_label, file.kind_folders] > 1
        if file.kind_folders and not folders_recur and not self.is_one_case:
            return False
        if not file.is_label and not self.loosely and any(map(_numbers_a_scan, rest)):
            return False
        if self.cases_with_rest[file.is_label, rest] > 1:
            return True
        if is_alone and case == file.case_folders:  # the only scan or label in a case's folder may have any name
            return True
        is_a_channel = all(is_sequence(word) or _CHANNEL_NUMBER.fullmatch(word) for word in rest)
        if not file.is_label and is_a_channel:
            return True
        return (file.is_label or is_alone) and not any(map(_is_identifier, rest))


def _numbers_a_scan(word: str) -> bool:
    """p7_2 is another scan than p7, and no channel of it."""
    return word.isdigit() and not _CHANNEL_NUMBER.fullmatch(word)


def _may_join(match: _Match) -> bool:
    """Whether a file of a rare kind, such as a structure that only this case has, belongs to a case that has paired."""
    if not match.file.is_label:
        return not match.file.kind_folders and not any(map(_is_identifier, match.rest))
    return not any(map(_is_identifier, match.file.kind_folders))


def _as_groups(cases: dict[CaseKey, list[_Match]]) -> list[Group]:
    groups = {key: Group(key[1]) for key in cases}
    for is_label in (False, True):
        side = [(key, match) for key, matches in cases.items() for match in matches if match.file.is_label == is_label]
        for (key, match), kind in zip(side, _kinds(side), strict=True):
            files = groups[key].labels if is_label else groups[key].images
            if files.setdefault(kind, match.file.name) != match.file.name:
                groups[key].rivals.append((files[kind], match.file.name))
    for group in groups.values():
        if () in group.labels:
            group.further_masks = [name for kind, name in group.labels.items() if kind]
            group.labels = {(): group.labels[()]}
    return list(groups.values())


def _kinds(side: list[tuple[CaseKey, _Match]]) -> list[Words]:
    """The rests of the files' names. Where these don't tell them apart, as in T1/c7 and T2/c7, their folders do."""
    rests = [match.rest for _, match in side]
    if all(rests) and len({(key, match.rest) for key, match in side}) == len(side):
        return rests
    folders = [match.file.kind_folders for _, match in side]
    common = set.intersection(*map(set, folders)) if len(set(folders)) > 1 else set()
    return [(*(word for word in own if word not in common), *rest) for own, rest in zip(folders, rests, strict=True)]
