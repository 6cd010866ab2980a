"""Cuts the empty space out of two masks, also between a structure and its stray voxels."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage


@dataclass(frozen=True)
class Cropped:
    predicted: np.ndarray
    true: np.ndarray
    planes: list[np.ndarray]  # for each axis, the index that each plane had before


def crop(predicted: np.ndarray, true: np.ndarray, margins: np.ndarray) -> Cropped:
    """Keep the planes that either boolean mask touches, and along each axis a margin of empty ones on both sides."""
    union = predicted | true
    silhouette = union.any(axis=0)
    touched = [union.any(axis=(1, 2)), silhouette.any(axis=1), silhouette.any(axis=0)]
    planes = []
    for axis, margin in enumerate(margins):
        is_kept = ndimage.maximum_filter1d(touched[axis], size=2 * margin + 1)
        if not is_kept.all():
            predicted = predicted.compress(is_kept, axis)
            true = true.compress(is_kept, axis)
        before = np.arange(-margin, 0)
        after = len(is_kept) + np.arange(margin)
        planes.append(np.concatenate([before, np.flatnonzero(is_kept), after]))
    padding = [(margin, margin) for margin in margins]
    return Cropped(np.pad(predicted, padding), np.pad(true, padding), planes)
