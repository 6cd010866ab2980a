"""The keys in which runs' configs differ, and which runs differ only in their seed."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segpilot.commands.compare.code import Code
from segpilot.config import load_config
from segpilot.config.changes import flattened
from segpilot.evaluation.runs import run_folders
from segpilot.formats.digests import key_of

_ONLY_PLACES = {"run_dir", "cache_dir", "data.cases"}  # these paths change no result
_NO_SETTINGS = ("seed", "device", "train.loader_threads")
_CHOSEN_BY_TRAINING = ("inference.keep_pieces.", "inference.min_component_ml.")
_SEED_AT_THE_END = re.compile(r"((?<![a-z])(seed|run|rep|s)|seed)?[-_=. ]?\d*$", re.IGNORECASE)

FlatConfig = dict[str, Any]  # by dotted key


@dataclass(frozen=True)
class ConfigDifference:
    key: str
    values: list[Any]  # one for each run; None where the key isn't set

    @property
    def texts(self) -> list[str]:
        """A list of transforms is shown by their names alone, where those tell the runs apart."""
        in_full = [_as_text(value) for value in self.values]
        by_name = [_as_text(_names_in(value)) for value in self.values]
        return by_name if len(set(by_name)) == len(set(in_full)) else in_full


def _as_text(value: Any) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _names_in(value: Any) -> Any:
    if value and isinstance(value, list) and all(isinstance(entry, dict) and "name" in entry for entry in value):
        return ", ".join(entry["name"] for entry in value)
    return value


def read_flat_config(run: Path) -> FlatConfig:
    """A run's config, which is empty without a config.yaml. A key that differs between folds has a value for each."""
    folders = run_folders(run)
    if not all((folder / "config.yaml").exists() for folder in folders):
        return {}
    folds = []
    for folder in folders:
        folds.append(flattened(load_config(folder / "config.yaml").plain(), fully=True) | _training_cases(folder))
    config = folds[0].copy()
    for difference in config_differences(folds):
        config[difference.key] = {folder.name: value for folder, value in zip(folders, difference.values, strict=True)}
    return config


def _training_cases(folder: Path) -> FlatConfig:
    """One config trains on other cases once some are added or corrected. Their count, and a digest, tell of that."""
    with suppress(OSError, ValueError, LookupError, TypeError):  # scores can be compared without it
        split = json.loads((folder / "split.json").read_bytes())
        digest = key_of(sorted(split["training"]), sorted(split.get("training_labels", [])))
        return {"training cases": f"{len(split['training'])} (digest {digest[:6]})"}
    return {}


def config_differences(configs: Sequence[FlatConfig]) -> list[ConfigDifference]:
    differences = []
    for key in sorted({key for config in configs for key in config} - _ONLY_PLACES):
        values = [config.get(key) for config in configs]
        if any(value != values[0] for value in values):
            differences.append(ConfigDifference(key, values))
    return differences


def seed_groups(configs: Sequence[FlatConfig], codes: Sequence[frozenset[Code]]) -> list[list[int]]:
    """Group the runs that differ only in their seed, by index. Two runs with the same seed are never grouped."""
    groups: list[tuple[FlatConfig, dict[str, int]]] = []
    for index, config in enumerate(configs):
        setting = config and _setting_in(config) | {"code": codes[index]}
        seed = str(config.get("seed"))
        alike = [by_seed for other, by_seed in groups if setting and other == setting and seed not in by_seed]
        if alike:
            alike[0][seed] = index
        else:
            groups.append((setting, {seed: index}))
    return [list(by_seed.values()) for _, by_seed in groups]


def _setting_in(config: FlatConfig) -> FlatConfig:
    results = _CHOSEN_BY_TRAINING if config["inference.choose_postprocessing"] else ()
    others = (*_ONLY_PLACES, *_NO_SETTINGS)
    return {key: value for key, value in config.items() if key not in others and not key.startswith(results)}


def setting_names(runs: Sequence[Path], groups: list[list[int]]) -> list[str]:
    """Name each setting after its runs' folders, without the shared part and the seed: unetr for runs/unetr_seed1."""
    paths = [os.path.abspath(run) for run in runs]
    parent = os.path.commonpath([os.path.dirname(path) for path in paths])
    folders = [Path(path).relative_to(parent).as_posix() for path in paths]
    in_full = [", ".join(folders[index] for index in group) for group in groups]
    short = []
    for group, name in zip(groups, in_full, strict=True):
        stems = {_SEED_AT_THE_END.sub("", folders[index], count=1).rstrip("-_./ ") for index in group}
        share_a_stem = len(stems) == 1 and len(group) > 1
        short.append((share_a_stem and stems.pop()) or name)
    return [name if short.count(name) == 1 else full for name, full in zip(short, in_full, strict=True)]
