"""Masks drawn over a scan, in three planes through one voxel or slice by slice, as a radiologist would see them."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from segpilot.config import Config
from segpilot.datasets.cases import Case
from segpilot.datasets.reading import open_image, read_channels, reference_of
from segpilot.formats.colours import colour
from segpilot.formats.grid import Box, Grid, oriented_axes
from segpilot.formats.volume import Volume

if TYPE_CHECKING:
    from segpilot.inference.prediction import Prediction

PIXELS = 320  # of a plane's longest side. A 2D picture, which is shown alone, gets twice as many
FEWEST_PIXELS = 8
RING_RADIUS = 16  # in pixels
OPACITY = 0.3
LEAST_LUMINANCE = 140  # of an outline, out of 255
WHITE = (255, 255, 255)
_PLAIN_NAMES = {"axial": "xy", "coronal": "xz", "sagittal": "yz"}

Window = tuple[float, float]  # the values that become black and white


@dataclass(frozen=True)
class Channel:
    name: str
    values: np.ndarray | None  # (x, y, z), or (x, y, z, 3) in colour. Without them, the background is black
    window: Window | None = None


@dataclass(frozen=True)
class ShownScan:
    """A scan as pictures show it."""

    grid: Grid
    channels: Sequence[Channel] = (Channel("", None),)
    has_position: bool = True  # without one, left and right mean nothing
    is_time_series: bool = False  # then the channels are those of its first frame

    @classmethod
    def read(cls, case: Case, config: Config, windows: bool = True) -> "ShownScan":
        """Every channel, through the config's windows unless `windows` is False. Raises DataError as reading does."""
        return cls.of(open_image(case, config), config, windows)

    @classmethod
    def of(cls, volumes: list[Volume], config: Config, windows: bool = True) -> "ShownScan":
        """Like `read`, for files that are open already."""
        scan = reference_of(volumes)
        is_time_series = scan.time_step is not None and scan.channels > len(config.data.modality)
        if is_time_series:
            volumes = [next(volume.time_frames()) for volume in volumes]
        arrays = read_channels(volumes, config)
        if scan.colour and len(arrays) == 3:
            return cls(scan.grid, [Channel("", np.stack(arrays, axis=3))], scan.has_position)
        names = config.data.modality
        if len(names) != len(arrays):
            names = [f"channel {number}" for number in range(len(arrays))]
        channels = []
        for number, (name, values) in enumerate(zip(names, arrays, strict=True)):
            channels.append(Channel(name, values, config.preprocess.window_of(number) if windows else None))
        return cls(scan.grid, channels, scan.has_position, is_time_series)

    def reordered(self, grid: Grid) -> "ShownScan":
        """The same scan, in the axis order of a matching grid."""
        channels = []
        for channel in self.channels:
            values = None if channel.values is None else self.grid.reorder(channel.values, grid)
            channels.append(replace(channel, values=values))
        return replace(self, grid=grid, channels=channels)


@dataclass(frozen=True)
class Layer:
    """What is drawn over the scan."""

    caption: str
    classes: np.ndarray  # drawn in the classes' colours
    reference: np.ndarray | None = None  # a second mask, drawn as white lines


@dataclass(frozen=True)
class Tile:
    caption: str
    letters: str
    uri: str  # the `src` of an HTML image


@dataclass(frozen=True)
class Picture:
    """What the templates' macro `picture` shows."""

    rows: list[list[Tile]]  # one for each channel
    legend: dict[int, str]  # the names of the classes that are to be seen
    is_flat: bool
    is_time_series: bool


def draw(
    scan: ShownScan,
    spot: Sequence[int],
    layers: Sequence[Layer],
    names: Sequence[str],
    *,
    box: Box | None = None,
    mark: bool = False,
    pixels: int = PIXELS,
) -> Picture:
    """Each channel in each plane through the voxel `spot`, with the layers side by side.

    `box` is the part of the scan to show, `mark` draws a ring around the voxel, and `pixels` is the longest side.
    """
    planes = _planes(scan.grid, box, pixels, scan.has_position)
    rows = []
    for channel in scan.channels:
        name = channel.name if len(scan.channels) > 1 else ""
        frame = "first frame" if scan.is_time_series else ""
        row = []
        for plane in planes:
            for layer in layers:
                rgb = plane.drawn(spot, channel, layer, mark)
                caption = ", ".join(part for part in (name, frame, layer.caption, plane.name) if part)
                row.append(Tile(caption, plane.letters, _as_uri(rgb)))
        rows.append(row)
    seen = {number for plane in planes for layer in layers for number in np.unique(plane.cut(layer.classes, spot))}
    legend = {number: name for number, name in enumerate(names) if number > 0 and number in seen}
    return Picture(rows, legend, scan.grid.is_flat, scan.is_time_series)


