"""Cases from folders without a list."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from segpilot.datasets.cases import Case, DataFolder, Dataset, LayoutError, Unused
from segpilot.datasets.discovery import masks
from segpilot.datasets.discovery.channels import channel_key, in_channel_order, is_sequence
from segpilot.datasets.discovery.names import RARER_LABEL_WORDS, Name, Words, case_name, shown
from segpilot.datasets.discovery.pairing import Group, pair
from segpilot.datasets.discovery.patterns import pattern_cure, patterns_of
from segpilot.datasets.findings import Cure
from segpilot.formats.readers import READERS, ending, is_picture, stem
from segpilot.formats.stacks import are_surely_stacks
from segpilot.formats.structure_names import structure_key
from segpilot.text import counted, listed

_SETTLE = "To choose other files, give data.images and data.labels."


def read_folders(folder: DataFolder) -> Dataset:
    """Pair the volumes by their names, and work out which are channels and which are structures."""
    dataset = Dataset([], channels_by_name=True)
    volumes = _without_twins(_without_converted_series(folder, dataset), dataset)
    names = [Name.of(path, folder.root) for path in volumes]
    groups = _pair(names, folder, dataset)
    _refuse_rivals(groups, folder)
    if not folder.config.labels.structures:
        groups = _with_approved_masks(groups, dataset)
    channels = _choose_channels(groups, folder, dataset)
    by_structure = _masks_are_structures(groups, folder, dataset)
    dataset.cases = [_case(group, channels, by_structure) for group in groups]
    _report_second_masks(groups, folder, dataset)
    if folder.config.data.stacks is None:
        _ask_about_stacks(dataset)
    return dataset


def propose(folder: DataFolder) -> list[Cure]:
    """Patterns under which the folder's files would pair: one cure for each kind of mask. Empty if none is found."""
    names = [Name.of(path, folder.root) for path in folder.volumes if path != folder.root]
    for loosely in (False, True):
        for images, labels, _ in _sides(names, ()):
            if cures := _pattern_cures(pair(images, labels, loosely), folder):
                return cures
    return []


def _pattern_cures(groups: list[Group], folder: DataFolder) -> list[Cure]:
    image_kinds = Counter(kind for group in groups for kind in group.images)
    usual = {"_".join(kind): kind for kind, count in image_kinds.items() if 2 * count > len(groups)}
    channels = [usual[words] for words in in_channel_order(list(usual), folder.config.data.modality)]
    cases: dict[object, list[Case]] = defaultdict(list)  # by the kind of their label
    for group in groups:
        if channels and set(channels) <= group.images.keys():
            images = tuple(group.images[kind].path for kind in channels)
            spelled = re.search(r"[\W_]*".join(map(re.escape, group.case)), shown(images[0], folder.root), re.I)
            rivals = [(None, second) for first, second in group.rivals if first in group.labels.values()]
            for kind, label in [*group.labels.items(), *rivals]:
                cases[kind].append(Case(spelled[0] if spelled else stem(images[0]), images, label.path))
    cures = []
    for alike in list(cases.values())[: masks.MAX_VERSIONS]:
        if patterns := patterns_of(alike, folder.root):
            example = shown(alike[0].label_files[0], folder.root)
            cures.append(pattern_cure(f"the labels are the files like {example}", patterns[:-1], patterns[-1]))
    return cures


def _without_converted_series(folder: DataFolder, dataset: Dataset) -> list[Path]:
    """DICOM files that lie beside a scan in another format are taken for what it was converted from."""
    if all(map(ending, folder.volumes)):
        return folder.volumes
    scans = [path for path in folder.volumes if ending(path) and not Name.of(path, folder.root).looks_like_mask]
    converted = {scan.parent for scan in scans}
    for path in converted.intersection(folder.volumes):
        dataset.unused.append(Unused(path, "These DICOM files lie beside a scan in another format, which is taken."))
    return [path for path in folder.volumes if path not in converted]


