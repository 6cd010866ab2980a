"""Findings about single files and their images: headers, channels and intensities."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from segpilot.config.yaml_text import inline
from segpilot.datasets.cases import Case
from segpilot.datasets.findings import AffectedFile, Cure, Severity
from segpilot.datasets.repairs import AIR_HU
from segpilot.formats.pictures import is_picture
from segpilot.formats.readers import is_dicom
from segpilot.formats.volume import MAX_SLICE_VOXELS, MAX_VOXELS
from segpilot.preflight.anomalies import WORDING, finding_of, why_not_hounsfield
from segpilot.preflight.findings import Finding, Findings
from segpilot.preflight.rules import rule
from segpilot.preflight.scan.facts import CaseFacts, Fault, share_between
from segpilot.preflight.survey import Survey
from segpilot.text import counted, listed

_ERRORS = {  # by code: what was found, which completes "In 3 files, ...", and the cure
    "file-missing": ("", "Restore the file, or correct its name where it is listed."),
    "file-unreadable": ("the content can't be read", "Copy, download or export the file again."),
    "volume-too-large": (
        f"the size is over the limit of {MAX_VOXELS:,} voxels for a volume, or {MAX_SLICE_VOXELS:,} for a slice",
        "The header may be damaged. If the volume is really this large, cut it into parts.",
    ),
    "not-3d": (
        "the array is neither a 3D volume nor a picture",
        "Export it with three spatial axes, and at most one more.",
    ),
    "spacing-implausible": (
        "the header has no usable voxel size",
        "Export the whole scan again, with evenly spaced slices and its voxel size in mm.",
    ),
    "label-channels": (
        "the label has colours or several channels, though each voxel should hold one class number",
        "Export it as a label map. For overlapping masks, list them in labels.structures.",
    ),
    "label-not-integer": (
        "the label has values that are not whole numbers",
        "It was probably resampled with linear interpolation. Resample the original with nearest-neighbour.",
    ),
    "label-out-of-range": ("the label holds something that has no class", ""),
    "image-not-finite": (
        "the image has NaN or infinite voxels",
        "Registration and resampling tools often leave such voxels.",
    ),
    "grid-mismatch": (
        "the voxels don't lie on those of the case's image",
        "Open both in a viewer. If they don't belong together, or the image's header is wrong, export them again.",
    ),
}
_WARNINGS = {
    "qform-sform-conflict": (
        "the header's qform and sform give different positions",
        "segpilot uses the sform, as nibabel does; ITK-based viewers may use the qform. Check left and right.",
    ),
    "class-outlier": (
        "a segment's name may be misspelt",
        "A structure counts only under a name that is listed. Rename it, or add it to labels.map.",
    ),
    "label-outside": (
        "the label reaches beyond its scan",
        "What lies outside is left out. If slices of the scan are missing, export the whole series.",
    ),
}
_NOTES = {
    "label-not-integer": "the label's values were rounded to whole numbers",
    "label-channels": "the label was converted into one class number for each voxel",
    "file-unusual": "something is stored in an unusual way, which segpilot reads correctly",
}
_PIXEL_SIZE_ADVICE = (
    "Give the picture's pixel size in a JSON file of the same name beside it, as in "
    '{"PixelSize": [0.1, 0.1], "PixelSizeUnits": "um"}.'
)
_GRID_CURES = {
    "use_image_header": "the label's voxels line up with the image's, and only its header is wrong",
    "resample": "the label's header is right, and what it doesn't cover is background",
}
_FIXED_SCALES = {"nonorm": 1, "rgb_to_0_1": 255}  # the least upper end of each
LEAST_IN_WINDOW = 0.05  # the share of the labelled voxels
Faults = list[tuple[Case, Fault]]


@rule(*_ERRORS, fatal=True, scope="image")
def unusable_files(survey: Survey) -> Findings:
    for code, faults in _by_code(survey, notes=False).items():
        if code in _WARNINGS or code == "label-is-image":  # the label rules know more of that
            continue
        summary, advice = _ERRORS.get(code, _ERRORS["file-unreadable"])
        if code == "label-not-integer" and all(is_dicom(Path(fault.file)) for _, fault in faults):
            advice = ""  # a fractional SEG, whose cause has the cure
        if code == "spacing-implausible" and all(is_picture(Path(fault.file)) for _, fault in faults):
            advice = _PIXEL_SIZE_ADVICE
        cures = _grid_cures(survey, faults)
        if code == "image-not-finite":
            air = AIR_HU if set(map(str.upper, survey.config.data.modality)) == {"CT"} else 0
            cures = [Cure("these voxels lie outside what was scanned", {"preprocess": {"replace_non_finite": air}})]

        names = list(dict.fromkeys(case.name for case, _ in faults))
        if survey.dataset.cases and len(names) <= min(5, len(survey.scanned) // 2) and survey.can_spare(names):
            advice += (
                f"\nTo leave these cases out, add: data: {inline({'exclude': survey.config.data.exclude + names})}"
            )
        yield replace(_finding(survey, faults, "error", summary, advice), cures=cures)


@rule(*_WARNINGS, *_NOTES, scope="image")
def unusual_files(survey: Survey) -> Findings:
    for code, faults in _by_code(survey, notes=False).items():
        if code in _WARNINGS:
            yield _finding(survey, faults, "warning", *_WARNINGS[code])
    for code, faults in _by_code(survey, notes=True).items():
        yield _finding(survey, faults, "note", _NOTES[code])


def _by_code(survey: Survey, notes: bool) -> dict[str, Faults]:
    grouped = defaultdict(list)
    for case, facts in survey.scanned:
        for fault in facts.faults:
            if fault.note == notes:
                grouped[fault.code].append((case, fault))
    return grouped


def _finding(survey: Survey, faults: Faults, severity: Severity, what: str, advice: str = "") -> Finding:
    affected = [survey.culprit(case, fault.file, fault.cause, fault.spot) for case, fault in faults]
    files = counted(len({entry.file for entry in affected}), "file")
    summary = f"{files} can't be found." if faults[0][1].code == "file-missing" else f"In {files}, {what}."
    return Finding(faults[0][1].code, severity, summary, affected, advice)


def _grid_cures(survey: Survey, faults: Faults) -> list[Cure]:
    """One cure with each label's likeliest key, and one with its second likeliest."""
    cures = []
    for choice in (0, 1):
        chosen = [(fault.cures[choice], case, fault) for case, fault in faults if choice < len(fault.cures)]
        cases_by_key = {key: list(getattr(survey.config.labels, key)) for key, _, _ in chosen}  # what is there stays
        for key, case, _ in chosen:
            cases_by_key[key].append(case.name)
        if chosen:
            uncovered = sum(fault.uncovered for key, _, fault in chosen if key == "resample")
            assumes = "; or ".join(_GRID_CURES[key] for key in cases_by_key)
            discards = f"This drops {counted(uncovered, 'labelled voxel')} outside the image." if uncovered else ""
            cures.append(Cure(assumes, {"labels": cases_by_key}, discards, by_hand=uncovered > 0))
    return cures


