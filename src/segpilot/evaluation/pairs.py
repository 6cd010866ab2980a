"""A prediction with its true mask, and how the two are read onto one grid."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine

from segpilot.config import Config
from segpilot.datasets.cases import Case
from segpilot.datasets.reading import open_label
from segpilot.errors import DataError
from segpilot.formats.readers import open_volume
from segpilot.volumes.grid import Grid
from segpilot.volumes.labels import LabelMap


@dataclass(frozen=True)
class Pair:
    """The scores go by the prediction's name. The truth has the name, scans and patient that the data set gives it."""

    prediction: Case
    truth: Case


@dataclass(frozen=True)
class Masks:
    """A pair's masks as classes, on the prediction's grid."""

    prediction: np.ndarray
    truth: np.ndarray
    grid: Grid


def read_pair(pair: Pair, config: Config) -> Masks:
    """Raises DataError if a mask can't be read, holds a value without a class, or doesn't fit the other."""
    grid = open_volume(pair.prediction.label_files[0]).grid
    masks = Masks(_read_classes(pair.prediction, config, grid), _read_classes(pair.truth, config, grid), grid)
    if _cuts_truth_off(grid, pair.truth, config):
        raise DataError("grid-mismatch", pair.prediction.label_files[0], "it covers only a part of the true mask")
    return masks


def _read_classes(case: Case, config: Config, grid: Grid) -> np.ndarray:
    values = open_label(case, config.labels, grid).read(grid)
    return LabelMap.of(config).apply(values, case.label_files[0])


def _cuts_truth_off(grid: Grid, truth: Case, config: Config) -> bool:
    """Whether moving the true mask onto `grid` loses labelled voxels, which would flatter a cropped prediction."""
    own_grid = open_volume(truth.label_files[0]).grid
    if sorted(own_grid.shape) == sorted(grid.shape) or _is_grid_of_scan(grid, truth):
        return False
    values = open_label(truth, config.labels, None).read(own_grid)
    classes = LabelMap.of(config).apply(values, truth.label_files[0])
    moved = apply_affine(own_grid.voxels_in(grid), np.argwhere(classes > 0))
    return bool(((moved < -1) | (moved > grid.shape)).any())


def _is_grid_of_scan(grid: Grid, case: Case) -> bool:
    if not case.images or not case.images[0].exists():
        return False
    return open_volume(case.images[0]).grid.matches(grid)