def _without_twins(volumes: list[Path], dataset: Dataset) -> list[Path]:
    """Of c7.nii.gz and c7.mgz in one folder, keep the format that READERS lists first."""
    endings: list[str | None] = [*READERS, None]
    kept: dict[Path, Path] = {}
    for path in sorted(volumes, key=lambda volume: endings.index(ending(volume))):
        twin = kept.setdefault(path.parent / stem(path), path)
        if twin is not path:
            reason = "Each has a twin of the same name in another format, which is taken. Move the outdated one away."
            dataset.unused.append(Unused(path, reason, lost=True, detail=f"{twin.name} is taken"))
    chosen = set(kept.values())
    return [path for path in volumes if path in chosen]


def _pair(names: list[Name], folder: DataFolder, dataset: Dataset) -> list[Group]:
    for images, labels, is_by_voxels in _sides(names, folder.config.labels.structures or ()):
        groups = pair(images, labels)
        if not groups and len(images) == 1 and images[0].path.parent == folder.root:  # the root is one case's folder
            scan, *its_masks = (replace(name, folders=(("root",),)) for name in (*images, *labels))
            groups = pair([scan], its_masks)
        if groups and not is_by_voxels:
            return groups
        # Without a word for the masks, only equal names are enough. Other pairs are proposed as patterns.
        if groups and all(len({name.file for name in group.names}) == 1 for group in groups):
            example = shown(next(iter(groups[0].labels.values())).path, folder.root)
            summary = f"No name says which files are the labels. By their voxels, they are those like {example}."
            dataset.report("layout-guessed", "note", summary, advice=_SETTLE)
            return groups
    return []


def _sides(names: list[Name], structures: Sequence[str]) -> Iterator[tuple[list[Name], list[Name], bool]]:
    """Ways to divide the files into images and labels, the surest first, each with whether the voxels told."""
    wanted = {structure_key(structure) for structure in structures}
    labels = {name for name in names if name.is_label or (wanted and structure_key(stem(name.path)) in wanted)}
    # images/ground_glass_7 is a scan, if labels/ has its label and no other file can be the scan.
    without_scan = {name.words for name in names if name.folder_role == "label"}
    without_scan -= {name.words for name in names if name not in labels}
    for name in names:
        if name.folder_role == "image" and not without_scan.isdisjoint([name.words, name.words[:-1]]):
            labels.discard(name)
    if len(labels) == len(names) and names:
        # A word that every path has, as in liver_segmentation/c7/ct, says nothing. The labels have one more.
        fewest = min(name.label_words for name in names)
        labels = {name for name in names if name.label_words > fewest}
    yield _scans_among(names, labels), [name for name in names if name in labels], False

    labels |= {name for name in names if not RARER_LABEL_WORDS.isdisjoint(name.words)}
    scan_endings = _endings_of_raw_scans(names, labels)
    labels |= {name for name in names if "derivatives" in name.folder and name.file[-1:] not in scan_endings}
    yield _scans_among(names, labels), [name for name in names if name in labels], False

    labels = masks.masks_by_voxels(names)
    yield _scans_among(names, labels), [name for name in names if name in labels], True


def _endings_of_raw_scans(names: list[Name], labels: set[Name]) -> set[Words]:
    """In BIDS, a derivative that ends as a raw scan does is a processed scan, and any other is taken for a mask."""
    scans = [name for name in names if name not in labels]
    return {name.file[-1:] for name in [name for name in scans if "derivatives" not in name.folder] or scans}


def _scans_among(names: list[Name], labels: set[Name]) -> list[Name]:
    """BIDS's processed scans count only where the labels lie beside them, or where there are no raw ones."""
    scans = [name for name in names if name not in labels]
    raw = {name for name in scans if "derivatives" not in name.folder}
    endings = _endings_of_raw_scans(names, labels)
    label_folders = {name.path.parent for name in labels}
    beside_labels = {name for name in scans if name.path.parent in label_folders and name.file[-1:] in endings}
    return [name for name in scans if not raw or name in raw or name in beside_labels]


def _refuse_rivals(groups: list[Group], folder: DataFolder) -> None:
    for first, second in (rivals for group in groups for rivals in group.rivals):
        cause = (
            f"it has the same case name as {first.path}. Move one away, or say which to use with "
            "data.images and data.labels."
        )
        raise LayoutError("file-unreadable", second.path, cause, _pattern_cures(groups, folder))


