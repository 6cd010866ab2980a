"""From polygons to voxels and back, on one slice. A point is (x, y), and voxel centres have whole coordinates."""

import math
from collections.abc import Sequence

import numpy as np

# Outlines run just inside the voxels' edges. A reader that tests voxel centres, and one that first rounds each
# point to its voxel, then both get the mask back.
_OUTLINE_LEVEL = 0.51
_CHANNEL_OFFSET = 0.2  # keeps the channel to a hole off the voxel centres
_ON_A_CENTRE = 0.01


def fill(polygons: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """The voxels whose centres lie inside an odd number of the polygons. So a polygon within another is a hole."""
    crossings = np.zeros((shape[0] + 1, shape[1]), np.uint8)
    borders = np.zeros(shape, bool)
    for polygon in polygons:
        if np.abs(polygon - polygon.round()).max() < _ON_A_CENTRE:
            # Some tools trace the centres of a mask's outermost voxels, and those voxels belong to it.
            polygon = polygon.round()
            _mark_border(polygon.astype(int), borders)
        _count_crossings(polygon, crossings)
    inside = crossings.cumsum(axis=0, dtype=np.uint8)[:-1] % 2 == 1
    return inside | borders


def _count_crossings(polygon: np.ndarray, crossings: np.ndarray) -> None:
    """Wherever an edge crosses a row of voxel centres, add 1 at the first voxel behind it."""
    width = crossings.shape[0] - 1
    height = crossings.shape[1]
    start = polygon
    end = np.roll(polygon, -1, axis=0)
    # An edge owns the row at its lower end, but not the one at its upper end, so that no corner counts twice.
    first_row = np.ceil(np.minimum(start[:, 1], end[:, 1])).clip(0, height).astype(int)
    stop_row = np.ceil(np.maximum(start[:, 1], end[:, 1])).clip(0, height).astype(int)
    counts = stop_row - first_row
    edge = np.repeat(np.arange(len(polygon)), counts)
    crossings_before = counts.cumsum() - counts
    row = first_row[edge] + np.arange(len(edge)) - crossings_before[edge]
    (x0, y0), (x1, y1) = start[edge].T, end[edge].T
    x = x0 + (row - y0) * (x1 - x0) / (y1 - y0)
    np.add.at(crossings, (np.ceil(x).clip(0, width).astype(int), row), 1)


def _mark_border(polygon: np.ndarray, borders: np.ndarray) -> None:
    """Mark the voxel centres on the edges of a polygon with whole coordinates."""
    for start, end in zip(polygon, np.roll(polygon, -1, axis=0), strict=True):
        count = max(math.gcd(*(end - start)), 1)
        points = start + np.outer(np.arange(count), (end - start) // count)
        inside = ((points >= 0) & (points < borders.shape)).all(axis=1)
        borders[tuple(points[inside].T)] = True


def trace(mask: np.ndarray) -> list[np.ndarray]:
    """One polygon for each piece of a 2D mask.

    A hole is joined to its piece's outline by a channel without width. This is DICOM's keyhole technique, which
    means the same to readers that add a slice's polygons up and to those that cut one out of the other.
    """
    import contourpy

    columns = np.flatnonzero(mask.any(axis=1))
    rows = np.flatnonzero(mask.any(axis=0))
    if not columns.size:
        return []
    padded = np.pad(mask[columns[0] : columns[-1] + 1, rows[0] : rows[-1] + 1], 1)
    corner = np.array([columns[0] - 1, rows[0] - 1])
    generator = contourpy.contour_generator(z=padded.T.astype(np.float64), fill_type="OuterOffset")
    polygons = []
    for points, offsets in zip(*generator.filled(_OUTLINE_LEVEL, 2), strict=True):
        closed_rings = np.split(points.round(6), offsets[1:-1])
        outline, *holes = (ring[:-1] for ring in closed_rings)
        for hole in sorted(holes, key=lambda hole: hole[:, 1].min()):
            outline = _with_hole(outline, hole)
        polygons.append(_corners_of(outline) + corner)
    return polygons


def _with_hole(outline: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Join the hole's topmost point to the outline straight above it. Any higher hole is part of that by now."""
    hole = np.roll(hole, -hole[:, 1].argmin(), axis=0)
    x, hole_y = hole[0]
    above = np.flatnonzero((outline[:, 0] == x) & (outline[:, 1] < hole_y))
    joint = above[outline[above, 1].argmax()]
    outline_y = outline[joint, 1]
    channel = np.array([[x + _CHANNEL_OFFSET, round(outline_y)], [x + _CHANNEL_OFFSET, round(hole_y)]])
    channel = np.unique(channel, axis=0)
    return np.concatenate([outline[: joint + 1], channel, hole, hole[:1], channel[::-1], outline[joint:]])


def _corners_of(polygon: np.ndarray) -> np.ndarray:
    """Without the points in the middle of a straight line."""
    incoming = polygon - np.roll(polygon, 1, axis=0)
    outgoing = np.roll(incoming, -1, axis=0)
    turn = incoming[:, 0] * outgoing[:, 1] - incoming[:, 1] * outgoing[:, 0]
    return polygon[np.abs(turn) > 1e-9]
