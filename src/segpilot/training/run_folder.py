"""A run's folder: who may write to it, and what it records of the run and of its data."""

import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from segpilot.config import Config
from segpilot.config.yaml_text import dump
from segpilot.datasets.cases import Case, Dataset
from segpilot.datasets.stored import write_cases
from segpilot.errors import ConfigError, Interrupted, SegpilotError
from segpilot.files import write_json, write_text
from segpilot.formats.digests import source_digest
from segpilot.guard import RUN_FILES, holds_a_run
from segpilot.preflight import Report
from segpilot.preflight.fingerprint import Fingerprint
from segpilot.preflight.rules.fine_tuning import scan_digests
from segpilot.runtime.checkpoints import installed_versions, write_checkpoint
from segpilot.runtime.devices import Runtime

_STORABLE = (type(None), bool, int, float, str, bytes, torch.Size, torch.dtype, np.float32, np.float64, np.int64)


@dataclass(frozen=True)
class CheckedCase:
    """A case, and the digests of the files that the preflight read. Only those very bytes are trained on."""

    case: Case
    digests: dict[str, str]


@dataclass(frozen=True)
class TrainingData:
    config: Config  # completed with the data set's names and spacing
    training: list[CheckedCase]
    validation: list[CheckedCase]
    unlabelled: list[CheckedCase]
    source_values: list[int]  # the value that the label files have for each class
    channel_names: list[str]  # the words that mark each channel's file
    trained_on: frozenset[str]  # the digests of the scans that it learns from
    fingerprint: Fingerprint
    dataset: Dataset
    findings: dict[str, Any]  # the content of preflight.json

    @classmethod
    def of(cls, report: Report) -> "TrainingData":
        survey = report.survey
        parts: dict[str | None, list[CheckedCase]] = {"training": [], "validation": [], "unlabelled": []}
        trained_on: set[str] = set()
        for scanned in survey.scanned:
            parts[scanned.case.part].append(CheckedCase(scanned.case, scanned.facts.digests))
            if scanned.case.part != "validation":
                trained_on.update(scan_digests(scanned))
        if not report.ok or not parts["training"]:
            raise SegpilotError("Training needs a passed preflight, and at least one case to train on.")
        if not parts["validation"] and report.config.data.fold != "all":
            raise SegpilotError("No case is left to validate on. Add one, or set data.fold: all to train without.")

        return cls(
            config=report.config,
            training=parts["training"],
            validation=parts["validation"],
            unlabelled=parts["unlabelled"],
            source_values=survey.label_map.source_values(survey.source_voxels),
            channel_names=list(survey.dataset.channels),
            trained_on=frozenset(trained_on),
            fingerprint=Fingerprint.of(survey),
            dataset=survey.dataset,
            findings=report.as_json(),
        )

    @property
    def cases(self) -> list[CheckedCase]:
        return [*self.training, *self.validation, *self.unlabelled]

    @property
    def split(self) -> dict[str, list[str]]:
        return {
            "training": [checked.case.name for checked in self.training],
            "validation": [checked.case.name for checked in self.validation],
        }

    @property
    def digests(self) -> dict[str, str]:
        """Of every file, by its absolute path."""
        return {os.path.abspath(file): digest for checked in self.cases for file, digest in checked.digests.items()}


