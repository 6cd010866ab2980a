"""Scores as one self-contained page, with the worst cases as overlays and a run's training curves."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from segpilot.commands.reports.pages import BLUE, Plots, name_rows, plot, plot_colour, plot_label, write_page
from segpilot.commands.reports.pictures import Layer, Picture, ShownScan, box_around, busiest_voxel, cube_at, draw
from segpilot.config import Config
from segpilot.datasets.cases import Case
from segpilot.errors import DataError
from segpilot.evaluation.agreement import Agreement
from segpilot.evaluation.scores import CaseScores, Scores, StructureScores
from segpilot.evaluation.scoring import Pair, read_pair
from segpilot.formats.grid import Grid, format_shape
from segpilot.formats.label_map import IGNORED
from segpilot.text import counted, listed

if TYPE_CHECKING:
    from segpilot.training.history import History

WORST_CASES = 5
MOST_VOLUME_PLOTS = 12
CLOSE_UP = 512  # pixels of a 2D picture that are shown
VALIDATION_CASES = {"Scored": "the validation cases, which were held out of the training data"}


@dataclass(frozen=True)
class WorstCase:
    scores: CaseScores
    structure: StructureScores | None  # the class with the lowest Dice
    picture: Picture


def write_scores_page(
    scores: Scores,
    path: Path,
    pairs: Sequence[Pair] = (),
    config: Config | None = None,
    curves: "History | None" = None,
    about: Mapping[str, str] | None = None,
) -> None:
    """With `pairs` and the `config` that they were scored with, the worst cases are drawn.

    `about` has the lines under the heading. By default, they describe the run of `config`.
    """
    worst_first = sorted(scores.cases, key=_dice_or_last)
    pair_by_name = {pair.prediction.name: pair for pair in pairs}
    worst = []
    if pairs and config:
        worst = [_worst_case(case, pair_by_name[case.name], config) for case in worst_first[:WORST_CASES]]
    if about is None:
        about = about_run(config, scores.step) | VALIDATION_CASES if config else {}
    plots = dice_plots(scores) | (_training_plots(curves) if curves else {})
    content = {"plots": plots, "volume_plots": volume_plots(scores, MOST_VOLUME_PLOTS)}
    write_page(path, "evaluate/page.html", scores=scores, about=about, cases=worst_first, worst=worst, **content)


def about_run(config: Config, step: int | None = None) -> dict[str, str]:
    """The run, its network and its data, in a line each."""
    network = f"{config.model.name}, on patches of {format_shape(config.patch_size)} voxels"
    if config.preprocess.spacing:
        network += f" of {format_shape(config.preprocess.spacing)} mm"
    training = f"{config.loss.name} and {config.optimizer.name}, seed {config.seed}"
    if step is not None:
        training = f"{counted(step, 'step')} with {training}"
    data = f"{config.data.root} ({listed(config.data.modality)})"
    return {"Run": config.run_dir, "Network": network, "Training": training, "Training data": data}


def _dice_or_last(scores: CaseScores | StructureScores) -> float:
    dice = scores.mean_dice if isinstance(scores, CaseScores) else scores.dice
    return math.inf if dice is None else dice


def _worst_case(case: CaseScores, pair: Pair, config: Config) -> WorstCase:
    """The planes go through the errors of the case's worst class."""
    masks = read_pair(pair, config)
    structure = min(case.classes, key=_dice_or_last)
    true = masks.truth == structure.id
    wrong = ((masks.prediction == structure.id) != true) & (masks.truth != IGNORED)
    spot = busiest_voxel(wrong if wrong.any() else true)
    shown = true.copy()
    shown[tuple(spot)] = True
    layers = [Layer("ground truth", masks.truth), Layer("prediction", masks.prediction, reference=masks.truth)]
    scan = scan_on(masks.grid, pair.truth, config)
    box = box_around(shown, masks.grid) if true.any() else None
    if masks.grid.is_flat:
        box = cube_at(spot, CLOSE_UP * masks.grid.spacing[0], masks.grid)
    picture = draw(scan, spot, layers, config.names, box=box)
    return WorstCase(case, None if structure.dice is None else structure, picture)


def scan_on(grid: Grid, case: Case, config: Config) -> ShownScan:
    """Without a scan that fits the grid, the masks are drawn on black."""
    with suppress(DataError):
        scan = ShownScan.read(case, config) if case.images else None
        if scan and scan.grid.matches(grid):
            return scan.reordered(grid)
    return ShownScan(grid)


def dice_plots(scores: Scores) -> Plots:
    plots: Plots = {}
    with plot(plots, "Dice, with a dot for each case", rows=len(scores.classes) + 1) as axes:
        random = np.random.default_rng(0)
        by_class = np.array([[each.dice for each in case.classes] for case in scores.cases], dtype=float).T
        for number, dice in enumerate(by_class, start=1):
            axes.scatter(dice, number + random.uniform(-0.25, 0.25, len(dice)), s=9, color=plot_colour(number))
        axes.set(xlabel="Dice", xlim=(-0.02, 1.02))
        name_rows(axes, ["background", *(structure.name for structure in scores.classes)])
    return plots


def volume_plots(scores: Scores, most: int | None = None) -> Plots:
    """A Bland-Altman plot for each structure, or for the `most` with the lowest Dice."""
    plots: Plots = {}
    shown = sorted(scores.structures, key=_dice_or_last)[:most]
    for index, structure in enumerate(scores.structures):
        if structure in shown and structure.volume_agreement:
            per_case = [case.structures[index] for case in scores.cases]
            volumes = np.array([each.volumes for each in per_case if each.dice is not None])
            with plot(plots, f"Bland-Altman plot of {structure.name}") as axes:
                _plot_volumes(axes, volumes, structure.volume_agreement, structure.name, scores.volume_unit)
    return plots


def _plot_volumes(axes: Axes, volumes: np.ndarray, agreement: Agreement, structure: str, unit: str) -> None:
    true, predicted = volumes.T
    axes.scatter((true + predicted) / 2, predicted - true, s=12, color=BLUE)
    lines = {"+1.96 SD": agreement.upper_limit, "bias": agreement.bias, "-1.96 SD": agreement.lower_limit}
    for name, height in lines.items():
        axes.axhline(height, color="0.4", linewidth=1, linestyle="-" if name == "bias" else "--", zorder=0)
        axes.text(1.01, height, name, transform=axes.get_yaxis_transform(), va="center", fontsize=9)
    axes.set_xlabel(f"{plot_label(structure)} ({unit}), mean of true and predicted", parse_math=False)
    axes.set_ylabel(f"predicted minus true ({unit})")


def _training_plots(curves: "History") -> Plots:
    plots: Plots = {}
    if curves.losses:
        with plot(plots, "Training loss") as axes:
            steps = [point.step for point in curves.losses]
            axes.plot(steps, [point.loss for point in curves.losses], color=BLUE, linewidth=1)
            axes.set(xlabel="step", ylabel="loss")

    if len(curves.validations) > 1:
        with plot(plots, "Validation Dice on the resampled grid; black is the mean") as axes:
            steps = [point.step for point in curves.validations]
            by_class = np.array([point.class_dice for point in curves.validations], dtype=float).T
            for number, dice in enumerate(by_class, start=1):
                axes.plot(steps, dice, ".-", color=plot_colour(number), linewidth=0.8)
            axes.plot(steps, [point.mean_dice for point in curves.validations], ".-", color="black")
            axes.set(xlabel="step", ylabel="Dice", ylim=(-0.02, 1.02))
    return plots
