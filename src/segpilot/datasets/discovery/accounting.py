"""No file vanishes: every volume below data.root is used, or is listed in `Dataset.unused` with the reason."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from segpilot.config import Config
from segpilot.datasets.cases import Case, DataFolder, Dataset, Unused
from segpilot.datasets.discovery.names import Name, Words, part_named_in, words_of
from segpilot.datasets.discovery.pairing import pair
from segpilot.datasets.discovery.tables import CONVERT_MASKS, RUN_LENGTHS, TABLE_ENDINGS
from segpilot.datasets.structures import value_finder
from segpilot.formats.readers import READERS, ending, find_volumes, is_dicom, is_picture, stem, volume_files, walk
from segpilot.guard import holds_a_run
from segpilot.text import listed

_UNLABELLED_FOLDER = re.compile(r"(?i)un_?label|no_?label|unannot|infer|predict|sourcedata|(?<![a-z])new(?![a-z])")
_NO_PARTNER = (
    "An image and its label need the same name, apart from words such as image, label or seg. "
    "For other names, give data.images and data.labels."
)
# Volumes that segpilot can't read. They are known so that none is passed over in silence.
FOREIGN_ENDINGS = (
    *(".nii.bz2", ".nii.zip", ".nii.zst", ".nii.xz", ".nrrd.gz", ".mha.gz"),
    *(".npy", ".npz", ".h5", ".hdf5", ".mat", ".b2nd", ".vtk", ".vti", ".gipl", ".gipl.gz"),
    *(".mnc", ".mnc.gz", ".mrc", ".par", ".brik", ".mif", ".mif.gz", ".am", ".mrb"),
)
_TEXT_ENDINGS = (".json", ".csv", ".tsv", ".txt", ".list", ".lst", ".md", ".xlsx", ".xls", ".ods", ".pkl", ".xml")
_MASK_HOLDERS = (*TABLE_ENDINGS, ".json", ".geojson", ".xml")
_MOST_HOLDERS_OPENED = 50
# Outlines of masks, as COCO, LabelMe, GeoJSON, VIA, CVAT and ASAP write them.
_OUTLINES = re.compile(
    r'"(segmentation|counts|points|coordinates|all_points_x)"\s*:\s*[\[{]|<(polygon|Coordinate|Vertex) '
)


def list_folder(config: Config) -> DataFolder:
    """What lies below data.root. Predictions count only in a folder of labels, where they may have been corrected."""
    root = Path(config.data.root)
    files: list[Path] = []
    ours: dict[Path, list[Path]] = {}
    for folder, found in walk(root, everywhere=True):
        if folder != root and (folder.parent in ours or holds_a_run(folder) or _holds_only_predictions(folder, found)):
            ours[folder] = found
        else:
            files += found
    volumes = find_volumes(root, config.data.stacks)
    volumes = [path for path in volumes if path.parent not in ours or Name.of(path, root).is_label]
    return DataFolder(root, config, volumes, files, [file for found in ours.values() for file in found])


def _holds_only_predictions(folder: Path, files: Sequence[Path]) -> bool:
    """Whether it holds no volume but the masks that `predict` listed in its table."""
    table = folder / "predictions.csv"
    if table not in files or not holds_predictions(folder):
        return False
    listed_cases = table.read_text(encoding="utf-8", errors="replace")
    return all(stem(file).removesuffix(".seg") in listed_cases for file in files if ending(file))


def holds_predictions(folder: Path) -> bool:
    """Whether `predict` has written into this folder."""
    return any(os.path.exists(folder / name) for name in ("colours_slicer.ctbl", "colours_itksnap.txt"))


def foreign_ending(file: Path) -> str | None:
    return next((suffix for suffix in FOREIGN_ENDINGS if file.name.lower().endswith(suffix)), None)


def masks_in_other_forms(files: Sequence[Path]) -> list[str]:
    """A sentence for each kind of table or JSON file that holds masks as numbers, which segpilot doesn't read."""
    holders: dict[str, list[Path]] = {}
    for file in [file for file in files if file.suffix.lower() in _MASK_HOLDERS][:_MOST_HOLDERS_OPENED]:
        with suppress(OSError), file.open("rb") as stream:
            start = stream.read(2**22).decode(errors="replace")
            if file.suffix.lower() in TABLE_ENDINGS and RUN_LENGTHS.search(start):
                holders.setdefault("run lengths (RLE)", []).append(file)
            elif file.suffix.lower() not in TABLE_ENDINGS and _OUTLINES.search(start):
                holders.setdefault("polygons or run lengths (RLE)", []).append(file)
    return [f"The masks in {listed(found, 3)} are {form}. {CONVERT_MASKS}" for form, found in holders.items()]


