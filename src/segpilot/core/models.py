"""Load a trained model from its checkpoint, which holds all the settings that prediction needs."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from segpilot.config import Config, load_config
from segpilot.config.loading import make_config
from segpilot.config.resolver import mirrored_axes
from segpilot.core.heads import Head, build_head
from segpilot.core.networks import build_network, to_device
from segpilot.core.preprocessing import preprocess_case
from segpilot.errors import ConfigError
from segpilot.fine_tuning.settings import with_patch_merging
from segpilot.fine_tuning.source import Pretrained
from segpilot.formats.label_map import LabelMap
from segpilot.inference import probe
from segpilot.inference.engines import load_on_openvino
from segpilot.inference.trust import refuse_imports
from segpilot.preflight.fingerprint import Fingerprint
from segpilot.runtime.checkpoints import Checkpoint, read_checkpoint
from segpilot.runtime.devices import Runtime
from segpilot.runtime.postprocessing import keep_rules, size_limits
from segpilot.runtime.weights import load_exactly

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    """A network with all that it takes to predict with it.

    Args:
        config: The complete config that it was trained with.
        network: It is in evaluation mode, and on the runtime's device.
        runtime: The device and the precision.
        source_values: The value that masks hold for each class.
        channel_names: The words that marked each channel's file in training.
        fingerprint: Statistics of the training scans, to compare new scans with.
        path: The checkpoint that it came from.
        trained_on: The digests of the scans that it has seen, as in `Record.trained_on`.
        digest: A digest of its weights.
    """

    config: Config
    network: torch.nn.Module
    runtime: Runtime
    source_values: list[int]
    channel_names: Sequence[str] = ()
    fingerprint: Fingerprint | None = None
    path: Path | None = None
    trained_on: frozenset[str] = frozenset()
    digest: str = ""

    @cached_property
    def head(self) -> Head:
        return build_head(self.config).to(self.runtime.device)

    @property
    def mirror_axes(self) -> list[int]:
        """The axes that prediction flips each window along."""
        return mirrored_axes(self.config) if self.config.inference.mirror else []

    @property
    def name(self) -> str:
        """The name that messages use for this model."""
        return str(self.path or self.config.model.name)


def load_model(
    run: str | Path,
    config: str | Path | Config | None = None,
    overrides: Sequence[str] = (),
    trust_imports: bool = False,
) -> Model:
    """Load a checkpoint, ready to predict.

    Args:
        run: A run's folder, which stands for its last.pt, or a checkpoint.
        config: Describes a checkpoint that segpilot didn't write.
        overrides: Changes to the config, as "key=value".
        trust_imports: Lets a checkpoint import the network, the preprocessing and the predictor that it names.
    """
    if isinstance(overrides, str):
        overrides = [overrides]
    checkpoint = read_checkpoint(run)
    if checkpoint.is_ours or config is None:
        if config is not None:
            log.warning("%s carries its own config, which is used. --set changes it.", checkpoint.path)
        config = checkpoint.config(overrides)
        if not trust_imports:
            refuse_imports(checkpoint.path, config.plain())
    else:
        config = _describing_config(checkpoint, config, overrides)
    keep_rules(config)  # a wrong class name should fail before the network's work, not after it
    size_limits(config)
    if config.inference.mirror and not mirrored_axes(config):
        log.warning("inference.mirror has no effect, since training flips no axis.")

    with torch.random.fork_rng(devices=[]):  # the initial weights must not use up the caller's random numbers
        network = build_network(config).eval()
    load_exactly(network, checkpoint)
    is_torch = config.inference.engine == "torch"
    runtime = Runtime.choose(config if is_torch else config.model_copy(update={"device": "cpu"}))
    with runtime.explaining_failures():
        if is_torch:
            to_device(network, config, runtime.device)
        # Only an override skips the check. An acceptance that is stored in the checkpoint doesn't.
        if not any(probe.CODE in override for override in overrides):
            probe.check_probe(checkpoint, network, config, preprocess_case)
    if not is_torch:
        network, runtime = load_on_openvino(network, config, checkpoint.digest)
    return Model(
        config=config,
        network=network,
        runtime=runtime,
        source_values=checkpoint.source_values or LabelMap.of(config).source_values(),
        channel_names=checkpoint.channel_names,
        fingerprint=Fingerprint.from_json(checkpoint.fingerprint) if checkpoint.fingerprint else None,
        path=checkpoint.path,
        trained_on=checkpoint.trained_on,
        digest=checkpoint.digest,
    )


def _describing_config(checkpoint: Checkpoint, given: str | Path | Config, overrides: Sequence[str]) -> Config:
    if isinstance(given, Config):
        config = make_config(given.plain(), "config", overrides)
    else:
        config = load_config(given, overrides)
    if config.preprocess.spacing is None:
        raise ConfigError(f"preprocess.spacing: give the spacing that {checkpoint.path} was trained at.")
    return with_patch_merging(config, Pretrained(checkpoint))
