"""The scores of a set of cases, which is what metrics.json holds. Means are over cases, and then over classes."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import ConfigDict

from segpilot.evaluation.agreement import Agreement, Spread
from segpilot.evaluation.keep_pieces import KeepPiecesGain, KeepTrial, best_gain
from segpilot.text import counted, listed

RESAMPLES = 2000
SEED = 0  # fixed, so that the same scores always give the same intervals
METRICS = ("dice", "iou", "precision", "recall", "surface_dice", "hd95_mm", "mean_surface_distance_mm")
VOLUMES = ("truth_ml", "prediction_ml")
VOXELS = ("truth_voxels", "prediction_voxels")
BUILT_IN = (*METRICS, *VOLUMES, *VOXELS)
KINDS = ("classes", "regions")
FEWEST_PATIENTS = 4  # resampling fewer shows next to nothing of the spread, and gives a falsely narrow interval
MICROSCOPIC_MM = 0.1  # with a tolerance below this, distances are shown in micrometres
TRAINED_ON = "predictions of cases that a model trained on"  # a kind of `LeftOut`


@dataclass(frozen=True)
class Interval:
    """A 95% confidence interval."""

    low: float
    high: float

    @classmethod
    def of(cls, resampled: np.ndarray) -> "Interval | None":
        """The middle 95% of a figure's values in the resamples. None if it has no value in any."""
        values = resampled[~np.isnan(resampled)]
        return cls(*np.percentile(values, [2.5, 97.5]).tolist()) if len(values) else None


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that aren't None, or None if all are."""
    present = [value for value in values if value is not None]
    return sum(present) / len(present) if present else None


class Bootstrap:
    """Samples of the patients, drawn with replacement, each with all its cases. `patients` has one for each case.

    Every figure is taken on the same samples, so the difference of two results is a paired difference.
    """

    def __init__(self, patients: Sequence[str]) -> None:
        names, self._patient_of_case = np.unique(patients, return_inverse=True)
        chances = np.full(len(names), 1 / len(names))
        random = np.random.default_rng(SEED)
        self._times_drawn = random.multinomial(len(names), chances, size=RESAMPLES).astype(float)

    def means(self, structures: Sequence[Sequence[float | None]]) -> np.ndarray:
        """For each sample, the mean over its cases and then over the structures. All NaN with too few patients.

        Each structure has a value for each case, or None where it wasn't scored.
        """
        values = np.array(structures, dtype=float).T
        sums = np.zeros((self._times_drawn.shape[1], len(structures)))
        counts = np.zeros_like(sums)
        np.add.at(sums, self._patient_of_case, np.nan_to_num(values))
        np.add.at(counts, self._patient_of_case, ~np.isnan(values))
        if counts.any(axis=1).sum() < FEWEST_PATIENTS:
            return np.full(RESAMPLES, np.nan)

        with np.errstate(invalid="ignore"):  # a sample may have no case with the structure
            over_cases = (self._times_drawn @ sums) / (self._times_drawn @ counts)
            return np.nansum(over_cases, axis=1) / (~np.isnan(over_cases)).sum(axis=1)


@dataclass(frozen=True)
class Lesions:
    """Counts of a structure's connected components."""

    found: int  # true components that the prediction overlaps
    missed: int  # true components that it doesn't
    false: int  # false positives: predicted components that overlap no true one


