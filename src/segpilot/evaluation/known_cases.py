"""Gives each true mask the name, the patient and the scans that it has in the data set."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace

from segpilot.config import Config
from segpilot.config.resolver import annotated_classes
from segpilot.datasets.cases import Case
from segpilot.datasets.patients import patient_of
from segpilot.errors import ConfigError
from segpilot.evaluation.pairs import Pair
from segpilot.text import listed

log = logging.getLogger(__name__)


def with_known_cases(pairs: Sequence[Pair], cases: Sequence[Case], config: Config) -> list[Pair]:
    """`cases` are those of the data set. A true mask is one of them if it is the same file, or has the same name."""
    by_file = {os.path.realpath(case.label_files[0]): case for case in cases if case.label_files}
    by_name = {case.name: case for case in cases}
    completed = []
    without_patient = []
    for pair in pairs:
        known = by_file.get(os.path.realpath(pair.truth.label_files[0]))
        known = known or by_name.get(pair.prediction.name) or by_name.get(pair.truth.name)
        if known is None:
            images = pair.truth.images or tuple(pair.truth.label_files)
            known = replace(pair.truth, name=_name_in_config(pair, config), images=images)
            truth = replace(pair.truth, name=known.name)
        else:
            truth = replace(pair.truth, name=known.name, images=pair.truth.images or known.images)
        known = replace(known, patient=pair.truth.patient or known.patient)
        try:
            truth = replace(truth, patient=patient_of(known, config.data))
        except ConfigError:  # cases from elsewhere may be named otherwise
            without_patient.append(known.name)
        completed.append(Pair(pair.prediction, truth))
    if without_patient:
        log.warning(
            "data.group finds no patient in %s. The intervals take each such case for a patient of its own.",
            listed(without_patient, 5),
        )
    return completed


def _name_in_config(pair: Pair, config: Config) -> str:
    """A prediction is named after its scan, as a case is. The truth's name serves if `labels.annotated` lists that."""
    if len(annotated_classes(config, pair.truth.name)) < config.num_classes:
        return pair.truth.name
    return pair.prediction.name