def is_text(file: Path) -> bool:
    """Whether a file is a list, a table or a note, by its name."""
    return file.suffix.lower() in _TEXT_ENDINGS or file.name.lower().startswith(("readme", "license", "licence"))


def account_for_files(dataset: Dataset, folder: DataFolder) -> None:
    """Complete `dataset.unused`, which so far holds what the layout itself has a reason for."""
    labels = folder.config.labels
    value_of = value_finder(labels)
    used: list[Path] = []
    explained = list(dataset.unused)
    for case in dataset.cases:
        if case.part == "test":
            explained += [Unused(file, "They are the test set, which training never sees.") for file in case.files]
            continue
        used += case.images if case.structures else case.files
        for name, file in case.structures.items():
            if not labels.structures or value_of(name):
                used.append(file)
            else:
                explained.append(Unused(file, "Their structures are not among labels.structures."))

    covered = _Covered(used)
    dataset.unused = []
    for entry in explained:
        if os.path.lexists(entry.path) and not covered.has_spelling(entry.path):
            dataset.unused.append(entry)
            covered.add(entry.path)
    for volume in _volumes_among(folder.written_by_us, covered):
        dataset.unused.append(Unused(volume, "They are uncorrected drafts, predictions or files of a run."))

    leftovers = _volumes_among(folder.files, covered)
    if not any(map(is_picture, used)):
        previews = {file for file in leftovers if is_picture(file)}.difference(folder.volumes)
        dataset.unused += [Unused(file, "They are taken for previews.") for file in sorted(previews)]
        leftovers = [file for file in leftovers if file not in previews]
    if leftovers:
        explainer = _Leftovers(leftovers, dataset, folder)
        dataset.unused += map(explainer.explain, explainer.names)


class _Covered:
    """Volumes that need no further word, known under any spelling of their paths and with all their files."""

    def __init__(self, volumes: Iterable[Path]) -> None:
        self._volumes: list[Path] = []  # whose files haven't been looked up yet, since that is seldom needed
        self._spellings: set[str] = set()
        self._real_files: set[str] = set()
        for volume in volumes:
            self.add(volume)

    def add(self, volume: Path) -> None:
        self._volumes.append(volume)
        if not os.path.isdir(volume):  # a folder may hold other series than the one that is meant
            self._spellings.add(os.path.abspath(volume))

    def has_file(self, file: Path) -> bool:
        while self._volumes:
            files = filter(os.path.exists, volume_files(self._volumes.pop()))
            self._real_files.update(map(os.path.realpath, files))
        return os.path.realpath(file) in self._real_files

    def has_spelling(self, file: Path) -> bool:
        return os.path.abspath(file) in self._spellings


def _volumes_among(files: Sequence[Path], covered: _Covered) -> list[Path]:
    volumes: dict[Path, None] = {}
    for file in files:
        if covered.has_spelling(file) or file.parent in volumes:
            continue
        if ending(file) or foreign_ending(file):
            if not covered.has_file(file):
                volumes[file] = None
                covered.add(file)  # with the .img of a .hdr
        elif not is_text(file) and is_dicom(file) and not covered.has_file(file):
            volumes[file.parent] = None
    return list(volumes)


