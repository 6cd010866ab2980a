"""Says what became of each file that isn't scored, and refuses to leave a true mask out."""

import logging
from collections.abc import Sequence
from pathlib import Path

from segpilot.datasets.cases import Case
from segpilot.errors import SegpilotError
from segpilot.evaluation.pairing import Pairing
from segpilot.evaluation.runs import TrainingLabels
from segpilot.evaluation.scores import LeftOut
from segpilot.text import listed

log = logging.getLogger(__name__)

NAMES_SHOWN = 5


def account_for_files(pairing: Pairing, predictions: Path, training_labels: TrainingLabels) -> list[LeftOut]:
    """Log the files that aren't scored, and return all of them.

    Raises:
        SegpilotError: If a true mask has no prediction, unless the run trained on it.
    """

    def was_trained_on(truth: Case) -> bool:
        return all(file in training_labels for file in truth.label_files)

    missing = [truth.label_files[0] for truth in pairing.unpredicted if not was_trained_on(truth)]
    if missing:
        raise SegpilotError(
            f"{predictions} has no prediction for {listed(missing, NAMES_SHOWN)}. Leaving cases out would "
            "flatter the score: predict them, or give --truth a folder without them."
        )
    if not pairing.pairs:
        raise SegpilotError(
            f"None of the masks in {predictions} has a true mask of its name: {listed(pairing.spare, NAMES_SHOWN)}."
        )
    seen_in_training = [pair.prediction.name for pair in pairing.pairs if was_trained_on(pair.truth)]
    if seen_in_training:
        log.warning("The run trained on %s, which flatters the score.", listed(seen_in_training, NAMES_SHOWN))

    trained_on = [file for truth in pairing.unpredicted for file in truth.label_files]
    return [
        *_left_out(pairing.spare, "predictions without a true mask", logging.WARNING),
        *_left_out(pairing.unreadable, "files in a format that segpilot doesn't read", logging.WARNING),
        *_left_out(pairing.skipped, "DICOM files", logging.WARNING),
        *_left_out(pairing.other_volumes, "volumes beside the labels of the DICOM export", logging.WARNING),
        *_left_out(trained_on, "true masks that the run trained on"),
        *_left_out(pairing.unlisted, "structures that labels.structures doesn't list"),
        *_left_out(pairing.scans, "files that are taken for scans"),
    ]


def _left_out(files: Sequence[Path | str], kind: str, level: int = logging.INFO) -> list[LeftOut]:
    if not files:
        return []
    log.log(level, "These %s are not scored: %s.", kind, listed(files, NAMES_SHOWN))
    return [LeftOut(kind, [str(file) for file in files])]
