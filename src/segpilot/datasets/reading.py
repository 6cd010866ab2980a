"""A case's files as arrays on its image's grid, with the config's cures applied."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from nibabel.affines import apply_affine

from segpilot.config import Config
from segpilot.config.resolver import value_span
from segpilot.config.schema import Labels
from segpilot.datasets.cases import Case
from segpilot.datasets.repairs import repair
from segpilot.datasets.structures import (
    IGNORED_SEGMENT,
    Painted,
    declared_nesting,
    paint,
    read_by_class_names,
    read_segments,
    value_finder,
)
from segpilot.errors import DataError
from segpilot.formats.dicom.labels import DicomLabel
from segpilot.formats.dicom.opening import check_belongs, label_headers
from segpilot.formats.grid import Grid
from segpilot.formats.label_map import LabelMap, not_whole
from segpilot.formats.readers import is_dicom, open_label_file, open_volume, settle_channels
from segpilot.formats.volume import Volume, in_slabs
from segpilot.text import listed

LEAST_OVERLAP = 0.5  # of the smaller of two fields of view
_REGISTER = "segpilot doesn't register images: align the channels first, or check that they are of one examination"


class Resampled(Volume):
    """A channel on the grid of another, by its position in the world. What it doesn't cover gets its lowest value."""

    def __init__(self, source: Volume, grid: Grid, clean: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__(source.path, (*grid.shape, source.channels), grid.affine)
        self.grid = grid
        self.source = source
        self.conflict, self.time_step = source.conflict, source.time_step
        self.notes = (*source.notes, "it is resampled by its position onto the grid of another channel")
        self._clean = clean

    def read(self) -> np.ndarray:
        from scipy.ndimage import affine_transform  # slow to import, and seldom needed

        to_source = self.grid.voxels_in(self.source.grid)
        matrix, offset = to_source[:3, :3], to_source[:3, 3] + 1
        if np.allclose(matrix, np.diag(matrix.diagonal()), rtol=0, atol=1e-7):
            matrix = matrix.diagonal()  # for which scipy has a faster way
        result = np.empty((*self.grid.shape, self.channels), np.float32, order="F")
        for number, channel in enumerate(np.moveaxis(self.source.read(), 3, 0)):
            # The rim lets the outermost voxels count in full, and not only up to their centres.
            values = np.pad(self._clean(channel).astype(np.float32), 1, mode="edge")
            lowest = float(np.min(values, where=np.isfinite(values), initial=np.finfo(np.float32).max))
            affine_transform(values, matrix, offset, output=result[..., number], order=1, cval=lowest)
        return result


def open_image(case: Case, config: Config) -> list[Volume]:
    """The case's image files, all on one grid."""
    return on_one_grid(case, [open_volume(path) for path in case.images], config)


def on_one_grid(case: Case, volumes: Sequence[Volume], config: Config) -> list[Volume]:
    """A case's opened images on the grid of its label's channel, or else on that of preprocess.reference_channel.

    Raises:
        DataError: if one is no scan, or doesn't show the same place as the others.
    """
    for volume in volumes:
        check_is_scan(volume)
        volume.suv = config.preprocess.suv
    settle_channels(volumes, len(config.data.modality), case.label_files)
    framed = [volume for volume in volumes if volume.frame_of_reference]
    for volume in framed:
        if volume.frame_of_reference != framed[0].frame_of_reference:
            cause = f"its DICOM frame of reference is not that of {framed[0].path.name}. {_REGISTER}"
            raise DataError("grid-mismatch", volume.path, cause)
    if all(volume.grid.matches(volumes[0].grid) for volume in volumes):
        return list(volumes)

    usual = volumes[min(config.preprocess.reference_channel or 0, len(volumes) - 1)]
    grid = _labelled_channel(case, volumes, usual).grid
    reference = next(volume for volume in volumes if volume.grid.matches(grid))
    placed = []
    for number, volume in enumerate(volumes):
        if not volume.grid.matches(reference.grid):
            _check_overlap(volume, reference)
            volume = Resampled(volume, reference.grid, partial(_cleaned, number=number, config=config))
        placed.append(volume)
    return placed


def reference_of(volumes: Sequence[Volume]) -> Volume:
    """Of a case's images on one grid, the file whose grid that is. Masks get its header."""
    return next(volume for volume in volumes if not isinstance(volume, Resampled))


def check_is_scan(volume: Volume) -> None:
    """Raise a DataError unless `volume` is a scan with a sound grid."""
    if isinstance(volume, DicomLabel):
        raise DataError("label-is-image", volume.path, "it is a DICOM label, given where a scan belongs")
    fault = volume.spacing_fault()
    if fault:
        raise fault


def _labelled_channel(case: Case, volumes: Sequence[Volume], usual: Volume) -> Volume:
    """The channel that the label was drawn on. The usual one, if there is no label or it fits none."""
    if case.reference is not None and case.reference < len(volumes):
        return volumes[case.reference]
    for label, volume in itertools.product(case.label_files[:1], (usual, *volumes)):
        with suppress(DataError):  # reading the label reports it
            if is_dicom(label) and label_headers(label):
                check_belongs(label, [volume.path])
                return volume
            if open_volume(label).grid.lies_on(volume.grid):
                return volume
    return usual


def _check_overlap(volume: Volume, reference: Volume) -> None:
    grids = f"it has {volume.grid}; {reference.path.name} has {reference.grid}"
    if any(not each.has_position or _is_blank(each.grid) for each in (volume, reference)):
        raise DataError("grid-mismatch", volume.path, f"{grids}, and the headers don't say where both lie")
    share = _overlap(volume.grid, reference.grid)
    if share < LEAST_OVERLAP:
        raise DataError("grid-mismatch", volume.path, f"{grids}, and they overlap by {share:.0%}. {_REGISTER}")


def _overlap(first: Grid, second: Grid) -> float:
    """How much of the smaller field of view lies within the larger, by a lattice of points."""
    small, large = sorted((first, second), key=lambda grid: np.prod(grid.spacing * grid.shape))
    steps = (np.indices((16, 16, 16)).reshape(3, -1).T + 0.5) / 16
    points = apply_affine(small.voxels_in(large), steps * small.shape - 0.5) + 0.5
    return float(((points >= 0) & (points <= large.shape)).all(axis=1).mean())


def cure_non_finite(values: np.ndarray, replacement: float | None) -> np.ndarray:
    if replacement is None or values.dtype.kind != "f":
        return values
    return np.nan_to_num(values, nan=replacement, posinf=replacement, neginf=replacement)


def read_image(case: Case, config: Config) -> tuple[list[np.ndarray], Volume]:
    """Each channel on the case's grid, and the file whose grid that is."""
    volumes = open_image(case, config)
    return read_channels(volumes, config), reference_of(volumes)


def read_channels(volumes: Sequence[Volume], config: Config) -> list[np.ndarray]:
    """Each channel of volumes on one grid as (x, y, z), in the axis order of their reference."""
    grid = reference_of(volumes).grid
    channels: list[np.ndarray] = []
    for volume in volumes:
        for channel in np.moveaxis(volume.read(), 3, 0):
            if not isinstance(volume, Resampled):  # which cleans before it interpolates
                channel = _cleaned(channel, len(channels), config)
            channels.append(volume.grid.reorder(channel, grid))
    return channels


def _cleaned(channel: np.ndarray, number: int, config: Config) -> np.ndarray:
    channel = cure_non_finite(channel, config.preprocess.replace_non_finite)
    if config.preprocess.repair:
        channel, _ = repair(channel, config.data.is_ct(number))
    return channel


@dataclass
class Label:
    """A case's source values.

    Args:
        grid: where they lie.
        source: a plain file, which can be streamed, or an array that had to be put together.
        notes: how it differs from a plain mask, though it is read right.
        doubts: what may be wrong with it, though it can be used.
        moved_from: the grid of its file, if it has been moved from there onto its image's.
        nested: for each structure that lies within another, the values of both.
        equal: for two structures with the very same voxels, the value that those voxels have, and the other's.
    """

    grid: Grid
    source: Volume | np.ndarray
    notes: list[str] = field(default_factory=list)
    doubts: list[DataError] = field(default_factory=list)
    moved_from: Grid | None = None
    nested: list[tuple[int, int]] = field(default_factory=list)
    equal: list[tuple[int, int]] = field(default_factory=list)

    @classmethod
    def of_structures(cls, grid: Grid, painted: Painted) -> "Label":
        notes = []
        if painted.covered:
            notes.append("some structures overlap, and the later one wins")
        if painted.skips_slices:
            notes.append("a structure's contours skip slices, and the voxels between them are ignored")
        return cls(grid, painted.values, notes, nested=painted.nested, equal=painted.equal)

    @property
    def file_grid(self) -> Grid:
        """The grid whose indices are those of the label's file. A SEG or an RTSTRUCT has its scan's."""
        return self.moved_from or self.grid

    def slabs(self) -> Iterator[np.ndarray]:
        """A few slices at a time, on its own grid."""
        if isinstance(self.source, np.ndarray):
            return in_slabs(self.source)
        return (slab for _, slab in self.source.slabs())

    def read(self, grid: Grid) -> np.ndarray:
        """All voxels, in the axis order of a matching grid."""
        if isinstance(self.source, np.ndarray):
            return self.grid.reorder(self.source, grid)
        return self.grid.reorder(self.source.read()[..., 0], grid)


def open_label(case: Case, settings: Labels, image: Grid | None) -> Label:
    """A case's label, whether it is one mask, a mask for each structure, or named segments.

    Args:
        case: a case with `label` or `structures`.
        settings: the config's `labels` section, as the preflight has completed it.
        image: the grid that the label must match. With None, it stays on its own.

    Raises:
        DataError: if the label can't be read, or doesn't lie on the image.

    Example:
        channels, scan = read_image(case, config)
        values = open_label(case, config.labels, scan.grid).read(scan.grid)
    """
    if case.label is None:
        return _from_structures(case, settings, image)
    check_belongs(case.label, case.images)
    volume = open_label_file(case.label, image, settings)
    if volume.by_name:
        label = _from_segments(volume, settings)
    elif volume.channels > 1:
        label = _from_channels(volume)
    else:
        label = Label(volume.grid, volume)
    return _placed(label, volume, case, settings, image)


def read_prediction(case: Case, config: Config, grid: Grid) -> np.ndarray:
    """A predicted mask as classes on `grid`. Segments that `predict` has named after the classes need no label map."""
    if (classes := read_named_classes(case, config.names, config.labels, grid)) is not None:
        return classes
    values = open_label(case, config.labels, grid).read(grid)
    return LabelMap.of(config).apply(values, case.label_files[0])


def read_named_classes(case: Case, class_names: list[str], settings: Labels, grid: Grid) -> np.ndarray | None:
    """The classes on `grid`, if the case's label is a file of segments that bear the classes' names. Else None."""
    if case.label is None:
        return None
    volume = open_label_file(case.label, grid, settings)
    classes = read_by_class_names(volume, class_names) if volume.by_name else None
    if classes is None:
        return None
    return _placed(Label(volume.grid, classes), volume, case, settings, grid).read(grid)


def label_settings(case: Case, settings: Labels) -> tuple[object, ...]:
    """All that open_label's result depends on, beside the files. For a cache's key."""
    by_name = {key: target for key, target in settings.map.items() if not value_span(key)}
    return (
        settings.structures,
        by_name,
        settings.others if by_name else None,
        settings.overlap,
        settings.within,
        IGNORED_SEGMENT in settings.map,
        settings.threshold,
        case.is_among(settings.use_image_header),
        case.is_among(settings.resample),
    )


class LabelGridError(DataError):
    """A label that doesn't cover its image's voxels. `cures` are the keys of `labels` that may help."""

    def __init__(self, label: Volume, image: Grid) -> None:
        super().__init__("grid-mismatch", label.path, f"it has {label.grid}; its image has {image}")
        header_is_lost = not label.has_position or _is_blank(label.grid)
        if _has_unit_axes(label.grid) and not np.allclose(image.spacing, 1):
            # Either a tool dropped the header, or it resampled the label to 1 mm, which changes its shape.
            header_is_lost = header_is_lost or label.grid.shape == image.shape
        self.cures = []
        if label.grid.shape == image.shape:
            same_axes = label.grid.axis_codes == image.axis_codes
            if header_is_lost or (same_axes and not _is_blank(image)):
                self.cures.append("use_image_header")
        if not header_is_lost and _overlap(label.grid, image) >= LEAST_OVERLAP:
            self.cures.append("resample")


def _has_unit_axes(grid: Grid) -> bool:
    """Whether its axes are those that nibabel or ITK give a bare array."""
    axes = grid.affine[:3, :3]
    return np.allclose(axes, np.eye(3)) or np.allclose(axes, np.diag([-1, -1, 1]))


def _is_blank(grid: Grid) -> bool:
    """Whether the whole affine is a bare array's, counted from 0 or, as in MATLAB, from 1."""
    origin = np.abs(grid.affine[:3, 3])
    return _has_unit_axes(grid) and (np.allclose(origin, 0) or np.allclose(origin, 1))


def _placed(label: Label, volume: Volume, case: Case, settings: Labels, image: Grid | None) -> Label:
    """The label on a grid that matches the image's, by the cures that the config gives for this case."""
    fault = volume.spacing_fault()
    if image is None:
        if fault:
            raise fault
        return label
    if not fault and label.grid.matches(image):
        return label
    if label.grid.shape == image.shape and case.is_among(settings.use_image_header):
        return replace(label, grid=image)
    if fault:
        raise fault
    if volume.by_name and label.grid.lies_on(image):  # Slicer crops a segmentation to what it holds
        return _pasted(label, volume, image)
    if case.is_among(settings.resample):
        return _resampled(label, image)
    raise LabelGridError(volume, image)


def _pasted(label: Label, volume: Volume, image: Grid) -> Label:
    values = label.read(label.grid)
    pasted = label.grid.paste(values, image)
    doubts = list(label.doubts)
    lost = np.count_nonzero(values) - np.count_nonzero(pasted)
    if lost:
        doubts.append(DataError("label-outside", volume.path, f"{lost:,} of its labelled voxels lie beyond the scan"))
    return replace(label, grid=image, source=pasted, doubts=doubts, moved_from=label.grid)


def _resampled(label: Label, image: Grid) -> Label:
    from scipy.ndimage import affine_transform  # slow to import, and seldom needed

    values = label.read(label.grid)
    to_label = image.voxels_in(label.grid)
    moved = affine_transform(values, to_label, output_shape=image.shape, order=0, mode="grid-constant")
    return replace(label, grid=image, source=moved, moved_from=label.grid)


def _from_segments(volume: Volume, settings: Labels) -> Label:
    label = Label.of_structures(volume.grid, read_segments(volume, settings))
    if isinstance(volume, DicomLabel) and volume.cut_off:
        cause = f"a part of {listed(sorted(volume.cut_off))} lies beyond the scan"
        label.doubts.append(DataError("label-outside", volume.path, cause))
    return label


def _from_channels(volume: Volume) -> Label:
    array = volume.read()
    if (volume.colour or volume.channels == 3) and (array == array[..., :1]).all():
        return Label(volume.grid, array[..., 0], ["its grey values are saved as RGB"])
    if volume.colour:
        raise DataError("label-channels", volume.path, "it holds colours")
    highest = array.max()
    is_on = array > highest / 2
    if np.isin(array, (0, highest)).all() and (is_on.sum(axis=3) == 1).all():
        return Label(volume.grid, is_on.argmax(axis=3).astype(np.int16), ["it has one-hot channels"])
    overlapping = np.count_nonzero(np.count_nonzero(array, axis=3) > 1)
    if overlapping:
        cause = f"it has {volume.channels} channels, which overlap in {overlapping:,} voxels"
    else:
        cause = f"it has {volume.channels} channels, none of which is the background"
    raise DataError("label-channels", volume.path, cause)


def _from_structures(case: Case, settings: Labels, image: Grid | None) -> Label:
    """One mask for each structure. They get the values 1, 2 ... in the order of labels.structures."""
    assert settings.structures, "completion.with_labels lists the structures"
    grid = image or open_label_file(case.label_files[0], None).grid
    value_of = value_finder(settings)

    def masks() -> Iterator[tuple[int, np.ndarray]]:
        for name, path in case.structures.items():
            if value := value_of(name):
                volume = open_label_file(path, grid)
                if volume.channels > 1:
                    raise DataError("label-channels", volume.path, f"it has {volume.channels} channels")
                mask = _placed(Label(volume.grid, volume), volume, case, settings, grid).read(grid)
                yield value, _inside_structure(mask, volume)

    painted = paint(grid.shape, masks(), settings.overlap == "inner", declared_nesting(settings))
    return Label.of_structures(grid, painted)


def _inside_structure(mask: np.ndarray, volume: Volume) -> np.ndarray:
    if mask.dtype.kind == "f" and not_whole(mask).any():
        raise DataError("label-not-integer", volume.path, "a structure's mask holds fractions")
    inside = np.abs(mask) > 0.5
    values = np.rint(mask[inside])
    if values.size and values.min() != values.max():
        cause = f"a structure's mask holds 0 and one other value, not {listed(np.unique(mask))}"
        raise DataError("label-out-of-range", volume.path, cause)
    return inside
