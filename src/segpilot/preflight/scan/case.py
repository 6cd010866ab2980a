"""A case's files to its facts: the label first, then the image past the positions that the label gave."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from segpilot.config import Config
from segpilot.datasets.cases import Case
from segpilot.datasets.reading import LabelGridError, check_grid, label_settings, open_label
from segpilot.errors import DataError
from segpilot.formats.digests import Store, key_of
from segpilot.formats.readers import open_volume
from segpilot.formats.volume import MAX_VOXELS, Volume
from segpilot.preflight.scan.facts import LEVELS, VERSION, CaseFacts, Fault
from segpilot.preflight.scan.image import ChannelScan
from segpilot.preflight.scan.label import LabelScan, Sample
from segpilot.volumes.grid import Resampling, foreground_box, format_shape, oriented_spacing


def facts_of(case: Case, config: Config) -> CaseFacts:
    """From the store, if these very bytes were scanned with these settings before."""
    store, files, digests = Store(config.cache_dir), [*case.images, *case.label_files], {}
    for file in files:
        with suppress(OSError):  # the scan says what is wrong with it
            digests[str(file)] = store.digest(file) if file.is_file() or file.is_dir() else ""
    settings = config.preprocess.model_dump(exclude={"extra"}), label_settings(case, config.labels)
    key = key_of(VERSION, files, digests, settings)
    if stored := store.get(key):
        return CaseFacts.model_validate_json(stored)
    facts = scan(case, config)
    facts.digests = digests
    if not any(fault.code in ("file-unreadable", "file-missing") for fault in facts.faults):  # those may pass
        with suppress(ValueError):  # a file name that isn't Unicode
            store.put(key, facts.model_dump_json())
    return facts


def scan(case: Case, config: Config) -> CaseFacts:
    facts = CaseFacts()
    volumes: list[Volume] = []
    for path in case.images:
        with _noting_faults(facts, path):
            volume = open_volume(path)
            check_grid(volume, volumes[0] if volumes else volume)
            volumes.append(volume)
            _note_conflict(facts, volume)
    resampling = None
    if volumes:
        with _noting_faults(facts, volumes[0].path):
            resampling = _plan(volumes[0], config, facts)
    sample = Sample(np.zeros((0, 3), int), np.zeros(0, int), np.zeros(0))
    if case.label_files:
        with _noting_faults(facts, case.label_files[0]):
            sample = _scan_label(case, config, resampling, facts)
    scans = []
    for volume in volumes if resampling else ():
        with _noting_faults(facts, volume.path):
            scans.append(_scan_image(volume, volumes[0], sample, config))
    if resampling and len(scans) == len(case.images):
        _record_image([channel for channels in scans for channel in channels], resampling, sample, config, facts)
    return facts


@contextmanager
def _noting_faults(facts: CaseFacts, file: Path) -> Iterator[None]:
    """One bad file must not hide another."""
    try:
        yield
    except DataError as error:
        facts.faults.append(Fault(code=error.code, file=error.file, cause=error.cause))
    except MemoryError:
        facts.faults.append(Fault(code="volume-too-large", file=str(file), cause="it doesn't fit in memory"))
    except OSError as error:
        facts.faults.append(Fault(code="file-unreadable", file=str(file), cause=str(error.strerror)))


def _note_conflict(facts: CaseFacts, volume: Volume) -> None:
    if volume.conflict:
        facts.faults.append(Fault(code="qform-sform-conflict", file=str(volume.path), cause=volume.conflict))


def _plan(image: Volume, config: Config, facts: CaseFacts) -> Resampling:
    resampling = Resampling.plan(image.grid, config.preprocess)
    if math.prod(resampling.target.shape) > MAX_VOXELS:
        cause = f"preprocess.spacing would make {format_shape(resampling.target.shape)} voxels of it"
        raise DataError("volume-too-large", image.path, cause)
    spacing = oriented_spacing(image.grid, config.preprocess.orientation)
    facts.spacing = spacing.tolist()
    facts.field_of_view = (spacing * [image.grid.shape[axis.source] for axis in resampling.axes]).tolist()
    return resampling


def _scan_label(case: Case, config: Config, resampling: Resampling | None, facts: CaseFacts) -> Sample:
    file, placed = str(case.label or case.label_files[0].parent), False
    if resampling:
        try:
            label, placed = open_label(case, config.labels, resampling.source), True
        except LabelGridError as error:
            facts.faults.append(Fault(code=error.code, file=error.file, cause=error.cause, cures=error.cures))
    if not placed or resampling is None:  # its values are still worth checking, on its own grid
        label = open_label(case, config.labels, None)
        resampling = Resampling.plan(label.grid, config.preprocess.model_copy(update={"spacing": None}))
    if isinstance(label.source, Volume):
        _note_conflict(facts, label.source)
    facts.faults += [Fault(code="label-channels", file=file, cause=note, note=True) for note in label.notes]
    facts.faults += [Fault(code="class-outlier", file=file, cause=label.doubt)] if label.doubt else []
    scanned = LabelScan(label, file, resampling)
    sample = scanned.sample()
    if fault := scanned.fault():
        facts.faults.append(fault)
    if fault is None or fault.note:
        facts.values, facts.roughness = scanned.values(sample), scanned.roughness()
    return sample if placed else Sample(sample.positions[:0], sample.values[:0], sample.weights[:0])


def _scan_image(volume: Volume, first: Volume, sample: Sample, config: Config) -> list[ChannelScan]:
    to_volume = first.grid.voxels_in(volume.grid).round().astype(int)
    positions = sample.positions @ to_volume[:3, :3].T + to_volume[:3, 3]
    replacement = config.preprocess.replace_non_finite
    scans: list[ChannelScan] = []
    for channel, slab in volume.slabs():
        if channel == len(scans):
            scans.append(ChannelScan(str(volume.path), volume.grid, positions, replacement))
        scans[channel].add(slab)
    return scans


def _record_image(
    scans: list[ChannelScan], resampling: Resampling, sample: Sample, config: Config, facts: CaseFacts
) -> None:
    facts.faults += [fault for channel in scans if (fault := channel.fault(resampling.source))]
    facts.channels = [channel.facts() for channel in scans]
    facts.fingerprint = key_of(sorted(channel.fingerprint() for channel in scans))
    box = foreground_box([(c.peaks_on(resampling.source), c.lowest) for c in scans], config.preprocess)
    facts.target_shape = list(resampling.cropped(box).target.shape)
    starts, stops = np.transpose(box)
    in_box = ((sample.positions >= starts) & (sample.positions < stops)).all(axis=1)
    for value, entry in facts.values.items():
        if (own := np.flatnonzero(sample.values == value)).size:
            entry.cropped_away = not in_box[own].any()
            entry.intensities = [_quantiles(channel.sampled[own], sample.weights[own]) for channel in scans]


def _quantiles(values: np.ndarray, weights: np.ndarray) -> list[float]:
    order = np.argsort(values)
    reached = weights[order].cumsum()
    return values[order][np.searchsorted(reached, LEVELS * reached[-1])].tolist()
