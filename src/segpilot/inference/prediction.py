"""What goes into the Predictor and what comes out: a scan that is opened and checked, and its mask."""

import logging
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from segpilot.config import Config
from segpilot.datasets.cases import Case
from segpilot.datasets.discovery.accounting import holds_predictions
from segpilot.datasets.discovery.names import case_name
from segpilot.datasets.discovery.scans import Scans, find_scans, in_training_order
from segpilot.datasets.reading import Resampled, open_image
from segpilot.errors import ConfigError, DataError, SegpilotError, explaining_file_errors
from segpilot.formats.checkpoint import DIGEST_LENGTH
from segpilot.formats.colours import colour
from segpilot.formats.digests import Store
from segpilot.formats.grid import Resampling
from segpilot.formats.provenance import Provenance, is_uncorrected_prediction, read_provenance, write_with_provenance
from segpilot.formats.readers import is_dicom, open_volume, volume_files
from segpilot.formats.volume import ArrayVolume, Mask, MaskClass, Volume
from segpilot.formats.writers import MaskFormat, mask_format, mask_format_for
from segpilot.guard import Guard
from segpilot.inference.confidence import CaseSummary, ConfidenceTally, summarize
from segpilot.preflight.fingerprint import check_scan
from segpilot.runtime.postprocessing import Removed
from segpilot.text import counted, listed

if TYPE_CHECKING:
    from segpilot.core.models import Model
    from segpilot.core.preprocessing import Preprocessed

log = logging.getLogger(__name__)

TABLE_NAME = "predictions.csv"
SIDE_FILES = (TABLE_NAME, "colours_slicer.ctbl", "colours_itksnap.txt")
Scan = str | Path | Sequence[str | Path] | Case | np.ndarray | torch.Tensor


@dataclass(frozen=True)
class PreparedScan:
    """A scan that has been read, checked and preprocessed."""

    name: str
    volume: Volume  # the scan's header, which the mask gets too
    files: tuple[Path, ...]
    inputs: list["Preprocessed"]  # one for each model
    warnings: list[str]
    provenance: Provenance
    frames: Sequence["PreparedScan"] = ()  # of a time series

    @classmethod
    def of_frames(cls, name: str, series: Volume, frames: Sequence["PreparedScan"]) -> "PreparedScan":
        warnings = list(dict.fromkeys(warning for frame in frames for warning in frame.warnings))
        was_trained_on = any(frame.provenance.was_trained_on for frame in frames)
        provenance = frames[0].provenance.model_copy(update={"was_trained_on": was_trained_on})
        return cls(name, series, frames[0].files, [], warnings, provenance, frames)


