"""A case's files as arrays on its image's grid, with the config's cures applied."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from segpilot.config import Config
from segpilot.config.resolver import value_span
from segpilot.config.schema import Labels
from segpilot.datasets.cases import Case
from segpilot.datasets.names import folded, words_of
from segpilot.errors import DataError
from segpilot.formats.readers import open_volume
from segpilot.formats.volume import Volume, in_slabs
from segpilot.text import did_you_mean, listed
from segpilot.volumes.grid import Grid
from segpilot.volumes.labels import not_whole

IGNORED_SEGMENT = -(2**15)  # the source value of a segment that is mapped to ignore


class LabelGridError(DataError):
    """A label that doesn't cover its image's voxels. `cures` are the keys of `labels` that may help."""

    def __init__(self, label: Volume, image: Grid) -> None:
        super().__init__("grid-mismatch", label.path, f"it has {label.grid}; its image has {image}")
        lost = not label.has_position or _is_blank(label.grid)
        same_order = label.grid.axis_codes == image.axis_codes
        centre = label.grid.voxels_in(image) @ [*np.divide(label.grid.shape, 2), 1]
        overlaps = ((centre[:3] > 0) & (centre[:3] < image.shape)).all()
        copyable = label.grid.shape == image.shape and (lost or (same_order and not _is_blank(image)))
        self.cures = ["use_image_header"] * copyable + ["resample"] * bool(overlaps and not lost)


def _is_blank(grid: Grid) -> bool:
    """Whether the affine is what nibabel or ITK write for a bare array."""
    return any(np.allclose(grid.affine, np.diag([sign, sign, 1, 1])) for sign in (1, -1))


def open_image(case: Case) -> list[Volume]:
    volumes = [open_volume(path) for path in case.images]
    for volume in volumes:
        check_grid(volume, volumes[0])
    return volumes


def check_grid(volume: Volume, first: Volume) -> None:
    if fault := volume.spacing_fault():
        raise fault
    if not volume.grid.matches(first.grid):
        cause = f"it has {volume.grid}; {first.path.name} has {first.grid}"
        raise DataError("grid-mismatch", volume.path, cause)


def cure_non_finite(values: np.ndarray, replacement: float | None) -> np.ndarray:
    if replacement is None or values.dtype.kind != "f":
        return values
    return np.nan_to_num(values, nan=replacement, posinf=replacement, neginf=replacement)


def read_image(case: Case, config: Config) -> tuple[list[np.ndarray], Volume]:
    """Each channel on the first file's grid, and that file."""
    volumes = open_image(case)
    channels = []
    for volume in volumes:
        array = volume.grid.reorder(volume.read(), volumes[0].grid)
        channels += list(np.moveaxis(cure_non_finite(array, config.preprocess.replace_non_finite), 3, 0))
    return channels, volumes[0]


@dataclass
class Label:
    """Source values. `source` is a plain file, which can be streamed, or an array that had to be put together."""

    grid: Grid
    source: Volume | np.ndarray
    notes: list[str] = field(default_factory=list)
    doubt: str | None = None

    def slabs(self) -> Iterator[np.ndarray]:
        if isinstance(self.source, np.ndarray):
            return in_slabs(self.source)
        return (slab for _, slab in self.source.slabs())

    def read(self, grid: Grid) -> np.ndarray:
        array = self.source if isinstance(self.source, np.ndarray) else self.source.read()[..., 0]
        return self.grid.reorder(array, grid)


def open_label(case: Case, settings: Labels, image: Grid | None) -> Label:
    """The case's label, on a grid that matches `image`; or as it is, without one."""
    if case.label is None:
        return _from_structures(case, settings, image)
    volume = open_volume(case.label)
    if volume.segments:
        label = Label(volume.grid, _from_segments(volume, settings), doubt=_misspelt_segment(volume, settings))
    elif volume.channels > 1:
        label = _from_channels(volume)
    else:
        label = Label(volume.grid, volume)
    return _placed(label, volume, case, settings, image)


def label_settings(case: Case, settings: Labels) -> tuple[object, ...]:
    """All that open_label's result depends on, beside the files."""
    by_name = {key: target for key, target in settings.map.items() if not value_span(key)}
    cures = case.is_among(settings.use_image_header), case.is_among(settings.resample)
    return settings.structures, by_name, settings.others if by_name else None, cures


