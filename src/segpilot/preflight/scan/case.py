"""A case's files to its facts: the label first, and then the image at the positions that the label gave."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from segpilot.config import Config
from segpilot.datasets.cases import Case
from segpilot.datasets.reading import (
    Label,
    LabelGridError,
    Resampled,
    check_is_scan,
    cure_non_finite,
    label_settings,
    on_one_grid,
    open_label,
    reference_of,
)
from segpilot.datasets.repairs import repair
from segpilot.errors import DataError
from segpilot.formats.digests import Store, key_of, source_digest
from segpilot.formats.grid import Grid, Resampling, foreground_box, format_shape
from segpilot.formats.label_map import LabelMap
from segpilot.formats.readers import is_dicom, open_volume
from segpilot.formats.volume import MAX_VOXELS, Volume
from segpilot.preflight.scan.anatomy import record_anatomy
from segpilot.preflight.scan.facts import LEVELS, OTHER_UNIT, CaseFacts, Fault, HeaderFacts
from segpilot.preflight.scan.image import ChannelScan, record_outside_body
from segpilot.preflight.scan.label import LabelScan, Sample

# An edit to any of these retires the stored facts.
_CODE = ("segpilot.preflight.scan", "segpilot.datasets", "segpilot.formats")
_PASSING_FAULTS = ("file-unreadable", "file-missing")  # they may be gone next time, so they aren't stored


def facts_of(case: Case, config: Config) -> CaseFacts:
    """The case's facts: from the store, if this code has scanned these very bytes with these settings before."""
    store = Store(config.cache_dir)
    known = {}
    for file in case.files:
        with suppress(OSError, DataError):  # the scan says what is wrong with it
            known[str(file)] = store.known_digest(file)
    if all(known.values()) and (stored := store.get(_key(case, config, known))):
        return CaseFacts.model_validate_json(stored)

    times = [_changed_at(file) for file in case.files]
    scanner = CaseScan(config)
    facts = scanner.of_case(case)
    for file, time in zip(case.files, times, strict=True):
        with suppress(OSError, DataError):
            facts.digests[str(file)] = store.digest(file, scanner.opened.get(str(file))) if time else ""
        if _changed_at(file) != time:
            facts.faults.append(Fault(code="file-unreadable", file=str(file), cause="it changed while it was read"))

    if not any(fault.code in _PASSING_FAULTS for fault in facts.faults):
        with suppress(ValueError):  # a file name that isn't Unicode
            store.put(_key(case, config, facts.digests), facts.model_dump_json())
    return facts


def _key(case: Case, config: Config, digests: dict[str, str] | dict[str, str | None]) -> str:
    labels = config.labels
    return key_of(
        source_digest(*_CODE),
        digests,
        case.images,
        case.label_files,
        config.preprocess.model_dump(exclude={"before", "extra"}),
        [config.data.is_ct(index) for index in range(len(config.data.modality))],
        label_settings(case, labels),
        [list(labels.map.items()), labels.others, labels.ignore],
    )


def _changed_at(file: Path) -> int | None:
    """None for what is neither a file nor a folder."""
    if not os.path.isfile(file) and not os.path.isdir(file):
        return None
    return file.stat().st_mtime_ns