def _report_second_masks(groups: list[Group], folder: DataFolder, dataset: Dataset) -> None:
    """A further mask beside the label, which marks other voxels than the label does, is a part of the annotation."""
    second_masks = []
    for group, case in zip(groups, dataset.cases, strict=True):
        if case.label and not case.is_among(folder.config.data.exclude):
            beside = [name.path for name in group.further_masks if name.path.parent == case.label.parent]
            second_masks += [mask for mask in beside if masks.lie_apart(mask, case.label)]
    if second_masks:
        summary = (
            "Some cases have a second mask beside their label. The voxels that it marks would train as background."
        )
        advice = (
            "Merge each case's masks into its label, and move the second ones away. If these aren't meant to be "
            "used, give data.images and data.labels."
        )
        dataset.report("layout-guessed", "error", summary, second_masks, advice)


def _ask_about_stacks(dataset: Dataset) -> None:
    stacks = [case.images[0] for case in dataset.cases if case.images[0].is_dir() and is_picture(case.images[0])]
    if stacks and not are_surely_stacks(stacks):
        summary = "Some folders hold numbered pictures, and the pixels don't tell whether these are slices."
        cures = [
            Cure("each folder holds the slices of one scan", {"data": {"stacks": True}}, by_hand=True),
            Cure("each picture is a case of its own", {"data": {"stacks": False}}, by_hand=True),
        ]
        dataset.report("layout-guessed", "error", summary, stacks, cures=cures)


def _with_approved_masks(groups: list[Group], dataset: Dataset) -> list[Group]:
    """Of labels/final and labels/original only the former counts, and so does a label map beside its classes' masks."""
    approved = masks.approved_version(groups)
    if approved is None and (label_map := masks.label_map_among(groups)):
        approved, dataset.value_names = label_map
        classes = list(dict.fromkeys(dataset.value_names.values()))
        dataset.label_map = {value: classes.index(name) + 1 for value, name in dataset.value_names.items()}
    if approved is None:
        return groups
    superseded = {rest for group in groups if approved in group.labels for rest in group.labels if rest != approved}
    word = "_".join(approved)
    kept = []
    for group in groups:
        if approved in group.labels:
            for rest, name in group.labels.items():
                if rest != approved:
                    dataset.unused.append(Unused(name.path, f"Their cases' {word} masks are used instead. {_SETTLE}"))
            kept.append(replace(group, labels={approved: group.labels[approved]}))
        elif any(rest in superseded or masks.is_draft(rest) for rest in group.labels):
            for name in group.names:
                reason = f"The other cases use their {word} masks, and these have none. {_SETTLE}"
                dataset.unused.append(Unused(name.path, reason, lost=True))
        else:
            kept.append(group)
    return kept


def _choose_channels(groups: list[Group], folder: DataFolder, dataset: Dataset) -> list[str]:
    """The words of each channel's file, in order. Empty if a case is one file."""
    counts = Counter("_".join(rest) for group in groups for rest in group.images)
    usual = [words for words, count in counts.items() if count > len(groups) / 2]
    if folder.channels and set(folder.channels) <= counts.keys():
        dataset.channels = list(folder.channels)
    else:
        dataset.channels = in_channel_order(usual, folder.config.data.modality)

    has_several = sum(len(group.images) > 1 for group in groups) > len(groups) / 2
    if has_several and dataset.channels:
        for group in groups:
            for rest, name in group.images.items():
                if "_".join(rest) not in dataset.channels:
                    reason = f"The channels are {listed(dataset.channels)}, and these are further scans. {_SETTLE}"
                    dataset.unused.append(Unused(name.path, reason))
        return dataset.channels

    for group in groups:
        first = group.images[min(group.images)]
        for name in group.images.values():
            if name is not first:
                reason = f"Their cases have several scans and one label, and the first scan by name is used. {_SETTLE}"
                dataset.unused.append(Unused(name.path, reason, lost=True, detail=f"{first.path.name} is used"))
    _report_mixed_sequences(groups, dataset)
    return []


