"""A config while it is being planned, and the keys that describe the data set."""

from collections.abc import Sequence
from dataclasses import dataclass

from segpilot.config import Config
from segpilot.config.loading import make_config
from segpilot.config.yaml_text import Document, Entry, commented, inline
from segpilot.datasets.completion import regions_to_train_on
from segpilot.datasets.patients import likely_group
from segpilot.datasets.splits import has_own_split
from segpilot.errors import ConfigError, SegpilotError
from segpilot.preflight.findings import Finding
from segpilot.preflight.fixes import fix_entries
from segpilot.preflight.run import UNKNOWN, Report, check, check_folder
from segpilot.preflight.survey import Survey
from segpilot.progress import Progress
from segpilot.text import counted, listed

Entries = dict[str, Entry]  # by key, such as "train.batch_size"

# The cures of these findings are written into the config, under what they assume. Others are the user's to judge.
CURED_ERRORS = ("label-out-of-range", "class-absent", "class-table-mismatch", "class-erased")
CURED_ALWAYS = ("class-dominant",)
MOST_CURES_IN_A_ROW = 4


@dataclass(frozen=True)
class Source:
    """What the user says about the data set."""

    root: str
    modality: Sequence[str] = ()
    images: Sequence[str] = ()
    labels: str | None = None


def as_text(entries: Entries) -> str:
    """The config's file, with the sections in the schema's order."""
    sections = list(Config.model_fields)
    keys = sorted(entries, key=lambda key: sections.index(key.partition(".")[0]))
    return commented({key: entries[key] for key in keys})


def as_config(entries: Entries) -> Config:
    """The config as `train` will read it from the file."""
    content = Document(as_text(entries), "the planned config").value
    return make_config(content, "the planned config")


def first_look(source: Source, progress: Progress) -> Survey:
    """Read the data set without a config. Raise a SegpilotError if there is nothing to plan from."""
    overrides = []
    if source.images:
        overrides.append(f"data.images={inline(list(source.images))}")
        overrides.append(f"data.labels={inline(source.labels)}")
    modality = list(source.modality)
    if not modality and len(source.images) > 1:
        modality = [UNKNOWN] * len(source.images)
    if modality:
        overrides.append(f"data.modality={inline(modality)}")

    report = check_folder(source.root, None, progress, overrides)
    survey = report.survey
    if not any(case.part == "training" for case, _ in survey.imaged):
        faults = [f"{finding.code}: {finding.message}" for finding in report.findings if finding.severity != "note"]
        raise SegpilotError("\n".join([f"{source.root} has no readable training case to plan from.", *faults]))
    if UNKNOWN in survey.config.data.modality:
        raise ConfigError(
            f"{source.root} doesn't say what its images are. Add --modality with one name for each channel (they "
            f"have {len(survey.config.data.modality)}), such as --modality CT, or --modality T1 T2."
        )
    return survey


def data_entries(source: Source, survey: Survey) -> Entries:
    """Which files are read, and what the masks' values mean."""
    config = survey.config
    said_by = "As you said." if source.modality else "As the data set says."
    entries = {
        "num_classes": Entry(config.num_classes, f"Background included. The masks hold {listed(survey.class_of, 12)}."),
        "data.root": Entry(source.root),
        "data.modality": Entry(config.data.modality, said_by),
    }
    if source.images:
        entries["data.images"] = Entry(list(source.images), "As you said: one pattern for each channel.")
        entries["data.labels"] = Entry(source.labels, "As you said.")
    if group := likely_group(survey.dataset.cases, source.root):
        entries["data.group"] = Entry(
            group,
            "Some patients seem to have several scans. This finds a case's patient, so that all of a patient's "
            "scans stay on one side of the split.",
        )
    if config.labels.structures:
        entries["labels.structures"] = Entry(
            config.labels.structures, "Each is a class, in this order. Where two overlap, the later one wins."
        )
    elif config.labels.map:
        entries["labels.map"] = Entry(config.labels.map, "The segments by name, since their numbers vary by file.")
    return entries


def region_entries(survey: Survey) -> Entries:
    regions = regions_to_train_on(survey.config, survey.dataset)
    if not regions:
        return {}
    return {
        "regions": Entry(regions, "As the data set defines them."),
        "train_on": Entry("regions", "The data set is one of nnU-Net's with regions, so each gets a sigmoid output."),
    }


def describe_split(survey: Survey) -> str:
    validating = sum(case.part == "validation" for case, _ in survey.scanned)
    training = len(survey.scanned) - validating
    split = "fold 0 of 5"
    if has_own_split(survey.dataset) and survey.config.data.fold is None:
        split = "the data set's own split"
    description = f"By {split}, training has {counted(training, 'case')} and validation has {validating}."
    if survey.config.data.group is None and not all(case.patient for case, _ in survey.scanned):
        return f"{description} data.fold chooses another. If a patient has several scans, set data.group."
    return f"{description} data.fold chooses another."


def check_and_cure(entries: Entries, progress: Progress) -> Report:
    """Run the preflight, and add its sure cures to `entries`. One cure can bring the next fault to light."""
    report = check(as_config(entries), progress)
    for _ in range(MOST_CURES_IN_A_ROW):
        cures = fix_entries(finding for finding in report.findings if _is_cured(finding))
        if "data.group" in entries and any(finding.code == "split-leak" for finding in report.findings):
            cures |= _split_by_patient(report)
        if all(key in entries and entries[key].value == cure.value for key, cure in cures.items()):
            break
        entries |= cures
        report = check(as_config(entries), progress)
    return report


def _is_cured(finding: Finding) -> bool:
    if finding.code in CURED_ALWAYS:
        return finding.severity != "note"
    return finding.code in CURED_ERRORS and finding.severity == "error"


def _split_by_patient(report: Report) -> Entries:
    """The data set's own split has a patient on both sides, and the cure draws a fold in its place."""
    return fix_entries(finding for finding in report.findings if finding.code == "split-leak")
