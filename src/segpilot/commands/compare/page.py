"""A comparison of runs as one self-contained page."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from segpilot.commands.compare.comparison import Comparison, Setting
from segpilot.commands.reports.pages import BLUE, Plots, name_rows, plot, plot_colour, plot_label, write_page


def write_comparison_page(comparison: Comparison, path: Path) -> None:
    plots, differences = comparison_plots(comparison)
    write_page(path, "compare/page.html", comparison=comparison, plots=plots, differences=differences)


def comparison_plots(comparison: Comparison) -> tuple[Plots, Plots]:
    """The plot of all settings, and those of each setting against the baseline."""
    plots: Plots = {}
    with plot(plots, "Mean Dice, with a dot for each run", rows=len(comparison.settings) + 1) as axes:
        _plot_runs(axes, comparison)
    baseline = comparison.baseline.name
    differences: Plots = {}
    for setting in comparison.others:
        title = f"Dice of {setting.name} minus that of {baseline}"
        with plot(differences, title, rows=len(comparison.classes) + 2) as axes:
            _plot_differences(axes, comparison, setting)
        title = f"Each case under {setting.name}, which is better above the line"
        with plot(differences, title) as axes:
            _plot_cases(axes, comparison, setting)
    return plots, differences


def _plot_runs(axes: Axes, comparison: Comparison) -> None:
    for row, setting in enumerate(comparison.settings, start=1):
        dice = np.array([run.mean for run in setting.mean_dice.runs], dtype=float)
        axes.scatter(dice, [row] * len(dice), s=24, color=BLUE)
    axes.set_xlabel("mean Dice")
    name_rows(axes, ["", *(setting.name for setting in comparison.settings)])


def _plot_differences(axes: Axes, comparison: Comparison, setting: Setting) -> None:
    """A dot for each class's difference, on a line that spans its interval."""
    results = [structure["dice"] for structure in setting.structures[: len(comparison.classes)]]
    results.append(setting.mean_dice)
    ids = [structure.id or 0 for structure in comparison.classes] + [0]
    for row, (result, number) in enumerate(zip(results, ids, strict=True), start=1):
        if result.difference is not None:
            axes.plot(result.difference, row, "o", color=plot_colour(number))
        if result.interval:
            axes.hlines(row, result.interval.low, result.interval.high, color=plot_colour(number))
    axes.axvline(0, color="0.6", linewidth=1, zorder=0)
    axes.locator_params(axis="x", nbins=6)
    name, baseline = plot_label(setting.name), plot_label(comparison.baseline.name)
    axes.set_xlabel(f"Dice of {name}\nminus that of {baseline}", parse_math=False)
    name_rows(axes, ["", *(structure.name for structure in comparison.classes), "mean"])


def _plot_cases(axes: Axes, comparison: Comparison, setting: Setting) -> None:
    by_run = np.array([case.mean_dice for case in comparison.cases], dtype=float)
    x, y = (by_run[:, np.isin(comparison.runs, each.runs)].mean(axis=1) for each in (comparison.baseline, setting))
    axes.scatter(x, y, s=12, color=BLUE)
    limits = min(axes.get_xlim() + axes.get_ylim()), max(axes.get_xlim() + axes.get_ylim())
    axes.plot(limits, limits, color="0.6", linewidth=1, zorder=0)
    axes.set_xlabel(f"mean Dice of {plot_label(comparison.baseline.name)}", parse_math=False)
    axes.set_ylabel(f"mean Dice of {plot_label(setting.name)}", parse_math=False)
