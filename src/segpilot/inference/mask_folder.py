"""Many scans to a folder of masks: which files go there, which are done already, and which may be replaced."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from filelock import FileLock

from segpilot.datasets.cases import Case
from segpilot.datasets.drafts import RECEIPTS, Draft, receipt_file
from segpilot.errors import ConfigError, SegpilotError, explaining_file_errors
from segpilot.files import write_text
from segpilot.formats.colours import write_colour_tables
from segpilot.formats.digests import Store, key_of
from segpilot.formats.nifti import write_nifti
from segpilot.formats.provenance import HIDDEN_FOLDER, is_uncorrected_prediction, read_provenance
from segpilot.formats.writers import MaskFormat, default_format, mask_format
from segpilot.guard import Guard
from segpilot.inference.confidence import CaseSummary
from segpilot.inference.prediction import TABLE_NAME, Prediction, PreparedScan, check_replaceable
from segpilot.inference.prediction_table import append_rows, update_table
from segpilot.parallel import prefetch
from segpilot.progress import Progress, silent
from segpilot.text import counted

if TYPE_CHECKING:
    from segpilot.core.predictor import Predictor

log = logging.getLogger(__name__)

# These settings say where and how fast a mask is computed, so a prediction may carry on with other values.
_NOT_OF_THE_MASK: dict[str, Any] = {
    **dict.fromkeys(["device", "precision", "cache_dir", "run_dir", "preflight"], True),
    "inference": {"batch_size", "engine"},
}


@dataclass
class Predictions:
    """What came of predicting some cases. Each dictionary is by the case's name."""

    folder: Path
    masks: dict[str, Path] = field(default_factory=dict)
    summaries: dict[str, CaseSummary] = field(default_factory=dict)  # the rows of predictions.csv
    failed: dict[str, str] = field(default_factory=dict)  # why a case has no mask
    skipped: list[str] = field(default_factory=list)  # those of `masks` that an earlier call had made
    corrected: list[str] = field(default_factory=list)  # those of `skipped` that somebody has changed since

    @property
    def table(self) -> Path:
        return self.folder / TABLE_NAME

    def fail(self, case: str, reason: object) -> None:
        log.error("%s: %s", case, reason)
        self.failed[case] = str(reason)


class Receipt(Draft):
    """What a folder remembers of a mask, so that a later call can carry on."""

    job: str  # as in `Provenance`
    summary: CaseSummary
    frames: Sequence[CaseSummary]


@dataclass(frozen=True)
class MaskFolder:
    """Where and how to write each case's prediction, as the arguments of `segpilot.predict` say."""

    path: Path
    format: str | None = None
    probabilities: bool = False
    overwrite: bool = False
    guard: Guard | None = None  # knows the inputs. Without one, the folder is a run's own, and any file is replaced

    def format_of(self, case: Case) -> MaskFormat:
        return mask_format(self.format) if self.format else default_format(case.images[0])

    def mask_file(self, case: Case) -> Path:
        return self.path / f"{case.name}{self.format_of(case).ending}"

    def probabilities_file(self, case: Case) -> Path:
        return self.path / "probabilities" / f"{case.name}.nii.gz"

    def done_before(self, case: Case, job: str) -> Receipt | None:
        """The case's receipt, if this very job has written its files, and they aren't to be overwritten."""
        mask = self.mask_file(case)
        lacks_probabilities = self.probabilities and not self.probabilities_file(case).exists()
        if self.overwrite or lacks_probabilities or not mask.is_file():
            return None
        receipt = Receipt.read(mask)
        record = read_provenance(mask)  # another prediction may have been copied over the mask
        return receipt if receipt and receipt.job == job and (record is None or record.job == job) else None

    def check_case(self, case: Case, job: str, scan: str | None = None) -> None:
        """Raise a SegpilotError unless a case's files may be written. `scan` is its digest, once that is known."""
        if self.guard is None:
            return
        mask = self.mask_file(case)
        files = [mask]
        if self.probabilities or mask.exists():
            files.append(self.probabilities_file(case))
        check_replaceable(mask, scan)
        try:
            self.guard.check(mask, "--out", is_uncorrected_prediction)
            for file in files[1:]:
                self.guard.check(file, "--out", lambda _: (self.path / TABLE_NAME).exists())
        except ConfigError as error:  # it concerns this case alone
            raise SegpilotError(str(error)) from error
        record = read_provenance(mask)
        if self.overwrite or (record and record.job == job):  # the same job finishes what it has left half done
            return
        for file in filter(os.path.lexists, files):
            raise SegpilotError(
                f"{file} exists, but isn't known to come from this scan, this model and these settings. "
                "Add --overwrite, or choose another --out."
            )

    def write(self, case: Case, prediction: Prediction, model: str) -> None:
        """The mask, its probabilities and its row of the table. Other processes may be writing here too."""
        mask = self.mask_file(case)
        job = prediction.provenance.job
        with self.locked():
            self.check_case(case, job, prediction.provenance.scan)
            if self.overwrite and mask.exists():
                self.probabilities_file(case).unlink(missing_ok=True)
            prediction.write(mask, self.format_of(case))
            if prediction.probabilities is not None:
                maps = np.moveaxis(prediction.probabilities, 0, -1)
                write_nifti(self.probabilities_file(case), maps, prediction.scan.grid, prediction.scan.nifti_header)
            append_rows(self.path / TABLE_NAME, prediction.frames or [prediction.summary], mask.name, model)
            if self.guard is not None:
                with suppress(ValueError):  # a name that isn't Unicode: its mask is predicted again next time
                    class_values = dict(zip(prediction.config.names, prediction.source_values, strict=True))
                    draft = Draft.of(case, mask, prediction.labels, class_values)
                    receipt = Receipt(**dict(draft), job=job, summary=prediction.summary, frames=prediction.frames)
                    write_text(receipt_file(mask), receipt.model_dump_json())

    def corrections(self) -> dict[str, str]:
        """For each mask's file name, whether it has been corrected since it was predicted: yes, no or deleted."""
        states = {}
        for file in (self.path / RECEIPTS).glob("*.json"):
            mask = self.path / file.stem
            if not mask.is_file():
                states[mask.name] = "deleted"
            elif receipt := Receipt.read(mask):
                states[mask.name] = "yes" if receipt.is_corrected(mask) else "no"
        return states

    def locked(self) -> AbstractContextManager:
        if self.guard is None:  # the run holds its folder already
            return nullcontext()
        (self.path / HIDDEN_FOLDER).mkdir(parents=True, exist_ok=True)
        return FileLock(self.path / HIDDEN_FOLDER / "lock")


