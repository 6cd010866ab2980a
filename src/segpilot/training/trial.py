"""A few steps without a run folder: for --dry-run, and for `init --minutes`."""

import logging
import time

import torch

from segpilot.config import Config
from segpilot.errors import SegpilotError
from segpilot.inference.sliding_window import stitched_scores
from segpilot.modeling.devices import Runtime
from segpilot.modeling.post import PostTransforms
from segpilot.preflight.run import Report
from segpilot.progress import silent
from segpilot.training.loop import train_step
from segpilot.training.run import cache_cases, cases_by_part
from segpilot.training.state import State
from segpilot.transforms.batches import Batch, Batches

log = logging.getLogger(__name__)


def dry_run(report: Report) -> None:
    """One training step and one validation window, on real cases."""
    config, (training, validation) = report.config, cases_by_part(report)
    runtime = Runtime.choose(config)
    with runtime.explaining_failures():
        state = State(config, runtime)
        first, held_out = cache_cases([training[0], validation[0]], config, silent)
        batch = Batches(config, [first], runtime.device, debug=True)[0]
        loss = train_step(state, [batch])
        if not loss.isfinite():
            raise SegpilotError(f"The loss on {first.name} is {loss.item()}. Check the loss and your transforms.")
        log.info("One training step on %s: images %s, loss %.3f.", runtime, list(batch.image.shape), loss.item())
        window = (slice(None), *(slice(size) for size in config.patch_size))
        image, label = (torch.from_numpy(held_out.array(key))[window] for key in ("image", "label"))
        scores = stitched_scores(state.model.eval(), image, config, runtime)
        counts = PostTransforms(config).overlap(scores, label)
        log.info("One validation window: scores %s. Foreground classes scored: %d.", list(scores.shape), len(counts))


def seconds_per_step(config: Config) -> float:
    """On this machine, with noise for images. Infinite if a step doesn't fit in memory."""
    runtime, shape = (Runtime.choose(config), (config.train.batch_size, len(config.data.modality), *config.patch_size))
    batch = Batch(torch.randn(shape), torch.randint(config.num_classes, (shape[0], 1, *shape[2:])), [])
    state, times = State(config, runtime), list[float]()
    try:
        with runtime.explaining_failures():
            while len(times) < 2 or (len(times) < 8 and sum(times[1:]) < 2):
                started = time.monotonic()
                train_step(state, [batch]).item()
                times.append(time.monotonic() - started)
    except SegpilotError:
        return float("inf")
    return min(times)
