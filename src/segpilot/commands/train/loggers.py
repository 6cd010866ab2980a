"""The callbacks that every run has. Change `default_callbacks` to swap one for your own."""

from __future__ import annotations

import logging
import time
from typing import TYPE_CHECKING

import numpy as np

from segpilot.config.resolver import mirrored_axes, planned_steps
from segpilot.core.callbacks import Callback
from segpilot.evaluation.scores import Scores
from segpilot.formats.grid import Grid
from segpilot.progress import Progress
from segpilot.text import listed

if TYPE_CHECKING:  # torch and matplotlib are imported where they are used, since the preflight comes first
    from segpilot.core.trainer import Trainer
    from segpilot.core.validation import Validation

STUCK_VALIDATIONS = 3
MOST_CLASSES_LOGGED = 8
WORST_CLASSES_LOGGED = 3  # where there are more; TensorBoard has all
log = logging.getLogger(__name__)


def default_callbacks(progress: Progress) -> list[Callback]:
    return [ProgressBar(progress), TextLog(), TensorBoard(), ReportPage()]


class ProgressBar(Callback):
    """Shows the share of the run's time that has passed. The validations and the final prediction count as well."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.steps_timed = 0
        self.step_seconds = 0.0  # the mean of recent steps
        self.validation_steps: float | None = None  # a validation takes as long as this many steps
        self.validation_began = 0.0

    def on_start(self, trainer: Trainer) -> None:
        self.last_event = time.monotonic()
        self.began = self.last_event - trainer.clock.seconds

    def on_step(self, trainer: Trainer) -> None:
        self.steps_timed += 1
        latest = time.monotonic() - self.last_event
        self.last_event += latest
        weight = max(1 / max(1, self.steps_timed - 1), 0.01)  # the slow first step is forgotten at once
        self.step_seconds += weight * (latest - self.step_seconds)
        losses = trainer.history.losses
        self._show(trainer, f"loss {losses[-1].loss:.3f}" if losses else "starting", validating=0)

    def on_validation_case(self, trainer: Trainer, index: int) -> None:
        if index == 0:
            self.validation_began = time.monotonic()
        count = len(trainer.validation_cases)
        self._show(trainer, f"validating case {index + 1} of {count}", validating=1 - index / count)

    def on_validation(self, trainer: Trainer, result: Validation) -> None:
        self.last_event = time.monotonic()
        if self.step_seconds:
            self.validation_steps = (self.last_event - self.validation_began) / self.step_seconds

    def _show(self, trainer: Trainer, detail: str, validating: float) -> None:
        """`validating` is the share of the present validation that is still to do."""
        from segpilot.training.workload import in_steps

        config = trainer.config
        if self.validation_steps is None:
            self.validation_steps = in_steps(config, trainer.validation_cases) / trainer.ranks.size
        validation = self.validation_steps * self.step_seconds
        steps_left = planned_steps(config) - trainer.step
        left = steps_left * max(self.step_seconds + validation / config.train.val_every, 1e-9)
        if config.train.max_minutes:
            left = min(left, max(60 * config.train.max_minutes - trainer.clock.seconds, 0))

        is_last_validation = validating > 0 and trainer.is_finished()
        left += validation * (validating + (not is_last_validation))
        flips = 2 ** len(mirrored_axes(config)) if config.inference.mirror else 1
        left += validation * flips * trainer.ranks.size  # the main rank alone predicts for the final scores
        passed = time.monotonic() - self.began
        share = min(0.999, passed / max(passed + left, 1e-9))
        task = "Training is done, scoring" if is_last_validation else "Training"
        self.progress(task, share, f"step {trainer.step}, {detail}")


class TextLog(Callback):
    """A line for each validation, in the terminal and in train.log."""

    def __init__(self) -> None:
        self.share_waited = 0.0

    def on_scalars(self, step: int, values: dict[str, float]) -> None:
        self.share_waited = values.get("train/share waited for data", self.share_waited)

    def on_validation(self, trainer: Trainer, result: Validation) -> None:
        log.info(
            "Step %d: Dice %.4f on the resampled grid (%s). Waited for data %.1f%% of the time.",
            trainer.step,
            result.mean_dice,
            _describe_classes(result.dice_by_name),
            100 * self.share_waited,
        )
        self._warn_of_stuck_classes(trainer)
        if trainer.is_out_of_patience():
            log.info("Stopping early: no better Dice in %d validations.", trainer.history.validations_since_best)

    def _warn_of_stuck_classes(self, trainer: Trainer) -> None:
        recent = trainer.history.validations[-STUCK_VALIDATIONS:]
        stuck = []
        for index, name in enumerate(trainer.config.names[1:]):
            if [validation.class_dice[index] for validation in recent] == [0] * STUCK_VALIDATIONS:
                stuck.append(name)
        if stuck:
            log.warning(
                "Dice has been 0 for %s in the last %d validations. If it stays 0, try train.balance_classes, "
                "the default loss or a finer preprocess.spacing.",
                listed(stuck),
                STUCK_VALIDATIONS,
            )


def _describe_classes(dice_by_name: dict[str, float]) -> str:
    names = list(dice_by_name)
    heading = ""
    if len(names) > MOST_CLASSES_LOGGED:
        heading = f"the worst of {len(names)} classes: "
        names = sorted(names, key=lambda name: dice_by_name[name])[:WORST_CLASSES_LOGGED]
    return heading + ", ".join(f"{name} {dice_by_name[name]:.3f}" for name in names)


class TensorBoard(Callback):
    """Writes the run's curves, and three planes through the first validation case with its prediction and label."""

    def on_start(self, trainer: Trainer) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A resumed run repeats the steps since its checkpoint, so their old values are purged.
        self.writer = SummaryWriter(trainer.folder / "tensorboard", purge_step=trainer.step + 1)

    def on_scalars(self, step: int, values: dict[str, float]) -> None:
        for tag, value in values.items():
            self.writer.add_scalar(tag, value, step)

    def on_end(self, trainer: Trainer) -> None:
        if hasattr(self, "writer"):
            self.writer.close()

    def on_validation(self, trainer: Trainer, result: Validation) -> None:
        from segpilot.commands.reports.pictures import busiest_voxel, views

        if result.example is None:
            return
        label = result.example.label
        spacing = trainer.config.preprocess.spacing or (1, 1, 1)
        grid = Grid(label.shape, np.diag([*spacing, 1]))
        for view in views(grid, busiest_voxel(label > 0), result.example.image, result.example.prediction, label):
            self.writer.add_image(f"overlay/{view.name}", view.rgb, trainer.step, dataformats="HWC")


class ReportPage(Callback):
    def on_scores(self, trainer: Trainer, scores: Scores) -> None:
        from segpilot.commands.evaluate.page import write_scores_page
        from segpilot.core.scoring import mask_pairs

        assert trainer.run_folder  # scores are written into one
        page = trainer.folder / "report.html"
        pairs = mask_pairs(
            [checked.case for checked in trainer.run_folder.data.validation], trainer.folder / "validation"
        )
        write_scores_page(scores, page, pairs, trainer.config, trainer.history)
        log.info("Finished at step %d. Scores and pictures: %s", trainer.step, page)
