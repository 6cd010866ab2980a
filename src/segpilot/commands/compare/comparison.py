"""Runs side by side, on the cases that they share."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import stdtrit

from segpilot.commands.compare.code import code_warnings, read_code
from segpilot.commands.compare.config_differences import (
    ConfigDifference,
    config_differences,
    read_flat_config,
    seed_groups,
    setting_names,
)
from segpilot.errors import SegpilotError
from segpilot.evaluation.runs import comparable_metrics, read_scores
from segpilot.evaluation.scores import (
    Bootstrap,
    CaseScores,
    Column,
    Interval,
    Scores,
    StructureScores,
    describe_intervals,
    mean,
)
from segpilot.text import counted, listed

HEADLINE_METRICS = ("dice", "surface_dice", "hd95_mm")
NAMES_SHOWN = 5
SAME_VOLUME = 1e-4  # a relative tolerance, since two formats round the spacing of one mask differently

Row = list[StructureScores]  # one structure in one run, with an entry for each shared case


@dataclass(frozen=True)
class Result:
    """The mean of a metric in a setting, and its difference from the baseline, which is the first run's setting."""

    mean: float | None
    difference: float | None = None
    interval: Interval | None = None  # the confidence interval of the difference
    sd: float | None = None  # the sample standard deviation between a setting's runs
    covers_seeds: bool = False  # whether the interval includes the variation between seeds
    runs: list["Result"] = field(default_factory=list)  # each of the setting's runs by itself, against the first run

    @property
    def is_clear(self) -> bool:
        """Whether neither the choice of cases nor that of the seeds explains the difference."""
        return self.covers_seeds and self.interval is not None and not self.interval.low <= 0 <= self.interval.high

    def text(self, column: Column) -> str:
        if self.sd is None:
            return column.text(self.mean)
        return f"{column.text(self.mean)} ± {column.text(self.sd)}"


@dataclass(frozen=True)
class ComparedStructure:
    name: str
    id: int | None  # in the first run; a region has none
    metrics: dict[str, list[Result]]  # the settings' `Result.runs`, in the order of the comparison's runs


@dataclass(frozen=True)
class ComparedCase:
    name: str
    mean_dice: list[float | None]  # one for each run


@dataclass(frozen=True)
class Setting:
    """The runs that differ in nothing but their seed: a row of the table."""

    name: str
    runs: list[str]
    means: dict[str, Result]  # over the classes, by metric
    structures: list[dict[str, Result]]  # for each of the comparison's structures, by metric

    @property
    def mean_dice(self) -> Result:
        return self.means["dice"]


@dataclass(frozen=True)
class TableColumn:
    title: str
    format: Column
    cells: list[Result]  # one for each setting

    def is_best(self, cell: Result) -> bool:
        values = [each.mean for each in self.cells if each.mean is not None]
        if len(values) < 2:
            return False
        best = min(values) if self.format.metric.endswith("_mm") else max(values)
        return self.format.text(cell.mean) == self.format.text(best)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """`settings` holds the results, the best Dice first. `mean_dice`, `classes` and `regions` list them again by run.

    Example:
        comparison = segpilot.compare(["runs/unetr", "runs/dynunet"])
        for setting in comparison.settings:
            print(setting.name, setting.mean_dice.difference, setting.mean_dice.interval)
    """

    runs: list[str]
    settings: list[Setting]
    columns: dict[str, Column]  # the metrics that are compared
    mean_dice: list[Result]
    classes: list[ComparedStructure]
    regions: list[ComparedStructure]
    cases: list[ComparedCase]  # the cases that all runs have
    unshared_cases: list[list[str]]  # for each run, its cases that another run lacks
    method: str  # a text that says how the intervals were computed
    warnings: list[str]  # what limits the comparison
    config: list[ConfigDifference] | None = None  # None if a run's config isn't known

    @property
    def structures(self) -> list[ComparedStructure]:
        return self.classes + self.regions

    @property
    def baseline(self) -> Setting:
        """The setting of the first run, from which differences are taken."""
        return next(setting for setting in self.settings if self.runs[0] in setting.runs)

    @property
    def others(self) -> list[Setting]:
        return [setting for setting in self.settings if setting is not self.baseline]

    @property
    def mean_columns(self) -> list[TableColumn]:
        """The table's first columns: means over the classes."""
        columns = [self.columns[metric] for metric in HEADLINE_METRICS if metric in self.columns]
        return [TableColumn(each.title, each, [row.means[each.metric] for row in self.settings]) for each in columns]

    def structure_columns(self, metric: str = "dice") -> list[TableColumn]:
        columns = []
        for index, structure in enumerate(self.structures):
            cells = [setting.structures[index][metric] for setting in self.settings]
            columns.append(TableColumn(structure.name, self.columns[metric], cells))
        return columns

    @property
    def config_rows(self) -> list[list[str]]:
        """Each key in which the settings differ, and then its value in each."""
        firsts = [self.runs.index(setting.runs[0]) for setting in self.settings]
        rows = [[entry.key, *(entry.texts[index] for index in firsts)] for entry in self.config or ()]
        return [row for row in rows if len(set(row[1:])) > 1]

    @property
    def caption(self) -> str:
        caption = f"Means on {counted(len(self.cases), 'shared case')}."
        if len(self.settings) < len(self.runs):
            caption += " ± is the standard deviation between seeds."
        return caption

    def as_json(self) -> dict[str, Any]:
        content = asdict(self)
        del content["columns"]
        return {"format": 1, **content}


