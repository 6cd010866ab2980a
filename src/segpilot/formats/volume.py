"""What every file format is read as."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from segpilot.errors import DataError
from segpilot.volumes.grid import Grid, format_shape

MAX_VOXELS = 2**31  # in a volume, channels included
MAX_SLICE_VOXELS = 2**23
MAX_CHANNELS = 4096
SLAB_VOXELS = 2**20  # about what a processor's cache holds
FIELD_OF_VIEW_MM = (2.0, 3000.0)  # of the longest side


@dataclass(frozen=True)
class Segment:
    """An entry of a 3D Slicer segmentation."""

    name: str
    layer: int
    value: int


class Volume(ABC):
    """A file whose header has been read and found sound. Its voxels are read on request."""

    colour = False  # its channels are red, green and blue
    conflict: str | None = None  # how the qform and the sform disagree
    has_position = True  # the header says where the voxels lie
    segments: tuple[Segment, ...] = ()
    nifti_header: Any = None

    def __init__(self, path: Path, shape: tuple[int, ...], affine: np.ndarray) -> None:
        """`shape` has the three spatial axes first."""
        if min(shape, default=0) < 1:
            raise DataError("file-unreadable", path, f"its header is damaged: the shape is {format_shape(shape)}")
        further = [length for length in shape[3:] if length > 1]
        if len(shape) < 3 or 1 in shape[:3] or len(further) > 1:
            raise DataError("not-3d", path, f"its shape is {format_shape(shape)}")
        self.path, self.grid, self.channels = path, Grid(shape[:3], affine), math.prod(further)
        slice_voxels = shape[0] * shape[1]
        if math.prod(shape) > MAX_VOXELS or slice_voxels > MAX_SLICE_VOXELS or self.channels > MAX_CHANNELS:
            raise DataError("volume-too-large", path, f"its header claims {format_shape(shape)} voxels")

    def spacing_fault(self) -> DataError | None:
        """Not raised on opening, since a label's header can be replaced by its image's."""
        with np.errstate(all="ignore"):
            spacing, field = self.grid.spacing, self.grid.spacing * self.grid.shape
            squareness = abs(np.linalg.det(self.grid.affine[:3, :3] / spacing))
        if not np.isfinite(self.grid.affine).all() or not squareness > 0.01:
            cause = f"its header's voxel size is {format_shape(spacing)} mm, or its axes or origin are void"
        elif not FIELD_OF_VIEW_MM[0] <= field.max() <= FIELD_OF_VIEW_MM[1] or spacing.min() < 1e-4:
            cause = f"voxels of {format_shape(spacing)} mm make a field of view of {format_shape(field)} mm"
        else:
            return None
        return DataError("spacing-implausible", self.path, cause)

    @abstractmethod
    def read(self) -> np.ndarray:
        """All voxels, as (x, y, z, channel)."""

    def slabs(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each channel in turn, as (channel, a few (x, y, z) slices), for reading with little memory."""
        array = self.read()
        for channel in range(self.channels):
            for slab in in_slabs(array[..., channel]):
                yield channel, slab


def slab_depth(shape: tuple[int, ...]) -> int:
    return max(1, SLAB_VOXELS // (shape[0] * shape[1]))


def in_slabs(array: np.ndarray) -> Iterator[np.ndarray]:
    depth = slab_depth(array.shape)
    return (array[:, :, start : start + depth] for start in range(0, array.shape[2], depth))
