"""The config's `batch_augment`: augmentation of a whole batch, on the training device. See docs/augmentation.md."""

from segpilot.transforms.batch_augment.chain import BatchAugment
from segpilot.transforms.batch_augment.intensity import IntensityTransform
from segpilot.transforms.batch_augment.spatial import SpatialTransform

__all__ = ["BatchAugment", "IntensityTransform", "SpatialTransform"]
