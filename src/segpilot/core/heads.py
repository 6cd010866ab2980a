"""A head says what the network's output channels mean. Nothing else assumes a softmax or an argmax."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from monai.transforms import AsDiscrete, Compose

from segpilot.config import Config
from segpilot.config.resolver import annotated_classes, class_ids, region_memberships, resolve
from segpilot.errors import ConfigError
from segpilot.formats.label_map import IGNORED
from segpilot.runtime.tensors import argmax_channel
from segpilot.text import did_you_mean, listed

LARGE_LOGIT = 100.0  # its probability rounds to 1
IGNORED_LOGIT = -1e4  # with a sigmoid and a target of 0, it adds nothing to any loss
_LOGITS_AT_A_TIME = 2**22  # so that memory doesn't grow with the scan or with the number of classes


class Head(torch.nn.Module):
    """One output channel for each class, and each voxel has exactly one class. Other heads subclass this one.

    Logits and probabilities have the shape (channel, ...), except in `loss_inputs`, which gets a batch.

    Example:
        head = build_head(config)
        classes = head.decode(network(image[None])[0])
    """

    # A loss gets each of these arguments that its constructor takes.
    loss_settings: ClassVar[dict[str, Any]] = {
        "to_onehot_y": True,
        "softmax": True,
        "use_softmax": True,
        "sigmoid": False,
    }
    torch_loss: ClassVar[type] = torch.nn.CrossEntropyLoss  # the one loss of torch.nn that fits
    meaning: ClassVar[str] = "each voxel has exactly one class"
    leaves_out_ignored_voxels: ClassVar[bool] = False  # if not, the loss needs an ignore_index

    def __init__(self, config: Config) -> None:
        super().__init__()
        resolved = resolve(config)
        self.config = config
        self.num_classes = config.num_classes
        self.channels: int = resolved.network["out_channels"]
        self.channel_names: list[str] = config.names
        # Validation counts its Dice from these two one-hot masks. Saved masks don't go through them.
        # Both transforms get (channel, voxel), a few voxels at a time, so they can't look at a voxel's neighbours.
        self.post_prediction = Compose([self._class_map, AsDiscrete(**resolved.post_prediction)])
        self.post_label = AsDiscrete(**resolved.post_label)  # to_onehot=num_classes, as for the prediction

    def channel_ids(self, key: str, names: Sequence[int | str]) -> list[int]:
        """The channels that the config's `key` gives by name or by number."""
        return class_ids(self.config, key, names)

    def loss_inputs(
        self,
        logits: torch.Tensor,
        label: torch.Tensor,
        cases: Sequence[str],
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss's input and target, from a batch's logits, its labels (batch, 1, x, y, z) and its cases' names."""
        return logits, label

    def class_logits(self, logits: torch.Tensor) -> torch.Tensor:
        """One logit for each class. The highest one wins the voxel."""
        return logits

    def background_logits(self) -> torch.Tensor:
        """The logits of a voxel that is surely background, such as one that was cropped away."""
        logits = torch.zeros(self.channels)
        logits[0] = LARGE_LOGIT
        return logits

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """One probability for each output channel, of one scan and not a batch. An ensemble averages these."""
        return logits.softmax(0)

    def class_probabilities(self, probabilities: torch.Tensor) -> torch.Tensor:
        """One probability for each class, from those of the channels."""
        return probabilities

    def decode(self, logits: torch.Tensor) -> torch.Tensor:
        """Each voxel's class, from logits."""
        return argmax_channel(self.class_logits(logits))

    def classes(self, probabilities: torch.Tensor) -> torch.Tensor:
        """Each voxel's class, from the channels' probabilities."""
        return argmax_channel(self.class_probabilities(probabilities))

    def overlap(self, logits: torch.Tensor, label: torch.Tensor, case: str = "") -> torch.Tensor:
        """Per foreground class: the intersection, predicted and true voxel counts."""
        all_logits = logits.flatten(1)
        all_labels = label.flatten(1).to(logits.device)
        size = _LOGITS_AT_A_TIME // self.num_classes
        counts = torch.zeros(self.num_classes, 3, dtype=torch.long, device=logits.device)
        for some_logits, some_labels in zip(all_logits.split(size, 1), all_labels.split(size, 1), strict=True):
            counts += self._count(some_logits, some_labels)
        return counts[1:].cpu()

    def _count(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        predicted = self.post_prediction(logits).as_subclass(torch.Tensor)
        # Most voxels are background in both masks. They add nothing to the counts, so leaving them out saves time.
        is_foreground = (predicted[1:].amax(0) > 0) | (labels[0] > 0)
        voxels = (is_foreground & (labels[0] != IGNORED)).nonzero()[:, 0]
        predicted = predicted[:, voxels]
        true = self.post_label(labels[:, voxels]).as_subclass(torch.Tensor)
        return torch.stack([mask.sum(1) for mask in (predicted * true, predicted, true)], dim=1).long()

    def _class_map(self, logits: torch.Tensor) -> torch.Tensor:
        """What `AsDiscrete(argmax=True)` computes, but faster, and by the same code as a saved mask."""
        return self.decode(logits)[None]


class PartialHead(Head):
    """`labels.annotated`: in a case that doesn't annotate a class, "background" means background or that class.

    So the loss sees the sum of their probabilities as background (the marginal loss), and the network is free to
    predict the class there. Prediction is the same as with the usual head.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.train_on != "classes":
            raise ConfigError(f"labels.annotated works with train_on: classes, not {config.train_on}. Remove one.")
        self._masks: dict[tuple[str, torch.device], torch.Tensor] = {}

    def loss_inputs(
        self,
        logits: torch.Tensor,
        label: torch.Tensor,
        cases: Sequence[str],
    ) -> tuple[torch.Tensor, torch.Tensor]:
        masks = [self._is_annotated(case, logits.device) for case in cases]
        is_structure = torch.stack(masks)[:, 1:, None, None, None]
        background = logits[:, :1]
        foreground = logits[:, 1:]

        not_annotated = foreground.masked_fill(is_structure, -torch.inf)
        merged_background = torch.cat([background, not_annotated], dim=1).logsumexp(1, keepdim=True)
        # The merged classes get a probability of 0, which also takes them out of the Dice term.
        structures = torch.where(is_structure, foreground, merged_background.detach() - LARGE_LOGIT)
        return torch.cat([merged_background, structures], dim=1), self._merged_label(label, masks)

    def overlap(self, logits: torch.Tensor, label: torch.Tensor, case: str = "") -> torch.Tensor:
        """A class that the case doesn't annotate has no counts, and so isn't scored."""
        counts = super().overlap(logits, label, case)
        return counts * self._is_annotated(case, counts.device)[1:, None]

    @staticmethod
    def _merged_label(label: torch.Tensor, masks: list[torch.Tensor]) -> torch.Tensor:
        """Stray voxels of a class that their case doesn't annotate belong to the merged background too."""
        is_known = torch.stack([mask[patch.clamp(min=0)] for mask, patch in zip(masks, label, strict=True)])
        return label * is_known

    def _is_annotated(self, case: str, device: torch.device) -> torch.Tensor:
        """True for each class that the case annotates."""
        if (case, device) not in self._masks:
            mask = torch.zeros(self.num_classes, dtype=torch.bool, device=device)
            for number in annotated_classes(self.config, case):
                mask[number].fill_(True)  # a copy from the CPU would wait for the GPU
            self._masks[case, device] = mask
        return self._masks[case, device]


class RegionHead(Head):
    """`train_on: regions`: one sigmoid output for each region, as BraTS and KiTS are trained. Regions may overlap.

    Each class belongs to some of the regions. A voxel gets the class whose regions best match the outputs, so the
    order of the regions doesn't matter.
    """

    loss_settings: ClassVar[dict[str, Any]] = {
        "to_onehot_y": False,
        "softmax": False,
        "use_softmax": False,
        "sigmoid": True,
        "include_background": True,  # or the loss would drop the first region
    }
    torch_loss = torch.nn.BCEWithLogitsLoss
    meaning = "with train_on: regions, each region has a sigmoid of its own"
    leaves_out_ignored_voxels = True
    memberships: torch.Tensor  # (class, region): 1 where the region holds the class

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.channel_names = list(config.regions)
        self.register_buffer("memberships", torch.tensor(region_memberships(config)).float(), persistent=False)

    def channel_ids(self, key: str, names: Sequence[int | str]) -> list[int]:
        known = [name.casefold() for name in self.channel_names]
        for name in names:
            if str(name).casefold() not in known:
                hint = did_you_mean(name, self.channel_names)
                raise ConfigError(f"{key}: there is no region {name}; they are {listed(self.channel_names)}.{hint}")
        return [known.index(str(name).casefold()) for name in names]

    def loss_inputs(
        self,
        logits: torch.Tensor,
        label: torch.Tensor,
        cases: Sequence[str],
    ) -> tuple[torch.Tensor, torch.Tensor]:
        is_ignored = label == IGNORED
        target = self.memberships[label[:, 0].clamp(min=0)].movedim(-1, 1)
        return logits.masked_fill(is_ignored, IGNORED_LOGIT), target.masked_fill(is_ignored, 0)

    def class_logits(self, logits: torch.Tensor) -> torch.Tensor:
        # Up to a constant, a class's log-likelihood is the sum of the logits of the regions that hold it.
        return torch.tensordot(self.memberships.to(logits), logits, dims=1)

    def background_logits(self) -> torch.Tensor:
        return LARGE_LOGIT * (2 * self.memberships[0].cpu() - 1)

    def probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.sigmoid()

    def class_probabilities(self, probabilities: torch.Tensor) -> torch.Tensor:
        return self.class_logits(probabilities.logit(eps=1e-7)).softmax(0)


HEADS = {"classes": Head, "regions": RegionHead}  # by `train_on`


def build_head(config: Config) -> Head:
    if config.labels.annotated:
        return PartialHead(config)
    return HEADS[config.train_on](config)