def predict_cases(
    predictor: "Predictor",
    cases: Sequence[Case],
    out: Path | MaskFolder,
    progress: Progress = silent,
    check: bool = True,
) -> Predictions:
    """Write each case's mask, and the tables beside them. A case that fails is logged, and stops no other.

    A case whose mask is done already is skipped.
    Reading the next scan and writing the last mask overlap the network's work. A plain path as `out` is a run's own
    folder, whose NIfTI masks are replaced.
    """
    folder = out if isinstance(out, MaskFolder) else MaskFolder(out, "nifti")
    results = Predictions(folder.path)
    model = " + ".join(f"{each.name} ({each.digest[:8]})" for each in predictor.models)

    def prepare(case: Case) -> PreparedScan | Receipt | None:
        with _failing_alone(case, results.fail):
            job = _job(predictor, case) if folder.guard else ""
            if receipt := folder.done_before(case, job):
                return receipt
            folder.check_case(case, job)  # before the scan is read
            scan = predictor.prepare(case, check=check)
            folder.check_case(case, job, scan.provenance.scan)
            return replace(scan, provenance=scan.provenance.model_copy(update={"job": job}))
        return None

    def count(case: Case, summary: CaseSummary) -> None:
        results.masks[case.name] = folder.mask_file(case)
        results.summaries[case.name] = summary
        if len(results.masks) == 1:
            write_colour_tables(folder.path, predictor.config.names, predictor.models[0].source_values)

    def write(case: Case, prediction: Prediction) -> None:
        with _failing_alone(case, results.fail):
            folder.write(case, prediction, model)
            count(case, prediction.summary)

    def skip(case: Case, receipt: Receipt) -> None:
        with folder.locked():  # the table may have been deleted since
            append_rows(results.table, receipt.frames or [receipt.summary], folder.mask_file(case).name, model)
        results.skipped.append(case.name)
        count(case, receipt.summary)

    try:
        with ThreadPoolExecutor(1) as writer, closing(prefetch(prepare, cases, threads=1)) as scans:
            writing: Future[None] = writer.submit(lambda: None)
            for number, (case, scan) in enumerate(zip(cases, scans, strict=True)):
                progress("Predicting", number / len(cases), case.name)
                with _failing_alone(case, results.fail):
                    if isinstance(scan, Receipt):
                        writing.result()
                        skip(case, scan)
                    elif scan is not None:
                        prediction = predictor.segment(scan, folder.probabilities)
                        writing.result()
                        writing = writer.submit(write, case, prediction)
                        del prediction, scan  # or they would stay in memory during the next case
            writing.result()
    except KeyboardInterrupt:
        how = " The same command carries on from there." if folder.guard and not folder.overwrite else ""
        log.warning("Stopped with masks for %d of %s.%s", len(results.masks), counted(len(cases), "scan"), how)
        raise
    finally:
        if results.masks or (folder.path / RECEIPTS).is_dir():
            with folder.locked():
                corrections = folder.corrections()
                update_table(results.table, corrections)
            results.corrected = [name for name in results.skipped if corrections.get(results.masks[name].name) == "yes"]
    progress("Predicting", 1, f"{len(results.masks)} of {len(cases)}")
    return results


def _job(predictor: "Predictor", case: Case) -> str:
    """A digest of all that decides a case's mask, apart from the code."""
    store = Store(predictor.config.cache_dir)
    models = []
    for model in predictor.models:
        # Defaults are left out, or each key that a later release adds would change the digest.
        settings = model.config.model_dump(exclude=_NOT_OF_THE_MASK, exclude_defaults=True)
        if settings.get("inference") == {}:  # it differs from the default only in what was excluded
            del settings["inference"]
        models.append((model.digest, settings))
    try:
        return key_of([store.digest(file) for file in case.images], models)
    except OSError:
        predictor.prepare(case)  # the readers explain better what is wrong with a file
        raise


@contextmanager
def _failing_alone(case: Case, fail: Callable[[str, object], None]) -> Iterator[None]:
    try:
        with explaining_file_errors():
            yield
    except ConfigError:
        raise  # it would be the same for every case
    except SegpilotError as error:
        fail(case.name, error)
