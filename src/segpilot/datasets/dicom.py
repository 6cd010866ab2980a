"""A hospital's export as cases: series with the RTSTRUCT or SEG files that refer to them, and their predictions."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from segpilot.config import Config
from segpilot.datasets.cases import Case, Dataset, Unused, with_unique_names
from segpilot.datasets.dicom_export import (
    Export,
    Series,
    find_scans_in,
    of_modality,
    prediction_name,
    read_export,
    short_digest,
)
from segpilot.datasets.discovery.names import Name, case_name
from segpilot.datasets.drafts import is_in_drafts
from segpilot.datasets.findings import Cure, Finding, affected
from segpilot.errors import DataError, SegpilotError
from segpilot.formats.dicom.headers import Header
from segpilot.formats.dicom.opening import structure_names
from segpilot.formats.dicom.tags import DicomPath
from segpilot.formats.readers import ending, find_volumes, is_dicom, open_volume, visible_files
from segpilot.formats.structure_names import structure_key
from segpilot.text import counted, listed

_SCOUT = "Scouts and other single images are not volumes."
_NO_IMAGE = "Doses, plans, reports and colour pictures are neither scans nor labels."
_DAMAGED = "A damaged DICOM file may be a label, or a slice that its series now lacks. Export it again."
_UNLABELLED = "No RTSTRUCT or SEG refers to these series."
_ORPHAN = "These labels refer to a series that isn't here. Export that series too, and anonymise both in one go."
_PREDICTION = "These are segpilot's own predictions, which nobody has approved, so they are not taken for labels."
_REJECTED = "These labels are marked as REJECTED, so they are not trained on."
_OTHER_CHANNEL = "Another channel of the same case has the label that is used. labels.structures chooses among them."
_COPY = "These are copies of labels that are used."
_OTHER_MODALITY = "These labelled series are not of the modality that is used. data.modality chooses it."
_NO_CHANNELS = (
    "These labelled series don't have exactly one series for each entry of data.modality in their frame of "
    "reference. Channels are told apart by their Modality and by the words of their SeriesDescription."
)


def read_dicom_export(root: Path, config: Config) -> Dataset | None:
    """The cases of an export. None if there is no RTSTRUCT or SEG, or if the labels are in other formats."""
    files = [file for file in visible_files(root) if not is_in_drafts(file.parent, config.data)]
    export = read_export(files)
    other_volumes = [file for file in files if ending(file)]
    if export.damaged and not (export.series or export.labels or other_volumes):
        raise export.damaged[0]
    if not export.labels:
        return None
    if not any(series.labels for series in export.series):
        has_masks = any(Name.of(file, root).is_label for file in other_volumes)
        labels_have_folders = len({label.path.parent for label in export.labels}) == len(export.labels)
        if has_masks or (other_volumes and labels_have_folders):  # names may pair them
            return None
        cause = (
            f"its RTSTRUCT or SEG files, such as {export.labels[0].path}, find no series. {_ORPHAN} "
            "For scans that were converted to another format, list each with its label in a datalist."
        )
        raise DataError("file-missing", root, cause)
    dataset = cases_of(export, config.data.modality, config.labels.structures or list(map(str, config.labels.map)))
    dataset.cases = [replace(case, part=Name.of(case.images[0], root).part) for case in dataset.cases]
    return dataset


def cases_of(export: Export, modality: Sequence[str], structures: Sequence[str] = ()) -> Dataset:
    """A case for each labelled series of the modality. Every other file is listed as unused, with the reason.

    Where several channels of a case have labels, those with most of the `structures` are used, or else the first's.
    """
    dataset = Dataset([], unused=_leftovers(export))
    labels = _usable_labels(export, dataset)
    labelled = [series for series in export.series if labels[series]]
    scans = find_scans_in(export, labelled, modality)
    if len(modality) == 1 and labelled:
        scans = scans or _of_commonest_modality(labelled, dataset)
        kinds = {series.modality for series in labelled}
        dataset.modality = list(kinds) if len(kinds) == 1 else None

    labelled_by_channels = defaultdict(list)
    for series in labelled:
        if series in scans:
            labelled_by_channels[scans[series]].append(series)
        elif len(modality) > 1 and any(series.has_modality(name) for name in modality):
            dataset.unused.append(Unused(_with_labels(series), _NO_CHANNELS, lost=True, detail=series.name))
        else:
            dataset.unused.append(Unused(_with_labels(series), _OTHER_MODALITY, detail=series.name))
    for group, candidates in labelled_by_channels.items():
        series = max(sorted(candidates, key=group.index), key=lambda each: _count_among(labels[each], structures))
        case = Case(series.name, tuple(channel.path for channel in group), patient=series.patient)
        case = replace(case, reference=group.index(series))
        dataset.cases += _labelled_cases(case, series, labels[series])
        passed_over = [label for other in candidates for label in labels[other] if label not in labels[series]]
        dataset.unused += [Unused(_alone(label.path), _OTHER_CHANNEL) for label in passed_over]
    used = {channel for group in labelled_by_channels for channel in group}
    for series in export.series:
        if series not in used and not labels[series]:
            dataset.unused.append(Unused(series.path, _UNLABELLED, detail=series.name))
    _remark_on_one_patient(dataset, used)
    return dataset


def _names_in(label: Header) -> set[str]:
    try:
        return {structure_key(name) for name in structure_names(label)}
    except DataError:  # reading the case reports it
        return set()


def _count_among(labels: list[Header], structures: Sequence[str]) -> int:
    wanted = {structure_key(name) for name in structures}
    return sum(len(wanted & _names_in(label)) for label in labels) if wanted else 0


def _leftovers(export: Export) -> list[Unused]:
    unused = []
    for headers, reason in ((export.scouts, _SCOUT), (export.others, _NO_IMAGE)):
        by_series = defaultdict(list)
        for header in headers:
            by_series[header.series_uid].append(header)
        for first, *others in by_series.values():
            path = DicomPath.of(first.path, [header.path for header in (first, *others)])
            detail = f"{first.modality}, {counted(len(path.files), 'file')}"
            unused.append(Unused(path, reason, detail=detail))
    for error in export.damaged:
        unused.append(Unused(_alone(Path(error.file)), _DAMAGED, lost=True, detail=error.cause))
    return unused


def _alone(file: Path) -> Path:
    return DicomPath.of(file, [file])


def _with_labels(series: Series) -> Path:
    """A path for the series' images and labels together."""
    return DicomPath.of(series.path, [header.path for header in (*series.images, *series.labels)])


