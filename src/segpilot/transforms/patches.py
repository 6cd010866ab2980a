"""Where in a case a training patch is cut."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Randomizable, Transform

from segpilot.transforms.cache import CachedCase


class RandPatchd(Randomizable, Transform):
    """Cut "image" and "label" out of a cached "case", padded where that is smaller than the patch.

    It does the work of SpatialPadd and RandCropByPosNegLabeld, and reads only the patch from the disk.
    """

    def __init__(
        self, patch_size: Sequence[int], spacing: Sequence[float], foreground_share: float, balance_classes: bool
    ) -> None:
        self.patch_size, self.spacing = patch_size, spacing
        self.foreground_share, self.balance_classes = foreground_share, balance_classes

    def _corner(self, case: CachedCase) -> list[int]:
        room = np.maximum(np.subtract(case.shape, self.patch_size), 0)
        foreground = {number: voxels for number, voxels in case.class_voxels.items() if number}
        if foreground and self.R.random() < self.foreground_share:
            weights = np.array([1 if self.balance_classes else voxels for voxels in foreground.values()])
            centre = case.position(self.R.choice(list(foreground), p=weights / weights.sum()), self.R)
        elif 0 in case.class_voxels:  # only part of this case is annotated
            centre = case.position(0, self.R)
        else:
            return self.R.randint(room + 1).tolist()
        return np.clip(np.subtract(centre, np.floor_divide(self.patch_size, 2)), 0, room).tolist()

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        case = data["case"]
        box = [slice(start, start + size) for start, size in zip(self._corner(case), self.patch_size, strict=True)]
        missing = np.maximum(np.subtract(self.patch_size, case.shape), 0).tolist()
        padding = [side for count in reversed(missing) for side in (count // 2, count - count // 2)]
        patch = {}
        for key in ("image", "label"):
            # A new mapping is copy-on-write, so transforms may change it in place. A held volume is shared.
            cut = data[key][:, *box].clone() if key in data else torch.from_numpy(case.array(key)[:, *box])
            padded = torch.nn.functional.pad(cut, padding) if any(padding) else cut
            patch[key] = MetaTensor(padded, torch.tensor([*self.spacing, 1], dtype=torch.float64).diag())
        return patch
