"""segpilot evaluate"""

import json
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from segpilot.cli.terminal import Terminal
from segpilot.config import Config, load_config
from segpilot.config.loading import make_config
from segpilot.datasets import completion
from segpilot.datasets.cases import Dataset
from segpilot.datasets.folders import unlabelled_cases
from segpilot.datasets.layouts import read_dataset
from segpilot.errors import ConfigError, SegpilotError
from segpilot.evaluation.scoring import Pair, pair_folders, score
from segpilot.evaluation.summary import Summary, pool
from segpilot.files import write_json
from segpilot.formats.digests import Store
from segpilot.formats.readers import find_volumes
from segpilot.reports.scores_page import write_scores_page
from segpilot.reports.spreadsheet import write_scores_csv
from segpilot.text import counted

_COLUMNS = {"dice": "Dice", "iou": "IoU", "precision": "prec.", "recall": "recall", "surface_dice": "surf.\nDice"}
_COLUMNS |= {"hd95_mm": "HD95\nmm", "mean_surface_distance_mm": "mean\nmm"}


def run(arguments: Namespace, terminal: Terminal) -> int:
    config, pairs = None, list[Pair]()
    sources = len(arguments.run) + bool(arguments.config) + (arguments.num_classes is not None)
    if arguments.run and sources == len(arguments.run) and not (arguments.pred or arguments.truth):
        summary = pool(arguments.run)
    elif arguments.pred and arguments.truth and sources == 1:
        config, pairs = _paired(arguments)
        summary = score(pairs, config, terminal.progress)
    else:
        raise ConfigError(
            "Give --pred and --truth with one of --config, --run and --num-classes; or only --run's, to pool."
        )
    show(summary, terminal)
    if arguments.json:
        write_json(arguments.json, summary)
    if arguments.csv:
        write_scores_csv(summary, arguments.csv)
    if arguments.html:
        write_scores_page(summary, arguments.html, pairs, config)
    return 0


def _paired(arguments: Namespace) -> tuple[Config, list[Pair]]:
    config, dataset = _config(arguments), Dataset([])
    with suppress(SegpilotError):  # it gives names and scans, but masks can be scored without it
        dataset = read_dataset(config) if arguments.num_classes is None else dataset
    if not arguments.run:  # a run's config is complete
        config, names = completion.with_labels(config, dataset) if dataset.cases else (config, {})
        config = completion.with_names(config, dataset, names)
    pairs = pair_folders(arguments.pred, arguments.truth, config.labels, _trained_on(arguments.run, config))
    scans = unlabelled_cases(find_volumes(arguments.images), [["0000"]]) if arguments.images else dataset.cases
    images = {case.name: case.images for case in scans}
    return config, [p._replace(truth=replace(p.truth, images=images.get(p.truth.name, ()))) for p in pairs]


def _config(arguments: Namespace) -> Config:
    if arguments.config:
        return load_config(arguments.config, arguments.set)
    if not arguments.run:
        content = {"num_classes": arguments.num_classes, "data": {"root": str(arguments.truth), "modality": "any"}}
        return make_config(content, "--num-classes", arguments.set)
    if (arguments.run[0] / "config.yaml").is_file():
        return load_config(arguments.run[0] / "config.yaml", arguments.set)
    from segpilot.inference.models import stored_config  # only a bare checkpoint needs torch
    from segpilot.modeling.checkpoints import read_checkpoint

    return stored_config(read_checkpoint(arguments.run[0]), arguments.set)


def _trained_on(runs: list[Path], config: Config) -> Callable[[Path], bool]:
    """Whether a file is one of the run's training labels: --truth may hold those, and they need no prediction."""
    known = []
    if runs and (runs[0] / "split.json").is_file():
        known = json.loads((runs[0] / "split.json").read_text(encoding="utf-8"))["training_labels"]
    return lambda file: bool(known) and [file.name, Store(config.cache_dir).digest(file)] in known


def show(summary: Summary, terminal: Terminal) -> None:
    def figure(value: float | None, key: str = "") -> str:
        return "-" if value is None else f"{value:.1f}" if key.endswith("_mm") else f"{value:.3f}"

    rows = [
        [entry["name"], *(figure(entry[key], key) for key in _COLUMNS), entry["missed"], entry["invented"]]
        for entry in summary["classes"] + summary["regions"]
    ]
    terminal.table(["structure", *_COLUMNS.values(), "missed", "invented"], rows)
    terminal.say(
        f"Mean Dice {figure(summary['mean_dice'])} on {counted(len(summary['cases']), 'case')}, each on its own grid."
    )
