"""`segpilot init`: looks at a data set, and decides each key in turn."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from segpilot.config import Config
from segpilot.config.loading import make_config
from segpilot.config.schema import DEFAULT_STEPS
from segpilot.config.yaml_text import Document, Entry, commented, inline
from segpilot.errors import ConfigError
from segpilot.planning import preprocessing, sizing
from segpilot.preflight.fixes import fix_entries
from segpilot.preflight.run import UNKNOWN, Report, check, check_folder
from segpilot.preflight.sides import sided_pairs
from segpilot.preflight.survey import Survey
from segpilot.progress import Progress
from segpilot.text import listed

Entries = dict[str, Entry]
# These cures are written into the config, under what they assume. Other faults are the user's to judge.
_CURED = ("label-out-of-range", "class-absent", "class-table-mismatch", "class-dominant", "class-erased")
_ORDER = ("num_classes", "class_names", "data", "labels", "preprocess", "patch_size", "augment", "model", "loss")


def plan(
    root: str,
    model: str,
    modality: Sequence[str] | None,
    minutes: float | None,
    memory_gb: float,
    seconds_per_step: Callable[[Config], float],
    progress: Progress,
) -> tuple[Entries, Report]:
    """A config's entries, and the preflight's report on it. No entries if there is nothing to plan from."""
    report = check_folder(root, None, progress, [f"data.modality={inline(list(modality))}"] if modality else [])
    survey = report.survey
    if not any(case.part == "training" for case, _ in survey.imaged):
        return {}, report
    if UNKNOWN in survey.config.data.modality:
        raise ConfigError(
            f"{root} doesn't say what its images are. Add --modality with one name a channel (they have "
            f"{len(survey.config.data.modality)}), such as --modality CT, or --modality T1 T2."
        )
    values = f"The masks hold {listed(survey.class_of, 12)}"
    entries = {
        "num_classes": Entry(survey.config.num_classes, f"Background included. {values}."),
        "data.root": Entry(root, _split(survey)),
        "data.modality": Entry(survey.config.data.modality, "As you said." if modality else "As the data set says."),
        "preprocess.orientation": preprocessing.orientation(survey),
    }
    if structures := survey.config.labels.structures:
        entries["labels.structures"] = Entry(structures, "One mask file each. Where two overlap, the later one wins.")
    elif segments := survey.config.labels.map:
        entries["labels.map"] = Entry(segments, "3D Slicer's segments by name, since it renumbers them.")
    survey = _check_and_cure(entries, progress).survey
    entries |= {"preprocess.spacing": preprocessing.spacing(survey), "preprocess.window": preprocessing.window(survey)}
    survey = _check_and_cure(entries, progress).survey
    entries |= _augmentation(survey) | _training(minutes)
    shape = np.median([facts.target_shape for case, facts in survey.imaged if case.part == "training"], axis=0)
    sizable = _as_config(entries | {"model": Entry(model), "patch_size": Entry(128)})
    entries |= sizing.choose(sizable, shape.round().tolist(), memory_gb, seconds_per_step)
    rank = {section: index for index, section in enumerate(_ORDER)}
    entries = dict(sorted(entries.items(), key=lambda entry: rank.get(entry[0].partition(".")[0], len(rank))))
    return entries, check(_as_config(entries), progress)


def _as_config(entries: Entries) -> Config:
    content = Document(commented(entries), "the planned config").value
    return make_config(content, "the planned config")


def _check_and_cure(entries: Entries, progress: Progress) -> Report:
    """One cure can bring the next fault to light."""
    for _ in range(4):
        report = check(_as_config(entries), progress)
        grave = (f for f in report.findings if f.severity == "error" or f.code == "class-dominant")
        cures = fix_entries(finding for finding in grave if finding.code in _CURED)
        if not cures:
            break
        entries |= cures
    return report


def _split(survey: Survey) -> str:
    held_out = sum(case.part == "validation" for case, _ in survey.scanned)
    own = survey.dataset.folds or any(case.part == "validation" for case in survey.dataset.cases)
    how = "the data set's own split" if own else "fold 0 of 5"
    return (
        f"{len(survey.scanned) - held_out} cases train and {held_out} validate: {how}. data.fold chooses another; "
        "if a patient has several scans, set data.group."
    )


def _augmentation(survey: Survey) -> Entries:
    transforms: list[dict[str, Any]] = [
        {
            "name": "RandAffined",
            "prob": 0.3,
            "rotate_range": [0.26] * 3,
            "scale_range": [0.15] * 3,
            "padding_mode": "border",
        },
        {"name": "RandScaleIntensityd", "prob": 0.3, "factors": 0.25},
        {"name": "RandGaussianNoised", "prob": 0.15, "std": 0.03 if survey.config.preprocess.window else 0.1},
        {"name": "RandAdjustContrastd", "prob": 0.3, "gamma": [0.7, 1.5]},
    ]
    reason = "Turns, scaling and changes of intensity."
    spacing = np.array(survey.config.preprocess.spacing)
    if spacing.max() >= preprocessing.THICK * np.median(spacing):
        transforms[0]["rotate_range"] = [0.26 if axis == spacing.argmax() else 0 for axis in range(3)]
        reason = "Turns (within the thick slices), scaling and changes of intensity."
    if pairs := sided_pairs(survey):
        names = " and ".join(survey.config.names[number] for number in pairs[0])
        return {"augment": Entry(transforms, f"{reason} No left-right flip: {names} differ by their side.")}
    flip = {"name": "RandFlipd", "prob": 0.5, "spatial_axis": 0}
    return {
        "augment": Entry([flip, *transforms], f"{reason} A flip too, since no two classes differ by their side."),
        "inference.mirror": Entry(True, "Averages over that flip: a little more accurate, and twice as slow."),
    }


def _training(minutes: float | None) -> Entries:
    length = {"train.steps": Entry(DEFAULT_STEPS, "For a GPU. `init --minutes` sizes a run to a time.")}
    if minutes:
        length = {"train.max_minutes": Entry(minutes, "As you asked. The schedule ends on time.")}
    return length | {
        "loss": Entry({"name": "DiceCELoss", "include_background": False}, "Cross-entropy, and the foreground's Dice."),
        "train.val_every": Entry(1000, "Seldom enough to cost little of the run."),
        "train.schedule": Entry("cosine", "The rate falls to 0, so that last.pt is a settled model."),
        "train.warmup": Entry(0.03, "This share of the run raises the rate from 0."),
        "train.clip_grad_norm": Entry(2, "Keeps one odd batch from undoing the rest."),
        "train.balance_classes": Entry(True, "Small classes get as many patches as large ones."),
    }
