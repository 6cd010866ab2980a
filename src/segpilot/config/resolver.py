"""The one place that sends num_classes, patch_size and the channel count to all that needs them."""

import fnmatch
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segpilot.config.networks import NETWORKS, Network, Triple, dynunet_shape
from segpilot.config.schema import DEFAULT_STEPS, Component, Config
from segpilot.config.values import COLOUR, VALUE_RANGE, colour_value
from segpilot.errors import ConfigError
from segpilot.text import did_you_mean, listed

# Each derived argument, and the key that it comes from.
SOURCE_OF = {
    "out_channels": "num_classes",
    "to_onehot": "num_classes",
    "num_classes": "num_classes",
    "n_classes": "num_classes",
    "in_channels": "data.modality",
    "img_size": "patch_size",
    "roi_size": "patch_size",
}


@dataclass(frozen=True)
class Resolved:
    """The derived arguments, by what receives them."""

    network: dict[str, Any]
    loss: dict[str, Any]
    post_prediction: dict[str, Any]
    post_label: dict[str, Any]
    check_labels: dict[str, Any]
    crop: dict[str, Any]
    sliding_window: dict[str, Any]


@dataclass(frozen=True)
class Derived:
    """One derived argument, on its way from a key of the config to what receives it."""

    source: str
    name: str
    value: Any
    receiver: str


def resolve(config: Config) -> Resolved:
    num_classes = config.num_classes
    return Resolved(
        network=_network_arguments(config),
        loss={"num_classes": num_classes},
        post_prediction={"to_onehot": num_classes},
        post_label={"to_onehot": num_classes},
        check_labels={"num_classes": num_classes},
        crop={"patch_size": config.patch_size},
        sliding_window={"roi_size": window_size(config)},
    )


def window_size(config: Config) -> Triple:
    """What the network sees at a time in validation and prediction."""
    return config.inference.window_size or config.patch_size


def _network_arguments(config: Config) -> dict[str, Any]:
    out_channels = output_channels(config)
    arguments: dict[str, Any] = {
        "spatial_dims": 3,
        "in_channels": len(config.data.modality),
        "out_channels": out_channels,
    }
    known = known_network(config)
    if known is None:  # any other class gets those of these that it takes
        return arguments | {"img_size": config.patch_size, "num_classes": out_channels, "n_classes": out_channels}
    if known.takes_patch:
        arguments["img_size"] = config.patch_size
    spacing = config.preprocess.spacing  # None until the preflight has measured it
    if known is NETWORKS["dynunet"] and (spacing or "strides" in config.model.arguments):
        arguments |= dynunet_shape(config.patch_size, spacing or (1, 1, 1), config.model.arguments)
    return arguments


def derived_values(config: Config, **arrived: dict[str, Any]) -> list[Derived]:
    """Where each fact goes, for `train --dry-run`. `arrived` replaces fields of `Resolved` by what was really taken."""
    resolved = replace(resolve(config), **arrived)
    receivers = {
        f"model ({config.model.name})": resolved.network,
        f"loss ({config.loss.name})": resolved.loss,
        "AsDiscrete for predictions": resolved.post_prediction,
        "AsDiscrete for labels": resolved.post_label,
        "CheckLabelsd": resolved.check_labels,
        "the training crop": resolved.crop,
        "the sliding window": resolved.sliding_window,
    }
    sources = SOURCE_OF | {"patch_size": "patch_size", "strides": "patch_size and preprocess.spacing"}
    sources |= dict.fromkeys(["softmax", "use_softmax", "sigmoid", "to_onehot_y"], "train_on")
    sources["ignore_index"] = "labels.ignore"
    if config.inference.window_size:
        sources["roi_size"] = "inference.window_size"
    if config.train_on == "regions":
        sources["out_channels"] = "regions"

    values = []
    for receiver, arguments in receivers.items():
        for name, value in arguments.items():
            if name in sources:
                values.append(Derived(sources[name], name, value, receiver))
    return sorted(values, key=lambda derived: derived.source)


def output_channels(config: Config) -> int:
    if config.train_on == "regions":
        return len(config.regions)
    return config.num_classes


def region_memberships(config: Config) -> list[list[bool]]:
    """For each class, whether each region holds it. Refused unless that tells all classes apart."""
    if not config.regions:
        raise ConfigError("train_on: regions needs `regions`, as in regions: {whole: [1, 2], core: [2]}.")
    regions = [class_ids(config, f"regions.{name}", members) for name, members in config.regions.items()]
    memberships: list[list[bool]] = []
    for number, name in enumerate(config.names):
        row = [number in region for region in regions]
        if row in memberships:
            twin = config.names[memberships.index(row)]
            raise ConfigError(
                f"regions: {twin} and {name} belong to the same regions, so with train_on: regions the network "
                f"can't tell them apart. Add a region that holds only {name}, or merge the two with labels.map."
            )
        memberships.append(row)
    return memberships


