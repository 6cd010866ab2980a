"""From a loss to new weights: accumulation, DDP, loss scaling, clipping, skipping a bad step, and the EMA."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import get_ema_multi_avg_fn

from segpilot.config import Config
from segpilot.config.resolver import known_network, planned_steps
from segpilot.errors import ConfigError
from segpilot.runtime.devices import Runtime
from segpilot.runtime.optimizer import Scheduler, build_optimizer, build_scheduler, restore_optimizer
from segpilot.runtime.ranks import Ranks
from segpilot.runtime.tensors import Batch, seed_for
from segpilot.user_errors import explaining

DROPOUT_STREAM = 1  # sets these seeds apart from those of the batches
FIRST_SCALE = 2.0**16
GROW_AFTER = 2000  # steps without an overflow


@dataclass
class Clock:
    """How far a run has come."""

    config: Config
    step: int = 0
    seconds: float = 0.0

    def progress(self, steps_ahead: float = 0) -> float:
        """The share of the steps or of the minutes, whichever is further on."""
        share = (self.step + steps_ahead) / planned_steps(self.config)
        if self.config.train.max_minutes and self.step > 0:
            share = max(share, self.seconds / 60 / self.config.train.max_minutes)
        return share


class Updater:
    """Updates a network's weights, and counts the steps. It never waits for a GPU, if the optimiser is fused.

    Example:
        for batch in updater.accumulating(batches):
            updater.backward(loss_of(updater.wrapped(batch["image"])))
        updater.step()
    """

    def __init__(self, config: Config, network: torch.nn.Module, runtime: Runtime, ranks: Ranks) -> None:
        self.config = config
        self.runtime = runtime
        self.ranks = ranks
        self.clock = Clock(config)
        self.network = network
        self.wrapped: Any = network  # within `wrapping`, with the wrappers of DDP and torch.compile
        self.average = copy.deepcopy(network).eval() if config.train.ema else None
        self.optimizer = build_optimizer(config, network)
        self.scaler = LossScaler(runtime.precision, runtime.device)
        self.last_loss = torch.zeros((), device=runtime.device)

    @cached_property
    def scheduler(self) -> Scheduler:
        """Built at its first use, since it starts from the optimiser as that is after resuming."""
        return build_scheduler(self.config, self.optimizer)

    @property
    def learning_rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def set_learning_rate(self) -> None:
        """To that of the coming step."""
        self.scheduler.set_rate(self.clock.step, self.clock.progress(steps_ahead=0.5))

    def accumulating(self, batches: Sequence[Batch]) -> Iterator[Batch]:
        """Begin a step, and yield its batches. The ranks exchange their gradients once, with the last."""
        torch.manual_seed(seed_for(self.config.seed, self.clock.step, self.ranks.rank, DROPOUT_STREAM))
        self.set_learning_rate()
        self.network.train()
        # Batch norm updates its statistics in the forward pass, even from a NaN.
        self._statistics = [buffer for buffer in self.network.buffers() if buffer.is_floating_point()]
        self._statistics_before = [buffer.clone() for buffer in self._statistics]
        self._batch_count = len(batches)
        self._loss = torch.zeros((), device=self.runtime.device)

        for batch in batches[:-1]:
            with self.wrapped.no_sync() if self.ranks.size > 1 else nullcontext():
                yield batch
        yield batches[-1]

    def backward(self, loss: torch.Tensor) -> None:
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"the shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"{loss!r:.40}"
            raise ConfigError(f"trainer: compute_loss must return a tensor with one number, and returned {found}.")
        loss = loss.reshape(()) / self._batch_count
        with explaining("model or loss", "the backward pass failed"):
            self.scaler.scale(loss).backward()
        self._loss += loss.detach()

    def step(self) -> torch.Tensor:
        """Returns the step's mean loss. That is NaN if the step wasn't finite, and then nothing is changed."""
        loss = self.ranks.mean(self._loss)
        norm = self._unscale_and_clip()
        is_finite = loss.isfinite() & norm.isfinite()  # the same on all ranks, so they skip together
        with explaining("optimizer", "its step failed"):
            _step_if(is_finite, self.optimizer)
        self.optimizer.zero_grad()
        self._settle_statistics(is_finite)
        scale_was_too_high = self.scaler.update(loss, is_finite)

        self.clock.step += 1
        if self.average is not None and self.config.train.ema:
            update_average(self.average, self.network, self.config.train.ema, self.clock.step)
        self.last_loss = torch.where(is_finite | scale_was_too_high, loss, torch.nan)
        return self.last_loss

    def _unscale_and_clip(self) -> torch.Tensor:
        """Returns the gradients' norm before clipping."""
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        self.scaler.unscale(gradients)
        norm = torch.nn.utils.get_total_norm(gradients)
        if self.config.train.clip_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(weights, self.config.train.clip_grad_norm, norm)
        return norm

    @torch.no_grad()
    def _settle_statistics(self, is_finite: torch.Tensor) -> None:
        for buffer, before in zip(self._statistics, self._statistics_before, strict=True):
            buffer.copy_(torch.where(is_finite, buffer, before))
        self.ranks.broadcast(self._statistics)

    @contextmanager
    def wrapping(self) -> Iterator[None]:
        if self.ranks.size > 1:
            # DDP would overwrite the buffers at each forward pass, which breaks a loss that takes two. `step` does it.
            is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
            options: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
            options["find_unused_parameters"] = known_network(self.config) is None or bool(self.config.trainer)
            self.wrapped = DistributedDataParallel(self.network, **options)
        if self.config.train.compile:
            self.wrapped = torch.compile(self.wrapped)
        try:
            yield
        finally:
            self.wrapped = self.network  # a DDP wrapper that outlives its process group can deadlock as it is freed

    def state_dict(self) -> dict[str, Any]:
        return {
            "network": None if self.average is None else self.network.state_dict(),  # else it is the checkpoint's
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "precision": self.runtime.precision,
            "seconds": self.clock.seconds,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["network"]:
            self.network.load_state_dict(state["network"])
        restore_optimizer(self.optimizer, state["optimizer"], self.config)
        if state["precision"] == self.runtime.precision:
            self.scaler.load_state_dict(state["scaler"])
        self.clock.seconds = float(state["seconds"])


def refuse_stray_weights(trainer: object) -> None:
    """After a step: a module on a user's trainer that got a gradient, but is in no optimiser, would never learn."""
    parts = vars(trainer)
    optimizers = [part for part in parts.values() if isinstance(part, torch.optim.Optimizer)]
    stepped = {id(weight) for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]}
    for name, part in parts.items():
        for weight in part.parameters() if isinstance(part, torch.nn.Module) else [part]:
            if isinstance(weight, torch.nn.Parameter) and weight.grad is not None and id(weight) not in stepped:
                raise ConfigError(
                    f"trainer: the loss depends on weights in self.{name} that no optimiser updates. Make them a part "
                    "of the network, or, if they aren't meant to learn, call requires_grad_(False) on them."
                )


