"""Orientation, spacing and intensity scaling, from the training cases alone."""

import math

import numpy as np

from segpilot.config.yaml_text import Entry
from segpilot.preflight.rules_recipe import slice_axes
from segpilot.preflight.survey import Survey
from segpilot.volumes.grid import format_shape, median_spacing

THICK = 3  # times the finest spacing


def orientation(survey: Survey) -> Entry:
    if any(slice_axes(survey)):
        return Entry("slices-last", "The thick slices lie along different axes, so each scan's go last.")
    return Entry("RAS", "Every scan is turned to run right, anterior, superior.")


def spacing(survey: Survey) -> Entry:
    spacings = np.array([facts.spacing for case, facts in survey.imaged if case.part == "training"])
    chosen = list(median_spacing(list(spacings)))
    reason = f"The training cases' median, in mm. They run from {format_shape(spacings.min(0))} to {format_shape(spacings.max(0))}."
    thickest = int(np.argmax(chosen))
    if chosen[thickest] >= THICK * np.median(chosen):
        chosen[thickest] = float(f"{np.percentile(spacings[:, thickest], 10):.5g}")
        reason += " Thick slices resample badly, so their axis has the 10th percentile."
    return Entry(chosen, reason)


def window(survey: Survey) -> Entry:
    modality = survey.config.data.modality
    windows = [_ct_window(survey, index) if name.upper() == "CT" else None for index, name in enumerate(modality)]
    if not any(windows):
        return Entry(None, f"No window: {modality[0]} has no fixed scale, so each scan is z-scored.")
    reason = "Hounsfield units: it spans the middle 99% of every class, with a margin for what surrounds them."
    return Entry(windows[0] if len(windows) == 1 else windows, reason)


def _ct_window(survey: Survey, channel: int) -> list[int] | None:
    ends: dict[int, list[list[float]]] = {}
    for case, facts in survey.imaged:
        for number, entries in survey.classes(facts).items() if case.part == "training" else ():
            quantiles = [entry.intensities[channel] for entry in entries if channel < len(entry.intensities)]
            if number and quantiles:
                ends.setdefault(number, []).extend([q[0], q[-1]] for q in quantiles)
    if not ends:
        return None
    usual = np.array([np.median(rows, axis=0) for rows in ends.values()])
    low, high = usual[:, 0].min(), usual[:, 1].max()
    margin = max(100, 0.1 * (high - low))
    return [math.floor((low - margin) / 10) * 10, math.ceil((high + margin) / 10) * 10]
