"""Reads the scores that runs have stored, and pools those of several folds."""

import json
import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from segpilot import migrations
from segpilot.config import Config, load_config
from segpilot.datasets.cases import Case
from segpilot.datasets.patients import patient_of
from segpilot.datasets.stored import StoredCases, read_cases
from segpilot.datasets.structures import segment_names
from segpilot.errors import ConfigError, SegpilotError
from segpilot.evaluation.scores import KINDS, METRICS, VOLUMES, CaseScores, Scores, StructureScores
from segpilot.files import read_text
from segpilot.formats.checkpoint import read_record
from segpilot.formats.digests import Store
from segpilot.formats.readers import open_volume
from segpilot.guard import holds_a_run
from segpilot.text import listed

log = logging.getLogger(__name__)

MAX_BYTES = 2**30
MAX_VALUE = 1e100  # sums of larger ones could overflow
_CURE = "`segpilot train --resume` writes a run's scores again, and `segpilot evaluate --json` those of other masks."


def run_folders(run: Path) -> list[Path]:
    """The folders fold_0, fold_1 ... of a cross-validated run, or else the run's own folder."""
    if holds_a_run(run):
        return [run]
    folds = [folder for folder in run.glob("fold_*") if re.fullmatch(r"fold_\d+", folder.name)]
    folds.sort(key=lambda folder: int(folder.name.removeprefix("fold_")))
    return folds or [run]


def scores_files(runs: Sequence[Path]) -> list[Path]:
    """The files that `read_scores` reads for these runs."""
    return [source if source.is_file() else source / "metrics.json" for run in runs for source in run_folders(run)]


def read_scores(run: Path) -> Scores:
    """The validation scores of a run, with its folds pooled if it has any. `run` may also be a JSON file of scores."""
    if run.is_file() and run.suffix.lower() == ".json":
        return read_scores_file(run)
    folders = run_folders(run)
    if folders != [run]:
        log.info("%s: pooling %s.", run, listed(folder.name for folder in folders))
        _warn_of_missing_folds(folders)
        return pool(folders)
    if not (run / "metrics.json").exists():
        cause = "Give the folder that holds metrics.json." if run.exists() else "There is no such folder."
        if run.is_dir():
            cause = (
                "It has no metrics.json. `segpilot train --resume` finishes a run. One with data.fold: all has no "
                "validation cases, and so no scores."
            )
        raise ConfigError(f"{run} is not the folder of a finished run. {cause}")
    scores = read_scores_file(run / "metrics.json")
    if has_trained_since_scoring(run):
        log.warning("%s is unfinished: its scores are those of step %s. --resume finishes it.", run, scores.step)
    if not any(case.patient for case in scores.cases):
        with suppress(ConfigError):  # the intervals then say that they take each case for a patient
            data = load_config(run / "config.yaml").data
            cases = [replace(case, patient=patient_of(Case(case.name, ()), data)) for case in scores.cases]
            return replace(scores, cases=cases)
    return scores


def has_trained_since_scoring(run: Path) -> bool:
    """Whether a finished run was extended and then stopped, so that metrics.json is not of its last.pt."""
    with suppress(SegpilotError):  # scores can be read without the checkpoint
        return read_scores_file(run / "metrics.json").step not in (None, read_record(run).content.get("step"))
    return False


def _warn_of_missing_folds(folders: Sequence[Path]) -> None:
    with suppress(SegpilotError):  # scores can be read without the table
        numbers = {case.fold for case in read_cases(folders[0], ".").cases if case.fold is not None}
        if len(folders) < len(numbers):
            log.warning(
                "Only %d of the %d folds are there. `cross-validate` trains the rest.", len(folders), len(numbers)
            )


