"""Masks drawn over a scan, in three planes through one voxel, as a radiologist would see them."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.image import imsave

from segpilot.reports.colours import colour
from segpilot.volumes.grid import Grid, oriented_axes

PIXELS = 260  # of a scan's longest side
_PLANES = ((2, "axial", "ALPR"), (1, "coronal", "SLIR"), (0, "sagittal", "SPIA"))


@dataclass(frozen=True)
class View:
    name: str
    letters: str  # at the top, right, bottom and left
    rgb: np.ndarray

    @property
    def uri(self) -> str:
        file = io.BytesIO()
        imsave(file, self.rgb, format="jpeg", pil_kwargs={"quality": 88, "subsampling": 0})
        return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def views(
    grid: Grid,
    spot: list[int],
    image: np.ndarray | None,
    filled: np.ndarray | None,
    outlined: np.ndarray | None = None,
    window: tuple[float, float] | None = None,
    mark: bool = False,
) -> list[View]:
    """The classes of `filled` are tinted, and those of `outlined` get a line around them."""
    axes, millimetres = oriented_axes(grid, "RAS"), grid.spacing * grid.shape
    along = []  # for each of R, A and S: the file's voxel under each pixel, from the high end to the low
    for axis, flipped in axes:
        pixels = max(8, round(PIXELS * millimetres[axis] / millimetres.max()))
        along.append(((np.arange(pixels) + 0.5) * grid.shape[axis] / pixels).astype(int)[:: 1 if flipped else -1])
    result = []
    for normal, name, letters in _PLANES:
        across, down = (index for index in range(3) if index != normal)
        where: list[Any] = list(spot)
        where[axes[across][0]], where[axes[down][0]] = along[across][None, :], along[down][:, None]
        blank = np.zeros((len(along[down]), len(along[across])), int)
        grey, tint, line = (blank if a is None else a[tuple(where)] for a in (image, filled, outlined))
        rgb = _drawn(grey, tint, line, window)
        if mark:
            row, column = (np.abs(along[index] - spot[axes[index][0]]) for index in (down, across))
            y, x = np.indices(blank.shape)
            centre = [np.flatnonzero(gap == gap.min()).mean() for gap in (row, column)]
            rgb[np.abs(np.hypot(y - centre[0], x - centre[1]) - 11) < 0.8] = 255
        result.append(View(name, letters, rgb))
    return result


def _drawn(grey: np.ndarray, tint: np.ndarray, line: np.ndarray, window: tuple[float, float] | None) -> np.ndarray:
    grey = np.nan_to_num(grey.astype(np.float32), posinf=0, neginf=0)
    low, high = window or np.percentile(grey, [1, 99.5])
    rgb = np.repeat(((grey - low) / max(high - low, 1e-9)).clip(0, 1)[..., None] * 255, 3, axis=2)
    for number in np.unique(tint[tint > 0]):
        rgb[tint == number] = 0.6 * rgb[tint == number] + 0.4 * np.array(colour(int(number)))
    edge = (line != np.roll(line, 1, 0)) | (line != np.roll(line, -1, 0))
    edge |= (line != np.roll(line, 1, 1)) | (line != np.roll(line, -1, 1))
    for number in np.unique(line[line > 0]):
        rgb[edge & (line == number)] = colour(int(number))
    return rgb.astype(np.uint8)


def busiest_voxel(mask: np.ndarray) -> list[int]:
    """A voxel where much of `mask` is to be seen in all three planes; the middle, if it is empty."""
    if not mask.any():
        return [length // 2 for length in mask.shape]
    z = int(mask.sum(axis=(0, 1)).argmax())
    y = int(mask[:, :, z].sum(axis=0).argmax())
    along_x = np.flatnonzero(mask[:, y, z])
    return [int(along_x[len(along_x) // 2]), y, z]