class RunFolder:
    def __init__(self, path: Path, data: TrainingData) -> None:
        self.path = path
        self.data = data
        self.trained_on = set(data.trained_on)  # and those of the weights that it starts from

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Hold the folder, and log into it. The system lets go of the lock however the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._refuse_other_files()
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise ConfigError(f"run_dir: another process is training in {self.path}. Choose another.") from None
        try:
            self._refuse_to_overwrite(resume)
            for leftover in (*self.path.glob(".partial-*"), *self.path.glob("validation/.partial-*")):
                leftover.unlink()
            with _logging_to(self.path / "train.log"):
                yield
        finally:
            lock.release()

    def _refuse_other_files(self) -> None:
        names = {entry.name for entry in self.path.iterdir() if not entry.name.startswith((".", "fold_"))}
        if not names:
            return
        # A shell may have opened the log already, and a checkpoint may have been copied here to be resumed.
        may_be_there = {"train.log", "last.pt", "best.pt"}
        would_be_replaced = {file.name for pattern in RUN_FILES for file in self.path.glob(pattern)} - may_be_there
        is_in_the_way = any(not name.startswith(".") for name in would_be_replaced)
        if holds_a_run(self.path) or (names & {"train.log", "last.pt"} and not is_in_the_way):
            return
        raise ConfigError(f"run_dir: {self.path} holds other files. Choose an empty or a new folder.")

    def _refuse_to_overwrite(self, resume: bool) -> None:
        results = [name for name in ("last.pt", "best.pt", "metrics.json") if (self.path / name).exists()]
        if results and not resume:
            raise ConfigError(f"run_dir: {self.path} holds a run. Start anew with --set run_dir=NEW, or add --resume.")
        if "metrics.json" in results and "last.pt" not in results:
            raise ConfigError(f"run_dir: {self.path} holds a finished run without its last.pt. Choose another.")

    def record_start(self, step: int, runtime: Runtime, processes: int) -> None:
        launch = {
            "format": 1,
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "from_step": step,
            "command": sys.argv,
            "git_commit": _git_commit(),
            "source_xxh3": source_digest("segpilot"),
            "versions": installed_versions(),
            "device": str(runtime),
            "processes": processes,
            "seed": self.data.config.seed,
            "data_xxh3": self.data.digests,
        }
        write_json(self.path / "launches" / f"from_step_{step}.json", launch)  # first: it marks the folder as ours
        write_text(self.path / "config.yaml", dump(self.data.config.plain()))
        write_json(self.path / "preflight.json", self.data.findings)
        cases = [checked.case for checked in self.data.cases]
        digests = {file: digest for checked in self.data.cases for file, digest in checked.digests.items()}
        write_cases(self.path, self.data.dataset, cases, digests, self.data.config.data.root)
        if self.data.dataset.table_update:
            self.data.dataset.table_update.save()

    def save(
        self,
        step: int,
        weights: dict[str, torch.Tensor],
        probe: dict[str, Any],
        training: dict[str, Any],
        is_best: bool,
    ) -> None:
        """Write last.pt, with all that resuming needs, and best.pt without it."""
        if not torch.stack([tensor.isfinite().all() for tensor in weights.values()]).all():
            raise SegpilotError(
                f"The weights are not finite at step {step}, so they were not saved. Lower optimizer.lr."
            )
        check_storable(training)
        content = {
            "config": self.data.config.plain(),
            "step": step,
            "state_dict": weights,
            "source_values": self.data.source_values,
            "channel_names": self.data.channel_names,
            "trained_on": sorted(self.trained_on),
            "probe": probe,
            "fingerprint": self.data.fingerprint.as_json(),
        }
        if is_best:  # first, so that last.pt never tells of a best.pt that isn't there
            write_checkpoint(self.path / "best.pt", content)
        on_data = {"split": self.data.split, "digests": list(self.data.digests.values())}
        write_checkpoint(self.path / "last.pt", content | {"training": training | on_data})


def _git_commit() -> str | None:
    """Of this source tree, with "-dirty" if it has been changed. None if it is installed without git."""
    tree = Path(__file__).parents[3]
    with suppress(OSError, subprocess.CalledProcessError):
        if (tree / ".git").exists():
            describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.check_output(describe, cwd=tree, text=True, stderr=subprocess.DEVNULL).strip()
    return None


def check_storable(state: Any, place: str = "state_dict()") -> None:
    """Checkpoints are read without running code, so one with any other object in it could never be opened."""
    if isinstance(state, dict):
        for key, item in state.items():
            if place == "state_dict()" and key in ("split", "digests"):
                raise ConfigError(f"trainer: a checkpoint has its own '{key}'. Rename that key of {place}.")
            check_storable(key, place)
            check_storable(item, f"{place}[{key!r}]")
    elif type(state) in (list, tuple, set):
        for index, item in enumerate(state):
            check_storable(item, f"{place}[{index}]")
    elif not isinstance(state, torch.Tensor) and type(state) not in _STORABLE:
        raise ConfigError(
            f"trainer: its {place} is a {type(state).__name__}, which a checkpoint can't hold. Store tensors, "
            "numbers and text, or lists and dictionaries of them."
        )


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the checkpoint that can't be saved."""


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """Append what segpilot logs to a file, with the error that ends the block. Logging is left as it was found."""
    log_file = _LogFile(path, encoding="utf-8", errors="backslashreplace")
    log_file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("segpilot")
    handlers: list[logging.Handler] = [log_file]
    if not logger.hasHandlers() and logging.lastResort:  # it shows warnings only as long as there is no handler
        handlers.append(logging.lastResort)
    level = logger.level

    if not logger.isEnabledFor(logging.INFO):
        logger.setLevel(logging.INFO)
    for handler in handlers:
        logger.addHandler(handler)
    try:
        yield
    except (SegpilotError, Interrupted) as error:
        log_file.handle(logging.makeLogRecord({"msg": str(error), "levelname": "ERROR"}))
        raise
    finally:
        for handler in handlers:
            logger.removeHandler(handler)
        logger.setLevel(level)
        with suppress(OSError):
            log_file.close()