def _report_mixed_sequences(groups: list[Group], dataset: Dataset) -> None:
    examples: dict[str, Path] = {}
    for group in groups:
        rest = min(group.images)
        if is_sequence("".join(rest)):
            examples.setdefault(channel_key("".join(rest)), group.images[rest].path)
    if len(examples) > 1:
        summary = f"The cases' scans are of different kinds, {listed(examples)}, and all are taken for one channel."
        dataset.report("layout-guessed", "warning", summary, examples.values(), _SETTLE)


def _masks_are_structures(groups: list[Group], folder: DataFolder, dataset: Dataset) -> bool:
    """Whether each mask is one structure, as opposed to each case having one label map."""
    wanted = {structure_key(structure) for structure in folder.config.labels.structures or ()}
    kinds = Counter("_".join(rest) for group in groups for rest in group.labels)
    has_several = any(len(group.labels) > 1 for group in groups)
    if wanted:
        return has_several or not wanted.isdisjoint(map(structure_key, kinds))
    if not has_several:
        _report_mixed_labels(groups, dataset)
        return False

    cause = masks.why_not_structures(groups)
    if cause:
        raise LayoutError(
            "layout-ambiguous",
            folder.root,
            f"Its cases have several masks, which look like versions of one label: {cause}. Say which to train on "
            "with data.images and data.labels, or merge each case's masks into one. If each is a structure after all, "
            "list them in labels.structures.",
            _pattern_cures(groups, folder),
        )
    summary = f"Each mask is taken for one structure: {listed(sorted(kinds))}."
    advice = "labels.structures chooses among them, and orders them."
    dataset.report("layout-guessed", "note", summary, advice=advice)
    return True


def _report_mixed_labels(groups: list[Group], dataset: Dataset) -> None:
    """c1_liver and c2_spleen may both hold 1, and mean different things by it."""
    examples: dict[Words, list[Path]] = {}
    for group in groups:
        for rest, name in group.labels.items():
            examples.setdefault(rest, []).append(name.path)
    recurring = [paths[0] for paths in examples.values() if len(paths) > 1]
    if len(recurring) > 1:
        summary = f"The labels are named in {len(recurring)} ways, and a value is taken to mean the same in all."
        advice = f"If that is so, accept this in preflight.accept. {_SETTLE}"
        if all(examples) and len(set(map(masks.without_version, examples))) > 1:
            fix = {"labels": {"structures": sorted(map("_".join, examples))}}
            cure = Cure("each name is a structure", fix, by_hand=True)
            dataset.report("layout-guessed", "error", summary, recurring, advice, [cure])
        else:
            dataset.report("layout-guessed", "warning", summary, recurring, advice)
    elif examples and all(map(masks.is_draft, examples)):
        summary = f"All {counted(len(groups), 'label')} are named like drafts, and no case has a final one."
        advice = "If they are meant to be trained on, accept this in preflight.accept."
        dataset.report("layout-guessed", "warning", summary, recurring, advice)


def _case(group: Group, channels: list[str], by_structure: bool) -> Case:
    rest = min(group.images)
    first = group.images[rest]
    found = {"_".join(words): name.path for words, name in group.images.items()}
    images = [found.get(channel) or _missing_channel(first.path, "_".join(rest), channel) for channel in channels]
    case = Case(case_name([first.path], rest), tuple(images or [first.path]), part=first.part)
    if by_structure:
        structures = {"_".join(words) or stem(name.path): name.path for words, name in group.labels.items()}
        return replace(case, structures=structures)
    return replace(case, label=next(iter(group.labels.values())).path)


def _missing_channel(path: Path, own_channel: str, channel: str) -> Path:
    """The name that a channel's file would have beside `path`, so that it can be reported as missing."""
    start = path.name.lower().rfind(own_channel)
    if not own_channel or start < 0:
        return path.with_name(f"{channel}_{path.name}")
    return path.with_name(path.name[:start] + channel + path.name[start + len(own_channel) :])
