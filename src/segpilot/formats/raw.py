"""Voxels that are stored one after the other, as in NIfTI, Analyze and MGH files.

nibabel parses these formats' headers. The voxels are streamed here, so that every byte is checked, and a
large volume needs little memory.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel.spatialimages import HeaderDataError

from segpilot.errors import DataError
from segpilot.formats import streams
from segpilot.formats.volume import Volume, require_real_numbers, slab_depth

DAMAGED_HEADER = (KeyError, ValueError, OverflowError, HeaderDataError)  # what nibabel raises for one
_BLOCK_VOXELS = 2**22  # a header that claims too much then fails at the file's end, and not for want of memory


@dataclass(frozen=True)
class Storage:
    """Where and how the voxels are stored. A voxel's value is `stored * slope + intercept`."""

    file: Path
    offset: int
    dtype: np.dtype
    slope: float | None = None
    intercept: float | None = None


class RawVolume(Volume):
    """A volume whose header has given its `Storage`."""

    def __init__(self, path: Path, shape: tuple[int, ...], affine: np.ndarray, storage: Storage) -> None:
        self._storage = storage
        self.colour = storage.dtype.names is not None
        if not self.colour:
            require_real_numbers(storage.dtype, path)
        shape = tuple(int(length) for length in shape)
        if self.colour and len(shape) > 2:
            shape = (*shape, 3)
        super().__init__(path, shape, affine)

    def read(self) -> np.ndarray:
        size = math.prod(self.grid.shape)
        if not self.colour:
            size *= self.channels
        counts = [min(_BLOCK_VOXELS, size - start) for start in range(0, size, _BLOCK_VOXELS)]
        array = np.concatenate(list(self._blocks(counts)))
        if self.colour:
            array = np.concatenate([array[name] for name in "RGB"])
        return array.reshape((*self.grid.shape, -1), order="F")

    def slabs(self) -> Iterator[tuple[int, np.ndarray]]:
        if self.colour:
            yield from super().slabs()
            return
        width, height, slices = self.grid.shape
        depth = slab_depth(self.grid.shape)
        counts = [width * height * min(depth, slices - start) for start in range(0, slices, depth)]
        for index, block in enumerate(self._blocks(counts * self.channels)):
            channel = index // len(counts)
            yield channel, block.reshape((width, height, -1), order="F")

    def _blocks(self, counts: list[int]) -> Iterator[np.ndarray]:
        """The voxels in the file's order, in blocks of these sizes."""
        storage = self._storage
        with streams.reporting_damage(storage.file), streams.DigestingFile(storage.file) as file:
            stream = streams.unpacked(file)
            streams.skip(stream, storage.offset)
            for count in counts:
                yield self._scaled(streams.read_values(stream, count, storage.dtype))
            streams.read_to_end(stream)
            if storage.file == self.path:
                self.file_digest = file.digest()

    def _scaled(self, block: np.ndarray) -> np.ndarray:
        if self.colour:
            return block
        block = block.astype(block.dtype.newbyteorder("="), copy=False)
        slope = self._storage.slope
        intercept = self._storage.intercept or 0.0
        if slope is None or (slope == 1 and intercept == 0):
            return block
        with np.errstate(all="ignore"):
            return (block * np.float64(slope) + intercept).astype(np.float32)


def damaged_header(path: Path, error: Exception) -> DataError:
    return DataError("file-unreadable", path, f"its header is damaged ({error})")
