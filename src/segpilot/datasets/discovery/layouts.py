"""Recognises how a data set is laid out, and lists its cases."""

import glob
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from segpilot import migrations
from segpilot.config import Config
from segpilot.datasets.cases import (
    MAX_CASES,
    Case,
    DataFolder,
    Dataset,
    LayoutError,
    Unused,
    named_apart,
    with_unique_names,
)
from segpilot.datasets.corrections import apply_table
from segpilot.datasets.dicom import read_dicom_export
from segpilot.datasets.discovery.accounting import (
    account_for_files,
    foreign_ending,
    list_folder,
    masks_in_other_forms,
)
from segpilot.datasets.discovery.channels import channel_names
from segpilot.datasets.discovery.datalists import find_datalists, is_datalist, mistyped_folds, read_datalists
from segpilot.datasets.discovery.folders import propose, read_folders
from segpilot.datasets.discovery.names import folded, on_disk
from segpilot.datasets.discovery.patterns import describe, read_patterns
from segpilot.datasets.discovery.scans import find_scans
from segpilot.datasets.discovery.split_tables import apply_split_tables, is_split_table, read_saved_folds
from segpilot.datasets.discovery.tables import with_columns
from segpilot.datasets.drafts import add_corrected_drafts, has_uncorrected_draft, without_drafts
from segpilot.datasets.patients import with_patients
from segpilot.datasets.splits import apply_named_parts, apply_saved_folds
from segpilot.datasets.stored import StoredCases
from segpilot.errors import ConfigError, DataError, SegpilotError
from segpilot.formats.readers import READERS, ending, is_dicom
from segpilot.text import did_you_mean, listed

Layout = Callable[[DataFolder], Dataset | None]

BTCV_NAMES = (
    "background",
    "spleen",
    "right kidney",
    "left kidney",
    "gallbladder",
    "esophagus",
    "liver",
    "stomach",
    "aorta",
    "inferior vena cava",
    "portal and splenic veins",
    "pancreas",
    "right adrenal gland",
    "left adrenal gland",
)
BTCV_VALIDATION = [f"img{number:04}" for number in range(35, 41)]
_HOW_TO_GET_BTCV = (
    "BTCV needs a free registration: download Abdomen/RawData.zip from "
    "https://www.synapse.org/Synapse:syn3193805 and unpack it here, so that {root}/RawData/Training exists."
)


def read_listed(folder: DataFolder) -> Dataset | None:
    """The cases of the folder's datalist, if it has one."""
    modality = folder.config.data.modality
    paths = find_datalists(folder)
    if not paths or (not is_datalist(paths[0], modality) and is_split_table(paths[0])):
        return None
    dataset = read_datalists(paths, folder.root, modality)
    if cause := mistyped_folds(dataset.cases):  # it doesn't raise, since a stored run has its split already
        dataset.report("file-unreadable", "error", f"In the datalist, {cause}.", paths, "Correct it there.")
    if dataset.cases:
        return dataset
    return replace(  # nnU-Net's dataset.json describes the folders, and lists nothing
        read_folders(folder),
        value_names=dataset.value_names,
        regions=dataset.regions,
        ignore=dataset.ignore,
        modality=dataset.modality,
        datalist=dataset.datalist,
    )


def read_btcv_archive(folder: DataFolder) -> Dataset | None:
    """It comes without a datalist, so it gets its organs' names and the split of the UNETR paper's code."""
    for base in (folder.root, folder.root / "RawData", folder.root / "Abdomen/RawData"):
        if any(base.glob("Training/img/img0*")) and any(base.glob("Training/label/label0*")):
            volumes = [volume for volume in folder.volumes if volume.is_relative_to(base)]
            dataset = read_folders(replace(folder, root=base, volumes=volumes))
            for index, case in enumerate(dataset.cases):
                if case.name in BTCV_VALIDATION:
                    dataset.cases[index] = replace(case, part="validation")
            return replace(dataset, value_names=dict(enumerate(BTCV_NAMES)), modality=["CT"])
    return None


def read_dicom(folder: DataFolder) -> Dataset | None:
    """A DICOM export; unless as many series have masks in other formats, and its RTSTRUCT files only came along."""
    export = None if all(map(ending, folder.volumes)) else read_dicom_export(folder.root, folder.config)
    if export is None:
        return None
    with suppress(DataError):
        others = read_folders(folder)
        with_masks = [case for case in others.cases if all(map(ending, case.label_files))]
        if with_masks and len(with_masks) >= len(export.cases):
            return others
    return export


