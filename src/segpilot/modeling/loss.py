"""The loss, built knowing the class count."""

from collections.abc import Sequence
from typing import Any

import monai.losses
import torch

from segpilot import components
from segpilot.config import Config
from segpilot.config.resolver import class_ids, resolve
from segpilot.errors import ConfigError
from segpilot.volumes.labels import IGNORED, LabelMap

_EXCLUSIVE_CLASSES = {"to_onehot_y": True, "softmax": True, "use_softmax": True, "sigmoid": False}


class SegmentationLoss(torch.nn.Module):
    """Hands `criterion` float32 logits with `num_classes` channels, and labels as (batch, 1, x, y, z)."""

    def __init__(self, criterion: Any, num_classes: int) -> None:
        super().__init__()
        self.criterion, self.num_classes = criterion, num_classes

    def forward(self, output: torch.Tensor | Sequence[torch.Tensor], label: torch.Tensor) -> torch.Tensor:
        """With deep supervision there are several outputs, and each counts half as much as the one before."""
        if isinstance(output, torch.Tensor):
            output = output.unbind(1) if output.ndim == 6 else [output]
        if output[0].shape != (len(label), self.num_classes, *label.shape[2:]):
            raise ConfigError(
                f"model: the network's output has the shape {list(output[0].shape)}, but num_classes is "
                f"{self.num_classes} and patch_size {list(label.shape[2:])}. It needs one channel a class."
            )
        losses = [self._one_output(logits, label) / 2**level for level, logits in enumerate(output)]
        return torch.stack(losses).sum() / (2 - 2 ** (1 - len(output)))

    def _one_output(self, logits: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        if logits.shape[2:] != label.shape[2:]:
            label = torch.nn.functional.interpolate(label.float(), logits.shape[2:], mode="nearest-exact")
        target = label[:, 0] if isinstance(self.criterion, torch.nn.CrossEntropyLoss) else label
        return self.criterion(logits.float(), target.long())


class IgnoringDiceCELoss(monai.losses.DiceCELoss):
    """DiceCELoss over the annotated voxels alone. A patch without any gives 0, where torch's mean is NaN."""

    def ce(self, input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        weight, smoothing, labels = (self.cross_entropy.weight, self.cross_entropy.label_smoothing, target[:, 0])
        total = torch.nn.functional.cross_entropy(
            input, labels, weight, ignore_index=IGNORED, reduction="sum", label_smoothing=smoothing
        )
        counted = (labels != IGNORED) * (1.0 if weight is None else weight[labels.clamp(min=0)])
        return total / counted.sum().clamp(min=1e-6) if self.cross_entropy.reduction == "mean" else total


def build_loss(config: Config) -> SegmentationLoss:
    factory = components.find("loss.name", config.loss.name, monai.losses, torch.nn.modules.loss)
    arguments, derived = config.loss.arguments, resolve(config).loss
    for name, value in _EXCLUSIVE_CLASSES.items():
        if arguments.get(name, value) != value:
            raise ConfigError(f"loss.{name}: each voxel has exactly one class, so this is {value}. Remove it.")
    dice_ce = factory is monai.losses.DiceCELoss
    if isinstance(arguments.get("weight"), dict | list):
        weight = _class_weights(config, arguments["weight"])
        # MONAI's losses want no weight for a background that they leave out; all but DiceCELoss.
        arguments["weight"] = weight if dice_ce or arguments.get("include_background", True) else weight[1:]
    offered = derived | _EXCLUSIVE_CLASSES
    ignores = LabelMap.of(config).ignores
    if ignores and dice_ce:
        criterion = components.build("loss", IgnoringDiceCELoss, arguments, offered)
        criterion.dice.ignore_index = IGNORED
    elif ignores and "ignore_index" not in components.parameters(factory):
        raise ConfigError(
            f"loss.name: some voxels are ignored, but {config.loss.name} takes no ignore_index. Use DiceCELoss, "
            "or a loss that does."
        )
    else:
        criterion = components.build(
            "loss", factory, arguments, offered | ({"ignore_index": IGNORED} if ignores else {})
        )
    return SegmentationLoss(criterion, **derived)


def _class_weights(config: Config, given: dict[Any, Any] | list[Any]) -> torch.Tensor:
    weights = given if isinstance(given, list) else [1.0] * config.num_classes
    if isinstance(given, dict):
        for number, weight in zip(class_ids(config, "loss.weight", list(given)), given.values(), strict=True):
            weights[number] = weight
    if len(weights) != config.num_classes or not all(isinstance(w, int | float) and w >= 0 for w in weights):
        raise ConfigError(f"loss.weight: needs a number of 0 or more for each of {config.num_classes} classes.")
    return torch.tensor(weights, dtype=torch.float32)
