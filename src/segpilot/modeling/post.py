"""The two AsDiscrete post-transforms, and the overlap counts that validation takes from them."""

import torch
from monai.transforms import AsDiscrete

from segpilot.config import Config
from segpilot.config.resolver import resolve
from segpilot.volumes.labels import IGNORED

_CHUNK = 2**22  # scores at a time, so that memory doesn't grow with the scan or the class count


class PostTransforms:
    def __init__(self, config: Config) -> None:
        resolved = resolve(config)
        self.prediction = AsDiscrete(**resolved.post_prediction)
        self.label = AsDiscrete(**resolved.post_label)

    def overlap(self, scores: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        """For each foreground class: the voxels in both, in the prediction, and in the label."""
        scores, label = scores.flatten(1), label.flatten(1).to(scores.device)
        counts = torch.zeros(3, len(scores), dtype=torch.long, device=scores.device)
        size = _CHUNK // len(scores)
        for some_scores, some_labels in zip(scores.split(size, 1), label.split(size, 1), strict=True):
            # Where both say background, which is nearly everywhere, there is nothing to count.
            foreground = (some_scores[1:].amax(0) > some_scores[0]) | (some_labels[0] > 0)
            voxels = (foreground & (some_labels[0] != IGNORED)).nonzero()[:, 0]
            if len(voxels):
                classes_last = some_scores.T[voxels].contiguous().T  # argmax is fast only along memory
                predicted = self.prediction(classes_last).as_subclass(torch.Tensor)
                true = self.label(some_labels[:, voxels]).as_subclass(torch.Tensor)
                counts += torch.stack([(predicted * true).sum(1), predicted.sum(1), true.sum(1)]).long()
        return counts[:, 1:].T.cpu()
