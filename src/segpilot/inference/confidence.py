"""Figures for choosing which predictions to review: volumes, a confidence that needs no label, and flags."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch

from segpilot.formats.grid import Grid
from segpilot.formats.volume import in_slabs
from segpilot.inference.scan_grid import block_scores
from segpilot.runtime.postprocessing import Removed
from segpilot.runtime.tensors import argmax_channel
from segpilot.text import counted

if TYPE_CHECKING:
    from segpilot.core.heads import Head

FAR_OUTSIDE = 1.5  # a volume is flagged if it lies outside the training range by more than this factor

VolumeRanges = Mapping[int, tuple[float, float]]
"""For each class, its least and its most mL in training. The least is 0 if a training case lacks the class."""


class ConfidenceTally:
    """Estimates each class's Dice from a case's prediction, which may come a block at a time.

    For one model, it is the soft Dice between its mask and its own probabilities: the Dice to expect if those
    were true. For an ensemble, it is the Dice between the members' masks, pooled over all pairs.
    """

    def __init__(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self._overlap = np.zeros(num_classes)
        self._sizes = np.zeros(num_classes)

    def add_logits(self, logits: torch.Tensor, head: "Head") -> None:
        """Count one model's logits on the network's grid, which often has far fewer voxels than the scan's."""
        rows_at_once = max(1, block_scores(logits.device) // logits[:, 0].numel())
        for rows in logits.split(rows_at_once, dim=1):
            self.add_probabilities(head.class_probabilities(head.probabilities(rows)))

    def add_probabilities(self, probabilities: torch.Tensor) -> None:
        """Count a block of one model's prediction, given as (class, ...)."""
        probabilities = probabilities.flatten(1)
        highest = probabilities.amax(0)
        classes = argmax_channel(probabilities)
        self._overlap += self._count(classes, highest)
        self._sizes += self._count(classes)
        # Over a large scan, the faint probabilities of far-away voxels would add up to more than a small organ.
        plausible = torch.nn.functional.threshold(probabilities, 0.01, 0)
        self._sizes += plausible.sum(1).cpu().numpy()

    def add_members(self, members: Sequence[torch.Tensor]) -> None:
        """Count a block of an ensemble's prediction, given as each member's classes."""
        masks = [classes.flatten().cpu() for classes in members]
        for first, second in itertools.combinations(masks, 2):
            self._overlap += self._count(first[first == second])
            self._sizes += self._count(first) + self._count(second)

    def dice(self) -> np.ndarray:
        """The estimate for each class, background included. It is 0 for a class that no model found."""
        return 2 * self._overlap / np.maximum(self._sizes, 1e-9)

    def _count(self, classes: torch.Tensor, weights: torch.Tensor | None = None) -> np.ndarray:
        if weights is not None:
            weights = weights.cpu().double()
        return torch.bincount(classes.cpu(), weights, minlength=self.num_classes).numpy()


@dataclass(frozen=True)
class CaseSummary:
    """A row of the table that `predict` writes."""

    name: str
    confidence: float | None  # from 0 to 1, to rank masks by; None if no structure is found or expected
    volumes_ml: dict[str, float]  # by the structure's name; empty for a flat picture, or without a pixel size
    flags: list[str]
    removed: list[str] = field(default_factory=list)  # what post-processing took away
    voxels: dict[str, int] = field(default_factory=dict)  # by the structure's name

    @property
    def rank(self) -> tuple[float, str]:
        """Sorts the least confident case first."""
        return self.confidence or 0, self.name

    @property
    def structure_flags(self) -> list[str]:
        """The flags that are about the mask. The others are the codes of the scan's warnings."""
        return [flag for flag in self.flags if flag.startswith(tuple(f"{name} is " for name in self.voxels))]


def summarize(
    name: str,
    classes: np.ndarray,
    grid: Grid,
    tally: ConfidenceTally,
    names: Sequence[str],
    ranges: VolumeRanges | None = None,
    removed: Sequence[Removed] = (),
    warnings: Sequence[str] = (),
) -> CaseSummary:
    """Sum up one mask. Without `ranges`, every structure is expected, in any size.

    `warnings` are the preflight's, each as "code: message". Their codes become flags.
    """
    voxels = _count_voxels(classes, len(names))
    volumes = voxels * voxel_ml(grid)
    has_ml = grid.has_spacing and not grid.is_flat

    def size(ml: float) -> str:
        return f"{ml:,.4g} mL" if has_ml else counted(round(ml / voxel_ml(grid)), "pixel")

    dice = tally.dice()
    estimates = []
    flags = list(dict.fromkeys(warning.partition(":")[0] for warning in warnings))
    for number in range(1, len(names)):
        least, most = (ranges or {}).get(number, (None, None))
        if volumes[number] == 0:
            if least != 0:
                estimates.append(0.0)
                flags.append(f"{names[number]} is missing")
            continue
        estimates.append(dice[number])
        if least is not None and volumes[number] < least / FAR_OUTSIDE:
            flags.append(f"{names[number]} is small (training had at least {size(least)})")
        if most is not None and volumes[number] > most * FAR_OUTSIDE:
            flags.append(f"{names[number]} is large (training had at most {size(most)})")

    removals = []
    for entry in removed:
        components = counted(len(entry.voxels), "component")
        removals.append(f"{components} of {entry.structure} ({size(sum(entry.voxels) * voxel_ml(grid))})")
    return CaseSummary(
        name=name,
        confidence=float(np.mean(estimates)) if estimates else None,
        volumes_ml=dict(zip(names[1:], volumes[1:].tolist(), strict=True)) if has_ml else {},
        flags=flags,
        removed=removals,
        voxels=dict(zip(names[1:], voxels[1:].tolist(), strict=True)),
    )


def voxel_ml(grid: Grid) -> float:
    return abs(float(np.linalg.det(grid.affine[:3, :3]))) / 1000


def _count_voxels(classes: np.ndarray, num_classes: int) -> np.ndarray:
    voxels = np.zeros(num_classes, np.int64)
    for slab in in_slabs(classes):  # bincount makes a copy of 8 bytes a voxel
        slab = slab.ravel(order="K")
        voxels += np.bincount(slab[slab > 0], minlength=num_classes)
    return voxels
