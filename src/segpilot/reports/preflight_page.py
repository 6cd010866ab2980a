"""The preflight's report as one self-contained page."""

import math
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from segpilot.datasets.cases import Case
from segpilot.datasets.reading import open_label, read_image
from segpilot.errors import DataError
from segpilot.parallel import in_parallel
from segpilot.preflight.findings import Culprit
from segpilot.preflight.run import Report
from segpilot.preflight.survey import Survey
from segpilot.progress import Progress, silent
from segpilot.reports.pages import name_rows, plot, plot_colour, write_page
from segpilot.reports.pictures import View, busiest_voxel, views


def write_preflight_page(report: Report, path: Path, progress: Progress = silent) -> None:
    survey = report.survey
    flagged: dict[str, list[tuple[str, Culprit]]] = defaultdict(list)
    for finding in report.findings:
        for culprit in finding.culprits:
            if culprit.case and finding.severity != "note":
                flagged[culprit.case.name].append((finding.code, culprit))
    pictures = in_parallel("Drawing", lambda found: _picture(found, survey), list(flagged.values()), progress)
    write_page(
        path,
        "preflight.html",
        report=report,
        flagged=list(zip(flagged, flagged.values(), pictures, strict=True)),
        classes=survey.class_rows(),
        plots=_plots(survey) if survey.imaged else {},
    )


def _picture(found: list[tuple[str, Culprit]], survey: Survey) -> list[View]:
    """None of a scan that can't be read; the scan alone if its label can't."""
    case: Case = next(culprit.case for _, culprit in found if culprit.case)
    try:
        channels, scan = read_image(case, survey.config)
    except (DataError, MemoryError):
        return []
    classes = None
    with suppress(DataError, MemoryError):
        cured = survey.config.labels.model_copy(update={"use_image_header": ["all"], "resample": ["all"]})
        values = open_label(case, cured, scan.grid).read(scan.grid)
        classes = np.zeros(values.shape, np.int16, order="F")
        known = [value for value, number in survey.class_of.items() if number not in (0, -1)]
        for value in known if any(entry.case is case for entry in survey.labelled) else ():
            classes[np.abs(values - float(value)) < 0.5] = survey.class_of[value] or survey.config.num_classes
    spot = next((culprit.spot for _, culprit in found if culprit.spot), None)
    spot = spot if spot and all(0 <= at < n for at, n in zip(spot, scan.grid.shape, strict=True)) else None
    middle = busiest_voxel(np.zeros(scan.grid.shape, bool) if classes is None else classes > 0)
    window = survey.config.preprocess.window_of(0)
    return views(scan.grid, spot or middle, channels[0], classes, classes, window, mark=spot is not None)


def _plots(survey: Survey) -> dict[str, str]:
    plots: dict[str, str] = {}
    names, jitter = survey.config.names, np.random.default_rng(0)
    volumes: dict[int, list[float]] = defaultdict(list)
    intensities: dict[int, list[list[list[float]]]] = defaultdict(list)
    for _, facts in survey.labelled:
        for number, entries in survey.classes(facts).items() if facts.spacing else ():
            if number:
                volumes[number].append(sum(entry.voxels for entry in entries) * math.prod(facts.spacing) / 1000)
                intensities[number] += [entry.intensities for entry in entries if entry.intensities]
    with plot(plots, "Class volumes, one dot a case", len(names)) as axes:
        for number, values in volumes.items():
            axes.scatter(values, number + jitter.uniform(-0.25, 0.25, len(values)), 9, color=plot_colour(number))
        means = [sum(values) / len(values) for values in volumes.values()] or [1]
        axes.set(xlabel="mL", xscale="log" if max(means) > 10 * min(means) else "linear")
        name_rows(axes, names)
    with plot(plots, "Voxel size, one dot a case; the line is the target") as axes:
        spacings = np.array([facts.spacing for _, facts in survey.imaged])
        for axis, target in enumerate(survey.config.preprocess.spacing or np.median(spacings, axis=0)):
            axes.scatter(spacings[:, axis], axis + jitter.uniform(-0.25, 0.25, len(spacings)), 9, color="#4878a8")
            axes.vlines(target, axis - 0.4, axis + 0.4, "black")
        axes.set(xlabel="mm", xlim=(0, None), yticks=range(3), yticklabels=["axis 0", "axis 1", "axis 2"])
        axes.invert_yaxis()
    for channel, modality in enumerate(survey.config.data.modality):
        window = survey.config.preprocess.window_of(channel)
        title = f"Intensities in channel {channel} ({modality}), one line a case" + "; the window is grey" * bool(
            window
        )
        with plot(plots, title, len(names)) as axes:
            spans = []
            for number, cases in intensities.items():
                ends = np.array([(q[channel][1], q[channel][-2]) for q in cases if channel < len(q)]).reshape(-1, 2)
                axes.hlines(number + np.linspace(-0.3, 0.3, len(ends)), *ends.T, color=plot_colour(number), lw=0.8)
                spans += np.abs(ends).max(axis=1).tolist()
            if window:
                axes.axvspan(*window, color="0.88", zorder=0)
            wide = spans and max(spans) > 30 * np.median(spans)
            axes.set(xlabel="the middle 95% of the class's voxels", xscale="symlog" if wide else "linear")
            name_rows(axes, names)
    return plots
