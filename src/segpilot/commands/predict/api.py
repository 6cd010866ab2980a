"""segpilot.predict: a mask for each scan."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from segpilot.config import load_config
from segpilot.core.predictor import Predictor
from segpilot.datasets.cases import Case
from segpilot.datasets.drafts import is_in_drafts, scan_of
from segpilot.datasets.stored import read_cases
from segpilot.errors import ConfigError, SegpilotError, explaining_file_errors
from segpilot.formats.writers import mask_format
from segpilot.guard import Guard, is_our_report
from segpilot.inference.mask_folder import MaskFolder, Predictions, predict_cases
from segpilot.inference.prediction import SIDE_FILES, as_paths, scans_for
from segpilot.progress import Progress, silent
from segpilot.text import counted, listed

log = logging.getLogger(__name__)

DRAFTS_NAMED = 5
Paths = str | Path | Sequence[str | Path]


@explaining_file_errors()
def predict(
    run: Paths,
    inputs: Paths,
    out: str | Path,
    overrides: Sequence[str] = (),
    *,
    format: str | None = None,
    probabilities: bool = False,
    overwrite: bool = False,
    html: str | Path | None = None,
    config: str | Path | None = None,
    trust_imports: bool = False,
    progress: Progress = silent,
) -> Predictions:
    """Write a mask for each scan, and a table of their volumes and confidences.

    A scan that fails stops no other. When the rest are written, a SegpilotError names it. A scan is skipped if
    `out` holds the mask that these models have made from it, with these settings.

    Args:
        run: A run's folder or a checkpoint. Several are averaged.
        inputs: Files, folders, DICOM exports, or datalists with a test section.
        out: The folder for the masks. Within the run's `data.drafts`, scans that have a label are skipped.
        overrides: Changes to the stored config, such as ["inference.mirror=true"].
        format: "nifti", "nrrd", "png", "tiff", or for DICOM scans "dicom-seg" or "rtstruct". By default, a picture
            gets its own format, and all else NIfTI.
        probabilities: Also write each class's probability, into out/probabilities.
        overwrite: Predict every scan anew, and replace its uncorrected prediction. Nothing else is ever replaced.
        html: A page to write, which shows each mask on its scan.
        config: Describes a checkpoint that segpilot didn't write.
        trust_imports: Lets a checkpoint import the network, the preprocessing and the predictor that it names.
        progress: Is told before each scan.

    Example:
        done = segpilot.predict("runs/mine", "scans", "masks")
        done.masks["case_7"], done.summaries["case_7"].confidence
    """
    paths = as_paths(inputs, "inputs")
    out = Path(out)
    if format is not None:
        mask_format(format)
    Guard.check_folder(out, "--out")
    predictor = Predictor.load(run, overrides=overrides, config=config, trust_imports=trust_imports)
    found = scans_for(predictor.models[0], paths, out)

    known, are_drafts = _cases_of_runs(predictor, out, overrides)
    labels = [file for case in known for file in case.label_files]  # a prediction may have become a label
    guard = Guard([*found.files(), *labels])
    if are_drafts:
        found.cases = _without_known_scans(found.cases, known)
    folder = MaskFolder(out, format, probabilities, overwrite, guard)
    for case in found.cases:
        folder.format_of(case).check(case.images[0])
    for name in SIDE_FILES:
        guard.check(out / name, "--out", lambda file: True)  # a table that isn't ours is moved aside, or kept
    if probabilities:
        guard.check_folder(out / "probabilities", "--out")
    if html is not None:
        guard.check(html, "--html", is_our_report)
        if Path(html).suffix.lower() not in (".html", ".htm"):
            raise ConfigError(f"--html: the name {html} must end in .html.")
    for name, reason in found.refused.items():
        log.error("%s: %s", name, reason)

    models = counted(len(predictor.models), "model")
    log.info("Found %s. Using %s on %s.", counted(len(found.cases), "scan"), models, predictor.runtime)
    done = predict_cases(predictor, found.cases, folder, progress)
    log.info("Wrote %s to %s.", counted(len(done.masks) - len(done.skipped), "mask"), out)
    if done.skipped:
        log.info("Kept %s that this model had made already.", counted(len(done.skipped), "mask"))
    if done.corrected:
        log.info("Corrected since: %s.", listed(done.corrected))
    _warn_of_structures(done)
    if are_drafts:
        _name_least_confident(done)
    failed = found.refused | done.failed
    if html is not None and done.masks:
        from segpilot.commands.predict.page import write_predictions_page  # matplotlib is slow to import

        write_predictions_page(
            Path(html), found.cases, done.masks, done.summaries, predictor.config, failed, progress, done.corrected
        )
        log.info("The masks are shown in %s.", html)
    if failed:
        raise PredictionError(failed)
    return done


def _warn_of_structures(done: Predictions) -> None:
    """Say each flag once, with the masks that have it. Flags that the same masks have share a line."""
    cases_by_flag = defaultdict(list)
    for name, summary in done.summaries.items():
        if name not in done.corrected:
            for flag in summary.structure_flags:
                cases_by_flag[flag].append(name)
    flags_by_cases = defaultdict(list)
    for flag, names in cases_by_flag.items():
        flags_by_cases[tuple(names)].append(flag)
    for cases, flags in flags_by_cases.items():
        log.warning("In %s (%s), %s.", counted(len(cases), "mask"), listed(cases), listed(flags))


def _cases_of_runs(predictor: Predictor, out: Path, overrides: Sequence[str]) -> tuple[list[Case], bool]:
    """The cases that the models' runs had, and whether `out` lies in the `data.drafts` of one of them."""
    cases: list[Case] = []
    are_drafts = False
    for run in (model.path.parent for model in predictor.models if model.path):
        with suppress(SegpilotError):  # a checkpoint by itself, or a run with a damaged table, can still predict
            data = load_config(run / "config.yaml", overrides).data
            cases += read_cases(run, data.root).cases
            are_drafts |= is_in_drafts(out, data)
    return cases, are_drafts


def _without_known_scans(scans: list[Case], known: list[Case]) -> list[Case]:
    """A scan needs no draft if it has a label, or is in the test set."""
    taken = {scan_of(case) for case in known if case.part != "unlabelled"}
    left = [case for case in scans if scan_of(case) not in taken]
    if len(left) < len(scans):
        log.info(
            "Skipped %s that the data set has a label for, or keeps as test cases.",
            counted(len(scans) - len(left), "scan"),
        )
    return left


def _name_least_confident(done: Predictions) -> None:
    drafts = [name for name in done.masks if name not in done.corrected]
    drafts.sort(key=lambda name: done.summaries[name].rank)
    if drafts:
        files = "".join(f"\n  {done.masks[name]}" for name in drafts[:DRAFTS_NAMED])
        log.info("Correct these least confident drafts first, save each under its own name, and train again:%s", files)


class PredictionError(SegpilotError):
    """Some scans have no mask. `reasons` says why, by the case's name."""

    def __init__(self, reasons: dict[str, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons

    def __str__(self) -> str:
        first = min(self.reasons)
        return f"{self.summary}\n{first}: {self.reasons[first]}"

    @property
    def summary(self) -> str:
        return f"No mask for {listed(sorted(self.reasons), 20)}."
