"""A trained model, from nothing but its checkpoint."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import monai.transforms
import torch

from segpilot import components
from segpilot.config import Config
from segpilot.config.loading import make_config
from segpilot.config.resolver import mirrored_axes
from segpilot.errors import ConfigError
from segpilot.modeling.checkpoints import Checkpoint, read_checkpoint
from segpilot.modeling.devices import Runtime
from segpilot.modeling.networks import build_network, place
from segpilot.modeling.weights import load_exactly
from segpilot.text import listed
from segpilot.volumes.labels import LabelMap

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    config: Config
    network: torch.nn.Module
    runtime: Runtime
    source_values: list[int]  # what its masks hold for each class
    field_of_view: list[list[float]] | None = None  # the smallest and the largest in training, in mm
    channel_names: Sequence[str] = ()  # the words that marked each channel's file in training


def load_model(run: str, config: Config | None = None, overrides: Sequence[str] = (), trusted: bool = False) -> Model:
    """`config` is for a checkpoint that isn't ours. `trusted` lets ours import the code that it names."""
    checkpoint = read_checkpoint(run)
    if checkpoint.is_ours or config is None:
        if config:
            log.warning("%s carries its own config, which is used. --set changes it.", checkpoint.path)
        config = stored_config(checkpoint, overrides)
        if not trusted:
            _refuse_foreign_code(checkpoint, config)
    elif config.preprocess.spacing is None:
        raise ConfigError(f"preprocess.spacing: give the spacing that {checkpoint.path} was trained at.")
    if config.inference.mirror and not mirrored_axes(config):
        log.warning("inference.mirror has no effect, since augment flips no axis.")
    runtime, network = Runtime.choose(config), build_network(config)
    load_exactly(network, checkpoint, config)
    stored = checkpoint.content if checkpoint.is_ours else {}
    values = stored.get("source_values") or LabelMap.of(config).source_values()
    place(network.eval(), config, runtime.device)
    return Model(config, network, runtime, values, stored.get("field_of_view"), stored.get("channel_names", ()))


def stored_config(checkpoint: Checkpoint, overrides: Sequence[str] = ()) -> Config:
    """Without what was only true of the machine that trained it."""
    if not checkpoint.is_ours:
        raise ConfigError(f"{checkpoint.path} was not written by segpilot. Describe it with --config.")
    content = {key: value for key, value in checkpoint.content["config"].items() if key not in ("device", "cache_dir")}
    if content.get("precision") == "fp16":
        del content["precision"]
    return make_config(content, str(checkpoint.path), overrides)


def _refuse_foreign_code(checkpoint: Checkpoint, config: Config) -> None:
    named = [config.model.name] if components.is_import_path(config.model.name) else []
    for entry in config.preprocess.extra:
        # MONAI's other transforms can write files, or import what their arguments name.
        harmless = ("monai.transforms.intensity", "monai.transforms.post")
        if components.is_import_path(entry.name) or not components.find(
            "preprocess.extra", entry.name, monai.transforms
        ).__module__.startswith(harmless):
            named.append(entry.name)
    if named:
        raise ConfigError(f"{checkpoint.path} would run {listed(named)}. If you trust it, add --trust-imports.")


def check_ensemble(models: Sequence[Model], runs: Sequence[str]) -> None:
    for model, run in zip(models, runs, strict=True):
        for what, ours, theirs in (
            ("classes", models[0].config.names, model.config.names),
            ("channels", *([name.upper() for name in m.config.data.modality] for m in (models[0], model))),
            ("label values", _meanings(models[0], models[0]), _meanings(model, models[0])),
        ):
            if ours != theirs:
                raise ConfigError(f"Can't average: the {what} of {runs[0]} are {ours}, and those of {run} {theirs}.")


def _meanings(model: Model, first: Model) -> dict[int, int | None]:
    label_map = LabelMap.of(model.config)
    return {value: label_map.class_of(value) for value in first.source_values}
