"""A label, reduced to facts in one pass. It is read as runs of equal voxels, of which masks have few."""

import math
from dataclasses import dataclass

import numpy as np

from segpilot.config.schema import MAX_CLASSES
from segpilot.datasets.reading import Label
from segpilot.errors import DataError
from segpilot.formats.volume import slab_depth
from segpilot.preflight.scan.facts import Fault, ValueFacts
from segpilot.volumes.grid import Grid, Resampling, oriented_axes
from segpilot.volumes.labels import not_whole

SAMPLES = 600  # of each value, over all slabs


@dataclass
class Sample:
    """Positions on the image's grid, each standing for `weight` voxels of `value`."""

    positions: np.ndarray
    values: np.ndarray
    weights: np.ndarray


class LabelScan:
    def __init__(self, label: Label, file: str, resampling: Resampling) -> None:
        self._grid, self._image, self._file = label.grid, resampling.source, file
        self._to_image = label.grid.voxels_in(self._image).round().astype(np.int64)
        self._quota = max(2, SAMPLES * slab_depth(label.grid.shape) // max(label.grid.shape[2], 1))
        self._quota = min(self._quota, SAMPLES)
        self._sampled_before = self._sampled_voxels(resampling)
        self._totals: dict[int, np.ndarray] = {}  # voxels, survivors, and the sums of x, y and z
        self._first: dict[int, np.ndarray] = {}
        self._samples: list[tuple[np.ndarray, ...]] = []
        self._changes = self._fractions = 0
        self._fraction: tuple[float, np.ndarray] | None = None
        self._rounded = False
        start = 0
        for slab in label.slabs():
            self._add(slab, start)
            start += slab.shape[2]

    def _sampled_voxels(self, resampling: Resampling) -> list[np.ndarray]:
        """Along each of the label's axes: how many of the network's samples fall before each voxel."""
        counts = []
        for axis, length in enumerate(self._grid.shape):
            image_axis = int(np.abs(self._to_image[:3, axis]).argmax())
            hits = np.bincount(resampling.nearest()[image_axis], minlength=length)
            counts.append(np.concatenate([[0], hits[:: self._to_image[image_axis, axis]].cumsum()]))
        return counts

    def _add(self, slab: np.ndarray, first_slice: int) -> None:
        flat, (width, height, _) = slab.ravel(order="F"), slab.shape
        begins = np.empty(flat.size, bool)
        np.not_equal(flat[1:], flat[:-1], out=begins[1:])
        begins[::width] = True
        starts = np.flatnonzero(begins)
        lengths, values = np.diff(starts, append=flat.size), flat[starts]
        rows, x = np.divmod(starts, width)
        z, y = np.divmod(rows, height)
        corners = np.stack([x, y, z + first_slice])
        self._changes += starts.size - flat.size // width
        if values.dtype.kind == "f":
            values = self._whole(values, lengths, corners)
        order = np.argsort(values, kind="stable")
        self._count(values[order], lengths[order], corners[:, order])

    def _whole(self, values: np.ndarray, lengths: np.ndarray, corners: np.ndarray) -> np.ndarray:
        faulty = not_whole(values)
        if faulty.any() and self._fraction is None:
            self._fraction = float(values[faulty.argmax()]), corners[:, faulty.argmax()]
        self._fractions += int(lengths[faulty & np.isfinite(values)].sum())
        whole = np.rint(np.nan_to_num(values).clip(-(2**30), 2**30))
        self._rounded |= bool((whole != values).any())
        return whole.astype(np.int32)

    def _count(self, values: np.ndarray, lengths: np.ndarray, corners: np.ndarray) -> None:
        """The runs come sorted by value."""
        firsts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
        if len(self._totals.keys() | values[firsts].tolist()) > MAX_CLASSES:
            raise DataError("label-is-image", self._file, f"it holds over {MAX_CLASSES:,} different values")
        (x, y, z), (along_x, along_y, along_z) = corners, self._sampled_before
        survivors = (along_x[x + lengths] - along_x[x]) * np.diff(along_y)[y] * np.diff(along_z)[z]
        columns = (lengths, survivors, lengths * x + lengths * (lengths - 1) // 2, lengths * y, lengths * z)
        sums = np.stack([np.add.reduceat(column, firsts) for column in columns], axis=1)
        for value, run, row in zip(values[firsts].tolist(), firsts, sums, strict=True):
            self._totals[value] = self._totals.get(value, 0) + row
            self._first.setdefault(value, corners[:, run].copy())
        voxels = sums[:, 0]
        taken = np.minimum(voxels, min(self._quota, max(1, 64 * self._quota // len(firsts))))
        rank = np.arange(taken.sum()) - np.repeat(taken.cumsum() - taken, taken)
        weights = np.repeat(voxels / taken, taken)
        jitter = rank * 0.618034 % 1  # even steps would fall in line with the rows
        picked = np.repeat(voxels.cumsum() - voxels, taken) + ((rank + jitter) * weights).astype(np.int64)
        ends = lengths.cumsum()
        runs = np.searchsorted(ends, picked, side="right")
        positions = corners[:, runs]
        positions[0] += picked - (ends - lengths)[runs]
        self._samples.append((self._on_image(positions.T), values[runs], weights))

    def _on_image(self, positions: np.ndarray) -> np.ndarray:
        return positions @ self._to_image[:3, :3].T + self._to_image[:3, 3]

    def sample(self) -> Sample:
        return Sample(*(np.concatenate(column) for column in zip(*self._samples, strict=True)))

    def fault(self) -> Fault | None:
        if self._fractions > math.prod(self._grid.shape) / 4:
            return Fault(code="label-is-image", file=self._file, cause="its values are fractions throughout")
        if self._fraction:
            value, position = self._fraction
            cause = f"{value:.4g} at {tuple(position.tolist())}"
            cause += f", and {self._fractions:,} voxels with fractions in all" if self._fractions > 1 else ""
            spot = self._on_image(position).tolist()
            return Fault(code="label-not-integer", file=self._file, cause=cause, spot=spot)
        if self._rounded:
            return Fault(code="label-not-integer", file=self._file, cause="rounded", note=True)
        return None

    def roughness(self) -> float:
        voxels = [int(total[0]) for total in self._totals.values()]
        return self._changes / max(1, sum(voxels) - max(voxels))

    def values(self, sample: Sample) -> dict[int, ValueFacts]:
        facts = {}
        for value, total in sorted(self._totals.items()):
            centre = self._on_image(total[2:] / total[0])
            own = sample.positions[sample.values == value]
            facts[value] = ValueFacts(
                voxels=int(total[0]),
                survivors=int(total[1]),
                first=self._first[value].tolist(),
                spot=own[np.abs(own - centre).sum(axis=1).argmin()].tolist(),
                centre=_as_shares(centre, self._image),
            )
        return facts


def _as_shares(position: np.ndarray, grid: Grid) -> list[float]:
    shares = (position + 0.5) / grid.shape
    return [1 - shares[axis] if flipped else shares[axis] for axis, flipped in oriented_axes(grid, "RAS")]