@dataclass(frozen=True, eq=False)
class Prediction:
    """A scan's mask, on the scan's own grid. The arrays of a time series have a last axis for its frames.

    Example:
        result = predictor.predict("scan.nii.gz")
        liver = result.labels == 6
        result.save("mask.nii.gz")
    """

    name: str
    classes: np.ndarray = field(repr=False)  # (x, y, z), from 0 to num_classes - 1
    probabilities: np.ndarray | None = field(repr=False)  # (class, x, y, z), before post-processing, if asked for
    summary: CaseSummary  # the confidence, each structure's volume, and flags
    warnings: list[str]  # how the scan is unlike the training data, and what was repaired
    provenance: Provenance = field(repr=False)
    scan: Volume = field(repr=False)
    files: tuple[Path, ...]  # the files that the scan was read from
    config: Config = field(repr=False)
    source_values: list[int] = field(repr=False)  # the value that the training labels have for each class
    frames: Sequence[CaseSummary] = ()  # of a time series, whose `summary` is that of its least confident frame

    @classmethod
    def of_scan(
        cls,
        scan: PreparedScan,
        model: "Model",
        classes: np.ndarray,
        probabilities: np.ndarray | None,
        tally: ConfidenceTally,
        removed: Sequence[Removed],
    ) -> "Prediction":
        ranges = model.fingerprint.volume_ranges() if model.fingerprint else None
        names = model.config.names
        return cls(
            name=scan.name,
            classes=classes,
            probabilities=probabilities,
            summary=summarize(scan.name, classes, scan.volume.grid, tally, names, ranges, removed, scan.warnings),
            warnings=scan.warnings,
            provenance=scan.provenance,
            scan=scan.volume,
            files=scan.files,
            config=model.config,
            source_values=model.source_values,
        )

    @classmethod
    def of_frames(cls, series: PreparedScan, frames: Sequence["Prediction"]) -> "Prediction":
        maps = [frame.probabilities for frame in frames if frame.probabilities is not None]
        summaries = [frame.summary for frame in frames]
        return replace(
            frames[0],
            name=series.name,
            classes=np.stack([frame.classes for frame in frames], axis=-1),
            probabilities=np.stack(maps, axis=-1) if maps else None,
            summary=replace(min(summaries, key=lambda summary: summary.confidence or 0), name=series.name),
            warnings=series.warnings,
            provenance=series.provenance,
            scan=series.volume,
            frames=summaries,
        )

    @cached_property
    def labels(self) -> np.ndarray:
        """The mask as (x, y, z), in the values that the training labels use."""
        return self._mask().source_values()

    @property
    def affine(self) -> np.ndarray:
        """The 4 x 4 matrix from voxel indices to RAS millimetres, which is the scan's."""
        return self.scan.grid.affine

    @property
    def confidence(self) -> float | None:
        """From 0 to 1, for ranking masks. It is None if no structure is found, and none is expected."""
        return self.summary.confidence

    @explaining_file_errors()
    def save(self, path: str | Path, format: str | None = None) -> Path:
        """Write the mask with the scan's header. Of scans and masks, only an uncorrected prediction is replaced.

        Args:
            path: The file to write.
            format: As for `predict --format`. By default, the file's ending says which.
        """
        path = Path(path)
        writer = mask_format(format) if format else mask_format_for(path)
        writer.check(self.files[0] if self.files else None)
        check_replaceable(path)
        guard = Guard(part for file in self.files for part in volume_files(file))
        guard.check(path, "path", is_uncorrected_prediction)
        self.write(path, writer)
        return path

    def write(self, path: Path, format: MaskFormat) -> None:
        """Like `save`, for a caller that has checked the path."""
        write_with_provenance(path, self._mask(), format, self.provenance)

    def _mask(self) -> Mask:
        names = self.config.names
        table = [MaskClass(names[number], value, colour(number)) for number, value in enumerate(self.source_values)]
        return Mask(self.classes, self.scan, table)


def background_maps(shape: Sequence[int], num_classes: int) -> np.ndarray:
    """Class probabilities that say background everywhere, in the memory order of a NIfTI file."""
    maps = np.zeros((*shape, num_classes), np.float32, order="F")
    maps[..., 0] = 1
    return np.moveaxis(maps, 3, 0)


def open_scan(scan: Scan, affine: Any, model: "Model") -> tuple[Case, list[Volume]]:
    """Whatever `Predictor.predict` takes, as a case without a label, and its opened files."""
    if isinstance(scan, np.ndarray | torch.Tensor):
        if isinstance(scan, torch.Tensor):
            scan = scan.detach().cpu()
        return Case("array", ()), [ArrayVolume(scan, affine)]
    if affine is not None:
        raise ConfigError("affine: a file has its own, in its header. Give an affine only with an array.")
    case = scan if isinstance(scan, Case) else _case_of(as_paths(scan, "scan"), model)
    return Case(case.name, case.images), open_image(case, model.config)  # a label says which channel's grid counts


def scans_for(model: "Model", paths: Sequence[Path], out: Path | None = None) -> Scans:
    """Find the scans in files, folders and the test sections of datalists. The folder `out` is skipped."""
    for path in filter(_is_side_file, paths):
        log.info("Skipped %s, which an earlier prediction wrote.", path)
    stacks = not model.fingerprint.usual.is_flat if model.fingerprint else None  # are numbered pictures one scan?
    others = [path for path in paths if not _is_side_file(path)]
    found = find_scans(others, model.config, model.channel_names, skip=out, stacks=stacks)
    if not found.cases and not found.refused:
        raise ConfigError(f"Found no scan in {listed(paths)}. In a datalist, only the test section is predicted.")
    return found


def _case_of(paths: Sequence[Path], model: "Model") -> Case:
    """The one scan that a file, a folder, or one file for each channel stand for."""
    if len(paths) == 1 and (paths[0].is_dir() or is_dicom(paths[0])):
        found = scans_for(model, paths)
        if found.refused:
            raise ConfigError("\n".join(f"{name}: {cause}" for name, cause in found.refused.items()))
        if len(found.cases) > 1:
            names = listed(case.name for case in found.cases)
            raise ConfigError(f"{paths[0]} holds the scans {names}. Give one of them, or use segpilot.predict.")
        return found.cases[0]
    channels = len(model.config.data.modality)
    if len(paths) > channels:
        raise ConfigError(
            f"scan: {listed(paths)} are {len(paths)} files, but the model has {counted(channels, 'channel')}. "
            "Predict one scan at a time, or use segpilot.predict."
        )
    return in_training_order(Case(case_name(paths), tuple(paths)), model.config, model.channel_names)


