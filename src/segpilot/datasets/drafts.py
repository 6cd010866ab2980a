"""Labelling in rounds: a mask that `predict` wrote into `data.drafts` becomes a label once somebody has corrected it.

A folder of masks keeps a receipt for each, which says what scan the mask belongs to and how it looked at first.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel

from segpilot.config.schema import Data, Labels
from segpilot.datasets.cases import Case, DataFolder, Dataset, Unused, named_apart
from segpilot.datasets.dicom_export import read_export
from segpilot.datasets.discovery.datalists import cases_in_rows
from segpilot.datasets.discovery.names import Name, shown
from segpilot.datasets.patients import with_patients
from segpilot.datasets.reading import open_label, read_named_classes
from segpilot.datasets.table import table_rows
from segpilot.errors import ConfigError, SegpilotError
from segpilot.formats.provenance import HIDDEN_FOLDER, digest_of_bytes, digest_of_voxels, is_uncorrected_prediction
from segpilot.formats.readers import ending, is_dicom, open_grid, open_label_file, volume_files, walk
from segpilot.text import listed

RECEIPTS = Path(HIDDEN_FOLDER, "receipts")


class Draft(BaseModel):
    """A mask as it was predicted. Unlike the record in the mask's header, this outlasts any editor."""

    file_digest: str
    voxel_digest: str
    row: dict[str, str]  # the scan, as in a table of cases
    root: str  # where the row's paths start, as seen from the mask's folder
    class_values: dict[str, int]  # each class's value among those voxels, by its name

    @classmethod
    def of(cls, scan: Case, mask: Path, values: np.ndarray, class_values: dict[str, int]) -> "Draft":
        """`values` have just been written to `mask`. Paths are relative, so that a project can move as a whole."""
        folder = Path(os.path.abspath(mask.parent))
        scan_parents = Path(os.path.abspath(scan.images[0])).parents
        root = next((place for place in (folder, *folder.parents) if place in scan_parents), folder)
        return cls(
            file_digest=digest_of_bytes(mask),
            voxel_digest=digest_of_voxels(values),
            row=table_rows([scan], root)[0],
            root=os.path.relpath(root, folder),
            class_values=class_values,
        )

    @classmethod
    def read(cls, mask: Path) -> Self | None:
        with suppress(OSError, ValueError):
            return cls.model_validate_json(receipt_file(mask).read_bytes())
        return None

    def is_corrected(self, mask: Path) -> bool:
        """Whether any voxel has changed. Saving the mask in a viewer changes its bytes, but is no correction."""
        if digest_of_bytes(mask) == self.file_digest or is_uncorrected_prediction(mask):
            return False
        with suppress(SegpilotError):  # the preflight says what is wrong with the file
            return self.voxel_digest not in map(digest_of_voxels, self._readings(mask))
        return True

    def _readings(self, mask: Path) -> Iterator[np.ndarray]:
        """The voxels as stored, and then on the scan's grid: a viewer may reorder axes, and renumber segments."""
        if not is_dicom(mask):  # it has no voxels without its scan
            yield open_label_file(mask, None).read()
        case = self.as_case(mask)
        grid = open_grid(case.images[0])
        if (classes := read_named_classes(case, list(self.class_values), Labels(), grid)) is not None:
            yield np.take(list(self.class_values.values()), classes)
        yield open_label(case, Labels(), grid).read(grid)

    def as_case(self, mask: Path) -> Case:
        root = Path(os.path.normpath(mask.parent / self.root))
        return cases_in_rows([self.row | {"label": shown(mask, root), "split": "train"}], root)[0]


def receipt_file(mask: Path) -> Path:
    return mask.parent / RECEIPTS / f"{mask.name}.json"


def is_in_drafts(folder: Path, data: Data) -> bool:
    """Whether a folder is `data.drafts`, or lies below it."""
    return data.drafts is not None and folder.resolve().is_relative_to(Path(data.root, data.drafts).resolve())


