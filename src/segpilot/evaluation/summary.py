"""Scores of cases to the content of metrics.json: averaged over cases, and then over classes."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from segpilot.errors import ConfigError
from segpilot.evaluation.metrics import METRICS, VOLUMES
from segpilot.text import listed

Summary = dict[str, Any]


def mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return sum(present) / len(present) if present else None


def summarise(cases: list[dict[str, Any]], tolerance: float) -> Summary:
    """Each case has a "name", and its scores under "classes" and "regions"."""
    cases = sorted(cases, key=lambda case: case["name"])
    classes, regions = (
        [_over_cases(s) for s in zip(*(c[kind] for c in cases), strict=True)] for kind in ("classes", "regions")
    )
    return {
        "format": 1,
        "mean_dice": mean(entry["dice"] for entry in classes),
        "tolerance_mm": tolerance,
        "classes": classes,
        "regions": regions,
        "cases": cases,
    }


def _over_cases(scores: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {
        **{key: scores[0][key] for key in ("id", "name") if key in scores[0]},
        **{metric: mean(entry[metric] for entry in scores) for metric in (*METRICS, *VOLUMES)},
        "cases": sum(entry["dice"] is not None for entry in scores),
        "missed": sum(bool(entry["truth_ml"]) and not entry["prediction_ml"] for entry in scores),
        "invented": sum(bool(entry["prediction_ml"]) and not entry["truth_ml"] for entry in scores),
    }


def pool(runs: Sequence[Path]) -> Summary:
    """The validation cases of several folds, as one sample."""
    summaries = []
    for run in runs:
        try:
            summaries.append(json.loads((run / "metrics.json").read_text(encoding="utf-8")))
        except (OSError, ValueError) as error:
            raise ConfigError(f"{run} is not the folder of a finished run: {error}") from error
    scored = [([e["name"] for e in s["classes"] + s["regions"]], s["tolerance_mm"]) for s in summaries]
    for run, what in zip(runs, scored, strict=True):
        if what != scored[0]:
            raise ConfigError(f"Can't pool: the classes and tolerance of {runs[0]} are {scored[0]}; of {run}, {what}.")
    cases = [case for summary in summaries for case in summary["cases"]]
    if twice := [name for name, count in Counter(case["name"] for case in cases).items() if count > 1]:
        raise ConfigError(f"Can't pool: {listed(twice, 3)} would count twice. Give each fold once.")
    return summarise(cases, summaries[0]["tolerance_mm"])