@dataclass(frozen=True)
class Slices:
    """Every slice of a scan with its mask on it, for a page to scroll through."""

    images: list[list[str]]  # for each slice and each channel, the `src` of an HTML image
    channels: list[str]  # their names
    plane: str  # such as "axial". It is empty for a 2D picture
    letters: str  # the directions at the top, right, bottom and left. It is empty if the header gives none
    best: int  # the index of a slice that shows much of each structure
    colours: dict[str, str]  # by the structure's name, as CSS


def draw_slices(prediction: "Prediction", pixels: int = 512) -> Slices:
    """Draw the thick slices of a scan, or else its axial ones. Of a time series, the first frame is drawn.

    Args:
        prediction: The result of `Predictor.predict`. Its scan is read again.
        pixels: The length of an image's longer side. A 2D picture gets twice as many.
    """
    config = prediction.config
    if prediction.files:
        scan = ShownScan.read(Case(prediction.name, prediction.files), config)
    else:
        scan = ShownScan.of([prediction.scan], config)
    layer = Layer("", prediction.classes[..., 0] if prediction.frames else prediction.classes)
    slice_axis, _ = oriented_axes(scan.grid, "slices-last")[-1]
    one_slice = [(0, 1 if axis == slice_axis else length) for axis, length in enumerate(scan.grid.shape)]
    planes = _planes(scan.grid, one_slice, pixels, scan.has_position)
    plane = next(plane for plane in planes if slice_axis not in (plane.down.axis, plane.across.axis))
    plane = replace(plane, line_width=1 if scan.grid.is_flat else 2)

    channels = []
    for channel in scan.channels:  # all slices share one window, or the brightness would flicker
        assert channel.values is not None
        channels.append(replace(channel, window=channel.window or _window_of(channel.values)))
    images = []
    for index in range(scan.grid.shape[slice_axis]):
        images.append([_as_uri(plane.drawn([index] * 3, channel, layer, mark=False)) for channel in channels])
    return Slices(
        images=images,
        channels=[channel.name for channel in channels],
        plane=plane.name,
        letters=plane.letters,
        best=busiest_voxel(layer.classes)[slice_axis],
        colours={name: css_colour(number) for number, name in enumerate(config.names) if number > 0},
    )


@dataclass(frozen=True)
class View:
    """One plane as an array."""

    name: str
    letters: str  # the directions at its top, right, bottom and left
    rgb: np.ndarray


def views(
    grid: Grid,
    spot: Sequence[int],
    image: np.ndarray | None,
    classes: np.ndarray,
    reference: np.ndarray | None = None,
    mark: bool = False,
) -> list[View]:
    """The planes of one channel and one layer as arrays, such as TensorBoard takes."""
    channel = Channel("", image)
    layer = Layer("", classes, reference)
    planes = _planes(grid, None, PIXELS)
    return [View(plane.name, plane.letters, plane.drawn(spot, channel, layer, mark)) for plane in planes]


