"""Mask files to scores."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from segpilot.config import Config
from segpilot.config.resolver import class_ids
from segpilot.data.cases import Case, with_unique_names
from segpilot.data.folders import pair
from segpilot.data.formats import find_volumes, open_volume, stem
from segpilot.data.grid import Grid
from segpilot.data.labels import LabelMap
from segpilot.data.names import Name, case_name
from segpilot.data.reading import open_label
from segpilot.errors import ConfigError, DataError, SegpilotError, listed
from segpilot.evaluation.metrics import score_case
from segpilot.evaluation.summary import Summary, mean, summarise
from segpilot.progress import Progress, in_parallel, silent

log = logging.getLogger(__name__)


class Pair(NamedTuple):
    prediction: Path
    truth: Case


def pair_folders(predictions: Path, truths: Path, trained_on: Callable[[Path], bool]) -> list[Pair]:
    """Every true mask needs a prediction, unless the model was `trained_on` it."""
    sides = []
    for folder in predictions, truths:
        found = [path for path in find_volumes(folder) if path != folder] if folder.is_dir() else []
        if not found:
            raise ConfigError(f"{folder} is not a folder with masks in it.")
        sides.append([replace(Name.of(path, folder), part=None) for path in found])
    predicted = [name for name in sides[0] if name.path.parent != predictions / "probabilities"]
    with_scans, _ = pair([n for n in sides[1] if not n.is_label], [n for n in sides[1] if n.is_label])
    true = set(sides[1]) - {name for group in with_scans for name in group.images.values()}  # scans may lie there too
    groups, alone = pair(predicted, [name for name in sides[1] if name in true])
    missing = [name.path for name in alone if name in true and not trained_on(name.path)]
    if missing or not groups:
        raise SegpilotError(
            f"{predictions} has no prediction for {listed(missing or [truths], 5)}. Leaving cases out would "
            "flatter the score: predict them, or give --truth a folder without them."
        )
    if skipped := sum(name in true for name in alone):
        log.info("Left out %d true masks that the run trained on.", skipped)
    if spare := [name.path for name in alone if name not in true]:
        log.warning("Not scored, for want of a true mask: %s.", listed(spare, 3))
    cases = []
    for group in groups:
        files = [name.path for name in group.images.values()]
        if len(files) > 1:
            raise SegpilotError(f"{listed(files)} are all named like one true mask. Keep one.")
        masks = {"_".join(words) or stem(name.path): name.path for words, name in group.labels.items()}
        label = next(iter(masks.values())) if len(masks) == 1 else None
        cases.append(Case(case_name(files), tuple(files), label, {} if label else masks))
    return [Pair(case.images[0], replace(case, images=())) for case in with_unique_names(cases)]


def read_pair(entry: Pair, config: Config) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Both masks as classes, on the prediction's grid."""
    label_map, grid = LabelMap.of(config), open_volume(entry.prediction).grid
    prediction, truth = (
        label_map.apply(open_label(case, config.labels, grid).read(grid), case.label_files[0])
        for case in (Case(entry.truth.name, (), entry.prediction), entry.truth)
    )
    return prediction, truth, grid


def score(pairs: Sequence[Pair], config: Config, progress: Progress = silent) -> Summary:
    classes = [{"id": number, "name": name} for number, name in enumerate(config.names) if number]
    regions = [class_ids(config, f"regions.{name}", members) for name, members in config.regions.items()]
    structures = [[number] for number in range(1, config.num_classes)] + regions
    heads: list[dict[str, Any]] = [*classes, *({"name": name} for name in config.regions)]

    def one(entry: Pair) -> dict[str, Any] | str:
        try:
            scores = score_case(*read_pair(entry, config), structures, config.evaluation.tolerance_mm)
        except DataError as error:
            return str(error).replace("its image has", f"the prediction {entry.prediction} has")
        named = [head | values for head, values in zip(heads, scores, strict=True)]
        by_class, by_region = named[: len(classes)], named[len(classes) :]
        mean_dice = mean(values["dice"] for values in by_class)
        return {"name": entry.truth.name, "mean_dice": mean_dice, "classes": by_class, "regions": by_region}

    results = in_parallel("Scoring", one, pairs, progress)
    if faults := [result for result in results if isinstance(result, str)]:
        raise SegpilotError("\n".join([f"{len(faults)} of {len(pairs)} cases can't be scored:", *faults[:5]]))
    return summarise([result for result in results if isinstance(result, dict)], config.evaluation.tolerance_mm)