@dataclass(frozen=True, kw_only=True)
class StructureScores:
    """The scores of one class or region. A metric is None if the structure is in neither mask, or isn't annotated."""

    id: int | None = None  # a region has none
    name: str
    dice: float | None = None
    iou: float | None = None
    precision: float | None = None
    recall: float | None = None
    surface_dice: float | None = None
    hd95_mm: float | None = None
    mean_surface_distance_mm: float | None = None
    truth_ml: float | None = None  # None for a 2D picture, and without a pixel size
    prediction_ml: float | None = None
    truth_voxels: float | None = None
    prediction_voxels: float | None = None
    lesions: Lesions | None = None
    own: dict[str, float | None] = field(default_factory=dict)  # those of evaluation.metrics, by name

    @property
    def is_annotated(self) -> bool:
        return self.truth_ml is not None or self.truth_voxels is not None

    @property
    def is_in_truth(self) -> bool:
        return bool(self.truth_ml or self.truth_voxels)

    @property
    def is_predicted(self) -> bool:
        return bool(self.prediction_ml or self.prediction_voxels)

    @property
    def volumes(self) -> tuple[float, float]:
        """The true and the predicted volume: in mL, or in voxels where there are no mL."""
        if self.truth_ml is None:
            return self.truth_voxels or 0, self.prediction_voxels or 0
        return self.truth_ml, self.prediction_ml or 0

    def value(self, metric: str) -> float | None:
        """A metric or a volume by its name, whether built in or one's own."""
        return getattr(self, metric) if metric in BUILT_IN else self.own.get(metric)

    def as_json(self) -> dict[str, Any]:
        content = asdict(self)
        if self.id is None:
            del content["id"]
        own = content.pop("own")
        return content | own


@dataclass(frozen=True, kw_only=True)
class MeanScores(StructureScores):
    """A structure's means over the cases. Its `lesions` are sums over them."""

    cases: int  # in which it was scored
    missed: int  # cases in which the true mask has it, and the prediction overlaps none of it
    invented: int  # cases in which only the prediction has it
    intervals: dict[str, Interval | None]  # by metric
    spreads: dict[str, Spread | None]  # by metric
    volume_agreement: Agreement | None  # over the cases in which it was scored, in the unit of `volumes`


@dataclass(frozen=True, kw_only=True)
class CaseScores:
    name: str
    patient: str | None = None
    group: str | None = None  # its value in the column that `Scores.by` names
    distance_unit: Literal["mm", "pixels"] = "mm"  # pixels, if the files state no size
    classes: list[StructureScores]
    regions: list[StructureScores]
    keep_trials: list[KeepTrial] = field(default_factory=list)

    @property
    def structures(self) -> list[StructureScores]:
        return self.classes + self.regions

    def names_of(self, kind: str) -> list[str]:
        """`kind` is one of KINDS."""
        return [structure.name for structure in getattr(self, kind)]

    @property
    def mean_dice(self) -> float | None:
        return mean(structure.dice for structure in self.classes)

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "patient": self.patient,
            "group": self.group,
            "distance_unit": self.distance_unit,
            "mean_dice": self.mean_dice,
            "classes": [structure.as_json() for structure in self.classes],
            "regions": [structure.as_json() for structure in self.regions],
            "keep_trials": [asdict(trial) for trial in self.keep_trials],
        }


@dataclass(frozen=True)
class Postprocessing:
    """The post-processing that a stored run chose for itself, and what it did to the validation cases' score."""

    keep_pieces: dict[str, int]  # the config's own
    cases: list[str]  # the training cases whose labels it was chosen from
    mean_dice_with: float | None
    mean_dice_without: float | None
    min_component_ml: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        rules = [
            f"keeps the largest {counted(count, 'component')} of {name}" for name, count in self.keep_pieces.items()
        ]
        if self.min_component_ml:
            limits = [f"{name} under {limit:g} mL" for name, limit in self.min_component_ml.items()]
            rules.append(f"removes stray components of {listed(limits)}")
        if not rules:
            return "No post-processing was chosen, since the training labels have very small connected components."
        choice = f"Post-processing {listed(rules)}."
        if self.mean_dice_with is None or self.mean_dice_without is None:
            return choice
        return f"{choice} Mean Dice is {self.mean_dice_with:.4f} with it, and {self.mean_dice_without:.4f} without."


@dataclass(frozen=True)
class NeverFound:
    """A class that a run finds in none of the training cases that were tried."""

    name: str
    cause: str  # the likely one, with its cure