def compare_runs(paths: Sequence[Path]) -> Comparison:
    """Compare the stored scores of two or more runs. Cases and structures are matched by name."""
    runs = [str(path) for path in paths]
    scores = [read_scores(path) for path in paths]
    configs = [read_flat_config(path) for path in paths]
    codes = [read_code(path) for path in paths]
    warnings: list[str] = []
    cases = _shared_cases(runs, scores, warnings)
    classes = _shared_rows(runs, cases, "classes", warnings)
    regions = _shared_rows(runs, cases, "regions", warnings)
    if not classes:
        raise SegpilotError(f"The runs share no class. {warnings[-1]}")
    metrics, remarks = comparable_metrics(scores)
    warnings += [f"Not compared: {remark}" for remark in remarks]
    if relabelled := _relabelled(cases[0], classes):
        names = listed(relabelled, NAMES_SHOWN)
        warnings.append(f"The runs were scored against different true masks of {names}: the true volumes differ.")
    warnings += [f"{run}: {text}" for run, of_run in zip(runs, scores, strict=True) for text in of_run.warnings()]
    without_config = [run for run, config in zip(runs, configs, strict=True) if not config]
    if without_config:
        warnings.append(f"The configs are not compared, since there is no config.yaml for {listed(without_config)}.")
    warnings += code_warnings(runs, codes)

    patients = []
    for in_each_run in zip(*cases, strict=True):
        patients.append(next((case.patient for case in in_each_run if case.patient), in_each_run[0].name))
    bootstrap = Bootstrap(patients)
    groups = seed_groups(configs, codes)

    settings = []
    tables = [
        {metric: _results(structures, metric, groups, bootstrap) for metric in metrics}
        for structures in (classes, *([rows] for rows in classes + regions))
    ]
    for number, name in enumerate(setting_names(paths, groups)):
        means, *by_structure = ({metric: table[metric][number] for metric in metrics} for table in tables)
        settings.append(Setting(name, [runs[index] for index in groups[number]], means, by_structure))

    def in_order_of_runs(results: list[Result]) -> list[Result]:
        unordered = [run for result in results for run in result.runs]
        return [unordered[index] for index in np.argsort(np.concatenate(groups))]

    structures = []
    for rows, table in zip(classes + regions, tables[1:], strict=True):
        by_metric = {metric: in_order_of_runs(results) for metric, results in table.items()}
        structures.append(ComparedStructure(rows[0][0].name, rows[0][0].id, by_metric))

    compared_cases = []
    for index, case in enumerate(cases[0]):
        mean_dice = [mean(row[index].dice for row in rows_of_run) for rows_of_run in zip(*classes, strict=True)]
        compared_cases.append(ComparedCase(case.name, mean_dice))
    shared_names = {case.name for case in cases[0]}
    return Comparison(
        runs=runs,
        settings=sorted(settings, key=lambda setting: -(setting.mean_dice.mean or 0)),
        columns={metric: scores[0].columns[metric] for metric in metrics},
        mean_dice=in_order_of_runs(tables[0]["dice"]),
        classes=structures[: len(classes)],
        regions=structures[len(classes) :],
        cases=compared_cases,
        unshared_cases=[[case.name for case in of_run.cases if case.name not in shared_names] for of_run in scores],
        method=describe_intervals(patients) + _describe_seeds(settings),
        warnings=warnings,
        config=None if without_config else config_differences(configs),
    )


def _describe_seeds(settings: Sequence[Setting]) -> str:
    """What the intervals say about the seeds, with a space before each sentence."""
    compared = [setting for setting in settings if setting.mean_dice.interval]
    single = [setting.name for setting in compared if not setting.mean_dice.covers_seeds]
    text = " They are widened by the variation between seeds." if len(single) < len(compared) else ""
    if single:
        text += (
            f" There is only one run each of {listed([settings[0].name, *single])}, so another seed might undo their "
            "differences. Train three seeds of each to tell."
        )
    return text


