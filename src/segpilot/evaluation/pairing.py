"""Pairs a folder of predictions with a folder of true masks, and accounts for every file in them."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

from segpilot.config import Config
from segpilot.config.resolver import annotated_classes
from segpilot.datasets.cases import Case, with_unique_names
from segpilot.datasets.dicom import pair_with_dicom
from segpilot.datasets.discovery.datalists import read_datalist
from segpilot.datasets.discovery.masks import find_masks, take_out_scans
from segpilot.datasets.discovery.names import Name, case_name, folded
from segpilot.datasets.discovery.pairing import pair as pair_names
from segpilot.datasets.patients import patient_of, with_patients
from segpilot.errors import ConfigError, SegpilotError
from segpilot.evaluation.runs import TrainingCases
from segpilot.evaluation.scores import LeftOut
from segpilot.evaluation.scoring import Pair, is_dicom_label
from segpilot.formats.provenance import is_uncorrected_prediction, read_provenance
from segpilot.formats.readers import find_volumes, is_dicom, visible_files, volume_files
from segpilot.formats.streams import files_in
from segpilot.parallel import in_parallel
from segpilot.progress import Progress
from segpilot.text import listed

log = logging.getLogger(__name__)

_DOCUMENTS = {".csv", ".ctbl", ".html", ".json", ".log", ".md", ".pdf", ".tsv", ".txt", ".xlsx", ".yaml", ".yml"}
NAMES_SHOWN = 5


@dataclass
class Pairing:
    """The pairs, and the files of both folders that are in none."""

    pairs: list[Pair]
    unpredicted: list[Case]  # true masks without a prediction
    spare: list[Path]  # predictions without a true mask
    scans: list[Path] = field(default_factory=list)  # that lie beside the true masks
    unlisted: list[Path] = field(default_factory=list)  # masks of structures that aren't asked for
    skipped: list[str] = field(default_factory=list)  # DICOM files that can't be used, each with the reason
    dicom_files: list[Path] = field(default_factory=list)
    other_volumes: list[Path] = field(default_factory=list)  # beside the labels of a DICOM export
    unreadable: list[Path] = field(default_factory=list)  # neither a volume nor a document
    other_splits: list[Path] = field(default_factory=list)  # a table's true masks in splits that weren't predicted

    @property
    def files(self) -> list[Path]:
        """All the files that make up the volumes."""
        volumes = [*self.spare, *self.scans, *self.unlisted, *self.other_volumes, *self.other_splits]
        paired = [case for pair in self.pairs for case in (pair.prediction, pair.truth)]
        for case in paired + self.unpredicted:
            volumes += case.label_files
        return self.dicom_files + [file for volume in volumes for file in volume_files(volume)]


def pair_folders(predictions: Path, truths: Path, config: Config) -> Pairing:
    """Find each true mask's prediction."""
    pairing = _pair_with_export(predictions, truths, config)
    if pairing is None:
        predicted, unlisted = _predictions_in(predictions, config)
        true, true_unlisted = _masks_in(truths, [], config)
        scans = take_out_scans(true)
        pairing = replace(_pair_by_name(predicted, true), scans=scans, unlisted=unlisted + true_unlisted)
    return _with_unreadable(pairing, [predictions, truths])


def pair_with_table(predictions: Path, table: Path, config: Config) -> Pairing:
    """Find the prediction of each case in a table of cases. A split without any prediction isn't scored."""
    predicted, unlisted = _predictions_in(predictions, config)
    predicted_names = {folded(case.name) for case in predicted.values()}
    true = {}
    for case in _labelled_cases(table, config):
        names = case.name, case_name(case.images, ["0000"])  # `predict` names a mask after its scan, given no table
        name = next((name for name in names if folded(name) in predicted_names), case.name)
        true[replace(Name.of(Path(f"{name}.nii"), Path()), path=case.label_files[0], part=None)] = case

    pairing = _pair_by_name(predicted, true)
    splits = {pair.truth.part for pair in pairing.pairs}
    if splits:
        pairing.other_splits = [case.label_files[0] for case in pairing.unpredicted if case.part not in splits]
        pairing.unpredicted = [case for case in pairing.unpredicted if case.part in splits]
    return _with_unreadable(replace(pairing, unlisted=unlisted), [predictions])


