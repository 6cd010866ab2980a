"""MONAI dictionary transforms: the label check, preprocessing, the cache, patches and augmentation."""

from segpilot.transforms.check_labels import CheckLabelsd

__all__ = ["CheckLabelsd"]
