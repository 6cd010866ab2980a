"""Findings about a case that is far from the rest.

Far means both: many robust standard deviations, and a difference that matters. The first spares classes
that vary, such as tumours; the second spares data sets whose cases are all alike.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from segpilot.datasets.cases import Case
from segpilot.preflight.findings import Finding, Findings
from segpilot.preflight.rules import rule
from segpilot.preflight.scan.facts import CaseFacts, ValueFacts, middle
from segpilot.preflight.survey import Survey
from segpilot.text import counted
from segpilot.volumes.grid import format_shape

LEAST_CASES = 5
DEVIATIONS = 6.0
_DIRECTIONS = (("left", "right"), ("posterior", "anterior"), ("inferior", "superior"))


def far_from_median(rows: Sequence[Sequence[float]], least: Sequence[float] | float) -> np.ndarray:
    """Each row's difference from the median where it is an outlier, and 0 elsewhere."""
    difference = np.array(rows) - np.median(rows, axis=0)
    deviation = 1.4826 * np.median(np.abs(difference), axis=0)
    return np.where(np.abs(difference) > np.maximum(DEVIATIONS * deviation, least), difference, 0)


@rule("size-outlier")
def sizes(survey: Survey) -> Findings:
    sized = [(case, facts.field_of_view) for case, facts in survey.scanned if facts.field_of_view]
    if len(sized) < LEAST_CASES:
        return
    far = far_from_median([np.log(field).tolist() for _, field in sized], math.log(2))
    culprits = [
        survey.culprit(case, case.images[0], f"{format_shape(np.round(field))} mm")
        for (case, field), row in zip(sized, far, strict=True)
        if row.any()
    ]
    if culprits:
        usual = format_shape(np.median([field for _, field in sized], axis=0).round())
        summary = f"{counted(len(culprits), 'scan')}: a field of view far from the usual {usual} mm."
        advice = "The header may have lost its voxel size, or the scan shows another part of the body."
        yield Finding("size-outlier", "warning", summary, culprits, advice)


@rule("class-outlier")
def classes(survey: Survey) -> Findings:
    if not survey.numbering_holds:
        return
    by_class: dict[int, list[tuple[Case, ValueFacts, list[float]]]] = defaultdict(list)
    is_ct = survey.config.data.modality[0].upper() == "CT"
    for case, facts in survey.labelled:
        for number, entries in survey.classes(facts).items():
            largest = max(entries, key=lambda entry: entry.voxels)
            if number and largest.intensities:
                by_class[number].append((case, largest, _describe(entries, largest, facts, is_ct)))
    least = [0.15, 0.15, 0.3, math.log(5), 150 if is_ct else 1.0]  # scans differ most in how far down they reach
    remarks: dict[str, list[str]] = defaultdict(list)
    spots: dict[str, tuple[Case, list[int]]] = {}
    for number, found in sorted(by_class.items()):
        if len(found) >= LEAST_CASES:
            for (case, entry, _), row in zip(found, far_from_median([f[2] for f in found], least), strict=True):
                if row.any():
                    remarks[case.name].append(f"class {survey.named(number)} {_remark(row)}")
                    spots.setdefault(case.name, (case, entry.spot))
    culprits = [survey.label_of(case, "; ".join(remarks[name][:3]), spot) for name, (case, spot) in spots.items()]
    if culprits:
        summary = f"{counted(len(culprits), 'label')}: a class that is unlike in the other cases."
        advice = "Look for swapped ids, a mirrored mask or a mask of another scan; --html shows the spot."
        yield Finding("class-outlier", "warning", summary, culprits, advice)


def _describe(entries: list[ValueFacts], largest: ValueFacts, facts: CaseFacts, is_ct: bool) -> list[float]:
    """Where a class lies, the logarithm of its volume, and its intensity."""
    voxels = [entry.voxels for entry in entries]
    centre = np.average([entry.centre for entry in entries], axis=0, weights=voxels)
    intensity, scan = middle(largest.intensities[0]), facts.channels[0].quantiles
    if not is_ct:  # other scales differ from scan to scan
        intensity = (intensity - float(np.mean(scan))) / (float(np.std(scan)) or 1.0)
    return [*centre, math.log(sum(voxels) * math.prod(facts.spacing)), intensity]


def _remark(difference: np.ndarray) -> str:
    remarks = [f"lies far {_DIRECTIONS[axis][int(difference[axis] > 0)]}" for axis in range(3) if difference[axis]]
    if difference[3]:
        remarks.append(f"has {math.exp(difference[3]):.2g} times the usual volume")
    if difference[4]:
        remarks.append(f"is much {'brighter' if difference[4] > 0 else 'darker'}")
    return " and ".join(remarks)
