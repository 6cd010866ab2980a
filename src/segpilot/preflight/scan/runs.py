"""A label as runs of equal voxels along its first axis. Masks have a few hundred times fewer runs than voxels."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Runs:
    """Run `i` holds `values[i]` in `lengths[i]` voxels from (x[i], y[i], z[i]) on. Runs come in the file's order."""

    x: np.ndarray
    y: np.ndarray
    z: np.ndarray
    lengths: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, slab: np.ndarray, first_slice: int = 0) -> "Runs":
        width, height, _ = slab.shape
        flat = slab.ravel(order="F")
        begins = np.empty(flat.size, bool)
        np.not_equal(flat[1:], flat[:-1], out=begins[1:])
        begins[::width] = True
        starts = np.flatnonzero(begins)
        values = flat[starts]
        starts = starts.astype(np.int32)
        lengths = np.diff(starts, append=np.int32(flat.size))
        rows = starts // width
        z = rows // height
        return cls(starts - rows * width, rows - z * height, z + first_slice, lengths, values)

    @classmethod
    def joined(cls, parts: Sequence["Runs"]) -> "Runs":
        if len(parts) == 1:
            return parts[0]
        return cls(
            x=np.concatenate([part.x for part in parts]),
            y=np.concatenate([part.y for part in parts]),
            z=np.concatenate([part.z for part in parts]),
            lengths=np.concatenate([part.lengths for part in parts]),
            values=np.concatenate([part.values for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: np.ndarray | slice) -> "Runs":
        return Runs(self.x[index], self.y[index], self.z[index], self.lengths[index], self.values[index])

    def start(self, run: int | np.intp) -> list[int]:
        return [int(self.x[run]), int(self.y[run]), int(self.z[run])]

    def middle_voxel(self) -> list[int]:
        """A voxel of these runs: in the middle of the longest run of their middle slice."""
        in_middle_slice = self.z == self.z[len(self) // 2]
        run = (self.lengths * in_middle_slice).argmax()
        x, y, z = self.start(run)
        return [x + int(self.lengths[run]) // 2, y, z]

    def voxels(self) -> np.ndarray:
        """The index of every voxel, as (voxel, axis)."""
        x = np.repeat(self.x, self.lengths) + ranks(self.lengths)
        return np.stack([x, np.repeat(self.y, self.lengths), np.repeat(self.z, self.lengths)], axis=1)

    def weighted(self, weights: Sequence[np.ndarray]) -> np.ndarray:
        """Each run's sum over its voxels, of the product of one weight for each of the voxel's three indices."""
        before = np.concatenate([[0], weights[0].cumsum()])
        along_x = before[self.x + self.lengths] - before[self.x]
        return along_x * weights[1][self.y] * weights[2][self.z]

    def profile(self, axis: int) -> np.ndarray:
        """The voxels in each slice along an axis, up to the last slice that has some."""
        if axis > 0:
            return np.bincount((self.y, self.z)[axis - 1], self.lengths).astype(int)
        ends = np.bincount(self.x + self.lengths)
        begins = np.bincount(self.x, minlength=len(ends))
        return (begins - ends).cumsum()[:-1]

    def section(self, axis: int, index: int) -> np.ndarray:
        """The voxels in one slice, as (voxel, axis)."""
        if axis > 0:
            return self[(self.y, self.z)[axis - 1] == index].voxels()
        crossing = (self.x <= index) & (index < self.x + self.lengths)
        return np.stack([np.full(crossing.sum(), index), self.y[crossing], self.z[crossing]], axis=1)

    def inside(self, matrix: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """How many voxels of each run the matrix takes to a place within a volume of this shape."""
        first = np.zeros(len(self))
        last = self.lengths - 1.0
        for row, length in zip(matrix[:3], shape, strict=True):
            start = row[0] * self.x + row[1] * self.y + row[2] * self.z + row[3]
            step = row[0] or 1e-12  # a run that keeps its place along this axis is wholly in or wholly out
            ends = np.sort([(-0.5 - start) / step, (length - 0.5 - start) / step], axis=0)
            first = np.maximum(first, np.ceil(ends[0]))
            last = np.minimum(last, np.floor(ends[1]))
        return (last - first + 1).clip(0)


def ranks(counts: np.ndarray) -> np.ndarray:
    """Count from 0 for each entry in turn: [2, 3] gives [0, 1, 0, 1, 2]."""
    ends = counts.cumsum()
    return np.arange(counts.sum()) - np.repeat(ends - counts, counts)


def groups(keys: np.ndarray) -> dict[int, np.ndarray]:
    """For each whole number in `keys`, ascending, the places where it stands."""
    if not len(keys):
        return {}
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    firsts = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
    bounds = [0, *firsts.tolist(), len(keys)]
    return {int(ordered[start]): order[start:stop] for start, stop in itertools.pairwise(bounds)}
