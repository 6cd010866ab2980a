"""After the last step: predict the validation cases, write their scores, and name classes that weren't learnt."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from segpilot.core.losses import BalancedDiceCELoss
from segpilot.core.models import Model
from segpilot.core.predictor import build_predictor
from segpilot.core.trainer import Trainer
from segpilot.core.validation import validate
from segpilot.datasets.cases import Case
from segpilot.errors import SegpilotError
from segpilot.evaluation.scores import NeverFound, Scores, describe_never_found
from segpilot.evaluation.scoring import Pair, score_pairs
from segpilot.files import write_json
from segpilot.inference.mask_folder import predict_cases
from segpilot.progress import Progress
from segpilot.runtime.checkpoints import weights_digest
from segpilot.text import counted, listed
from segpilot.training.cache import CachedCase
from segpilot.training.ranks import Ranks
from segpilot.training.run_folder import RunFolder
from segpilot.training.workload import is_smoke_test

FOUND_DICE = 0.05  # below this, an overlap is chance
CASES_TRIED = 3  # training cases that are predicted for a class that validation didn't find
TOO_MANY = 10  # a class is predicted "everywhere" if it gets this many times its true voxels
SMALL_SHARE = 0.001  # a class with a lower share of the voxels is small
FEW_STEPS = 1000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Trial:
    """The model's prediction of one training case."""

    class_dice: list[float | None]  # of the foreground classes
    predicted_voxels: np.ndarray  # by class


def score_run(
    trainer: Trainer,
    folder: RunFolder,
    training_cases: list[CachedCase],
    validation_cases: list[CachedCase],
    progress: Progress,
) -> Scores | None:
    """Returns the scores that are written to metrics.json, or None if there are no validation cases."""
    data = folder.data
    config = trainer.config
    network = trainer.eval_network.eval()

    never_found = []
    if is_smoke_test(config, training_cases[:CASES_TRIED]):
        log.info("The run is too short to tell which classes the model can't learn, so that is not checked.")
    else:
        never_found = classes_never_found(trainer, training_cases, progress)
    for warning in describe_never_found(never_found):
        log.warning("%s", warning)
    if not data.validation:
        log.info("Finished at step %d. No case was held out, so there are no scores.", trainer.step)
        return None

    model = Model(config, network, trainer.runtime, data.source_values, data.channel_names, data.fingerprint)
    model = replace(model, trained_on=frozenset(folder.trained_on), digest=weights_digest(network.state_dict()))
    cases = [checked.case for checked in data.validation]
    scored, unscored = cases[: len(validation_cases)], cases[len(validation_cases) :]  # a smoke test scores only one
    scores = _predict_and_score(model, scored, folder.path / "validation", progress)
    scores = replace(scores, step=trainer.step, never_found=never_found, unscored=[case.name for case in unscored])
    write_json(folder.path / "metrics.json", scores.as_json())
    trainer.callbacks.call("on_scores", trainer, scores)
    return scores


def classes_never_found(trainer: Trainer, cases: list[CachedCase], progress: Progress) -> list[NeverFound]:
    """The classes that the last validation didn't find, and that the model finds in no training case either.

    A few cases are tried for each class: those that are predicted already, and then those with most of the class.
    """
    config = trainer.config
    trials: dict[str, _Trial] = {}

    def trial_on(case: CachedCase) -> _Trial:
        if case.name not in trials:
            result = validate(trainer.eval_network, trainer.head, [case], config, trainer.runtime, Ranks())
            assert result and result.example
            predicted = np.bincount(result.example.prediction.ravel(), minlength=config.num_classes)
            trials[case.name] = _Trial(result.class_dice, predicted)
        return trials[case.name]

    never_found = []
    validations = trainer.history.validations
    for number in range(1, config.num_classes):
        if validations and (validations[-1].class_dice[number - 1] or 0) >= FOUND_DICE:
            continue
        progress("Looking for missed classes", (number - 1) / config.num_classes, config.names[number])
        having = [case for case in cases if number in case.class_voxels]
        having.sort(key=lambda case: (case.name in trials, case.class_voxels[number]), reverse=True)
        tried = having[:CASES_TRIED]
        if any((trial_on(case).class_dice[number - 1] or 0) >= FOUND_DICE for case in tried):
            continue
        predicted = sum(trial_on(case).predicted_voxels[number] for case in tried)
        is_everywhere = predicted > TOO_MANY * sum(case.class_voxels[number] for case in tried)
        never_found.append(NeverFound(config.names[number], _likely_cause(trainer, number, cases, is_everywhere)))
    progress("Looking for missed classes", 1, "")
    return never_found


def _likely_cause(trainer: Trainer, number: int, cases: list[CachedCase], is_everywhere: bool) -> str:
    """Why a class wasn't learnt. The text is the same for all classes with that cause, so they share a warning."""
    voxels = sum(case.class_voxels.get(number, 0) for case in cases)
    if voxels == 0:
        return "Preprocessing leaves no voxel of such a class in training. Choose a finer preprocess.spacing."
    causes = []
    if trainer.step < FEW_STEPS:
        causes.append(f"The run is short, with {counted(trainer.step, 'step')}: train for longer.")
    if is_everywhere:
        causes.append("The model marks far too many voxels as such a class: it needs to see more background.")
    elif voxels < SMALL_SHARE * sum(math.prod(case.shape) for case in cases):
        cures = ["a finer preprocess.spacing"]
        if not trainer.config.train.balance_classes:
            cures.insert(0, "train.balance_classes: true")
        if not isinstance(trainer.loss.criterion, BalancedDiceCELoss):
            cures.insert(0, "loss: BalancedDiceCELoss")
        causes.append(f"Such a class is small, with under {SMALL_SHARE:.1%} of the voxels: try {listed(cures)}.")
    return " ".join(causes) or "Check the labels, and that preprocess.window keeps the contrast of such a class."


def _predict_and_score(model: Model, cases: list[Case], masks: Path, progress: Progress) -> Scores:
    """Use the code of `predict` and `evaluate`, so that those commands give the same scores."""
    done = predict_cases(build_predictor([model]), cases, masks, progress, check=False)
    if done.failed:
        raise SegpilotError(
            f"Training is saved, but {listed(done.failed)} could not be predicted. --resume tries again."
        )
    return score_pairs(mask_pairs(cases, masks), model.config, progress)


def mask_pairs(cases: list[Case], masks: Path) -> list[Pair]:
    return [Pair(Case(case.name, (), masks / f"{case.name}.nii.gz"), case) for case in cases]
