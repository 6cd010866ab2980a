"""Fills into a config what the data set knows, so that a checkpoint needs the data set no more."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from segpilot.config import Config
from segpilot.config.resolver import value_span
from segpilot.config.schema import Labels
from segpilot.datasets.cases import Case, Dataset
from segpilot.datasets.names import folded
from segpilot.datasets.reading import IGNORED_SEGMENT, open_image
from segpilot.errors import ConfigError, DataError
from segpilot.formats.readers import ending, open_volume
from segpilot.text import did_you_mean
from segpilot.volumes.grid import median_spacing, oriented_spacing
from segpilot.volumes.labels import LabelMap

_SLICER = (".nrrd", ".nhdr")


def with_labels(config: Config, dataset: Dataset) -> tuple[Config, dict[int, str]]:
    """The config with `labels` completed, and the data set's names for the source values."""
    labels, cases = config.labels, dataset.cases
    change: dict[str, Any] = {}
    if labels.ignore is None and dataset.ignore not in labels.map:
        change["ignore"] = dataset.ignore
    structures = labels.structures or sorted({name for case in cases for name in case.structures})
    segments = [] if structures else _segment_names(cases)
    if segments:
        _refuse_numbers_for_segments(config, cases)
        change["map"], names = _segment_map(config, segments)
    else:
        names = dict(enumerate(["background", *structures])) if structures else dataset.value_names
        change |= {"structures": structures or None, "map": _by_value(labels, names)}
    return config.model_copy(update={"labels": labels.model_copy(update=change)}), names


def _segment_names(cases: Sequence[Case]) -> list[str]:
    names: dict[str, str] = {}
    for case in cases:
        with suppress(DataError):  # the scan reports it
            if case.label and ending(case.label) in _SLICER:
                for segment in open_volume(case.label).segments:
                    names.setdefault(folded(segment.name), segment.name)
    return list(names.values())


def _refuse_numbers_for_segments(config: Config, cases: Sequence[Case]) -> None:
    if all(value_span(key) for key in config.labels.map):
        mixed = any(case.label and ending(case.label) not in _SLICER for case in cases) and not config.class_names
        if config.labels.map or mixed:
            raise ConfigError(
                "labels.map: 3D Slicer renumbers its segments, so their numbers can be neither mapped nor matched "
                "with other masks. Give each its class by name, as in labels: {map: {liver: 1, tumour: 2}}."
            )


def _segment_map(config: Config, segments: list[str]) -> tuple[dict[Any, Any], dict[int, str]]:
    entries = dict(config.labels.map)
    if all(value_span(key) for key in entries):
        order = (config.class_names or [])[1:]
        order = order if {folded(name) for name in order} & {folded(name) for name in segments} else segments
        entries |= {name: number for number, name in enumerate(order, 1)}
    names = {0: "background"}
    for name, number in entries.items():
        if isinstance(number, int) and number and not value_span(name):
            names[number] = f"{names[number]} + {name}" if number in names else str(name)
    if "ignore" in (*entries.values(), config.labels.others):
        entries[IGNORED_SEGMENT] = "ignore"
    return entries, names


def _by_value(labels: Labels, names: dict[int, str]) -> dict[Any, Any]:
    values = {folded(name): value for value, name in names.items()}
    for key in labels.map:
        if not value_span(key) and folded(str(key)) not in values:
            hint = did_you_mean(key, names.values())
            raise ConfigError(f"labels.map: the data set names no structure {key}. Use its value.{hint}")
    return {key if value_span(key) else values[folded(str(key))]: to for key, to in labels.map.items()}


def without_displaced(config: Config, names: dict[int, str], present: Collection[int]) -> dict[int, str]:
    """A value that no mask holds gives up its name when the map gives its class to another value."""
    number_of = LabelMap.of(config).number_of
    taken = {number_of(value) for value in present if value in names}
    return {value: name for value, name in names.items() if value in present or number_of(value) not in taken}


def class_table(config: Config, names: dict[int, str]) -> dict[int, str]:
    """The data set's names by class, each having followed its value through the map."""
    if names and 0 not in names and "background" not in map(folded, names.values()):
        names = {0: "background", **names}
    label_map = LabelMap.of(config)
    table: dict[int, str] = {}
    for value, name in sorted(names.items()):
        number = label_map.number_of(value)
        if number is not None and not (number == 0 and 0 in table):
            table[number] = f"{table[number]} + {name}" if number in table else name
    classes = list(range(config.num_classes))
    # A table may describe the classes as they were meant, and not the values as they were saved.
    return names if sorted(table) != classes and sorted(names) == classes else table


def with_names(config: Config, dataset: Dataset, names: dict[int, str]) -> Config:
    table, label_map = class_table(config, names), LabelMap.of(config)
    class_names = config.class_names or [table[number] for number in sorted(table)]
    regions = {
        region: sorted({number for value in values if (number := label_map.class_of(value) or 0) > 0})
        for region, values in dataset.regions.items()
        if len(values) > 1
    }
    return config.model_copy(
        update={
            "class_names": class_names if len(class_names) == config.num_classes else None,
            "regions": config.regions or {region: classes for region, classes in regions.items() if classes},
        }
    )


def with_spacing(config: Config, cases: Sequence[Case]) -> Config:
    if config.preprocess.spacing:
        return config
    spacings = []
    for case in cases:
        with suppress(DataError):  # the scan reports it
            if case.part == "training":
                spacings.append(oriented_spacing(open_image(case)[0].grid, config.preprocess.orientation))
    spacing = median_spacing(spacings) if spacings else None
    return config.model_copy(update={"preprocess": config.preprocess.model_copy(update={"spacing": spacing})})


def regions_to_train_on(config: Config, dataset: Dataset) -> dict[str, list[int]]:
    """The regions of an nnU-Net region data set as classes, those of one class included. Empty for other data sets."""
    label_map = LabelMap.of(config)
    regions = {}
    for region, values in dataset.regions.items():
        numbers = {label_map.class_of(value) for value in values}
        classes = sorted(number for number in numbers if number is not None and number > 0)
        if classes:
            regions[region] = classes
    return regions