class _Leftovers:
    """The volumes that no layout has a word for. Their names tell whether they look like lost cases."""

    def __init__(self, volumes: list[Path], dataset: Dataset, folder: DataFolder) -> None:
        self.root = folder.root
        self.is_being_labelled = folder.config.data.drafts is not None
        self.names = [self._name_of(volume) for volume in volumes]
        self.chosen_by = None  # what the user chose the cases with, if they weren't just found
        if folder.config.data.images:
            self.chosen_by = "data.images and data.labels"
        elif dataset.datalist and not dataset.channels_by_name:
            self.chosen_by = dataset.datalist.name

        self.case_words = {tuple(words_of(name)) for name in folder.config.data.exclude}
        self.used_folders: set[Words] = set()
        self.cases_in_folder: dict[Path, set[str]] = {}
        for case in dataset.cases:
            self._learn(case)
        self.in_pairs = self._in_pairs()

    def _name_of(self, volume: Path) -> Name:
        if volume == self.root:
            return Name.of(volume, volume.parent)
        readable = volume
        if not ending(volume) and foreign_ending(volume):
            readable = volume.with_name(volume.name[: -len(foreign_ending(volume) or "")] + ".nii")
        return replace(Name.of(readable, self.root), path=volume)

    def _learn(self, case: Case) -> None:
        self.case_words.add(tuple(words_of(case.name)))
        for file in case.files:
            file = Path(os.path.normpath(file))
            self.cases_in_folder.setdefault(file.parent, set()).add(case.name)
            if case.part != "test" and file.parent != file and file.is_relative_to(self.root):
                self.used_folders.add(self._kind_of_folder(file))
        self.case_words.add(Name.of(Path(case.name), Path()).words)

    def _kind_of_folder(self, file: Path) -> Words:
        """Equal for the folders of different cases, such as sub-01/anat and sub-02/anat."""
        return tuple(re.sub(r"\d+", "#", piece) for piece in file.relative_to(self.root).parts[:-1])

    def _in_pairs(self) -> set[Path]:
        """Those that make a labelled case among themselves."""
        strangers = [name for name in self.names if not self._is_in_a_cases_folder(name)]
        images = [name for name in strangers if not name.looks_like_mask]
        labels = [name for name in strangers if name.looks_like_mask]
        groups = pair(images, labels)
        rivals = [name for group in groups for _, name in group.rivals]
        return {name.path for name in (*rivals, *(name for group in groups for name in group.names))}

    def _is_in_a_cases_folder(self, name: Name) -> bool:
        """Whether it lies in or below a folder that is named after one case."""
        return any(words in self.case_words for words in name.folders if words)

    def _belongs_to_a_case(self, name: Name) -> bool:
        if self._is_in_a_cases_folder(name):
            return True
        starts = [end for end in range(1, len(name.file) + 1) if not "".join(name.file[end : end + 1]).isdigit()]
        if any(name.file[:end] in self.case_words for end in starts):  # as in c7_flair, but not in c7_2
            return True
        own_folder = self.cases_in_folder.get(name.path.parent, ())
        return len(own_folder) == 1 and name.path.parent != self.root and len(self.case_words) > 2

    def explain(self, name: Name) -> Unused:
        folders = name.path.relative_to(self.root).parts[:-1]
        parts = {name.part, *map(part_named_in, folders)}
        is_beside_cases = self._kind_of_folder(name.path) in self.used_folders
        is_paired = name.path in self.in_pairs
        if name.part == "test" or ("test" in parts and not is_beside_cases):
            return Unused(name.path, "They are the test set, which training never sees.")

        if not ending(name.path) and foreign_ending(name.path):
            is_lost = (is_paired or is_beside_cases) and not self._belongs_to_a_case(name)
            return Unused(name.path, f"segpilot reads only {listed(READERS, len(READERS))} and DICOM.", is_lost)
        if is_paired:
            why = f"left out by {self.chosen_by}" if self.chosen_by else "laid out unlike the others"
            return Unused(name.path, f"They look like labelled cases, but are {why}.", lost=True)
        if self._belongs_to_a_case(name):
            return self._explain_further_file(name)

        if self.is_being_labelled and not name.looks_like_mask:
            return Unused(name.path, "They have no label yet.")
        is_set_apart = "validation" in parts or any(map(_UNLABELLED_FOLDER.search, folders)) or bool(self.chosen_by)
        if is_set_apart and not is_beside_cases and not name.looks_like_mask:
            return Unused(name.path, "They have no label, and lie apart from the labelled cases.")
        if self.chosen_by:
            return Unused(name.path, f"They are left out by {self.chosen_by}, and have no partner.", lost=True)
        return Unused(name.path, f"They have no partner. {_NO_PARTNER}", lost=True)

    def _explain_further_file(self, name: Name) -> Unused:
        """A second mask may be the one that the user means, unless the user chose, or it lies deeper than the label."""
        lies_deeper = self._is_in_a_cases_folder(name) and name.path.parent not in self.cases_in_folder
        if name.looks_like_mask and not self.chosen_by and not lies_deeper:
            reason = "They are further masks of cases that have a label. To use them, give data.images and data.labels."
            return Unused(name.path, reason, lost=True)
        return Unused(name.path, "These files belong to cases that already have a scan and a label.")