def _usable_labels(export: Export, dataset: Dataset) -> dict[Series, list[Header]]:
    """Each series' labels, without copies. Our own predictions count only in a folder that has no other label."""
    only_predictions = all(label.is_our_prediction for label in export.labels)
    if only_predictions:
        summary = "All labels here are segpilot's own predictions, which nobody has approved."
        dataset.findings.append(
            Finding("layout-guessed", "warning", summary, affected([label.path for label in export.labels]))
        )
    labels: dict[Series, list[Header]] = {series: [] for series in export.series}
    for series in export.series:
        for label in series.labels:
            if label.is_rejected:
                is_lost = all(other.is_rejected for other in series.labels)
                dataset.unused.append(Unused(_alone(label.path), _REJECTED, lost=is_lost, detail=series.name))
            elif label.is_our_prediction and not only_predictions:
                dataset.unused.append(Unused(_alone(label.path), _PREDICTION))
            elif any(_is_copy(label, other) for other in labels[series]):
                dataset.unused.append(Unused(_alone(label.path), _COPY))
            else:
                labels[series].append(label)
    placed = {label for series in export.series for label in series.labels}
    for label in export.labels:
        if label not in placed:
            dataset.unused.append(Unused(_alone(label.path), _ORPHAN, lost=True, detail=label.modality))
    return labels


