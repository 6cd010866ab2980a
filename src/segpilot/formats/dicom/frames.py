"""Where the frames of a DICOM file lie. Positions are in DICOM's own world, LPS."""

from dataclasses import dataclass

import numpy as np

from segpilot.formats.dicom.tags import Tags, items, number, numbers

MAX_FRAMES = 2**16


@dataclass(frozen=True, eq=False, slots=True)
class Frame:
    """One slice. A voxel's value is `stored * slope + intercept`."""

    index: int  # in its file
    position: np.ndarray  # of its first voxel's centre
    steps: np.ndarray  # 3 x 2: from one column to the next, and from one row to the next
    slope: float = 1.0
    intercept: float = 0.0

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(*self.steps.T)
        return normal / np.linalg.norm(normal)

    def affine(self, slice_step: np.ndarray) -> np.ndarray:
        """The LPS affine of a stack that starts with this frame."""
        affine = np.eye(4)
        affine[:3] = np.column_stack([self.steps, slice_step, self.position])
        return affine

    def is_parallel_to(self, other: "Frame") -> bool:
        """Whether both have the same orientation and the same pixel size."""
        return bool(np.abs(self.steps - other.steps).max() <= 1e-3 * np.abs(self.steps).max())


def read_frames(tags: Tags) -> list[Frame]:
    """The frames of an image or a SEG. Empty if the file doesn't say where each of them lies."""
    count = int(number(tags, "NumberOfFrames", 1))
    if "PerFrameFunctionalGroupsSequence" in tags:
        frames = _enhanced_frames(tags)
    elif count > 1:
        frames = _nuclear_medicine_frames(tags, min(count, MAX_FRAMES))
    else:
        frames = [_frame(0, tags, tags, tags, tags)]
    placed = [frame for frame in frames if frame is not None]
    if len(placed) != count:
        return []
    return placed


def functional_group(tags: Tags, frame_tags: Tags, keyword: str) -> Tags:
    """The tags of one group for one frame of a multi-frame file: its own, the shared ones, or else the file's."""
    groups = items(frame_tags, keyword) or items(tags, "SharedFunctionalGroupsSequence", keyword) or [tags]
    return groups[0]


def _enhanced_frames(tags: Tags) -> list[Frame | None]:
    frames = []
    for index, frame_tags in enumerate(tags.PerFrameFunctionalGroupsSequence):
        position = functional_group(tags, frame_tags, "PlanePositionSequence")
        orientation = functional_group(tags, frame_tags, "PlaneOrientationSequence")
        measures = functional_group(tags, frame_tags, "PixelMeasuresSequence")
        rescaling = functional_group(tags, frame_tags, "PixelValueTransformationSequence")
        frames.append(_frame(index, position, orientation, measures, rescaling))
    return frames


def _nuclear_medicine_frames(tags: Tags, count: int) -> list[Frame | None]:
    """A SPECT file gives its first frame's position, and the signed distance from one frame to the next."""
    detector = (items(tags, "DetectorInformationSequence") or [tags])[0]
    first = _frame(0, detector, detector, tags, tags)
    distance = number(tags, "SpacingBetweenSlices", 0)
    if first is None or not distance:
        return []
    frames: list[Frame | None] = []
    for index in range(count):
        position = first.position + index * distance * first.normal
        frames.append(Frame(index, position, first.steps, first.slope, first.intercept))
    return frames


def _frame(index: int, position: Tags, orientation: Tags, measures: Tags, rescaling: Tags) -> Frame | None:
    origin = numbers(position, "ImagePositionPatient")
    cosines = numbers(orientation, "ImageOrientationPatient")
    spacing = numbers(measures, "PixelSpacing")
    if origin.size != 3 or cosines.size != 6 or spacing.size != 2:
        return None
    if not np.abs([*origin, *cosines, *spacing]).max() < 1e6 or spacing.min() < 1e-6:
        return None
    directions = cosines.reshape(2, 3).T
    if abs(np.linalg.det(directions.T @ directions) - 1) > 0.1:  # not two perpendicular unit vectors
        return None
    row_spacing, column_spacing = spacing
    steps = directions / np.linalg.norm(directions, axis=0) * [column_spacing, row_spacing]
    slope = number(rescaling, "RescaleSlope", 1.0) or 1.0
    return Frame(index, origin, steps, slope, number(rescaling, "RescaleIntercept", 0.0))