# The first layout that gives a Dataset, and not None, is used.
LAYOUTS: list[Layout] = [read_patterns, read_listed, read_btcv_archive, read_dicom, read_folders]


def read_dataset(config: Config, stored: StoredCases | None = None) -> Dataset:
    """The cases below `data.root` as `data.cases` corrects them, and an account of every other volume there.

    Args:
        config: Its `data` section says where to look, and which cases to exclude.
        stored: A run's own cases. With these, the folder is not searched.

    Raises:
        DataError: There is no labelled case, or the files can't be read as cases for certain.

    Example:
        dataset = read_dataset(load_config("configs/mine.yaml"))
        for entry in dataset.unused:
            print(entry.path, entry.reason)
    """
    root = Path(config.data.root)
    try:
        _check_root(root)
        if stored:
            dataset = (stored if stored.has_files else _found_by_name(stored, config)).as_dataset(config)
        else:
            dataset = _with_table(without_drafts(list_folder(config)))
    except OSError as error:
        cause = f"it can't be read: {error.strerror or error}"
        raise DataError("file-unreadable", error.filename or root, cause) from error
    dataset.cases = with_columns(dataset.cases, config)
    return dataset


def _with_table(folder: DataFolder) -> Dataset:
    data = folder.config.data
    try:
        dataset, excluded = _discover(folder)
    except DataError as error:
        if not data.cases or not os.path.exists(data.cases):
            raise
        dataset, excluded = Dataset([]), []
        summary = f"Only the cases of {data.cases} are used, since the folder can't be searched for others."
        dataset.report("layout-guessed", "warning", summary, advice=str(error))
    dataset.table_update = apply_table(dataset, excluded, data)
    dataset.cases = [case for case in dataset.cases if not has_uncorrected_draft(case, data)]
    known = dataset.table_update.cases if dataset.table_update else []
    _check_names([*dataset.cases, *excluded, *known], folder.config)
    if not any(case.is_used_with_label for case in dataset.cases):
        cause = "no case is left to train on, beside those of data.exclude and the test set."
        raise DataError("file-missing", folder.root, cause)
    for case in excluded:
        dataset.unused += [Unused(file, "Their cases are listed in data.exclude.") for file in case.files]
    dataset.channels = _channel_names(dataset)
    account_for_files(dataset, folder)
    return dataset


def _discover(folder: DataFolder, layouts: Sequence[Layout] = LAYOUTS) -> tuple[Dataset, list[Case]]:
    """What the folder holds, and apart from that, the cases of `data.exclude`."""
    data = folder.config.data
    dataset = _read_cases(folder, layouts)
    add_corrected_drafts(dataset, data)
    if all(case.part == "test" for case in dataset.cases):
        raise _no_cases(dataset, folder)
    dataset.channels = _channel_names(dataset)
    unlabelled = _unlabelled_cases(dataset, folder)
    excluded = [case for case in (*dataset.cases, *unlabelled) if case.is_among(data.exclude)]
    dataset.cases = [case for case in dataset.cases if not case.is_among(data.exclude)]
    if dataset.cases:
        apply_saved_folds(dataset, read_saved_folds(folder.root), data)
        apply_named_parts(dataset, folder.root)
        apply_split_tables(dataset, folder)
    dataset.cases += [case for case in unlabelled if not case.is_among(data.exclude)]
    dataset.cases = with_patients(dataset.cases, data)
    return dataset, excluded


def _found_by_name(stored: StoredCases, config: Config) -> StoredCases:
    """A run that stored only its cases' names has to look for their files, as its own release would have."""
    folder = replace(list_folder(config), config=stored.complete(config), channels=stored.channels)
    as_first_read = replace(folder, volumes=migrations.volumes_seen_at_first(folder.volumes, folder.root))
    attempts = []
    for view, layouts in (folder, LAYOUTS), (as_first_read, [read_patterns, read_listed, read_folders]):
        with suppress(SegpilotError):
            attempts.append(stored.with_files_of(_discover(view, layouts)[0]))
            if attempts[-1].has_files:
                return attempts[-1]
    return attempts[0] if attempts else stored.with_files_of(_discover(folder)[0])


