"""The one place that sends num_classes, patch_size and the channel count to all that needs them."""

import fnmatch
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segpilot.components import is_import_path
from segpilot.config.networks import NETWORKS, Network, Triple, dynunet_shape
from segpilot.config.schema import DEFAULT_STEPS, VALUE_RANGE, Config
from segpilot.config.yaml_text import Key
from segpilot.errors import ConfigError
from segpilot.text import did_you_mean, listed

Problems = Iterator[tuple[Key, str]]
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


def resolve(config: Config) -> Resolved:
    classes, patch = config.num_classes, config.patch_size
    network = {"spatial_dims": 3, "in_channels": len(config.data.modality), "out_channels": classes}
    derived: dict[str, Any] = dict(network)
    known = known_network(config)
    if known is None or known.takes_patch:
        derived["img_size"] = patch
    if known is None:  # somebody's own class takes those that it names
        derived |= {"num_classes": classes, "n_classes": classes}
    if known is NETWORKS["dynunet"] and (config.preprocess.spacing or "strides" in config.model.arguments):
        derived |= dynunet_shape(patch, config.preprocess.spacing or (1, 1, 1), config.model.arguments)
    return Resolved(
        network=derived,
        loss={"num_classes": classes},
        post_prediction={"argmax": True, "to_onehot": classes},
        post_label={"to_onehot": classes},
        check_labels={"num_classes": classes},
        crop={"patch_size": patch},
        sliding_window={"roi_size": patch},
    )


def known_network(config: Config) -> Network | None:
    return NETWORKS.get(config.model.name.lower().replace("_", "").replace("-", ""))


def planned_steps(config: Config) -> float:
    return config.train.steps or (math.inf if config.train.max_minutes else DEFAULT_STEPS)


def run_folder(config: Config) -> Path:
    root, fold = Path(config.run_dir), f"fold_{config.data.fold}"
    return root if config.data.fold is None else root / fold


def class_ids(config: Config, key: str, classes: Sequence[int | str]) -> list[int]:
    """The numbers of classes that `key` gives by name or number."""
    numbers: dict[str, int] = {str(number): number for number in range(config.num_classes)}
    numbers |= {name.casefold(): number for number, name in enumerate(config.names)}
    for entry in classes:
        if str(entry).casefold() not in numbers:
            raise ConfigError(
                f"{key}: there is no class {entry}; they are 0 to {config.num_classes - 1}: "
                f"{listed(config.names)}.{did_you_mean(entry, config.names)}"
            )
    return [entry if isinstance(entry, int) else numbers[entry.casefold()] for entry in classes]


def annotated_classes(config: Config, case: str) -> list[int]:
    """The classes that a case's label annotates, with the background. Without `labels.annotated`, that is all."""
    matching = [
        class_ids(config, f"labels.annotated.{pattern}", classes)
        for pattern, classes in config.labels.annotated.items()
        if fnmatch.fnmatchcase(case.casefold(), pattern.casefold())
    ]
    if not matching:
        return list(range(config.num_classes))
    return sorted({0}.union(*matching))


def mirrored_axes(config: Config) -> list[int]:
    """The axes that training flips, each by itself."""
    axes: set[int] = set()
    for transform in (*config.augment, *config.batch_augment):
        name, arguments = transform.name.rpartition(".")[2].lower(), transform.arguments
        axis = arguments.get("spatial_axis")
        axis = axis[0] if isinstance(axis, list) and len(axis) == 1 else axis
        if arguments.get("prob") != 0 and name.startswith("randaxisflip"):
            axes |= {0, 1, 2}
        elif arguments.get("prob") != 0 and name.startswith("randflip") and isinstance(axis, int):
            axes.add(axis % 3)
    return sorted(axes)


def nearest_patch(config: Config, wanted: Sequence[float]) -> Triple:
    """The patch closest to `wanted` that the config's network can take."""
    known = known_network(config)
    x, y, z = (max(1, round(size)) for size in wanted)
    if known is None:
        return x, y, z
    arguments = resolve(config.model_copy(update={"patch_size": (x, y, z)})).network | config.model.arguments
    sizes = [max(1, round(n / d)) * d for n, d in zip((x, y, z), known.divisor(arguments), strict=True)]
    longest = sizes.index(max(sizes))
    sizes[longest] = max(sizes[longest], known.least_patch)
    return (x, y, z) if sizes == [x, y, z] else nearest_patch(config, sizes)


def written_by_hand(name: str) -> str:
    return f"this is derived from the top-level {SOURCE_OF[name]}. Remove it here, and set {SOURCE_OF[name]}."


