"""From scores on the network's grid to classes on the scan's, a plane at a time to need little memory."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch

from segpilot.transforms.interpolation import interpolate, neighbours
from segpilot.volumes.grid import Resampling


def score_planes(scores: torch.Tensor, resampling: Resampling) -> Iterator[torch.Tensor]:
    """The scores as (class, y, z), for each x of the scan's file. What was cropped away is background."""
    order = sorted(range(3), key=lambda index: resampling.axes[index].source)
    x, y, z = (resampling.axes[index] for index in order)
    scores = scores.permute(0, *(index + 1 for index in order))
    background = torch.zeros(len(scores), *resampling.source.shape[1:], device=scores.device)
    background[0] = 100

    @lru_cache(maxsize=3)  # neighbouring planes share their samples
    def resampled(index: int) -> torch.Tensor:
        return interpolate(interpolate(scores[:, index], 2, z.way_back()), 1, y.way_back())

    yield from [background] * x.kept[0]
    plane = background.clone()
    for below, above, weight in zip(*neighbours(x.way_back(), x.size), strict=True):
        torch.lerp(resampled(below), resampled(above), float(weight), out=plane[:, slice(*y.kept), slice(*z.kept)])
        yield plane
    yield from [background] * (resampling.source.shape[0] - x.kept[1])


def to_scan_grid(
    results: Sequence[tuple[torch.Tensor, Resampling]], probabilities: np.ndarray | None = None
) -> np.ndarray:
    """Each voxel's class. Several models' probabilities are averaged, and kept in `probabilities` if given."""
    classes = np.empty(results[0][1].source.shape, np.int16)
    for index, planes in enumerate(zip(*(score_planes(*result) for result in results), strict=True)):
        scores = planes[0]
        if len(planes) > 1 or probabilities is not None:
            scores = torch.stack([plane.softmax(0).to(scores.device) for plane in planes]).mean(0)
        if probabilities is not None:
            probabilities[index] = scores.permute(1, 2, 0).cpu().numpy()
        classes[index] = scores.max(0).indices.cpu().numpy()  # on the CPU, many times faster than argmax
    return classes
