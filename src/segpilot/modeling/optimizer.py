"""The optimiser and its learning-rate schedule."""

import math

import monai.optimizers
import torch

from segpilot import components
from segpilot.config import Config
from segpilot.config.schema import Train


def build_optimizer(config: Config, network: torch.nn.Module) -> torch.optim.Optimizer:
    factory = components.find("optimizer.name", config.optimizer.name, torch.optim, monai.optimizers)
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    offered: dict[str, object] = {"params": weights}
    if factory in (torch.optim.AdamW, torch.optim.Adam) and "foreach" not in config.optimizer.arguments:
        offered["fused"] = weights[0].device.type in ("cpu", "cuda")
    optimizer = components.build("optimizer", factory, config.optimizer.arguments, offered)
    for group in optimizer.param_groups:
        group["initial_lr"] = group["lr"]
    return optimizer


def schedule(train: Train, done: float) -> float:
    """The learning rate's factor when the share `done` of the run, in steps or in time, has passed."""
    if done < train.warmup:
        return done / train.warmup
    if train.schedule == "constant":
        return 1.0
    return (1 + math.cos(math.pi * (min(done, 1) - train.warmup) / (1 - train.warmup))) / 2
