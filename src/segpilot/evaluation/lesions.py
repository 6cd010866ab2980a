"""Lesion-wise detection: which connected pieces of a structure were found, missed and made up."""

import itertools

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from segpilot.evaluation.scores import Lesions


def count_lesions(predicted: np.ndarray, true: np.ndarray) -> Lesions:
    """Compare two boolean masks that have an empty margin. One voxel of overlap makes a piece count as found."""
    overlaps, _ = _runs(predicted & true)
    true_pieces = _Pieces(true)
    predicted_pieces = _Pieces(predicted)
    found = true_pieces.count_at(overlaps)
    confirmed = predicted_pieces.count_at(overlaps)
    return Lesions(found=found, missed=true_pieces.count - found, false=predicted_pieces.count - confirmed)


class _Pieces:
    """The pieces of a mask, in which voxels touch by a face, an edge or a corner.

    They are those of scipy.ndimage.label, which alone would take longer than all other metrics together. It visits
    every voxel, while this joins runs of voxels.
    """

    def __init__(self, mask: np.ndarray) -> None:
        self._starts, stops = _runs(mask)
        runs = np.arange(len(stops))
        _, rows, columns = mask.shape
        steps_to_next_rows = [(x * rows + y) * columns for x, y in itertools.product((-1, 0, 1), repeat=2) if x or y]

        # Each run is joined to the first that it touches in each row around it. Of two that touch, one is the
        # other's first, so no link is lost.
        steps = np.array(steps_to_next_rows)[:, None]
        first = np.searchsorted(stops, self._starts + steps)
        touches = first < np.searchsorted(self._starts, stops + steps, side="right")
        links = np.broadcast_to(runs, first.shape)[touches], first[touches]
        graph = coo_array((np.ones(len(links[0])), links), shape=(len(runs), len(runs)))
        self.count, self._piece_of_run = connected_components(graph, directed=False)

    def count_at(self, voxels: np.ndarray) -> int:
        """How many pieces these voxels of the mask belong to. They are given by their flat indices."""
        runs = np.searchsorted(self._starts, voxels, side="right") - 1
        return len(np.unique(self._piece_of_run[runs]))


def _runs(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The flat indices at which each unbroken run of voxels along the last axis starts, and just after it ends."""
    voxels = mask.ravel()
    changes = np.flatnonzero(voxels[1:] != voxels[:-1]) + 1
    return changes[0::2].copy(), changes[1::2].copy()