@rule("image-channels", fatal=True, scope="image")
def channel_count(survey: Survey) -> Findings:
    declared = survey.config.data.modality
    affected = []
    counts = set()
    for case, facts in survey.imaged:
        counts.add(len(facts.channels))
        if len(facts.channels) != len(declared):
            detail = counted(len(facts.channels), "channel")
            if facts.header.time_step:
                detail = f"a time series of {len(facts.channels)} frames, {facts.header.time_step:g} s apart"
            affected.append(survey.culprit(case, case.images[0], detail))
    if not affected:
        return

    cures = []
    is_time_series = any(facts.header.time_step for _, facts in survey.imaged if len(facts.channels) > len(declared))
    if len(counts) == 1 and survey.dataset.cases:
        count = counts.pop()
        modality = survey.dataset.modality or []
        if len(modality) != count:
            modality = [declared[0]] * count
        assumes = "the network should see every " + ("frame at once" if is_time_series else "channel")
        cures.append(Cure(assumes, {"data": {"modality": modality}}, by_hand=is_time_series))
    expected = counted(len(declared), "channel")
    summary = f"data.modality names {expected}, but the number differs in {counted(len(affected), 'image')}."
    advice = "Every case needs the same channels. If each channel has its own file, data.images chooses among them."
    if is_time_series:
        advice = "To train on a time series, save each labelled frame as a case of its own. predict takes it whole."
    yield Finding("image-channels", "error", summary, affected, advice, cures)


