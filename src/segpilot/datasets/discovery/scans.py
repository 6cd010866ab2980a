"""Scans without labels, for `predict` and `data.unlabelled`. Whatever is left out is named.

Nothing about a scan's channels is guessed, since a wrong order or another patient's file gives a wrong mask, silently.
pairing.py may guess, because the user reads its table. Here, the files of one scan have equal paths, but for the words
that name their channels.
"""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from segpilot.config import Config
from segpilot.datasets.cases import Case, with_unique_names
from segpilot.datasets.dicom_export import find_dicom_scans
from segpilot.datasets.discovery.accounting import holds_predictions
from segpilot.datasets.discovery.channels import channel_key, channel_namings
from segpilot.datasets.discovery.datalists import read_datalist
from segpilot.datasets.discovery.masks import holds_mask
from segpilot.datasets.discovery.names import Name, Words, case_name, joined
from segpilot.datasets.discovery.patterns import matcher
from segpilot.errors import DataError
from segpilot.formats.readers import find_volumes, is_dicom, is_picture, open_volume, stem, volume_files
from segpilot.text import counted, listed

log = logging.getLogger(__name__)

DATALIST_ENDINGS = (".json", ".csv", ".tsv")
BIDS_FOLDERS = ("anat", "dwi", "perf", "pet")  # BIDS spreads one scan's channels over these
MOST_NAMED = 20  # files in one message
ScanKey = tuple[Path, Words]  # the folder and the words that all files of one scan share


@dataclass
class Scans:
    cases: list[Case] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)  # why each of these can't be predicted, by name
    other_files: list[Path] = field(default_factory=list)  # datalists, the labels in them, and unused sequences

    def files(self) -> list[Path]:
        """All that must not be written to."""
        files = list(self.other_files)
        for case in self.cases:
            for image in case.images:
                files += volume_files(image)
        return files


@dataclass(frozen=True)
class Mark:
    """What a file's name says about it."""

    scan: ScanKey
    channel: int
    case_name: str


MarkReader = Callable[[Path], Mark | None]


def find_scans(
    paths: Sequence[Path],
    config: Config,
    channel_names: Sequence[str] = (),
    skip: Path | None = None,
    stacks: bool | None = None,
) -> Scans:
    """Find the scans among files, below folders, and in the test sections of datalists.

    Args:
        paths: What the user named.
        config: Its `data` section says how many channels a scan has, and what they are called.
        channel_names: The words that marked each channel's file in training.
        skip: The folder for the masks, which is not searched.
        stacks: Whether a folder of numbered pictures is one scan. By default, its name and its pixels decide.

    Example:
        for case in find_scans([Path("new_scans")], config).cases:
            print(case.name, case.images)
    """
    scans = Scans()
    volumes: dict[Path, Path] = {}  # each file once, however often it is named
    searched = []
    for path in paths:
        if path.suffix.lower() in DATALIST_ENDINGS and not path.is_dir():
            _add_datalist(path, config, channel_names, scans)
            continue
        searched.append(path)
        for volume in _scans_below(path, skip, stacks) if path.is_dir() else [path]:
            volumes.setdefault(Path(os.path.abspath(volume)), volume)

    dicom = find_dicom_scans(searched, config.data.modality, config.preprocess.reference_channel or 0)
    for sentence in dicom.skipped:
        log.info("%s", sentence)
    scans.cases += dicom.cases
    scans.refused |= dicom.damaged
    scans.other_files += [file for file in dicom.files if not skip or file.parent.resolve() != skip.resolve()]

    files = [path for path in volumes.values() if not is_dicom(path)]
    _add_files(files + dicom.ungrouped, paths, config, channel_names, scans)
    scans.cases = with_unique_names(_named_as_given(scans.cases, paths))
    return scans


def in_training_order(case: Case, config: Config, channel_names: Sequence[str]) -> Case:
    """The case with its files in the network's order, if their names tell each one's channel. Else as it is."""
    for read_mark in _mark_readers(config, channel_names):
        channels = [mark.channel for file in case.images if (mark := read_mark(file))]
        if sorted(channels) == list(range(len(case.images))):
            images = tuple(case.images[channels.index(channel)] for channel in range(len(channels)))
            if images != case.images:
                log.warning(
                    "%s: by their names, the model's channels are %s, in this order.", case.name, listed(images)
                )
            return replace(case, images=images)
    return case