def pool(runs: Sequence[Path]) -> Scores:
    """The validation cases of several folds, as one sample."""
    folds = [read_scores(run) for run in runs]
    if len(folds) == 1:
        return folds[0]
    _check_poolable(folds, runs)

    metrics, remarks = comparable_metrics(folds)
    for remark in remarks:
        log.warning("Not pooled: %s", remark)
    blanks: dict[str, Any] = {metric: None for metric in METRICS if metric not in metrics}
    own_metrics = [metric for metric in metrics if metric not in METRICS]

    def poolable(structures: list[StructureScores]) -> list[StructureScores]:
        return [replace(each, **blanks, own={name: each.own[name] for name in own_metrics}) for each in structures]

    cases = []
    never_found = {}
    for run, fold in zip(runs, folds, strict=True):
        cases += [replace(case, classes=poolable(case.classes), regions=poolable(case.regions)) for case in fold.cases]
        for entry in fold.never_found:
            never_found[entry.name] = replace(entry, cause=f"That is the model of {run}. {entry.cause}")
    return Scores(
        cases=sorted(cases, key=lambda case: case.name),
        tolerance_mm=folds[0].tolerance_mm,
        own_metrics=own_metrics,
        never_found=list(never_found.values()),
        unscored=[name for fold in folds for name in fold.unscored],
        trained_on=[name for fold in folds for name in fold.trained_on],
    )


def comparable_metrics(runs: Sequence[Scores]) -> tuple[list[str], list[str]]:
    """The metrics that mean the same in all these scores, and for the others, why they don't."""
    reasons = {}
    for metric in dict.fromkeys(metric for scores in runs for metric in scores.metrics):
        if any(_lacks(scores, metric) for scores in runs):
            reasons[metric] = "which some of the runs lack"
    if len({scores.tolerance_mm for scores in runs}) > 1:
        reasons["surface_dice"] = "since the runs differ in evaluation.tolerance_mm"
    if len({scores.distance_unit for scores in runs}) > 1:
        for metric in ("surface_dice", "hd95_mm", "mean_surface_distance_mm"):
            reasons[metric] = "since some runs measure in pixels, and some in mm"
    remarks = []
    for reason in dict.fromkeys(reasons.values()):
        remarks.append(f"{listed(metric for metric in reasons if reasons[metric] == reason)}, {reason}.")
    return [metric for metric in runs[0].metrics if metric not in reasons], remarks


def _lacks(scores: Scores, metric: str) -> bool:
    if metric not in METRICS:
        return metric not in scores.own_metrics
    return scores.mean_dice is not None and scores.mean_of_classes(metric) is None


def _check_poolable(folds: Sequence[Scores], runs: Sequence[Path]) -> None:
    for kind in KINDS:
        first, *others = (fold.cases[0].names_of(kind) for fold in folds)
        for names, run in zip(others, runs[1:], strict=True):
            if names != first:
                raise ConfigError(f"Can't pool: the {kind} of {runs[0]} are {first}, and those of {run} {names}.")
    repeated = _repeated_names(case for fold in folds for case in fold.cases)
    if repeated:
        raise ConfigError(
            f"Can't pool: {listed(repeated, 3)} would count twice. Give each fold once. "
            "`segpilot compare` puts runs with the same cases side by side."
        )


def _repeated_names(cases: Iterable[CaseScores]) -> list[str]:
    return [name for name, count in Counter(case.name for case in cases).items() if count > 1]


def config_of_run(run: Path, overrides: Sequence[str] = ()) -> Config:
    """That of a run's folder, of the first of its folds, or of a checkpoint."""
    folder = run_folders(run)[0]
    if (folder / "config.yaml").exists():
        return load_config(folder / "config.yaml", overrides)
    return read_record(folder).config(overrides)


def stored_cases(run: Path, config: Config) -> StoredCases | None:
    """Those of a run's folder, or of the one that holds a checkpoint. None for a checkpoint by itself."""
    folder = run if run.is_dir() else run.parent
    return read_cases(folder, config.data.root) if holds_a_run(folder) else None


