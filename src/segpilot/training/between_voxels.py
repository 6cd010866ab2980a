"""`train.interpolate_logits`: let the loss see the logits as the way back to the scan's grid will.

A network that is trained only at its own voxels is far surer of the background than of a thin structure. Between
two such voxels the background then wins, so on the scan's finer grid thin structures shrink.
"""

from collections.abc import Sequence

import torch

START = 0.5  # a share of the run; before it, the borders are still too rough for this to repay its time


def between_voxels(logits: torch.Tensor, axes: Sequence[int], progress: float) -> torch.Tensor:
    """The logits of (batch, class, x, y, z), read up to half a voxel away along each of `axes`."""
    if not axes or progress < START:
        return logits
    logits = logits.movedim(1, -1)  # a CPU is twice as fast in this order
    for axis in axes:
        dim = axis + 1
        length = logits.shape[dim]
        shift = float(torch.rand(())) - 0.5
        neighbours = torch.arange(length, device=logits.device) + (1 if shift > 0 else -1)
        logits = logits.lerp(logits.index_select(dim, neighbours.clamp(0, length - 1)), abs(shift))
    return logits.movedim(-1, 1)
