"""Figures for a paper, as PNG and PDF files: the best, the median and the worst case, and the pages' plots."""

import logging
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.ndimage import distance_transform_edt

from segpilot.commands.evaluate.page import dice_plots, scan_on, volume_plots
from segpilot.commands.reports.pages import Plots, plot_label
from segpilot.commands.reports.pictures import box_around, brightness_of, busiest_voxel, line_colour
from segpilot.config import Config
from segpilot.datasets.cases import Case
from segpilot.datasets.discovery.layouts import read_dataset
from segpilot.errors import SegpilotError
from segpilot.evaluation.runs import config_of_run, run_folders, stored_cases
from segpilot.evaluation.scores import Scores
from segpilot.evaluation.scoring import Pair, read_pair
from segpilot.files import atomic
from segpilot.formats.grid import oriented_axes
from segpilot.guard import Guard
from segpilot.text import listed

log = logging.getLogger(__name__)

CREATOR = "a segpilot figure"  # in each file's metadata, which tells that it may be replaced
PANEL_INCHES = 2.2
MOST_IN_LEGEND = 16
_PLANES = {"axial": (2, "ALPR"), "coronal": (1, "SLIR"), "sagittal": (0, "SPIA")}  # the axis that each cuts

Source = tuple[Pair, Config]  # a prediction, and what it was scored with


def write_scores_figures(
    scores: Scores, folder: Path, pairs: Sequence[Pair], config: Config | None, runs: Sequence[Path]
) -> None:
    """Without `pairs`, the cases are drawn from the validation masks of `runs`."""
    sources = {pair.prediction.name: (pair, config) for pair in pairs} if config else validation_masks(runs)
    figures = {}
    dice = {case.name: case.mean_dice for case in scores.cases}
    for rank, case in best_median_worst(dice, [sources]).items():
        figures[rank] = case_figure({f"prediction\nDice {dice[case]:.3f}": sources[case]})
    write_figures(figures | dice_plots(scores) | volume_plots(scores), folder)


def validation_masks(runs: Sequence[Path]) -> dict[str, Source]:
    """By the case's name. A JSON file of scores has none, nor has a run whose data set is gone."""
    sources = {}
    for folder in (folder for run in runs if run.is_dir() for folder in run_folders(run)):
        try:
            config = config_of_run(folder)
            cases = read_dataset(config, stored_cases(folder, config)).cases
        except SegpilotError as error:
            log.warning("%s", error)
            continue
        for case in cases:
            if (mask := folder / "validation" / f"{case.name}.nii.gz").exists():
                sources[case.name] = Pair(Case(case.name, (), mask), case), config
    return sources