def _check_root(root: Path) -> None:
    if os.path.isdir(root) and any(root.iterdir()):
        return
    sentences = ["data.root is not a folder with data."]
    if root.name.lower() == "btcv":
        sentences.append(_HOW_TO_GET_BTCV.format(root=root))
    sentences.append("For your own scans, set data.root. To try segpilot without data, run: segpilot demo")
    raise DataError("file-missing", root, " ".join(sentences))


def _read_cases(folder: DataFolder, layouts: Sequence[Layout]) -> Dataset:
    dataset = next(found for layout in layouts if (found := layout(folder)) is not None)
    if len(dataset.cases) > MAX_CASES:
        raise DataError("file-unreadable", folder.root, f"it has more than the limit of {MAX_CASES:,} cases")
    return replace(dataset, cases=with_unique_names(dataset.cases))


def _unlabelled_cases(dataset: Dataset, folder: DataFolder) -> list[Case]:
    """The scans of data.unlabelled, but for those that have a label or are in the test set."""
    written = folder.config.data.unlabelled
    if not written:
        return []
    paths: list[Path] = []
    for place in (folder.root, Path()):  # a shell's completion types the root as well
        pattern = os.path.join(glob.escape(str(place)), written.replace("{case}", "*"))
        literal = on_disk(place, written)
        paths = paths or ([literal] if literal.exists() else sorted(map(Path, glob.glob(pattern, recursive=True))))
    paths = [path for path in paths if path.is_dir() or ending(path) or is_dicom(path)]
    scans = find_scans(paths, folder.config, dataset.channels, stacks=folder.config.data.stacks)
    for file, cause in scans.refused.items():
        raise DataError("file-unreadable", file, f"data.unlabelled names it, but {cause}")
    known = {os.path.realpath(file) for case in dataset.cases for file in case.files}
    cases = [case for case in scans.cases if known.isdisjoint(map(os.path.realpath, case.images))]
    if not cases:
        raise ConfigError(
            f"data.unlabelled: {folder.root / written} has no scan that is neither labelled nor a test case."
        )
    return [replace(case, part="unlabelled") for case in named_apart(cases, dataset.cases, "unlabelled_")]


def _check_names(cases: Sequence[Case], config: Config) -> None:
    """Refuse the names of cases that don't exist."""
    names = [case.name for case in cases]
    known = {"all", *map(folded, names)}
    lists = {
        "data.exclude": config.data.exclude,
        "labels.use_image_header": config.labels.use_image_header,
        "labels.resample": config.labels.resample,
    }
    for key, named in lists.items():
        unknown = [name for name in named if folded(name) not in known]
        if unknown:
            raise ConfigError(f"{key}: {config.data.root} has no case {unknown[0]}.{did_you_mean(unknown[0], names)}")


def _channel_names(dataset: Dataset) -> list[str]:
    """The words of the channels' files, if all cases have the same. The table may have put them in another order."""
    spellings = {channel_names(case.images) for case in dataset.cases if len(case.images) > 1}
    common = list(spellings.pop()) if len(spellings) == 1 else []
    return common if sorted(common) == sorted(dataset.channels) else dataset.channels or common


def _no_cases(dataset: Dataset, folder: DataFolder) -> LayoutError:
    """Show what the folder holds, and the patterns under which its files would pair."""
    data = folder.config.data
    if dataset.cases:
        lines = ["all its cases are marked as the test set, so none is left to train on."]
    elif data.images:
        lines = [f"no image fits {listed(data.images)} together with a label that fits {data.labels}."]
    else:
        lines = ["found no image with a label."]
    foreign = [file for file in folder.files if foreign_ending(file)]
    shown_files = [*folder.volumes, *foreign] or folder.files
    if shown_files:
        lines[0] += " It holds:"
        lines += [f"    {line}" for line in describe(shown_files, folder.root)]
    if foreign or not folder.volumes:
        lines.append(f"segpilot reads DICOM and {listed(READERS, len(READERS))} files. Unpack or convert others.")

    cures = [] if dataset.cases else propose(folder)
    other_forms = [] if dataset.cases else masks_in_other_forms(folder.files)
    lines += other_forms
    if not cures and not dataset.cases and not other_forms:
        lines.append(
            "Put the files into images/ and labels/ under the same names, or describe the layout with data.images "
            "and data.labels (for init, --images and --labels), such as '{case}/ct.nii.gz' and '{case}/mask.nii.gz'."
        )
    return LayoutError("file-missing", folder.root, "\n".join(lines), cures)
