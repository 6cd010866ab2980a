"""What a trained model loses on scans that are unlike its training scans.

    python benchmarks/robustness.py runs/accuracy/acdc-dynunet-9 runs/accuracy/head-neck-dynunet-9

Each run predicts its own validation scans, once as they are and once with each change. It prints the mean Dice.
The scans must be NIfTI files with one channel.
"""

import argparse
import logging
import random
from pathlib import Path

import nibabel
import numpy as np
from monai.transforms import RandBiasField, RandRicianNoise
from scipy import ndimage

import segpilot
from segpilot.datasets.cases import Case
from segpilot.datasets.stored import read_cases

Masks = tuple[np.ndarray, np.ndarray]  # the predicted and the true one
LOW_DOSE_NOISE = 60.0  # HU. In a CT, the labelled voxels' spread would be that of bone against air


def labelled_box(label: np.ndarray, margin: float) -> tuple[slice, ...]:
    """The box around all structures, with this share of its size added on each side."""
    box = ndimage.find_objects((label > 0).astype(np.uint8))[0]
    margins = [round(margin * (side.stop - side.start)) for side in box]
    return tuple(slice(max(0, side.start - more), side.stop + more) for side, more in zip(box, margins, strict=True))


class Trial:
    """One validation scan. Each method that returns Masks changes it in one way, and predicts it."""

    def __init__(self, predictor: segpilot.Predictor, case: Case, seed: int) -> None:
        scan = nibabel.load(case.images[0])
        self.predictor = predictor
        self.affine = scan.affine
        self.image = scan.get_fdata(dtype=np.float32)
        self.label = np.asarray(nibabel.load(case.label).dataobj)
        self.floor = self.image.min()
        self.seed = seed

    def predict(self, image: np.ndarray, affine: np.ndarray | None = None) -> np.ndarray:
        return self.predictor.predict(image, self.affine if affine is None else affine, check=False).labels

    def unchanged(self) -> Masks:
        return self.predict(self.image), self.label

    def noise(self) -> Masks:
        """Rician noise, half as strong as the labelled voxels' own spread. What was blank stays blank."""
        std = LOW_DOSE_NOISE if self.predictor.config.data.is_ct(0) else 0.5 * float(self.image[self.label > 0].std())
        add_noise = RandRicianNoise(prob=1, std=std, sample_std=False).set_random_state(self.seed)
        noisy = np.asarray(add_noise(self.image[None] - self.floor))[0] + self.floor
        return self.predict(np.where(self.image > self.floor, noisy, self.floor)), self.label

    def bias_field(self) -> Masks:
        add_bias = RandBiasField(prob=1, degree=3, coeff_range=(-0.3, 0.3)).set_random_state(self.seed)
        return self.predict(np.asarray(add_bias(self.image[None] - self.floor))[0]), self.label

    def contrast(self) -> Masks:
        """A gamma of 0.5 or 2, in turn."""
        return self.predict((self.image - self.floor) ** (0.5 if self.seed % 2 else 2)), self.label

    def thick_slices(self) -> Masks:
        """Slices along the last axis are averaged, to twice their thickness and at least 3 mm."""
        count = max(2, round(3 / np.linalg.norm(self.affine[:3, 2])))
        slice_of = np.arange(self.image.shape[2]) // count
        thick = np.stack([self.image[..., slice_of == index].mean(2) for index in np.unique(slice_of)], axis=2)
        affine = self.affine @ nibabel.affines.from_matvec(np.diag([1, 1, count]), [0, 0, (count - 1) / 2])
        return self.predict(thick, affine)[..., slice_of], self.label

    def small_view(self) -> Masks:
        """The scan is cropped to its structures, with a margin of a fifth."""
        box = labelled_box(self.label, margin=0.2)
        return self.predict(self.image[box]), self.label[box]


CHANGES = [Trial.unchanged, Trial.noise, Trial.bias_field, Trial.contrast, Trial.thick_slices, Trial.small_view]
NOT_FOR_CT = [Trial.bias_field, Trial.contrast]  # a CT's values are calibrated


def dice_by_class(mask: np.ndarray, truth: np.ndarray, num_classes: int) -> np.ndarray:
    """NaN for a class that neither mask has."""
    mask, truth = mask.astype(int).ravel(), truth.astype(int).ravel()
    overlap = np.bincount(truth[mask == truth], minlength=num_classes)
    sizes = np.bincount(truth, minlength=num_classes) + np.bincount(mask, minlength=num_classes)
    return np.where(sizes > 0, 2 * overlap / np.maximum(sizes, 1), np.nan)[1:]


def print_row(run: Path, most_cases: int) -> None:
    predictor = segpilot.Predictor.load(run, trust_imports=True)
    config = predictor.config
    validation = [case for case in read_cases(run, config.data.root).cases if case.part == "validation"]
    cases = random.Random(0).sample(validation, min(most_cases, len(validation)))
    trials = [Trial(predictor, case, seed) for seed, case in enumerate(cases)]

    cells = []
    for change in CHANGES:
        if change in NOT_FOR_CT and config.data.is_ct(0):
            cells.append("")
            continue
        dice = [dice_by_class(*change(trial), config.num_classes) for trial in trials]
        cells.append(f"{np.nanmean(np.nanmean(dice, axis=0)):.3f}")
    print(f"| {run.name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--cases", type=int, default=20, help="the most validation cases to use")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)

    print(f"| run | {' | '.join(change.__name__.replace('_', ' ') for change in CHANGES)} |")
    print("|---" * (len(CHANGES) + 1) + "|")
    for run in arguments.runs:
        print_row(run, arguments.cases)


if __name__ == "__main__":
    main()
