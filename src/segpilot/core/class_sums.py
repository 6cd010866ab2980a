"""A batch's logits and labels, added up for each patch and class. The default loss needs nothing else."""

from typing import NamedTuple

import torch

from segpilot.formats.label_map import IGNORED
from segpilot.runtime.axis_order import MANY_CLASSES

LEAST_PROBABILITY = 1e-30  # keeps the logarithm finite
VOXEL_AXES = (2, 3, 4)


class ClassSums(NamedTuple):
    """Each has the shape (patch, class), and leaves out the ignored voxels."""

    true: torch.Tensor  # the voxels of the class
    true_in_middle: torch.Tensor  # those that lie away from the patch's edge
    predicted: torch.Tensor  # the class's probability, over all voxels
    overlap: torch.Tensor  # the class's probability, over its own voxels
    cross_entropy: torch.Tensor | None = None  # minus the log of that probability; only under a softmax


def class_sums(logits: torch.Tensor, label: torch.Tensor, squared: bool = False) -> ClassSums:
    """Under a softmax. The label has the shape (patch, 1, x, y, z). `squared` squares the terms of `predicted`."""
    num_classes = logits.shape[1]
    label = label.long()
    is_annotated = (label != IGNORED).float()

    class_axis, voxel_axes = (4, (1, 2, 3)) if num_classes >= MANY_CLASSES else (1, VOXEL_AXES)
    probabilities = logits.movedim(1, class_axis).softmax(class_axis)
    of_true_class = probabilities.gather(class_axis, label.clamp(min=0).movedim(1, class_axis)).movedim(class_axis, 1)
    if squared:
        probabilities = probabilities.square()
    if not label.is_cpu or not is_annotated.all():  # to ask a GPU would take longer than to multiply
        probabilities = probabilities * is_annotated.movedim(1, class_axis)

    return ClassSums(
        true=sum_by_class(is_annotated, label, num_classes),
        true_in_middle=sum_by_class(_middle(is_annotated), _middle(label), num_classes),
        predicted=probabilities.sum(voxel_axes),
        overlap=sum_by_class(is_annotated * of_true_class, label, num_classes),
        cross_entropy=sum_by_class(is_annotated * -(of_true_class + LEAST_PROBABILITY).log(), label, num_classes),
    )


def region_sums(logits: torch.Tensor, target: torch.Tensor, squared: bool = False) -> ClassSums:
    """Under a sigmoid for each region. The target has the logits' shape, and is 1 inside a region."""
    probabilities = logits.sigmoid()
    return ClassSums(
        true=target.sum(VOXEL_AXES),
        true_in_middle=_middle(target).sum(VOXEL_AXES),
        predicted=(probabilities.square() if squared else probabilities).sum(VOXEL_AXES),
        overlap=(target * probabilities).sum(VOXEL_AXES),
    )


def sum_by_class(values: torch.Tensor, label: torch.Tensor, num_classes: int) -> torch.Tensor:
    """From two tensors of (patch, 1, x, y, z) to (patch, class). The values of ignored voxels must be 0."""
    # Each plane has sums of its own. One sum over millions of voxels would round badly, and be slow on a GPU.
    values = values[:, 0].flatten(2)
    classes = label[:, 0].flatten(2).clamp(min=0)
    return values.new_zeros(*values.shape[:2], num_classes).scatter_add(2, classes, values).sum(1)


def _middle(patches: torch.Tensor) -> torch.Tensor:
    x, y, z = (slice(side // 6, side - side // 6) for side in patches.shape[2:])
    return patches[..., x, y, z]
