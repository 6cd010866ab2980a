"""Finds the volumes that a user's preprocessing steps have added beside the image and the label."""

from typing import Any

import numpy as np
import torch

from segpilot.formats.grid import Grid
from segpilot.runtime.tensors import plain_tensor


def other_volumes(data: dict[str, Any], grid: Grid) -> dict[str, torch.Tensor]:
    """Each further array on this grid, such as a distance map, as (channel, x, y, z)."""
    others = {}
    for key, value in data.items():
        is_array = isinstance(value, torch.Tensor | np.ndarray)
        if key not in ("image", "label") and is_array and tuple(value.shape[-3:]) == grid.shape:
            volume = plain_tensor(value).reshape(-1, *grid.shape)
            others[key] = (volume.float() if volume.is_floating_point() else volume).contiguous()
    return others
