"""How well predict's confidence follows the true Dice, on a run's held-out cases, half of them degraded.

    python benchmarks/audit_confidence.py data/Task04_Hippocampus --run work/h1/run/fold_0

Several runs of the same fold are measured as an ensemble. The data set is in the Decathlon's layout.
"""

import argparse
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage, stats

import segpilot

TARGET = 0.6


@dataclass
class Scan:
    image: np.ndarray
    label: np.ndarray
    affine: np.ndarray


def add_noise(scan: Scan, strength: float, random: np.random.Generator) -> None:
    """Up to the image's own standard deviation."""
    scan.image += random.normal(0, strength * scan.image.std(), scan.image.shape)


def blur(scan: Scan, strength: float, random: np.random.Generator) -> None:
    """With a sigma of up to 3 of the finest voxels."""
    spacing = nibabel.affines.voxel_sizes(scan.affine)
    scan.image = ndimage.gaussian_filter(scan.image, 3 * strength * spacing.min() / spacing)


def cut_off(scan: Scan, strength: float, random: np.random.Generator) -> None:
    """The field of view ends within the structures, and loses up to half of them."""
    axis = random.integers(2)
    end = int(np.quantile(np.nonzero(scan.label)[axis], 1 - strength / 2)) + 1
    scan.image = scan.image.take(range(end), axis)
    scan.label = scan.label.take(range(end), axis)


DEGRADATIONS = (None, add_noise, None, blur, None, cut_off)


def mean_dice(prediction: np.ndarray, label: np.ndarray) -> float:
    scores = []
    for value in np.union1d(prediction[prediction > 0], label[label > 0]):
        predicted = prediction == value
        labelled = label == value
        scores.append(2 * (predicted & labelled).sum() / (predicted.sum() + labelled.sum()))
    return float(np.mean(scores))


def read_scan(data: Path, name: str) -> Scan:
    image = nibabel.load(data / "imagesTr" / f"{name}.nii.gz")
    label = nibabel.load(data / "labelsTr" / f"{name}.nii.gz")
    return Scan(image.get_fdata(dtype=np.float32), np.asarray(label.dataobj), image.affine)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--run", type=Path, nargs="+", required=True)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()

    splits = [json.loads((run / "split.json").read_text()) for run in arguments.run]
    held_out = set.intersection(*(set(split["validation"]) for split in splits))
    predictor = segpilot.Predictor.load(*arguments.run)
    random = np.random.default_rng(arguments.seed)
    confidences, scores, degraded = [], [], []
    for turn, name in enumerate(random.permutation(sorted(held_out))):
        scan = read_scan(arguments.data, name)
        degrade = DEGRADATIONS[turn % len(DEGRADATIONS)]
        if degrade:
            degrade(scan, random.uniform(0.2, 1), random)
        result = predictor.predict(scan.image, affine=scan.affine, check=False)
        confidences.append(result.confidence)
        scores.append(mean_dice(result.labels, scan.label))
        degraded.append(degrade is not None)

    table = np.column_stack([confidences, scores])
    is_degraded = np.array(degraded)
    for title, rows in (("all", table), ("degraded", table[is_degraded]), ("untouched", table[~is_degraded])):
        confidence, dice = rows.mean(axis=0)
        print(
            f"{title}: {len(rows)} cases, rank correlation {stats.spearmanr(rows).statistic:.2f}, "
            f"mean confidence {confidence:.3f}, mean Dice {dice:.3f}"
        )
    return 0 if stats.spearmanr(table).statistic >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