def _is_copy(label: Header, other: Header) -> bool:
    return label.instance_uid == other.instance_uid and label.path.read_bytes() == other.path.read_bytes()


def _of_commonest_modality(labelled: list[Series], dataset: Dataset) -> dict[Series, tuple[Series, ...]]:
    """The scans to use where no series has the modality that the config names."""
    counts = Counter(sorted(series.modality for series in labelled)).most_common()
    commonest, _ = counts[0]
    if len(counts) > 1:
        found = listed(f"{modality} ({count})" for modality, count in counts)
        summary = f"There are labelled series of {found}. A model learns from one kind, so {commonest} is used."
        readings = [Cure(f"{each} is meant", {"data": {"modality": each}}) for each, _ in counts]
        dataset.findings.append(Finding("layout-guessed", "warning", summary, cures=readings))
    return {series: (series,) for series in labelled if series.modality == commonest}


def _labelled_cases(case: Case, series: Series, labels: list[Header]) -> list[Case]:
    """Labels with different structures make one case. Rivals make a case each, and the preflight asks which to keep."""
    if len(labels) == 1 or not _share_a_structure(labels):
        return [replace(case, label=label_path(labels, series))]
    cases = []
    for label in labels:
        name = f"{case.name}_label_{short_digest(label.instance_uid)}"
        cases.append(replace(case, name=name, label=label_path([label], series)))
    return cases


def label_path(labels: list[Header], series: Series) -> Path:
    return DicomPath.of(labels[0].path, [label.path for label in labels], scan=series.path)


def _share_a_structure(labels: list[Header]) -> bool:
    files_with = Counter(name for label in labels for name in _names_in(label))
    return max(files_with.values(), default=0) > 1


def _remark_on_one_patient(dataset: Dataset, used: set[Series]) -> None:
    """Some anonymisers give everybody the same PatientID."""
    studies = {series.header.study_uid for series in used}
    if len(studies) > 1 and len({series.patient for series in used}) == 1:
        summary = f"All {len(studies)} studies have the same PatientID, so none can be held out for validation."
        each_its_own = Cure("each case is of another patient", {"data": {"group": "(.+)"}})
        dataset.findings.append(Finding("layout-guessed", "note", summary, cures=[each_its_own]))


@dataclass
class DicomPairing:
    pairs: list[tuple[Case, Case]] = field(default_factory=list)  # a prediction and its true label
    unpredicted: list[Case] = field(default_factory=list)  # true labels without a prediction
    spare: list[Path] = field(default_factory=list)  # predictions without a true label
    skipped: list[str] = field(default_factory=list)  # sentences on true labels and files that can't be scored
    files: list[Path] = field(default_factory=list)  # every DICOM file in either folder


def pair_with_dicom(
    predictions: Path, truths: Path, modality: Sequence[str], exclude: Sequence[str] = ()
) -> DicomPairing | None:
    """Find the prediction for each labelled series.

    Args:
        predictions: a folder of masks in any format.
        truths: an export with the series and their labels. If it has no RTSTRUCT or SEG, the result is None.
        modality: data.modality. If no series has it, the predictions tell which modality is meant.
        exclude: data.exclude, which settles between two labels of one series.
    """
    true_files = [file for file in visible_files(truths) if is_dicom(file)]
    predicted_files = [file for file in visible_files(predictions) if is_dicom(file)]
    if predictions.resolve() != truths.resolve() and predictions.resolve().is_relative_to(truths.resolve()):
        true_files = [file for file in true_files if not file.resolve().is_relative_to(predictions.resolve())]
    export = read_export(true_files)
    if not export.labels:
        return None
    if not any(series.labels for series in export.series):
        raise SegpilotError(f"The labels in {truths} refer to series that aren't there. Give the whole export.")

    pairing = DicomPairing(files=true_files + predicted_files)
    predicted = _by_reference(predicted_files, export, pairing)
    _add_by_name(predictions, export, predicted, pairing)
    dataset = cases_of(export, [_scored_modality(export, predicted, modality)])
    pairing.skipped += [f"{entry.path}: {entry.reason}" for entry in dataset.unused if entry.lost]
    cases_by_scan = defaultdict(list)
    for case in dataset.cases:
        if not case.is_among(exclude):
            cases_by_scan[case.images[0]].append(case)
    for series in export.series:
        cases, masks = cases_by_scan[series.path], predicted[series]
        if not cases:
            pairing.spare += masks
        elif not masks:
            pairing.unpredicted += cases
        else:
            pairing.pairs.append(_pair(masks, cases))
    return pairing