def _labelled_cases(table: Path, config: Config) -> list[Case]:
    """The paths start from the table's folder. Those in the table of a config or a run start from data.root."""
    if not os.path.exists(table):
        raise ConfigError(f"--truth: there is no such table of cases as {table}.")
    for root in dict.fromkeys([table.parent, Path(config.data.root)]):
        cases = [case for case in read_datalist(table, root, config.data.modality).cases if case.label_files]
        if any(os.path.exists(case.label_files[0]) for case in cases):
            return with_unique_names(cases)
    raise ConfigError(
        f"--truth: {table} lists no true mask that exists. Its column `label` needs paths that are absolute, or "
        f"relative to {table.parent.absolute()} or to data.root."
    )


def _with_unreadable(pairing: Pairing, folders: Sequence[Path]) -> Pairing:
    known = set(pairing.files)
    for folder in dict.fromkeys(folders):
        for file in visible_files(folder):
            is_probability = file.parent == folder / "probabilities"
            if file not in known and not is_probability and file.suffix.lower() not in _DOCUMENTS:
                pairing.unreadable.append(file)
    return pairing


def _pair_with_export(predictions: Path, truths: Path, config: Config) -> Pairing | None:
    """None unless the true masks are the SEG and RTSTRUCT files of a DICOM export."""
    found = pair_with_dicom(predictions, truths, config.data.modality, config.data.exclude)
    if found is None:
        return None
    other_volumes = [file for file in find_volumes(truths) if not is_dicom(file)]
    if other_volumes and not found.pairs:  # the predictions go with masks that were converted from the export
        return None
    predicted = {*found.spare, *(prediction.label for prediction, _ in found.pairs)}
    return Pairing(
        pairs=[Pair(prediction, truth) for prediction, truth in found.pairs],
        unpredicted=found.unpredicted,
        spare=found.spare,
        skipped=found.skipped,
        dicom_files=found.files,
        other_volumes=[file for file in other_volumes if file not in predicted],
    )


def _predictions_in(folder: Path, config: Config) -> tuple[dict[Name, Case], list[Path]]:
    return _masks_in(folder, [file for file in visible_files(folder) if is_dicom_label(file)], config)


def _pair_by_name(predicted: dict[Name, Case], true: dict[Name, Case]) -> Pairing:
    """Names are compared without the words that only tell a role, such as `_seg` or `pred_`."""
    groups = pair_names(list(predicted), list(true))
    for group in groups:
        for rivals in (*group.rivals, list(group.images.values()), list(group.labels.values())):
            _refuse_several(rivals)
    paired = {name for group in groups for name in group.names}
    alone = [name for name in (*predicted, *true) if name not in paired]
    predicted_cases = with_unique_names([predicted[group.names[0]] for group in groups])
    true_cases = [true[group.names[1]] for group in groups]
    spare = [predicted[name] for name in alone if name not in true]
    return Pairing(
        pairs=[Pair(prediction, truth) for prediction, truth in zip(predicted_cases, true_cases, strict=True)],
        unpredicted=[true[name] for name in alone if name in true],
        spare=[file for case in spare for file in case.label_files],
    )


def _refuse_several(names: Sequence[Name]) -> None:
    if len(names) > 1:
        raise SegpilotError(
            f"{listed((name.path for name in names), 3)} are named like one case. Keep one, or if each is "
            "a structure, list them in labels.structures."
        )


def _masks_in(root: Path, dicom_labels: list[Path], config: Config) -> tuple[dict[Name, Case], list[Path]]:
    files = list(dicom_labels)
    for volume in find_volumes(root, config.data.stacks):
        holds_dicom_labels = volume.is_dir() and all(map(is_dicom_label, filter(is_dicom, files_in(volume))))
        if volume != root and volume.parent != root / "probabilities" and not holds_dicom_labels:
            files.append(volume)
    if not files:
        raise ConfigError(f"{root} is not a folder with masks in it.")
    return find_masks(root, files, config.labels.structures or ())


