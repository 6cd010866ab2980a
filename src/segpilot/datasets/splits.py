"""Which cases train and which validate."""

import re
from dataclasses import replace

import numpy as np

from segpilot.config.schema import Data
from segpilot.datasets.cases import Case, Dataset
from segpilot.datasets.names import folded
from segpilot.errors import ConfigError


def split(dataset: Dataset, data: Data) -> list[Case]:
    """The labelled cases, each with its `part` and `patient` set."""
    cases = [replace(case, patient=_patient(case, data)) for case in dataset.cases if case.part != "test"]
    if data.fold is None and any(case.part == "validation" for case in cases):
        if all(case.part == "validation" for case in cases):
            raise ConfigError(f"data.root: {data.root} has only validation cases. Set data.fold to split them.")
        return [replace(case, part=case.part or "training") for case in cases]
    fold = data.fold or 0
    if dataset.folds:
        return _from_saved_fold(cases, dataset.folds, fold, data)
    groups = sorted({case.patient or case.name for case in cases})
    if fold >= len(groups):
        raise ConfigError(f"data.fold: {len(groups)} patients are too few for a fold {fold}.")
    order = np.arange(len(groups))
    np.random.RandomState(12345).shuffle(order)  # nnU-Net's folds, so that figures compare
    held_out = {groups[index] for index in np.array_split(order, data.folds)[fold] if len(groups) > 1}
    return [replace(c, part="validation" if (c.patient or c.name) in held_out else "training") for c in cases]


def _patient(case: Case, data: Data) -> str | None:
    if data.group is None:
        return case.patient and folded(case.patient)
    found = re.search(data.group, case.name)
    if not found:
        raise ConfigError(
            f"data.group: {data.group} finds no patient in the case name {case.name}. It is a regular "
            "expression, such as '^(patient\\d+)_'."
        )
    return folded(found[1 if found.lastindex else 0] or case.name)


def _from_saved_fold(cases: list[Case], folds: list[dict[str, list[str]]], fold: int, data: Data) -> list[Case]:
    if fold >= len(folds):
        raise ConfigError(f"data.fold: splits_final.json has the folds 0 to {len(folds) - 1}, not {fold}.")
    training, validation = ({folded(name) for name in folds[fold][part]} for part in ("train", "val"))
    names = {folded(case.name) for case in cases}
    if unknown := (training | validation) - names - {folded(name) for name in data.exclude}:
        raise ConfigError(f"splits_final.json lists {min(unknown)}, which is not among the cases in {data.root}.")
    if unlisted := names - training - validation:
        raise ConfigError(f"splits_final.json lacks {min(unlisted)}. Add it there, or to data.exclude.")
    return [replace(case, part="training") for case in cases if folded(case.name) in training] + [
        replace(case, part="validation") for case in cases if folded(case.name) in validation
    ]
