"""Findings about how the config suits this data, and the labelled voxels that it would throw away."""

import itertools
import math
import re
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from segpilot.config.resolver import class_ids, known_network, mirrored_axes, nearest_patch
from segpilot.datasets.findings import AffectedFile, Cure, Severity
from segpilot.errors import ConfigError
from segpilot.formats.grid import format_shape
from segpilot.preflight.findings import Finding, Findings
from segpilot.preflight.rules import rule
from segpilot.preflight.scan.facts import Component
from segpilot.preflight.survey import ClassInCase, Survey
from segpilot.text import counted, listed

THICK = 1.999  # times the median of a scan's three spacings
DEFAULT_HEADS = 12
MOST_LOST = 0.1  # the share of a class's voxels in one label
MOST_DROPPED = 0.05  # likewise, by keeping only the largest components
OFTEN = 0.25  # the share of the labels with a class
MOST_TILT = math.radians(15)  # of the line through a left-right pair, against the left-right axis
_SIDE = re.compile(r"(?<![a-z])(left|right|lt|rt|l|r)(?![a-z])|^(left|right|l|r)")


@rule("mostly-padding", scope="recipe")
def padding(survey: Survey) -> Findings:
    if not survey.imaged:
        return
    patch = np.array(survey.config.patch_size)
    shapes = np.array([facts.target_shape for _, facts in survey.imaged])
    filled = (np.minimum(shapes, patch) / patch).prod(axis=1)
    usually_filled = statistics.median(filled)
    if usually_filled >= 0.5:
        return

    affected = []
    for (case, facts), share in zip(survey.imaged, filled, strict=True):
        if share < 0.5:
            affected.append(survey.culprit(case, case.images[0], f"{format_shape(facts.target_shape)} voxels"))
    usual_shape = np.median(shapes, axis=0)
    smaller = list(nearest_patch(survey.config, np.minimum(usual_shape, patch).tolist()))
    cures = []
    if smaller != patch.tolist():
        cures.append(Cure("preprocess.spacing is as you want it", {"patch_size": smaller}))
    summary = (
        f"A patch of {format_shape(patch)} is {1 - usually_filled:.0%} padding: the volumes have about "
        f"{format_shape(usual_shape)} voxels after preprocessing."
    )
    yield Finding("mostly-padding", "warning", summary, affected, "Padding costs time and teaches nothing.", cures)


@rule("slice-axis-varies", scope="recipe")
def slice_axes(survey: Survey) -> Findings:
    thick_axis = {}
    for case, facts in survey.scanned:
        if (
            facts.spacing
            and not facts.header.is_flat
            and max(facts.spacing) >= THICK * statistics.median(facts.spacing)
        ):
            thick_axis[case.name] = facts.spacing.index(max(facts.spacing))
    counts = Counter(thick_axis.values())
    if len(counts) < 2:
        return

    [(usual, _)] = counts.most_common(1)
    affected = []
    for case, facts in survey.scanned:
        if thick_axis.get(case.name, usual) != usual:
            affected.append(survey.culprit(case, case.images[0], f"{format_shape(facts.spacing)} mm"))
    summary = f"The thick slices lie along axis {usual} in most scans, but along another in {len(affected)}."
    cures = [Cure("they are oblique scans of one protocol", {"preprocess": {"orientation": "slices-last"}})]
    advice = "Resampling all scans to one spacing would blur a fine axis of these."
    yield Finding("slice-axis-varies", "warning", summary, affected, advice, cures)


@rule("sided-flip", scope="recipe")
def sided_flips(survey: Survey) -> Findings:
    if 0 not in mirrored_axes(survey.config):
        return
    names = survey.config.names
    pairs = [f"{names[first]} and {names[second]}" for first, second in sided_pairs(survey)]
    if pairs:
        summary = f"Training flips left and right, and some classes may be left-right pairs ({'; '.join(pairs[:3])})."
        advice = "If the model confuses them, remove the flip of axis 0 from augment or batch_augment."
        yield Finding("sided-flip", "note", summary, [], advice)


@rule("num-heads", scope="recipe")
def heads_as_classes(survey: Survey) -> Findings:
    heads = survey.config.model.arguments.get("num_heads")
    if known_network(survey.config) and heads == survey.config.num_classes and heads != DEFAULT_HEADS:
        summary = f"model.num_heads is {heads}, like num_classes, but it counts attention heads and not classes."
        yield Finding("num-heads", "note", summary, [], "Leave num_heads as it is when the classes change.")


