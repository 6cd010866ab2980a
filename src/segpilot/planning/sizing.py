"""Network width, patch and batch, for a memory budget and, if given, a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from segpilot.config import Config
from segpilot.config.resolver import nearest_patch, resolve
from segpilot.config.schema import DEFAULT_STEPS, Component
from segpilot.config.yaml_text import Entry
from segpilot.errors import ConfigError
from segpilot.volumes.grid import format_shape

LEAST_STEPS = 2000  # with fewer, a smaller network that gets more steps does better
BATCH_SIZE = 2  # memory is better spent on the patch


@dataclass(frozen=True)
class Size:
    arguments: dict[str, Any]
    bytes_per_voxel: int  # of a patch: the activations that fp32 saves for the backward pass, and a third more
    fixed_gb: float  # weights, optimiser and workspace
    lr: float


def _dynunet(width: int) -> dict[str, Any]:
    return {"filters": [min(width * 2**level, 320) for level in range(6)], "res_block": True}


def _unetr(features: int, hidden: int, mlp: int, heads: int) -> dict[str, Any]:
    sizes = {"feature_size": features, "hidden_size": hidden, "mlp_dim": mlp, "num_heads": heads}
    return sizes | {"proj_type": "perceptron"}


SIZES = {  # small, medium and full
    "unetr": (
        Size(_unetr(8, 96, 192, 4), 700, 1.0, 3e-3),
        Size(_unetr(16, 96, 192, 4), 1400, 1.0, 3e-3),
        Size(_unetr(16, 768, 3072, 12), 1500, 2.5, 1e-4),
    ),
    "swinunetr": (
        Size({"feature_size": 12}, 4000, 1.0, 1e-3),
        Size({"feature_size": 24}, 5000, 1.3, 5e-4),
        Size({"feature_size": 48}, 7000, 2.0, 2e-4),
    ),
    "dynunet": (
        Size(_dynunet(8), 700, 1.0, 3e-3),
        Size(_dynunet(16), 1300, 1.2, 3e-3),
        Size(_dynunet(32), 2500, 1.5, 1e-3),
    ),
    "segresnet": (
        Size({"init_filters": 8}, 700, 1.0, 3e-3),
        Size({"init_filters": 16}, 1300, 1.1, 2e-3),
        Size({"init_filters": 32}, 2500, 1.3, 1e-3),
    ),
}
_LADDER = ((0, 32**3), (1, 40**3), (1, 64**3), (1, 96**3), (2, 128**3))  # a size, and its patch's voxels at most


def choose(
    config: Config, shape: Sequence[float], memory_gb: float, seconds_per_step: Callable[[Config], float]
) -> dict[str, Entry]:
    """The largest that fits in memory and, with train.max_minutes, gets enough steps. `shape` is a usual scan's."""
    minutes = config.train.max_minutes
    chosen: tuple[Config, Size, float] | None = None
    for index, most_voxels in _LADDER:
        size = SIZES[config.model.name][index]
        candidate = _fitted(config, size, shape, most_voxels, memory_gb)
        if candidate is None or (chosen and candidate == chosen[0]):
            continue
        steps = 60 * minutes / seconds_per_step(candidate) if minutes else DEFAULT_STEPS
        if steps >= LEAST_STEPS or (steps and not chosen):
            chosen = candidate, size, steps
        if steps < LEAST_STEPS:
            break
    if chosen is None:
        raise ConfigError(f"--memory: {config.model.name} doesn't fit in {memory_gb:g} GB, or on this machine.")
    config, size, steps = chosen
    in_time = f" and gets about {steps:,.0f} steps in {minutes:g} minutes here" if minutes else ""
    model = config.model.model_dump()
    if "filters" in model:
        model["filters"] = model["filters"][: len(resolve(config).network["strides"])]
    return {
        "patch_size": Entry(
            [*config.patch_size], f"As much of a usual scan ({format_shape(shape)} voxels) as there is room for."
        ),
        "model": Entry(model, f"The largest that fits in {memory_gb:g} GB{in_time}."),
        "optimizer": Entry({"name": "AdamW", "lr": size.lr, "weight_decay": 0.01}, "A rate for this width."),
        "train.batch_size": Entry(BATCH_SIZE, "Memory is better spent on a larger patch than on a larger batch."),
    }


def _fitted(config: Config, size: Size, shape: Sequence[float], most_voxels: float, memory_gb: float) -> Config | None:
    model, train = Component(name=config.model.name, **size.arguments), config.train
    config = config.model_copy(update={"model": model, "train": train.model_copy(update={"batch_size": BATCH_SIZE})})
    per_voxel = BATCH_SIZE * (size.bytes_per_voxel + 30 * config.num_classes)  # the loss holds several copies
    in_memory = (memory_gb - size.fixed_gb) * 1e9 / per_voxel
    wanted, spacing = np.array(shape, float), np.array(config.preprocess.spacing)
    while math.prod(patch := nearest_patch(config, wanted.tolist())) > min(most_voxels, in_memory) and wanted.max() > 8:
        wanted[np.argmax(wanted * spacing * (wanted > 8))] *= 0.97  # towards a cube in millimetres
    return config.model_copy(update={"patch_size": patch}) if math.prod(patch) <= in_memory else None
