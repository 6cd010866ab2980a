"""Scores as one self-contained page, with the worst cases as overlays and a run's training curves."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from segpilot.config import Config
from segpilot.datasets.reading import read_image
from segpilot.errors import DataError
from segpilot.evaluation.scoring import Pair, read_pair
from segpilot.evaluation.summary import Summary
from segpilot.reports.pages import name_rows, plot, plot_colour, write_page
from segpilot.reports.pictures import View, busiest_voxel, views

WORST = 5


def write_scores_page(
    summary: Summary,
    path: Path,
    pairs: Sequence[Pair] = (),
    config: Config | None = None,
    curves: dict[str, list[Any]] | None = None,
) -> None:
    cases = sorted(summary["cases"], key=lambda case: 2 if case["mean_dice"] is None else case["mean_dice"])
    by_name = {entry.truth.name: entry for entry in pairs}
    worst = [(case, _overlay(by_name[case["name"]], config)) for case in cases[:WORST] if config and by_name]
    write_page(path, "scores.html", summary=summary, cases=cases, worst=worst, plots=_plots(summary, curves))


def _overlay(entry: Pair, config: Config) -> list[View]:
    prediction, truth, grid = read_pair(entry, config)
    image = None
    if entry.truth.images:
        with suppress(DataError):  # the masks can be shown without it
            channels, scan = read_image(entry.truth, config)
            image = scan.grid.reorder(channels[0], grid) if scan.grid.matches(grid) else None
    wrong = (prediction != truth) & (truth >= 0)
    spot = busiest_voxel(wrong if wrong.any() else truth > 0)
    return views(grid, spot, image, prediction, truth, config.preprocess.window_of(0))


def _plots(summary: Summary, curves: dict[str, list[Any]] | None) -> dict[str, str]:
    plots: dict[str, str] = {}
    names, jitter = ["", *(entry["name"] for entry in summary["classes"])], np.random.default_rng(0)
    with plot(plots, "Dice, one dot a case", len(names)) as axes:
        for number in range(1, len(names)):
            dice = np.array([case["classes"][number - 1]["dice"] for case in summary["cases"]], float)
            axes.scatter(dice, number + jitter.uniform(-0.25, 0.25, len(dice)), 9, color=plot_colour(number))
        axes.set_xlim(-0.02, 1.02)
        name_rows(axes, names)
    if curves and curves["loss"]:
        with plot(plots, "Training loss") as axes:
            axes.plot(*np.transpose(curves["loss"]), color="#4878a8", lw=1)
            axes.set(xlabel="step")
    if curves and curves["dice"]:
        with plot(plots, "Validation Dice on the resampled grid; black is the mean") as axes:
            steps, means, by_class = zip(*curves["dice"], strict=True)
            for number, dice in enumerate(np.array(by_class, float).T, 1):
                axes.plot(steps, dice, ".-", color=plot_colour(number), lw=0.8)
            axes.plot(steps, means, ".-", color="black")
            axes.set(xlabel="step")
    return plots