def without_drafts(folder: DataFolder) -> DataFolder:
    """Hide `data.drafts` from the layouts, which would pair a draft with its scan like any other mask."""
    hidden = {file for file in (*folder.volumes, *folder.files) if is_in_drafts(file.parent, folder.config.data)}
    return replace(
        folder,
        volumes=[volume for volume in folder.volumes if volume not in hidden],
        files=[file for file in folder.files if file not in hidden],
        written_by_us=[*folder.written_by_us, *(file for file in folder.files if file in hidden)],
    )


def _read_drafts(data: Data) -> dict[Path, Draft | None]:
    """Each mask in `data.drafts`, with None for one that `predict` didn't write under that name."""
    if data.drafts is None or not (top := Path(data.root, data.drafts)).is_dir():
        return {}
    files = [file for folder, files in walk(top) if folder.name != "probabilities" for file in files]
    drafts = {file: Draft.read(file) for file in files if ending(file) or is_dicom(file)}
    if drafts and not any(drafts.values()):
        raise ConfigError(
            f"data.drafts: {top} holds {listed(drafts, 3)}, but no record that `predict` wrote them. Name a folder "
            f"that is only for drafts. If you have copied the drafts, copy the hidden folder {HIDDEN_FOLDER} too."
        )
    return drafts


def add_corrected_drafts(dataset: Dataset, data: Data) -> None:
    """Make a training case of each corrected draft, unless its scan has a label already or is held out."""
    drafts = _read_drafts(data)
    known = {scan_of(case) for case in dataset.cases} if drafts else set()
    added: dict[frozenset[str], Case] = {}
    for mask, draft in drafts.items():
        if draft is None:
            reason = "They lie among the drafts, but `predict` didn't write them. Save a corrected mask over its draft."
            dataset.unused.append(Unused(mask, reason, lost=True))
            continue
        if not draft.is_corrected(mask):
            continue
        case = draft.as_case(mask)
        scan = scan_of(case)
        if scan in known or _is_held_out(case, data):
            reason = "They are corrected drafts, but their scans have a label already, or are held out."
            dataset.unused.append(Unused(mask, reason, lost=True))
        elif scan in added:
            summary = f"{case.name} has two corrected drafts."
            dataset.report("file-unpaired", "error", summary, [*added[scan].label_files, mask], "Keep only one.")
        else:
            added[scan] = case
    new = named_apart(list(added.values()), dataset.cases, "corrected_")
    dataset.cases += _with_declared_patients(new, dataset.cases, data)


def _with_declared_patients(new: list[Case], known: list[Case], data: Data) -> list[Case]:
    """Where the data set names its patients, a draft needs its patient's name too, or a leak would go unnoticed.

    A DICOM series has its PatientID. Another scan gets the patient of the known case that its name pairs it with.
    """
    if not new or data.group or not any(case.patient for case in known):
        return new
    by_names_alone = with_patients([replace(case, patient=None) for case in (*known, *new)], data)
    group_of = {case.name: case.group for case in by_names_alone}
    declared = {group_of[case.name]: case.patient for case in known if case.patient}
    named = []
    for case in new:
        if series := read_export(volume_files(case.images[0])).series:
            case = replace(case, patient=series[0].patient)
        elif patient := declared.get(group_of[case.name]):
            case = replace(case, patient=patient, patient_is_guessed=True)
        named.append(case)
    return named


def _is_held_out(scan: Case, data: Data) -> bool:
    """Whether the scan lies in a folder such as test/ or imagesTs/, where it may have no label, and so be no case."""
    image, root = (Path(os.path.abspath(path)) for path in (scan.images[0], data.root))
    return root in image.parents and Name.of(image, root).part in ("validation", "test")


def has_uncorrected_draft(case: Case, data: Data) -> bool:
    """Whether the case's label is a draft whose correction was undone. The table of cases still has its row."""
    if case.label is None or not is_in_drafts(case.label.parent, data) or not case.label.is_file():
        return False
    draft = Draft.read(case.label)
    return draft is not None and not draft.is_corrected(case.label)


def scan_of(case: Case) -> frozenset[str]:
    """Equal for two cases that have the same image files, under any spelling of their paths."""
    return frozenset(os.path.realpath(file) for image in case.images for file in volume_files(image))