def known_network(config: Config) -> Network | None:
    """The built-in network that the config names. None for any other class."""
    name = config.model.name.lower().replace("_", "").replace("-", "")
    return NETWORKS.get(name)


def planned_steps(config: Config) -> float:
    """Infinite for a run that only `train.max_minutes` ends."""
    if config.train.steps:
        return config.train.steps
    if config.train.max_minutes:
        return math.inf
    return DEFAULT_STEPS


def run_folder(config: Config) -> Path:
    if config.data.fold is None:
        return Path(config.run_dir)
    return Path(config.run_dir, f"fold_{config.data.fold}")


def class_ids(config: Config, key: str, classes: Sequence[int | str]) -> list[int]:
    """The numbers of classes that `key` gives by name or number."""
    known = {str(number): number for number in range(config.num_classes)}
    for number, name in enumerate(config.names):
        known[name.casefold()] = number

    numbers = []
    for entry in classes:
        if str(entry).casefold() not in known:
            raise ConfigError(
                f"{key}: there is no class {entry}; they are 0 to {config.num_classes - 1}: "
                f"{listed(config.names)}.{did_you_mean(entry, config.names)}"
            )
        numbers.append(entry if isinstance(entry, int) else known[str(entry).casefold()])
    return numbers


def annotated_classes(config: Config, case: str) -> list[int]:
    """The classes that a case's label annotates, with the background. Without `labels.annotated`, that is all."""
    annotated: set[int] = set()
    for pattern, classes in config.labels.annotated.items():
        if fnmatch.fnmatchcase(case.casefold(), pattern.casefold()):
            annotated.update([0], class_ids(config, f"labels.annotated.{pattern}", classes))
    return sorted(annotated or range(config.num_classes))


def mirrored_axes(config: Config) -> list[int]:
    """The axes that training flips, each by itself."""
    axes: set[int] = set()
    for transform in (*config.augment, *config.batch_augment):
        axes.update(_flipped_axes(transform))
    return sorted(axes)


def _flipped_axes(transform: Component) -> list[int]:
    name = transform.name.rpartition(".")[2].lower()
    if transform.arguments.get("prob") == 0:
        return []
    if isinstance(members := transform.arguments.get("transforms"), list):  # OneOf and its like
        entries = [Component(**member) for member in members if isinstance(member, dict) and "name" in member]
        return [axis for entry in entries for axis in _flipped_axes(entry)]
    if name.startswith("randaxisflip"):
        return [0, 1, 2]
    axis = transform.arguments.get("spatial_axis")
    if isinstance(axis, list) and len(axis) == 1:
        axis = axis[0]
    if name.startswith("randflip") and isinstance(axis, int):
        return [axis % 3]
    return []


def nearest_patch(config: Config, wanted: Sequence[float]) -> Triple:
    """The patch closest to `wanted` that the config's network can take."""
    x, y, z = (max(1, round(size)) for size in wanted)
    known = known_network(config)
    if known is None:
        return x, y, z

    with_patch = config.model_copy(update={"patch_size": (x, y, z)})
    divisors = known.divisor(resolve(with_patch).network | config.model.arguments)
    sizes = []
    for size, divisor in zip((x, y, z), divisors, strict=True):
        sizes.append(max(1, round(size / divisor)) * divisor)
    longest = sizes.index(max(sizes))
    sizes[longest] = max(sizes[longest], known.least_patch)
    if sizes == [x, y, z]:
        return x, y, z
    return nearest_patch(config, sizes)  # DynUNet's divisors depend on the patch


def nearest_window(config: Config, wanted: Sequence[float]) -> Triple:
    """The window closest to `wanted` that the network can take, once it is built for the config's patch."""
    known = known_network(config)
    divisors: Sequence[int] = (1, 1, 1)
    if known is not None and known.takes_patch:
        return config.patch_size
    if known is not None:
        divisors = known.divisor(resolve(config).network | config.model.arguments)
    x, y, z = (max(1, round(size / divisor)) * divisor for size, divisor in zip(wanted, divisors, strict=True))
    return x, y, z


def value_span(source: int | str) -> tuple[int, int] | None:
    """The lowest and highest value that a key of labels.map covers. None for a name."""
    if isinstance(source, int):
        return source, source
    if COLOUR.fullmatch(source):
        return colour_value(source), colour_value(source)
    span = VALUE_RANGE.fullmatch(source)
    if span is None:
        return None
    return int(span[1]), int(span[2])
