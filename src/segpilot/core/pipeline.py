"""The whole recipe, in the order in which it happens: config, preflight, cache, batches, Trainer, scores."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from segpilot.config import Config
from segpilot.config.resolver import resolve
from segpilot.core.callbacks import Callback, Callbacks
from segpilot.datasets.stored import StoredCases
from segpilot.errors import ConfigError, SegpilotError
from segpilot.evaluation.metrics import load_metrics
from segpilot.evaluation.scores import Scores
from segpilot.files import cache_folder
from segpilot.preflight import Report, check
from segpilot.progress import Progress
from segpilot.training.signals import StopSignals

if TYPE_CHECKING:
    from segpilot.core.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A finished run. `scores` are of its validation cases: None with `data.fold: all`, and on all ranks but 0."""

    folder: Path
    config: Config
    scores: Scores | None


def run_training(
    config: Config,
    path: Path,
    resume: bool,
    watchers: Sequence[Callback],
    stop: StopSignals,
    progress: Progress,
    on_preflight: Callable[[Report], None] | None,
    debug: bool,
) -> Run:
    """Train `config` into the folder `path`. `segpilot.train` explains the arguments."""
    # 1. A run that is resumed keeps its own cases, spacing and loss.
    stored = None
    if resume and (path / "last.pt").exists():
        from segpilot.training.resume import as_stored

        config, stored = as_stored(path, config)

    # 2. The preflight checks every file, and completes the config with the data set's class names and spacing.
    report = preflight(config, stored, progress, on_preflight)
    config = report.config

    # torch takes seconds to import, so a preflight that fails doesn't wait for these.
    from segpilot.core.data import Batches, cache_cases
    from segpilot.core.scoring import score_run
    from segpilot.core.trainer import build_trainer
    from segpilot.core.validation import validate
    from segpilot.runtime.devices import Runtime
    from segpilot.training.ranks import Ranks
    from segpilot.training.resume import checkpoint_to_resume
    from segpilot.training.run_folder import RunFolder, TrainingData
    from segpilot.training.workload import cases_to_validate

    data = TrainingData.of(report)
    folder = RunFolder(path, data)
    runtime = Runtime.choose(config)  # the device and the precision
    ranks = Ranks.from_environment()  # torchrun's processes. Only the main one writes files and calls the callbacks

    with runtime.training(), folder.claimed(resume) if ranks.is_main else nullcontext():
        # 3. Build the network, the loss and the optimiser.
        callbacks = Callbacks(watchers, config.callbacks) if ranks.is_main else Callbacks()
        trainer = build_trainer(config, runtime, ranks, callbacks, folder, checkpoint_to_resume(folder, resume))
        check_parts(config, resuming=trainer.step > 0)
        _introduce(trainer)
        if ranks.is_main:
            folder.record_start(trainer.step, runtime, ranks.size)

        # 4. Preprocess each case once, into the cache. The ranks join only afterwards, or they would time out.
        training = cache_cases(data.training, config, progress)
        validation = cases_to_validate(config, cache_cases(data.validation, config, progress), resume)
        unlabelled = cache_cases(data.unlabelled, config, progress)
        if validation and runtime.device.type != "cpu":  # if validation doesn't fit on the GPU, find out now
            largest = max(validation, key=lambda case: math.prod(case.shape))
            validate(trainer.eval_network, trainer.head, [largest], config, runtime, Ranks())

        # 5. Cut patches from the cached cases, augment them, and train on them.
        batches = Batches(config, training, runtime.device, ranks.rank, ranks.size, debug, unlabelled)
        with ranks.joined(runtime.device), callbacks.watching(trainer):
            with stop.deferred():
                trainer.train(batches, validation, stop)
            progress("Training", 1, f"{trainer.step} steps")

            # 6. Predict the validation cases as `predict` would, and score them as `evaluate` would.
            with ranks.leaving_together():
                scores = score_run(trainer, folder, training, validation, progress) if ranks.is_main else None
    return Run(path, config, scores)


def preflight(
    config: Config,
    stored: StoredCases | None,
    progress: Progress,
    on_preflight: Callable[[Report], None] | None,
) -> Report:
    """Run the preflight, and raise if it finds an error. Without `on_preflight`, its warnings are logged."""
    cache = cache_folder(config.cache_dir)
    # Under torchrun one rank reads the files, and the others find its facts in the cache.
    one_rank_at_a_time = FileLock(cache / ".preflight.lock") if "RANK" in os.environ else nullcontext()
    with one_rank_at_a_time:
        report = check(config, progress, stored)

    lines = ["The preflight failed, so nothing was trained."]
    if on_preflight:
        on_preflight(report)
    else:
        for finding in report.findings:
            if finding.severity == "warning":
                log.warning("%s: %s", finding.code, finding.message)
            elif finding.severity == "error":
                lines.append(f"{finding.code}: {finding.message}")
    if report.ok:
        return report
    if any(finding.fix for finding in report.findings):
        lines.append("`segpilot preflight --write-fix F` writes the cures into a config.")
    raise SegpilotError("\n".join(lines))


def check_parts(config: Config, resuming: bool = False) -> None:
    """A wrong name or argument among the transforms and metrics should fail now, and not when its turn comes."""
    from segpilot.core.data import augmentation
    from segpilot.transforms.batch_augment import BatchAugment
    from segpilot.transforms.configured import check_transforms

    augmentation(config)
    BatchAugment(config)
    check_transforms(config, resuming)
    load_metrics(config)
    for name in {"image", "label", "case", "unlabelled"} & set(config.data.columns):
        raise ConfigError(f"data.columns: a batch has its own '{name}'. Remove it here, or rename the column.")
    if config.data.unlabelled and not config.trainer:
        log.warning("data.unlabelled has no effect without a `trainer` that uses it, such as examples/mean_teacher.py.")


def _introduce(trainer: "Trainer") -> None:
    config = trainer.config
    weights = sum(weight.numel() for weight in trainer.network.parameters())
    log.info(
        "Training %s (%s parameters) on %s, into %s.",
        config.model.name,
        f"{weights:,}",
        trainer.runtime,
        trainer.folder,
    )

    derived = resolve(config)
    receivers = [
        f"{config.model.name}(out_channels={derived.network['out_channels']})",
        f"AsDiscrete(to_onehot={derived.post_prediction['to_onehot']}) for predictions and for labels",
        f"the loss (SegmentationLoss, which wraps {config.loss.name})",
    ]
    if config.train_on == "regions":
        receivers[0] = f"the regions that are the outputs of {receivers[0]}"
    log.info("num_classes=%d goes to %s, to %s, and to %s.", config.num_classes, *receivers)
    if trainer.step:
        log.info("Resuming at step %d.", trainer.step)