def problems(config: Config) -> Problems:
    """Keys that are each valid, but contradict one another."""
    yield from _derived_by_hand(config)
    yield from _network_problems(config)
    yield from _label_problems(config)
    yield from _data_problems(config)


def _derived_by_hand(config: Config) -> Problems:
    components: list[tuple[Key, Any]] = [(("model",), config.model), (("loss",), config.loss)]
    for key, component in components:
        for name in SOURCE_OF:
            if name in component.arguments:
                yield (*key, name), written_by_hand(name)
    for key, transforms in (("augment",), config.augment), (("preprocess", "extra"), config.preprocess.extra):
        for index, transform in enumerate(transforms):
            if "to_onehot" in transform.arguments:
                yield (*key, index, "to_onehot"), written_by_hand("to_onehot")


def _network_problems(config: Config) -> Problems:
    name, arguments, known = config.model.name, config.model.arguments, known_network(config)
    if arguments.get("spatial_dims", 3) != 3:
        yield ("model", "spatial_dims"), "segpilot trains in 3D only."
    if known is None:
        if name.islower() and not is_import_path(name):
            hint = did_you_mean(name, NETWORKS)
            yield ("model", "name"), f"not {', '.join(NETWORKS)}, a MONAI class or an import path.{hint}"
        return
    allowed = known.arguments.split()
    for argument in arguments:
        if argument in known.retired:
            yield ("model", argument), f"MONAI has renamed this to {known.retired[argument]}."
        elif argument not in (*allowed, *SOURCE_OF, "spatial_dims"):
            hint = did_you_mean(argument, allowed)
            yield ("model", argument), f"{known.monai_name} has no such argument.{hint}"
    try:
        yield from ((("model", argument), problem) for argument, problem in known.problems(arguments))
        nearest = nearest_patch(config, config.patch_size)
    except (TypeError, ValueError, IndexError, ZeroDivisionError):
        yield ("model",), f"the sizes in {arguments} must be positive whole numbers, or lists of them."
        return
    if nearest != config.patch_size:
        yield (
            ("patch_size",),
            f"{known.monai_name} can't take {list(config.patch_size)}. The nearest that it can: {list(nearest)}.",
        )


def _label_problems(config: Config) -> Problems:
    labels, classes = config.labels, config.num_classes
    targets: dict[Key, Any] = {("labels", "map", source): target for source, target in labels.map.items()}
    for key, target in (targets | {("labels", "others"): labels.others}).items():
        if isinstance(target, int) and target >= classes:
            yield (key, f"there is no class {target}: num_classes is {classes}, which allows 0 to {classes - 1}.")
    spans = sorted((span, str(source)) for source in labels.map if (span := value_span(source)))
    for ((_, end), first), ((start, _), second) in itertools.pairwise(spans):
        if start <= end:
            yield ("labels", "map"), f"{first} and {second} overlap. Give each value one class."
    if labels.ignore is not None and labels.map.get(labels.ignore, "ignore") != "ignore":
        yield ("labels", "ignore"), f"{labels.ignore} is in labels.map too. Keep one of the two."
    weight = config.loss.arguments.get("weight")
    if isinstance(weight, list) and len(weight) != classes:
        yield ("loss", "weight"), f"has {len(weight)} numbers, but num_classes is {classes}, with background."


def _data_problems(config: Config) -> Problems:
    data, window = config.data, config.preprocess.window
    channels = f"but data.modality names {len(data.modality)} channels."
    if window is not None and len(window) not in (1, len(data.modality)):
        yield ("preprocess", "window"), f"has {len(window)} windows, {channels}"
    if data.images and len(data.images) not in (1, len(data.modality)):
        yield ("data", "images"), f"has {len(data.images)} patterns, {channels}"
    if bool(data.images) != bool(data.labels):
        yield ("data", "images" if data.images else "labels"), "data.images and data.labels go together."
    if data.images and data.datalist:
        yield ("data", "datalist"), "give either a datalist or the data.images patterns."
    if isinstance(data.fold, int) and data.fold >= data.folds:
        yield ("data", "fold"), f"data.folds is {data.folds}, so the folds are 0 to {data.folds - 1}."


def value_span(source: int | str) -> tuple[int, int] | None:
    """The lowest and highest value that a key of labels.map covers. None for a name."""
    if isinstance(source, int):
        return source, source
    span = VALUE_RANGE.fullmatch(source)
    return (int(span[1]), int(span[2])) if span else None
