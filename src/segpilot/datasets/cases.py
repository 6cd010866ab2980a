"""A case and a data set, as every layout gives them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from segpilot.config import Config
from segpilot.datasets.findings import Cure, Finding, Severity, affected
from segpilot.errors import DataError

if TYPE_CHECKING:
    from segpilot.datasets.corrections import TableUpdate

MAX_CASES = 100_000
Part = Literal["training", "validation", "test", "unlabelled"]
PART_WORDS: dict[str, Part] = {
    "train": "training",
    "training": "training",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
}


@dataclass(frozen=True)
class Case:
    """One scan, and its label if it has one.

    Args:
        name: Unique within the data set. Masks and scores go by it.
        images: One file per channel, or one file with all channels.
        label: A label map.
        structures: Instead of a label map, one mask per structure, by the structure's name.
        part: Where the data set itself puts the case, if it says. `splits.split` sets it for every case.
        patient: Cases of one patient stay on one side of the split.
        annotated: The classes that the label annotates, by name or number. None means all.
        fold: The fold in which the case validates. None if it trains in every fold.
        columns: The values of `data.columns` and `train.case_weights`: a number, a list of numbers, or text.
        reference: Which of `images` the label was drawn on, if the files say so.
        patient_is_guessed: Only the structure of the names suggests the patient.
        cells: What a table or a datalist says about the case, by title, as it is written there.

    Example:
        Case("p7", (Path("images/p7.nii.gz"),), Path("labels/p7.nii.gz"))
    """

    name: str
    images: tuple[Path, ...]
    label: Path | None = None
    structures: dict[str, Path] = field(default_factory=dict)
    part: Part | None = None
    patient: str | None = None
    annotated: tuple[str, ...] | None = None
    fold: int | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    reference: int | None = None
    patient_is_guessed: bool = field(default=False, compare=False)
    cells: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def group(self) -> str:
        """What a drawn split keeps together: the patient, or else the case by itself."""
        return self.patient or self.name

    @property
    def is_used_with_label(self) -> bool:
        """Whether it trains or validates."""
        return self.part not in ("test", "unlabelled")

    @property
    def label_files(self) -> list[Path]:
        if self.label:
            return [self.label]
        return list(self.structures.values())

    @property
    def files(self) -> list[Path]:
        return [*self.images, *self.label_files]

    def is_among(self, names: Iterable[str]) -> bool:
        """Whether a config's list of cases has this one, or says 'all'."""
        return any(name.casefold() in ("all", self.name.casefold()) for name in names)


@dataclass(frozen=True)
class Fold:
    """One fold of a saved cross-validation, by case name."""

    training: list[str]
    validation: list[str]


@dataclass(frozen=True)
class Unused:
    """A volume that is neither trained nor validated on. The preflight reports those of one reason together.

    Args:
        path: The file, or the folder of a DICOM series.
        reason: Whole sentences that are the same for all files of the kind, with the cure if there is one.
        lost: It looks like a case that was meant to be used, so it gets a warning instead of a note.
        detail: What is particular to this file.
    """

    path: Path
    reason: str
    lost: bool = False
    detail: str = ""


class LayoutError(DataError):
    """A folder whose cases can't be told for certain. Each of `cures` would settle it."""

    def __init__(self, code: str, file: object, cause: str, cures: Sequence[Cure] = ()) -> None:
        super().__init__(code, file, cause)
        self.cures = list(cures)


@dataclass(frozen=True)
class DataFolder:
    """What a layout looks for its cases in.

    Args:
        root: The folder, `data.root`.
        config: The config that names it.
        volumes: Every readable volume below it.
        files: Every visible file below it, but those of `written_by_us`.
        written_by_us: The files in the folders of runs and of predictions.
        channels: The words of the channels' files in the order of a stored run, which outranks `data.modality`.
    """

    root: Path
    config: Config
    volumes: list[Path]
    files: Sequence[Path] = ()
    written_by_us: Sequence[Path] = ()
    channels: Sequence[str] = ()


@dataclass
class Dataset:
    """The cases that a layout found, and what the data set says about itself."""

    cases: list[Case]
    value_names: dict[int, str] = field(default_factory=dict)  # by source value
    label_map: dict[int, int] = field(default_factory=dict)  # a class for each source value, if the files tell
    regions: dict[str, list[int]] = field(default_factory=dict)  # of source values; nnU-Net's, in its order
    ignore: int | None = None
    modality: list[str] | None = None
    channels: list[str] = field(default_factory=list)  # the words that mark each channel's file
    channels_by_name: bool = False  # no list or pattern orders the channels, only those words
    folds: list[Fold] = field(default_factory=list)  # of a splits_final.json that the cases' folds can't express
    folds_are_drawn: bool = False  # the cases' folds are segpilot's, and not the data set's or the user's
    datalist: Path | None = None
    unused: list[Unused] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    split_is_stored: bool = False  # the cases' parts are those of a run, and no setting changes them
    table_update: "TableUpdate | None" = None  # for `init` and `train` to save as `data.cases`

    def report(
        self,
        code: str,
        severity: Severity,
        summary: str,
        files: Iterable[Path] = (),
        advice: str = "",
        cures: Iterable[Cure] = (),
    ) -> None:
        """Add a finding about how the files were read."""
        self.findings.append(Finding(code, severity, summary, affected(files), advice, list(cures)))


def with_unique_names(cases: Sequence[Case]) -> list[Case]:
    """Cases that share a name get the first folder that tells them apart in front of it, else a number."""
    duplicates: dict[str, list[int]] = {}
    for index, case in enumerate(cases):
        duplicates.setdefault(case.name.casefold(), []).append(index)

    names = [case.name for case in cases]
    for indices in duplicates.values():
        if len(indices) > 1:
            longer_names = _names_with_folders([cases[index] for index in indices])
            for index, name in zip(indices, longer_names, strict=True):
                names[index] = name

    renamed = []
    taken: Counter[str] = Counter()
    for case, name in zip(cases, names, strict=True):
        while taken[name.casefold()]:
            taken[name.casefold()] += 1
            name = f"{name}_{taken[name.casefold()]}"
        taken[name.casefold()] = 1
        renamed.append(replace(case, name=name))
    return renamed


def named_apart(cases: Sequence[Case], others: Sequence[Case], prefix: str) -> list[Case]:
    """`cases`, with a prefix for each that has the name of one of the `others`."""
    taken = {case.name.casefold() for case in others}
    return [replace(case, name=prefix + case.name) if case.name.casefold() in taken else case for case in cases]


def _names_with_folders(duplicates: list[Case]) -> list[str]:
    names = [case.name for case in duplicates]
    innermost_first = [reversed(case.images[0].parent.parts) for case in duplicates]
    for folders in zip(*innermost_first, strict=False):
        if len(set(folders)) == 1:
            continue
        names = [f"{folder}_{name}" for folder, name in zip(folders, names, strict=True)]
        if len(set(names)) == len(names):
            break
    return names
