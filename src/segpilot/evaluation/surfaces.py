"""Distances between the surfaces of two masks, and the surface Dice."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from segpilot.evaluation.cropping import Cropped
from segpilot.evaluation.marching_cubes import CODES, cell_areas, cell_codes

NEARBY_VOXELS = 3  # up to this distance, looking at the neighbours is faster than asking a tree
POINTS_WORTH_THREADS = 1000
ROUNDING_MM = 1e-6  # a header's spacing is rounded, which must not put a point at the tolerance beyond it


@dataclass(frozen=True)
class SurfaceScores:
    surface_dice: float
    hd95_mm: float
    mean_surface_distance_mm: float


def margins_for(spacing: np.ndarray) -> np.ndarray:
    """The empty planes that `score_surfaces` needs around the masks, along each axis."""
    return _reach(spacing) + 1


def score_surfaces(masks: Cropped, spacing: np.ndarray, tolerance_mm: float) -> SurfaceScores:
    """Compare two masks, of which neither is empty, and which were cropped with `margins_for(spacing)`."""
    predicted_border = Surface(_border_voxels(masks.predicted), masks.planes, spacing)
    true_border = Surface(_border_voxels(masks.true), masks.planes, spacing)
    to_truth = predicted_border.distances_to(true_border)
    to_prediction = true_border.distances_to(predicted_border)
    return SurfaceScores(
        surface_dice=_surface_dice(masks, spacing, tolerance_mm + ROUNDING_MM),
        hd95_mm=float(max(np.percentile(to_truth, 95), np.percentile(to_prediction, 95))),
        mean_surface_distance_mm=float(np.concatenate([to_truth, to_prediction]).mean()),
    )


def _surface_dice(masks: Cropped, spacing: np.ndarray, tolerance_mm: float) -> float:
    """The share of both surfaces' area that lies within the tolerance of the other surface."""
    codes = [cell_codes(masks.predicted), cell_codes(masks.true)]
    surfaces = [Surface((cells != 0) & (cells != CODES - 1), masks.planes, spacing) for cells in codes]
    area_by_code = cell_areas(spacing)
    close_area = 0.0
    whole_area = 0.0
    for cells, surface, other in zip(codes, surfaces, reversed(surfaces), strict=True):
        areas = area_by_code[cells.ravel()[surface.points]]
        distances = surface.distances_to(other, limit_mm=tolerance_mm)
        close_area += areas[distances <= tolerance_mm].sum()
        whole_area += areas.sum()
    return float(close_area / whole_area)


def _border_voxels(mask: np.ndarray) -> np.ndarray:
    """The voxels of the mask that have one of their six neighbours outside it. The mask needs an empty margin."""
    inner = mask.copy()
    inner[1:-1] &= mask[:-2] & mask[2:]
    inner[:, 1:-1] &= mask[:, :-2] & mask[:, 2:]
    inner[:, :, 1:-1] &= mask[:, :, :-2] & mask[:, :, 2:]
    return mask ^ inner


class Surface:
    """Points on a cropped grid. Its margins see to it that all nearby neighbours of a point are on the grid."""

    def __init__(self, mask: np.ndarray, planes: list[np.ndarray], spacing: np.ndarray) -> None:
        self.planes = planes
        self.shape = mask.shape
        self.spacing = spacing
        self.is_point = mask.ravel()
        self.points = np.flatnonzero(self.is_point)

    def distances_to(self, other: "Surface", limit_mm: float = math.inf) -> np.ndarray:
        """From each point to the nearest point of `other`, in mm. A distance beyond the limit may be infinite."""
        distances = np.full(len(self.points), math.inf)
        unsettled = np.arange(len(self.points))
        strides = [self.shape[1] * self.shape[2], self.shape[2], 1]
        for distance, steps in _steps_by_distance(tuple(self.spacing)).items():
            if distance > limit_mm:
                return distances
            neighbours = (steps @ strides)[:, None] + self.points[unsettled]
            is_settled = other.is_point[neighbours].any(axis=0)
            distances[unsettled[is_settled]] = distance
            unsettled = unsettled[~is_settled]
            if not len(unsettled):
                return distances

        tree = KDTree(other.positions_mm(other.points), leafsize=32, balanced_tree=False, compact_nodes=False)
        positions = self.positions_mm(self.points[unsettled])
        workers = -1 if len(positions) >= POINTS_WORTH_THREADS else 1
        distances[unsettled], _ = tree.query(positions, distance_upper_bound=limit_mm, workers=workers)
        return distances

    def positions_mm(self, points: np.ndarray) -> np.ndarray:
        x, y, z = np.unravel_index(points, self.shape)
        return np.stack([self.planes[0][x], self.planes[1][y], self.planes[2][z]], axis=1) * self.spacing


def _reach(spacing: np.ndarray) -> np.ndarray:
    """How many voxels along each axis count as nearby."""
    return np.floor(NEARBY_VOXELS * (spacing.min() / spacing)).astype(int)


@functools.lru_cache(maxsize=16)
def _steps_by_distance(voxel_size: tuple[float, ...]) -> dict[float, np.ndarray]:
    """The steps from a voxel to itself and to the nearby ones, grouped by their length, shortest first."""
    spacing = np.array(voxel_size)
    reach = _reach(spacing)
    steps = np.argwhere(np.ones(2 * reach + 1)) - reach
    lengths = np.linalg.norm(steps * spacing, axis=1)
    nearest_out_of_reach = ((reach + 1) * spacing).min()
    nearby = np.unique(lengths[lengths < nearest_out_of_reach])
    return {float(length): steps[lengths == length] for length in nearby}
