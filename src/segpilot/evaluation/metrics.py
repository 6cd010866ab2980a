"""The metrics of one case. docs/evaluation.md defines them."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from segpilot.volumes.grid import Grid
from segpilot.volumes.labels import IGNORED

Scores = dict[str, float | None]
METRICS = ("dice", "iou", "precision", "recall", "surface_dice", "hd95_mm", "mean_surface_distance_mm")
VOLUMES = ("truth_ml", "prediction_ml")


def dice(both: int, predicted: int, true: int) -> float | None:
    """nnU-Net's: left out where both masks are empty, and 0 where one is."""
    return 2 * both / (predicted + true) if predicted + true else None


def score_case(
    prediction: np.ndarray, truth: np.ndarray, grid: Grid, structures: Sequence[Sequence[int]], tolerance: float
) -> list[Scores]:
    """Scores for each structure, which is a class or a union of classes."""
    if truth.min() == IGNORED:
        prediction = np.where(truth == IGNORED, np.int16(IGNORED), prediction)
    spacing = grid.spacing
    if truth.flags.f_contiguous:  # work along memory
        prediction, truth, spacing = prediction.T, truth.T, spacing[::-1]
    highest = max(number for classes in structures for number in classes)
    boxes = [[(slice(None),) * 3, *ndimage.find_objects(mask, highest)] for mask in (prediction, truth)]
    millilitres = abs(np.linalg.det(grid.affine[:3, :3])) / 1000
    scores = []
    for classes in structures:
        found = [box for side in boxes for number in classes if (box := side[number])]
        ranges = [[box[axis].indices(truth.shape[axis]) for box in found] or [(0, 0, 1)] for axis in range(3)]
        box = tuple(slice(min(r[0] for r in along), max(r[1] for r in along)) for along in ranges)
        predicted, true = (np.logical_or.reduce([mask[box] == n for n in classes]) for mask in (prediction, truth))
        both, in_prediction, in_truth = (int(np.count_nonzero(m)) for m in (predicted & true, predicted, true))
        entry: Scores = dict.fromkeys(METRICS)
        if in_prediction and in_truth:
            entry |= _surface_scores(predicted, true, spacing, tolerance)
        elif in_prediction or in_truth:  # missed or invented: the worst that this scan allows, but finite
            diagonal = math.hypot(*(spacing * truth.shape))
            entry |= {"surface_dice": 0.0, "hd95_mm": diagonal, "mean_surface_distance_mm": diagonal}
        if in_prediction or in_truth:
            entry["dice"], entry["iou"] = (
                dice(both, in_prediction, in_truth),
                both / (in_prediction + in_truth - both),
            )
            entry["precision"], entry["recall"] = both / max(in_prediction, 1), both / max(in_truth, 1)
        scores.append(entry | {"truth_ml": in_truth * millilitres, "prediction_ml": in_prediction * millilitres})
    return scores


def _surface_scores(predicted: np.ndarray, true: np.ndarray, spacing: np.ndarray, tolerance: float) -> Scores:
    surfaces = _surface(predicted), _surface(true)
    offsets = [np.flatnonzero(surface) for surface in surfaces]
    points = [np.stack(np.unravel_index(found, true.shape), axis=1) * spacing for found in offsets]
    distances = []
    for own, other in (0, 1), (1, 0):
        apart = ~surfaces[other].ravel()[offsets[own]]
        distances.append(np.zeros(len(apart)))
        tree = KDTree(points[other], leafsize=32, balanced_tree=False)
        distances[-1][apart] = tree.query(points[own][apart], workers=-1)[0]
    both_ways = np.concatenate(distances)
    return {
        "surface_dice": float((both_ways <= tolerance + 1e-6).mean()),
        "hd95_mm": max(float(np.percentile(one_way, 95)) for one_way in distances),
        "mean_surface_distance_mm": float(both_ways.mean()),
    }


def _surface(mask: np.ndarray) -> np.ndarray:
    """The voxels that have one of their six neighbours outside."""
    padded, inner = np.pad(mask, 1), mask.copy()
    for axis in range(3):
        for shifted in slice(None, -2), slice(2, None):
            inner &= padded[tuple(shifted if other == axis else slice(1, -1) for other in range(3))]
    return inner ^ mask
