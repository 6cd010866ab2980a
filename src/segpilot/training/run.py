"""A run from end to end: from a passed preflight, through the loop, to metrics.json."""

import logging
import math
from collections.abc import Sequence
from contextlib import closing, nullcontext

from segpilot.config import Config
from segpilot.datasets.cases import Case
from segpilot.errors import SegpilotError
from segpilot.evaluation.scoring import Pair, score
from segpilot.evaluation.summary import Summary
from segpilot.files import write_json
from segpilot.inference.models import Model
from segpilot.inference.predict import predict
from segpilot.modeling.devices import Runtime
from segpilot.parallel import in_parallel
from segpilot.preflight.run import Report
from segpilot.preflight.survey import Scanned
from segpilot.progress import Progress
from segpilot.reports.scores_page import write_scores_page
from segpilot.text import listed
from segpilot.training.loop import fit
from segpilot.training.monitor import Monitor
from segpilot.training.ranks import Ranks
from segpilot.training.run_folder import RunFolder
from segpilot.training.signals import StopSignals
from segpilot.training.state import State
from segpilot.training.validation import validate
from segpilot.transforms.batches import Batches, augmentation
from segpilot.transforms.cache import CachedCase, cached

log = logging.getLogger(__name__)


def train(report: Report, stop: StopSignals, progress: Progress, resume: bool, debug: bool) -> Summary | None:
    """Returns the validation cases' scores, on the main rank."""
    config, ranks, folder = report.config, Ranks.from_environment(), RunFolder(report)
    training, validation = cases_by_part(report)
    runtime = Runtime.choose(config)
    with folder.claimed(resume) if ranks.is_main else nullcontext(), runtime.explaining_failures():
        augmentation(config)  # a wrong name in it should fail now, and not after the cache is built
        state = State(config, runtime, folder.checkpoint_to_resume() if resume else None)
        weights = sum(weight.numel() for weight in state.network.parameters())
        log.info("Training %s (%s parameters) on %s, into %s.", config.model.name, f"{weights:,}", runtime, folder.path)
        if state.step:
            log.info("Resuming at step %d.", state.step)
        if ranks.is_main:
            folder.record_start(state, ranks.size)
        cases = cache_cases(training + validation, config, progress)  # before joining, or the ranks time out
        batches = Batches(config, cases[: len(training)], runtime.device, ranks.rank, ranks.size, debug)
        held_out = cases[len(training) :]
        if runtime.device.type != "cpu":  # if it doesn't fit, find out now
            validate(state, [max(held_out, key=lambda case: math.prod(case.shape))], Ranks())
        with stop.deferred(), ranks.joined(runtime.device), closing(Monitor(state, folder, ranks, progress)) as monitor:
            state.distribute(ranks.size)
            try:
                fit(state, batches, held_out, monitor, ranks, stop)
            finally:
                state.forward = state.network  # a DDP wrapper that outlives its group can deadlock as it is freed
        progress("Training", 1, f"{state.step} steps")
        return _score(state, report, validation, folder, progress) if ranks.is_main else None


def cases_by_part(report: Report) -> tuple[list[Scanned], list[Scanned]]:
    training, validation = ([s for s in report.survey.scanned if s.case.part == p] for p in ("training", "validation"))
    if not report.ok or not training or not validation:
        raise SegpilotError("Training needs a passed preflight, and at least one case each to train and to validate.")
    return training, validation


def cache_cases(scanned: Sequence[Scanned], config: Config, progress: Progress) -> list[CachedCase]:
    return in_parallel("Caching", lambda entry: cached(entry.case, entry.facts.digests, config), scanned, progress)


def _score(state: State, report: Report, validation: list[Scanned], folder: RunFolder, progress: Progress) -> Summary:
    """By the very code of `predict` and `evaluate`."""
    survey, out, cases = report.survey, folder.path / "validation", [case for case, _ in validation]
    values = survey.label_map.source_values(survey.source_voxels)
    model = Model(state.config, state.model.eval(), state.runtime, values)
    if failed := predict([model], cases, out, progress, overwrite=True, checked=True):
        raise SegpilotError(f"Training is saved, but {listed(failed)} could not be predicted. --resume tries again.")
    pairs = [Pair(Case(case.name, (), out / f"{case.name}.nii.gz"), case) for case in cases]
    summary = score(pairs, state.config, progress) | {"step": state.step}
    write_json(folder.path / "metrics.json", summary)
    write_scores_page(summary, folder.path / "report.html", pairs, state.config, state.curves)
    log.info("Finished at step %d. Scores and pictures: %s", state.step, folder.path / "report.html")
    return summary
