"""Lesion-wise detection: which connected pieces of a structure were found, missed and made up."""

import numpy as np
from scipy import ndimage

from segpilot.evaluation.scores import Lesions

_TOUCHING = np.ones((3, 3, 3), bool)  # by a face, an edge or a corner


def count_lesions(predicted: np.ndarray, true: np.ndarray) -> Lesions:
    """Compare two boolean masks. One voxel of overlap makes a piece count as found."""
    overlap = predicted & true
    true_pieces, true_count = ndimage.label(true, _TOUCHING)
    predicted_pieces, predicted_count = ndimage.label(predicted, _TOUCHING)
    found = _count_distinct(true_pieces[overlap])
    confirmed = _count_distinct(predicted_pieces[overlap])
    return Lesions(found=found, missed=true_count - found, false=predicted_count - confirmed)


def _count_distinct(pieces: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(pieces)))
