"""The area of the surface that marching cubes lays through a cell of 2 x 2 x 2 voxels.

A cell's corners are voxel centres. Its code has the bit 4x + 2y + z set if the corner (x, y, z) is inside the mask.
The surface passes through the middle of every edge that leads from inside to outside.
"""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

CODES = 256
MOST_TRIANGLES = 4  # in one cell

Corner = tuple[int, ...]
Polygon = list[np.ndarray]  # its vertices, in order

_CORNERS: list[Corner] = list(itertools.product((0, 1), repeat=3))


def cell_codes(mask: np.ndarray) -> np.ndarray:
    """The code of every cell. The result is one shorter than `mask` along each axis."""
    codes = mask.view(np.uint8)
    codes = codes[:, :, :-1] + 2 * codes[:, :, 1:]
    codes = codes[:, :-1] + 4 * codes[:, 1:]
    return codes[:-1] + 16 * codes[1:]


def cell_areas(spacing: np.ndarray) -> np.ndarray:
    """For each code, the area of the cell's surface in square millimetres."""
    x, y, z = spacing
    normals = _unit_cell_normals() * [y * z, x * z, x * y]
    return np.linalg.norm(normals, axis=2).sum(axis=1)


@functools.cache
def _unit_cell_normals() -> np.ndarray:
    """An array of (code, triangle, axis). A normal is as long as its triangle is large."""
    table = np.zeros((CODES, MOST_TRIANGLES, 3))
    for code in range(CODES):
        inside = {corner for bit, corner in enumerate(_CORNERS) if code >> bit & 1}
        outside = set(_CORNERS) - inside
        normals = []
        for group in _connected_groups(min(inside, outside, key=len)):
            normals += _normals_around(frozenset(group))
        for index, normal in enumerate(normals):
            table[code, index] = normal
    return table


@functools.cache
def _normals_around(group: frozenset[Corner]) -> list[np.ndarray]:
    """A polygon that isn't flat can be split in several ways. The published metric has the one of the largest area."""
    return max(_triangulations(_polygon_around(group)), key=_total_area)


def _neighbours(corner: Corner) -> set[Corner]:
    x, y, z = corner
    return {(1 - x, y, z), (x, 1 - y, z), (x, y, 1 - z)}


def _connected_groups(corners: set[Corner]) -> list[set[Corner]]:
    """The corners, in groups that the cell's edges connect."""
    groups: list[set[Corner]] = []
    for corner in sorted(corners):
        touching = [group for group in groups if group & _neighbours(corner)]
        groups = [group for group in groups if group not in touching]
        groups.append({corner}.union(*touching))
    return groups


def _polygon_around(group: frozenset[Corner]) -> Polygon:
    """The middles of the edges that leave `group`, each followed by the other one on the same face of the cell."""
    middles = []
    for corner in sorted(group):
        for neighbour in sorted(_neighbours(corner) - group):
            middles.append(np.add(corner, neighbour) / 2)
    polygon = [middles.pop()]
    while middles:
        following = next(index for index, middle in enumerate(middles) if _share_a_face(middle, polygon[-1]))
        polygon.append(middles.pop(following))
    return polygon


def _share_a_face(first: np.ndarray, second: np.ndarray) -> bool:
    return any(one == other != 0.5 for one, other in zip(first, second, strict=True))


def _triangulations(polygon: Polygon) -> Iterator[list[np.ndarray]]:
    """Every way to split the polygon into triangles, each as the triangles' normals."""
    if len(polygon) < 3:
        yield []
        return
    first, last = polygon[0], polygon[-1]
    for apex in range(1, len(polygon) - 1):
        normal = np.cross(polygon[apex] - first, last - first) / 2
        before = _triangulations(polygon[: apex + 1])
        after = _triangulations(polygon[apex:])
        for left, right in itertools.product(before, after):
            yield [normal, *left, *right]


def _total_area(normals: list[np.ndarray]) -> float:
    return float(np.linalg.norm(normals, axis=1).sum())
