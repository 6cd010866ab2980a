"""Voxel grids: whether two agree, and how a scan's grid leads to the one that the network sees."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from nibabel import orientations

from segpilot.config.schema import Preprocess

TOLERANCE = 0.1  # of a voxel, at the corners
Box = list[tuple[int, int]]  # start and stop along each axis


@dataclass(frozen=True, eq=False)
class Grid:
    shape: tuple[int, ...]
    affine: np.ndarray  # from voxel indices to RAS millimetres

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def axis_codes(self) -> str:
        return "".join(orientations.aff2axcodes(self.affine))

    def __str__(self) -> str:
        origin = ", ".join(f"{position:.5g}" for position in self.affine[:3, 3])
        return (
            f"{format_shape(self.shape)} voxels of {format_shape(self.spacing)} mm, {self.axis_codes} from ({origin})"
        )

    def voxels_in(self, other: "Grid") -> np.ndarray:
        """The matrix from this grid's voxel indices to the other's."""
        return np.linalg.solve(other.affine, self.affine)

    def lies_on(self, other: "Grid") -> bool:
        """Whether each of its voxels is one of the other's lattice, in any axis order."""
        exact = self.voxels_in(other)
        steps = np.abs(exact[:3, :3]).round()
        corners = np.array([(*c, 1) for c in itertools.product(*((0, n - 1) for n in self.shape))]).T
        one_to_one = (steps.sum(0) == 1).all() and (steps.sum(1) == 1).all()
        return bool(one_to_one and np.abs((exact - exact.round()) @ corners).max() <= TOLERANCE)

    def matches(self, other: "Grid") -> bool:
        """Whether both cover the same voxels in the world, in any axis order."""
        ends = self.voxels_in(other).round() @ np.array([[0, 0, 0, 1], [*np.subtract(self.shape, 1), 1]]).T
        same_box = (ends[:3].min(1) == 0).all() and (ends[:3].max(1) + 1 == other.shape).all()
        return bool(same_box) and self.lies_on(other)

    def reorder(self, array: np.ndarray, other: "Grid") -> np.ndarray:
        """A view of `array`, whose first three axes lie on this grid, in the order of a matching grid."""
        return orientations.apply_orientation(array, orientations.io_orientation(self.voxels_in(other)))


def format_shape(numbers: Sequence[float] | np.ndarray) -> str:
    return " x ".join(f"{number:.5g}" for number in numbers)


def oriented_axes(grid: Grid, orientation: str) -> list[tuple[int, bool]]:
    """For each axis after reorienting: the file's axis that it is, and whether that runs the other way."""
    nearest = orientations.io_orientation(grid.affine)
    order = [int(axis) for axis in np.argsort(nearest[:, 0])]
    if orientation == "slices-last" and grid.spacing.max() > 1.01 * np.median(grid.spacing):
        order.sort(key=lambda axis: axis == grid.spacing.argmax())
    return [(axis, bool(nearest[axis, 1] < 0)) for axis in order]


def oriented_spacing(grid: Grid, orientation: str) -> np.ndarray:
    return grid.spacing[[axis for axis, _ in oriented_axes(grid, orientation)]]


def median_spacing(spacings: Sequence[np.ndarray]) -> tuple[float, float, float]:
    x, y, z = (float(f"{step:.5g}") for step in np.median(spacings, axis=0))
    return x, y, z


@dataclass(frozen=True)
class Axis:
    """One axis of the network's grid. Its sample `i` lies at `first + i * step` on the file's `source` axis."""

    source: int
    first: float
    step: float
    size: int
    kept: tuple[int, int]  # the file's voxels that the crop keeps

    def positions(self) -> np.ndarray:
        return self.first + self.step * np.arange(self.size)

    def nearest(self) -> np.ndarray:
        # Ties go onwards along the network's axis, so that they don't depend on the file's order or on noise.
        return np.rint(self.positions() + math.copysign(1e-3, self.step)).astype(np.intp)

    def way_back(self) -> np.ndarray:
        """Where each kept voxel of the file lies among the samples."""
        return (np.arange(*self.kept) - self.first) / self.step

    def cropped(self, start: int, stop: int) -> "Axis":
        nearest = self.nearest().clip(0, self.kept[1] - 1)
        inside = np.flatnonzero((nearest >= start) & (nearest < stop))
        if not inside.size:
            return self
        return replace(self, first=self.first + self.step * inside[0], size=inside.size, kept=(start, stop))


@dataclass(frozen=True)
class Resampling:
    """Reorienting, resampling and cropping as one step along each axis.

    The samples are those of MONAI's Orientation and Spacing, except that shear stays in the affine, and that
    the first voxel's centre is kept on oblique scans too, where Spacing shifts by a part of a voxel.
    """

    source: Grid
    axes: tuple[Axis, ...]

    @classmethod
    def plan(cls, source: Grid, settings: Preprocess) -> "Resampling":
        axes = []
        for target, (axis, flipped) in enumerate(oriented_axes(source, settings.orientation)):
            length = source.shape[axis]
            step = settings.spacing[target] / source.spacing[axis] if settings.spacing else 1.0
            step = 1.0 if abs(step - 1) < 1e-4 else float(step)  # a header's rounding is no cause to blur
            first, size = (length - 1) * flipped, round((length - 1) / step + 1)
            axes.append(Axis(axis, first, -step if flipped else step, size, (0, length)))
        return cls(source, tuple(axes))

    def cropped(self, box: Box) -> "Resampling":
        return replace(self, axes=tuple(axis.cropped(*box[axis.source]) for axis in self.axes))

    @property
    def target(self) -> Grid:
        to_source = np.zeros((4, 4))
        to_source[3, 3] = 1
        for index, axis in enumerate(self.axes):
            to_source[axis.source, [index, 3]] = axis.step, axis.first
        return Grid(tuple(axis.size for axis in self.axes), self.source.affine @ to_source)

    def nearest(self) -> list[np.ndarray]:
        """For each axis of the file, the voxels that a label is sampled at."""
        in_file_order = sorted(self.axes, key=lambda axis: axis.source)
        return [axis.nearest().clip(0, self.source.shape[axis.source] - 1) for axis in in_file_order]


def peaks(volume: np.ndarray) -> list[np.ndarray]:
    """The highest value in each slice, along each axis."""
    plane = volume.max(axis=2)
    return [plane.max(axis=1), plane.max(axis=0), volume.max(axis=(0, 1))]


def foreground_box(channels: Sequence[tuple[list[np.ndarray], float]], settings: Preprocess) -> Box:
    """From each channel's peaks and lowest value: the box around what is above its window's floor.

    Without a window, the floor is the lowest value. Where nothing is above it, nothing is cropped.
    """
    box = []
    for axis in range(3):
        above = np.zeros(len(channels[0][0][axis]), bool)
        for index, (profiles, lowest) in enumerate(channels):
            window = settings.window_of(index)
            above |= profiles[axis] > (window[0] if window else lowest)
        inside = np.flatnonzero(above if settings.crop_foreground and above.any() else np.ones_like(above))
        box.append((int(inside[0]), int(inside[-1]) + 1))
    return box
