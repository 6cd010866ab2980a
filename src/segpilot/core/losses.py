"""The default loss, and the code that builds any loss of a config with the class count and the head's settings."""

import sys
from collections.abc import Sequence
from typing import Any

import monai.losses
import torch
from monai.losses import DiceCELoss, DiceLoss
from torch.nn import functional

from segpilot import components
from segpilot.config import Config
from segpilot.config.resolver import resolve
from segpilot.core.class_sums import ClassSums, class_sums, region_sums, sum_by_class
from segpilot.core.heads import IGNORED_LOGIT, Head, build_head
from segpilot.errors import ConfigError
from segpilot.formats.label_map import IGNORED, LabelMap
from segpilot.training.between_voxels import between_voxels
from segpilot.training.loss_arguments import check_arrival, is_dice_ce, loss_arguments


class MaskedDiceCELoss(DiceCELoss):
    """MONAI's DiceCELoss, with what it lacks: ignored voxels, and a binary cross-entropy for several sigmoids."""

    dice: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sigmoid = self.dice.sigmoid
        if not self.sigmoid:
            self.dice.ignore_index = IGNORED
        if self.dice.class_weight is not None and self.dice.class_weight.numel() > 1 and self.dice.reduction == "mean":
            self.dice = WeightedDice(self.dice)

    def voxel_weights(self, target: torch.Tensor, is_annotated: torch.Tensor) -> torch.Tensor:
        """How much each voxel counts in the cross-entropy."""
        return is_annotated.float()

    def ce(self, input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        if self.sigmoid:
            return self.bce(input, target)
        target = target.long()
        class_weights = self.cross_entropy.weight
        smoothing = self.cross_entropy.label_smoothing
        losses = functional.cross_entropy(
            input, target[:, 0], class_weights, ignore_index=IGNORED, reduction="none", label_smoothing=smoothing
        )
        weights = self.voxel_weights(target, target != IGNORED)
        counted = weights if class_weights is None else weights * class_weights[target.clamp(min=0)]
        return self._reduced(losses[:, None] * weights, counted)

    def bce(self, input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        region_weights = self.cross_entropy.weight
        if region_weights is not None:
            region_weights = region_weights.reshape(-1, 1, 1, 1)
        losses = functional.binary_cross_entropy_with_logits(input, target, region_weights, reduction="none")
        weights = self.voxel_weights(target, input != IGNORED_LOGIT)
        return self._reduced(losses * weights, weights)

    def _reduced(self, losses: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if self.cross_entropy.reduction == "sum":
            return losses.sum()
        return losses.sum() / weights.sum().clamp(min=1e-6)  # a wholly ignored batch gives 0, and not NaN


class BalancedDiceCELoss(MaskedDiceCELoss):
    """The default loss: Dice, and a cross-entropy in which the voxels of a small class count for more.

    With plain cross-entropy, the probability of a small class can fall to 0 early. Dice then gives it no gradient,
    and it is never found. So small classes weigh more, and a class that is missed costs extra. Both make structures
    too large, so they fade over the run. Meanwhile the cost of false positives rises, for the classes that have one.

    Args:
        num_classes: The background included.
        balance: When the run starts, a voxel's weight is (its class's voxels in the batch) ** -balance.
        lambda_missed: The weight of the cost of missed classes when the run starts.
        lambda_false: The weight of the cost of false positives when the run ends, for each output channel.
        fade: The share of the run over which these three change from their first values to their last.
        kwargs: The arguments of MONAI's DiceCELoss.
    """

    LEAST_VOXELS = 50  # added to each count, so that a sliver at a patch's edge doesn't rule the batch
    LEAST_RECALL = 0.2  # below it, a class counts as missed
    lambda_false: torch.Tensor

    def __init__(
        self,
        num_classes: int,
        balance: float = 0.5,
        lambda_missed: float = 1.0,
        include_background: bool = False,
        batch: bool = True,
        lambda_false: torch.Tensor | float = 0.0,
        fade: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(include_background=include_background, batch=batch, **kwargs)
        self.num_classes = num_classes
        self.balance = balance
        self.lambda_missed = lambda_missed
        self.fade = fade
        self.register_buffer("lambda_false", torch.as_tensor(lambda_false), persistent=False)
        # Scales the class weights and the cost of missed classes. SegmentationLoss lowers it from 1 to 0.
        self.strength = 1.0

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """Every term follows from a few sums for each patch and class, so the label needs no one-hot copy."""
        settings = getattr(self.dice, "dice", self.dice)  # MONAI's DiceLoss, which holds its arguments
        add_up = region_sums if self.sigmoid else class_sums
        sums = add_up(input, target, squared=settings.squared_pred)

        if sums.cross_entropy is None or self.cross_entropy.label_smoothing:
            cross_entropy = self.ce(input, target)
        else:
            weights = self._size_weights(sums.true.sum(0)) * self._class_weights
            cross_entropy = self._reduced(weights * sums.cross_entropy, weights * sums.true)
        loss = self.lambda_dice * self.dice_loss(sums, settings) + self.lambda_ce * cross_entropy
        loss = loss + self.strength * self.lambda_missed * self.cost_of_missed_classes(sums)
        return loss + (1 - self.strength) * self.cost_of_false_positives(sums)

    def dice_loss(self, sums: ClassSums, settings: DiceLoss) -> torch.Tensor:
        overlap = sums.overlap
        total = sums.predicted + sums.true
        if settings.batch:
            overlap, total = overlap.sum(0), total.sum(0)
        if settings.jaccard:
            total = 2 * (total - overlap)
        losses = 1 - (2 * overlap + settings.smooth_nr) / (total + settings.smooth_dr)
        first = 0 if settings.include_background else 1
        losses = (losses * self._class_weights)[..., first:]
        return losses.sum() if settings.reduction == "sum" else losses.mean()

    def cost_of_missed_classes(self, sums: ClassSums) -> torch.Tensor:
        """Minus the log of a class's soft recall, while that is low. Unlike Dice's, its gradient doesn't vanish."""
        recall = (sums.overlap.sum(0) + 1e-20) / sums.true.sum(0).clamp(min=1)
        # What only reaches into a patch's edge can't be recognised, and forcing it would make it too large.
        is_in_view = sums.true_in_middle.sum(0) > 0
        costs = is_in_view * (-(recall / self.LEAST_RECALL).log()).relu()
        return self._mean_of_structures(costs)

    def cost_of_false_positives(self, sums: ClassSums) -> torch.Tensor:
        """The log of how much a patch predicts of a class that it doesn't hold. Dice hardly notices a small speck."""
        costs = self.lambda_false * (sums.true == 0) * sums.predicted.log1p()
        return self._mean_of_structures(costs)

    def voxel_weights(self, target: torch.Tensor, is_annotated: torch.Tensor) -> torch.Tensor:
        if self.sigmoid:  # each region has two classes: inside and outside
            inside = target.sum((0, 2, 3, 4), keepdim=True)
            outside = is_annotated.sum((0, 2, 3, 4), keepdim=True) - inside
            return is_annotated * self._size_weights(torch.where(target > 0, inside, outside))
        class_sizes = sum_by_class(is_annotated.float(), target, self.num_classes).sum(0)
        return is_annotated * self._size_weights(class_sizes)[target.clamp(min=0)]

    def _size_weights(self, voxels: torch.Tensor) -> torch.Tensor:
        return (voxels + self.LEAST_VOXELS) ** -(self.balance * self.strength)

    @property
    def _class_weights(self) -> torch.Tensor | float:
        """The config's `loss.weight`."""
        return 1.0 if self.cross_entropy.weight is None else self.cross_entropy.weight

    def _mean_of_structures(self, costs: torch.Tensor) -> torch.Tensor:
        first = 0 if self.sigmoid else 1  # no region is the background
        return (costs * self._class_weights)[..., first:].mean()


class WeightedDice(torch.nn.Module):
    """DiceLoss with class weights. MONAI's checks them at every call, which makes each step wait for the GPU."""

    weight: torch.Tensor

    def __init__(self, dice: DiceLoss) -> None:
        super().__init__()
        self.register_buffer("weight", dice.class_weight)
        dice.class_weight = None
        dice.reduction = "none"
        self.dice = dice

    def forward(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        by_class = self.dice(logits, target).flatten(-4)  # from (..., class, 1, 1, 1)
        return (by_class * self.weight).mean()


class SegmentationLoss(torch.nn.Module):
    """Hands `criterion` float32 logits and the head's target, for each output of the network."""

    def __init__(self, criterion: Any, head: Head, num_classes: int, interpolated_axes: Sequence[int] = ()) -> None:
        super().__init__()
        self.criterion = criterion
        self.head = head
        self.num_classes = num_classes
        self.interpolated_axes = interpolated_axes

    def forward(
        self,
        output: torch.Tensor | Sequence[torch.Tensor],
        label: torch.Tensor,
        cases: Sequence[str] = (),
        progress: float = 0.0,
    ) -> torch.Tensor:
        """With deep supervision there are several outputs, and each counts half as much as the one before."""
        for term in self.modules():
            if isinstance(term, BalancedDiceCELoss):
                term.strength = 1 - progress / term.fade if progress < term.fade else 0.0
        finest, *coarser = self._levels(output, label)
        levels = [between_voxels(finest, self.interpolated_axes, progress), *coarser]  # train.interpolate_logits
        losses = [self._loss_of(logits, label, cases) / 2**level for level, logits in enumerate(levels)]
        sum_of_weights = 2 - 2 ** (1 - len(levels))
        return torch.stack(losses).sum() / sum_of_weights

    def _levels(self, output: Any, label: torch.Tensor) -> Sequence[torch.Tensor]:
        """The network's outputs, with the full resolution first."""
        if isinstance(output, torch.Tensor):
            is_stacked = output.ndim == label.ndim + 1  # as DynUNet returns its levels
            output = output.unbind(1) if is_stacked else [output]
        if not isinstance(output, list | tuple) or not output or not isinstance(output[0], torch.Tensor):
            raise ConfigError(
                f"model: the network returns a {type(output).__name__}. Return logits, or a list of them."
            )

        expected = [len(label), self.head.channels, *label.shape[2:]]
        if list(output[0].shape) != expected:
            raise ConfigError(
                f"model: the network's output has the shape {list(output[0].shape)}, but num_classes is "
                f"{self.num_classes} and patch_size is {expected[2:]}, which needs {expected}. Let the network "
                "take out_channels, and use it for its last layer."
            )
        return output

    def _loss_of(self, logits: torch.Tensor, label: torch.Tensor, cases: Sequence[str]) -> Any:
        if logits.shape[2:] != label.shape[2:]:
            label = functional.interpolate(label.float(), logits.shape[2:], mode="nearest-exact")
        logits, target = self.head.loss_inputs(logits.float(), label.long(), cases)
        if isinstance(self.criterion, torch.nn.CrossEntropyLoss):
            target = target[:, 0]
        return self.criterion(logits, target)


def build_loss(config: Config, head: Head | None = None) -> SegmentationLoss:
    head = head or build_head(config)
    criterion = construct_criterion(config, head).instance
    return SegmentationLoss(criterion, head, interpolated_axes=config.train.interpolate_logits, **resolve(config).loss)


def construct_criterion(config: Config, head: Head) -> components.Built:
    """The user's loss as its class builds it, once the derived values are known to have arrived."""
    factory = components.find("loss.name", config.loss.name, monai.losses, sys.modules[__name__], torch.nn.modules.loss)
    if factory.__module__.startswith("torch.nn") and factory is not head.torch_loss:
        raise ConfigError(
            f"loss.name: {config.loss.name} doesn't fit, since {head.meaning}. Of torch's losses, "
            f"{head.torch_loss.__name__} does, and so do MONAI's, such as DiceCELoss."
        )
    arguments = loss_arguments(config, factory, head)
    derived = resolve(config).loss | head.loss_settings

    must_ignore = LabelMap.of(config).ignores and not head.leaves_out_ignored_voxels
    if is_dice_ce(factory):
        if must_ignore or head.loss_settings["sigmoid"] or "weight" in arguments:
            factory = _on_masked_base(factory)
    elif must_ignore:
        if "ignore_index" not in components.parameters(factory):
            raise ConfigError(
                f"loss.name: some voxels are ignored, but {config.loss.name} takes no ignore_index. Use DiceCELoss, "
                "or a loss that does."
            )
        derived["ignore_index"] = IGNORED

    built = components.construct("loss", factory, arguments, derived)
    if not callable(built.instance):
        raise ConfigError(f"loss.name: {config.loss.name} gives a {type(built.instance).__name__}, which is no loss.")
    check_arrival(built, derived, config)
    return built


def _on_masked_base(loss_class: type) -> type:
    """DiceCELoss or a user's subclass of it, as if it had been derived from MaskedDiceCELoss."""
    if issubclass(loss_class, MaskedDiceCELoss):
        return loss_class
    if loss_class is DiceCELoss:
        return MaskedDiceCELoss
    return type(loss_class.__name__, (loss_class, MaskedDiceCELoss), {})