def with_known_cases(pairs: Sequence[Pair], cases: Sequence[Case], config: Config) -> list[Pair]:
    """`cases` are those of the data set. A true mask is one of them if it is the same file, or has the same name.

    The patients of the other masks are found as training finds them.
    """
    by_file = {os.path.realpath(case.label_files[0]): case for case in cases if case.label_files}
    by_name = {case.name: case for case in cases}
    completed = []
    without_patient = []
    new_cases = []
    for pair in pairs:
        known = by_file.get(os.path.realpath(pair.truth.label_files[0]))
        known = known or by_name.get(pair.prediction.name) or by_name.get(pair.truth.name)
        images = pair.truth.images or (known.images if known else ())
        if known is None:
            # A prediction is named after its scan, as a case is. But labels.annotated may list the truth's name.
            is_listed = len(annotated_classes(config, pair.truth.name)) < config.num_classes
            name = pair.truth.name if is_listed else pair.prediction.name
            known = replace(pair.truth, name=name, images=images or tuple(pair.truth.label_files))
            new_cases.append(known)
        known = replace(known, patient=pair.truth.patient or known.patient)
        truth = replace(pair.truth, name=known.name, images=images)
        try:
            truth = replace(truth, patient=patient_of(known, config.data))
        except ConfigError:  # cases from elsewhere may be named otherwise
            without_patient.append(known.name)
        completed.append(Pair(pair.prediction, truth))
    if without_patient:
        log.warning(
            "data.group finds no patient in %s. The intervals take each such case for a patient of its own.",
            listed(without_patient, 5),
        )
    if config.data.group:
        return completed
    guessed = {case.name: case.patient for case in with_patients(new_cases, config.data)}
    return [
        Pair(pair.prediction, replace(pair.truth, patient=pair.truth.patient or guessed.get(pair.truth.name)))
        for pair in completed
    ]


def trained_pairs(pairs: Sequence[Pair], training: TrainingCases, progress: Progress) -> list[Pair]:
    """Those that a model trained on. A mask's own record decides. For one without, any of the runs counts."""

    def was_trained_on(pair: Pair) -> bool:
        record = read_provenance(pair.prediction.label_files[0])
        return record.was_trained_on if record else pair.truth in training

    return list(compress(pairs, in_parallel("Checking", was_trained_on, pairs, progress)))


def account_for_files(pairing: Pairing, predictions: Path, training: TrainingCases) -> list[LeftOut]:
    """Log and return the files that are in no pair. A true mask needs a prediction, unless a run trained on it."""
    missing = [truth.label_files[0] for truth in pairing.unpredicted if truth not in training]
    if missing:
        raise SegpilotError(
            f"{predictions} has no prediction for {listed(missing, NAMES_SHOWN)}. Leaving cases out would "
            "flatter the score: predict them, or give --truth a folder or a table without them."
        )
    if not pairing.pairs:
        raise SegpilotError(
            f"None of the masks in {predictions} has a true mask of its name: {listed(pairing.spare, NAMES_SHOWN)}."
        )
    if predicted := list(filter(is_uncorrected_prediction, (pair.truth.label_files[0] for pair in pairing.pairs))):
        log.warning(
            "These true masks are segpilot's own predictions, uncorrected, so the scores are agreement between "
            "models, and not accuracy: %s.",
            listed(predicted, NAMES_SHOWN),
        )
    trained_on = [file for truth in pairing.unpredicted for file in truth.label_files]
    left_out = []
    for level, kind, files in (
        (logging.WARNING, "predictions without a true mask", pairing.spare),
        (logging.WARNING, "files in a format that segpilot doesn't read", pairing.unreadable),
        (logging.WARNING, "DICOM files", pairing.skipped),
        (logging.WARNING, "volumes beside the labels of the DICOM export", pairing.other_volumes),
        (logging.INFO, "true masks that the run trained on", trained_on),
        (logging.INFO, "true masks in splits without any prediction", pairing.other_splits),
        (logging.INFO, "structures that labels.structures doesn't list", pairing.unlisted),
        (logging.INFO, "files that are taken for scans", pairing.scans),
    ):
        if files:
            log.log(level, "These %s are not scored: %s.", kind, listed(files, NAMES_SHOWN))
            left_out.append(LeftOut(kind, [str(file) for file in files]))
    return left_out