def busiest_voxel(classes: np.ndarray) -> list[int]:
    """A voxel whose three planes show much of each class, small ones too. For an empty mask, the middle voxel."""
    voxels = np.nonzero(classes > 0)
    if not len(voxels[0]):
        return [length // 2 for length in classes.shape]
    _, class_of_voxel, sizes = np.unique(classes[voxels], return_inverse=True, return_counts=True)
    weights = 1 / sizes[class_of_voxel]
    if len(sizes) > 1:
        return [int(np.bincount(indices, weights).argmax()) for indices in voxels]
    _, y, z = voxels
    in_slice = z == np.bincount(z).argmax()
    in_row = np.flatnonzero(in_slice & (y == np.bincount(y[in_slice]).argmax()))
    return [int(indices[in_row[len(in_row) // 2]]) for indices in voxels]


def box_around(mask: np.ndarray, grid: Grid) -> Box | None:
    """A cube that holds the mask with some of its surroundings. None, for the whole scan, if the mask is empty."""
    if not mask.any():
        return None
    ends = np.array([np.flatnonzero(mask.any(axis=others))[[0, -1]] for others in ((1, 2), (0, 2), (0, 1))])
    side_mm = max(1.4 * ((np.ptp(ends, axis=1) + 1) * grid.spacing).max(), 0.4 * (grid.spacing * grid.shape).min())
    return cube_at(ends.mean(axis=1), side_mm, grid)


def cube_at(centre: Sequence[float] | np.ndarray, side_mm: float, grid: Grid) -> Box:
    """As much of a cube around a voxel as the grid holds."""
    reach = side_mm / 2 / grid.spacing
    starts = np.floor(centre - reach).clip(0).astype(int)
    stops = np.minimum(np.ceil(centre + reach) + 1, grid.shape).astype(int)
    return list(zip(starts.tolist(), stops.tolist(), strict=True))


@dataclass(frozen=True)
class _Direction:
    """A direction in a picture: the file's axis that it runs along, and the index under each pixel."""

    axis: int
    indices: np.ndarray

    def pixel_at(self, spot: Sequence[int]) -> float:
        gaps = np.abs(self.indices - spot[self.axis])
        return float(np.flatnonzero(gaps == gaps.min()).mean())


@dataclass(frozen=True)
class _Plane:
    name: str
    letters: str
    down: _Direction
    across: _Direction
    line_width: int  # in pixels

    def cut(self, volume: np.ndarray | None, spot: Sequence[int]) -> np.ndarray:
        """The volume's value under each pixel. Without a volume, all are zero."""
        if volume is None:
            return np.zeros((len(self.down.indices), len(self.across.indices)), int)
        index: list[Any] = list(spot)
        index[self.down.axis] = self.down.indices[:, None]
        index[self.across.axis] = self.across.indices[None, :]
        return volume[tuple(index)]

    def drawn(self, spot: Sequence[int], channel: Channel, layer: Layer, mark: bool) -> np.ndarray:
        rgb = brightness_of(self.cut(channel.values, spot), channel.window)
        classes = self.cut(layer.classes, spot)
        width = self.line_width
        outline = _outline(classes, width)
        for number in np.unique(classes[classes > 0]).tolist():
            inside = classes == number
            rgb[inside] = (1 - OPACITY) * rgb[inside] + OPACITY * np.array(colour(number))
            rgb[inside & outline] = line_colour(number)
        if layer.reference is not None:
            reference = self.cut(layer.reference, spot)
            rgb[_outline(reference, width)] = 0  # or the white line would be lost on bone
            rgb[_outline(reference, max(1, width - 1))] = WHITE
        if mark:
            rows, columns = np.indices(classes.shape)
            radius = np.hypot(rows - self.down.pixel_at(spot), columns - self.across.pixel_at(spot))
            rgb[np.abs(radius - RING_RADIUS) < 2.5] = 0
            rgb[np.abs(radius - RING_RADIUS) < 1.3] = WHITE
        return rgb.astype(np.uint8)


def _planes(grid: Grid, box: Box | None, pixels: int, has_position: bool = True) -> list[_Plane]:
    line_width = max(1, pixels // 100)
    starts, stops = np.transpose(box or [(0, length) for length in grid.shape])
    extent_mm = grid.spacing * (stops - starts)
    if grid.is_flat:
        pixels *= 2
        extent_mm[2] = 0
        line_width = 2 if box else 1  # thick outlines would hide the many small cells of a whole picture
    directions = []
    for axis, flipped in oriented_axes(grid, "RAS"):
        count = max(FEWEST_PIXELS, round(pixels * extent_mm[axis] / extent_mm.max()))
        indices = starts[axis] + ((np.arange(count) + 0.5) * (stops[axis] - starts[axis]) / count).astype(int)
        if not flipped:  # pictures start at the right, anterior and superior end
            indices = indices[::-1]
        directions.append(_Direction(axis, indices))
    to_left, to_posterior, to_inferior = directions
    if grid.is_flat:
        return [_Plane("", "", to_posterior, to_left, line_width)]
    planes = [
        _Plane("axial", "ALPR", to_posterior, to_left, line_width),
        _Plane("coronal", "SLIR", to_inferior, to_left, line_width),
        _Plane("sagittal", "SPIA", to_inferior, to_posterior, line_width),
    ]
    if has_position:
        return planes
    return [replace(plane, name=_PLAIN_NAMES[plane.name], letters="") for plane in planes]


def brightness_of(values: np.ndarray, window: Window | None) -> np.ndarray:
    """Red, green and blue from 0 to 255, of grey values or of colours."""
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = window or _window_of(values)
    brightness = 255 * ((values - low) / max(high - low, 1e-9)).clip(0, 1)
    if brightness.ndim == 3:
        return brightness
    return np.stack([brightness] * 3, axis=2)


def _window_of(values: np.ndarray) -> Window:
    low, high = np.percentile(np.nan_to_num(values, posinf=0, neginf=0), [1, 99.5])
    return low, high


def css_colour(number: int) -> str:
    red, green, blue = colour(number)
    return f"#{red:02x}{green:02x}{blue:02x}"


def line_colour(number: int) -> np.ndarray:
    """The class's colour. A dark one, such as blue, is lightened until it stands out from soft tissue."""
    rgb = np.array(colour(number), float)
    luminance = rgb @ [0.3, 0.59, 0.11]
    whiteness = max(0, (LEAST_LUMINANCE - luminance) / (255 - luminance))
    return rgb + whiteness * (255 - rgb)


def _outline(classes: np.ndarray, width: int) -> np.ndarray:
    """The pixels of each class above 0 that lie within `width` of its edge."""
    on_edge = np.zeros(classes.shape, bool)
    for axis in (0, 1):
        for shift in range(-width, width + 1):
            on_edge |= classes != np.roll(classes, shift, axis)
    return on_edge & (classes > 0)


def _as_uri(rgb: np.ndarray) -> str:
    file = io.BytesIO()
    Image.fromarray(rgb).save(file, "jpeg", quality=80, subsampling=0)  # with optimize=True, a speckled mask fails
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