def describe_never_found(entries: Sequence[NeverFound]) -> list[str]:
    """One warning for all the classes that share a cause."""
    names_by_cause: dict[str, list[str]] = {}
    for entry in entries:
        names_by_cause.setdefault(entry.cause, []).append(entry.name)
    return [
        f"The model never finds {listed(names, 5)}: Dice stays near 0, even in cases that it trained on. {cause}"
        for cause, names in names_by_cause.items()
    ]


@dataclass(frozen=True)
class Column:
    """How tables show a metric."""

    metric: str
    title: str
    digits: int = 3
    factor: float = 1  # from the stored unit to that of the title

    def text(self, value: float | None, sign: str = "") -> str:
        return "-" if value is None else f"{value * self.factor:{sign},.{self.digits}f}"

    def span(self, interval: Interval | None, sign: str = "") -> str:
        return f"{self.text(interval.low, sign)} to {self.text(interval.high, sign)}" if interval else "-"

    def quartiles(self, spread: Spread | None) -> str:
        """As in '0.850 (0.810 to 0.900)'."""
        return f"{self.text(spread.median)} ({self.text(spread.q1)} to {self.text(spread.q3)})" if spread else "-"


@dataclass(frozen=True)
class LeftOut:
    """Files among the predictions or the true masks that were not scored, and what they are."""

    kind: str
    files: list[str]