def _add_datalist(path: Path, config: Config, channel_names: Sequence[str], scans: Scans) -> None:
    cases = read_datalist(path, path.parent, config.data.modality).cases
    test_cases = [Case(case.name, case.images) for case in cases if case.part == "test"]
    scans.cases += [in_training_order(case, config, channel_names) for case in test_cases]
    scans.other_files += [path, *(file for case in cases for file in case.files)]
    if not test_cases:
        log.warning("%s has no test section, so none of its cases is predicted. Name their files instead.", path)
    elif len(test_cases) < len(cases):
        log.info("Of the %d cases in %s, the %d of its test section are predicted.", len(cases), path, len(test_cases))


def _add_files(
    files: list[Path], given: Sequence[Path], config: Config, channel_names: Sequence[str], scans: Scans
) -> None:
    """Put files together into scans, wherever their names mark exactly one file for each channel."""
    count = len(config.data.modality)
    whole = [file for file in files if count > 1 and _has_all_channels(file, count)]
    left_over = sorted(set(files) - set(whole))
    complete = set()
    for read_mark in _mark_readers(config, channel_names):
        found = _complete_scans(left_over, read_mark, count)
        scans.cases += [Case(mark.case_name, images) for mark, images in found.items()]
        complete |= {mark.scan for mark in found}
        left_over = sorted(set(left_over).difference(*found.values()))

    skipped = []
    for file in left_over:
        words = _words(file)
        is_other_sequence = words and not words[-1].isdigit() and _scan_of(file, words[:-1]) in complete
        if count == 1 and (file in given or not is_other_sequence):  # any file can be a scan
            whole.append(file)
        elif is_other_sequence:
            skipped.append(file)
        elif count == 3 and is_picture(file):  # a grey picture for a model of coloured ones
            whole.append(file)
        else:
            endings = listed(channel_namings(config.data.modality, channel_names)[0], most=count)
            expected = f"A scan is one file with all {count} channels, or one file each whose names end in {endings}."
            scans.refused[str(file)] = f"{_why_alone(file)} {expected}"
    scans.cases += [Case(case_name([file]), (file,)) for file in sorted(whole)]
    if skipped:
        log.warning("Skipped what is none of the model's channels: %s.", listed(skipped, MOST_NAMED))
        scans.other_files += skipped


def _has_all_channels(file: Path, count: int) -> bool:
    try:
        volume = open_volume(file)
        return volume.channels > 1 or volume.undeclared_pages == count
    except DataError:
        return False  # said when the file's turn comes


def _why_alone(file: Path) -> str:
    try:
        open_volume(file)
    except DataError as error:
        return f"{error.cause}."
    return "it has one channel, and there isn't exactly one file for each of the others beside it."


def _named_as_given(cases: list[Case], given: Sequence[Path]) -> list[Case]:
    """A lone ct.nii.gz keeps its name. Among others of that name, its folder's is better, which it has already."""
    stems = Counter(stem(case.images[0]) for case in cases)
    given_paths = set(given)
    named = []
    for case in cases:
        file = case.images[0]
        is_given = file in given_paths or file.parent in given_paths
        is_lone = len(case.images) == 1 and stems[stem(file)] == 1 and not is_dicom(file)
        if is_given and is_lone and case.name not in stem(file):
            case = replace(case, name=stem(file))
        named.append(case)
    return named


def _scans_below(folder: Path, skip: Path | None, stacks: bool | None) -> list[Path]:
    found = find_volumes(folder, stacks)
    if skip and folder.resolve() in skip.resolve().parents:
        inside = [path for path in found if skip.resolve() in path.resolve().parents]
        if inside and not holds_predictions(skip):
            log.warning("Skipped what lies in the folder for the masks: %s.", listed(inside, MOST_NAMED))
        found = sorted(set(found) - set(inside))
    masks = [path for path in found if path != folder and not is_dicom(path) and _is_mask(path, folder)]
    if masks:
        log.info("Skipped %s: %s.", counted(len(masks), "mask"), listed(masks, MOST_NAMED))
    return sorted(set(found) - set(masks))


def _is_mask(path: Path, folder: Path) -> bool:
    """A name is only a hint, since a scan may be called ground_glass_1. The voxels decide."""
    if path.parent.name == "probabilities" and holds_predictions(path.parent.parent):
        return True
    is_named_so = Name.of(path, folder).looks_like_mask
    if not is_named_so and not holds_predictions(path.parent):
        return False
    return holds_mask(path, if_unreadable=is_named_so)


