"""`segpilot.cross_validate`: train each fold that is missing, and pool their scores."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from segpilot.commands.train.api import as_config, train
from segpilot.config import Config, load_config
from segpilot.config.changes import as_begun, changes
from segpilot.config.resolver import run_folder
from segpilot.config.yaml_text import inline
from segpilot.core.callbacks import Callback
from segpilot.datasets.cases import Case
from segpilot.datasets.discovery.layouts import read_dataset
from segpilot.datasets.splits import fold_count
from segpilot.datasets.stored import TABLE_NAME, read_cases
from segpilot.datasets.table import table_rows
from segpilot.errors import ConfigError, SegpilotError, explaining_file_errors
from segpilot.evaluation.runs import has_trained_since_scoring, pool, read_scores_file
from segpilot.evaluation.scores import Scores
from segpilot.files import write_json
from segpilot.formats.checkpoint import read_record
from segpilot.formats.digests import Store
from segpilot.guard import POOLED_FILES, Guard, holds_a_run, is_our_report
from segpilot.preflight import Report, check
from segpilot.progress import Progress, silent
from segpilot.text import counted, listed

# Folds may differ in these, which say where and how fast a fold ran, or are chosen for each fold.
_FREE_KEYS = (
    "run_dir",
    "cache_dir",
    "device",
    "callbacks",
    "preflight",
    "train.loader_threads",
    "train.save_every_minutes",
    "data.root",
    "data.cases",
    "data.fold",
)
# The preflight fills these in where the config leaves them out.
_COMPLETED_KEYS = ("class_names", "regions", "labels", "preprocess.spacing")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CrossValidation:
    """`scores` has every case once, as the fold that didn't train on it predicted it."""

    folder: Path
    folds: list[Path]
    scores: Scores


@explaining_file_errors()
def cross_validate(
    config: str | Path | Config,
    overrides: Sequence[str] = (),
    *,
    callbacks: Sequence[Callback] = (),
    progress: Progress = silent,
    on_preflight: Callable[[Report], None] | None = None,
) -> CrossValidation:
    """Train each fold that is missing, resume those that are unfinished, and pool their scores.

    The arguments are those of `segpilot.train`. The pooled scores are written to cross-validation.json and
    cross-validation.html in `run_dir`.

    Example:
        result = segpilot.cross_validate("configs/mine.yaml")
        ensemble = segpilot.Predictor.load(result.folds)
    """
    from segpilot.commands.evaluate.page import write_scores_page  # matplotlib is slow to import

    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ConfigError("cross-validate runs in one process. Under torchrun, train each fold with --set data.fold=K.")
    settings = as_config(config, [*overrides, "data.fold=0"])
    root = Path(settings.run_dir)
    scores_file, page_file = (root / name for name in POOLED_FILES)
    if holds_a_run(root):
        raise ConfigError(f"run_dir: {root} holds a single run. Give the folds a folder with --set run_dir=ANOTHER.")
    for file in scores_file, page_file:
        Guard().check(file, "run_dir", is_our_report, by_its_run=True)

    begun = _begun(root)
    if begun:  # later folds train as the first did, and on its cases
        settings = as_begun(settings, read_record(begun[0]).config())
        pinned = _with_cases_of(begun, settings)
        _warn_of_another_table(begun[0], settings)
        settings = pinned
    count = fold_count(read_dataset(settings), settings.data)
    folds = [as_config(settings, [f"data.fold={number}", f"data.folds={max(count, 2)}"]) for number in range(count)]
    missing = [fold for fold in folds if not _is_finished(fold)]
    _check_all(missing, begun, progress, on_preflight)
    for fold in missing:
        log.info("Training fold %s. The folds are 0 to %d.", fold.data.fold, count - 1)
        fold = _with_cases_of(_begun(root), fold)  # the data set may have changed while the last fold trained
        train(fold, resume=True, callbacks=callbacks, progress=progress, on_preflight=_show_errors(on_preflight))

    folders = [run_folder(fold) for fold in folds]
    scores = replace(pool(folders), step=None)
    write_json(scores_file, scores.as_json())
    write_scores_page(scores, page_file, config=settings)
    log.info("Pooled %d folds into %s and %s.", count, scores_file, page_file)
    return CrossValidation(root, folders, scores)


def _begun(root: Path) -> list[Path]:
    return [checkpoint.parent for checkpoint in sorted(root.glob("fold_[0-9]*/last.pt"))]


