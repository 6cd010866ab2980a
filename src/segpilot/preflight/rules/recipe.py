"""Findings about what the config's preprocessing and training would do to this data."""

import math
from collections import Counter, defaultdict

import numpy as np

from segpilot.config.resolver import known_network, mirrored_axes, nearest_patch
from segpilot.preflight.findings import Culprit, Cure, Finding, Findings, Severity
from segpilot.preflight.rules import rule
from segpilot.preflight.sides import sided_pairs
from segpilot.preflight.survey import Survey
from segpilot.text import counted, listed
from segpilot.volumes.grid import format_shape


@rule("class-erased", scope="recipe")
def erased_classes(survey: Survey) -> Findings:
    lost: dict[int, list[Culprit]] = defaultdict(list)
    kept, resampled = {0}, False
    for case, facts in survey.labelled:
        for number, entries in survey.classes(facts).items() if case.part == "training" else ():
            if any(entry.survivors and not entry.cropped_away for entry in entries):
                kept.add(number)
            elif number:
                cropped = any(entry.survivors for entry in entries)
                resampled |= not cropped
                how = "lie outside the foreground crop" if cropped else "fall between the new samples"
                detail = f"class {survey.named(number)}: {sum(e.voxels for e in entries):,} voxels {how}"
                lost[number].append(survey.label_of(case, detail, entries[0].spot))
    groups: list[tuple[Severity, str, list[int]]] = [
        ("error", "every training case", sorted(lost.keys() - kept)),
        ("warning", "some training cases", sorted(lost.keys() & kept)),
    ]
    for severity, where, numbers in groups:
        if numbers and survey.numbering_holds:
            finest = np.min([facts.spacing for _, facts in survey.scanned if facts.spacing], axis=0)
            finer = Cure("such small structures matter", {"preprocess": {"spacing": finest.round(4).tolist()}})
            whole = Cure("the structure is darker than the window", {"preprocess": {"crop_foreground": False}})
            summary = f"Preprocessing removes class {listed(map(survey.named, numbers))} from {where}."
            culprits = [culprit for number in numbers for culprit in lost[number]]
            yield Finding("class-erased", severity, summary, culprits, "", [finer if resampled else whole])


@rule("mostly-padding", scope="recipe")
def padding(survey: Survey) -> Findings:
    patch = np.array(survey.config.patch_size)
    shapes = [facts.target_shape for _, facts in survey.imaged]
    filled = [np.prod(np.minimum(shape, patch) / patch) for shape in shapes]
    if filled and np.median(filled) < 0.5:
        usual = np.median(shapes, axis=0)
        summary = (
            f"A patch of {format_shape(patch)} is {1 - np.median(filled):.0%} padding: the volumes have about "
            f"{format_shape(usual)} voxels after preprocessing."
        )
        culprits = [
            survey.culprit(case, case.images[0], f"{format_shape(facts.target_shape)} voxels")
            for (case, facts), share in zip(survey.imaged, filled, strict=True)
            if share < 0.5
        ]
        smaller = list(nearest_patch(survey.config, np.minimum(usual, patch).tolist()))
        cures = [Cure("preprocess.spacing is as you want it", {"patch_size": smaller})] * (smaller != patch.tolist())
        yield Finding("mostly-padding", "warning", summary, culprits, "Padding costs time and teaches nothing.", cures)


@rule("slice-axis-varies", scope="recipe")
def slice_axes(survey: Survey) -> Findings:
    thick = [
        (case, int(np.argmax(facts.spacing)), facts.spacing)
        for case, facts in survey.scanned
        if facts.spacing and max(facts.spacing) >= 1.999 * np.median(facts.spacing)
    ]
    counts = Counter(axis for _, axis, _ in thick)
    if len(counts) > 1:
        usual = counts.most_common(1)[0][0]
        culprits = [
            survey.culprit(c, c.images[0], f"{format_shape(spacing)} mm") for c, axis, spacing in thick if axis != usual
        ]
        summary = f"The thick slices lie along axis {usual} in most scans, but along another in {len(culprits)}."
        cures = [Cure("they are oblique scans of one protocol", {"preprocess": {"orientation": "slices-last"}})]
        advice = "One spacing for all would blur their fine axis."
        yield Finding("slice-axis-varies", "warning", summary, culprits, advice, cures)


@rule("sided-flip", scope="recipe")
def sided_flips(survey: Survey) -> Findings:
    if 0 in mirrored_axes(survey.config) and (pairs := sided_pairs(survey)):
        names = "; ".join(" and ".join(survey.config.names[number] for number in pair) for pair in pairs[:3])
        summary = f"augment flips left and right, and some classes differ by their side ({names})."
        advice = "If the model confuses them, remove the flip of axis 0."
        yield Finding("sided-flip", "note", summary, [], advice)


@rule("num-heads", scope="recipe")
def heads_as_classes(survey: Survey) -> Findings:
    heads = survey.config.model.arguments.get("num_heads")
    if known_network(survey.config) and heads == survey.config.num_classes != 12:  # 12 is the default
        summary = f"model.num_heads is {heads}, like num_classes, but it counts attention heads and not classes."
        yield Finding("num-heads", "note", summary, [], "It needs no change when the classes change.")


@rule("cache-size", "validation-memory", scope="recipe")
def resources(survey: Survey) -> Findings:
    config = survey.config
    voxels = [(case.part, math.prod(facts.target_shape)) for case, facts in survey.imaged]
    if voxels:
        size = sum(count for _, count in voxels) * (4 * len(config.data.modality) + 2)
        summary = f"The cache of {counted(len(voxels), 'case')} will take about {_size(size)} in {config.cache_dir}."
        yield Finding("cache-size", "note", summary)
    if largest := max((count for part, count in voxels if part == "validation"), default=0):
        size = largest * 4 * (config.num_classes + len(config.data.modality) + 1)
        yield Finding(
            "validation-memory", "note", f"Validating the largest case takes about {_size(size)}, beside the network."
        )


def _size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{math.ceil(size / 1e6)} MB"
