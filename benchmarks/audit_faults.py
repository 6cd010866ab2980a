"""Faults to plant in sound labels, for the audit's benchmark. Each leaves a label that is well-formed and wrong."""

import json
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

SPOILED_SHARE = 0.07


class Canvas:
    """A label to spoil, with a class and an axis drawn for the fault."""

    def __init__(self, label: np.ndarray, spacing: np.ndarray, random: np.random.Generator) -> None:
        self.label = label.copy()
        self.random = random
        self.classes = np.unique(label[label > 0])
        self.number = random.choice(self.classes)
        self.mask = label == self.number
        # People draw within the slices. Where those are thick, so do the faults.
        self.fine = spacing < 2 * spacing.min()
        self.fine_axis = random.choice(np.flatnonzero(self.fine))
        self.slice_axis = self.fine_axis if self.fine.all() else spacing.argmax()
        self.step = spacing / spacing.min()

    def ball(self, centre: np.ndarray, radius: float) -> np.ndarray:
        """The voxels within `radius` of `centre`, counted in voxels of the finest axis."""
        squares = np.zeros(self.label.shape)
        for axis, indices in enumerate(np.indices(self.label.shape, sparse=True)):
            squares += ((indices - centre[axis]) * self.step[axis]) ** 2
        return squares <= radius**2

    def neighbours(self) -> np.ndarray:
        cross = ndimage.generate_binary_structure(3, 1)
        for axis in np.flatnonzero(~self.fine):
            np.moveaxis(cross, axis, 0)[[0, 2]] = False
        return cross

    def any_voxel(self, mask: np.ndarray) -> np.ndarray:
        return self.random.choice(np.argwhere(mask))

    def other_class(self) -> int:
        return self.random.choice(self.classes[self.classes != self.number])

    def inner_slice(self) -> tuple[slice | int, ...]:
        """The index of a slice that holds the class, and is neither its first nor its last."""
        slices = np.unique(np.nonzero(self.mask)[self.slice_axis])
        index: list[slice | int] = [slice(None)] * 3
        index[self.slice_axis] = self.random.choice(slices[1:-1])
        return tuple(index)

    def depth_in_background(self) -> np.ndarray:
        return ndimage.distance_transform_edt(self.label == 0, sampling=self.step)

    def radius_for(self, share: float) -> float:
        """The radius of a ball, or on thick slices of a disc, that holds this share of the class."""
        voxels = share * self.mask.sum()
        if self.fine.all():
            return (voxels * 3 / (4 * np.pi)) ** (1 / 3)
        return min((voxels / np.pi) ** 0.5, 0.99 * self.step.max())


def shift_by(canvas: Canvas, voxels: int) -> None:
    offset = np.zeros(3, int)
    offset[canvas.fine_axis] = voxels * canvas.random.choice([-1, 1])
    canvas.label = ndimage.shift(canvas.label, offset, order=0)


def shifted_by_one(canvas: Canvas) -> None:
    shift_by(canvas, 1)


def shifted_by_three(canvas: Canvas) -> None:
    shift_by(canvas, 3)


def skipped_slice(canvas: Canvas) -> None:
    index = canvas.inner_slice()
    canvas.label[index][canvas.mask[index]] = 0


def stray_dab(canvas: Canvas) -> None:
    depth = canvas.depth_in_background()
    centre = canvas.any_voxel((depth >= 4) & (depth <= 20))
    canvas.label[canvas.ball(centre, canvas.random.uniform(1.5, 2.5))] = canvas.number


def wrong_class_patch(canvas: Canvas) -> None:
    patch = canvas.ball(canvas.any_voxel(canvas.mask), canvas.radius_for(0.06))
    canvas.label[patch & canvas.mask] = canvas.other_class()


def forgotten_tail(canvas: Canvas) -> None:
    """The last tenth or so of a class, in whole slices, along its longest axis or across thick slices."""
    voxels = np.argwhere(canvas.mask)
    axis = np.ptp(voxels, axis=0).argmax() if canvas.fine.all() else canvas.slice_axis
    positions = voxels[:, axis] * canvas.random.choice([-1, 1])
    tail = voxels[positions >= np.quantile(positions, 0.9)]
    canvas.label[tuple(tail.T)] = 0


def too_wide(canvas: Canvas) -> None:
    wider = ndimage.binary_dilation(canvas.mask, canvas.neighbours())
    canvas.label[wider] = canvas.number


def too_narrow(canvas: Canvas) -> None:
    narrower = ndimage.binary_erosion(canvas.mask, canvas.neighbours())
    canvas.label[canvas.mask & ~narrower] = 0


def leak(canvas: Canvas) -> None:
    """A bulge into the background."""
    whole = ndimage.binary_dilation(canvas.label > 0, canvas.neighbours())
    centre = canvas.any_voxel(whole & (canvas.label == 0))
    bulge = canvas.ball(centre, canvas.radius_for(0.15))
    touched = np.bincount(canvas.label[bulge])[1:].argmax() + 1
    canvas.label[bulge & (canvas.label == 0)] = touched


def hole(canvas: Canvas) -> None:
    depth = ndimage.distance_transform_edt(canvas.mask, sampling=canvas.step)
    centre = canvas.any_voxel(depth >= 0.7 * depth.max())
    canvas.label[canvas.ball(centre, canvas.radius_for(0.03)) & canvas.mask] = 0


def missing_class(canvas: Canvas) -> None:
    canvas.label[canvas.mask] = 0


def swapped_classes(canvas: Canvas) -> None:
    other = canvas.other_class()
    canvas.label[canvas.label == other] = canvas.number
    canvas.label[canvas.mask] = other


FAULTS: dict[str, Callable[[Canvas], None]] = {
    "shifted by one voxel": shifted_by_one,
    "one skipped slice": skipped_slice,
    "stray dab": stray_dab,
    "patch in the wrong class": wrong_class_patch,
    "forgotten tail": forgotten_tail,
    "one voxel too wide": too_wide,
    "one voxel too narrow": too_narrow,
    "leak": leak,
    "hole": hole,
    "shifted by three voxels": shifted_by_three,
    "missing class": missing_class,
    "swapped classes": swapped_classes,
}


@dataclass(frozen=True)
class Planted:
    case: str
    kind: str


def spoil(source: Path, target: Path, seed: int, share: float = SPOILED_SHARE) -> list[Planted]:
    """Copy a data set in the Decathlon's layout, with faults in a share of its labels. The images are linked.

    The kinds take turns, so that the slight ones, which come first, are the ones to be planted twice.
    """
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("images*"), copy_function=shutil.copyfile)
    (target / "imagesTr").symlink_to((source / "imagesTr").resolve())
    random = np.random.default_rng(seed)
    files = sorted((target / "labelsTr").glob("[!.]*.nii.gz"))
    chosen = random.permutation(len(files))[: round(share * len(files))]
    kinds = list(FAULTS)
    kinds += random.permutation(kinds[:9]).tolist()
    planted = []
    for turn, index in enumerate(chosen):
        kind = kinds[turn % len(kinds)]
        file = nibabel.load(files[index])
        canvas = Canvas(np.asarray(file.dataobj).astype(np.uint8), np.array(file.header.get_zooms()), random)
        FAULTS[kind](canvas)
        nibabel.save(nibabel.Nifti1Image(canvas.label, file.affine), files[index])
        planted.append(Planted(files[index].name.removesuffix(".nii.gz"), kind))
    record = [asdict(fault) for fault in planted]
    target.with_name("planted.json").write_text(json.dumps(record, indent=1))
    return planted