@dataclass(frozen=True)
class Exchange:
    """True masks that seem to number their classes otherwise than the predictions do."""

    cases: list[str]
    predicted_as: dict[str, str]  # by the names of the classes
    truth_map: str  # the value of --truth-map that would undo it

    def __str__(self) -> str:
        moves = listed((f"{true} is predicted as {predicted}" for true, predicted in self.predicted_as.items()), 4)
        return (
            f"Classes are exchanged in {counted(len(self.cases), 'case')} ({listed(self.cases, 3)}): {moves}. "
            "Unless the model confuses them, these true masks use other numbers, and the scores are wrong. "
            f'Then score those cases with --truth-map "{self.truth_map}".'
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Scores:
    """The scores of every case, with their means and 95% bootstrap intervals.

    Example:
        scores = segpilot.evaluate("masks", "labels", run="runs/mine")
        print(scores.mean_dice, scores.mean_dice_interval)
        for structure in scores.classes:
            print(structure.name, structure.dice, structure.hd95_mm)
    """

    __pydantic_config__ = ConfigDict(allow_inf_nan=False)  # for reading stored scores

    cases: list[CaseScores]
    tolerance_mm: float
    own_metrics: list[str] = field(default_factory=list)
    step: int | None = None  # of the checkpoint, for a run's validation cases
    unscored: list[str] = field(default_factory=list)  # the validation cases that a smoke test has skipped
    postprocessing: Postprocessing | None = None
    never_found: list[NeverFound] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    trained_on: list[str] = field(default_factory=list)  # cases that are scored, though a model trained on them
    exchange: Exchange | None = None
    by: str | None = None  # the column of the table of cases that gives the `groups`

    def __repr__(self) -> str:
        return f"Scores(mean_dice={self.mean_dice}, cases={len(self.cases)})"

    @property
    def mean_dice(self) -> float | None:
        """Over the foreground classes. It is None if no mask holds any."""
        return self.mean_of_classes("dice")

    @cached_property
    def mean_dice_interval(self) -> Interval | None:
        """None with too few patients."""
        by_class = zip(*(case.classes for case in self.cases), strict=True)
        dice = [[scores.dice for scores in per_case] for per_case in by_class]
        return Interval.of(self._bootstrap.means(dice))

    @cached_property
    def classes(self) -> list[MeanScores]:
        by_class = zip(*(case.classes for case in self.cases), strict=True)
        return [self._averaged(per_case) for per_case in by_class]

    @cached_property
    def regions(self) -> list[MeanScores]:
        by_region = zip(*(case.regions for case in self.cases), strict=True)
        return [self._averaged(per_case) for per_case in by_region]

    @cached_property
    def groups(self) -> dict[str, "Scores"]:
        """The scores of each subgroup, by its value in the column `by`."""
        groups = {}
        for value in sorted({case.group for case in self.cases if case.group}):
            cases = [case for case in self.cases if case.group == value]
            groups[value] = Scores(cases=cases, tolerance_mm=self.tolerance_mm, own_metrics=self.own_metrics)
        return groups

    @cached_property
    def keep_pieces_gain(self) -> KeepPiecesGain | None:
        """None if no setting of `inference.keep_pieces` would have raised the mean Dice, or if the Dice is in doubt."""
        if self.exchange:
            return None
        dice = [{each.id: each.dice for each in case.classes if each.id} for case in self.cases]
        names = {each.id: each.name for each in self.cases[0].classes if each.id}
        return best_gain(dice, [case.keep_trials for case in self.cases], names)

    @property
    def structures(self) -> list[MeanScores]:
        return self.classes + self.regions

    @property
    def metrics(self) -> list[str]:
        """The names of the built-in metrics and of one's own."""
        return [*METRICS, *self.own_metrics]

    @property
    def distance_unit(self) -> str:
        return self.cases[0].distance_unit

    @property
    def volume_unit(self) -> str:
        return "mL" if any(structure.truth_ml is not None for structure in self.classes) else "pixels"

    @property
    def tolerance(self) -> str:
        """That of the surface Dice, with its unit."""
        unit, factor = self._shown_unit
        return f"{self.tolerance_mm * factor:g} {unit}"

    @property
    def columns(self) -> dict[str, Column]:
        """By metric."""
        unit, factor = self._shown_unit
        digits = 2 if unit == "µm" else 1
        columns = [
            Column("dice", "Dice"),
            Column("iou", "IoU"),
            Column("precision", "precision"),
            Column("recall", "recall"),
            Column("surface_dice", "surface Dice"),
            Column("hd95_mm", f"HD95 ({unit})", digits, factor),
            Column("mean_surface_distance_mm", f"ASSD ({unit})", digits, factor),
            *(Column(metric, metric) for metric in self.own_metrics),
        ]
        return {column.metric: column for column in columns}

    @property
    def _shown_unit(self) -> tuple[str, float]:
        if self.distance_unit == "mm" and self.tolerance_mm < MICROSCOPIC_MM:
            return "µm", 1000
        return self.distance_unit, 1

    def mean_of_classes(self, metric: str) -> float | None:
        return mean(structure.value(metric) for structure in self.classes)

    @property
    def patients(self) -> list[str]:
        """The patient of each case. A case whose patient isn't known counts as a patient of its own."""
        return [case.patient or case.name for case in self.cases]

    def warnings(self) -> list[str]:
        """What anyone who quotes the figures has to be told."""
        warnings = describe_never_found(self.never_found)
        if self.unscored:
            warnings.append(
                f"These are not the run's full scores, since a smoke test skips {listed(self.unscored, 3)}. "
                "`segpilot train --resume` scores all validation cases."
            )
        if self.trained_on:
            warnings.append(f"A model trained on {listed(self.trained_on, 5)}, which flatters the score.")
        if self.exchange:
            warnings.append(str(self.exchange))
        return warnings

    def remarks(self) -> list[str]:
        """What a reader of the figures needs to know, in sentences."""
        remarks = [describe_intervals(self.patients)]
        too_rare = [structure.name for structure in self.structures if not structure.intervals["dice"]]
        if self.mean_dice_interval and too_rare:
            remarks.append(f"Too few patients have {listed(too_rare)} for an interval.")
        if self.distance_unit == "pixels":
            remarks.append("The files state no pixel size, so distances are in pixels, and there are no volumes in mL.")
        partly_annotated = [case for case in self.cases if not all(entry.is_annotated for entry in case.classes)]
        if partly_annotated:
            remarks.append(
                f"In {counted(len(partly_annotated), 'case')}, only the classes of labels.annotated are scored."
            )
        for entry in self.left_out:
            if entry.kind == TRAINED_ON:
                remarks.append(
                    f"Left out, since a model trained on them: {counted(len(entry.files), 'case')}. "
                    "--include-trained scores them too."
                )
        if self.postprocessing:
            remarks.append(str(self.postprocessing))
        if not self.keep_pieces_gain and not self.exchange and any(case.keep_trials for case in self.cases):
            remarks.append(
                "Removing all but each structure's largest components would not have raised the mean Dice by 0.001."
            )
        return remarks

    def as_json(self) -> dict[str, Any]:
        """The content of metrics.json. `evaluation.runs.read_scores` reads it back."""
        gain = self.keep_pieces_gain
        content = {
            "format": 1,
            **self._means_as_json(),
            "tolerance_mm": self.tolerance_mm,
            "distance_unit": self.distance_unit,
            "surface_dice_by": "area",
            "own_metrics": self.own_metrics,
            "cases": [case.as_json() for case in self.cases],
            "keep_pieces_gain": gain and asdict(gain) | {"line": gain.line},
            "unscored": self.unscored,
            "never_found": [asdict(entry) for entry in self.never_found],
            "left_out": [asdict(entry) for entry in self.left_out],
            "trained_on": self.trained_on,
            "exchange": self.exchange and asdict(self.exchange),
        }
        if self.by:
            content["by"] = self.by
            content["groups"] = {
                value: group._means_as_json() | {"cases": [case.name for case in group.cases]}
                for value, group in self.groups.items()
            }
        if self.step is not None:
            content["step"] = self.step
        if self.postprocessing:
            content["postprocessing"] = asdict(self.postprocessing)
        return content

    def _means_as_json(self) -> dict[str, Any]:
        return {
            "mean_dice": self.mean_dice,
            "mean_dice_interval": self.mean_dice_interval and asdict(self.mean_dice_interval),
            "classes": [structure.as_json() for structure in self.classes],
            "regions": [structure.as_json() for structure in self.regions],
        }

    @cached_property
    def _bootstrap(self) -> Bootstrap:
        return Bootstrap(self.patients)

    def _averaged(self, per_case: Sequence[StructureScores]) -> MeanScores:
        values = {metric: [scores.value(metric) for scores in per_case] for metric in (*BUILT_IN, *self.own_metrics)}
        return MeanScores(
            id=per_case[0].id,
            name=per_case[0].name,
            **{metric: mean(values[metric]) for metric in BUILT_IN},
            lesions=_all_lesions(per_case),
            own={metric: mean(values[metric]) for metric in self.own_metrics},
            cases=sum(scores.dice is not None for scores in per_case),
            missed=sum(scores.is_in_truth and not scores.dice for scores in per_case),
            invented=sum(scores.is_predicted and not scores.is_in_truth for scores in per_case),
            intervals={metric: Interval.of(self._bootstrap.means([values[metric]])) for metric in self.metrics},
            spreads={metric: Spread.of(values[metric]) for metric in self.metrics},
            volume_agreement=Agreement.of([scores.volumes for scores in per_case if scores.dice is not None]),
        )


def describe_intervals(patients: Sequence[str]) -> str:
    """A sentence on what was resampled, given the patient of each case."""
    count = len(set(patients))
    if count < FEWEST_PATIENTS:
        return (
            f"There are no intervals: from {counted(count, 'patient')} they would be falsely narrow. "
            f"They need at least {FEWEST_PATIENTS}."
        )
    if count < len(patients):
        return f"The 95% intervals come from resampling the {count:,} patients."
    return f"The 95% intervals come from resampling the {count:,} cases, each of which counts as one patient."


def _all_lesions(per_case: Sequence[StructureScores]) -> Lesions | None:
    annotated = [scores for scores in per_case if scores.is_annotated]
    counts = [scores.lesions for scores in annotated if scores.lesions]
    if len(counts) < len(annotated):
        return None
    return Lesions(
        found=sum(lesions.found for lesions in counts),
        missed=sum(lesions.missed for lesions in counts),
        false=sum(lesions.false for lesions in counts),
    )