@rule("image-constant", scope="image")
def constant_images(survey: Survey) -> Findings:
    """A picture may be an empty slice or tile, and a colour picture may leave a colour unused."""
    by_severity: dict[Severity, list[AffectedFile]] = defaultdict(list)
    for case, facts in survey.imaged:
        blank = [channel for channel in facts.channels if channel.lowest == channel.highest]
        if facts.header.is_colour and len(blank) < len(facts.channels):
            continue
        may_be_sound = facts.header.is_flat and not survey.foreground(facts)
        for channel in blank:
            file = survey.culprit(case, channel.file, f"every voxel is {channel.lowest:g}")
            by_severity["warning" if may_be_sound else "error"].append(file)
    for severity, affected in by_severity.items():
        summary = f"In {counted(len(affected), 'image')}, all voxels have the same value."
        advice = "The conversion may have failed. Export the scan again, or list the case in data.exclude."
        yield Finding("image-constant", severity, summary, affected, advice)


@rule("not-hounsfield", scope="image")
def hounsfield_units(survey: Survey) -> Findings:
    affected = []
    for case, facts in survey.imaged:
        affected += _not_hounsfield(survey, case, facts)
    if affected:
        summary = f"data.modality says CT, but in {counted(len(affected), 'image')} the values aren't Hounsfield units."
        advice = (
            "Convert from the original scans again, with the rescale slope and intercept applied.\n"
            "If all scans should have such values, give data.modality another name than CT, and remove the window."
        )
        yield Finding("not-hounsfield", _unless_converted(survey), summary, affected, advice)


def _unless_converted(survey: Survey) -> Severity:
    """The facts are those of the scan as it is read, and preprocess.before may change its units."""
    return "warning" if survey.config.preprocess.before else "error"


def _not_hounsfield(survey: Survey, case: Case, facts: CaseFacts) -> list[AffectedFile]:
    affected = []
    for channel, modality in zip(facts.channels, survey.config.data.modality, strict=False):
        if modality.upper() == "CT" and (cause := why_not_hounsfield(channel)):
            detail = f"its values run from {channel.lowest:g} to {channel.highest:g}: {cause}"
            if channel.repairs and not survey.config.preprocess.repair:
                detail += f"; with preprocess.repair: true, {channel.repairs[-1].done}"
            affected.append(survey.culprit(case, channel.file, detail))
    return affected


@rule("image-repaired", "not-hounsfield", scope="image")
def repaired_images(survey: Survey) -> Findings:
    if not survey.config.preprocess.repair:
        return
    by_kind = defaultdict(list)
    for case, facts in survey.imaged:
        for channel in facts.channels:
            for repair in channel.repairs:
                by_kind[repair.kind].append(survey.culprit(case, channel.file, f"{repair.found}, so {repair.done}"))

    # Scanners' intercepts differ by a few dozen HU. That does no harm where all training scans get the same.
    if 0 < len(by_kind["intercept"]) < len(survey.imaged):
        affected = by_kind.pop("intercept")
        summary = (
            f"The rescale intercept was not applied to {counted(len(affected), 'CT')}, though it was to the others."
        )
        cure = survey.accepting("their intercept is -1024, as on most scanners", "not-hounsfield", affected)
        yield Finding("not-hounsfield", "error", summary, affected, "Otherwise convert them again.", [cure])
    if affected := [entry for entries in by_kind.values() for entry in entries]:
        summary = f"In {counted(len({entry.file for entry in affected}), 'image')}, a fault is repaired on reading."
        advice = "The files are not changed. preprocess.repair: false turns the repairs off."
        yield Finding("image-repaired", "warning", summary, affected, advice)


@rule(*WORDING)
def unusual_scans(survey: Survey) -> Findings:
    """Padding, overflow and unusual headers. An oddity that most scans share is reported only if it always harms."""
    scans_with = Counter(anomaly.kind for found in survey.anomalies.values() for anomaly in found)
    grouped: dict[tuple[str, Severity], list[AffectedFile]] = defaultdict(list)
    for case, _ in survey.imaged:
        for anomaly in survey.anomalies[case.name]:
            file = survey.culprit(case, anomaly.file, anomaly.cause)
            if anomaly.always_harmful or scans_with[anomaly.kind] <= len(survey.imaged) / 2:
                grouped[anomaly.code, anomaly.in_training].append(file)
            elif anomaly.code == "orientation-missing":
                grouped[anomaly.code, "note"].append(file)
    for (code, severity), affected in grouped.items():
        yield finding_of(code, severity, affected)


