"""A run's losses and validation scores. Values are read from a GPU several at a time, since each read waits for it."""

import logging
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Any

import torch

from segpilot.errors import ConfigError, SegpilotError
from segpilot.text import listed
from segpilot.training.ranks import Ranks

LOSS = "train/loss"
MAX_BAD_STEPS = 10  # after so many skipped steps in a row, the run stops
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LossPoint:
    step: int
    loss: float


@dataclass(frozen=True)
class ValidationPoint:
    step: int
    mean_dice: float
    class_dice: list[float | None]  # of the foreground classes, in order


@dataclass(frozen=True)
class _Figure:
    name: str
    value: torch.Tensor | float
    step: int
    cases: list[str]


class History:
    """The curves of a run. It also warns of each skipped step, and ends a run whose loss is no longer finite."""

    def __init__(self, ranks: Ranks) -> None:
        self.losses: list[LossPoint] = []
        self.validations: list[ValidationPoint] = []
        self._ranks = ranks
        self._unread: list[_Figure] = []
        self._recent: dict[str, list[float]] = defaultdict(list)
        self._bad_in_a_row: list[_Figure] = []
        self._seconds_waited = 0.0
        self._waits_counted_since = time.monotonic()

    def add_loss(self, step: int, loss: torch.Tensor | None, cases: list[str]) -> None:
        if loss is None:  # a `train_step` of one's own need not return its loss
            return
        self._unread.append(_Figure(LOSS, loss, step, cases))
        if loss.device.type == "cpu":
            self.read()

    def add_figure(self, step: int, name: str, value: torch.Tensor | float) -> None:
        if name == LOSS:
            raise ConfigError(f"trainer: {LOSS} is logged already. Log your value under another name.")
        if isinstance(value, torch.Tensor) and value.numel() != 1:
            raise ConfigError(f"trainer: {name} has the shape {list(value.shape)}, but `log` takes one number.")
        copied = value.detach().reshape(()).float().clone() if isinstance(value, torch.Tensor) else float(value)
        self._unread.append(_Figure(name, copied, step, []))

    def read(self) -> None:
        unread, self._unread = self._unread, []
        on_device: list[Any] = [figure.value for figure in unread if _is_on_device(figure.value)]
        numbers = iter(torch.stack(on_device).tolist() if on_device else [])
        for figure in unread:
            number = next(numbers) if _is_on_device(figure.value) else float(figure.value)
            if math.isfinite(number):
                self._recent[figure.name].append(number)
            if figure.name == LOSS and math.isfinite(number):
                self._bad_in_a_row.clear()
            elif figure.name == LOSS:
                self._note_skipped(_Figure(LOSS, number, figure.step, self._ranks.gather(figure.cases)))

    def take_means(self, step: int) -> dict[str, float]:
        """The mean of each logged figure since the last call, without the values that are not finite."""
        self.read()
        means = {name: statistics.fmean(values) for name, values in self._recent.items()}
        self._recent.clear()
        if LOSS in means:
            self.losses.append(LossPoint(step, means[LOSS]))
        return means

    def _note_skipped(self, bad: _Figure) -> None:
        cases = listed(dict.fromkeys(bad.cases))
        log.warning("Step %d was skipped: the loss on %s, or its gradient, is not finite.", bad.step, cases)
        self._bad_in_a_row.append(bad)
        if len(self._bad_in_a_row) < MAX_BAD_STEPS:
            return
        all_cases = dict.fromkeys(case for each in self._bad_in_a_row for case in each.cases)
        raise SegpilotError(
            f"The loss or its gradient has not been finite since step {self._bad_in_a_row[0].step}, on "
            f"{listed(all_cases, 12)}. Lower optimizer.lr, set train.clip_grad_norm or precision: fp32, and check "
            "your own transforms."
        )

    @property
    def validated_step(self) -> int:
        """The step of the latest validation, or 0."""
        return self.validations[-1].step if self.validations else 0

    @property
    def best_step(self) -> int | None:
        """The step of the best validation. Among equals, it is the first."""
        if not self.validations:
            return None
        return max(self.validations, key=lambda validation: validation.mean_dice).step

    @property
    def validations_since_best(self) -> int:
        best_step = self.best_step or 0
        return sum(validation.step > best_step for validation in self.validations)

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._seconds_waited += time.monotonic() - started

    def take_share_waited(self) -> float:
        """The share of the time since the last call that the loop spent waiting for batches."""
        now = time.monotonic()
        share = self._seconds_waited / max(now - self._waits_counted_since, 1e-9)
        self._seconds_waited = 0.0
        self._waits_counted_since = now
        return share

    def state_dict(self) -> dict[str, Any]:
        return {
            "loss": [astuple(point) for point in self.losses],
            "dice": [astuple(point) for point in self.validations],
            "recent": dict(self._recent),  # the figures that the next means begin with
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses = [LossPoint(*point) for point in state["loss"]]
        self.validations = [ValidationPoint(*point) for point in state["dice"]]
        self._recent = defaultdict(list, state.get("recent", {}))


def _is_on_device(value: torch.Tensor | float) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type != "cpu"