class CaseScan:
    """One pass over one case. A fault in one of its files hides no fault in another."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._facts = CaseFacts()
        self.opened: dict[str, Volume] = {}  # by path; they know the digest of what was read

    def of_case(self, case: Case) -> CaseFacts:
        volumes = []
        for path in case.images:
            with self._noting_faults(path):
                volumes.append(open_volume(path))
        volumes = self._on_one_grid(case, volumes)
        resampling = self._plan(volumes)

        label = None
        if case.label_files:
            with self._noting_faults(case.label_files[0]):
                label = self._scan_label(case, resampling.source if resampling else None)
        if resampling:
            scans = self._scan_images(volumes, label)
            if len(volumes) == len(case.images) and scans:
                resampling = self._record_image(scans, resampling)
                self._record_intensities(scans, label, resampling.source)
            if label and self._facts.values:
                label.record_shapes(self._facts, resampling)
        return self._facts

    def of_images(self, volumes: Sequence[Volume]) -> CaseFacts:
        """The facts of a scan without a label, whose files are open already."""
        usable = self._on_one_grid(Case("", ()), volumes)
        resampling = self._plan(usable)
        if resampling and len(usable) == len(volumes) and (scans := self._scan_images(usable, None)):
            self._record_image(scans, resampling)
        return self._facts

    def _note(self, code: str, file: object, cause: str, note: bool = False) -> None:
        self._facts.faults.append(Fault(code=code, file=str(file), cause=cause, note=note))

    @contextmanager
    def _noting_faults(self, file: Path) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            self._note(error.code, error.file, error.cause)
        except MemoryError:
            self._note("volume-too-large", file, "it doesn't fit in memory")
        except OSError as error:
            self._note("file-unreadable", file, str(error.strerror))

    def _note_header(self, volume: Volume) -> None:
        self.opened[str(volume.path)] = volume
        if volume.conflict:
            self._note("qform-sform-conflict", volume.path, volume.conflict)
        for remark in volume.notes:
            self._note("file-unusual", volume.path, remark, note=True)

    def _on_one_grid(self, case: Case, volumes: Sequence[Volume]) -> list[Volume]:
        usable: list[Volume] = []
        for volume in volumes:
            with self._noting_faults(volume.path):
                check_is_scan(volume)
                usable.append(volume)
        placed = usable[:1]  # if the others don't fit, the label is still checked against the first
        with self._noting_faults(Path()):
            placed = on_one_grid(case, usable, self._config)
        for volume in placed:
            self._note_header(volume)
        return placed

    def _plan(self, volumes: list[Volume]) -> Resampling | None:
        """Record the first image's geometry, and return how it would be resampled."""
        if not volumes:
            return None
        image = reference_of(volumes)
        resampling = Resampling.plan(image.grid, self._config.preprocess)
        shape = [axis.size for axis in resampling.axes]
        if math.prod(shape) > MAX_VOXELS:
            in_other_unit = max(shape) > OTHER_UNIT * max(image.grid.shape)
            voxels = f"its voxels are {format_shape(image.grid.spacing)} mm"
            if not image.grid.has_spacing:
                voxels = "it has no pixel size"
            cause = f"{voxels}, so preprocess.spacing would make {format_shape(shape)} voxels of it"
            self._note("spacing-implausible" if in_other_unit else "volume-too-large", image.path, cause)
            return None
        order = [axis.source for axis in resampling.axes]
        spacing = image.grid.spacing[order]
        self._facts.spacing = spacing.tolist()
        self._facts.field_of_view = (spacing * np.take(image.grid.shape, order)).tolist()
        self._facts.header = HeaderFacts(
            has_position=image.has_position,
            is_blank=_is_blank(image.grid),
            axis_codes=image.grid.axis_codes,
            shear_degrees=image.grid.shear_degrees,
            is_picture=image.is_picture,
            is_colour=image.colour,
            is_flat=image.grid.is_flat,
            has_spacing=image.grid.has_spacing,
            time_step=image.time_step,
        )
        return resampling

    def _scan_label(self, case: Case, image: Grid | None) -> LabelScan | None:
        """Record the label's values. The scan is returned only if it lies on the image's grid."""
        mismatch = None
        if image:
            try:
                return self._count_values(case, open_label(case, self._config.labels, image), image)
            except LabelGridError as error:
                mismatch = Fault(code=error.code, file=error.file, cause=error.cause, cures=error.cures)
                self._facts.faults.append(mismatch)
        elif case.label and is_dicom(case.label):  # contours have no grid without their scan
            return None
        # Its values are still worth checking, on its own grid.
        label = open_label(case, self._config.labels, None)
        scan = self._count_values(case, label, label.grid)
        if mismatch and image:
            mismatch.uncovered = scan.voxels_outside(image)
        return None

    def _count_values(self, case: Case, label: Label, grid: Grid) -> LabelScan:
        file = str(case.label or case.label_files[0].parent)
        if isinstance(label.source, Volume):
            self._note_header(label.source)
        self._facts.nested = label.nested
        self._facts.equal = label.equal
        for remark in label.notes:
            self._note("label-channels", file, remark, note=True)
        for doubt in label.doubts:
            self._note(doubt.code, doubt.file, doubt.cause)

        scan = LabelScan(label, file, grid, LabelMap.of(self._config))
        fault = scan.fault()
        if fault:
            self._facts.faults.append(fault)
        if fault is None or fault.note:
            scan.record_values(self._facts)
        return scan

    def _scan_images(self, volumes: list[Volume], label: LabelScan | None) -> list[ChannelScan]:
        """Each channel of each file, or none if a file can't be read."""
        positions = np.zeros((0, 3), int)
        if label:
            positions = np.concatenate([sample.positions for sample in label.samples.values()])
        by_file: list[list[ChannelScan]] = []
        for volume in volumes:
            with self._noting_faults(volume.path):
                by_file.append(self._scan_image(volume, reference_of(volumes).grid, positions, sum(map(len, by_file))))
        if len(by_file) < len(volumes):
            return []
        return [scan for scans in by_file for scan in scans]

    def _scan_image(self, volume: Volume, image: Grid, positions: np.ndarray, first_channel: int) -> list[ChannelScan]:
        if volume.grid is not image:
            to_volume = image.voxels_in(volume.grid).round().astype(int)
            positions = positions @ to_volume[:3, :3].T + to_volume[:3, 3]
        replacement = self._config.preprocess.replace_non_finite
        scans: list[ChannelScan] = []
        for channel, slab in volume.slabs():
            if channel == len(scans):
                scans.append(ChannelScan(str(volume.path), volume.grid, positions, replacement))
            scans[channel].add(slab)

        for channel, scan in enumerate(scans):
            is_ct = self._config.data.is_ct(first_channel + channel)
            if isinstance(volume, Resampled):  # which is repaired before it is interpolated
                scan.repairs = repair(volume.source.read()[..., channel], is_ct)[1]
            elif scan.may_need_repair(is_ct):  # seldom, so the whole channel is read only then
                repaired, repairs = repair(cure_non_finite(volume.read()[..., channel], replacement), is_ct)
                if repairs and self._config.preprocess.repair:
                    scans[channel] = ChannelScan(str(volume.path), volume.grid, positions, replacement)
                    scans[channel].add(repaired)
                scans[channel].repairs = repairs
        return scans

    def _record_image(self, scans: list[ChannelScan], resampling: Resampling) -> Resampling:
        """Returns the resampling with its crop."""
        for scan in scans:
            if fault := scan.fault(resampling.source):
                self._facts.faults.append(fault)
            self._facts.channels.append(scan.facts())
        self._facts.image_hash = key_of(sorted(scan.value_hash() for scan in scans))
        record_anatomy(self._facts, scans[0].lattice_on(resampling.source), resampling, self._config.data.is_ct(0))
        extremes = [(scan.peaks_on(resampling.source), scan.lowest) for scan in scans]
        cropped = resampling.cropped(foreground_box(extremes, self._config.preprocess))
        self._facts.target_shape = [axis.size for axis in cropped.axes]
        return cropped

    def _record_intensities(self, scans: list[ChannelScan], label: LabelScan | None, image: Grid) -> None:
        if label is None or not self._facts.values:
            return
        sampled = {}
        start = 0
        for value, sample in label.samples.items():
            stop = start + len(sample.weights)
            sampled[value] = [scan.sampled[start:stop] for scan in scans]
            self._facts.values[value].intensities = [_quantiles(own, sample) for own in sampled[value]]
            start = stop
        record_outside_body(self._facts, label.samples, sampled, scans, image)


def _quantiles(intensities: np.ndarray, sample: Sample) -> list[float]:
    order = np.argsort(intensities)
    reached = sample.weights[order].cumsum()
    return intensities[order[reached.searchsorted(LEVELS * reached[-1])]].tolist()


def _is_blank(grid: Grid) -> bool:
    """Whether the affine is what nibabel or ITK write for a bare array."""
    return any((grid.affine == np.diag([sign, sign, 1, 1])).all() for sign in (1, -1))
