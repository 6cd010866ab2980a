"""The training loop."""

import time
from collections.abc import Sequence
from contextlib import closing, nullcontext

import torch

from segpilot.errors import Interrupted
from segpilot.modeling.optimizer import schedule
from segpilot.training.monitor import Monitor
from segpilot.training.ranks import Ranks
from segpilot.training.signals import ADVICE, StopSignals
from segpilot.training.state import State
from segpilot.training.validation import validate
from segpilot.transforms.batches import Batch, Batches, seed_for
from segpilot.transforms.cache import CachedCase


def fit(
    state: State, batches: Batches, held_out: Sequence[CachedCase], monitor: Monitor, ranks: Ranks, stop: StopSignals
) -> None:
    train = state.config.train
    started, saved_at = time.monotonic() - state.seconds, state.seconds

    def go_on(index: int) -> bool:
        monitor.show(f"validating case {index + 1} of {len(held_out)}")
        return not stop.received

    with closing(batches.starting_at(state.step * train.accumulate)) as stream:
        while True:
            stopping, state.seconds = ranks.highest(stop.received, time.monotonic() - started)
            if stopping:
                monitor.save()
                raise Interrupted(f"Interrupted, and saved at step {state.step}. {ADVICE}")

            finished = state.share_done() >= 1 or state.out_of_patience
            if (finished or state.step % train.val_every == 0) and state.step > state.validated_step:
                if result := validate(state, held_out, ranks, go_on):
                    monitor.validated(result)
                    monitor.save(as_best=state.validations_since_best == 0)
                    saved_at = state.seconds
                continue
            if finished:
                return
            if state.seconds - saved_at > 60 * train.save_every_minutes:
                monitor.save()
                saved_at = state.seconds

            asked = time.monotonic()
            parts = [next(stream) for _ in range(train.accumulate)]
            waited = time.monotonic() - asked
            loss = train_step(state, parts, ranks.rank)
            monitor.stepped(loss, [name for batch in parts for name in batch.cases], waited)


def train_step(state: State, parts: Sequence[Batch], rank: int = 0) -> torch.Tensor:
    """One update from the gradients of all `parts`. Nothing here waits for the GPU."""
    config, device, optimizer, scaler = state.config, state.runtime.device, state.optimizer, state.scaler
    torch.manual_seed(seed_for(config.seed, state.step, rank, 1))  # for dropout
    for group in optimizer.param_groups:
        group["lr"] = group["initial_lr"] * schedule(config.train, state.share_done(0.5))
    state.network.train()

    total = torch.zeros((), device=device)
    for batch in parts:
        image, label = batch.image.to(device, non_blocking=True), batch.label.to(device, non_blocking=True)
        # The ranks exchange their gradients once, with the last part.
        with nullcontext() if batch is parts[-1] else getattr(state.forward, "no_sync", nullcontext)():
            with state.runtime.autocast():
                logits = state.forward(image)
            loss = state.loss(logits, label) / len(parts)
            scaler.scale(loss).backward()
        total += loss.detach()

    if config.train.clip_grad_norm:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(state.network.parameters(), config.train.clip_grad_norm)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    state.step += 1
    state.update_average()
    return total
