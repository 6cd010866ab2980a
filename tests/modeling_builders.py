"""A config with named classes, and a small batch for it."""

import torch

from builders import TINY_UNETR, write_config
from segpilot.config import load_config

NAMES = ["background", "liver", "spleen"]
RANDOM = torch.Generator().manual_seed(0)
LOGITS, LABEL = torch.randn(2, 3, 6, 6, 6, generator=RANDOM), torch.randint(3, (2, 1, 6, 6, 6), generator=RANDOM)


def configured(**changes):
    return load_config(write_config(**{"model": TINY_UNETR, "class_names": NAMES} | changes))
