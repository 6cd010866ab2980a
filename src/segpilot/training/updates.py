"""What surrounds `backward` and `optimizer.step`: DDP, loss scaling, clipping, and skipping a bad step."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from segpilot.config import Config
from segpilot.config.resolver import known_network, planned_steps
from segpilot.errors import ConfigError
from segpilot.runtime.devices import Runtime
from segpilot.runtime.tensors import Batch, seed_for
from segpilot.training.optimizer import Scheduler, build_scheduler, prepare_optimizer, weights_of
from segpilot.training.ranks import Ranks
from segpilot.training.trained_parts import TrainedParts
from segpilot.user_errors import explaining

DROPOUT_STREAM = 1  # mixed into the seed of each step, so that it differs from the batches' seeds
CHECK_FP16_EVERY = 50  # steps
FIRST_SCALE = 2.0**16
GROW_AFTER = 2000  # the loss scale grows after this many steps without an overflow


@dataclass
class Clock:
    """The steps and the seconds that a run has used so far."""

    config: Config
    step: int = 0
    seconds: float = 0.0

    def progress(self, steps_ahead: float = 0) -> float:
        """The share of the run that is done, by the steps or by the minutes, whichever is larger."""
        share = (self.step + steps_ahead) / planned_steps(self.config)
        if self.config.train.max_minutes and self.step > 0:
            share = max(share, self.seconds / 60 / self.config.train.max_minutes)
        return share


class Updater:
    """Does the bookkeeping of the Trainer's steps. With a fused optimiser, none of it waits for a GPU."""

    def __init__(
        self, network: torch.nn.Module, parts: TrainedParts, clock: Clock, runtime: Runtime, ranks: Ranks
    ) -> None:
        self.network = network
        self.parts = parts
        self.optimizer = parts.optimizers["optimizer"]
        self.clock = clock
        self.config = clock.config
        self.runtime = runtime
        self.ranks = ranks
        self.scaler = LossScaler(runtime.precision, runtime.device)
        self._wrapped: Any = network  # within `wrapping`, this has the wrappers of DDP and torch.compile
        self._batch_count = 1
        self._next_fp16_check = 0  # the first step is checked, in a resumed run too
        self._clear_step()
        for optimizer in parts.optimizers.values():
            prepare_optimizer(optimizer)

    def _clear_step(self) -> None:
        self._went_through_ddp = False
        self._summed_loss: torch.Tensor | None = None  # the sum of the losses since an optimiser last stepped
        self._norms: dict[torch.optim.Optimizer, torch.Tensor] = {}
        # These three attributes describe the run's optimiser's step. A plain `optimizer.step()` doesn't set them.
        self.loss: torch.Tensor | None = None
        self._is_finite: torch.Tensor | None = None
        self._is_bad: torch.Tensor | None = None

    @cached_property
    def scheduler(self) -> Scheduler:
        """Built at its first use, so that it starts from the optimiser's state after resuming."""
        return build_scheduler(self.config, self.optimizer)

    @property
    def learning_rate(self) -> float:
        """The highest rate among the parameter groups."""
        return max(float(group["lr"]) for group in self.optimizer.param_groups)

    def set_learning_rate(self) -> None:
        """Set the schedule's rate for the coming step."""
        self.scheduler.set_rate(self.clock.step, self.clock.progress(steps_ahead=0.5))

    def begin_step(self, batch: Batch) -> None:
        """Seed torch, set the learning rate, and put the network into training mode."""
        if self.clock.step >= self._next_fp16_check:
            self.runtime.leave_fp16_before_overflow(self.network, batch["image"][:1])
            self._next_fp16_check = (self.clock.step // CHECK_FP16_EVERY + 1) * CHECK_FP16_EVERY
        torch.manual_seed(seed_for(self.config.seed, self.clock.step, self.ranks.rank, DROPOUT_STREAM))
        self.set_learning_rate()
        self.network.train()
        self._clear_step()
        # Batch norm updates its statistics in the forward pass, even from a NaN, so a bad step has to restore them.
        buffers = [*self.network.buffers(), *self.parts.buffers().values()]
        self._statistics = [buffer for buffer in buffers if buffer.is_floating_point()]
        self._statistics_before = [buffer.clone() for buffer in self._statistics]

    def run_network(self, image: torch.Tensor) -> Any:
        self._went_through_ddp |= torch.is_grad_enabled()
        return self._wrapped(image)

    def accumulating(self, batches: Sequence[Batch]) -> Iterator[Batch]:
        self._batch_count = len(batches)
        for batch in batches[:-1]:
            with self._wrapped.no_sync() if self.ranks.size > 1 else nullcontext():
                yield batch
        yield batches[-1]
        self._batch_count = 1

    def backward(self, loss: torch.Tensor) -> None:
        loss = _one_number(loss, "compute_loss") / self._batch_count
        with explaining("model or loss", "the backward pass failed"):
            self.scaler.backward(loss, self.parts.weights)
        self._summed_loss = loss.detach() if self._summed_loss is None else self._summed_loss + loss.detach()

    def _gradient_norm(self, optimizer: torch.optim.Optimizer) -> torch.Tensor:
        """The norm of an optimiser's gradients, which is the same on all ranks. It is computed once for a step."""
        if optimizer not in self._norms:
            self._average_over_ranks(optimizer)
            gradients = [weight.grad for weight in weights_of(optimizer) if weight.grad is not None]
            self._norms[optimizer] = torch.nn.utils.get_total_norm(gradients).to(self.runtime.device)
        return self._norms[optimizer]

    def clip_gradients(self, optimizer: torch.optim.Optimizer) -> torch.Tensor:
        norm = self._gradient_norm(optimizer)
        if self.config.train.clip_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(weights_of(optimizer), self.config.train.clip_grad_norm, norm)
        return norm

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        """Take the optimiser's step, unless the loss or a gradient is not finite. All ranks decide alike."""
        norm = self._gradient_norm(optimizer)
        loss = None if self._summed_loss is None else self.ranks.mean(self._summed_loss)
        is_finite = norm.isfinite() if loss is None else norm.isfinite() & loss.isfinite()
        with explaining("optimizer", "its step failed"):
            _step_if(is_finite, optimizer)
        is_bad = ~is_finite
        if loss is not None:
            is_bad &= ~self.scaler.update(loss, is_finite)  # it is normal for fp16 to try too high a scale
        if optimizer is self.optimizer:
            self.loss, self._is_finite, self._is_bad = loss, is_finite, is_bad
        self._summed_loss = None
        del self._norms[optimizer]

    @torch.no_grad()
    def end_step(self, returned: torch.Tensor | float | None) -> torch.Tensor | None:
        """Count the step. The result is its mean loss over the ranks, or NaN if it was skipped as not finite."""
        if self._is_finite is not None:
            for buffer, before in zip(self._statistics, self._statistics_before, strict=True):
                buffer.copy_(torch.where(self._is_finite, buffer, before))
        self.ranks.broadcast(self._statistics)
        self.clock.step += 1

        loss = self.loss
        if loss is None and returned is not None:
            returned = torch.tensor(returned) if isinstance(returned, float) else returned
            loss = self.ranks.mean(_one_number(returned, "train_step").detach().float().to(self.runtime.device))
        if loss is None or self._is_bad is None:
            return loss
        return torch.where(self._is_bad, torch.nan, loss)

    def _average_over_ranks(self, optimizer: torch.optim.Optimizer, *hook_arguments: Any) -> None:
        """Average the gradients that DDP doesn't: it sees only the network, and only when called by `run_network`."""
        if self.ranks.size > 1:
            weights = weights_of(optimizer)
            if self._went_through_ddp:
                weights = [weight for weight in weights if weight in self.parts.beside_network]
            self.ranks.average_gradients(weights)

    @contextmanager
    def wrapping(self) -> Iterator[None]:
        """Within this block, the network runs under DDP and torch.compile, if the run uses them."""
        hooks = []
        if self.ranks.size > 1:
            # DDP would overwrite the buffers at each forward pass, which breaks a loss that takes two passes.
            # `end_step` broadcasts them instead.
            is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
            options: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
            options["find_unused_parameters"] = known_network(self.config) is None or bool(self.config.trainer)
            self._wrapped = DistributedDataParallel(self.network, **options)
            for tensor in self.parts.tensors().values():
                self.ranks.broadcast([tensor])
            # With these hooks, a plain `optimizer.step()` keeps the ranks equal too.
            hooks = [each.register_step_pre_hook(self._average_over_ranks) for each in self.parts.optimizers.values()]
        if self.config.train.compile:
            self._wrapped = torch.compile(self._wrapped)
        try:
            yield
        finally:
            self._wrapped = self.network  # a DDP wrapper that outlives its process group can deadlock as it is freed
            for hook in hooks:
                hook.remove()

    def state_dict(self) -> dict[str, Any]:
        return self.parts.state_dict() | {
            "scaler": self.scaler.state_dict(),
            "precision": self.runtime.precision,
            "seconds": self.clock.seconds,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.parts.load_state_dict(state, list(self.config.optimizer.arguments))
        if state["precision"] == self.runtime.precision:
            self.scaler.load_state_dict(state["scaler"])
        self.clock.seconds = float(state["seconds"])


def _one_number(loss: Any, method: str) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"the shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"{loss!r:.40}"
        raise ConfigError(f"trainer: {method} must return a tensor with one number, and returned {found}.")
    return loss.reshape(())


def _step_if(is_finite: torch.Tensor, optimizer: torch.optim.Optimizer) -> None:
    """Take the optimiser's step only if `is_finite`. On a GPU, only a fused optimiser can do so without a wait."""
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    if is_fused and is_finite.device.type not in ("cpu", "mps"):
        optimizer.found_inf = (~is_finite).float()  # type: ignore[attr-defined]  # GradScaler's protocol
        optimizer.step()
        del optimizer.found_inf  # type: ignore[attr-defined]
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

    def backward(self, loss: torch.Tensor, weights: list[torch.Tensor]) -> None:
        """Add the loss's gradients to those of the weights. They are scaled only during the backward pass."""
        if not self.enabled:
            loss.backward()
            return
        if earlier := [weight.grad for weight in weights if weight.grad is not None]:
            torch._foreach_mul_(earlier, self.factor)
        (loss * self.factor).backward()
        if gradients := [weight.grad for weight in weights if weight.grad is not None]:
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
