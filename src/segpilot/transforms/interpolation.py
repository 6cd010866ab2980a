"""Linear interpolation along one axis: all that resampling needs, in either direction."""

import numpy as np
import torch


def neighbours(positions: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The index below and above each position, and the weight of the one above. The border is repeated."""
    inside = positions.clip(0, length - 1)
    below = inside.astype(np.int64)
    return below, np.minimum(below + 1, length - 1), (inside - below).astype(np.float32)


def interpolate(values: torch.Tensor, dim: int, positions: np.ndarray) -> torch.Tensor:
    below, above, weight = (torch.as_tensor(a, device=values.device) for a in neighbours(positions, values.shape[dim]))

    def taken(index: torch.Tensor) -> torch.Tensor:
        if dim < values.ndim - 1:
            return values.index_select(dim, index).float()
        return values.gather(dim, index.expand(*values.shape[:-1], -1)).float()  # much faster along rows

    return taken(below).lerp_(taken(above), weight.reshape(-1, *[1] * (values.ndim - dim - 1)))
