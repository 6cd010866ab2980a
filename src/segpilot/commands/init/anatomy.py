"""What a few training labels say, without any training: what a spacing costs, and how far a patch must see."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
from scipy.spatial import KDTree

from segpilot.config import Config
from segpilot.datasets.cases import Case
from segpilot.datasets.reading import open_image, open_label, reference_of
from segpilot.errors import DataError
from segpilot.formats.grid import oriented_axes
from segpilot.formats.label_map import IGNORED, LabelMap
from segpilot.parallel import in_parallel
from segpilot.preflight.survey import Survey
from segpilot.progress import Progress

Item = TypeVar("Item")

LABELS_TO_MEASURE = 12
VOXELS_TO_MEASURE = 500  # of each class in each label
VOXELS_TO_LOOK_FROM = 200  # in each label
COARSENINGS = 2 ** np.arange(0, 6.1, 0.25)  # the spacings that are tried, as multiples of the finest
CLASSES_IN_VIEW = 0.7  # the share of the other classes that tells a network which class it is looking at
CASES_IN_VIEW = 0.9  # the share of the cases whose structures a patch should hold whole
MARGIN = 1.2  # a patch should be this many times as wide as the labelled region
LEAST_VIEW = 1 / 3  # of the scan, so that even a small structure is seen among its neighbours
COARSER = 1.2  # an axis with this many times the spacing of the others runs across the slices


@dataclass(frozen=True)
class Anatomy:
    """A usual training case, in mm and along the network's axes.

    Args:
        spacing: The scans' own spacing.
        scan: The size of a scan after cropping.
        labelled: The size of a box that holds all of a scan's structures, in nine of ten cases.
        reach: How far from a labelled voxel most of the other classes begin.
        blurs: The mean Dice that the classes lose when their labels are resampled to each of `spacings`, and back.
        training_cases: How many there are.
    """

    spacing: np.ndarray
    scan: np.ndarray
    labelled: np.ndarray
    reach: float
    blurs: np.ndarray
    training_cases: int

    @property
    def spacings(self) -> np.ndarray:
        return self.spacing.min() * COARSENINGS

    @property
    def view(self) -> np.ndarray:
        """The field of view that holds all structures and their surroundings."""
        wanted = np.maximum(MARGIN * self.labelled, LEAST_VIEW * self.scan)
        return np.minimum(wanted, self.scan)

    @property
    def context(self) -> np.ndarray:
        """The field of view that it takes to tell the classes apart."""
        return np.minimum(2 * self.reach, self.view)

    @property
    def slice_axis(self) -> int:
        """The axis along which the scans are coarsest, or else the last."""
        if self.spacing.max() > COARSER * np.median(self.spacing):
            return int(self.spacing.argmax())
        return 2

    def blur_at(self, spacing: float) -> float:
        return float(np.interp(spacing, self.spacings, self.blurs))

    def coarsest_spacing(self, blur: float) -> float:
        """The spacing at which the labels lose this much Dice."""
        return float(np.interp(blur, np.maximum.accumulate(self.blurs), self.spacings))


@dataclass(frozen=True)
class MeasuredLabel:
    box: np.ndarray  # around all its structures, in mm
    reach: float
    blurs: dict[int, np.ndarray]  # by class


def measure_anatomy(survey: Survey, progress: Progress) -> Anatomy:
    """Take the scans' size from the survey, and all else from a few training labels."""
    training = [scanned for scanned in survey.imaged if scanned.case.part == "training"]
    spacing = np.array(survey.config.preprocess.spacing)
    scan = np.median([facts.target_shape for _, facts in training], axis=0) * spacing

    with_structures = [case for case, facts in training if any(number > 0 for number in survey.classes(facts))]
    sample = spread_evenly(with_structures, LABELS_TO_MEASURE)
    measured = in_parallel("Measuring", partial(_measure_case, config=survey.config), sample, progress)
    labels = [label for label in measured if label]
    if not labels:  # nothing speaks for a coarser spacing
        return Anatomy(spacing, scan, scan, 0.0, np.ones(len(COARSENINGS)), len(training))

    classes = {number for label in labels for number in label.blurs}
    blurs = [np.mean([label.blurs[number] for label in labels if number in label.blurs], axis=0) for number in classes]
    labelled = np.quantile([label.box for label in labels], CASES_IN_VIEW, axis=0)
    reach = float(np.median([label.reach for label in labels]))
    return Anatomy(spacing, scan, labelled, reach, np.mean(blurs, axis=0), len(training))


def spread_evenly(items: Sequence[Item], most: int) -> list[Item]:
    """At most this many items, from all over the list, since data sets are often sorted by site or disease."""
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _measure_case(case: Case, config: Config) -> MeasuredLabel | None:
    try:
        grid = reference_of(open_image(case, config)).grid
        values = open_label(case, config.labels, grid).read(grid)
        classes = LabelMap.of(config).apply(values, case.name)
    except DataError:  # the preflight reports it
        return None
    order = [axis for axis, _ in oriented_axes(grid, config.preprocess.orientation)]
    planned = np.array(config.preprocess.spacing)
    tried = np.maximum(planned, planned.min() * COARSENINGS[:, None])
    tried[tried == planned] = 0  # these axes stay as they are, so they add no blur
    return measure_label(classes.transpose(order), grid.spacing[order], tried)


def measure_label(classes: np.ndarray, spacing: np.ndarray, coarser_spacings: np.ndarray) -> MeasuredLabel | None:
    """Measure a label on a sample of each class's voxels. Returns None if it has no structure."""
    voxels = np.argwhere(classes > 0)
    if not len(voxels):
        return None
    random = np.random.default_rng(0)
    numbers = classes[tuple(voxels.T)]
    samples = {
        int(number): random.choice(voxels[numbers == number], VOXELS_TO_MEASURE) for number in np.unique(numbers)
    }

    box = (np.ptp(voxels, axis=0) + 1) * spacing
    blurs = {number: _blurs(classes, sample, coarser_spacings / spacing, random) for number, sample in samples.items()}
    return MeasuredLabel(box, _reach([sample * spacing for sample in samples.values()], random), blurs)


def _blurs(classes: np.ndarray, voxels: np.ndarray, steps: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The Dice that a class loses on each coarser grid, whose voxels lie `steps` apart.

    On the way down and back, a voxel gets the class at the nearest point of the coarser grid, which lies up to half
    a step away. A class keeps its volume on average, so the share of its voxels that change is the Dice lost.
    """
    offsets = random.uniform(-0.5, 0.5, voxels.shape) * steps[:, None]
    nearest = np.clip(voxels + offsets.round().astype(int), 0, np.subtract(classes.shape, 1))
    found = classes[nearest[..., 0], nearest[..., 1], nearest[..., 2]]
    return ((found != classes[tuple(voxels[0])]) & (found != IGNORED)).mean(axis=1)


def _reach(samples: list[np.ndarray], random: np.random.Generator) -> float:
    """Half the side of a cube around a labelled voxel that reaches most other classes. `samples` are in mm."""
    if len(samples) == 1:
        return 0.0
    owners = random.integers(len(samples), size=VOXELS_TO_LOOK_FROM)
    starts = np.array([samples[owner][index] for index, owner in enumerate(owners)])
    distances = [KDTree(sample).query(starts[owners != owner], p=math.inf)[0] for owner, sample in enumerate(samples)]
    return float(np.quantile(np.concatenate(distances), CLASSES_IN_VIEW))