def _mark_readers(config: Config, channel_names: Sequence[str]) -> list[MarkReader]:
    data = config.data
    readers: list[MarkReader] = []
    if data.images and len(data.images) > 1:
        readers.append(partial(_mark_by_pattern, patterns=data.images))
    for naming in channel_namings(data.modality, channel_names):
        keys: list[Callable[[str], str]] = [joined]
        if len({channel_key(words) for words in naming}) == len(naming) > 1:
            keys.append(channel_key)
        readers += [partial(_mark_by_words, naming=naming, key=key) for key in keys]
        if len(naming) > 1:
            readers += [partial(_mark_by_folder, naming=naming, key=key) for key in keys]
    return readers


def _complete_scans(paths: Sequence[Path], read_mark: MarkReader, channels: int) -> dict[Mark, tuple[Path, ...]]:
    """The files of each scan that has exactly one for each channel, under the first channel's mark."""
    marks = {path: mark for path in paths if (mark := read_mark(path))}
    files_by_scan: dict[ScanKey, list[Path]] = defaultdict(list)
    for path, mark in marks.items():
        files_by_scan[mark.scan].append(path)

    for path in paths:
        words = _words(path)
        if path not in marks and words and words[-1].isdigit():
            neighbours = files_by_scan.get(_scan_of(path, words[:-1]), [])
            if any(_words(file)[-1:] == ("0000",) for file in neighbours):
                return {}  # the numbers go on beyond the channels, so they may count cases instead

    complete = {}
    for files in files_by_scan.values():
        files.sort(key=lambda file: marks[file].channel)
        if [marks[file].channel for file in files] == list(range(channels)):
            complete[marks[files[0]]] = tuple(files)
    return complete


def _mark_by_words(path: Path, naming: Sequence[str], key: Callable[[str], str]) -> Mark | None:
    """Look for a channel's words in the file's name, as in b1_t1 or t1_b1."""
    channel_of = {key(words): channel for channel, words in enumerate(naming)}
    words = _words(path)
    for stop in range(len(words), 0, -1):
        for start in range(stop):  # the longest first: t2_flair is no t2, and no second flair
            marker = words[start:stop]
            channel = channel_of.get(key("_".join(marker)))
            if channel is None:
                continue
            rest = words[:start] + words[stop:]
            if stop == len(words):
                return Mark(_scan_of(path, rest), channel, case_name([path], marker))
            if len(naming) > 1 and not marker[0].isdigit():  # inside a name, a number is the case's
                return Mark(_scan_of(path, rest), channel, "_".join(rest))
    return None


def _mark_by_folder(path: Path, naming: Sequence[str], key: Callable[[str], str]) -> Mark | None:
    """Look for a folder that is named after a channel, as in t1/b1, t1/b1_t1 or t1/b1/scan."""
    channels = [key(words) for words in naming]
    for folder in path.absolute().parents:
        if key(folder.name) not in channels:
            continue
        channel = channels.index(key(folder.name))
        between = path.absolute().parent.relative_to(folder)
        own = _mark_by_words(path, naming, key) or Mark((folder, _words(path)), channel, case_name([path]))
        if own.channel != channel:
            return None
        return replace(own, scan=(folder.parent / between, own.scan[1]))
    return None


def _mark_by_pattern(path: Path, patterns: Sequence[str]) -> Mark | None:
    """Match a file to the patterns of data.images. Their folders count only if their file names are all alike."""
    file_patterns = [pattern.rpartition("/")[2] for pattern in patterns]
    telling = file_patterns if len(set(file_patterns)) == len(patterns) else patterns
    hits = {}
    for channel, pattern in enumerate(telling):
        if hit := re.fullmatch(f"(?:^|.*/){matcher(pattern).pattern}", path.absolute().as_posix(), re.IGNORECASE):
            hits[channel] = hit
    if not hits:
        return None
    # The most exact pattern wins: a_pet.nii is the PET of a, and not the CT of a_pet.
    channel = min(hits, key=lambda number: len("".join(hits[number].groups())))
    name = hits[channel].groupdict().get("case") or path.absolute().parent.name
    folder = path.absolute().parent
    if len({pattern.rpartition("/")[0] for pattern in patterns}) > 1:  # each channel has a folder of its own
        for _ in range(patterns[channel].removeprefix("./").count("/")):
            folder = folder.parent
    return Mark((folder, tuple(joined(name).split("_"))), channel, name)


def _words(path: Path) -> Words:
    return Name.of(path, path.parent).words


def _scan_of(path: Path, other_words: Words) -> ScanKey:
    folder = path.absolute().parent
    if other_words[:1] == ("sub",) and folder.name in BIDS_FOLDERS:
        folder = folder.parent
    return folder, other_words