def best_median_worst(dice: Mapping[str, float | None], sources: Sequence[Mapping[str, Source]]) -> dict[str, str]:
    """The cases' names. Of two cases in the middle, the worse one is the median."""
    ranked = [name for _, name in sorted((value, name) for name, value in dice.items() if value is not None)]
    chosen = {"best": ranked[-1], "median": ranked[(len(ranked) - 1) // 2], "worst": ranked[0]} if ranked else {}
    if not all(name in masks for name in chosen.values() for masks in sources):
        log.warning("No case is drawn, since that needs each run's folder, its validation masks and its data set.")
        return {}
    if chosen:
        log.info("The figures show %s.", listed(f"{name} as the {rank} case" for rank, name in chosen.items()))
    return chosen


def case_figure(predictions: Mapping[str, Source]) -> Figure:
    """One case, with a row for its true mask and one for each prediction, and a column for each plane."""
    pair, config = next(iter(predictions.values()))
    first = read_pair(pair, config)
    grid = first.grid
    rows = {"ground truth": first.truth}
    for title, (own_pair, own_config) in predictions.items():
        masks = read_pair(own_pair, own_config)
        if not masks.grid.matches(grid):
            raise SegpilotError(f"--figures: the runs have different scans under the name {pair.prediction.name}.")
        classes = np.array([config.names.index(name) if name in config.names else 0 for name in own_config.names])
        rows[title] = classes.astype(np.int16)[masks.grid.reorder(masks.prediction, grid).clip(0)]

    scan = scan_on(grid, pair.truth, config)
    channel = scan.channels[0]
    spot = busiest_voxel(first.truth if (first.truth > 0).any() else first.prediction)
    box = box_around(np.any([mask > 0 for mask in rows.values()], axis=0), grid) or [(0, size) for size in grid.shape]
    side_mm = (np.ptp(box, axis=1) * grid.spacing)[: 2 if grid.is_flat else 3].max()
    axes = oriented_axes(grid, "RAS")

    def cut(volume: np.ndarray, across: int) -> np.ndarray:
        """A plane's voxels, from the top left corner as a radiologist sees it."""
        index = [np.arange(*box[axis])[:: 1 if flipped else -1] for axis, flipped in axes]
        index[across] = np.array([spot[axes[across][0]]])
        ordered = np.moveaxis(volume, [axis for axis, _ in axes], [0, 1, 2])
        return ordered[np.ix_(*index)].squeeze(across).swapaxes(0, 1)

    planes = {"": (2, "")} if grid.is_flat else _PLANES
    side = PANEL_INCHES * (2 if grid.is_flat else 1)
    figure = Figure(figsize=(side * len(planes) + 0.5, side * len(rows) + 0.6), layout="compressed")
    panels = figure.subplots(len(rows), len(planes), squeeze=False)
    seen: set[int] = set()
    for column, (name, (across, letters)) in enumerate(planes.items()):
        spacing = np.delete(grid.spacing[[axis for axis, _ in axes]], across)[::-1]
        values = cut(np.zeros_like(first.truth) if channel.values is None else channel.values, across)
        rgb = brightness_of(values, channel.window).astype(np.uint8)
        for panel, mask in zip(panels[:, column], rows.values(), strict=True):
            seen.update(_draw_plane(panel, rgb, cut(mask, across), spacing, side_mm))
        if scan.has_position:
            panels[0, column].set_title(name, fontsize=9)
            for letter, place in zip(letters, [(0.5, 0.95), (0.96, 0.5), (0.5, 0.05), (0.04, 0.5)], strict=False):
                top = panels[0, column]
                text = top.text(*place, letter, transform=top.transAxes, color="white", ha="center", va="center")
                text.set(fontsize=8, bbox={"facecolor": "black", "linewidth": 0, "pad": 1})  # legible on bright tissue
    for panel, title in zip(panels[:, 0], rows, strict=True):
        panel.set_ylabel("\n".join(map(plot_label, title.splitlines())), parse_math=False, fontsize=9)
    if 0 < len(seen) <= MOST_IN_LEGEND:
        lines = [Line2D([], [], color=tuple(line_colour(number) / 255), linewidth=3) for number in sorted(seen)]
        names = [f" {plot_label(config.names[number])}" for number in sorted(seen)]  # a leading _ would hide one
        legend = figure.legend(lines, names, loc="outside lower center", ncols=4, frameon=False, fontsize=8)
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def _draw_plane(panel: Axes, rgb: np.ndarray, classes: np.ndarray, spacing: np.ndarray, side_mm: float) -> list[int]:
    """Draw in the middle of a square of `side_mm`, and return the classes that are to be seen.

    Each outline is the zero level of a signed distance, so it runs from slice to slice at a slant, and not in steps.
    """
    height, width = classes.shape * spacing
    panel.imshow(rgb, extent=(-width / 2, width / 2, height / 2, -height / 2), interpolation="bilinear")
    y, x = ((np.arange(size + 2) - (size + 1) / 2) * mm for size, mm in zip(classes.shape, spacing, strict=True))
    numbers = np.unique(classes[classes > 0]).tolist()
    for number in numbers:
        inside = np.pad(classes == number, 1)
        distance = distance_transform_edt(inside, spacing) - distance_transform_edt(~inside, spacing)
        panel.contour(x, y, distance, [0], colors=[tuple(line_colour(number) / 255)], linewidths=1)
    panel.set(xlim=(-side_mm / 2, side_mm / 2), ylim=(side_mm / 2, -side_mm / 2), xticks=[], yticks=[], fc="black")
    return numbers


def write_figures(figures: Plots, folder: Path) -> None:
    """A file is named after its figure's title, without the remark that follows a comma."""
    files: dict[Path, Figure] = {}
    for title, figure in figures.items():
        name = re.sub(r"\W+", "_", title.partition(", ")[0].lower())[:80]
        while folder / f"{name}.png" in files:
            name += "_"
        files |= {folder / f"{name}.png": figure, folder / f"{name}.pdf": figure}
    guard = Guard()
    for file in files:
        guard.check(file, "--figures", lambda existing: CREATOR.encode() in existing.read_bytes())
    # A name may have letters that matplotlib's font lacks. Journals want TrueType fonts, which is type 42.
    with warnings.catch_warnings(action="ignore"), matplotlib.rc_context({"pdf.fonttype": 42}):
        for file, figure in files.items():
            with atomic(file) as partial:
                figure.savefig(partial, dpi=300, bbox_inches="tight", metadata={"Creator": CREATOR})
    log.info("Wrote %d figures to %s, each as PNG and as PDF.", len(figures), folder)