def _placed(label: Label, volume: Volume, case: Case, settings: Labels, image: Grid | None) -> Label:
    in_place = image and not volume.spacing_fault() and label.grid.matches(image)
    if image and not in_place and label.grid.shape == image.shape and case.is_among(settings.use_image_header):
        return replace(label, grid=image)
    if fault := volume.spacing_fault():
        raise fault
    if image is None or label.grid.matches(image):
        return label
    if case.is_among(settings.resample) or (volume.segments and label.grid.lies_on(image)):  # Slicer crops
        from scipy.ndimage import affine_transform  # slow to import, and seldom needed

        array, matrix = label.read(label.grid), image.voxels_in(label.grid)
        moved = affine_transform(array, matrix, output_shape=image.shape, order=0, mode="grid-constant")
        return replace(label, grid=image, source=moved)
    raise LabelGridError(volume, image)


def _from_channels(volume: Volume) -> Label:
    array = volume.read()
    if (array == array[..., :1]).all() and (volume.colour or volume.channels == 3):
        return Label(volume.grid, array[..., 0], ["grey values saved as RGB"])
    on = array > array.max() / 2
    if not volume.colour and np.isin(array, (0, array.max())).all() and (on.sum(axis=3) == 1).all():
        return Label(volume.grid, on.argmax(axis=3).astype(np.int16), ["one-hot channels"])
    overlapping = int((np.count_nonzero(array, axis=3) > 1).sum())
    cause = f"{volume.channels} channels, which overlap in {overlapping:,} voxels"
    cause = cause if overlapping else f"{volume.channels} channels, none of which is the background"
    raise DataError("label-channels", volume.path, "it holds colours" if volume.colour else f"it has {cause}")


def _segment_values(settings: Labels) -> dict[str, int | str]:
    """Slicer renumbers segments as it pleases, so only their names count."""
    values: dict[str, int | str] = {folded(name): n for n, name in enumerate(settings.structures or (), 1)}
    return values or {folded(str(key)): to for key, to in settings.map.items() if not value_span(key)}


def _misspelt_segment(volume: Volume, settings: Labels) -> str | None:
    wanted, found = _segment_values(settings).keys(), {folded(segment.name) for segment in volume.segments}
    hints = ((name, did_you_mean(name, wanted - found)) for name in sorted(found - wanted))
    return next((f"its segment {name} is not listed.{hint}" for name, hint in hints if hint), None)


def _from_segments(volume: Volume, settings: Labels) -> np.ndarray:
    values = _segment_values(settings)
    others = 0 if settings.structures else settings.others
    segments = [(values.get(folded(segment.name), others), segment) for segment in volume.segments]
    if unlisted := [segment.name for value, segment in segments if value is None]:
        cause = f"labels.map gives no class to the segment {listed(unlisted)}. Add it by name, or set labels.others: 0"
        raise DataError("label-out-of-range", volume.path, cause)
    layers, label = volume.read(), np.zeros(volume.grid.shape, np.int16, order="F")
    numbered = [(IGNORED_SEGMENT if value == "ignore" else int(value or 0), s) for value, s in segments]
    for value, segment in sorted(numbered, key=lambda entry: entry[0]):
        inside = layers[..., segment.layer] == segment.value
        if value and not settings.structures and (overlap := np.isin(label[inside], (0, value), invert=True).sum()):
            cause = (
                f"its segment {segment.name} overlaps others in {overlap:,} voxels. List the segments in "
                "labels.structures, where a later one wins"
            )
            raise DataError("label-channels", volume.path, cause)
        if value:
            label[inside] = value
    return label


def _from_structures(case: Case, settings: Labels, image: Grid | None) -> Label:
    files = {tuple(words_of(name)): path for name, path in case.structures.items()}
    combined: np.ndarray | None = None
    overlap = False
    for value, name in enumerate(settings.structures or (), 1):
        if tuple(words_of(name)) not in files:
            cause = f"there is no mask for {name}. An absent structure needs an empty mask"
            raise DataError("file-missing", case.label_files[0].with_name(name), cause)
        volume = open_volume(files[tuple(words_of(name))])
        if volume.channels > 1:
            raise DataError("label-channels", volume.path, f"it has {volume.channels} channels")
        image = image or volume.grid
        mask = _placed(Label(volume.grid, volume), volume, case, settings, image).read(image)
        if mask.dtype.kind == "f" and not_whole(mask).any():
            raise DataError("label-not-integer", volume.path, "a structure's mask holds fractions")
        inside = np.abs(mask) > 0.5
        if inside.any() and np.ptp(np.rint(mask[inside])):
            cause = f"a structure's mask holds 0 and one other value, not {listed(np.unique(mask))}"
            raise DataError("label-out-of-range", volume.path, cause)
        combined = np.zeros(image.shape, np.int16, order="F") if combined is None else combined
        overlap |= bool(combined[inside].any())
        combined[inside] = value
    assert combined is not None and image is not None, "complete() lists the structures"
    return Label(image, combined, ["overlapping structures, of which the later one wins"] * overlap)