@rule("cache-size", scope="recipe")
def cache_size(survey: Survey) -> Findings:
    if not survey.imaged:
        return
    voxels = sum(math.prod(facts.target_shape) for _, facts in survey.imaged)
    size = voxels * (4 * len(survey.config.data.modality) + 2)
    cases = counted(len(survey.imaged), "case")
    summary = f"The cache of {cases} will take about {_format_size(size)} in {survey.config.cache_dir}."
    yield Finding("cache-size", "note", summary)


@rule("validation-memory", scope="recipe")
def validation_memory(survey: Survey) -> Findings:
    config = survey.config
    outputs = len(config.regions) if config.train_on == "regions" else config.num_classes
    sizes = []
    for case, facts in survey.imaged:
        if case.part == "validation":
            sizes.append(4 * math.prod(facts.target_shape) * (outputs + len(config.data.modality) + 1))
    if sizes:
        summary = f"Beside the network, validation takes at most about {_format_size(max(sizes))} of memory."
        yield Finding("validation-memory", "note", summary)


def _format_size(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{math.ceil(size / 1e6)} MB"


@dataclass(frozen=True)
class _Loss:
    """What preprocessing does to one class."""

    number: int
    severity: Severity
    how: str  # completes "Preprocessing removes ...", with {} for the classes
    labels: list[ClassInCase]


@rule("class-erased", scope="recipe")
def erased_classes(survey: Survey) -> Findings:
    by_severity: dict[Severity, list[_Loss]] = {}
    for number, labels in survey.by_class.items():
        training = [label for label in labels if label.case.part == "training"]
        for loss in _losses(number, training):
            by_severity.setdefault(loss.severity, []).append(loss)

    for severity, losses in by_severity.items():
        losses.sort(key=lambda loss: not loss.how.startswith("class"))  # whole classes first
        sentences = []
        for how in dict.fromkeys(loss.how for loss in losses):
            names = listed(survey.named(loss.number) for loss in losses if loss.how == how)
            sentences.append(f"Preprocessing removes {how.format(names)}.")
        affected = [_lost_in(survey, loss.number, label) for loss in losses for label in loss.labels]
        cures = _erasure_cures(survey, [label for loss in losses for label in loss.labels])
        yield Finding("class-erased", severity, " ".join(sentences), affected, "", cures if severity != "note" else [])


def _losses(number: int, labels: list[ClassInCase]) -> list[_Loss]:
    gone = [label for label in labels if not label.shape.survives]
    if gone and len(gone) == len(labels):
        return [_Loss(number, "error", "class {} from every training case", gone)]

    remaining = [label for label in labels if label.shape.survives]
    diminished = [label for label in remaining if label.shape.lost_share > MOST_LOST]
    if len(gone) + len(diminished) > max(1, len(labels) / 2):
        return [_Loss(number, "error", "over a tenth of class {} from most training cases", gone + diminished)]

    losses = []
    if gone:
        losses.append(_Loss(number, "warning", "class {} from some training cases", gone))
    if diminished:
        return [*losses, _Loss(number, "warning", "over a tenth of class {} from some training cases", diminished)]

    small = [component for label in remaining for component in _small_lesions(label)]
    lost = [component for component in small if not component.survives]
    affected = [label for label in remaining if not all(component.survives for component in _small_lesions(label))]
    if len(lost) > len(small) / 2 and len(lost) >= max(3, OFTEN * len(labels)):
        losses.append(_Loss(number, "warning", "most of the small, separate components of class {}", affected))
    elif lost:
        losses.append(_Loss(number, "note", "a few small, separate components of class {}", affected))
    return losses


def _small_lesions(label: ClassInCase) -> list[Component]:
    """The small components that are more than crumbs at a main component's edge."""
    least_mm = 2.5 * statistics.median(label.facts.spacing)
    return [component for component in label.shape.pieces if component.distance_mm > least_mm]


def _lost_in(survey: Survey, number: int, label: ClassInCase) -> AffectedFile:
    shape = label.shape
    lost_components = [component for component in shape.pieces if not component.survives]
    clauses = []
    if shape.cropped_voxels:
        clauses.append(f"{shape.cropped_voxels:,} lie outside the foreground crop")
    if shape.skipped_voxels:
        clauses.append(f"{shape.skipped_voxels:,} are lost in resampling")
    detail = f"class {survey.named(number)}: of {counted(shape.voxels, 'voxel')}, {listed(clauses)}"
    if lost_components and shape.component_count > 1:
        detail += f" ({len(lost_components)} of {len(shape.pieces)} components)"
    component = (lost_components or shape.pieces)[0]
    return survey.label_of(label.case, detail, label.facts.on_image(component.voxel))


def _erasure_cures(survey: Survey, labels: list[ClassInCase]) -> list[Cure]:
    reasons = []
    settings: dict[str, object] = {}
    if any(label.shape.skipped_voxels for label in labels):
        finest = np.min([facts.spacing for _, facts in survey.scanned if facts.spacing], axis=0)
        reasons.append("such small structures matter")
        settings["spacing"] = [float(f"{step:.5g}") for step in finest]
    if any(label.shape.cropped_voxels for label in labels):
        reasons.append("the structure is as dark as the background, and its mask is in place")
        settings["crop_foreground"] = False
    return [Cure(", and ".join(reasons), {"preprocess": settings})]


@rule("pieces-dropped", scope="recipe")
def dropped_components(survey: Survey) -> Findings:
    """Keeping the largest component of a paired organ removes one of the two from every prediction."""
    rules = survey.config.inference.keep_pieces.items()
    findings = [finding for name, kept in rules for finding in _dropped(survey, name, kept)]
    if findings:
        summary = listed((finding.summary for finding in findings), 4)
        affected = [file for finding in findings for file in finding.affected]
        advice = "Predictions would lose the other components. Remove the entry, or raise its count."
        yield Finding("pieces-dropped", "warning", f"inference.keep_pieces keeps {summary}.", affected, advice)


def _dropped(survey: Survey, name: str, kept: int) -> Findings:
    key = "inference.keep_pieces"
    if name == "foreground":
        what = "the foreground"
        sizes_of = {case.name: facts.foreground_pieces for case, facts in survey.labelled if facts.foreground_pieces}
        scattered = set()
    else:
        try:
            [number] = class_ids(survey.config, key, [name])
        except ConfigError:  # `check` raises this, once the classes' names are settled
            return
        what = f"class {survey.named(number)}"
        labels = survey.by_class.get(number, [])
        sizes_of = {label.case.name: [component.voxels for component in label.shape.pieces] for label in labels}
        scattered = {label.case.name for label in labels if len(_small_lesions(label)) > 1 and kept == 1}

    affected = []
    for case, _ in survey.labelled:
        sizes = sizes_of.get(case.name, [])
        dropped = sum(sizes[kept:])
        if dropped > MOST_DROPPED * sum(sizes) or case.name in scattered:
            detail = f"{dropped:,} of its {sum(sizes):,} voxels lie in {counted(len(sizes) - kept, 'other component')}"
            affected.append(survey.label_of(case, detail))
    if affected and len(affected) >= OFTEN * len(sizes_of):
        more = f"{len(affected)} of {counted(len(sizes_of), 'label')} have more"
        yield Finding("pieces-dropped", "warning", f"{counted(kept, 'component')} of {what} ({more})", affected)


def sided_pairs(survey: Survey) -> list[tuple[int, int]]:
    """The pairs of classes that differ by their side: by their names, or else by where they lie."""
    return _by_name(survey.config.names) or _by_position(survey)


def _by_name(names: list[str]) -> list[tuple[int, int]]:
    """'left kidney' and 'right kidney', 'kidney_L' and 'kidney_R', or 'lkid' and 'rkid'."""
    by_organ: dict[str, dict[str, int]] = defaultdict(dict)
    for number, name in enumerate(map(str.lower, names)):
        for match in _SIDE.finditer(name):
            organ = name[: match.start()] + name[match.end() :]
            side = match.group()[0]
            by_organ[organ][side] = number
    return [(min(sides.values()), max(sides.values())) for sides in by_organ.values() if len(sides) == 2]


def _by_position(survey: Survey) -> list[tuple[int, int]]:
    """Classes of about one size, which lie side by side."""
    rows: dict[int, list[list[float]]] = defaultdict(list)
    for _, facts in survey.labelled:
        for number, entries in survey.classes(facts).items():
            if number:
                rows[number].append([*entries[0].centre, np.log(entries[0].voxels)])
    # Under a mean, unlike a median, a scan that is off centre moves all its classes alike.
    usual = {number: np.mean(rows[number], axis=0) for number in sorted(rows)}
    fields = [facts.field_of_view for _, facts in survey.labelled if facts.field_of_view]
    field_mm = np.median(fields, axis=0) if fields else 1

    pairs = []
    for first, second in itertools.combinations(usual, 2):
        *offset, log_size = np.abs(usual[first] - usual[second])
        across, forwards, upwards = offset  # in shares of the field of view
        across_mm, *aside_mm = np.multiply(offset, field_mm)
        are_level = math.hypot(*aside_mm) < math.tan(MOST_TILT) * across_mm
        # One on each side of the scan's middle is evidence too, so such a pair need not be as level.
        around_the_middle = across > 0.15 and abs(usual[first][0] + usual[second][0] - 1) < 0.12
        if log_size < 0.5 and (are_level or (around_the_middle and max(forwards, upwards) < 0.08)):
            pairs.append((first, second))
    return pairs
