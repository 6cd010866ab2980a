"""What the loop reports to: the progress bar, the log, TensorBoard and the checkpoints."""

import logging
import math
import time

import torch
from torch.utils.tensorboard import SummaryWriter

from segpilot.errors import SegpilotError
from segpilot.progress import Progress
from segpilot.text import listed
from segpilot.training.ranks import Ranks
from segpilot.training.run_folder import RunFolder
from segpilot.training.state import State
from segpilot.training.validation import Validation

READ_EVERY = 10  # steps; reading a loss makes the program wait for the GPU
NON_FINITE_STEPS = 10  # in a row, and the run stops
STUCK_VALIDATIONS = 3
log = logging.getLogger(__name__)


class Monitor:
    def __init__(self, state: State, folder: RunFolder, ranks: Ranks, progress: Progress) -> None:
        self._state, self._folder, self._ranks, self._progress = state, folder, ranks, progress
        self._board = SummaryWriter(folder.path / "tensorboard", purge_step=state.step + 1) if ranks.is_main else None
        self._unread: list[tuple[torch.Tensor, list[str]]] = []
        self._finite: list[float] = []
        self._non_finite: list[list[str]] = []  # the cases of each such step in a row
        self._waited, self._since = 0.0, time.monotonic()

    def show(self, detail: str) -> None:
        self._progress("Training", min(0.999, self._state.share_done()), f"step {self._state.step}, {detail}")

    def stepped(self, loss: torch.Tensor, cases: list[str], waited: float) -> None:
        self._unread.append((loss, cases))
        self._waited += waited
        if self._state.step % READ_EVERY == 0 or self._state.runtime.device.type == "cpu":
            self._read_losses()

    def _read_losses(self) -> None:
        state, unread, self._unread = self._state, self._unread, []
        for step, (tensor, cases) in enumerate(unread, state.step - len(unread) + 1):
            if math.isfinite(loss := tensor.item()):
                self._non_finite.clear()
                self._finite.append(loss)
            else:
                self._skipped(step, cases)
        if self._finite:
            loss = sum(self._finite) / len(self._finite)
            self.show(f"loss {loss:.3f}")
            if state.step % READ_EVERY == 0:
                self._finite.clear()
                state.curves["loss"].append((state.step, loss))
                self._scalars({"train/loss": loss, "train/learning rate": state.optimizer.param_groups[0]["lr"]})

    def _skipped(self, step: int, cases: list[str]) -> None:
        self._non_finite.append(cases)
        log.warning("Step %d was skipped: the loss on %s is not finite.", step, listed(dict.fromkeys(cases)))
        if len(self._non_finite) >= NON_FINITE_STEPS:
            names = dict.fromkeys(name for batch in self._non_finite for name in batch)
            raise SegpilotError(
                f"The loss has not been finite since step {step - NON_FINITE_STEPS + 1}, on {listed(names, 12)}. "
                "Lower optimizer.lr, set train.clip_grad_norm or precision: fp32, and check your own transforms."
            )

    def validated(self, result: Validation) -> None:
        state, names = self._state, self._state.config.names[1:]
        self._read_losses()
        state.curves["dice"].append((state.step, result.mean_dice, result.class_dice))
        by_name = {name: dice for name, dice in zip(names, result.class_dice, strict=True) if dice is not None}
        waiting = self._waited / (time.monotonic() - self._since)
        self._waited, self._since = 0.0, time.monotonic()
        log.info(
            "Step %d: Dice %.4f on the resampled grid (%s). Waited for data %.1f%% of the time.",
            *(state.step, result.mean_dice, ", ".join(f"{name} {dice:.3f}" for name, dice in by_name.items())),
            100 * waiting,
        )
        recent = [by_class for *_, by_class in state.curves["dice"][-STUCK_VALIDATIONS:]]
        stuck = [name for name, *dice in zip(names, *recent, strict=True) if dice == [0] * STUCK_VALIDATIONS]
        if stuck:
            advice = "If that lasts, try train.balance_classes, loss.weight or a finer preprocess.spacing."
            log.warning("Dice has been 0 for %s in the last %d validations. %s", listed(stuck), len(recent), advice)
        if state.out_of_patience:
            log.info("Stopping early: no better Dice in %d validations.", state.validations_since_best)
        self._scalars({"validation/mean dice": result.mean_dice, "train/share waited for data": waiting})
        self._scalars({f"dice/{name}": dice for name, dice in by_name.items()})
        if self._board:
            for view in result.picture:
                self._board.add_image(f"overlay/{view.name}", view.rgb, state.step, dataformats="HWC")

    def save(self, as_best: bool = False) -> None:
        self._read_losses()
        if self._ranks.is_main:
            self._folder.save(self._state, as_best)
        self._ranks.highest(0)  # torchrun ends all ranks when one exits, so the others wait for the file

    def _scalars(self, values: dict[str, float]) -> None:
        if self._board:
            for tag, value in values.items():
                self._board.add_scalar(tag, value, self._state.step)

    def close(self) -> None:
        if self._board:
            self._board.close()