class TrainingCases:
    """The cases that any of some runs trained on. They are known by their content, wherever they now lie.

    `cases` are the data set's, which tell a true mask's scan.
    """

    def __init__(self, runs: Sequence[Path], cases: Sequence[Case], config: Config) -> None:
        self._store = Store(config.cache_dir)
        self._scans_of = {case.label_files[0].resolve(): case.images for case in cases if case.label_files}
        self._labels: set[tuple[str, str]] = set()  # each file's name and digest
        self._folders: dict[str, set[str]] = defaultdict(set)  # that hold a label of this name
        self._records = []
        for source in (source for run in runs for source in run_folders(run)):
            if stored := stored_cases(source, config):
                for file in (file for case in stored.cases if case.part == "training" for file in case.label_files):
                    self._labels.add((file.name, stored.digests.get(str(file), "")))
                    self._folders[file.name].add(file.parent.name)
                self._labels.update(migrations.training_labels(source if source.is_dir() else source.parent))
            if source.is_file() or (source / "last.pt").exists():
                self._records.append(read_record(source))

    def __contains__(self, truth: Case) -> bool:
        if self._labels and self._is_training_label(truth.label_files):
            return True
        scans = truth.images or self._scans_of.get(truth.label_files[0].resolve(), ())
        digests = [self._store.digest(scan) for scan in scans if self._records and scan.exists()]
        return any(record.has_trained_on(digests) for record in self._records)

    def _is_training_label(self, files: Sequence[Path]) -> bool:
        if not all((file.name, self._store.digest(file)) in self._labels for file in files):
            return False
        folders = self._folders[files[0].name]
        if len(folders) > 1 and files[0].parent.name not in folders:  # one empty seg.nii.gz is like another
            return any(segment_names(file) or open_volume(file).read().any() for file in files)
        return True


def read_scores_file(path: Path) -> Scores:
    """The scores that `Scores.as_json` wrote. The means are taken anew from the cases."""
    try:
        content = json.loads(read_text(path, MAX_BYTES), parse_float=_number)
        scores = _from_json(content)
    except OSError as error:
        raise ConfigError(f"{path} can't be read: {error.strerror}.") from error
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(str(part) for part in first["loc"])
        raise ConfigError(f"{path} is damaged at {place}: {first['msg']}. {_CURE}") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} does not hold segpilot's scores: {error}. {_CURE}") from error

    stored_mean = content.get("mean_dice")
    if isinstance(stored_mean, float) and not math.isclose(stored_mean, scores.mean_dice or 0):
        log.warning("%s was edited: its mean_dice is not that of its cases. The cases' scores are used.", path)
    return scores


def _number(text: str) -> float:
    if abs(float(text)) > MAX_VALUE:
        raise ValueError(f"{text} is no score")
    return float(text)


def _from_json(content: Any) -> Scores:
    if not isinstance(content, dict) or not content.get("cases"):
        raise ValueError("it lists no cases")
    if content.get("format", 1) != 1:
        raise ValueError(f"its format is {content['format']!r}, and this release reads format 1")
    adapter = TypeAdapter(Scores)
    outline = adapter.validate_python(content)  # from here on, the content is known to have the right shape
    _check_cases_agree(outline)
    content = migrations.upgrade_scores(content)
    own_metrics = content.get("own_metrics", [])

    for case in content["cases"]:
        for entry in case["classes"] + case["regions"]:
            for key in (*METRICS, *VOLUMES, *own_metrics):
                if key not in entry:
                    raise ValueError(f"the case {case['name']} has no {key} for {entry['name']}")
            entry["own"] = {metric: entry[metric] for metric in own_metrics}
    return adapter.validate_python(content)


def _check_cases_agree(scores: Scores) -> None:
    first = scores.cases[0]
    if not first.classes or any(structure.id is None for structure in first.classes):
        raise ValueError(f"the case {first.name} lacks its classes or their ids")
    for case in scores.cases:
        if any(case.names_of(kind) != first.names_of(kind) for kind in KINDS):
            raise ValueError(f"the cases {first.name} and {case.name} have different classes or regions")
    if repeated := _repeated_names(scores.cases):
        raise ValueError(f"it lists the case {repeated[0]} more than once")
