"""One channel of an image, reduced to facts as its slabs stream past."""

import math

import numpy as np
import xxhash

from segpilot.datasets.reading import cure_non_finite
from segpilot.preflight.scan.facts import LEVELS, ChannelFacts, Fault
from segpilot.volumes.grid import Grid, peaks


class ChannelScan:
    def __init__(self, file: str, grid: Grid, positions: np.ndarray, replacement: float | None) -> None:
        """`positions`, on `grid`, are the voxels whose values end up in `sampled`."""
        self._file, self._grid, self._replacement, self._slices = file, grid, replacement, 0
        offsets = np.ravel_multi_index(tuple(positions.T), grid.shape, order="F")
        self._order = np.argsort(offsets)
        self._offsets = offsets[self._order]
        self.sampled = np.zeros(len(offsets), np.float32)
        self.lowest = math.inf
        self.peaks = [np.full(length, -np.inf) for length in grid.shape]
        # A lattice that flips and transposes onto itself, so that a copy in another axis order is found.
        halves = [np.linspace(0, (length - 1) // 2, 32).astype(int) for length in grid.shape]
        self._lattice = [np.union1d(half, n - 1 - half) for half, n in zip(halves, grid.shape, strict=True)]
        self._on_lattice: list[np.ndarray] = []
        self._non_finite = 0
        self._first_non_finite: np.ndarray | None = None

    def add(self, slab: np.ndarray) -> None:
        start, stop = self._slices, self._slices + slab.shape[2]
        slab = self._finite(slab) if slab.dtype.kind == "f" else slab
        across, down, along = peaks(slab)
        np.maximum(self.peaks[0], across, out=self.peaks[0])
        np.maximum(self.peaks[1], down, out=self.peaks[1])
        self.peaks[2][start:stop] = along
        self.lowest = min(self.lowest, float(slab.min()))
        plane = slab.shape[0] * slab.shape[1]
        here = slice(*np.searchsorted(self._offsets, [start * plane, stop * plane]))
        self.sampled[self._order[here]] = slab.ravel(order="F")[self._offsets[here] - start * plane]
        x, y, z = self._lattice
        self._on_lattice.append(slab.T[np.ix_(z[(z >= start) & (z < stop)] - start, y, x)].astype(np.float32))
        self._slices = stop

    def _finite(self, slab: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):  # what float32 can't hold is infinite to the network
            slab = slab.astype(np.float32, copy=False)
        finite = np.isfinite(slab)
        if finite.all():
            return slab
        if self._replacement is None:
            self._non_finite += finite.size - np.count_nonzero(finite)
            if self._first_non_finite is None:
                self._first_non_finite = np.add(np.unravel_index(finite.argmin(), slab.shape), [0, 0, self._slices])
        return cure_non_finite(slab, self._replacement or 0.0)

    def fault(self, image: Grid) -> Fault | None:
        if self._first_non_finite is None:
            return None
        cause = f"{self._non_finite:,} voxels, the first at {tuple(self._first_non_finite.tolist())}"
        spot = (self._grid.voxels_in(image) @ [*self._first_non_finite, 1])[:3].round().astype(int).tolist()
        return Fault(code="image-not-finite", file=self._file, cause=cause, spot=spot)

    def peaks_on(self, image: Grid) -> list[np.ndarray]:
        steps = self._grid.voxels_in(image)[:3, :3].round().astype(int)
        return [self.peaks[np.abs(row).argmax()][:: row.sum()] for row in steps]

    def facts(self) -> ChannelFacts:
        values = np.sort(np.concatenate(self._on_lattice), axis=None)
        quantiles = values[(LEVELS * values.size).astype(int)].tolist()
        return ChannelFacts(file=self._file, lowest=self.lowest, highest=self.peaks[2].max(), quantiles=quantiles)

    def fingerprint(self) -> str:
        """Equal for the same values in any type and axis order: each slice's peak and its lattice's sum."""
        lattice = np.concatenate(self._on_lattice).T + np.float32(0)  # adding 0 turns -0.0 into 0.0
        bits, profiles = lattice.view(np.uint32), []  # whole numbers, so that a sum's order doesn't matter
        for axis, tops in enumerate(self.peaks):
            sums = bits.sum(axis=tuple({0, 1, 2} - {axis}), dtype=np.uint64)
            tops = tops.astype(np.float32) + np.float32(0)
            profiles.append(min(sums[::way].tobytes() + tops[::way].tobytes() for way in (1, -1)))
        return xxhash.xxh3_128_hexdigest(b"".join(sorted(profiles)))
