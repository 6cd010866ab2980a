"""Whether a saved run still means the same under today's config and data."""

import logging
from collections.abc import Iterator
from typing import Any

from segpilot.config import Config
from segpilot.config.loading import make_config
from segpilot.errors import ConfigError
from segpilot.modeling.checkpoints import Checkpoint
from segpilot.text import listed

_FIXED = (
    "num_classes",
    "patch_size",
    "model",
    "preprocess",
    "labels.map",
    "labels.others",
    "labels.ignore",
    "labels.structures",
    "data.modality",
    "data.images",
    "optimizer.name",
)
log = logging.getLogger(__name__)


def check_resumable(
    checkpoint: Checkpoint, config: Config, split: dict[str, list[str]], digests: dict[str, str]
) -> None:
    if not checkpoint.is_ours or "training" not in checkpoint.content:
        raise ConfigError(f"{checkpoint.path} holds no optimiser to resume. Start from it with train.weights.")
    before = make_config(checkpoint.content["config"], str(checkpoint.path))  # with keys added since
    changes = [
        f"{key}: was {old}, and is now {new}"
        for key, old, new in _changes(before.plain(), config.plain())
        if any(key == fixed or key.startswith(f"{fixed}.") for fixed in _FIXED)
    ]
    saved = checkpoint.content["training"]
    if seen := sorted(set(saved["split"]["training"]) & set(split["validation"])):
        changes.append(f"data: {listed(seen, 3)} would validate, but has been trained on")
    elif set(saved["split"]["validation"]) != set(split["validation"]):
        changes.append("data: other cases would validate, so the best score would not compare")
    if changes:
        advice = "Undo that, or start a new run_dir with train.weights set to this checkpoint."
        raise ConfigError("\n  ".join([f"{checkpoint.path} can't be resumed:", *changes, advice]))
    known = set(saved["digests"])
    if changed := [file for file, digest in digests.items() if digest not in known]:
        log.warning("New or changed since this run was saved: %s.", listed(changed, 3))


def _changes(old: dict[Any, Any], new: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    for key in old | new:
        if isinstance(old.get(key), dict) and isinstance(new.get(key), dict):
            yield from _changes(old[key], new[key], f"{prefix}{key}.")
        elif old.get(key) != new.get(key):
            yield f"{prefix}{key}", old.get(key), new.get(key)