@rule("window-missing", scope="recipe")
def fixed_scales(survey: Survey) -> Findings:
    """nnU-Net's names for channels that must not be z-scored, such as a map of probabilities."""
    config = survey.config
    names = survey.dataset.modality or config.data.modality
    windows = [config.preprocess.window_of(index) for index in range(len(config.data.modality))]
    scans = [facts.channels for _, facts in survey.imaged if len(facts.channels) == len(windows) == len(names)]
    fixed = [
        index for index, name in enumerate(names) if scans and name.lower() in _FIXED_SCALES and not windows[index]
    ]
    for index in fixed:
        lowest = min(0, *(channels[index].lowest for channels in scans))
        highest = max(_FIXED_SCALES[names[index].lower()], *(channels[index].highest for channels in scans))
        windows[index] = (lowest, highest)
    if fixed:
        summary = f"Channel {listed(fixed)} is {names[fixed[0]]}, but without a window each scan of it is z-scored."
        fix = {"preprocess": {"window": [list(limits) if limits else None for limits in windows]}}
        yield Finding("window-missing", "error", summary, [], "", [Cure("its values mean the same in every scan", fix)])


@rule("window-mismatch", scope="recipe")
def window(survey: Survey) -> Findings:
    if not survey.numbering_holds:
        return
    windows = [survey.config.preprocess.window_of(index) for index in range(len(survey.config.data.modality))]
    for index, limits in enumerate(windows):
        if limits is None:
            continue
        affected = _flattened(survey, index, limits)
        if not affected:
            continue
        others = [list(other) if other else None for other in windows]
        others[index] = None
        fix = {"preprocess": {"window": others if any(others) else None}}
        cures = [Cure("each scan should be z-scored, as is usual for MRI", fix)]
        summary = f"preprocess.window is {limits[0]:g} to {limits[1]:g}, which flattens nearly all labelled voxels."
        advice = "For CT, choose a window that spans the labelled voxels."
        severity = _unless_converted(survey) if _surroundings_are_flat_too(survey, index, limits) else "warning"
        yield Finding("window-mismatch", severity, summary, affected, advice, cures)


def _surroundings_are_flat_too(survey: Survey, index: int, limits: tuple[float, float]) -> bool:
    """Bone lies above a soft-tissue window, but still stands out there, since hardly anything else does."""
    for _, facts in survey.labelled:
        background = survey.classes(facts).get(0)
        if not background or index >= len(background[0].intensities):
            continue
        for entry in survey.foreground(facts):
            for beyond in (-np.inf, limits[0]), (limits[1], np.inf):
                is_beyond = share_between(entry.intensities[index], *beyond) > 0.5
                if is_beyond and share_between(background[0].intensities[index], *beyond) >= 0.1:
                    return True
    return False


def _flattened(survey: Survey, index: int, limits: tuple[float, float]) -> list[AffectedFile]:
    """If the window misses nearly all labelled voxels, every case that it misses. Else the scans that it blanks."""
    voxels = 0
    voxels_inside = 0.0
    missed = []
    blanked = []
    for case, facts in survey.imaged:
        entries = [entry for entry in survey.foreground(facts) if entry.intensities]
        if not entries or index >= len(facts.channels) or _not_hounsfield(survey, case, facts):
            continue
        if all(entry.outside_body > 0.5 for entry in entries):  # then the label is at fault, and not the window
            continue
        channel = facts.channels[index]
        counts = [entry.voxels for entry in entries]
        quantiles = [entry.intensities[index] for entry in entries]
        share = np.average([share_between(own, *limits) for own in quantiles], weights=counts)
        voxels += sum(counts)
        voxels_inside += share * sum(counts)
        if share >= LEAST_IN_WINDOW or channel.lowest == channel.highest:
            continue
        low = min(own[1] for own in quantiles)
        high = max(own[-2] for own in quantiles)
        file = survey.culprit(case, channel.file, f"labelled voxels lie at {low:.4g} to {high:.4g}")
        missed.append(file)
        if share_between(channel.quantiles, *limits) < LEAST_IN_WINDOW:
            blanked.append(file)
    if voxels_inside < LEAST_IN_WINDOW * voxels:
        return missed
    return blanked
