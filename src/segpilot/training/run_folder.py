"""A run's folder: who may write to it, what it records, and whether a run in it can go on."""

import logging
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout

from segpilot.config.resolver import run_folder
from segpilot.config.yaml_text import dump
from segpilot.errors import ConfigError, Interrupted, SegpilotError
from segpilot.files import write_json, write_text
from segpilot.modeling.checkpoints import Checkpoint, read_checkpoint, write_checkpoint
from segpilot.preflight.run import Report
from segpilot.training.resume import check_resumable
from segpilot.training.state import State


class RunFolder:
    def __init__(self, report: Report) -> None:
        self.path, self._report, survey = run_folder(report.config), report, report.survey
        self._split = {
            part: [case.name for case, _ in survey.scanned if case.part == part] for part in ("training", "validation")
        }
        self._digests = {os.path.abspath(f): d for _, facts in survey.scanned for f, d in facts.digests.items()}

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Hold the folder, and log into it. The system lets go of the lock however the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        entries = {entry.name for entry in self.path.iterdir() if not entry.name.startswith((".", "fold_"))}
        if entries and "train.log" not in entries and not (resume and "last.pt" in entries):
            raise ConfigError(f"run_dir: {self.path} holds other files. Choose an empty or a new folder.")
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise ConfigError(f"run_dir: another process is training in {self.path}. Choose another.") from None
        handler = logging.FileHandler(self.path / "train.log", encoding="utf-8", delay=True)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        try:
            self._refuse_to_overwrite(resume)
            (self.path / "train.log").touch()
            for leftover in (*self.path.glob(".partial-*"), *self.path.glob("validation/.partial-*")):
                leftover.unlink()
            logging.getLogger("segpilot").addHandler(handler)
            yield
        except (SegpilotError, Interrupted) as error:
            if handler in logging.getLogger("segpilot").handlers:
                handler.handle(logging.makeLogRecord({"msg": str(error), "levelname": "ERROR"}))
            raise
        finally:
            logging.getLogger("segpilot").removeHandler(handler)
            with suppress(OSError):  # a full disk has been reported already
                handler.close()
            lock.release()

    def _refuse_to_overwrite(self, resume: bool) -> None:
        results = [name for name in ("last.pt", "best.pt", "metrics.json") if (self.path / name).exists()]
        if results and not resume:
            raise ConfigError(f"run_dir: {self.path} holds a run. Add --resume to go on, or --set run_dir=ANOTHER.")
        if "metrics.json" in results and "last.pt" not in results:
            raise ConfigError(f"run_dir: {self.path} holds a finished run without its last.pt. Choose another.")

    def checkpoint_to_resume(self) -> Checkpoint | None:
        if not (self.path / "last.pt").exists():
            return None
        checkpoint = read_checkpoint(self.path)
        check_resumable(checkpoint, self._report.config, self._split, self._digests)
        return checkpoint

    def record_start(self, state: State, processes: int) -> None:
        config = self._report.config
        write_text(self.path / "config.yaml", dump(config.plain()))
        write_json(self.path / "preflight.json", self._report.as_json())
        labels = [
            [file.name, facts.digests[str(file)]]
            for case, facts in self._report.survey.scanned
            for file in (case.label_files if case.part == "training" else ())
        ]
        write_json(self.path / "split.json", {"format": 1, **self._split, "training_labels": labels})
        record = {
            "format": 1,
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "from_step": state.step,
            "command": sys.argv,
            "git_commit": _git_commit(),
            "versions": _versions(),
            "device": str(state.runtime),
            "processes": processes,
            "seed": config.seed,
            "data_xxh3": self._digests,
        }
        write_json(self.path / "launches" / f"from_step_{state.step}.json", record)

    def save(self, state: State, as_best: bool) -> None:
        weights = state.model.state_dict()
        if not torch.stack([tensor.isfinite().all() for tensor in weights.values()]).all():
            raise SegpilotError(
                f"The weights are not finite at step {state.step}, so they were not saved. Lower optimizer.lr."
            )
        survey = self._report.survey
        fields = [facts.field_of_view for case, facts in survey.scanned if case.part == "training"]
        content: dict[str, Any] = {
            "config": self._report.config.plain(),
            "step": state.step,
            "state_dict": _on_cpu(weights),
            "source_values": survey.label_map.source_values(survey.source_voxels),
            "channel_names": survey.dataset.channels,
            "field_of_view": [np.min(fields, axis=0).tolist(), np.max(fields, axis=0).tolist()],
        }
        if as_best:  # first, so that last.pt never tells of a best.pt that isn't there
            write_checkpoint(self.path / "best.pt", content)
        training = _on_cpu(state.to_resume()) | {"split": self._split, "digests": [*self._digests.values()]}
        write_checkpoint(self.path / "last.pt", content | {"training": training})


def _on_cpu(value: Any) -> Any:
    """So that a checkpoint loads on a machine without a GPU."""
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    return value.cpu().contiguous() if isinstance(value, torch.Tensor) else value


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("segpilot", "monai", "numpy", "nibabel", "scipy"):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def _git_commit() -> str | None:
    """Of this source tree, with "-dirty" if it has been changed. None if it is installed without git."""
    tree = Path(__file__).parents[3]
    with suppress(OSError, subprocess.CalledProcessError):
        if (tree / ".git").exists():
            describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.check_output(describe, cwd=tree, text=True, stderr=subprocess.DEVNULL).strip()
    return None
