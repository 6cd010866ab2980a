"""Findings about single files, and about how the cases are paired and split."""

import re
from collections import defaultdict

from segpilot.config import Config
from segpilot.config.codes import FATAL
from segpilot.config.yaml_text import inline
from segpilot.datasets.cases import Case
from segpilot.formats.volume import MAX_SLICE_VOXELS, MAX_VOXELS
from segpilot.preflight.findings import Cure, Finding, Findings
from segpilot.preflight.rules import rule
from segpilot.preflight.scan.facts import Fault
from segpilot.preflight.survey import Survey
from segpilot.text import counted

_WORDING = {  # by code: what was found, and the cure
    "file-missing": ("can't be found", "Restore the file, or correct its name in the datalist."),
    "file-unreadable": ("can't be read", "Copy, download or export the file again."),
    "volume-too-large": (
        f"over the limit of {MAX_VOXELS:,} voxels a volume, or {MAX_SLICE_VOXELS:,} a slice",
        "The header may be damaged. If the volume is really this large, cut it into parts.",
    ),
    "not-3d": ("not a 3D volume", "Stack 2D slices into one volume, and keep one time point a file."),
    "spacing-implausible": (
        "a voxel size that no scanner has",
        "The unit may be wrong, or the header lost. Export the scan again with its voxel size in mm.",
    ),
    "label-channels": (
        "a label with colours or several channels, where one class number a voxel is expected",
        "Export it as a label map. For overlapping masks, save one file each and list them in labels.structures.",
    ),
    "label-not-integer": (
        "a label with values that are not whole numbers",
        "It was probably resampled with linear interpolation. Resample the original with nearest-neighbour.",
    ),
    "label-out-of-range": ("a label with something that has no class", ""),
    "image-not-finite": ("an image with NaN or infinite voxels", "Registration and resampling tools leave these."),
    "grid-mismatch": (
        "not on the same voxels in the world as the case's image",
        "Open both in a viewer. If they don't belong together, or the image's header is wrong, export them again.",
    ),
    "class-outlier": (
        "a segment that may be misspelt",
        "As it is, it doesn't count. Rename it, or add it to labels.map.",
    ),
    "qform-sform-conflict": (
        "a header with two positions that disagree",
        "segpilot uses the sform, as nibabel does; ITK-based viewers may use the qform. Check left and right.",
    ),
}
_CURES = {
    "use_image_header": "the label's voxels line up with the image's, and only its header is wrong",
    "resample": "the label's header is right, and what it doesn't cover is background",
}


@rule(*FATAL, fatal=True, scope="image")
def file_faults(survey: Survey) -> Findings:
    grouped: dict[tuple[str, bool], list[tuple[Case, Fault]]] = defaultdict(list)
    for case, facts in survey.scanned:
        for fault in facts.faults:
            if fault.code != "label-is-image":  # the label rules know more
                grouped[fault.code, fault.note].append((case, fault))
    for (code, note), faults in grouped.items():
        culprits = [survey.culprit(case, fault.file, fault.cause, fault.spot) for case, fault in faults]
        files = counted(len({culprit.file for culprit in culprits}), "file")
        if note:
            yield Finding(code, "note", f"{files}: not stored as plain whole numbers, but read right.", culprits)
            continue
        summary, advice = _WORDING[code]
        cures = _cures(code, faults, survey.config)
        if code in FATAL and survey.dataset.cases:
            names = list(dict.fromkeys(case.name for case, _ in faults))
            if len(names) <= min(5, len(survey.scanned) // 2):
                advice += f"\nTo go on without: data: {inline({'exclude': survey.config.data.exclude + names})}"
        yield Finding(code, "error" if code in FATAL else "warning", f"{files}: {summary}.", culprits, advice, cures)


def _cures(code: str, faults: list[tuple[Case, Fault]], config: Config) -> list[Cure]:
    if code == "image-not-finite":
        air = -1024 if {name.upper() for name in config.data.modality} == {"CT"} else 0
        return [Cure("these voxels lie outside what was scanned", {"preprocess": {"replace_non_finite": air}})]
    cures = []
    for choice in (0, 1):
        cases: dict[str, list[str]] = {}
        for case, fault in faults:
            if len(fault.cures) > choice:
                key = fault.cures[choice]  # a list replaces the config's, so it repeats what is there
                cases.setdefault(key, [*getattr(config.labels, key)]).append(case.name)
        if cases:
            cures.append(Cure("; or ".join(_CURES[key] for key in cases), {"labels": cases}))
    return cures


@rule("file-unpaired", "qform-sform-conflict")
def unpaired(survey: Survey) -> Findings:
    if files := survey.dataset.unpaired:
        yield Finding(
            "file-unpaired",
            "warning",
            f"{counted(len(files), 'file')} without a partner will not be used.",
            [survey.culprit(None, file) for file in files],
            "An image and its label need the same name, apart from words such as image, label or seg.\n"
            "For other names, give data.images and data.labels. A table needs the columns image and label.",
        )


@rule("split-leak", "duplicate")
def repeated_scans(survey: Survey) -> Findings:
    alike: dict[str, list[Case]] = defaultdict(list)
    for case, facts in survey.imaged:
        if any(channel.lowest < channel.highest for channel in facts.channels):
            alike[f"image {facts.fingerprint}"].append(case)
    for case, _ in survey.scanned:
        if case.patient:
            alike[f"patient {case.patient}"].append(case)
    leaks, duplicates = [], []
    for what, cases in alike.items():
        same = "the same image" if what.startswith("image") else f"the same {what}"
        culprits = [
            survey.culprit(case, case.images[0], f"{case.part}; {same} as {cases[index == 0].name}")
            for index, case in enumerate(cases if len(cases) > 1 else ())
        ]
        if len({case.part for case in cases}) > 1:
            leaks += culprits
        elif what.startswith("image"):
            duplicates += culprits
    if leaks:
        advice = "The validation score would be flattered. Move or exclude (data.exclude) one side, or split "
        advice += "by patient with data.fold and data.group."
        yield Finding("split-leak", "error", "Training and validation share scans or patients.", leaks, advice)
    if duplicates:
        advice = "Each copy counts again, and another fold could leak. List the copies in data.exclude."
        yield Finding("duplicate", "warning", "Some images hold the same values.", duplicates, advice)


@rule("split-leak")
def undeclared_patients(survey: Survey) -> Findings:
    pattern = r"(?i)^((?:patient|pat|subject|sub)[-_]?\d+)"
    found = [(case, match[1]) for case, _ in survey.scanned if (match := re.search(pattern, case.name))]
    training = {patient for case, patient in found if case.part == "training" and not case.patient}
    culprits = [survey.culprit(c, c.images[0]) for c, patient in found if c.part != "training" and patient in training]
    if culprits:
        summary = "By their names, some validation scans are of patients who are in training too."
        cures = [Cure("a name starts with its patient", {"data": {"group": pattern}})] * (
            len(found) == len(survey.scanned)
        )
        yield Finding("split-leak", "warning", summary, culprits, "", cures)
