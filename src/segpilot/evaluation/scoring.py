"""Mask files to scores."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from nibabel.affines import apply_affine

from segpilot.config import Config
from segpilot.config.resolver import class_ids
from segpilot.config.schema import Labels
from segpilot.datasets.cases import Case, with_unique_names
from segpilot.datasets.folders import pair
from segpilot.datasets.names import Name, case_name, words_of
from segpilot.datasets.reading import open_label
from segpilot.errors import ConfigError, DataError, SegpilotError
from segpilot.evaluation.metrics import score_case
from segpilot.evaluation.summary import Summary, mean, summarise
from segpilot.formats.readers import find_volumes, open_volume
from segpilot.parallel import in_parallel
from segpilot.progress import Progress, silent
from segpilot.text import listed
from segpilot.volumes.grid import Grid
from segpilot.volumes.labels import LabelMap

log = logging.getLogger(__name__)


class Pair(NamedTuple):
    prediction: Case
    truth: Case


def pair_folders(predictions: Path, truths: Path, labels: Labels, trained_on: Callable[[Path], bool]) -> list[Pair]:
    """Every true mask needs a prediction, unless the model was `trained_on` it."""
    predicted, true = _masks(predictions, labels), _masks(truths, labels)
    with_scans, _ = pair([name for name in true if not name.is_label], [name for name in true if name.is_label])
    scans = {name for group in with_scans for name in group.images.values()}  # they may lie beside the masks
    groups, alone = pair(list(predicted), [name for name in true if name not in scans])
    missing = [name.path for name in alone if name in true and not all(map(trained_on, true[name].label_files))]
    if missing or not groups:
        raise SegpilotError(
            f"{predictions} has no prediction for {listed(missing or [truths], 5)}. Leaving cases out would "
            "flatter the score: predict them, or give --truth a folder without them."
        )
    if skipped := sum(name in true for name in alone):
        log.info("Left out %d true masks that the run trained on.", skipped)
    if spare := [name.path for name in alone if name not in true]:
        log.warning("Not scored, for want of a true mask: %s.", listed(spare, 3))
    for files in (side for group in groups for side in (group.images, group.labels) if len(side) > 1):
        raise SegpilotError(
            f"{listed((name.path for name in files.values()), 3)} are named like one case. Keep one, or if each is "
            "a structure, list them in labels.structures."
        )
    ours = with_unique_names([predicted[name] for group in groups for name in group.images.values()])
    theirs = [true[name] for group in groups for name in group.labels.values()]
    return [Pair(own, replace(other, name=own.name, images=())) for own, other in zip(ours, theirs, strict=True)]


def _masks(folder: Path, labels: Labels) -> dict[Name, Case]:
    """Each mask as a case. Files that are named after labels.structures make one together."""
    found = [path for path in find_volumes(folder) if path != folder] if folder.is_dir() else []
    if not found:
        raise ConfigError(f"{folder} is not a folder with masks in it.")
    structures = sorted((tuple(words_of(name)) for name in labels.structures or ()), key=len, reverse=True)
    masks: dict[Name, Case] = {}
    parts: dict[tuple[str, ...], Case] = {}
    for path in (path for path in found if path.parent != folder / "probabilities"):
        name = replace(Name.of(path, folder), part=None)
        if structure := next((words for words in structures if name.words[-len(words) :] == words), None):
            words = name.words[: -len(structure)]
            if words not in parts:
                parts[words] = Case(case_name([path], structure), (path,))
                masks[replace(name, words=words, is_label=True)] = parts[words]
            parts[words].structures["_".join(structure)] = path
        else:
            masks[name] = Case(case_name([path]), (path,), path)
    # The structures that aren't listed lie beside those that are, and are no cases.
    others = [n for n, case in masks.items() if case.label and any(n.words[:k] in parts for k in range(len(n.words)))]
    return {name: masks[name] for name in sorted(masks.keys() - others, key=lambda name: name.path)}


def read_pair(entry: Pair, config: Config) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Both masks as classes, on the prediction's grid."""
    label_map, grid = LabelMap.of(config), open_volume(entry.prediction.label_files[0]).grid
    prediction, truth = (
        label_map.apply(open_label(case, config.labels, grid).read(grid), case.label_files[0]) for case in entry
    )
    own = open_volume(entry.truth.label_files[0]).grid
    if sorted(own.shape) != sorted(grid.shape) and not _is_scans_grid(grid, entry.truth):
        # The truth was moved onto the prediction's grid, which must not have cut any of it off.
        label = open_label(entry.truth, config.labels, None)
        inside = np.argwhere(label_map.apply(label.read(own), entry.truth.label_files[0]) > 0)
        moved = apply_affine(own.voxels_in(grid), inside)
        if ((moved < -1) | (moved > grid.shape)).any():
            raise DataError("grid-mismatch", entry.prediction.label_files[0], "it covers only a part of the true mask")
    return prediction, truth, grid


def _is_scans_grid(grid: Grid, case: Case) -> bool:
    return bool(case.images) and case.images[0].exists() and open_volume(case.images[0]).grid.matches(grid)


def score(pairs: Sequence[Pair], config: Config, progress: Progress = silent) -> Summary:
    classes = [{"id": number, "name": name} for number, name in enumerate(config.names) if number]
    regions = [class_ids(config, f"regions.{name}", members) for name, members in config.regions.items()]
    structures = [[number] for number in range(1, config.num_classes)] + regions
    heads: list[dict[str, Any]] = [*classes, *({"name": name} for name in config.regions)]

    def one(entry: Pair) -> dict[str, Any] | str:
        try:
            scores = score_case(*read_pair(entry, config), structures, config.evaluation.tolerance_mm)
        except DataError as error:
            return str(error).replace("its image has", f"the prediction {entry.prediction.label_files[0]} has")
        named = [head | values for head, values in zip(heads, scores, strict=True)]
        by_class, by_region = named[: len(classes)], named[len(classes) :]
        mean_dice = mean(values["dice"] for values in by_class)
        return {"name": entry.truth.name, "mean_dice": mean_dice, "classes": by_class, "regions": by_region}

    results = in_parallel("Scoring", one, pairs, progress)
    if faults := [result for result in results if isinstance(result, str)]:
        raise SegpilotError("\n".join([f"{len(faults)} of {len(pairs)} cases can't be scored:", *faults[:5]]))
    return summarise([result for result in results if isinstance(result, dict)], config.evaluation.tolerance_mm)