def _with_cases_of(begun: list[Path], config: Config) -> Config:
    """The config with the table of the first fold that was begun. Raises a ConfigError if a file has changed since."""
    stored = {folder: read_cases(folder, config.data.root) for folder in begun}
    for folder, cases in stored.items():
        if changed := cases.changed_files(Store(config.cache_dir)):
            raise ConfigError(
                f"{counted(len(changed), 'file')} changed or went missing since {folder} was trained: "
                f"{listed(changed, 3)}. Its scores are out of date, and can't be pooled with new ones. Choose another "
                f"run_dir to train all folds anew. `segpilot evaluate --run {folder.parent}` shows the old scores."
            )
    if not begun or all(case.fold is None for case in stored[begun[0]].cases):  # `_check_all` sees that the folds fit
        return config
    return as_config(config, [f"data.cases={inline(str(begun[0] / TABLE_NAME))}"])


def _warn_of_another_table(first: Path, config: Config) -> None:
    """Name the cases that were added, left out or corrected since the `first` fold was trained."""
    root = Path(config.data.root)
    before = {case.name: case for case in read_cases(first, root).cases if case.part != "unlabelled"}
    today = {case.name: case for case in read_dataset(config).cases if case.part != "unlabelled"}
    differences = {
        "added": today.keys() - before.keys(),
        "left out": before.keys() - today.keys(),
        "changed in the table of cases": {
            name for name in before.keys() & today.keys() if _has_changed(before[name], today[name], root)
        },
    }
    for what, names in differences.items():
        if names:
            log.warning(
                "Cases were %s since %s was trained: %s. This cross-validation keeps its own table. To follow the "
                "changes, choose another run_dir.",
                what,
                first,
                listed(sorted(names), 5),
            )


def _has_changed(before: Case, now: Case, root: Path) -> bool:
    """Whether a case has other files, classes or another fold by now, or has joined or left the test set."""
    if before.fold not in (None, now.fold) or before.is_used_with_label != now.is_used_with_label:
        return True
    if not before.images:  # the run knows only its cases' names
        return False
    rows = table_rows([Case("", case.images, case.label, case.structures) for case in (before, now)], root)
    return rows[0] != rows[1] or before.annotated != now.annotated


def _is_finished(fold: Config) -> bool:
    """Raises a ConfigError for a fold that was finished with other settings, which must not be pooled."""
    folder = run_folder(fold)
    if not (folder / "metrics.json").exists() or has_trained_since_scoring(folder):
        if (folder / "last.pt").exists():
            log.info(
                "Fold %s is unfinished, and is resumed at step %d.", fold.data.fold, read_record(folder).content["step"]
            )
        return False
    stored = load_config(folder / "config.yaml")
    free_keys = list(_FREE_KEYS)
    if fold.inference.choose_postprocessing:
        free_keys += ["inference.keep_pieces", "inference.min_component_ml"]
    for change in changes(stored, fold):
        is_from_the_data = change.is_under(*_COMPLETED_KEYS) and not change.new
        if not change.is_under(*free_keys) and not is_from_the_data:
            raise ConfigError(
                f"{folder} was trained with other settings, so it can't be pooled with new folds. {change}. "
                "Undo that, or choose another run_dir."
            )
    if read_scores_file(folder / "metrics.json").unscored:
        return False  # a smoke test has scored only one case
    log.info("Fold %s is finished.", fold.data.fold)
    return True


def _check_all(
    folds: list[Config], begun: list[Path], progress: Progress, on_preflight: Callable[[Report], None] | None
) -> None:
    """A leak in the last fold should not come to light after the others have trained for days."""
    for index, fold in enumerate(folds):
        if (run_folder(fold) / "last.pt").exists():
            continue  # it has passed, and keeps its own split
        report = check(fold, progress)
        if on_preflight and (index == 0 or not report.ok):
            on_preflight(report)
        if not report.ok:
            errors = [] if on_preflight else [item.message for item in report.findings if item.severity == "error"]
            raise SegpilotError(
                "\n".join([f"The preflight of fold {fold.data.fold} failed, so nothing was trained.", *errors])
            )
        validating = {case.name for case, _ in report.survey.scanned if case.part == "validation"}
        for folder in begun:
            if twice := validating.intersection(read_cases(folder, fold.data.root).names("validation")):
                raise ConfigError(
                    f"The folds have changed since {folder} was trained: {listed(sorted(twice), 3)} would validate in "
                    f"fold {fold.data.fold} too. Choose another run_dir, or move the added cases away."
                )


def _show_errors(on_preflight: Callable[[Report], None] | None) -> Callable[[Report], None] | None:
    """The report has been shown once, and is shown again only if it has turned bad since."""
    if on_preflight is None:
        return None
    return lambda report: None if report.ok else on_preflight(report)
