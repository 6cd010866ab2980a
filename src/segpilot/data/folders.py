"""Cases from folders without a list. Files are paired by the words in their names, never by position."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from segpilot.data.cases import Case, Dataset, Part
from segpilot.data.formats import find_volumes, open_volume, stem
from segpilot.data.names import Name, case_name, folded, in_channel_order
from segpilot.errors import DataError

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
    cases += unlabelled_cases([n.path for n in alone if n.part == "test" and not n.is_label], modality)
    return Dataset(cases, unpaired=[name.path for name in alone if name.part != "test"] + spare)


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


def _has_channels(path: Path) -> bool:
    try:
        return open_volume(path).channels > 1
    except DataError:
        return False


def unlabelled_cases(paths: Sequence[Path], modality: Sequence[str]) -> list[Case]:
    """Scans that have no label to pair with. With several channels, a name's last word is the channel."""
    groups: dict[tuple[Path, Words], dict[str, Path]] = defaultdict(dict)
    for path in paths:
        *words, last = Name.of(path, path.parent).words or ("",)
        own = len(modality) == 1 or last in groups.get((path.parent, tuple(words)), {})
        own = own or (last.isdigit() and not last.startswith("000")) or _has_channels(path)
        groups[(path, ()) if own else (path.parent, tuple(words))][last] = path
    numbered = all(stem(path).endswith("_0000") for path in paths)
    cases = []
    for files in groups.values():
        images = tuple(files[channel] for channel in in_channel_order(list(files), modality))
        cases.append(Case(case_name(images, ["0000"] if numbered else []), images, part="test"))
    return cases
