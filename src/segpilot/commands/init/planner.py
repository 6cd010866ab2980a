"""`segpilot init`: look at a data set, and decide each key in turn."""

import math
from dataclasses import dataclass

from segpilot.commands.init import draft, recipe
from segpilot.commands.init.anatomy import measure_anatomy
from segpilot.commands.init.draft import Entries, Source
from segpilot.commands.init.pretrained import PretrainedSizer, preprocessing_entries
from segpilot.commands.init.sizes import is_coarsened
from segpilot.commands.init.sizing import Budget, Sizer, Sizing
from segpilot.config import Config
from segpilot.config.yaml_text import Entry
from segpilot.datasets.findings import Finding
from segpilot.preflight.run import Report, check
from segpilot.progress import Progress

ERASED = "class-erased"  # the preflight's code for structures that fall between the voxels of a coarser grid
MOST_ERASED = 0.1  # so one thin class among many doesn't decide the spacing for all


@dataclass(frozen=True)
class Planned:
    entries: Entries
    report: Report  # the preflight's, on those entries
    sizing: Sizing


def make_plan(source: Source, budget: Budget, progress: Progress, weights: str | None = None) -> Planned:
    """Settle what the data means, then its preprocessing, and then the size of the run."""
    given = source.given_keys()
    report = draft.first_look(source, progress)
    entries = draft.data_entries(source, report)
    entries["preprocess.orientation"] = recipe.orientation(report.survey)
    survey = draft.check_and_cure(entries, given, progress).survey

    entries["data.root"] = Entry(entries["data.root"].value, draft.describe_split(survey))
    entries = draft.region_entries(survey) | entries
    entries.setdefault("preprocess.spacing", recipe.native_spacing(survey))
    entries["preprocess.window"] = recipe.window(survey)
    if weights:
        entries |= preprocessing_entries(weights, survey.config, entries)
    else:
        entries = recipe.padding(survey) | entries
    native = draft.check_and_cure(entries, given, progress)

    classes = entries["num_classes"]
    entries["num_classes"] = Entry(classes.value, f"{classes.reason} {where_num_classes_goes(native.config)}")

    anatomy = measure_anatomy(native.survey, progress)
    coarsest = math.inf
    while True:
        sizer = (PretrainedSizer if weights else Sizer)(entries, native.survey, anatomy, budget, coarsest)
        sizing = sizer.choose()
        planned = sizer.entries_for(sizing)
        report = check(draft.as_config(planned), progress)
        if weights or not is_coarsened(sizing.candidate, anatomy):
            return Planned(planned, report, sizing)
        loses_a_class = _lost_classes(report) - _lost_classes(native)
        if not loses_a_class and _erased_share(report) - _erased_share(native) <= MOST_ERASED:
            break
        # The labels that were measured had nothing as small as what the coarser spacing erases in others.
        coarsest = min(sizing.candidate.geometry.spacing) / 1.5

    if (errors := _erasures(report, "error")) and not _erasures(native, "error"):
        reason = (
            f"{' '.join(error.summary for error in errors)} The plan accepts that, since all other classes gain from "
            "the wider view. If you need such thin structures, give init more --minutes, or plan for a GPU."
        )
        planned["preflight.accept"] = Entry(report.config.preflight.accept | {ERASED: ["all"]}, reason, is_assumed=True)
        report = check(draft.as_config(planned), progress)
    return Planned(planned, report, sizing)


def where_num_classes_goes(config: Config) -> str:
    network = "the network's out_channels, " if config.train_on == "classes" else ""
    return f"Write it only once: it goes to {network}both AsDiscrete post-transforms, the loss and the label check."


def _erasures(report: Report, *severities: str) -> list[Finding]:
    return [finding for finding in report.findings if finding.code == ERASED and finding.severity in severities]


def _erased_share(report: Report) -> float:
    """Of all classes in all training labels, the share of which preprocessing loses much."""
    erased = sum(len(finding.affected) for finding in _erasures(report, "warning", "error"))
    labels = [label for labels in report.survey.by_class.values() for label in labels if label.case.part == "training"]
    return erased / max(1, len(labels))


def _lost_classes(report: Report) -> set[int]:
    """The classes of which preprocessing leaves nothing to train on."""
    return {
        number
        for number, labels in report.survey.by_class.items()
        if not any(label.shape.survives for label in labels if label.case.part == "training")
    }
