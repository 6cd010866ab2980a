"""A small, made-up abdominal CT data set for the demo: ellipsoids in a body, with noise."""

from pathlib import Path

import numpy as np

from segpilot.files import write_json
from segpilot.formats.nifti import write_nifti
from segpilot.volumes.grid import Grid

ORGANS = {  # Hounsfield units, and each ellipsoid's centre and radii, where the scan spans -1 to 1 in RAS
    "liver": (100, [((0.36, 0.16, 0.25), (0.36, 0.36, 0.5))]),
    "spleen": (140, [((-0.5, -0.05, 0.4), (0.2, 0.25, 0.35))]),
    "kidneys": (190, [((side * 0.38, -0.3, -0.42), (0.17, 0.18, 0.33)) for side in (-1, 1)]),
    "aorta": (240, [((-0.14, 0.0, 0.0), (0.11, 0.12, 3.0))]),
}


def write_dataset(root: Path, training: int = 12, validation: int = 4) -> None:
    entries = []
    for number in range(training + validation):
        entry = {key: f"{key}sTr/case{number:02}.nii.gz" for key in ("image", "label")}
        *arrays, grid = make_case(np.random.default_rng(number))
        for file, array in zip(entry.values(), arrays, strict=True):
            write_nifti(root / file, array, grid)
        entries.append(entry)
    described = {"name": "synthetic", "modality": {0: "CT"}, "labels": dict(enumerate(["background", *ORGANS]))}
    write_json(root / "dataset.json", described | {"training": entries[:training], "validation": entries[training:]})


def make_case(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, Grid]:
    shape = (96, 84, int(random.integers(36, 44)))
    positions = np.stack(np.meshgrid(*(np.linspace(-1, 1, length) for length in shape), indexing="ij"), axis=3)

    def ellipsoid(centre: tuple[float, ...], radii: tuple[float, ...]) -> np.ndarray:
        moved, sized = centre + random.normal(0, 0.025, 3), radii * random.uniform(0.88, 1.12, 3)
        return (((positions - moved) / sized) ** 2).sum(axis=3) < 1

    image, label = np.full(shape, -1000.0), np.zeros(shape, np.uint8)
    image[ellipsoid((0, 0, 0), (0.93, 0.85, 9))] = -90  # fat
    image[ellipsoid((0, 0, 0), (0.8, 0.7, 9))] = 30  # muscle and bowel
    image[ellipsoid((0, -0.42, 0), (0.13, 0.15, 9))] = 600  # spine
    for value, (hounsfield, parts) in enumerate(ORGANS.values(), 1):
        for part in parts:
            inside = ellipsoid(*part)
            image[inside], label[inside] = hounsfield + random.normal(0, 6), value
    noisy = (image + random.normal(0, 15, shape)).astype(np.int16)
    return noisy, label, Grid(shape, np.diag([*random.uniform(0.95, 1.05) * np.array([3.5, 3.5, 6.0]), 1]))