def _by_reference(files: list[Path], export: Export, pairing: DicomPairing) -> dict[Series, list[Path]]:
    found = read_export(files)
    if found.damaged:
        raise found.damaged[0]
    predicted = defaultdict(list)
    for label in found.labels:
        referred_to = export.series_of(label)
        for series in referred_to:
            predicted[series].append(label_path([label], series))
        if not referred_to:
            pairing.spare.append(DicomPath.of(label.path, [label.path]))
    return predicted


def _add_by_name(folder: Path, export: Export, predicted: dict[Series, list[Path]], pairing: DicomPairing) -> None:
    """A mask bears the name that training or `predict` gave its series. Its grid settles what the name leaves open."""
    names = _names_of(export.series)
    for file in find_volumes(folder):
        if is_dicom(file) or file.parent == folder / "probabilities":
            continue
        words = _words(case_name([file]))
        named = names.get(words, [])
        if len(named) != 1:
            # `predict` puts folders in front of names that it meets twice.
            endings = {words[start:] for start in range(len(words))}
            ends_so = [series for series in export.series if _words(prediction_name(series)) in endings]
            named = [series for series in named or ends_so if _lies_on(file, series)]
        if len(named) == 1:
            predicted[named[0]].append(file)
        else:
            pairing.spare.append(file)


def _names_of(all_series: list[Series]) -> dict[tuple[str, ...], list[Series]]:
    """The series that a mask of each name may belong to."""
    names = {series: {_words(series.plain_name), _words(series.unique_name)} for series in all_series}
    groups = [all_series]
    for modality in {series.modality for series in all_series}:
        groups.append([series for series in all_series if series.modality == modality])
    for group in groups:
        cases = with_unique_names([Case(prediction_name(series), (series.path,)) for series in group])
        for series, case in zip(group, cases, strict=True):
            names[series] |= {_words(case.name), _words(prediction_name(series))}
    by_name = defaultdict(list)
    for series, own_names in names.items():
        for name in own_names:
            by_name[name].append(series)
    return by_name


def _words(name: str) -> tuple[str, ...]:
    """Without those that only tell a role, such as the 'seg' of case7.seg.nrrd."""
    return Name.of(Path(name), Path()).words


def _lies_on(mask: Path, series: Series) -> bool:
    try:
        return open_volume(mask).grid.matches(open_volume(series.path).grid)
    except DataError:
        return False


def _scored_modality(export: Export, predicted: dict[Series, list[Path]], modality: Sequence[str]) -> str:
    """The first of data.modality that has labels, among the predicted series if possible. Else their commonest."""
    labelled = [series for series in export.series if series.labels]
    scored = [series for series in labelled if predicted[series]]
    named = [name for among in (scored, labelled) for name in modality if of_modality(among, name)]
    return named[0] if named else statistics.mode([series.modality for series in scored] or modality)


def _pair(masks: list[Path], cases: list[Case]) -> tuple[Case, Case]:
    if len(masks) > 1:
        raise SegpilotError(f"{listed(masks, 3)} are predictions of one series. Keep one of them.")
    if len(cases) > 1:
        labels = listed(f"{case.name} ({case.label})" for case in cases)
        raise SegpilotError(f"One series has the true labels {labels}. List all but one in data.exclude.")
    (truth,) = cases
    return Case(truth.name, truth.images, masks[0]), truth