def _shared_cases(runs: Sequence[str], scores: Sequence[Scores], warnings: list[str]) -> list[list[CaseScores]]:
    """For each run, the cases that all runs have, in one order."""
    by_name = [{case.name: case for case in of_run.cases} for of_run in scores]
    shared = sorted(set(by_name[0]).intersection(*by_name))
    if not shared:
        raise SegpilotError(
            f"{listed(runs)} do not share any validation case, so their scores can't be compared. Train them on the "
            "same fold, or score each on one test set with `evaluate --json` and compare those files."
        )
    extras = []
    for run, cases in zip(runs, by_name, strict=True):
        if unshared := sorted(cases.keys() - set(shared)):
            extras.append(f"Left out of {run}: {listed(unshared, NAMES_SHOWN)}.")
    if extras:
        count = counted(len(shared), "case")
        heading = f"The runs do not share all their validation cases, and are compared on {count}."
        warnings.append(" ".join([heading, *extras]))
    return [[cases[name] for name in shared] for cases in by_name]


def _shared_rows(runs: Sequence[str], cases: list[list[CaseScores]], kind: str, warnings: list[str]) -> list[list[Row]]:
    """For each of the classes or regions that all runs have: its row in each run."""
    names = [of_run[0].names_of(kind) for of_run in cases]
    if all(of_run == names[0] for of_run in names):
        positions = [[position] * len(runs) for position in range(len(names[0]))]
    else:
        shared = [name for name in names[0] if all(name in of_run for of_run in names)]
        positions = [[of_run.index(name) for of_run in names] for name in shared]
    if any(len(of_run) > len(positions) for of_run in names):
        each = [f"{run} has {listed(of_run) or 'none'}" for run, of_run in zip(runs, names, strict=True)]
        warnings.append(f"Only the {kind} that all runs have, by name, are compared: {'; '.join(each)}.")

    structures = []
    for in_each_run in positions:
        rows = []
        for of_run, position in zip(cases, in_each_run, strict=True):
            rows.append([getattr(case, kind)[position] for case in of_run])
        structures.append(_annotated_in_all(rows))
    return structures


def _annotated_in_all(rows: list[Row]) -> list[Row]:
    """If one run doesn't score a structure in a case, drop that score from all runs."""
    for index, in_each_run in enumerate(zip(*rows, strict=True)):
        if not all(scores.is_annotated for scores in in_each_run):
            for row in rows:
                row[index] = StructureScores(id=row[index].id, name=row[index].name)
    return rows


def _relabelled(cases: list[CaseScores], classes: list[list[Row]]) -> list[str]:
    """The cases whose true volumes differ between runs, and which were therefore scored against different masks."""
    relabelled = set()
    for first, *others in classes:
        for row in others:
            for case, one, other in zip(cases, first, row, strict=True):
                size = "truth_voxels" if one.truth_ml is None else "truth_ml"
                if not math.isclose(one.value(size) or 0, other.value(size) or 0, rel_tol=SAME_VOLUME):
                    relabelled.add(case.name)
    return sorted(relabelled)


def _results(structures: list[list[Row]], metric: str, groups: list[list[int]], bootstrap: Bootstrap) -> list[Result]:
    """Each setting's mean over cases, then structures, then runs, and its paired difference from the first setting."""
    by_run = []
    for rows_of_run in zip(*structures, strict=True):
        by_run.append([[scores.value(metric) for scores in row] for row in rows_of_run])
    means = [mean(mean(row) for row in values) for values in by_run]
    resampled = np.array([bootstrap.means(values) for values in by_run])

    def result(group: list[int], baseline: list[int]) -> Result:
        own, first = ([value for run in runs if (value := means[run]) is not None] for runs in (group, baseline))
        alone = Result(mean(own), sd=statistics.stdev(own) if len(own) > 1 else None)
        if group == baseline or not own or not first:
            return alone
        difference = statistics.fmean(own) - statistics.fmean(first)
        interval = Interval.of(resampled[group].mean(axis=0) - resampled[baseline].mean(axis=0))
        margin = seed_margin(own, first)
        if interval and margin is not None:  # the errors from the cases and from the seeds add in squares
            below = math.hypot(difference - interval.low, margin)
            above = math.hypot(interval.high - difference, margin)
            interval = Interval(difference - below, difference + above)
        return replace(alone, difference=difference, interval=interval, covers_seeds=margin is not None)

    return [replace(result(group, groups[0]), runs=[result([run], [0]) for run in group]) for group in groups]


def seed_margin(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Half the width of Welch's 95% interval for the difference of two settings, given each run's score.

    A setting with one run is taken to vary as much as the other. With one run each, the margin isn't known.
    """
    repeated = [values for values in (first, second) if len(values) > 1]
    if not repeated:
        return None
    if len(repeated) == 1:
        count = len(repeated[0])
        return float(stdtrit(count - 1, 0.975) * statistics.stdev(repeated[0]) * math.sqrt(1 + 1 / count))
    counts = np.array([len(values) for values in repeated])
    squared_errors = np.array([statistics.variance(values) for values in repeated]) / counts
    if not squared_errors.any():
        return 0.0
    degrees_of_freedom = squared_errors.sum() ** 2 / (squared_errors**2 / (counts - 1)).sum()
    return float(stdtrit(degrees_of_freedom, 0.975) * math.sqrt(squared_errors.sum()))
