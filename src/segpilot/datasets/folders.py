"""Cases from folders without a list. Files are paired by the words in their names, never by position."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from segpilot.datasets.cases import Case, Dataset, Part
from segpilot.datasets.names import Name, case_name, folded, in_channel_order, joined
from segpilot.errors import DataError
from segpilot.formats.readers import find_volumes, open_volume, stem

Words = tuple[str, ...]


@dataclass
class Group:
    """The files of one case, each under the words that set it apart from the others."""

    images: dict[Words, Name] = field(default_factory=dict)
    labels: dict[Words, Name] = field(default_factory=dict)


def read_folders(root: Path, modality: Sequence[str], structures: Sequence[str] | None) -> Dataset:
    wanted = {folded(structure) for structure in structures or ()}
    names = [Name.of(path, root) for path in find_volumes(root)]
    names = [replace(name, is_label=True) if folded(stem(name.path)) in wanted else name for name in names]
    groups, alone = pair([n for n in names if not n.is_label], [n for n in names if n.is_label])
    by_structure = any(len(group.labels) > 1 for group in groups) or any(
        "_".join(rest) in wanted for group in groups for rest in group.labels
    )
    several = Counter(len(group.images) > 1 for group in groups)[True] > len(groups) / 2
    seen = Counter("_".join(rest) for group in groups for rest in group.images)
    channels = in_channel_order([name for name, count in seen.items() if count > len(groups) / 2], modality)
    cases = [_case(group, channels if several else [], by_structure) for group in groups]
    used = {image for case in cases for image in case.images}
    spare = [n.path for g in groups if not several for n in g.images.values() if n.path not in used]
    return Dataset(cases, unpaired=[name.path for name in alone if name.part != "test"] + spare, channels=channels)


def pair(images: list[Name], labels: list[Name]) -> tuple[list[Group], list[Name]]:
    """The groups that have both an image and a label, and the files that are in none."""
    groups: dict[tuple[Part | None, Words], Group] = defaultdict(Group)
    for label in labels:
        _add(groups[label.part, label.words].labels, (), label)
    for image in images:  # case7_t1 or t1/case7 belongs to the label case7
        keys = ((key, rest) for key, rest in _shortened(image) if key in groups and groups[key].labels)
        key, rest = next(keys, ((image.part, image.words), ()))
        _add(groups[key].images, rest, image)
    for group in [group for group in groups.values() if not group.images]:  # case7_liver to the image case7
        label = group.labels[()]
        for key, rest in _shortened(label):
            if key in groups and groups[key].images and () not in groups[key].labels:
                _add(groups[key].labels, rest, group.labels.pop(()))
                break
    alone = [n for g in groups.values() if not (g.images and g.labels) for n in (g.images | g.labels).values()]
    folders: dict[tuple[Part | None, Words], Group] = defaultdict(Group)
    label_set = set(labels)
    for name in alone:  # case7/ct and case7/segmentations/liver share only their folder
        if name.folder:
            group = folders[name.part, name.folder]
            _add(group.labels if name in label_set else group.images, name.words[len(name.folder) :], name)
    in_folders = [g for g in folders.values() if not any(w.isdigit() for rest in g.images for w in rest)]
    paired = [group for group in (*groups.values(), *in_folders) if group.images and group.labels]
    taken = {name for group in paired for name in (*group.images.values(), *group.labels.values())}
    return paired, [name for name in alone if name not in taken]


def _shortened(name: Name) -> Iterator[tuple[tuple[Part | None, Words], Words]]:
    """The name's words, then ever fewer of them from either end, each with what was cut off."""
    yield (name.part, name.words), ()
    for length in range(len(name.words) - 1, 0, -1):
        head, tail = name.words[:-length], name.words[length:]
        # A number tells cases apart, unless it is nnU-Net's for a channel.
        if not any(word.isdigit() and not (len(word) == 4 and word.startswith("00")) for word in tail):
            yield (name.part, name.words[:length]), tail
        if not any(word.isdigit() for word in head):
            yield (name.part, name.words[-length:]), head


def _add(files: dict[Words, Name], rest: Words, name: Name) -> None:
    if rest in files:
        raise DataError(
            "file-unreadable",
            name.path,
            f"it has the same case name as {files[rest].path}. Move one away, or say which to use with "
            "data.images and data.labels.",
        )
    files[rest] = name


def _case(group: Group, channels: list[str], by_structure: bool) -> Case:
    rest, first = min(group.images.items(), key=lambda entry: entry[0])
    found = {"_".join(words): name.path for words, name in group.images.items()}
    # A channel that this case lacks gets the name that it would have, and is reported as missing.
    images = [found.get(channel) or _sibling(first.path, "_".join(rest), channel) for channel in channels]
    name = case_name([first.path], rest)
    if by_structure:
        masks = {"_".join(words) or stem(label.path): label.path for words, label in group.labels.items()}
        return Case(name, tuple(images or [first.path]), structures=masks, part=first.part)
    return Case(name, tuple(images or [first.path]), next(iter(group.labels.values())).path, part=first.part)


def _sibling(path: Path, own: str, channel: str) -> Path:
    start = path.name.lower().rfind(own) if own else -1
    if start < 0:
        return path.with_name(f"{channel}_{path.name}")
    return path.with_name(path.name[:start] + channel + path.name[start + len(own) :])


def unlabelled_cases(paths: Sequence[Path], namings: Sequence[Sequence[str]]) -> list[Case]:
    """Scans without labels. Files are one case's channels only if one of the `namings` marks them so.

    A naming has the words of each channel, as in ('t1', 'flair') for b1_t1 and b1_flair, or t1/b1 and flair/b1.
    """
    cases, left = [], [path for path in paths if not _has_channels(path)]
    whole = sorted(set(paths) - set(left))
    for naming in namings:
        groups: dict[object, dict[int, Path]] = defaultdict(dict)
        keys = {path: _channel_of(path, naming) for path in left}
        for path, (key, channel) in keys.items():
            if channel is not None:
                groups[key].setdefault(channel, path)
        complete = {key: files for key, files in groups.items() if len(files) == len(naming)}
        if naming[0] == "0000" and any(key in complete and channel is None for key, channel in keys.values()):
            continue  # case_0000 and case_0001 are numbered cases, unless there are two channels
        for files in complete.values():
            images = tuple(files[channel] for channel in range(len(naming)))
            cases.append(Case(case_name(images[:1], naming[0].split("_")), images))
        taken = {image for case in cases for image in case.images}
        # What remains of a complete case is a sequence that training didn't use.
        left = [
            p for p, (key, channel) in keys.items() if p not in taken and (channel is not None or key not in complete)
        ]
    return cases + [Case(case_name([path]), (path,)) for path in sorted([*whole, *left])]


def _channel_of(path: Path, naming: Sequence[str]) -> tuple[object, int | None]:
    """What a file's name shares with the rest of its case, and which channel it is."""
    folder, name = path.absolute().parent, "_" + "_".join(Name.of(path, path.parent).words)
    for channel, words in sorted(enumerate(naming), key=lambda entry: -len(entry[1])):
        if name.endswith(f"_{words}"):
            return (folder, name.removesuffix(f"_{words}")), channel
        if joined(folder.name) == words and len(naming) > 1:
            return (folder.parent, name), channel
    return (folder, name.rpartition("_")[0]), None


def _has_channels(path: Path) -> bool:
    try:
        return open_volume(path).channels > 1
    except DataError:
        return False