def as_paths(given: Any, argument: str) -> list[Path]:
    """One path or several, as a list. A ConfigError names the `argument` if they are anything else."""
    entries = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    if not entries:
        raise ConfigError(f"{argument}: the list is empty. Give at least one path.")
    for entry in entries:
        if not isinstance(entry, str | os.PathLike):
            raise ConfigError(f"{argument}: expected a path or a list of paths, but got a {type(entry).__name__}.")
    return [entry if isinstance(entry, Path) else Path(entry) for entry in entries]


def check_size(volumes: Sequence[Volume], models: Sequence["Model"], max_voxels: int | None) -> None:
    """Raise if the scan has more voxels than this in all its channels, as it is stored or as a network would see it."""
    if max_voxels is None:
        return
    files = [volume.source if isinstance(volume, Resampled) else volume for volume in volumes]
    grid = volumes[0].grid
    grids = [grid, *(Resampling.plan(grid, model.config.preprocess).target for model in models)]
    counts = [sum(volume.channels for volume in volumes) * math.prod(each.shape) for each in grids]
    count = max(*counts, sum(file.channels * math.prod(file.grid.shape) for file in files))
    if count > max_voxels:
        cause = f"it has {count:,} voxels, as stored or at the model's voxel size, and the limit is {max_voxels:,}"
        cure = "check the voxel size in its header" if grid.has_spacing else "give its pixel size in a JSON file"
        raise DataError("volume-too-large", volumes[0].path, f"{cause}. Crop it, or {cure}")


def time_frames(volumes: Sequence[Volume], config: Config) -> list[tuple[Volume, ...]]:
    """The channels of each frame of a time series. The list is empty unless every channel is a time series."""
    lengths = {volume.channels if volume.time_step is not None else 1 for volume in volumes}
    if len(volumes) != len(config.data.modality) or len(lengths) > 1 or lengths == {1}:
        return []
    return list(zip(*(volume.time_frames() for volume in volumes), strict=True))


def inspect_scan(
    case: Case, volumes: Sequence[Volume], models: Sequence["Model"], check: bool
) -> tuple[list[str], Provenance]:
    """The preflight's warnings, and the record for the mask. With `check`, an error of the preflight's is raised."""
    config = models[0].config
    findings, facts = check_scan(volumes, config, models[0].fingerprint, case.name)
    findings = findings if check else []
    errors = [f"{finding.code}: {finding.message}" for finding in findings if finding.severity == "error"]
    if errors:
        raise SegpilotError("\n".join(errors))

    digests = [facts.image_hash]
    if facts.channels and any(model.trained_on for model in models):
        digests += [Store(config.cache_dir).digest(file) for file in case.images]
    record = Provenance(
        scan=facts.image_hash[:DIGEST_LENGTH],
        models=tuple(model.digest for model in models),
        was_trained_on=any(digest[:DIGEST_LENGTH] in model.trained_on for model in models for digest in digests),
    )
    return [f"{finding.code}: {finding.message}" for finding in findings], record


def check_replaceable(path: Path, scan: str | None = None) -> None:
    """Raise if `path` is a volume, unless it is an uncorrected prediction of the scan whose digest is `scan`."""
    if not os.path.isfile(path):
        return
    record = read_provenance(path)
    if record is None and _is_volume(path):
        cause = "segpilot has no record of predicting it, so it may be a true label or a corrected mask"
    elif record and not record.uncorrected:
        cause = "it has been corrected since segpilot predicted it"
    elif record and scan and record.scan != scan:
        cause = "it is the mask of another scan of the same name"
    else:
        return
    raise SegpilotError(f"{path} is never replaced: {cause}. Write somewhere else, or remove it yourself.")


def _is_volume(path: Path) -> bool:
    try:
        open_volume(path)
    except DataError:
        return is_dicom(path)
    return True


def _is_side_file(path: Path) -> bool:
    """Whether this is one of the tables that `predict` writes beside the masks."""
    return path.name in SIDE_FILES and holds_predictions(path.parent)