def update_average(average: torch.nn.Module, network: torch.nn.Module, decay: float, step: int) -> None:
    """The exponential moving average of `train.ema`."""
    decay = min(decay, (1 + step) / (10 + step))  # forget the random start quickly
    get_ema_multi_avg_fn(decay)(list(average.parameters()), list(network.parameters()), None)
    for averaged, current in zip(average.buffers(), network.buffers(), strict=True):
        if averaged.is_floating_point():  # batch norm's latest statistics wouldn't fit the averaged weights
            averaged.lerp_(current, 1 - decay)
        else:
            averaged.copy_(current)


def _step_if(is_finite: torch.Tensor, optimizer: torch.optim.Optimizer) -> None:
    """Take the optimiser's step only if `is_finite`. On a GPU, only a fused optimiser can do so without a wait."""
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    if is_fused and is_finite.device.type not in ("cpu", "mps"):
        optimizer.found_inf = (~is_finite).float()  # type: ignore[attr-defined]  # as GradScaler tells it
        optimizer.step()
    elif is_finite.item():
        optimizer.step()


class LossScaler:
    """In fp16 small gradients round to zero, so the loss is scaled up. In other precisions this does nothing.

    torch's GradScaler halves its scale at every skipped step, also when the loss itself was NaN, until the gradients
    vanish. It doesn't run on MPS either.
    """

    def __init__(self, precision: str, device: torch.device) -> None:
        self.enabled = precision == "fp16"
        self.factor = torch.full((), FIRST_SCALE if self.enabled else 1.0, device=device)
        self.good_steps = torch.zeros((), dtype=torch.long, device=device)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return loss * self.factor if self.enabled else loss

    def unscale(self, gradients: list[torch.Tensor]) -> None:
        if self.enabled:
            torch._foreach_div_(gradients, self.factor)

    def update(self, loss: torch.Tensor, is_finite: torch.Tensor) -> torch.Tensor:
        """Adapt the scale after a step. Returns whether the step overflowed only because the scale was too high."""
        overflowed = ~is_finite & loss.isfinite() & (self.factor > 1)
        if self.enabled:
            good_steps = (self.good_steps + is_finite) * ~overflowed
            grows = good_steps >= GROW_AFTER
            self.factor = torch.where(overflowed, self.factor / 2, self.factor)
            self.factor = torch.where(grows, self.factor * 2, self.factor)
            self.good_steps = good_steps * ~grows
        return overflowed

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.factor.item(), "_growth_tracker": self.good_steps.item()}  # GradScaler's names

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.enabled and state:
            self.factor.fill_(max(state["scale"], 1.0))
            self.good_steps.fill_(state["_growth_tracker"])
