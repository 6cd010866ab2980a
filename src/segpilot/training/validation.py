"""Validation during training: nnU-Net's Dice, but on the resampled grid, which is quicker than the scan's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from segpilot.evaluation.metrics import dice
from segpilot.evaluation.summary import mean
from segpilot.inference.sliding_window import stitched_scores
from segpilot.modeling.post import PostTransforms
from segpilot.reports.pictures import View, busiest_voxel, views
from segpilot.training.ranks import Ranks
from segpilot.training.state import State
from segpilot.transforms.cache import CachedCase
from segpilot.volumes.grid import Grid


@dataclass(frozen=True)
class Validation:
    mean_dice: float
    class_dice: list[float | None]  # of the foreground classes
    picture: list[View]  # of this rank's first case


def validate(
    state: State, cases: Sequence[CachedCase], ranks: Ranks, go_on: Callable[[int], bool] = lambda index: True
) -> Validation | None:
    """Each case counts once, however unevenly the ranks share them. None if `go_on` said no before a case."""
    post, scored, picture = PostTransforms(state.config), [], []
    state.model.eval()
    for buffer in state.model.buffers() if ranks.size > 1 else ():
        torch.distributed.broadcast(buffer, 0)  # batch norm's statistics differ between ranks
    for index in range(ranks.rank, len(cases), ranks.size):
        if not go_on(index):
            break
        image, label = (torch.from_numpy(cases[index].array(key)) for key in ("image", "label"))
        scores = stitched_scores(state.model, image, state.config, state.runtime)
        scored.append((index, [dice(*counts) for counts in post.overlap(scores, label).tolist()]))
        if index == 0:
            picture = _picture(state, image[0].numpy(), label[0].numpy(), scores)
        del scores  # before the next case's are made
    scored = sorted(ranks.gather(scored))
    if len(scored) < len(cases):
        return None
    by_class = [mean(column) for column in zip(*(row for _, row in scored), strict=True)]
    return Validation(mean(by_class) or 0.0, by_class, picture)


def _picture(state: State, image: np.ndarray, label: np.ndarray, scores: torch.Tensor) -> list[View]:
    grid = Grid(label.shape, np.diag([*(state.config.preprocess.spacing or (1, 1, 1)), 1]))
    spot, predicted = busiest_voxel(label > 0), np.zeros_like(label)
    for axis, index in enumerate(spot):  # only the three planes that are shown
        np.moveaxis(predicted, axis, 0)[index] = scores.select(axis + 1, index).argmax(0).cpu().numpy()
    return views(grid, spot, image, predicted, label)
