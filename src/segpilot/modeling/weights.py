"""A checkpoint's weights into a network: exactly, to predict, or as far as they fit, to fine-tune."""

import logging
import re

import torch

from segpilot.config import Config
from segpilot.config.networks import NETWORKS
from segpilot.config.resolver import known_network
from segpilot.errors import ConfigError
from segpilot.modeling.checkpoints import Checkpoint
from segpilot.modeling.networks import build_network
from segpilot.text import listed

# The published UNETR weights differ from today's class in these tensors, none of which is used.
_HARMLESS_EXTRA = re.compile(r"vit\.(patch_embedding\.)?cls_token|encoder[23]\.blocks\.\d\.1\.conv3\.conv\.weight")
_HARMLESS_MISSING = re.compile(r"vit\.blocks\.\d+\.norm_cross_attn\.(weight|bias)")
_LEAST_SHARE = 0.2
log = logging.getLogger(__name__)


def _differences(network: torch.nn.Module, checkpoint: Checkpoint) -> tuple[list[str], list[str], list[str]]:
    """The tensors that the checkpoint lacks, has in another shape, and has beyond the network's."""
    own, given = network.state_dict(), checkpoint.weights
    return (
        [name for name in own if name not in given and not _HARMLESS_MISSING.fullmatch(name)],
        [name for name in own if name in given and given[name].shape != own[name].shape],
        [name for name in given if name not in own and not _HARMLESS_EXTRA.fullmatch(name)],
    )


def load_exactly(network: torch.nn.Module, checkpoint: Checkpoint, config: Config) -> None:
    missing, reshaped, extra = _differences(network, checkpoint)
    own, given = network.state_dict(), checkpoint.weights
    shapes = [f"{name} ({list(given[name].shape)}, not {list(own[name].shape)})" for name in reshaped]
    kinds = {"lacks": missing, "has another shape for": shapes, "has no place for": extra}
    if faults := [f"{kind} {listed(names, 3)}" for kind, names in kinds.items() if names]:
        raise ConfigError(
            f"{checkpoint.path} doesn't fit the config's network: it {'; it '.join(faults)}. Make num_classes, "
            "data.modality, patch_size and model what it was trained with."
        )
    network.load_state_dict(given, strict=False)
    _warn_of_old_swin(checkpoint, config)


def load_to_fine_tune(network: torch.nn.Module, checkpoint: Checkpoint, config: Config) -> None:
    own, given = network.state_dict(), checkpoint.weights
    missing, reshaped, extra = _differences(network, checkpoint)
    heads = [name for name in _head_tensors(own, config) if name in given]
    loaded = {name: given[name] for name in own if name in given and name not in (*reshaped, *heads)}
    share = sum(tensor.numel() for tensor in loaded.values()) / sum(tensor.numel() for tensor in own.values())
    if share < _LEAST_SHARE:
        raise ConfigError(
            f"train.weights: only {share:.0%} of the network's weights are in {checkpoint.path}, which has "
            f"{listed(given, 3)}. Give model the name and sizes that it was trained with."
        )
    log.info("From %s: loaded %d tensors, %.1f%% of the weights.", checkpoint.path, len(loaded), 100 * share)
    heads = [name for name in heads if given[name].shape[1:] == own[name].shape[1:]]
    if heads:
        rows = _kept_rows(checkpoint, config, len(given[heads[0]]))
        for name in heads:
            loaded[name] = own[name].clone()
            loaded[name][list(rows)] = given[name][list(rows.values())].to(own[name])
        kept = listed(config.names[row] for row in rows) or "no class"
        log.info("The head for %d classes keeps the rows of %s.", config.num_classes, kept)
    afresh = [name for name in (*missing, *reshaped) if name not in loaded]
    for what, names in ("Starting afresh", afresh), ("Left out", extra):
        if names:
            log.info("%s: %s.", what, listed(names))
    network.load_state_dict(loaded, strict=False)
    _warn_of_old_swin(checkpoint, config)


def _head_tensors(own: dict[str, torch.Tensor], config: Config) -> list[str]:
    """Those with a row a class, found by building the network with one class more."""
    wider = build_network(config.model_copy(update={"num_classes": config.num_classes + 1})).state_dict()
    return [name for name, tensor in own.items() if tensor.ndim and len(wider[name]) == len(tensor) + 1]


def _kept_rows(checkpoint: Checkpoint, config: Config, old_count: int) -> dict[int, int]:
    """The old row of each new class. Without names, rows are kept only if the count is the same."""
    old_names = checkpoint.content["config"].get("class_names") if checkpoint.is_ours else None
    if not old_names or not config.class_names:
        return {row: row for row in range(old_count)} if old_count == config.num_classes else {}
    old_rows = {name.casefold(): row for row, name in enumerate(old_names)}
    return {row: old_rows[name.casefold()] for row, name in enumerate(config.names) if name.casefold() in old_rows}


def _warn_of_old_swin(checkpoint: Checkpoint, config: Config) -> None:
    if not checkpoint.is_ours and known_network(config) is NETWORKS["swinunetr"]:
        log.warning(
            "If %s is from before MONAI 1.5, it was trained with another PatchMerging: it loads, but predicts "
            "worse until it is fine-tuned.",
            checkpoint.path,
        )
